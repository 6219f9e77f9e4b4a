"""A run's plan: what its real training step would cost on chips that are not there."""

import math
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mitjax.data.splits import Dataset, Split
from mitjax.errors import UserError, unknown
from mitjax.planning import gpus, tpus
from mitjax.planning.programs import Target
from mitjax.runs.final_config import checked, derive_from_data, derive_without_download
from mitjax.training.feeding import SHARE_FOR_IMAGES
from mitjax.training.trainer import Trainer, check_batch_fills_devices

_TARGETS = dict.fromkeys(gpus.CARDS, gpus.target) | dict.fromkeys(tpus.CHIPS, tpus.target)
# Each compiler fills some of these.
_COSTS = (
    *("flops_per_device", "bytes_per_device", "collectives", "launches", "kernels", "bytes_moved"),
    *("estimated_cycles", "estimated_step_seconds", "floor_step_seconds"),
)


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
    target = find_target(topology)
    devices, steps, images = target.devices, _count_steps(config), _image_bytes(config, dataset, target)
    derive_from_data(config, dataset)
    config.dtype = config.dtype or devices.default_dtype()
    config.num_epochs, config.steps_per_call = config.num_epochs or 1, 1
    check_batch_fills_devices(config.batch_size, len(devices))
    trainer = Trainer(config, dataset, devices)

    pairs = trainer.pairs_per_step // len(devices)
    warnings = []
    if pairs < target.least_pairs:
        warnings.append(
            f"The batch is spread too thin: {pairs} per chip, and a TPU pads that to {target.least_pairs}. "
            "Use a smaller slice, or a larger batch_size, which changes the recipe."
        )
    if trainer.features:
        warnings.append("The frozen network runs once for each image. The plan is of the head's steps alone.")
    costs: dict[str, Any] = dict.fromkeys(_COSTS) | target.account(trainer)

    def hours(step_seconds: float | None) -> float | None:
        return None if step_seconds is None or steps is None else step_seconds * steps / 3600

    return {
        "topology": topology,
        "devices": len(devices),
        "dtype": config.dtype,
        "pairs_per_device": pairs,
        "memory_per_device": target.memory,
        "image_bytes": images,
        "fits": (costs["bytes_per_device"] or math.inf) + images <= target.memory,
        **costs,
        "steps": steps,
        "estimated_hours": hours(costs["estimated_step_seconds"]),
        "floor_hours": hours(costs["floor_step_seconds"]),
        "warnings": warnings,
    }


def find_target(topology: str) -> Target:
    name, _, shape = topology.partition(":")
    if name.lower() not in _TARGETS:
        raise UserError(f"{unknown('chip', name, _TARGETS)} Write a topology as h100, h100:8 or v5e:4x4.")
    return _TARGETS[name.lower()](name.lower(), shape)


def _count_images(config: ConfigDict) -> int | None:
    """Those for training. None if it depends on images that planning does not read."""
    images = _DATA_SIZES.get(config.data.name, _Sizes()).images
    count = min(filter(None, (images and images - _val_size(config), config.data.train_limit)), default=None)
    return count and max(count, 0)


def _val_size(config: ConfigDict) -> int:
    data, usual = config.data, _DATA_SIZES.get(config.data.name, _Sizes()).val_size
    return 0 if data.folds else usual if data.val_size is None else data.val_size


def _count_steps(config: ConfigDict) -> int | None:
    count = _count_images(config)
    if count is None or config.num_epochs is None:
        return None
    # Each fold's model takes as many steps as the one that is served.
    return (config.data.folds + 1) * config.num_epochs * (count // config.batch_size)


def _image_bytes(config: ConfigDict, dataset: Dataset, target: Target) -> int:
    """Of the images that stay on each chip. If their number is not known, the most that may."""
    most, count = 0 if config.data.stream else round(SHARE_FOR_IMAGES * target.memory), _count_images(config)
    needed = most if count is None else (count + _val_size(config)) * math.prod(dataset.image_shape)
    return needed if needed <= most else 0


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
