"""From an image of any kind to RGB pixels. Training and prediction both come through here."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from mitjax.images import cropping, levels, pictures
from mitjax.images.decoding import NEWEST, Decoding
from mitjax.images.pictures import Original

# A JPEG can be shrunk by 2, 4 or 8 as it is decoded. Stopping at this multiple of the final size keeps a
# photo within about one grey level, on average, of the fully decoded one.
_DRAFT_MARGIN = 1.5


class Draft(NamedTuple):
    """A decoded RGB picture, which was shrunk on the way if it is a JPEG.

    Attributes:
        jpeg_side: The shorter side of a JPEG that could be shrunk so. Otherwise 0.
        box: The part that the whole image covers, since the sides are rounded up.
        turn: What is still to be done to it.
    """

    picture: Image.Image
    jpeg_side: int
    shrinkage: int = 1
    box: tuple[float, float, float, float] | None = None
    turn: Image.Transpose | None = None

    @classmethod
    def for_size(cls, image: Original | Image.Image, size: int, decoding: Decoding) -> "Draft":
        with pictures.opened(image) as picture:
            side = min(picture.size) if _can_draft(picture, decoding) else 0
            if (shrinkage := _shrinkage(side, size)) == 1:
                return cls(_decoded(picture, decoding), side)
            width, height = picture.size
            _, box = picture.draft(None, (width // shrinkage, height // shrinkage)) or (None, None)
            picture.load()
            return cls(_rgb(picture), side, shrinkage, box, pictures.turn_of(picture))

    def fineness(self, size: int) -> float:
        """Its side, as a multiple of that of the draft for another size."""
        return _shrinkage(self.jpeg_side, size) / self.shrinkage

    def square(self, size: int, reducing_gap: float | None = None) -> Image.Image:
        resized = self.picture.resize((size, size), Image.Resampling.BICUBIC, self.box, reducing_gap)
        return pictures.turned(resized, self.turn)


def to_pixels(image: Original | Image.Image, size: int, decoding: Decoding = NEWEST) -> np.ndarray:
    """The image, upright, as uint8 RGB of `size`×`size`."""
    if isinstance(image, np.ndarray) and image.shape == (size, size, 3) and image.dtype == np.uint8:
        return image
    if share := decoding.centre_crop:
        return cut(image, functools.partial(cropping.centre_box, share=share, size=size), size, decoding)
    return np.asarray(Draft.for_size(image, size, decoding).square(size))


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
                square = _rgb(picture).resize((size, size), Image.Resampling.BILINEAR, box)
                return np.asarray(pictures.turned(square, pictures.turn_of(picture)))
        whole = _decoded(picture, decoding)
        return np.asarray(whole.resize((size, size), Image.Resampling.BILINEAR, choose(*whole.size)))


def _shrinkage(jpeg_side: int, size: int) -> int:
    return next((by for by in (8, 4, 2) if jpeg_side >= by * math.ceil(_DRAFT_MARGIN * size)), 1)


def _can_draft(picture: Image.Image, decoding: Decoding) -> bool:
    return decoding.drafts_jpegs and pictures.is_jpeg(picture) and pictures.is_undecoded(picture)


def _decoded(picture: Image.Image, decoding: Decoding) -> Image.Image:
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
