#!/usr/bin/env bash
# Trains one model on a Slurm job's GPUs, and requeues the job when its time runs out or after an outage.
#
# usage:   sbatch [flags of sbatch] launch/slurm.sh [flags of mitjax.main]
# example: sbatch --gpus=1 launch/slurm.sh --config=configs/cifar10.py:mit_a --workdir=runs/cifar10
#
# With --array it takes the flags of mitjax sweep, and each job of the array runs a share of the grid.
#
# example: sbatch --gpus=1 --array=0-10 launch/slurm.sh --config=configs/cifar10.py --methods=paper --workdir=grid
#
# Submit it with mitjax's environment active, from a folder that every node sees.
#
#   MITJAX_MAX_REQUEUES  how often the job may start again (20)

# No line here asks for GPUs. Slurm has several flags for that, and any one would clash with the others.
#SBATCH --job-name=mitjax
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file from its spool folder, so it cannot source common.sh.
set -euo pipefail

readonly NOTICE_SECONDS=300

note() { printf '%s\n' "$@" >&2; }

refuse() {
  printf 'error: ' >&2
  note "$@"
  exit 2
}

check_job() {
  [[ -n ${SLURM_JOB_ID-} ]] ||
    refuse "This script runs inside a Slurm job." "Submit it: sbatch $0 --config=configs/cifar10.py:mit_a"
  [[ $max_requeues =~ ^(0|[1-9][0-9]*)$ ]] ||
    refuse "MITJAX_MAX_REQUEUES is '$max_requeues'. Set it to a whole number."
  python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("mitjax"))' 2>/dev/null ||
    refuse "There is no python with mitjax on PATH." "Activate its environment, then submit the job again."
  # A lone task takes every GPU. Of several, each takes one.
  local here=${SLURM_NTASKS_PER_NODE:-$((tasks / nodes))} gpus=${SLURM_GPUS_ON_NODE-}
  if [[ $tasks != 1 && -n $gpus && $here != "$gpus" ]]; then
    refuse "Each task uses one GPU, but a node has $here tasks and $gpus GPUs." \
      "Give sbatch --ntasks-per-node=$gpus, or ask for as many GPUs on each node as it has tasks."
  fi
}

check_array() {
  ((SLURM_ARRAY_TASK_MAX - ${SLURM_ARRAY_TASK_MIN:?} + 1 == SLURM_ARRAY_TASK_COUNT)) ||
    refuse "The array has gaps, so its jobs cannot tell their shares." "Give a range, such as --array=0-7."
  ((tasks == 1)) ||
    refuse "A share of a sweep is one task, not $tasks." "Use one node and task, and a longer array."
}

# A job that named no GPUs gets one on each node. Slurm changes that only for a job that is waiting.
queue_for_a_gpu() {
  local remedy="Ask sbatch for one, as with --gpus=1, or set JAX_PLATFORMS=cpu to train without."
  ((restarts == 0)) || refuse "This job has no GPU." "$remedy"
  note "This job named no GPUs, so it queues again for one on each node. With --gpus=1 it would wait only once."
  trap '' TERM # Requeueing sends it, and it must not end the update that follows.
  { scontrol requeue "$job" && scontrol update "JobId=$job" Gres=gpu:1; } || refuse "Slurm refused." "$remedy"
}

# NCCL must reach the GPUs of a node's other tasks, which a cgroup hides once Slurm binds each task to its own.
share_gpus_among_tasks() {
  if [[ $(scontrol --version) =~ ([0-9]+)\.([0-9]+) ]] && ((10#${BASH_REMATCH[1]}${BASH_REMATCH[2]} < 2311)); then
    # This srun refuses the flag, so it must bind nothing. In 22.05, --gpu-bind=none would also unset
    # CUDA_VISIBLE_DEVICES, and the tasks could take another job's GPUs.
    unset SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND
  else
    sharing="--gres-flags=${SLURM_GRES_FLAGS:+$SLURM_GRES_FLAGS,}allow-task-sharing"
  fi
}

# Prints nothing if the job has no end.
seconds_left() {
  if [[ $(SLURM_TIME_FORMAT=%s scontrol show job "$job") =~ [[:space:]]EndTime=([0-9]+)[[:space:]] ]]; then
    echo $((BASH_REMATCH[1] - $(date +%s)))
  fi
}

# Makes the tasks save before the time limit. With sbatch's --signal, a short job would be stopped at once.
give_notice() {
  local left notice
  trap 'kill $! 2>/dev/null; exit' TERM
  left=$(seconds_left)
  [[ -n $left ]] || return 0
  notice=$((left / 4 < NOTICE_SECONDS ? left / 4 : NOTICE_SECONDS))
  while ((${left:-0} > notice)); do
    sleep $((left - notice)) &
    wait $!
    left=$(seconds_left) # The limit may have been raised meanwhile.
  done
  scancel --signal=USR1 "$job"
}

# scancel sends SIGTERM too. Only the job's state tells it from a notice of preemption.
job_is_running() { [[ $(scontrol show job "$job") == *JobState=RUNNING* ]]; }

requeue() {
  if ((restarts >= max_requeues)); then
    note "The job has started again $restarts times, which is MITJAX_MAX_REQUEUES. Submit it again to resume."
  elif scontrol requeue "$job"; then
    note "Job $job is back in the queue, and will resume from its checkpoint."
  else
    note "Slurm refused to requeue job $job. Submit it again to resume."
  fi
}

case ${1-} in -h | --help) sed -n '2,/^$/s/^# \{0,1\}//p' "$0" && exit ;; esac
max_requeues=${MITJAX_MAX_REQUEUES:-20} restarts=${SLURM_RESTART_COUNT:-0}
nodes=${SLURM_JOB_NUM_NODES:-1}
tasks=${SLURM_NTASKS:-$nodes}
check_job
job=$SLURM_JOB_ID
command=(mitjax.main)
if [[ -n ${SLURM_ARRAY_TASK_ID-} ]]; then
  check_array
  # One job's own id is that of the whole array.
  job=${SLURM_ARRAY_JOB_ID-}_$SLURM_ARRAY_TASK_ID
  command=(mitjax sweep "--share=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT")
fi

# With cuda named here, mitjax stops if it finds no GPU.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}
export PYTHONUNBUFFERED=1

# This shell must outlive the tasks' save and its own requeueing, or the job would end with it.
trap : TERM USR1
if [[ -z ${SLURM_GPUS_ON_NODE-}${SLURM_JOB_GPUS-} && $JAX_PLATFORMS != cpu ]]; then
  queue_for_a_gpu
  exit
fi

sharing=''
if ((tasks > 1)) && [[ $JAX_PLATFORMS != cpu ]]; then share_gpus_among_tasks; fi

give_notice >/dev/null &
timer=$!
status=0
# The tasks stop each other; killing the rest when the first one exits could cut a save short.
srun --kill-on-bad-exit=0 --wait=0 "--cpus-per-task=${SLURM_CPUS_PER_TASK:-1}" ${sharing:+"$sharing"} \
  python -m "${command[@]}" "$@" || status=$?
kill "$timer" 2>/dev/null || true

case $status in
  0 | 1 | 2) ;;
  75 | 138 | 143) if job_is_running; then requeue; fi ;; # an outage, or a save on SIGUSR1 or SIGTERM
  *) note "A task crashed or was killed (status $status). Submit the job again to resume." ;;
esac
exit "$status"
