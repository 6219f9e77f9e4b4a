"""What must be known of all of a user's images before any is decoded for training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from mitjax.data import levels, orientation
from mitjax.data.decoding import FIRST, FIRST_VERSION, FULL_WHITE, Decoding
from mitjax.text import shortlist

# A JPEG can be shrunk by 2, 4 or 8 as it is decoded. Stopping at this multiple of the final size keeps a
# photo within about one grey level, on average, of the fully decoded one.
_DRAFT_MARGIN = 1.5
# Of 256. An image with no more than these has lost most of its detail.
_FEWEST_LEVELS = 16


class Header(NamedTuple):
    """The facts about one image. `level_range` is None unless it has 16 bits."""

    size: tuple[int, int]
    is_jpeg: bool
    is_turned_or_inverted: bool
    level_range: tuple[int, int] | None

    @classmethod
    def of(cls, image: Image.Image | np.ndarray) -> "Header":
        if isinstance(image, np.ndarray):
            return cls((image.shape[1], image.shape[0]), False, False, None)
        is_changed = orientation.turn_of(image) is not None or levels.is_inverted(image)
        return cls(image.size, is_jpeg(image), is_changed, levels.level_range(image))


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


def level_warnings(headers: Sequence[Header], names: Sequence[object], decoding: Decoding) -> list[str]:
    """Names the 16-bit images that lose their detail at the decoding's white level."""
    white = decoding.white_level
    ranges = [
        (name, *each.level_range) for name, each in zip(names, headers, strict=True) if each.level_range
    ]
    problems = {
        f"use almost none of the levels 0 to {white:,}, so they become nearly black or flat": [
            name for name, low, high in ranges if 0 < high - low < (white + 1) * _FEWEST_LEVELS / 256
        ],
        f"have levels above {white:,}, the white of the training images, so those parts become white": [
            name for name, _, high in ranges if high > white
        ],
    }
    return [
        f"{len(found):,} of the 16-bit images {problem}: {shortlist(found, 3)}. "
        "Scale them to that range, or save them with 8 bits."
        for problem, found in problems.items()
        if found
    ]
