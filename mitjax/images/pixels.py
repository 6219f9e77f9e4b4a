"""From an image of any kind to RGB pixels. Training and prediction both come through here."""

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from mitjax.images import cropping, levels, pictures
from mitjax.images.decoding import NEWEST, Decoding
from mitjax.images.pictures import Original

# A JPEG can be shrunk by 2, 4 or 8 as it is decoded. Stopping at this multiple of the final size keeps a
# photo within about one grey level, on average, of the fully decoded one.
_DRAFT_MARGIN = 1.5


def to_pixels(image: Original | Image.Image, size: int, decoding: Decoding = NEWEST) -> np.ndarray:
    """The image, upright, as uint8 RGB of `size`×`size`."""
    if isinstance(image, np.ndarray) and image.shape == (size, size, 3) and image.dtype == np.uint8:
        return image
    if share := decoding.centre_crop:
        return cut(image, functools.partial(cropping.centre_box, share=share, size=size), size, decoding)
    with pictures.opened(image) as picture:
        least = math.ceil(_DRAFT_MARGIN * size)
        if _can_draft(picture, decoding) and min(picture.size) >= 2 * least:
            # The draft's sides are rounded up. The box is the part of it that the whole image covers.
            _, box = picture.draft(None, (least, least)) or (None, None)
            return _from_draft(picture, box, size, Image.Resampling.BICUBIC)
        return np.asarray(decoded(picture, decoding).resize((size, size), Image.Resampling.BICUBIC))


def cut(
    image: Original | Image.Image, choose: Callable[[int, int], cropping.Box], size: int, decoding: Decoding
) -> np.ndarray:
    """The box that `choose` picks from the image's width and height, resized bilinearly to `size`×`size`."""
    with pictures.opened(image) as picture:
        if _can_draft(picture, decoding):
            # This box is cut before the photo is turned, which changes neither the middle nor a box's odds.
            width, height = picture.size
            left, top, right, bottom = choose(width, height)
            shrinkage = min(right - left, bottom - top) // math.ceil(_DRAFT_MARGIN * size)
            if shrinkage >= 2:
                draft = picture.draft(None, (width // shrinkage, height // shrinkage))
                scale = draft[1][2] / width if draft else 1
                box = scale * left, scale * top, scale * right, scale * bottom
                return _from_draft(picture, box, size, Image.Resampling.BILINEAR)
        whole = decoded(picture, decoding)
        return np.asarray(whole.resize((size, size), Image.Resampling.BILINEAR, choose(*whole.size)))


def _can_draft(picture: Image.Image, decoding: Decoding) -> bool:
    return decoding.drafts_jpegs and pictures.is_jpeg(picture) and pictures.is_undecoded(picture)


def _from_draft(
    jpeg: Image.Image, box: tuple[float, float, float, float] | None, size: int, resampling: Image.Resampling
) -> np.ndarray:
    square = _rgb(jpeg).resize((size, size), resampling, box)
    return np.asarray(pictures.turned(square, pictures.turn_of(jpeg)))


def decoded(picture: Image.Image, decoding: Decoding) -> Image.Image:
    """The whole picture, upright and in RGB."""
    if decoding.sifts_files and pictures.is_raw_photo(picture):
        raise ValueError("it is a camera's raw file, or another TIFF that starts with a preview")
    picture = levels.to_8_bits(picture, decoding)
    picture.load()  # This already turns a TIFF, and removes its tag.
    if decoding.always_rotates:
        return _rgb(pictures.turned(picture, pictures.turn_of(picture)))
    # Pillow writes all tags again here, so one of an odd type cancels the turn.
    with contextlib.suppress(Exception):
        picture = ImageOps.exif_transpose(picture)
    return _rgb(picture)


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")  # Which would copy it.
