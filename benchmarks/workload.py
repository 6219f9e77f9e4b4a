"""What the speed benchmarks train: the product's own loop, on random pixels in a mapped file."""

import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mitjax.config.loader import load_config
from mitjax.data.splits import Dataset, Split
from mitjax.runs.final_config import checked
from mitjax.training import process
from mitjax.training.devices import Devices
from mitjax.training.loop import Loop
from mitjax.training.trainer import Trainer

CLASSES = 10
_SCRATCH = tempfile.TemporaryDirectory()
_RECIPES = {32: "cifar10", 64: "tinyimagenet", 224: "cifar10"}


def recipe(method: str, pixels: int, **overrides: Any) -> ConfigDict:
    overrides = {"dtype": "float32", "learning_rate": 0.01, "checkpoint_every_steps": 0} | overrides
    return checked(load_config(f"configs/{_RECIPES[pixels]}.py:{method}", overrides))


def random_images(count: int, pixels: int) -> Dataset:
    rng = np.random.default_rng(0)
    with (Path(_SCRATCH.name) / f"{count}-{pixels}").open("w+b") as file:
        for start in range(0, count, 1000):
            file.write(rng.bytes(min(1000, count - start) * pixels * pixels * 3))
        file.flush()
        images = np.memmap(file, np.uint8, "r", shape=(count, pixels, pixels, 3))
    train = Split(images, np.arange(count), rng.integers(CLASSES, size=count, dtype=np.int32))
    nothing = train.subset(np.arange(0))
    return Dataset(train, nothing, nothing, [str(n) for n in range(CLASSES)], fingerprint="")


class _NoCheckpoints:
    def restore_newest(self, state: Any) -> None:
        return None

    def save(self, state: Any, progress: Any) -> None:
        return None


def train(config: ConfigDict, steps_per_epoch: int, pixels: int, between_epochs: Callable[[], None]) -> None:
    """`between_epochs` is called while the device is idle, and also before the first epoch."""
    process.step_on_main_thread()
    trainer = Trainer(config, random_images(steps_per_epoch * config.batch_size, pixels), Devices())
    checkpoints: Any = _NoCheckpoints()
    hooks = process.Hooks(on_epoch=lambda _: between_epochs(), tune_memory=process.keep_cpu_memory)
    loop = Loop(trainer, checkpoints, lambda _: None, hooks)
    between_epochs()
    loop.run()


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
