#!/usr/bin/env bash
# Trains on a Cloud TPU slice, with this checkout as it is now. docs/pod.md starts from an empty project.
#
# usage:   launch/tpu.sh COMMAND NAME --zone=ZONE [options] [-- flags of mitjax.main]
# example: launch/tpu.sh train my-slice --zone=us-west4-a --type=v5litepod-4 --spot -- \
#            --config=configs/cifar10.py:mit_a --workdir=gs://my-bucket/cifar10
#
# commands:
#   train    create, run, follow the logs, resume after faults, and delete the slice at the end
#   create   request the slice and wait until it is ready
#   run      install this checkout on every host, and start the run detached
#   logs     follow the logs until the run ends
#   status   show the state of the slice and of each host
#   stop     make the run save and exit; the slice stays
#   delete   delete the slice, or withdraw the request for it
#
# options:
#   --zone=ZONE           default: CLOUDSDK_COMPUTE_ZONE
#   --project=PROJECT     default: gcloud's own
#   --dry-run             print each gcloud command and run none
# for create and train:
#   --type=TYPE           such as v5litepod-8, v6e-4, v5p-8 or v4-8
#   --spot                ask for a slice that may be preempted
#   --service-account=EMAIL
#   --runtime=VERSION     default: the one for TYPE
#   --create-flag=FLAG    any other flag of `gcloud compute tpus queued-resources create`; repeatable
# for run and train:
#   --env=NAME=VALUE      set a variable on the hosts; --env=NAME passes this shell's value; repeatable
# for train:
#   --keep                do not delete the slice at the end
#   --max-preemptions=N   give up after losing this many slices (20)
#   --repair-minutes=N    wait this long for Google's maintenance, and then replace the slice (180)
#
# train gives up, and deletes the slice, at the third crash or the 20th outage. A replaced slice counts as a preemption.
# It leaves the slice, and says so, if running hosts stop answering or the slice is busy with other flags.
# Its status is the run's: 0 finished, 1 failed or gave up, 2 refused, 75 outages, 143 stopped.
# The other commands neither recover from a preemption nor delete anything unasked.
#
#   MITJAX_POLL_SECONDS   how often to look at a slice that is not ready (30)
set -euo pipefail
scripts=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
checkout=$(dirname "$scripts")
source "$scripts/common.sh"
source "$scripts/tpu_checks.sh"
source "$scripts/tpu_slice.sh"
source "$scripts/tpu_train.sh"

readonly BUSY_WITH_OTHER_RUN=3 BUSY_WITH_SAME_RUN=4 # as in tpu_worker.sh
readonly ARCHIVE=mitjax-checkout.tar.gz ENVIRONMENT=mitjax-environment

action='' name='' zone=${CLOUDSDK_COMPUTE_ZONE-} project='' type='' runtime=''
dry_run=false keep=false max_preemptions=20 repair_minutes=180 poll_seconds=${MITJAX_POLL_SECONDS:-30}
create_flags=() training_flags=() settings=()
slice_state=MISSING requested=false scratch=''

parse_arguments() {
  while (($#)); do
    case $1 in
      -h | --help) print_help && exit ;;
      --zone=*) zone=${1#*=} ;;
      --project=*) project=${1#*=} ;;
      --type=*) type=${1#*=} ;;
      --runtime=*) runtime=${1#*=} ;;
      --max-preemptions=*) max_preemptions=${1#*=} ;;
      --repair-minutes=*) repair_minutes=${1#*=} ;;
      --env=*) add_setting "${1#*=}" ;;
      --spot | --service-account=*) create_flags+=("$1") ;;
      --create-flag=*) create_flags+=("${1#*=}") ;;
      --keep) keep=true ;;
      --dry-run) dry_run=true ;;
      --)
        shift
        training_flags=("$@")
        return
        ;;
      -*) refuse "Unknown option '$1'." "Write options as --name=value, and flags of mitjax.main after '--'. See $0 --help." ;;
      *)
        [[ -z $name ]] || refuse "Unexpected argument '$1'. Give one command and one name; see $0 --help."
        if [[ -z $action ]]; then action=$1; else name=$1; fi
        ;;
    esac
    shift
  done
}

add_setting() {
  local setting=$1
  [[ ${setting%%=*} =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] ||
    refuse "'${setting%%=*}' cannot name a variable. Write --env=NAME=VALUE or --env=NAME."
  if [[ $setting != *=* ]]; then
    # The dot keeps line breaks at the value's end.
    setting=$1=$(printenv "$1" && echo .) || refuse "--env=$1 passes this shell's $1, which is not exported."
    setting=${setting%$'\n'.}
  fi
  settings+=("$setting")
}

check_arguments() {
  case $action in
    train | run) ;;
    create | logs | status | stop | delete)
      (($# == 0)) || refuse "'$action' takes no flags of mitjax.main. Give them to 'run' or 'train'."
      [[ -z ${settings[*]-} ]] || refuse "'$action' starts nothing, so it takes no --env. Give it to 'run' or 'train'."
      ;;
    *) refuse "Unknown command '$action'. Use train, create, run, logs, status, stop or delete; see $0 --help." ;;
  esac
  check_slice_options
  case $action in train | create) check_type ;; esac
  case $action in
    train | run)
      check_training_flags "$@"
      check_ssh_key
      check_workdir "$@"
      ;;
  esac
}

