"""The levels of deep images, which have more than 8 bits to a channel."""

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mitjax.images import pictures
from mitjax.images.decoding import FULL_WHITE, Decoding

# The darkest and the brightest level.
Range = tuple[int, int]

_SEPARATE_PLANES = 2
# Pillow's names for the layouts of a pixel in a file, of which it keeps only each level's high byte.
_DEEP_COLOUR = {f"{mode};16{order}" for mode in ("LA", "RGB", "RGBA", "RGBX") for order in "BLN"}


def level_range(picture: Image.Image) -> Range | None:
    """None, without decoding it, unless the image has 16 or 32 bits."""
    if _has_deep_colour(picture):
        levels, _ = _colour_and_alpha(picture)
    elif picture.mode.startswith("I"):
        levels = _grey(picture, inverts=True)
    else:
        return None
    return int(levels.min()), int(levels.max())


def to_8_bits(picture: Image.Image, decoding: Decoding) -> Image.Image:
    """Pillow's own conversion would clip deep grey to white, and turn dim colour black."""
    if decoding.refuses_doubts and _has_deep_planes(picture) and picture.info["compression"] == "raw":
        raise ValueError("it is an uncompressed TIFF with 16-bit colour planes, which Pillow scrambles")
    if picture.mode.startswith(("I", "F")):
        levels = _grey(picture, decoding.inverts_deep_tiffs)
        scaled = _scaled(levels, 1 if picture.mode == "F" else decoding.white_level)
    elif decoding.white_level < FULL_WHITE and _has_deep_colour(picture):
        levels, alpha = _colour_and_alpha(picture)
        scaled = _scaled(levels, decoding.white_level)
        if alpha is not None:
            scaled.putalpha(Image.fromarray((alpha >> 8).astype(np.uint8)))
        if picture.format == "TIFF":
            scaled = pictures.turned(scaled, pictures.turn_of(picture))
    else:
        return picture
    # The metadata gives the orientation, except that a TIFF is upright by now.
    if picture.format != "TIFF":
        scaled.info = {key: value for key, value in picture.info.items() if key != "transparency"}
    return scaled


def _scaled(levels: np.ndarray, white: int) -> Image.Image:
    return Image.fromarray(np.rint(levels * np.float32(255 / white)).clip(max=255).astype(np.uint8))


def _grey(picture: Image.Image, inverts: bool) -> np.ndarray:
    """Pillow inverts a WhiteIsZero TIFF of up to 8 bits, and leaves a deeper one as a negative."""
    levels, white = np.asarray(picture), 1 if picture.mode == "F" else FULL_WHITE
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its levels run from {levels.min()} to {levels.max()}, outside 0 to {white}")
    if inverts and pictures.is_white_at_zero(tags := pictures.tiff_tags(picture)):
        return min(white, 2 ** tags[ExifTags.Base.BitsPerSample][0] - 1) - levels
    return levels


def _has_deep_planes(picture: Image.Image) -> bool:
    """Whether it is a TIFF that stores each colour apart, with 16 bits. Only its high bytes are read."""
    tags = pictures.tiff_tags(picture)
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    return is_planar and tags.get(ExifTags.Base.BitsPerSample, ())[:2] == (16, 16)


def _has_deep_colour(picture: Image.Image) -> bool:
    if picture.format not in ("PNG", "TIFF", "PPM") or not pictures.is_undecoded(picture):
        return False
    assert isinstance(picture, ImageFile.ImageFile)
    codec, _, _, arguments = picture.tile[0]
    if codec == "ppm":
        return arguments == ("RGB", FULL_WHITE)
    layout = arguments[0] if isinstance(arguments, tuple) else arguments
    return layout in _DEEP_COLOUR and not _has_deep_planes(picture)


def _colour_and_alpha(picture: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """All 16 bits, as the file has them: not yet upright."""
    assert isinstance(picture, ImageFile.ImageFile)
    content = pictures.content_of(picture)
    if picture.format == "PPM":  # After its header, it is a bare array.
        shape = picture.height, picture.width, 3
        levels = np.frombuffer(content, ">u2", np.prod(shape), picture.tile[0].offset).reshape(shape)
    else:
        levels = pictures.deep_levels(content)
    colour = levels[..., 0] if levels.shape[2] == 2 else levels[..., :3]
    return colour, levels[..., -1] if picture.mode == "RGBA" else None
