"""Which images are copies of one picture: the same file, or one saved again, resized, brighter or darker.

No fixed distance tells copies from look-alikes: two X-rays can be closer than a photo and its own JPEG. So
images count as copies only if they are also much closer to each other than to any other image.
`benchmarks/copies.py` measures the limits below.
"""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mitjax.data import neighbours
from mitjax.data.image_list import ImageList
from mitjax.images import pictures, thumbnails
from mitjax.images.decoding import Decoding

# All that is kept of an image to know it again.
SIGNATURE = np.dtype([("digest", "<u8"), ("thumbnail", thumbnails.THUMBNAIL)])
MOST_COPIES = 32
# The cache keeps what was found. Count this up with any change to the search or the thumbnails.
VERSION = 5

# Distances are between patterns of length 1, so unrelated images lie about 1.4 apart.
_FARTHEST_COPY = 0.35
# The last copy is nearer than this share of the way to the next image.
_GAP = 0.6
# Many copies have a close core, which a few pages of one form lack. So a quarter of them must be nearer than
# the first number divided by their count, or than the second.
_CORE, _SUREST_CORE = 0.8, 0.04
# With such a core and no gap, neighbours this near are a crowd.
_CROWD_REACH = 0.15
# Among look-alikes this near, a change of tone or sharpness moves a copy about as far as they differ.
_CLOSE_LOOK = 0.1
# In cycles across the picture, doubled. Finer detail is mostly what a JPEG or a resize changes.
_HIGHEST_FREQUENCY = 10
# In levels of 255.
_ROUNDING_NOISE, _MOST_BRIGHTENING, _COLOUR_NOISE = 0.3, 64, 5
_MOST_CONTRAST_RATIO, _MOST_COLOUR_CHANGE = 1.7, 0.4
_CHUNK = 4096


class Likenesses(NamedTuple):
    """Two numbers for each image. The images' order changes only the numbers.

    Attributes:
        originals: Shared by its copies.
        crowds: Also shared by more than `MOST_COPIES` that are nearly identical. They may be frames of one
            video, or different parts before a fixed camera, and the pictures alone cannot tell.
    """

    originals: np.ndarray
    crowds: np.ndarray

    def joined(self, are_copies: np.ndarray) -> np.ndarray:
        """As `originals`, with the crowds of the marked rows taken for copies."""
        crowds = np.stack(with_firsts(self.crowds))
        return connected(len(are_copies), with_firsts(self.originals), crowds[:, are_copies])


def digest(image: pictures.Original, sides: tuple[int, int]) -> int:
    """A hash of the image as it came, and of its width and height."""
    content = image.read_bytes() if isinstance(image, Path) else image
    found = hashlib.sha256(content.tobytes() if isinstance(content, np.ndarray) else content)
    found.update(str(sides).encode())
    return int.from_bytes(found.digest()[:8])


def group_keys(names: Sequence[str]) -> np.ndarray:
    """A hash of each value of `data.group_column`. A spreadsheet may turn 007 into 7."""
    texts = (name.removesuffix(".0").lstrip("0").casefold().encode(errors="replace") for name in names)
    return np.frombuffer(b"".join(hashlib.sha256(text).digest()[:8] for text in texts), "<u8")


def as_signatures(digests: Sequence[int] | np.ndarray, of_thumbnails: np.ndarray) -> np.ndarray:
    signatures = np.empty(len(digests), SIGNATURE)
    signatures["digest"] = np.array(digests, np.uint64)
    signatures["thumbnail"] = of_thumbnails
    return signatures


def read_signatures(images: ImageList, decoding: Decoding) -> np.ndarray:
    """Of images that lie in no store."""

    def read(image: pictures.Original) -> tuple[int, bytes]:
        with pictures.opened(image) as picture:
            return digest(image, picture.size), thumbnails.thumbnail(image, decoding)

    digests, found = zip(*images.each(read, range(len(images))), strict=True)
    return as_signatures(digests, np.frombuffer(b"".join(found), thumbnails.THUMBNAIL))


def find_originals(signatures: np.ndarray) -> np.ndarray:
    return find_likenesses(signatures).originals


def find_likenesses(signatures: np.ndarray) -> Likenesses:
    pictures = signatures["thumbnail"]
    _, firsts, alike = np.unique(thumbnail_keys(signatures), return_index=True, return_inverse=True)
    parts = [_patterns(pictures["grey"][rows]) for rows in _chunks(firsts)]
    patterns, noise = map(np.concatenate, zip(*parts, strict=True))
    # A flat image has no pattern to go by. Only its own file is its copy.
    has_pattern = noise < _FARTHEST_COPY
    same = np.flatnonzero(has_pattern[alike])
    searched = firsts[has_pattern]
    near, crowded = (
        np.hstack([some[:, _tones_agree(*pictures[some])] for some in _chunks(searched[pairs])])
        for pairs in _near_pairs(patterns[has_pattern], noise[has_pattern], pictures["grey"][searched])
    )
    sure = with_firsts(signatures["digest"]), (same, firsts[alike[same]]), near
    return Likenesses(connected(len(signatures), *sure), connected(len(signatures), *sure, crowded))


