"""From image files and arrays of any kind to RGB pixels. Training and prediction both come through here."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from mitjax.data import levels, opening, orientation, survey
from mitjax.data.decoding import NEWEST, Decoding
from mitjax.data.opening import open_image
from mitjax.errors import UserError
from mitjax.text import one_line

_MAX_LISTED = 100
_THREADS = min(8, os.cpu_count() or 1)
_FILES_AT_ONCE = 1024

T = TypeVar("T")


def to_pixels(image: Image.Image | np.ndarray, size: int, decoding: Decoding = NEWEST) -> np.ndarray:
    """The whole image, upright, as uint8 RGB of `size`×`size`. Takes what `is_image_shape` accepts."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    is_large_jpeg = survey.is_jpeg(image) and survey.is_worth_a_draft(image.size, size)
    if decoding.drafts_jpegs and is_large_jpeg and opening.is_undecoded(image):
        return np.asarray(_drafted(opening.reopen(image), size))
    upright = orientation.upright if decoding.always_rotates else orientation.upright_as_at_first
    picture = _rgb(upright(levels.to_8_bits(image, decoding)))
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))


def is_image_shape(shape: Sequence[int]) -> bool:
    """Height and width, then nothing or the channels of grey, RGB or RGBA."""
    return len(shape) >= 2 and min(shape) > 0 and tuple(shape[2:]) in ((), (1,), (3,), (4,))


def measure(files: Sequence[Path], root: Path | None = None) -> list[survey.Header]:
    """Decodes only 16-bit images. Refuses unreadable files, named from `root`."""
    headers, faults = _open_each(files, survey.Header.of)
    if any(isinstance(error, opening.TooLarge) for error in faults.values()):
        raise _refusal(faults, root)
    if faults:
        raise _refusal(_all_faults(files) | faults, root)
    return headers


def read(
    files: Sequence[Path], rows: slice, size: int, root: Path | None = None, decoding: Decoding = NEWEST
) -> list[np.ndarray]:
    """Decodes `files[rows]`. If one is damaged, the error lists every damaged one of `files`."""
    pixels, faults = _open_each(files[rows], functools.partial(to_pixels, size=size, decoding=decoding))
    if faults:
        raise _refusal(_all_faults(files) | faults, root)
    return pixels


def read_any(
    given: Sequence[Path | Image.Image | np.ndarray], size: int, decoding: Decoding
) -> tuple[list[np.ndarray], list[str]]:
    """The pixels of files, PIL images and arrays in any mixture, and the warnings about their levels."""
    files = [each for each in given if isinstance(each, Path)]
    pictures = [each for each in given if isinstance(each, Image.Image)]
    ranges = [*(header.level_range for header in measure(files)), *map(levels.level_range, pictures)]
    decoded = iter(read(files, slice(None), size, decoding=decoding))
    pixels = [next(decoded) if isinstance(each, Path) else to_pixels(each, size, decoding) for each in given]
    return pixels, levels.range_warnings(ranges, files + ["an image"] * len(pictures), decoding)


def _drafted(jpeg: Image.Image, size: int) -> Image.Image:
    least = survey.least_draft_side(size)
    # The draft's sides are rounded up. The box is the part of it that the whole image covers.
    _, box = jpeg.draft(None, (least, least)) or (None, None)
    square = jpeg.convert("RGB").resize((size, size), Image.Resampling.BICUBIC, box)
    turn = orientation.turn_of(jpeg)
    return square if turn is None else square.transpose(turn)


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _open_each(
    files: Sequence[Path], function: Callable[[Image.Image], T]
) -> tuple[list[T], dict[Path, Exception]]:
    """The results for the files that can be read, and the faults of the others."""

    def attempt(file: Path) -> T | Exception:
        try:
            with open_image(file) as picture:
                return function(picture)
        except Exception as error:  # Pillow reports damage with many types.
            return error.with_traceback(None)  # The traceback would keep the pixels alive.

    if not files:  # A program that passes arrays is spared the lock on Pillow's settings.
        return [], {}
    outcomes: list[T | Exception] = []
    with opening.leniently(), concurrent.futures.ThreadPoolExecutor(_THREADS, "decode") as threads:
        for start in range(0, len(files), _FILES_AT_ONCE):
            outcomes += threads.map(attempt, files[start : start + _FILES_AT_ONCE])
    faults = {file: each for file, each in zip(files, outcomes, strict=True) if isinstance(each, Exception)}
    return [each for each in outcomes if not isinstance(each, Exception)], faults


def _all_faults(files: Sequence[Path]) -> dict[Path, Exception]:
    return _open_each(files, functools.partial(to_pixels, size=1))[1]


def _refusal(faults: Mapping[Path, Exception], root: Path | None) -> UserError:
    lines = [
        one_line(f"  {file.relative_to(root) if root else file}: {opening.reason(error)}")
        for file, error in list(faults.items())[:_MAX_LISTED]
    ]
    if len(faults) > _MAX_LISTED:
        lines.append(f"  and {len(faults) - _MAX_LISTED:,} more")
    count = "1 image" if len(faults) == 1 else f"{len(faults):,} images"
    remedy = "Remove these files, or save them again as JPEG or PNG, and run the same command again."
    return UserError("\n".join([f"{count} cannot be read:", *lines, remedy]))
