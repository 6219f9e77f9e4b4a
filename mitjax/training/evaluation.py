"""The logits of named sets of images, with every image exactly once and in order."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mitjax.data.batches import prefetch
from mitjax.data.source import Images
from mitjax.training.devices import Devices
from mitjax.training.step import BATCH_AXIS, Weights

_BATCHES_IN_FLIGHT = 2

Classify = Callable[[Weights, jax.Array], jax.Array]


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
    return {name: logits_of(predict, images) for name, images in sets.items()}


def logits_of(
    predict: Predictor, split: Images, on_images: Callable[[int], object] = lambda count: None
) -> np.ndarray:
    devices = predict.devices
    batch_size = len(devices) * math.ceil(predict.batch_size / len(devices))

    def load(start: int) -> np.ndarray:
        # The last batch repeats the last example, so that one compilation serves. It is cut off below.
        positions = np.minimum(np.arange(start, start + batch_size), len(split) - 1)
        return devices.put(split.images(devices.share(positions)))

    done = [np.empty((0, predict.num_classes), np.float32)]
    running: collections.deque[np.ndarray] = collections.deque()
    starts = range(0, len(split), batch_size)
    for images, start in zip(prefetch(load, starts), starts, strict=True):
        running.append(predict.classify(images))
        on_images(min(batch_size, len(split) - start))
        if len(running) > _BATCHES_IN_FLIGHT:
            done.append(devices.fetch(running.popleft()))
    return np.concatenate([*done, *map(devices.fetch, running)])[: len(split)]
