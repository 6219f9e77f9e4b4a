"""Turns a photo upright, as its EXIF or XMP asks."""

import contextlib

from PIL import ExifTags, Image, ImageOps

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def turn_of(picture: Image.Image) -> Image.Transpose | None:
    """Reads that one tag, so that no other can get in its way."""
    # Damaged metadata is no reason to refuse intact pixels.
    with contextlib.suppress(Exception):
        # A PNG's own method would decode the pixels, to look for metadata behind them.
        value = Image.Image.getexif(picture)[ExifTags.Base.Orientation]
        # Some programs store the number as a byte, or as text.
        return _TURNS.get(value[0] & 0x0F if isinstance(value, bytes) else int(value))
    return None


def upright(picture: Image.Image) -> Image.Image:
    picture.load()  # This already turns a TIFF, and removes its tag.
    turn = turn_of(picture)
    return picture if turn is None else picture.transpose(turn)


def upright_as_at_first(picture: Image.Image) -> Image.Image:
    """The first decoding. Pillow writes all tags again here, so one of an odd type cancels the turn."""
    picture.load()
    with contextlib.suppress(Exception):
        return ImageOps.exif_transpose(picture)
    return picture
