"""An image's thumbnail, by which its copies are known. It is the same whatever size a run has."""

import numpy as np

from mitjax.images import pixels
from mitjax.images.decoding import Decoding
from mitjax.images.pictures import Original

SIDE, _COLOUR_SIDE = 16, 4
# Brightness, and the two colour differences of a JPEG, which are 128 for grey. Runs store this.
THUMBNAIL = np.dtype([("grey", "u1", (SIDE, SIDE)), ("colour", "u1", (_COLOUR_SIDE, _COLOUR_SIDE, 2))])

_LARGE_SIDE = 256
# Pillow first averages blocks of pixels, which is quick, down to this multiple of the side.
_REDUCING_GAP = 4


def thumbnail(image: Original, decoding: Decoding) -> bytes:
    """Of the whole picture, decoded in the newest way."""
    return _of(pixels.Draft.of(image, Decoding(white_level=decoding.white_level), _shrinkage))


def with_pixels(image: Original, size: int, decoding: Decoding) -> tuple[bytes, np.ndarray]:
    """Also what `to_pixels` gives. The image is decoded once, wherever that changes neither."""
    draft = pixels.Draft.for_size(image, size, decoding)
    serves_both = draft.shrinkage == (_shrinkage(draft.jpeg_side) if draft.jpeg_side else 1)
    serves_both &= decoding.drafts_jpegs  # The first release's decoding differs in other ways too.
    return _of(draft) if serves_both else thumbnail(image, decoding), np.asarray(draft.square(size))


def _shrinkage(shorter_side: int) -> int:
    return pixels.MOST_SHRINKAGE if shorter_side >= _LARGE_SIDE else 1


def _of(draft: pixels.Draft) -> bytes:
    square = draft.square(SIDE, _REDUCING_GAP).convert("YCbCr")
    coarse = np.frombuffer(square.reduce(SIDE // _COLOUR_SIDE).tobytes(), np.uint8).reshape(-1, 3)
    return square.tobytes()[::3] + coarse[:, 1:].tobytes()
