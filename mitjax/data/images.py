"""From image files and arrays of any kind to RGB pixels. Training and prediction both come through here."""

import concurrent.futures
import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from mitjax.errors import UserError
from mitjax.text import one_line

MAX_PIXELS = 80_000_000
# Not all of Pillow's: it reads some, such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_MAX_LISTED = 100
_THREADS = min(8, os.cpu_count() or 1)


class _TooLarge(ValueError):
    def __init__(self, size: str) -> None:
        super().__init__(f"{size} pixels, past the limit of {MAX_PIXELS:,}")


def open_image(file: Path | IO[bytes]) -> Image.Image:
    """Reads no more than the header."""
    Image.init()
    try:
        picture = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise _TooLarge("far too many") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError("empty, damaged, or not JPEG, PNG or another supported format") from error
    if picture.width * picture.height > MAX_PIXELS:
        picture.close()
        raise _TooLarge(f"{picture.width:,}×{picture.height:,}")
    return picture


def to_pixels(image: Image.Image | np.ndarray, size: int) -> np.ndarray:
    """The whole image, upright, as uint8 RGB of `size`×`size`. Takes what `is_image_shape` accepts."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    return np.asarray(_rgb(_upright(image)).resize((size, size), Image.Resampling.BICUBIC))


def is_image_shape(shape: Sequence[int]) -> bool:
    """Height and width, then nothing or the channels of grey, RGB or RGBA."""
    return len(shape) >= 2 and min(shape) > 0 and tuple(shape[2:]) in ((), (1,), (3,), (4,))


def measure(files: Sequence[Path], root: Path | None = None) -> np.ndarray:
    """Each file's (width, height). Refuses unreadable files, named from `root`."""
    sizes, faults = np.zeros((len(files), 2), int), {}
    with quietly():
        for row, file in enumerate(files):
            try:
                with open_image(file) as picture:
                    sizes[row] = picture.size
            except Exception as error:  # Pillow reports damage with many types.
                faults[file] = error
    if any(isinstance(error, _TooLarge) for error in faults.values()):
        raise _refusal(faults, root)
    if faults:
        raise _refusal(_all_faults(files), root)
    return sizes


def read(files: Sequence[Path], rows: slice, size: int, root: Path | None = None) -> list[np.ndarray]:
    """Decodes `files[rows]`. If one is damaged, the error lists every damaged one of `files`."""
    results = _decode(files[rows], size)
    if faults := _faults(files[rows], results):
        raise _refusal(_all_faults(files) | faults, root)
    return [pixels for pixels in results if isinstance(pixels, np.ndarray)]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Pillow warns of odd metadata, and of sizes that we refuse anyway, without naming the file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _upright(picture: Image.Image) -> Image.Image:
    picture.load()
    # Damaged metadata is no reason to refuse intact pixels.
    with contextlib.suppress(Exception):
        return ImageOps.exif_transpose(picture)
    return picture


def _rgb(picture: Image.Image) -> Image.Image:
    # Pillow's own conversion would clip all deeper levels to white.
    if picture.mode.startswith("I") or picture.mode == "F":
        levels, white = np.asarray(picture), 1 if picture.mode == "F" else 65535
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(f"its levels run from {levels.min()} to {levels.max()}, outside 0 to {white}")
        picture = Image.fromarray(np.rint(levels * np.float32(255 / white)).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _decode(files: Sequence[Path], size: int) -> list[np.ndarray | Exception]:
    def decode(file: Path) -> np.ndarray | Exception:
        try:
            with open_image(file) as picture:
                return to_pixels(picture, size)
        except Exception as error:
            return error.with_traceback(None)  # The traceback would keep the pixels alive.

    with quietly(), concurrent.futures.ThreadPoolExecutor(_THREADS, "decode") as threads:
        return list(threads.map(decode, files))


def _faults(files: Sequence[Path], results: Sequence[np.ndarray | Exception]) -> dict[Path, Exception]:
    return {file: each for file, each in zip(files, results, strict=True) if isinstance(each, Exception)}


def _all_faults(files: Sequence[Path]) -> dict[Path, Exception]:
    return _faults(files, _decode(files, 1))


def _refusal(faults: Mapping[Path, Exception], root: Path | None) -> UserError:
    lines = [
        one_line(f"  {file.relative_to(root) if root else file}: {getattr(error, 'strerror', None) or error}")
        for file, error in list(faults.items())[:_MAX_LISTED]
    ]
    if len(faults) > _MAX_LISTED:
        lines.append(f"  and {len(faults) - _MAX_LISTED:,} more")
    count = "1 image" if len(faults) == 1 else f"{len(faults):,} images"
    remedy = "Remove these files, or save them again as JPEG or PNG, and run the same command again."
    return UserError("\n".join([f"{count} cannot be read:", *lines, remedy]))