own_command() { quote "$0" "$1" "$name" "--zone=$zone" ${project:+"--project=$project"}; }

# Runs however the script ends, so that no slice is left without a word.
announce_and_clean_up() {
  [[ -z $scratch ]] || rm -rf "$scratch"
  if $dry_run; then return; fi
  local warning
  case $slice_state in
    MISSING | DELETING) return ;;
    ACTIVE) warning="$name is still up, and IS BILLED until you delete it:" ;;
    UNKNOWN) warning="$name may exist, and if so IS BILLED until you delete it:" ;;
    FAILED | SUSPEND* | PREEMPT*) warning="$name is $slice_state, and holds its quota until you delete it:" ;;
    *) warning="$name is still requested, and IS BILLED once it is ready, until you delete it:" ;;
  esac
  note "" "$warning" "  $(own_command delete)"
}

# Tracked files and untracked ones that git does not ignore, each ended by a NUL.
checkout_files() { git -C "$checkout" --literal-pathspecs ls-files -z --cached --others --exclude-standard -- "$@"; }

# Packed once, so that a run resumes with the code it began with, whatever is edited meanwhile.
pack_checkout() {
  local file setting
  scratch=$(mktemp -d)
  cp "$scripts/tpu_worker.sh" "$scratch"
  # In a private file, since a value may be a secret, and commands are printed and logged.
  for setting in ${settings[@]+"${settings[@]}"}; do printf '%s\0' "$setting"; done >"$scratch/$ENVIRONMENT"
  chmod 600 "$scratch/$ENVIRONMENT"
  checkout_files | while IFS= read -r -d '' file; do
    if [[ -e $checkout/$file ]]; then printf './%s\0' "$file"; fi
  done | (cd "$checkout" && COPYFILE_DISABLE=1 tar -czf "$scratch/$ARCHIVE" --null -T -)
  note "Packed $checkout, with uncommitted changes: $(($(wc -c <"$scratch/$ARCHIVE") / 1024)) kB."
}

# A start that fails may have reached some hosts. Those ignore the next one.
start_hosts() {
  started_in_part=true
  on_hosts start "$@" && started_in_part=false
}

# Installing is a step of its own, so that no host waits at the coordinator while another still downloads.
deploy() {
  local status=0
  copy_to_hosts "$scratch/tpu_worker.sh" "$scratch/$ARCHIVE" "$scratch/$ENVIRONMENT" || return
  on_hosts check "$@" || status=$?
  case $status in
    0) on_hosts install "$ARCHIVE" && start_hosts "$@" ;;
    "$BUSY_WITH_SAME_RUN")
      if ${started_in_part:-false}; then start_hosts "$@" || return; fi
      note "This run is already going on $name, with the code and variables that it started with."
      ;;
    "$BUSY_WITH_OTHER_RUN") refuse "$name is busy with another run. Use another name, or: $(own_command stop)" ;;
    *) return "$status" ;;
  esac
}

request_slice() {
  requested=true
  if create_slice; then return; fi
  read_slice_state
  refuse "The request for $name failed. Check the type, the zone and the quota against gcloud's message above."
}

# What an earlier request left behind holds the name, so it has to go first.
request_slice_if_missing() {
  case $slice_state in FAILED | DELETING | SUSPEND* | PREEMPT*) delete_slice ;; esac
  if [[ $slice_state == MISSING ]]; then request_slice; else note "$name exists already, and is used as it is."; fi
}

require_active_slice() {
  [[ $slice_state == ACTIVE ]] ||
    refuse "$name is $slice_state in $zone." "Check the name and zone, or run: $(own_command create) --type=TYPE"
}

main() {
  check_arguments "$@"
  case $action in train | create) assumed_state=MISSING ;; *) assumed_state=ACTIVE ;; esac
  trap announce_and_clean_up EXIT
  trap 'exit 130' INT
  read_slice_state
  [[ $slice_state != UNKNOWN ]] ||
    refuse "Cannot list the slices in $zone. Check the zone, the project and 'gcloud auth login'."

  case $action in
    train)
      pack_checkout
      request_slice_if_missing
      train "$@"
      ;;
    create)
      request_slice_if_missing
      wait_for_slice
      if [[ $slice_state == FAILED ]]; then explain_failed_slice; fi
      [[ $slice_state == ACTIVE ]]
      ;;
    run)
      require_active_slice
      pack_checkout
      deploy "$@"
      $dry_run || note "The run is detached. Follow it with: $(own_command logs)"
      ;;
    logs | stop)
      require_active_slice
      on_hosts "$action"
      ;;
    status)
      $dry_run || echo "$name: $slice_state"
      if [[ $slice_state == ACTIVE ]]; then
        read_node
        [[ $node == usable ]] || echo "Its node is $node_report."
        on_hosts status
      fi
      ;;
    delete)
      if [[ $slice_state == MISSING ]]; then
        note "There is no $name in $zone. If you expected one, check the zone and the project."
      else
        delete_slice
      fi
      ;;
  esac
}

exec 3>&1
parse_arguments "$@"
main ${training_flags[@]+"${training_flags[@]}"}
