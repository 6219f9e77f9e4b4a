"""Each vector's nearest neighbours, in a time that grows about as the number of vectors does.

The vectors are halved along random directions until a few hundred remain, and those are compared in full.
Several such trees find nearly all close pairs. All sums are of whole numbers below 2²⁴, which float32 holds
exactly, so every machine finds the same neighbours.
"""

from collections.abc import Iterator

import numpy as np

LENGTH = 2000
_TREES, _LEAF = 10, 256
# Up to this many vectors, comparing all pairs is no slower.
_FEW = _TREES * _LEAF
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
            found = (-(vectors[leaf] @ vectors[leaf].T)).astype(np.int64) << 32 | leaf
            np.fill_diagonal(found, _NONE)
            found.partition(count)
            both = np.sort(np.hstack([best[leaf], found[:, :count]]))
            both[:, 1:][both[:, 1:] == both[:, :-1]] = _NONE
            best[leaf] = np.sort(both)[:, :count]
    return best & 0xFFFFFFFF, -(best >> 32) / LENGTH**2


def _leaves(vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rows
        return
    # The line between two of them follows the ways in which these vectors differ.
    one, other = vectors[rng.choice(rows, 2, replace=False)]
    order = np.argsort(vectors[rows] @ (one - other), kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from _leaves(vectors, half, rng)
