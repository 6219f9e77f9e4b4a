"""Ways to choose partners."""

import numpy as np

from mitjax.errors import UserError
from mitjax.methods.interface import Pair, Pairing


def no_partners(rng: np.random.Generator, rows: np.ndarray) -> Pairing:
    positions = np.arange(len(rows))
    return Pairing(rows, positions, positions)


def random_partners(rng: np.random.Generator, rows: np.ndarray) -> Pairing:
    """Pairs the batch with a random permutation of itself."""
    return Pairing(rows, np.arange(len(rows)), rng.permutation(len(rows)))


def disjoint_pairs(rng: np.random.Generator, rows: np.ndarray) -> Pairing:
    """Pairs the first half of the batch, which is already in random order, with the second."""
    if len(rows) % 2:
        raise UserError(
            f"batch_size={len(rows)} cannot be split into disjoint pairs. Use an even one: {len(rows) + 1}."
        )
    return Pairing(rows, *np.split(np.arange(len(rows)), 2))


def classmates(labels: np.ndarray) -> Pair:
    """Partners of the same class from the whole training set: with many classes, a batch holds too few."""
    by_class = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    starts = np.cumsum(sizes) - sizes

    def pair(rng: np.random.Generator, rows: np.ndarray) -> Pairing:
        classes = labels[rows]
        partners = by_class[starts[classes] + rng.integers(sizes[classes])]
        return disjoint_pairs(rng, np.concatenate([rows, partners]))

    return pair
