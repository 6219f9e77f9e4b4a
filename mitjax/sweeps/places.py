"""Divides the chips or cores of a machine or a cluster among runs, by variables that the runtimes read."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax

from mitjax.errors import RunError, UserError
from mitjax.exit_status import exit_status
from mitjax.training.clusters import require_given_gpus

T = TypeVar("T")

_TPU_LAYOUTS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
# A slice of one process, so that the TPU runtime waits for no other host. Each setting has two names.
_ONE_TPU_HOST = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,1"}
_JAX_MEMORY_FRACTION = 0.75
# Ray's names for hardware, the best first.
UNITS = {"TPU": "TPU chip", "GPU": "GPU", "CPU": "core"}


class Place(NamedTuple):
    """One process's part of a machine. With no `cores`, it may use all."""

    title: str
    variables: Mapping[str, str]
    cores: Sequence[int] = ()


class Portion(NamedTuple):
    """What each run asks Ray for. An `amount` below 1 is a part of a GPU or a core."""

    resource: str
    amount: float

    def place(self, chips: Sequence[str]) -> Place:
        """Where a run trains, once Ray has given it these chips."""
        if self.resource == "TPU":
            # Ray sets the variables too, but a run with all of a host's chips would wait for the other hosts.
            return _tpu_place(chips)
        if self.resource == "GPU":
            memory = _gpu_memory(sharers=max(1, round(1 / self.amount)))
            return Place(f"GPU {','.join(chips)}", _insist_on("cuda") | memory)
        return Place("CPU", {})


def divide_cluster(nodes: Sequence[dict[str, float]], per_node: int | None) -> Portion:
    """The cluster's best kind of hardware. `per_node` divides the node that has least of it."""
    for resource in UNITS:
        if counts := [int(node[resource]) for node in nodes if node.get(resource, 0) >= 1]:
            break
    else:
        raise UserError("The Ray cluster has no chips or cores. Join its nodes with `ray start --address`.")
    least = min(counts)
    per_node = per_node or least
    if resource == "TPU":
        _check_tpus_suffice(least, per_node)
    if per_node > least:  # Ray counts in ten-thousandths.
        return Portion(resource, 10_000 // math.ceil(per_node / least) / 10_000)
    return Portion(resource, least // per_node if resource == "CPU" else _chips_each(least, per_node))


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


def child_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """For a Python process that must import what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}


def _chips_each(chips: int, count: int) -> int:
    """A power of two, which divides the usual batches and forms a TPU slice. 1 if chips must be shared."""
    return 1 << (max(1, chips // count).bit_length() - 1)


def _check_tpus_suffice(chips: int, count: int) -> None:
    if count > chips:
        raise UserError(
            f"Runs cannot share a TPU chip, and a machine has {chips}. Use --parallel={chips} or less."
        )


def _tpu_place(chips: Sequence[str]) -> Place:
    layout = _TPU_LAYOUTS[len(chips)]
    variables = {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": layout,
        "TPU_CHIPS_PER_HOST_BOUNDS": layout,
        "TPU_VISIBLE_CHIPS": ",".join(chips),
        # libtpu takes four chips for a whole host, and would then lock every other process out.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    return Place(f"TPU chip {','.join(chips)}", _ONE_TPU_HOST | _insist_on("tpu") | variables)


def _insist_on(platform: str) -> dict[str, str]:
    """With the platform named, a chip that fails to start is an error. JAX would fall back to the CPU."""
    return {"JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS") or f"{platform},cpu"}


def _gpu_memory(sharers: int) -> dict[str, str]:
    """Divides the memory that one process would take. JAX refuses to have both names of the setting."""
    older = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    name = older if os.environ.get(older) else "XLA_CLIENT_MEM_FRACTION"
    return {name: f"{float(os.environ.get(name) or _JAX_MEMORY_FRACTION) / sharers:.4f}"}


def _survey() -> tuple[str, list[int]]:
    """JAX's platform, and the numbers of its chips. Another process asks, since asking takes the chips."""
    variables = child_environment(_ONE_TPU_HOST | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    command = [sys.executable, "-Pm", __name__]
    asked = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if asked.returncode == 2:
        raise UserError(f"\n{asked.stderr}".rpartition("\nerror: ")[2].strip())
    if asked.returncode:
        cause = "".join(asked.stderr.strip().splitlines()[-1:]) or f"status {asked.returncode}"
        raise RunError(f"JAX cannot list this machine's devices: {cause}")
    platform, chips = json.loads(asked.stdout.splitlines()[-1])
    return platform, chips


def _print_survey() -> None:
    require_given_gpus()
    devices = jax.local_devices()
    platform, chips = devices[0].platform, [device.local_hardware_id for device in devices]
    if platform == "tpu":  # The cores of one chip have the same coordinates.
        chips = list(range(len({tuple(device.coords) for device in devices})))
    print("\n" + json.dumps([platform, chips]))


def _visible(variable: str, chips: Sequence[int]) -> list[str]:
    """A runtime numbers from 0 the chips that it is allowed. These are the machine's own names for them."""
    allowed = os.environ.get(variable)
    return [allowed.split(",")[chip].strip() if allowed else str(chip) for chip in chips]


def _divide_tpus(chips: list[str], count: int) -> list[Place]:
    _check_tpus_suffice(len(chips), count)
    return [_tpu_place(part) for part in _divide(chips, count, _chips_each(len(chips), count))]


def _divide_gpus(gpus: list[str], count: int) -> list[Place]:
    parts = [",".join(part) for part in _divide(gpus, count, _chips_each(len(gpus), count))]
    return [
        Place(
            f"GPU {part}",
            {"CUDA_VISIBLE_DEVICES": part, "JAX_CUDA_VISIBLE_DEVICES": "all"}
            | _gpu_memory(parts.count(part)),
        )
        for part in parts
    ]


def _divide(items: list[T], count: int, size: int) -> list[list[T]]:
    """Neighbours stay together. With too few items, it goes round again."""
    return [items[number * size % len(items) :][:size] for number in range(count)]


if __name__ == "__main__":
    raise SystemExit(exit_status(_print_survey))
