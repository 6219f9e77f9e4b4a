"""The logits of named sets of images, with every image exactly once and in order."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from mitjax.data.batches import prefetch
from mitjax.training.devices import Devices
from mitjax.training.step import BATCH_AXIS, Weights

_BATCHES_IN_FLIGHT = 2

Classify = Callable[[Weights, jax.Array], jax.Array]


class Images(Protocol):
    """Anything that gives uint8 pixels by position, such as a `Split`. It needs no labels."""

    def __len__(self) -> int: ...

    def images(self, positions: np.ndarray) -> np.ndarray: ...


class Predictor(NamedTuple):
    """`classify` takes a batch that is shared out among the devices, and gives each all the logits."""

    classify: Callable[[Any], Any]
    devices: Devices
    batch_size: int
    num_classes: int


def map_classify(classify: Classify, devices: Devices) -> Classify:
    return devices.map(
        lambda weights, images: jax.lax.all_gather(classify(weights, images), BATCH_AXIS, tiled=True)
    )


def evaluate(predict: Predictor, sets: Mapping[str, Images]) -> dict[str, np.ndarray]:
    return {name: _logits(predict, images) for name, images in sets.items()}


def _logits(predict: Predictor, split: Images) -> np.ndarray:
    devices = predict.devices
    batch_size = len(devices) * math.ceil(predict.batch_size / len(devices))

    def load(start: int) -> np.ndarray:
        # The last batch repeats the last example, so that one compilation serves. It is cut off below.
        positions = np.minimum(np.arange(start, start + batch_size), len(split) - 1)
        return devices.put(split.images(devices.share(positions)))

    done = [np.empty((0, predict.num_classes), np.float32)]
    running: collections.deque[np.ndarray] = collections.deque()
    for images in prefetch(load, range(0, len(split), batch_size)):
        running.append(predict.classify(images))
        if len(running) > _BATCHES_IN_FLIGHT:
            done.append(devices.fetch(running.popleft()))
    return np.concatenate([*done, *map(devices.fetch, running)])[: len(split)]
