"""Divides a machine's chips or cores among processes, by the variables that the runtimes read at start."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from mitjax.errors import RunError, UserError

T = TypeVar("T")

_TPU_LAYOUTS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
# A slice of one process, so that the TPU runtime waits for no other host. Each setting has two names.
_ONE_TPU_HOST = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,1"}
_JAX_MEMORY_FRACTION = 0.75
# The cores of one TPU chip have the same coordinates.
_SURVEY = """
import json, jax
devices = jax.local_devices()
platform = devices[0].platform
tpus = range(len({tuple(device.coords) for device in devices})) if platform == "tpu" else []
gpus = [device.local_hardware_id for device in devices if platform == "gpu"]
print("\\n" + json.dumps([platform, [*tpus, *gpus]]))
"""


class Place(NamedTuple):
    """One process's part of a machine. With no `cores`, it may use all."""

    title: str
    variables: Mapping[str, str]
    cores: Sequence[int] = ()


def divide_machine(count: int) -> list[Place]:
    platform, chips = _survey()
    if platform == "tpu":
        return _divide_tpus(_visible("TPU_VISIBLE_CHIPS", chips), count)
    if platform == "gpu":
        return _divide_gpus(_visible("CUDA_VISIBLE_DEVICES", chips), count)
    if not hasattr(os, "sched_getaffinity"):  # macOS cannot tie a process to cores.
        return [Place("any core", {})] * count
    cores = sorted(os.sched_getaffinity(0))
    parts = _divide(cores, count, max(1, len(cores) // count))
    # XLA's rounding depends on its number of threads, so each process gets as many as a lone run has.
    threads = {"PJRT_NPROC": os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or str(len(cores))}
    return [Place(f"core {','.join(map(str, part))}", threads, part) for part in parts]


def chips_each(chips: int, count: int) -> int:
    """A power of two, which divides the usual batches and forms a TPU slice. 1 if chips must be shared."""
    return 1 << (max(1, chips // count).bit_length() - 1)


def check_tpus_suffice(chips: int, count: int) -> None:
    if count > chips:
        raise UserError(
            f"Runs cannot share a TPU chip, and a machine has {chips}. Use --parallel={chips} or less."
        )


def tpu_variables(chips: Sequence[str]) -> dict[str, str]:
    layout = _TPU_LAYOUTS[len(chips)]
    return _ONE_TPU_HOST | {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": layout,
        "TPU_CHIPS_PER_HOST_BOUNDS": layout,
        "TPU_VISIBLE_CHIPS": ",".join(chips),
        # With the platform named, a chip that fails to start is an error. JAX would fall back to the CPU.
        "JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS") or "tpu,cpu",
        # libtpu takes four chips for a whole host, and would then lock every other process out.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def gpu_memory_variables(sharers: int) -> dict[str, str]:
    """Divides the memory that one process would take. JAX refuses to have both names of the setting."""
    older = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    name = older if os.environ.get(older) else "XLA_CLIENT_MEM_FRACTION"
    return {name: f"{float(os.environ.get(name) or _JAX_MEMORY_FRACTION) / sharers:.4f}"}


def _survey() -> tuple[str, list[int]]:
    """JAX's platform, and the numbers of its chips. Another process asks, since asking takes the chips."""
    variables = os.environ | _ONE_TPU_HOST | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-P", "-c", _SURVEY]
    asked = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if asked.returncode:
        cause = "".join(asked.stderr.strip().splitlines()[-1:]) or f"status {asked.returncode}"
        raise RunError(f"JAX cannot list this machine's devices: {cause}")
    platform, chips = json.loads(asked.stdout.splitlines()[-1])
    return platform, chips


def _visible(variable: str, chips: Sequence[int]) -> list[str]:
    """A runtime numbers from 0 the chips that it is allowed. These are the machine's own names for them."""
    allowed = os.environ.get(variable)
    return [allowed.split(",")[chip].strip() if allowed else str(chip) for chip in chips]


def _divide_tpus(chips: list[str], count: int) -> list[Place]:
    check_tpus_suffice(len(chips), count)
    parts = _divide(chips, count, chips_each(len(chips), count))
    return [Place(f"TPU chip {','.join(part)}", tpu_variables(part)) for part in parts]


def _divide_gpus(gpus: list[str], count: int) -> list[Place]:
    parts = [",".join(part) for part in _divide(gpus, count, chips_each(len(gpus), count))]
    return [
        Place(
            f"GPU {part}",
            {"CUDA_VISIBLE_DEVICES": part, "JAX_CUDA_VISIBLE_DEVICES": "all"}
            | gpu_memory_variables(parts.count(part)),
        )
        for part in parts
    ]


def _divide(items: list[T], count: int, size: int) -> list[list[T]]:
    """Neighbours stay together. With too few items, it goes round again."""
    return [items[number * size % len(items) :][:size] for number in range(count)]