def thumbnail_keys(signatures: np.ndarray) -> np.ndarray:
    """To sort and match them by. They stay the same in any lossless format."""
    pictures = np.ascontiguousarray(signatures["thumbnail"])
    return pictures.view(f"S{pictures.itemsize}")


def with_firsts(values: np.ndarray | Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each row, and the first row that has its value."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.arange(len(values)), firsts[inverse]


def connected(count: int, *pairs: tuple[np.ndarray, np.ndarray] | np.ndarray) -> np.ndarray:
    """Numbers the sets of rows that these pairs of rows connect, in the order of their first rows."""
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    one, other = np.concatenate(pairs, axis=1)
    graph = coo_array((np.ones(len(one), bool), (one, other)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(values, 1 + values.shape[-1] // _CHUNK, axis=-1)


def _near_pairs(patterns: np.ndarray, noise: np.ndarray, grey: np.ndarray) -> list[np.ndarray]:
    """Each pattern with its neighbours up to the last gap among them, and with its crowd. As two rows."""
    if len(patterns) < 3:
        return [np.empty((2, 0), int)] * 2
    near, squares = _neighbours(patterns, grey)
    distances = np.sqrt(squares.clip(0) + noise[:, None] ** 2)
    within, beyond, place = distances[:, :-1], distances[:, 1:], np.arange(distances.shape[1] - 1)
    is_last = (within < _FARTHEST_COPY) & (within < _GAP * beyond)
    is_last &= distances[:, place // 4] < np.maximum(_CORE / (place + 1), _SUREST_CORE)
    is_copy = np.logical_or.accumulate(is_last[:, ::-1], axis=1)[:, ::-1]
    is_near = distances < _CROWD_REACH
    is_core = (distances[:, len(place) // 4] < _SUREST_CORE) & is_near[:, -1] & (len(place) == MOST_COPIES)
    is_core &= ~is_last[:, len(place) // 4 :].any(1)
    is_crowd = is_near & (is_core[:, None] | is_core[near])
    return [np.stack([one, near[one, places]]) for one, places in map(np.nonzero, (is_copy, is_crowd))]


def _neighbours(patterns: np.ndarray, grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each pattern's neighbours, the nearest first, and their squared distances."""
    near, cosines = neighbours.nearest(patterns, MOST_COPIES + 1)
    squares = 2 - 2 * cosines
    for rows in _chunks(np.flatnonzero(squares[:, 0] < _CLOSE_LOOK**2)):
        steps = (patterns[near[rows]] - patterns[rows, None]) / neighbours.LENGTH
        rest = (steps**2).sum(2) - ((steps @ _edits(grey[rows])) ** 2).sum(2)
        order = np.argsort(rest, kind="stable")
        near[rows], squares[rows] = (np.take_along_axis(each, order, 1) for each in (near[rows], rest))
    return near, squares


def _edits(grey: np.ndarray) -> np.ndarray:
    """For each thumbnail, orthonormal directions in which a change of tone or sharpness moves its pattern."""
    levels = grey - grey.mean((1, 2), keepdims=True)
    padded = np.pad(levels, ((0, 0), (1, 1), (1, 1)), "edge")
    blurred = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
    changes = np.stack([levels, levels**2, blurred], 1).reshape(-1, len(_waves())) @ _waves()
    return np.linalg.qr(changes.reshape(len(grey), 3, _waves().shape[1]).swapaxes(1, 2))[0]


def _patterns(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each thumbnail without its brightness and contrast, and how much of that is rounding."""
    waves = _waves()
    patterns = grey.reshape(len(grey), -1) @ waves
    lengths = np.sqrt((patterns**2).sum(1)).clip(1)
    scaled = np.rint(patterns * (neighbours.LENGTH / lengths[:, None])).astype(np.float32)
    return scaled, _ROUNDING_NOISE * np.sqrt((waves**2).sum()) / lengths


@functools.cache
def _waves() -> np.ndarray:
    """The cosines of a JPEG, in whole numbers. Finer ones weigh more, since look-alikes share the coarse."""
    steps = np.arange(thumbnails.SIDE)
    cosines = np.cos(np.pi * np.outer(steps + 0.5, steps) / thumbnails.SIDE)
    cosines /= np.linalg.norm(cosines, axis=0)
    frequencies = np.hypot(*np.meshgrid(steps, steps)).ravel()
    is_kept = (frequencies > 0) & (frequencies < _HIGHEST_FREQUENCY + 0.01)
    return np.rint(1000 * np.kron(cosines, cosines) * np.sqrt(frequencies))[:, is_kept]


def _tones_agree(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """One shape in red and in blue is two pictures."""

    def size(values: np.ndarray) -> np.ndarray:
        return np.sqrt((values**2).mean((1, 2, 3)))

    colours = [each["colour"] - 128.0 for each in (one, other)]
    means, contrasts = ([of(each["grey"], (1, 2)) for each in (one, other)] for of in (np.mean, np.std))
    allowed = _COLOUR_NOISE + _MOST_COLOUR_CHANGE * np.maximum(*map(size, colours))
    return (
        (size(np.subtract(*colours)) < allowed)
        & (np.abs(np.subtract(*means)) < _MOST_BRIGHTENING)
        & (np.maximum(*contrasts) < _MOST_CONTRAST_RATIO * np.minimum(*contrasts))
    )
