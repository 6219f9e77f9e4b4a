"""Compiles the real training step for a TPU slice that is not there, and reads the compiler's account."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from mitjax.data.splits import Dataset, Split
from mitjax.errors import UserError, unknown
from mitjax.runs.checking import checked
from mitjax.runs.derived import derive_from_data, derive_without_download
from mitjax.training.devices import Devices
from mitjax.training.trainer import Trainer, check_batch_fills_devices

_GIB = 2**30
# A TPU pads a convolution's batch to a multiple of 8.
_LEAST_PAIRS_PER_CHIP = 8


class _Chip(NamedTuple):
    accelerator_type: str
    cores: int
    memory: int
    hertz: float


# A clock rate is the chip's peak FLOP/s over its matrix units' work in a cycle. The v6e's is assumed.
_CHIPS = {
    "v4": _Chip("v4", 2, 32 * _GIB, 1.05e9),
    "v5e": _Chip("v5litepod", 1, 16 * _GIB, 1.5e9),
    "v5p": _Chip("v5p", 2, 95 * _GIB, 1.75e9),
    "v6e": _Chip("v6e", 1, 32 * _GIB, 1.75e9),
}


class _Sizes(NamedTuple):
    """All that a plan takes from a data set. `images` are those for training and validation together."""

    pixels: int | None = None
    classes: int | None = None
    images: int | None = None
    val_size: int = 0


_DATA_SIZES = {
    "digits": _Sizes(8, 10, 1437, 140),
    "svhn": _Sizes(32, 10, 73_257, 5000),
    "cifar10": _Sizes(32, 10, 50_000, 5000),
    "cifar100": _Sizes(32, 100, 50_000, 5000),
    "tinyimagenet": _Sizes(64, 200, 100_000, 10_000),
    "imagenet": _Sizes(224, 1000, 1_281_167, 10_000),
}


def plan(config: ConfigDict, topology: str, classes: int | None = None) -> dict[str, Any]:
    """What one step of `config` costs each chip of `topology`, and how long the run would take."""
    config = checked(config)
    derive_without_download(config)
    dataset = _blank_dataset(config, classes)
    chip, devices = describe_slice(topology)
    steps = _count_steps(config)
    derive_from_data(config, dataset)
    config.dtype = config.dtype or devices.default_dtype()
    config.num_epochs, config.steps_per_call = config.num_epochs or 1, 1
    check_batch_fills_devices(config.batch_size, len(devices))
    trainer = Trainer(config, dataset, devices)

    pairs = trainer.pairs_per_step // len(devices)
    warnings = []
    if pairs < _LEAST_PAIRS_PER_CHIP:
        warnings.append(
            f"The batch is spread too thin: {pairs} per chip, "
            f"and a TPU pads that to {_LEAST_PAIRS_PER_CHIP}. "
            "Use a smaller slice, or a larger batch_size, which changes the recipe."
        )
    costs = _costs(trainer.lower_step())
    cycles = costs["estimated_cycles"]
    return {
        "topology": topology,
        "devices": len(devices),
        "dtype": config.dtype,
        "pairs_per_device": pairs,
        "memory_per_device": chip.memory,
        **costs,
        "steps": steps,
        "estimated_hours": cycles * steps / chip.hertz / 3600 if cycles and steps is not None else None,
        "warnings": warnings,
    }


def describe_slice(topology: str) -> tuple[_Chip, Devices]:
    match = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})", topology)
    if not match:
        raise UserError(f"--topology={topology} is not a TPU and a shape. Write it as v5e:4x4 or v4:2x2x2.")
    if match[1] not in _CHIPS:
        raise unknown("TPU", match[1], _CHIPS)
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(
            "Planning needs the TPU compiler. On Linux, run this in the checkout: pip install '.[tpu]'"
        )
    from jax.experimental import topologies

    chip, chips = _CHIPS[match[1]], math.prod(map(int, match[2].split("x")))
    # With these, the compiler asks no metadata server and takes no chip.
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{chip.accelerator_type}-{chips * chip.cores}",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    try:
        # The compiler assumes hosts of four chips.
        layout: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if chips == 1 else {}
        if chip.cores == 2:
            layout["chip_config_name"] = "megacore"  # One device a chip, as on the real ones.
        return chip, Devices(topologies.get_topology_desc(topology, "tpu", **layout).devices)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The TPU compiler knows no {topology}: {str(error).splitlines()[0]}\n"
            "Shapes are like 2x2 or 4x8 for v5e and v6e, and like 2x2x1 or 4x4x4 for v4 and v5p."
        ) from error


def _count_steps(config: ConfigDict) -> int | None:
    """None if it depends on images that planning does not read."""
    data, sizes = config.data, _DATA_SIZES.get(config.data.name, _Sizes())
    usual = sizes.images and sizes.images - (sizes.val_size if data.val_size is None else data.val_size)
    count = min(filter(None, (usual, data.train_limit)), default=None)
    if count is None or config.num_epochs is None:
        return None
    return config.num_epochs * (max(count, 0) // config.batch_size)


def _blank_dataset(config: ConfigDict, classes: int | None) -> Dataset:
    usual = _DATA_SIZES.get(config.data.name, _Sizes())
    size, classes = config.data.image_size or usual.pixels, usual.classes if classes is None else classes
    if size is None or classes is None or classes < 2 or config.batch_size is None:
        raise UserError(
            "Planning reads no data, so it cannot choose from it. "
            "Give --classes (2 or more), --config.data.image_size and --config.batch_size."
        )
    count = max(config.batch_size, classes)
    blank = Split(
        np.zeros((1, size, size, 3), np.uint8),
        np.zeros(count, int),
        np.arange(count, dtype=np.int32) % classes,
    )
    return Dataset(blank, blank, blank, [str(n) for n in range(classes)], fingerprint="")


def _costs(lowered: jax.stages.Lowered) -> dict[str, Any]:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {
            "fits": False,
            "flops_per_device": None,
            "bytes_per_device": _bytes_wanted(str(error)),
            "collectives": None,
            "estimated_cycles": None,
        }
    work, memory = compiled.cost_analysis(), compiled.memory_analysis()
    assert work is not None and memory is not None
    hlo = compiled.as_text() or ""
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "fits": True,
        "flops_per_device": round(work["flops"]),
        "bytes_per_device": held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "collectives": count_collectives(hlo),
        "estimated_cycles": count_cycles(hlo),
    }


def _bytes_wanted(message: str) -> int | None:
    """The compiler gives no account of a step that does not fit, only this message."""
    if match := re.search(r"(?:Used |temporaries \()([\d.]+)([MGT])", message):
        return round(float(match[1]) * 1024 ** ("MGT".index(match[2]) + 2))
    match = re.search(r"size=(\d+)", message)
    return int(match[1]) if match else None


def count_cycles(hlo: str) -> int | None:
    """The sum of the estimates that the TPU compiler writes beside its operations, if it wrote any."""
    return sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', hlo))) or None


def count_collectives(hlo: str) -> dict[str, dict[str, int]]:
    """For each kind of exchange between chips in a compiled program, its count and its bytes."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    found: dict[str, dict[str, int]] = {}
    for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", hlo):
        total = found.setdefault(kind, {"count": 0, "bytes": 0})
        total["count"] += 1
        for bits, sizes in re.findall(r"[a-z](\d+)\[([\d,]*)\]", results):
            total["bytes"] += int(bits) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
    return found
