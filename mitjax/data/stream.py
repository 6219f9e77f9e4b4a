"""Decodes the images of a split from its records as they are needed, in parallel and ahead, with Grain."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mitjax import console
from mitjax.data import memo
from mitjax.errors import RunError
from mitjax.images import cropping, pictures
from mitjax.images.decoding import Decoding
from mitjax.images.pixels import cut, to_pixels
from mitjax.text import one_line

# Pillow decodes outside Python's lock. The little work inside it leaves no gain from more threads.
THREADS = min(16, os.cpu_count() or 1)
_BATCHES_AHEAD = 2
_CHUNK_IMAGES = 16 * THREADS


class Selection(NamedTuple):
    """The `rows` to decode, and `places`, of any shape, which picks the result's images from among them.

    With a row of `cropping`'s draws for each row, the images are cropped at random.
    """

    rows: np.ndarray
    places: np.ndarray
    draws: np.ndarray | None = None

    @classmethod
    def of(cls, rows: np.ndarray) -> "Selection":
        distinct, places = np.unique(rows, return_inverse=True)
        return cls(distinct, places.reshape(np.shape(rows)))


@dataclasses.dataclass(frozen=True)
class Stream:
    """Stands in for the pixels of a stored split.

    Attributes:
        original: Gives a row's image, still encoded.
        name: Gives a row's name, for errors.
        folder: That of its store.
        remedy: What to do about a damaged record.
    """

    count: int
    size: int
    decoding: Decoding
    min_crop_area: float
    original: Callable[[int], pictures.Original]
    name: Callable[[int], str]
    folder: Path
    remedy: str

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.count, self.size, self.size, 3

    def take(self, rows: np.ndarray) -> np.ndarray:
        """As they are evaluated and served."""
        selection = Selection.of(rows)
        (pixels,) = self.batches(range(1), lambda _: selection)
        return pixels

    def chunks(self, rows: np.ndarray) -> Generator[np.ndarray, None, None]:
        def select(start: int) -> Selection:
            return Selection.of(rows[start : start + _CHUNK_IMAGES])

        with console.progress_bar(
            desc="Measuring", total=len(rows), unit=" images", leave=False, delay=2
        ) as bar:
            for pixels in self.batches(range(0, len(rows), _CHUNK_IMAGES), select):
                bar.update(len(pixels))
                yield pixels

    def remembered(self, title: str, rows: np.ndarray, compute: Callable[[], np.ndarray]) -> np.ndarray:
        key = f"{title} {self.size} {self.decoding.to_json()} ".encode() + rows.tobytes()
        return memo.remembered(self.folder, key, compute)

    def batches(
        self, numbers: range, select: Callable[[int], Selection]
    ) -> Generator[np.ndarray, None, None]:
        """The pixels of `select(number)` for each number. The threads take a part of each batch."""
        import grain  # Only a streamed run needs it.

        def decode_part(index: int) -> list[np.ndarray]:
            batch, part = divmod(index, THREADS)
            rows, _, draws = select(numbers[batch])
            with pictures.leniently():
                return [
                    self._decode(int(rows[each]), () if draws is None else draws[each].tolist())
                    for each in range(len(rows) * part // THREADS, len(rows) * (part + 1) // THREADS)
                ]

        if not numbers:
            return
        options = grain.ReadOptions(num_threads=THREADS, prefetch_buffer_size=_BATCHES_AHEAD * THREADS)
        parts = grain.MapDataset.range(len(numbers) * THREADS).map(decode_part).to_iter_dataset(options)
        with contextlib.closing(iter(parts)) as decoded:
            for number in numbers:
                images = [image for _ in range(THREADS) for image in next(decoded)]
                places = select(number).places
                # Stacking the images first would copy each once more.
                pixels = np.empty((*places.shape, *self.shape[1:]), np.uint8)
                for place, each in np.ndenumerate(places):
                    pixels[place] = images[each]
                yield pixels

    def _decode(self, row: int, draws: Sequence[float]) -> np.ndarray:
        try:
            if not draws or self.min_crop_area == 1:
                return to_pixels(self.original(row), self.size, self.decoding)
            box = functools.partial(cropping.random_box, min_area=self.min_crop_area, draws=draws)
            return cut(self.original(row), box, self.size, self.decoding)
        except MemoryError:
            raise
        except Exception as error:  # Pillow and the records' readers report damage with many types.
            problem = f"The record of {self.name(row)} can no longer be read: {pictures.reason(error)}"
            raise RunError(f"{one_line(problem)}\n{self.remedy}") from error
