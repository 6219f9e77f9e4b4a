"""The logits of named sets of images, with every image exactly once and in order."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mitjax.data.batches import prefetch
from mitjax.data.source import Images
from mitjax.training.devices import Devices
from mitjax.training.step import BATCH_AXIS, Weights

_BATCHES_IN_FLIGHT = 2

T = TypeVar("T")
Classify = Callable[[Weights, jax.Array], jax.Array]


class Predictor(NamedTuple):
    """`classify` takes a batch that is shared out among the devices, and gives each all the logits."""

    classify: Callable[[Any], Any]
    devices: Devices
    batch_size: int
    num_classes: int


class Batch(NamedTuple):
    """Images on the devices. Those after the first `size` only fill the batch."""

    images: Any
    size: int


def map_classify(
    classify: Callable[[T, jax.Array], jax.Array], devices: Devices
) -> Callable[[T, jax.Array], jax.Array]:
    return devices.map(
        lambda weights, images: jax.lax.all_gather(classify(weights, images), BATCH_AXIS, tiled=True)
    )


def evaluate(predict: Predictor, sets: Mapping[str, Images]) -> dict[str, np.ndarray]:
    return {name: logits_of(predict, images) for name, images in sets.items()}


def logits_of(
    predict: Predictor, split: Images, on_images: Callable[[int], object] = lambda count: None
) -> np.ndarray:
    return logits_of_batches(predict, batches_of(predict, split), on_images)


def batches_of(predict: Predictor, split: Images) -> Iterator[Batch]:
    devices = predict.devices
    batch_size = len(devices) * math.ceil(predict.batch_size / len(devices))

    def load(start: int) -> Batch:
        # The last batch repeats the last example, so that one compilation serves.
        positions = np.minimum(np.arange(start, start + batch_size), len(split) - 1)
        return Batch(devices.put(split.images(devices.share(positions))), min(batch_size, len(split) - start))

    return prefetch(load, range(0, len(split), batch_size))


def logits_of_batches(
    predict: Predictor, batches: Iterable[Batch], on_images: Callable[[int], object] = lambda count: None
) -> np.ndarray:
    done = [np.empty((0, predict.num_classes), np.float32)]
    for logits in outputs_of_batches(predict, batches):
        done.append(logits)
        on_images(len(logits))
    return np.concatenate(done)


def outputs_of_batches(predict: Predictor, batches: Iterable[Batch]) -> Iterator[np.ndarray]:
    running: collections.deque[tuple[jax.Array, int]] = collections.deque()

    def oldest() -> np.ndarray:
        outputs, count = running.popleft()
        return np.asarray(predict.devices.fetch(outputs))[:count]

    for images, count in batches:
        running.append((predict.classify(images), count))
        if len(running) > _BATCHES_IN_FLIGHT:
            yield oldest()
    while running:
        yield oldest()
