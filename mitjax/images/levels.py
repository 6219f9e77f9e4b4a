"""Brings deep images, which have more than 8 bits to a channel, to 8 bits."""

import sys
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mitjax.images import opening
from mitjax.images.decoding import FIRST_VERSION, FULL_WHITE, Decoding
from mitjax.text import shortlist

# The darkest and the brightest level.
Range = tuple[int, int]

# Sensors of 8, 10, 12 and 14 bits often save their levels unscaled, in files of 16.
_WHITE_LEVELS = (255, 1023, 4095, 16383, FULL_WHITE)
# Of 256. An image with no more than these has lost most of its detail.
FEWEST_LEVELS = 16
# Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one.
_OPPOSITE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SEPARATE_PLANES = 2
_GREY_WITH_ALPHA = "LA;16B"
_DEEP_COLOUR = {f"{mode};16{order}" for mode in ("RGB", "RGBA", "RGBX") for order in _OPPOSITE_ORDER}


def white_level_for(brightest: int) -> int:
    return next(level for level in _WHITE_LEVELS if brightest <= level or level == FULL_WHITE)


def level_range(picture: Image.Image) -> Range | None:
    """None, without decoding it, unless the image has 16 or 32 bits."""
    if _has_deep_colour(picture):
        levels = _colour_levels(picture)
    elif picture.mode.startswith("I"):
        levels = _grey_levels(picture, inverts=is_inverted(picture))
    else:
        return None
    return int(levels.min()), int(levels.max())


def range_warnings(ranges: Sequence[Range | None], names: Sequence[object], decoding: Decoding) -> list[str]:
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


def is_inverted(picture: Image.Image) -> bool:
    """Pillow inverts a WhiteIsZero TIFF of up to 8 bits, and leaves a deeper one as a negative."""
    tags = getattr(picture, "tag_v2", {})
    return (
        _is_deep_grey(picture) and tags.get(ExifTags.Base.PhotometricInterpretation) == opening.WHITE_IS_ZERO
    )


def to_8_bits(picture: Image.Image, decoding: Decoding) -> Image.Image:
    """Pillow's own conversion would clip deep grey to white, and turn dim colour black."""
    if (
        _has_deep_planes(picture)
        and picture.info["compression"] == "raw"
        and decoding.version > FIRST_VERSION
    ):
        raise ValueError("it is an uncompressed TIFF with 16-bit colour planes, which Pillow scrambles")
    if _is_deep_grey(picture):
        levels = _grey_levels(picture, inverts=is_inverted(picture) and decoding.inverts_deep_tiffs)
        scaled = _scaled(levels, 1 if picture.mode == "F" else decoding.white_level)
    elif decoding.white_level < FULL_WHITE and _has_deep_colour(picture):
        scaled = _scaled(_colour_levels(picture), decoding.white_level)
        if picture.mode == "RGBA":
            scaled.putalpha(opening.reopen(picture).getchannel("A"))
    else:
        return picture
    # The metadata gives the orientation, except that a TIFF was turned as it was decoded.
    if picture.format != "TIFF":
        scaled.info = {key: value for key, value in picture.info.items() if key != "transparency"}
    return scaled


def _scaled(levels: np.ndarray, white: int) -> Image.Image:
    return Image.fromarray(np.rint(levels * np.float32(255 / white)).clip(max=255).astype(np.uint8))


def _is_deep_grey(picture: Image.Image) -> bool:
    return picture.mode.startswith("I") or picture.mode == "F"


def _grey_levels(picture: Image.Image, inverts: bool) -> np.ndarray:
    levels, white = np.asarray(picture), 1 if picture.mode == "F" else FULL_WHITE
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its levels run from {levels.min()} to {levels.max()}, outside 0 to {white}")
    if not inverts:
        return levels
    bits = getattr(picture, "tag_v2", {})[ExifTags.Base.BitsPerSample][0]
    return min(white, 2**bits - 1) - levels


def _has_deep_planes(picture: Image.Image) -> bool:
    """Whether it is a TIFF that stores each colour apart, with 16 bits. Its low bytes are out of reach."""
    tags = getattr(picture, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    return is_planar and tags.get(ExifTags.Base.BitsPerSample, ())[:2] == (16, 16)


def _has_deep_colour(picture: Image.Image) -> bool:
    return (
        picture.format in ("PNG", "TIFF", "PPM")
        and opening.is_undecoded(picture)
        and _raw_mode(picture) in {*_DEEP_COLOUR, _GREY_WITH_ALPHA}
        and not _has_deep_planes(picture)
    )


def _colour_levels(picture: Image.Image) -> np.ndarray:
    raw_mode = _raw_mode(picture)
    if raw_mode == _GREY_WITH_ALPHA:
        pixel_bytes = _decoded_as(picture, "RGBA")
        return pixel_bytes[..., 0] << 8 | pixel_bytes[..., 1]
    opposite = raw_mode[:-1] + _OPPOSITE_ORDER[raw_mode[-1]]
    return (_decoded_as(picture, raw_mode) << 8 | _decoded_as(picture, opposite))[..., :3]


def _raw_mode(picture: Image.Image) -> str:
    """How the file lays out a pixel."""
    assert isinstance(picture, ImageFile.ImageFile)
    codec, _, _, arguments = picture.tile[0]
    if codec == "ppm" and arguments == ("RGB", FULL_WHITE):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decoded_as(picture: Image.Image, raw_mode: str) -> np.ndarray:
    copy = opening.reopen(picture)
    if copy.format == "PPM":  # Its own decoder knows no byte order.
        copy.tile = [copy.tile[0]._replace(codec_name="raw", args=raw_mode)]
    copy.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in copy.tile
    ]
    return np.asarray(copy).astype(np.uint16)
