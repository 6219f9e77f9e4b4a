"""Validation rows that repeat one another. A guarantee needs independent rows, so copies count once."""

import numpy as np

from mitjax.calibration.predictions import Predictions

_COMPARED_CLASSES = 64
_FEWEST_DISTINCT, _LEAST_REPEATS = 10, 0.05
_MOST_CONFLICTS = 0.05
_MATCHED_CLASSES, _MATCH_RATIO = 8, 0.1
# Ties show in mistakes that share their scores with other labels. Where mistakes are too few to
# tell, they show in scores that are one step apart.
_MOST_MIXED, _MISTAKES_THAT_TELL, _MOST_NEIGHBOURS = 0.2, 10, 0.1


def without_copies(rows: Predictions, ids: np.ndarray | None) -> Predictions:
    """Relatives are known to depend on each other. Ids only suggest it."""
    if rows.relatives is not None:
        rows = rows.take(rows.representatives())
    elif ids is not None:
        rows = rows.take(_first_of_each_id(rows.labels, ids))
    return rows.take(_first_of_each_score(rows))


def mostly_among(logits: np.ndarray, others: np.ndarray) -> bool:
    """Whether most of these rows are among the others, to rounding. They are then of the same images."""
    from scipy.spatial import KDTree  # Slow to import.

    if not (len(logits) and len(others)):
        return False
    ours, theirs = (
        np.unique(each[:, :_MATCHED_CLASSES].clip(-1e4, 1e4), axis=0) for each in (logits, others)
    )
    distances, rows = KDTree(theirs).query(ours, 2)
    # No fixed distance would do: bfloat16 moves a row farther than many rows of two classes lie apart.
    is_match = distances[:, 0] < _MATCH_RATIO * np.minimum(distances[:, 1], ours.std())
    return 2 * len(np.unique(rows[is_match, 0])) > len(ours)


def _first_of_each_id(labels: np.ndarray, ids: np.ndarray) -> np.ndarray | slice:
    """An example has one label. The id of a site or of a model recurs with many, and shows no copy."""
    members = np.unique(ids, return_inverse=True)[1]
    members = np.where(np.isin(ids.astype(object), ["", "nan", "NA"]), -1 - np.arange(len(ids)), members)
    groups, sizes = np.unique(members, return_counts=True)
    firsts = np.unique(members * (labels.max() + 1) + labels, return_index=True)[1]
    is_of_examples = len(firsts) - len(groups) <= _MOST_CONFLICTS * np.sum(sizes > 1)
    return np.sort(firsts) if is_of_examples and len(groups) >= _FEWEST_DISTINCT else slice(None)


def _first_of_each_score(rows: Predictions) -> np.ndarray | slice:
    """The less confident half decides, since sure rows tie by chance even among fine scores."""
    weights = np.random.default_rng(0).uniform(1, 2, min(rows.num_classes, _COMPARED_CLASSES))
    gaps = np.maximum(rows.gaps[:, : len(weights)], -1e4, dtype=np.float64)
    keys = np.einsum("ij,j->i", gaps, weights) + rows.confidence
    _, firsts, members, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if not _FEWEST_DISTINCT <= len(firsts) < len(rows):
        return slice(None)
    is_unsure = rows.confidence[firsts] <= np.median(rows.confidence[firsts])
    unsure, repeats = firsts[is_unsure], sizes[is_unsure]
    mixed = is_unsure[np.unique(members[rows.labels != rows.labels[firsts][members]])].sum()
    mistaken = is_unsure[np.unique(members[~rows.correct & (sizes[members] > 1)])].sum()
    is_coarse = _lie_on_a_grid(rows.confidence[unsure]) or _lie_on_a_grid(np.sort(gaps[unsure]) @ weights)
    if (
        np.sum(repeats > 1) < max(3, _LEAST_REPEATS * len(repeats))
        or mixed > _MOST_MIXED * mistaken
        or (is_coarse and mistaken < _MISTAKES_THAT_TELL)
    ):
        return slice(None)
    # A group that is larger than any of the copies is a tie of several rows, each with its copies.
    kept = np.where(sizes > repeats.max(), np.round(sizes / repeats.mean()), 1)
    order = np.argsort(members, kind="stable")
    rank = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[members[order]]
    return np.sort(order[rank < kept[members[order]]])


def _lie_on_a_grid(values: np.ndarray) -> bool:
    steps = np.sort(np.diff(np.sort(values)))
    steps = steps[steps > 1e-7]
    return len(steps) > 1 and bool(np.mean(steps[1:] < 1.01 * steps[0]) > _MOST_NEIGHBOURS)
