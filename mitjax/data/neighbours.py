"""Each vector's nearest neighbours, in a time that grows about as the number of vectors does.

The vectors are halved along random directions until a few hundred remain, and those are compared in full.
Several such trees find nearly all close pairs. All sums are of whole numbers below 2²⁴, which float32 holds
exactly, so every machine finds the same neighbours.
"""

from collections.abc import Iterator

import numpy as np

LENGTH = 2000
_TREES, _LEAF = 8, 256
# Up to this many vectors, comparing all pairs is no slower.
_FEW = _TREES * _LEAF
# A product takes 23 bits, and a place among the few takes 11.
_DROPPED_BITS, _PLACE_BITS = 2, 11
_NONE = np.iinfo(np.int64).max


def nearest(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of up to `count` neighbours of each, the nearest first, and their cosines.

    `vectors` are float32 whole numbers, of about the length `LENGTH`.
    """
    count, everything = min(count, len(vectors) - 1), np.arange(len(vectors))
    rng = np.random.default_rng(0)
    # A neighbour is one number, so that sorting brings repeats together: its remoteness, and then its row.
    best = np.full((len(vectors), count), _NONE)
    for _ in range(1 if len(vectors) <= _FEW else _TREES):
        for leaf in [everything] if len(vectors) <= _FEW else _leaves(vectors, everything, rng):
            both = np.sort(np.hstack([best[leaf], _within(vectors, leaf, count)]))
            both[:, 1:][both[:, 1:] == both[:, :-1]] = _NONE
            best[leaf] = np.sort(both)[:, :count]
    return best & 0xFFFFFFFF, -(best >> 32) / LENGTH**2


def _within(vectors: np.ndarray, leaf: np.ndarray, count: int) -> np.ndarray:
    """Each row's nearest in the leaf. They are picked from numbers of 32 bits, which is quicker."""
    own = vectors[leaf]
    found = (own @ -own.T).astype(np.int32)
    found >>= _DROPPED_BITS
    found <<= _PLACE_BITS
    found |= np.arange(len(leaf), dtype=np.int32)
    np.fill_diagonal(found, np.iinfo(np.int32).max)
    found.partition(count)
    picked = found[:, :count].astype(np.int64)
    return picked >> _PLACE_BITS << (_DROPPED_BITS + 32) | leaf[picked % 2**_PLACE_BITS]


def _leaves(vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rows
        return
    # The line between two of them follows the ways in which these vectors differ.
    one, other = vectors[rng.choice(rows, 2, replace=False)]
    order = np.argsort(vectors[rows] @ (one - other), kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from _leaves(vectors, half, rng)
