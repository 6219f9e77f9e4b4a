"""Many images, read side by side. If one cannot be read, the refusal names all that cannot."""

import bisect
import concurrent.futures
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from mitjax.errors import UserError
from mitjax.images import levels, pictures
from mitjax.images.decoding import Decoding
from mitjax.images.pictures import Original
from mitjax.images.pixels import to_pixels
from mitjax.text import one_line, shortlist

T = TypeVar("T")

# Of 256. An image with no more than these has lost most of its detail.
FEWEST_LEVELS = 16
_MAX_LISTED = 100
_THREADS = min(8, os.cpu_count() or 1)


class UnreadableImages(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class ImageList:
    """Each image's name for messages, and a function from its row to the image as it came."""

    names: Sequence[str]
    original: Callable[[int], Original]

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> "ImageList":
        return cls(list(map(str, files)), files.__getitem__)

    @classmethod
    def joined(cls, parts: Sequence["ImageList"]) -> "ImageList":
        starts = [0, *itertools.accumulate(map(len, parts))]

        def original(row: int) -> Original:
            part = bisect.bisect(starts, row) - 1
            return parts[part].original(row - starts[part])

        return cls([name for part in parts for name in part.names], original)

    def __len__(self) -> int:
        return len(self.names)

    def pixels(self, rows: Iterable[int], size: int, decoding: Decoding) -> np.ndarray:
        return np.stack(self.each(lambda image: to_pixels(image, size, decoding), list(map(int, rows))))

    def level_ranges(self) -> list[levels.Range | None]:
        """Opens every image, and decodes only those of 16 bits."""
        return self.each(_level_range, range(len(self)))

    def each(self, work: Callable[[Original], T], rows: Sequence[int]) -> list[T]:
        results, faults = self._attempt(work, rows)
        if not faults:
            return results
        # The user should hear of all damage at once. Only what is past a limit is refused without that wait.
        if not any(isinstance(error, pictures.TooLarge) for error in faults.values()):
            faults = self._decoding_faults() | faults
        raise self._refusal(faults)

    def _decoding_faults(self) -> dict[int, Exception]:
        return self._attempt(lambda image: to_pixels(image, 1), range(len(self)))[1]

    def _attempt(
        self, work: Callable[[Original], T], rows: Sequence[int]
    ) -> tuple[list[T], dict[int, Exception]]:
        """The results for the images that can be read, and the faults of the others."""
        results: dict[int, T] = {}
        faults: dict[int, Exception] = {}
        # The threads share one iterator, which costs far less than a future for each image.
        places = iter(range(len(rows)))

        def take_turns() -> None:
            for place in places:
                try:
                    results[place] = work(self.original(rows[place]))
                except MemoryError:
                    raise
                except Exception as error:  # Pillow reports damage with many types.
                    faults[rows[place]] = error.with_traceback(None)  # That would keep the pixels alive.

        with pictures.leniently(), concurrent.futures.ThreadPoolExecutor(_THREADS, "decode") as threads:
            try:
                for thread in [threads.submit(take_turns) for _ in range(min(_THREADS, len(rows)))]:
                    thread.result()
            finally:
                list(places)  # After Ctrl-C, this leaves the threads nothing more to do.
        return [results[place] for place in sorted(results)], faults

    def _refusal(self, faults: Mapping[int, Exception]) -> UnreadableImages:
        lines = [
            one_line(f"  {self.names[row]}: {pictures.reason(faults[row])}")
            for row in sorted(faults)[:_MAX_LISTED]
        ]
        if len(faults) > _MAX_LISTED:
            lines.append(f"  and {len(faults) - _MAX_LISTED:,} more")
        count = "1 image" if len(faults) == 1 else f"{len(faults):,} images"
        remedy = "Remove these files, or save them again as JPEG or PNG, and run the same command again."
        if any(isinstance(error, pictures.MissingCodecs) for error in faults.values()):
            remedy = "Install that library: pip install imagecodecs"
        return UnreadableImages("\n".join([f"{count} cannot be read:", *lines, remedy]))


def read_any(
    given: Sequence[Path | Image.Image | np.ndarray], size: int, decoding: Decoding
) -> tuple[list[np.ndarray], list[str]]:
    """The pixels of files, PIL images and arrays in any mixture, and the warnings about their levels."""
    files = ImageList.of_files([each for each in given if isinstance(each, Path)])
    opened = [each for each in given if isinstance(each, Image.Image)]
    # For a program that passes no files, Pillow's settings are left alone.
    ranges = [*(files.level_ranges() if files else ()), *map(levels.level_range, opened)]
    decoded = iter(files.pixels(range(len(files)), size, decoding) if files else ())
    pixels = [next(decoded) if isinstance(each, Path) else to_pixels(each, size, decoding) for each in given]
    return pixels, range_warnings(ranges, [*files.names, *["an image"] * len(opened)], decoding)


def range_warnings(
    ranges: Sequence[levels.Range | None], names: Sequence[object], decoding: Decoding
) -> list[str]:
    """Names the 16-bit images that lose their detail at the decoding's white level."""
    white = decoding.white_level
    deep = [(name, *each) for name, each in zip(names, ranges, strict=True) if each]
    problems = {
        f"use almost none of the levels 0 to {white:,}, so they become nearly black or flat": [
            name for name, low, high in deep if 0 < high - low < (white + 1) * FEWEST_LEVELS / 256
        ],
        f"have levels above {white:,}, the white of the training images, so those parts become white": [
            name for name, _, high in deep if high > white
        ],
    }
    return [
        f"{len(found):,} of the 16-bit images {problem}: {shortlist(found, 3)}. "
        "Scale them to that range, or save them with 8 bits."
        for problem, found in problems.items()
        if found
    ]


def _level_range(image: Original) -> levels.Range | None:
    if isinstance(image, np.ndarray):
        return None
    with pictures.opened(image) as picture:
        return levels.level_range(picture)
