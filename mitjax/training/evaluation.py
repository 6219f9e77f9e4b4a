"""The logits of a split, with every example exactly once and in order."""

import collections
import math
from collections.abc import Callable

import jax
import numpy as np

from mitjax.data.batches import prefetch
from mitjax.data.splits import Split
from mitjax.training.devices import Devices
from mitjax.training.step import BATCH_AXIS, TrainState

_BATCHES_IN_FLIGHT = 2


class Evaluator:
    def __init__(
        self,
        classify: Callable[[TrainState, jax.Array], jax.Array],
        devices: Devices,
        batch_size: int,
        num_classes: int,
    ) -> None:
        self._devices, self._num_classes = devices, num_classes
        self._batch_size = len(devices) * math.ceil(batch_size / len(devices))
        self._classify = devices.map(
            lambda state, images: jax.lax.all_gather(classify(state, images), BATCH_AXIS, tiled=True)
        )

    def logits(self, replicated_state: TrainState, split: Split) -> np.ndarray:
        def load(start: int) -> np.ndarray:
            # The last batch repeats the last example, so that one compilation serves. It is cut off below.
            positions = np.minimum(np.arange(start, start + self._batch_size), len(split) - 1)
            return self._devices.put(split.images(self._devices.share(positions)))

        done = [np.empty((0, self._num_classes), np.float32)]
        running: collections.deque[np.ndarray] = collections.deque()
        for images in prefetch(load, range(0, len(split), self._batch_size)):
            running.append(self._classify(replicated_state, images))
            if len(running) > _BATCHES_IN_FLIGHT:
                done.append(self._devices.fetch(running.popleft()))
        return np.concatenate([*done, *map(self._devices.fetch, running)])[: len(split)]
