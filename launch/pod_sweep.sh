#!/usr/bin/env bash
# Runs this host's share of a sweep on its own TPU chips. Start it on every host of a slice.
# With --parallel=4, each of four chips trains a run of its own.
#
# usage:   launch/pod_sweep.sh HOST/HOSTS [flags of mitjax sweep]
# example: launch/pod_sweep.sh 1/4 --parallel=4 --config=configs/cifar10.py --methods=paper --workdir=gs://BUCKET/grid
#
#   TPU_CHIPS_PER_PROCESS_BOUNDS  the layout of this host's chips (2,2,1, for a host with four)
set -euo pipefail

case ${1-} in -h | --help) sed -n '2,/^set/s/^# \{0,1\}//p' "$0" && exit ;; esac
if [[ ! ${1-} =~ ^[0-9]+/[0-9]+$ ]]; then
  echo "error: The first argument is this host's number, from 0, and the number of hosts, such as 1/4." >&2
  exit 2
fi

# A slice of one process, so that the TPU runtime waits for no other host. Each setting has two names.
export TPU_PROCESS_BOUNDS=1,1,1 TPU_HOST_BOUNDS=1,1,1
export TPU_CHIPS_PER_PROCESS_BOUNDS=${TPU_CHIPS_PER_PROCESS_BOUNDS:-2,2,1}
export TPU_CHIPS_PER_HOST_BOUNDS=$TPU_CHIPS_PER_PROCESS_BOUNDS
# With the platform named, a chip that fails to start is an error. JAX would fall back to the CPU.
export JAX_PLATFORMS=${JAX_PLATFORMS:-tpu,cpu}
exec python -m mitjax sweep "--share=$1" "${@:2}"
