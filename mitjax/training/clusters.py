"""Tells a pod or a cluster from a lone machine by what the machine itself shows, with no network."""

import os
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# v2 and v3, v4, v5p, v5e, v6e, TPU7x. Google's network and disk devices have the same vendor.
_TPU_CHIPS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def is_one_of_many_hosts() -> bool:
    """True under `srun` with several tasks, and on a TPU that may be part of a larger slice."""
    if _is_one_of_many_tasks():
        return True
    platforms = os.environ.get("JAX_PLATFORMS") or "tpu"
    if "tpu" not in platforms or not _has_tpu_chips():
        return False
    if workers := os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers
    # A TPU VM learns the size of its slice from the metadata server. JAX asks, and a slice of one host works.
    return not os.environ.get("TPU_SKIP_MDS_QUERY")


def own_gpus() -> list[int] | None:
    """The GPUs that this task should use, of those that it sees. None leaves the choice to JAX.

    JAX gives a node's Nth task the Nth GPU, which a task that Slurm has bound to a single one does not have.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_bound = _is_one_of_many_tasks() and visible and "," not in visible
    return [0] if is_bound else None


def _is_one_of_many_tasks() -> bool:
    # A batch script has SLURM_NTASKS too, but only srun starts a step.
    return "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def _has_tpu_chips() -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
