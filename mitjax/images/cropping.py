"""Which part of a whole picture a network is shown, in a streamed run with random crops."""

import math
from collections.abc import Sequence

# Left, top, right and bottom, in pixels.
Box = tuple[int, int, int, int]

# ImageNet's custom: 224 pixels out of 256.
CENTRE_SHARE = 0.875
# As in torchvision's RandomResizedCrop.
_MAX_ASPECT = 4 / 3
_TRIES = 10
DRAWS_PER_BOX = 2 + 2 * _TRIES


def centre_box(width: int, height: int, share: float, size: int) -> Box:
    """The middle square, with `share` of the shorter side, but not cut to under `size` pixels.

    So a picture that already has the run's size stays as it is, and none is ever cropped twice.
    """
    shorter = min(width, height)
    side = max(round(share * shorter), min(size, shorter))
    return _placed(side, side, (width - side) // 2, (height - side) // 2)


def random_box(width: int, height: int, min_area: float, draws: Sequence[float]) -> Box:
    """The first of a few boxes that fits, or else the largest middle one of an allowed shape.

    `draws` are `DRAWS_PER_BOX` uniform numbers in [0, 1).
    """
    across, down, *tries = draws
    for area_draw, aspect_draw in zip(tries[::2], tries[1::2], strict=True):
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = _MAX_ASPECT ** (2 * aspect_draw - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return _placed(w, h, int(across * (width - w + 1)), int(down * (height - h + 1)))
    w, h = min(width, round(height * _MAX_ASPECT)), min(height, round(width * _MAX_ASPECT))
    return _placed(w, h, (width - w) // 2, (height - h) // 2)


def _placed(width: int, height: int, left: int, top: int) -> Box:
    return left, top, left + width, top + height
