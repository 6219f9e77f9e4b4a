"""Pictures: images that Pillow has opened, whatever their metadata holds."""

import contextlib
import io
import logging
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin

# An image as it came: a file, the content of one, or uint8 pixels of a shape that `is_image_shape` accepts.
Original = Path | bytes | np.ndarray

MAX_PIXELS = 80_000_000
# Not all of Pillow's: it reads some, such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_JPEG_START, _EXIF_START = b"\xff\xd8\xff", b"Exif\0\0"
_WHITE_IS_ZERO = 0
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# As much memory as the largest image takes.
_MAX_METADATA_BYTES = 256 << 20
_SETTINGS_LOCK = threading.Lock()
_lenient_settings, _lenient_blocks = contextlib.ExitStack(), 0


class TooLarge(ValueError):
    def __init__(self, size: str) -> None:
        super().__init__(f"{size} pixels, past the limit of {MAX_PIXELS:,}")


class MissingCodecs(ValueError):
    pass


@contextlib.contextmanager
def opened(image: Original | Image.Image) -> Iterator[Image.Image]:
    """Pillow decodes the pixels only once they are asked for. How it does so is the block's to change."""
    if isinstance(image, np.ndarray):
        yield Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    elif isinstance(image, Image.Image):
        # The caller's own picture must stay as it is.
        is_ours_to_read = is_undecoded(image) and (image.format in _FORMATS or is_jpeg(image))
        yield _open(io.BytesIO(content_of(image))) if is_ours_to_read else image
    else:
        # Given a file's name, Pillow maps an uncompressed TIFF, and scrambles it if it lies on its side.
        with image.open("rb") if isinstance(image, Path) else io.BytesIO(image) as file:
            picture = _open(file)
            _check_size(*picture.size)
            yield picture


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Height and width, then nothing or the channels of grey, RGB or RGBA."""
    return len(shape) >= 2 and min(shape) > 0 and shape[2:] in ((), (1,), (3,), (4,))


def is_jpeg(picture: Image.Image) -> bool:
    return picture.format in ("JPEG", "MPO")  # Phones save the second kind, with a depth map or a preview.


def is_undecoded(picture: Image.Image) -> bool:
    """Whether it is still just the first frame of an open file, so that `content_of` holds the same image."""
    return (
        isinstance(picture, ImageFile.ImageFile)
        and bool(picture.tile and picture.fp)
        and not picture.decoderconfig
        and picture.tell() == 0
    )


def content_of(picture: Image.Image, size: int = -1) -> bytes:
    assert isinstance(picture, ImageFile.ImageFile) and picture.fp
    picture.fp.seek(0)
    return picture.fp.read(size)


def tiff_tags(picture: Image.Image) -> Mapping[int, Any]:
    """Empty for any other kind of picture."""
    return getattr(picture, "tag_v2", None) or picture.info.get("tiff_tags", {})


def deep_levels(content: bytes) -> np.ndarray:
    """All bits of a PNG or a TIFF."""
    try:
        import imagecodecs  # Few images need it, so a server may lack it.
    except ImportError as error:
        raise MissingCodecs("its 16-bit levels need the library imagecodecs") from error
    return (imagecodecs.png_decode if content.startswith(b"\x89PNG") else imagecodecs.tiff_decode)(content)


def is_raw_photo(picture: Image.Image) -> bool:
    """Most cameras' raw files are TIFFs, of which Pillow would read only the preview."""
    tags = tiff_tags(picture)
    is_preview = tags.get(ExifTags.Base.NewSubfileType) == 1 and ExifTags.Base.SubIFDs in tags
    is_canon = bool(tags) and is_undecoded(picture) and content_of(picture, 10).endswith(b"CR")
    return is_preview or is_canon or ExifTags.Base.DNGVersion in tags


def is_white_at_zero(tags: Mapping[int, Any]) -> bool:
    return tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO


def turn_of(picture: Image.Image) -> Image.Transpose | None:
    """What its EXIF or XMP asks for. Reads that one tag, so that no other can get in its way."""
    # Damaged metadata is no reason to refuse intact pixels.
    with contextlib.suppress(Exception):
        # A PNG's own method would decode the pixels, to look for metadata behind them.
        value = Image.Image.getexif(picture)[ExifTags.Base.Orientation]
        # Some programs store the number as a byte, or as text.
        return _TURNS.get(value[0] & 0x0F if isinstance(value, bytes) else int(value))
    return None


def turned(picture: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return picture if turn is None else picture.transpose(turn)


@contextlib.contextmanager
def leniently() -> Iterator[None]:
    """Lifts Pillow's limit on a PNG's metadata, and drops the libraries' warnings, which name no file.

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
    log = logging.getLogger("imagecodecs")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
        PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = limits
        with contextlib.suppress(ValueError):  # The program may have reset its filters.
            filters.remove(ignored)


def reason(error: Exception) -> str:
    if "MAX_TEXT" in str(error):
        return f"its metadata is past the limit of {_MAX_METADATA_BYTES >> 20} MB"
    return getattr(error, "strerror", None) or str(error)


def _open(file: IO[bytes]) -> Image.Image:
    Image.init()
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise TooLarge("far too many") from error
    except Image.UnidentifiedImageError as error:
        file.seek(0)
        head = file.read(16)
        with contextlib.suppress(Image.UnidentifiedImageError):
            if head.startswith(_JPEG_START):
                return _jpeg_with_odd_exif(head + file.read())
            if head.startswith((b"II*\0", b"MM\0*", b"II+\0")) and (picture := _deep_negative(head, file)):
                return picture
        raise ValueError("empty, damaged, or not JPEG, PNG or another supported format") from error


def _jpeg_with_odd_exif(content: bytes) -> Image.Image:
    """Pillow takes a file for no JPEG if the resolution in its EXIF is a short text. So it gets that late."""
    picture = Image.open(io.BytesIO(content.replace(_EXIF_START, _EXIF_START.lower())), formats=["JPEG"])
    picture.info["exif"] = content.partition(_EXIF_START)[2]
    return picture


def _deep_negative(head: bytes, file: IO[bytes]) -> Image.Image | None:
    """A grey WhiteIsZero TIFF of over 8 bits. Pillow opens only some of them. `levels` inverts them all."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(head if head.startswith(b"II+") else head[:8])
    file.seek(tags.next)
    tags.load(file)
    if not is_white_at_zero(tags) or tags.get(ExifTags.Base.BitsPerSample) not in ((12,), (16,), (32,)):
        return None
    _check_size(tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
    file.seek(0)
    picture = Image.fromarray(deep_levels(file.read()))
    picture.info["tiff_tags"] = tags
    return turned(picture, _TURNS.get(tags.get(ExifTags.Base.Orientation, 1)))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLarge(f"{width:,}×{height:,}")
