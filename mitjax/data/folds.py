"""`data.folds`: parts of the training images, each of which one model does without, and is validated on."""

import numpy as np

from mitjax.errors import UserError

# Apart from the draws of the splits, which have the same seed.
_FOLD_STREAM = 7


def draw_folds(labels: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each image's fold, from 0. A group stays whole, and each class is spread as evenly as that allows.

    The largest groups go first, each to the fold that has least of its classes, or else is the smallest.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < count:
        raise UserError(
            f"data.folds={count} needs as many groups of images to validate on, and there are {len(sizes)}. "
            "Copies of an image count as one group. Add images, or lower data.folds."
        )
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(sizes)[:-1])
    draws = np.random.default_rng([seed, _FOLD_STREAM]).random(len(sizes))
    class_sizes = np.bincount(labels)
    held, fold_sizes = np.zeros((len(class_sizes), count), int), np.zeros(count, int)
    folds = np.empty(len(labels), int)
    for group in np.lexsort((draws, -sizes)):
        classes = labels[members[group]]
        crowding = (held[classes] / class_sizes[classes, None]).sum(0)
        folds[members[group]] = fold = np.lexsort((fold_sizes, crowding))[0]
        np.add.at(held[:, fold], classes, 1)
        fold_sizes[fold] += len(classes)
    return folds
