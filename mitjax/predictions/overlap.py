"""Whether validation rows are really test rows."""

import numpy as np

from mitjax.calibration.predictions import Predictions


def shares_rows(test: Predictions, val: Predictions) -> bool:
    """True for a copy, a shuffle or a good part of the same rows; false for coarse scores that recur."""
    (test_rows, test_counts), (val_rows, val_counts) = (
        np.unique(_fingerprints(split), return_counts=True) for split in (test, val)
    )
    if (
        len(test_rows) >= 10
        and np.array_equal(test_rows, val_rows)
        and np.array_equal(test_counts, val_counts)
    ):
        return True
    singles = test_rows[test_counts == 1], val_rows[val_counts == 1]
    shared = len(np.intersect1d(*singles, assume_unique=True))
    # Where values recur, up to 1 / e of the rows that are single in one split are so in the other by chance.
    values_recur = min(len(singles[0]) / len(test), len(singles[1]) / len(val)) < 0.99
    return shared >= max(20, (0.6 if values_recur else 0.05) * min(map(len, singles)))


def _fingerprints(split: Predictions) -> np.ndarray:
    bits = np.column_stack([split.gaps[:, :16].view(np.uint32), split.labels.astype(np.uint32)])
    return bits @ np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64)
