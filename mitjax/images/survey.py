"""What must be known of all of a user's images before any is decoded for training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from mitjax.images import levels, orientation
from mitjax.images.decoding import FIRST, FIRST_VERSION, FULL_WHITE, Decoding

# A JPEG can be shrunk by 2, 4 or 8 as it is decoded. Stopping at this multiple of the final size keeps a
# photo within about one grey level, on average, of the fully decoded one.
_DRAFT_MARGIN = 1.5


class Header(NamedTuple):
    """The facts about one image. `level_range` is None unless it has 16 bits."""

    size: tuple[int, int]
    is_jpeg: bool
    is_turned_or_inverted: bool
    level_range: levels.Range | None

    @classmethod
    def of(cls, image: Image.Image | np.ndarray) -> "Header":
        if isinstance(image, np.ndarray):
            return cls(sides_of(image), False, False, None)
        is_changed = orientation.turn_of(image) is not None or levels.is_inverted(image)
        return cls(image.size, is_jpeg(image), is_changed, levels.level_range(image))


def sides_of(image: Image.Image | np.ndarray) -> tuple[int, int]:
    """Width and height."""
    return (image.shape[1], image.shape[0]) if isinstance(image, np.ndarray) else image.size


def is_jpeg(picture: Image.Image) -> bool:
    return picture.format in ("JPEG", "MPO")  # Phones save the second kind, with a depth map or a preview.


def least_draft_side(size: int) -> int:
    return math.ceil(_DRAFT_MARGIN * size)


def is_worth_a_draft(sides: tuple[int, int], size: int) -> bool:
    return min(sides) >= 2 * least_draft_side(size)


def choose_decoding(headers: Sequence[Header], version: int) -> Decoding:
    """One white level for all images, so that a dark one stays darker than a bright one."""
    if version == FIRST_VERSION:
        return FIRST
    brightest = max((each.level_range[1] for each in headers if each.level_range), default=FULL_WHITE)
    return Decoding(white_level=levels.white_level_for(brightest))


def decodes_as_at_first(headers: Sequence[Header], size: int, decoding: Decoding) -> bool:
    """True only if the first decoding is sure to give the same pixels."""
    return decoding == FIRST or (
        decoding.white_level == FULL_WHITE
        and not any(
            each.is_turned_or_inverted or (each.is_jpeg and is_worth_a_draft(each.size, size))
            for each in headers
        )
    )
