"""An image's thumbnail, by which its copies are known. To rounding, it is the same at any size of a run."""

import numpy as np

from mitjax.images.decoding import FIRST, Decoding
from mitjax.images.pictures import Original
from mitjax.images.pixels import Draft

SIDE, _COLOUR_SIDE = 16, 4
# Brightness, and the two colour differences of a JPEG, which are 128 for grey. Runs store this.
THUMBNAIL = np.dtype([("grey", "u1", (SIDE, SIDE)), ("colour", "u1", (_COLOUR_SIDE, _COLOUR_SIDE, 2))])

# A JPEG is decoded as for this size, which is that of most runs from scratch.
_DRAFT_SIZE = 128
# The draft for a smaller size than this has too few pixels for a thumbnail.
_LEAST_SIZE = 32
# Pillow first averages blocks of pixels, which is quick, down to this multiple of the side. With a lower one,
# a page of print and its resized copy get different thumbnails.
_REDUCING_GAP = 16


def thumbnail(image: Original, decoding: Decoding) -> bytes:
    """Of the whole picture, decoded in the newest way."""
    return _of(Draft.for_size(image, _DRAFT_SIZE, Decoding(white_level=decoding.white_level)))


def with_pixels(image: Original, size: int, decoding: Decoding) -> tuple[bytes, np.ndarray]:
    """Also what `to_pixels` gives. A second decoding would take longer than the whole search for copies."""
    draft = Draft.for_size(image, size, decoding)
    serves_both = (
        size >= _LEAST_SIZE or draft.fineness(_DRAFT_SIZE) == 1
    ) and decoding.version != FIRST.version
    return _of(draft) if serves_both else thumbnail(image, decoding), np.asarray(draft.square(size))


def _of(draft: Draft) -> bytes:
    square = draft.square(SIDE, max(_REDUCING_GAP / max(draft.fineness(_DRAFT_SIZE), 1), 1)).convert("YCbCr")
    coarse = bytearray(square.reduce(SIDE // _COLOUR_SIDE).tobytes())
    del coarse[::3]
    return square.tobytes()[::3] + coarse
