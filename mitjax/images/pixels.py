"""From image files and arrays of any kind to RGB pixels. Training and prediction both come through here."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from mitjax.errors import UserError
from mitjax.images import cropping, levels, opening, orientation, survey
from mitjax.images.decoding import NEWEST, Decoding
from mitjax.images.opening import open_image
from mitjax.text import one_line

_MAX_LISTED = 100
_THREADS = min(8, os.cpu_count() or 1)
_FILES_AT_ONCE = 1024

K = TypeVar("K")
T = TypeVar("T")


def to_pixels(image: Image.Image | np.ndarray, size: int, decoding: Decoding = NEWEST) -> np.ndarray:
    """The image, upright, as uint8 RGB of `size`×`size`. Takes what `is_image_shape` accepts."""
    if share := decoding.centre_crop:
        return cut(image, functools.partial(cropping.centre_box, share=share, size=size), size, decoding)
    image = as_picture(image)
    if _can_draft(image, decoding) and survey.is_worth_a_draft(image.size, size):
        return np.asarray(_drafted(opening.reopen(image), size))
    return np.asarray(_decoded(image, decoding).resize((size, size), Image.Resampling.BICUBIC))


def cut(
    image: Image.Image | np.ndarray, choose: Callable[[int, int], cropping.Box], size: int, decoding: Decoding
) -> np.ndarray:
    """The box that `choose` picks from the image's width and height, resized bilinearly to `size`×`size`."""
    image = as_picture(image)
    if _can_draft(image, decoding):
        left, top, right, bottom = box = choose(*image.size)
        if survey.is_worth_a_draft((right - left, bottom - top), size):
            return np.asarray(_drafted_box(opening.reopen(image), box, size))
    picture = _decoded(image, decoding)
    return np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR, choose(*picture.size)))


def as_picture(image: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(image, np.ndarray):
        return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    return image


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


def each_or_refuse(names: Sequence[str], work: Callable[[int], T]) -> list[T]:
    """`work(position)` for each of the named images, in parallel. The error lists all for which it fails."""
    results, faults = _attempt_each(range(len(names)), work)
    if faults:
        raise _refusal({Path(names[position]): error for position, error in faults.items()}, None)
    return results


def _can_draft(image: Image.Image, decoding: Decoding) -> bool:
    return decoding.drafts_jpegs and survey.is_jpeg(image) and opening.is_undecoded(image)


def _decoded(image: Image.Image, decoding: Decoding) -> Image.Image:
    upright = orientation.upright if decoding.always_rotates else orientation.upright_as_at_first
    return _rgb(upright(levels.to_8_bits(image, decoding)))


def _drafted(jpeg: Image.Image, size: int) -> Image.Image:
    least = survey.least_draft_side(size)
    # The draft's sides are rounded up. The box is the part of it that the whole image covers.
    _, box = jpeg.draft(None, (least, least)) or (None, None)
    return _turned(_rgb(jpeg).resize((size, size), Image.Resampling.BICUBIC, box), jpeg)


def _drafted_box(jpeg: Image.Image, box: cropping.Box, size: int) -> Image.Image:
    """The box is cut before the photo is turned. A turn changes neither the middle nor the odds of a box."""
    (left, top, right, bottom), (width, height) = box, jpeg.size
    shrinkage = min(right - left, bottom - top) // survey.least_draft_side(size)
    _, whole = jpeg.draft(None, (width // shrinkage, height // shrinkage)) or (None, (0, 0, width, height))
    scale = whole[2] / width
    drafted = scale * left, scale * top, scale * right, scale * bottom
    return _turned(_rgb(jpeg).resize((size, size), Image.Resampling.BILINEAR, drafted), jpeg)


def _turned(square: Image.Image, jpeg: Image.Image) -> Image.Image:
    turn = orientation.turn_of(jpeg)
    return square if turn is None else square.transpose(turn)


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")  # Which would copy it.


def _open_each(
    files: Sequence[Path], function: Callable[[Image.Image], T]
) -> tuple[list[T], dict[Path, Exception]]:
    def work(file: Path) -> T:
        with open_image(file) as picture:
            return function(picture)

    return _attempt_each(files, work)


def _attempt_each(keys: Sequence[K], work: Callable[[K], T]) -> tuple[list[T], dict[K, Exception]]:
    """The results for the images that can be read, and the faults of the others."""

    def attempt(key: K) -> T | Exception:
        try:
            return work(key)
        except Exception as error:  # Pillow reports damage with many types.
            return error.with_traceback(None)  # The traceback would keep the pixels alive.

    if not keys:  # For a program that passes arrays, Pillow's settings are left alone.
        return [], {}
    outcomes: list[T | Exception] = []
    with opening.leniently(), concurrent.futures.ThreadPoolExecutor(_THREADS, "decode") as threads:
        for start in range(0, len(keys), _FILES_AT_ONCE):
            outcomes += threads.map(attempt, keys[start : start + _FILES_AT_ONCE])
    faults = {key: each for key, each in zip(keys, outcomes, strict=True) if isinstance(each, Exception)}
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
