"""Brings each call's batches to the devices. Images that fit are copied there once, and stay."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from ml_collections import ConfigDict

from mitjax.data.batches import Batches, RawExamples, prefetch
from mitjax.data.splits import Dataset
from mitjax.training import calls
from mitjax.training.devices import Devices

_MOST_STEPS_PER_CALL = 128
# 128 batches of CIFAR. Larger steps need fewer to a call, which keeps the answer to a signal prompt.
_PIXELS_PER_CALL = 2**24
# The share of a device's memory that images may take. The rest is for the step.
SHARE_FOR_IMAGES = 1 / 8

T = TypeVar("T")
Batch = tuple[RawExamples, RawExamples]


class Feeder:
    """The inputs of a run's calls, each of which is `steps_per_call` long."""

    def __init__(self, config: ConfigDict, dataset: Dataset, batches: Batches, devices: Devices) -> None:
        self._train, self._batches, self._devices = dataset.train, batches, devices
        self._last_step = config.num_epochs * batches.steps_per_epoch
        self._periods = [
            period for period in (batches.steps_per_epoch, config.checkpoint_every_steps) if period
        ]
        most = config.steps_per_call or _usual_steps_per_call(config, dataset, devices)
        self.steps_per_call = calls.choose_length(most, self._last_step, self._periods)

        pixels, count = dataset.train.pixels, len(dataset.train) + len(dataset.unseen.get("val", ()))
        self._needed_bytes = count * pixels[:1].nbytes if isinstance(pixels, np.ndarray) else math.inf
        # A CPU reads the mapped file as quickly as a copy, unless its steps are so small as to be grouped.
        self._may_keep = not devices.is_cpu or self.steps_per_call > 1

    @functools.cached_property
    def keeps_images(self) -> bool:
        """Whether the training and validation images stay on the devices. All hosts decide it together."""
        return self._may_keep and self._needed_bytes <= SHARE_FOR_IMAGES * self._devices.memory_bytes()

    @functools.cached_property
    def pixels(self) -> jax.Array | None:
        """All training images on each device, as rows: a TPU would pad an axis of three channels."""
        if not self.keeps_images:
            return None
        count = len(self._train)
        return self._devices.broadcast(self._train.images(np.arange(count)).reshape(count, -1))

    def inputs_from(
        self, first_step: int, batches: Batches | None = None
    ) -> Generator[tuple[range, calls.Inputs], None, None]:
        """The steps and the inputs of each call until the run ends. A thread prepares them ahead.

        A fold gives `batches` of its own, which are drawn from the same images.
        """
        batches = batches or self._batches
        spans: Any = calls.spans(first_step, self._last_step, self.steps_per_call, self._periods)
        read = batches.read_from(first_step, self._last_step, self._devices.share)
        keeps_images = self.keeps_images

        def load(steps: Any) -> tuple[range, calls.Inputs]:
            batch = self._rows(batches, steps) if keeps_images else _take(read, len(steps))
            return steps, self._put(batch, len(steps))

        with contextlib.closing(read):
            yield from prefetch(load, spans)

    def inputs_of_one_device(self) -> calls.Inputs:
        """A call of one step, whose shapes are enough to compile it."""
        batch = self._batches.read(
            0, lambda positions: positions[None, : len(positions) // len(self._devices)]
        )
        return calls.Inputs(*batch, np.int32(1))

    def _rows(self, batches: Batches, steps: range) -> Batch:
        pairings = list(map(batches.pairing, steps))
        all_rows = np.stack([pairing.rows for pairing in pairings], 1)

        def side(positions: Sequence[np.ndarray]) -> RawExamples:
            stacked = np.stack(positions, 1)
            rows = np.take_along_axis(all_rows, stacked, 0)
            parts = (rows, self._train.labels[rows], stacked)
            return RawExamples(*(self._devices.share(part).swapaxes(1, 2).astype(np.int32) for part in parts))

        return side([pairing.a for pairing in pairings]), side([pairing.b for pairing in pairings])

    def _put(self, batch: Batch, count: int) -> calls.Inputs:
        """Takes [local devices, steps, ...], and repeats the last step to fill the call."""
        filled = np.minimum(np.arange(self.steps_per_call), count - 1)

        def put(side: RawExamples) -> RawExamples:
            return self._devices.put(
                side if count == len(filled) else RawExamples(*(x[:, filled] for x in side))
            )

        return calls.Inputs(*_on_both_sides(put, *batch), self._devices.constant(count))


def _take(batches: Iterator[Batch], count: int) -> Batch:
    def stacked(sides: Sequence[RawExamples]) -> RawExamples:
        return RawExamples(
            *(np.stack(x, 1) if count > 1 else x[0][:, None] for x in zip(*sides, strict=True))
        )

    a, b = zip(*(next(batches) for _ in range(count)), strict=True)
    return _on_both_sides(stacked, a, a if all(map(operator.is_, a, b)) else b)


def _on_both_sides(work: Callable[[T], RawExamples], a: T, b: T) -> Batch:
    """A method without partners has one side, which is then copied only once."""
    first = work(a)
    return first, first if b is a else work(b)


def _usual_steps_per_call(config: ConfigDict, dataset: Dataset, devices: Devices) -> int:
    if devices.is_cpu:
        return 1
    pixels_per_step = config.batch_size * math.prod(dataset.image_shape[:2]) / len(devices)
    return int(np.clip(_PIXELS_PER_CALL / pixels_per_step, 1, _MOST_STEPS_PER_CALL))
