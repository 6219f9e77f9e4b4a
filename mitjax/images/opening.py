"""Opens image files, whatever their metadata holds."""

import contextlib
import io
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

MAX_PIXELS = 80_000_000
WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
# Not all of Pillow's: it reads some, such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
# As much memory as the largest image takes.
_MAX_METADATA_BYTES = 256 << 20
_SETTINGS_LOCK = threading.Lock()
_lenient_settings, _lenient_blocks = contextlib.ExitStack(), 0


class TooLarge(ValueError):
    def __init__(self, size: str) -> None:
        super().__init__(f"{size} pixels, past the limit of {MAX_PIXELS:,}")


class _JpegWithOddResolution(JpegImagePlugin.JpegImageFile):
    """Pillow takes a file for no JPEG if the resolution in its EXIF is a short text."""

    def _read_dpi_from_exif(self) -> None:
        pass


class _DeepWhiteIsZeroTiff(TiffImagePlugin.TiffImageFile):
    """Pillow opens only some of these, such as the little-endian ones. `levels` inverts them all."""

    def _setup(self) -> None:
        tags, key = self.tag_v2, ExifTags.Base.PhotometricInterpretation
        if tags.get(key) != WHITE_IS_ZERO or tags.get(ExifTags.Base.BitsPerSample, (1,))[0] <= 8:
            raise SyntaxError("another kind of TIFF")
        tags[key] = _BLACK_IS_ZERO
        super()._setup()
        tags[key] = WHITE_IS_ZERO


def open_image(file: Path | IO[bytes]) -> ImageFile.ImageFile:
    """Decodes no more than the header."""
    picture = _open(file)
    if picture.width * picture.height > MAX_PIXELS:
        picture.close()
        raise TooLarge(f"{picture.width:,}×{picture.height:,}")
    return picture


def open_original(original: bytes | np.ndarray) -> Image.Image | np.ndarray:
    """Takes the content of an image file, or pixels."""
    return open_image(io.BytesIO(original)) if isinstance(original, bytes) else original


def is_undecoded(picture: Image.Image) -> bool:
    """Whether it is still just the first frame of an open file, so that `reopen` gives the same image."""
    return (
        isinstance(picture, ImageFile.ImageFile)
        and bool(picture.tile and picture.fp)
        and not picture.decoderconfig
        and picture.tell() == 0
    )


def reopen(picture: Image.Image) -> ImageFile.ImageFile:
    """A copy whose decoding can be changed without touching an image that belongs to the caller."""
    assert isinstance(picture, ImageFile.ImageFile) and picture.fp
    picture.fp.seek(0)
    return _open(io.BytesIO(picture.fp.read()))


@contextlib.contextmanager
def leniently() -> Iterator[None]:
    """Lifts Pillow's limit of 1 MB on a PNG's metadata, and drops its warnings, which name no file.

    Both are settings of the whole process. The first thread to enter changes them, and the last to leave puts
    them back, so threads decode side by side.
    """
    global _lenient_blocks
    with _SETTINGS_LOCK:
        if not _lenient_blocks:
            _lenient_settings.enter_context(_changed_settings())
        _lenient_blocks += 1
    try:
        yield
    finally:
        with _SETTINGS_LOCK:
            _lenient_blocks -= 1
            if not _lenient_blocks:
                _lenient_settings.close()


@contextlib.contextmanager
def _changed_settings() -> Iterator[None]:
    # Not `catch_warnings`, which would also undo what other threads do to the filters meanwhile.
    filters, ignored = cast(list[Any], warnings.filters), ("ignore", None, Warning, re.compile(r"PIL\."), 0)
    filters.insert(0, ignored)
    limits = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_METADATA_BYTES
    try:
        yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = limits
        with contextlib.suppress(ValueError):  # The program may have reset its filters.
            filters.remove(ignored)


def reason(error: Exception) -> str:
    if "MAX_TEXT" in str(error):
        return f"its metadata is past the limit of {_MAX_METADATA_BYTES >> 20} MB"
    return getattr(error, "strerror", None) or str(error)


def _open(file: Path | IO[bytes]) -> ImageFile.ImageFile:
    Image.init()
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise TooLarge("far too many") from error
    except Image.UnidentifiedImageError as error:
        for kind in (_JpegWithOddResolution, _DeepWhiteIsZeroTiff):
            if not isinstance(file, Path):
                file.seek(0)
            with contextlib.suppress(SyntaxError):  # Pillow's way to say "not my format".
                return kind(file)
        raise ValueError("empty, damaged, or not JPEG, PNG or another supported format") from error
