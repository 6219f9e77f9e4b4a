"""The batches of a run. Each is a function of (seed, step), so a run can resume at any step."""

import collections
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mitjax.data.splits import Split
from mitjax.data.stream import Selection, Stream
from mitjax.images import cropping
from mitjax.methods.interface import Pair, Pairing

T = TypeVar("T")

# Not 0: NumPy ignores a seed's trailing zeros, and the bare seed initialises the model.
_ORDER_STREAM, _PAIRING_STREAM, _CROP_STREAM = 1, 2, 3
_STEPS_PLANNED = 8


class RawExamples(NamedTuple):
    """One side of a batch's pairs: raw pixels, labels, and each image's position in the global batch."""

    images: Any
    labels: Any
    positions: Any


Share = Callable[[np.ndarray], np.ndarray]
Batch = tuple[RawExamples, RawExamples]


class Batches:
    """Shuffles once an epoch, and drops the epoch's last partial batch.

    If `balanced`, an epoch is as long as ever, and holds each class equally often. With `among`, only the
    images at those positions are drawn, and `pair` knows an image by its place among them.
    """

    def __init__(
        self,
        train: Split,
        pair: Pair,
        batch_size: int,
        seed: int,
        balanced: bool = False,
        among: np.ndarray | None = None,
    ) -> None:
        self._train, self._pair, self._batch_size, self._seed = train, pair, batch_size, seed
        self._balanced, self._among = balanced, np.arange(len(train)) if among is None else among
        self._order = functools.lru_cache(2)(self._shuffle)  # Reading ahead reaches into the next epoch.
        self.steps_per_epoch = len(self._among) // batch_size

    def pairing(self, step: int) -> Pairing:
        epoch, position = divmod(step, self.steps_per_epoch)
        rows = self._order(epoch)[position * self._batch_size :][: self._batch_size]
        rows, a, b = self._pair(np.random.default_rng([self._seed, _PAIRING_STREAM, step]), rows)
        return Pairing(self._among[rows], a, b)

    def read(self, step: int, share: Share) -> Batch:
        """Pairs the global batch, then reads only the pairs that `share` keeps."""
        (batch,) = self.read_from(step, step + 1, share)
        return batch

    def read_from(self, first_step: int, last_step: int, share: Share) -> Generator[Batch, None, None]:
        """What `read` gives for each step from `first_step` up to, but not including, `last_step`."""
        steps = range(first_step, last_step)
        if isinstance(self._train.pixels, Stream):
            yield from self._stream(self._train.pixels, steps, share)
            return
        for step in steps:
            rows, positions = self._shared(step, share)
            yield self._batch(self._train.images(rows[positions]), rows, positions)

    def _stream(self, stream: Stream, steps: range, share: Share) -> Generator[Batch, None, None]:
        """Decodes an image once for all its pairs. Its position in the global batch decides its crop."""

        @functools.lru_cache(_STEPS_PLANNED)
        def plan(step: int) -> tuple[np.ndarray, np.ndarray, Selection]:
            rows, positions = self._shared(step, share)
            distinct, places, _ = Selection.of(positions)
            rng = np.random.default_rng([self._seed, _CROP_STREAM, step])
            draws = rng.random((len(rows), cropping.DRAWS_PER_BOX))
            return rows, positions, Selection(self._train.rows[rows[distinct]], places, draws[distinct])

        with contextlib.closing(stream.batches(steps, lambda step: plan(step)[-1])) as decoded:
            for step, images in zip(steps, decoded, strict=True):
                rows, positions, _ = plan(step)
                yield self._batch(images, rows, positions)

    def _shared(self, step: int, share: Share) -> tuple[np.ndarray, np.ndarray]:
        """The global batch's rows, and the positions in it of each side of the pairs that `share` keeps."""
        rows, a, b = self.pairing(step)
        # Both sides in one read, since they mostly hold the same images.
        return rows, np.stack([share(side) for side in ([a] if b is a else [a, b])]).astype(np.int32)

    def _batch(self, images: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> Batch:
        sides = list(map(RawExamples, images, self._train.labels[rows[positions]], positions))
        return sides[0], sides[-1]

    def _shuffle(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, _ORDER_STREAM, epoch])
        if self._balanced:
            labels = self._train.labels[self._among]
            return _balanced_order(labels, self.steps_per_epoch * self._batch_size, rng)
        return rng.permutation(len(self._among))


def _balanced_order(labels: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """A shuffle with an equal share for each class, in which the rows of a class are equally common too."""
    by_class, sizes = np.lexsort((rng.random(len(labels)), labels)), np.bincount(labels)
    classes = rng.permutation(np.flatnonzero(sizes))
    turns, places = np.divmod(rng.permutation(length), len(classes))
    drawn = classes[places]
    return by_class[(np.cumsum(sizes) - sizes)[drawn] + turns % sizes[drawn]]


def prefetch(load: Callable[[int], T], steps: Iterable[int], depth: int = 2) -> Generator[T, None, None]:
    """Yields `load(step)` in order, while a thread works `depth` steps ahead."""
    ahead: collections.deque[concurrent.futures.Future[T]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(1, "prefetch") as thread:
        for step in steps:
            ahead.append(thread.submit(load, step))
            if len(ahead) > depth:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
