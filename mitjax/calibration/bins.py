"""Bins of confidence and of each class's probability, the ECE over them, and what chance alone puts there."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

NUM_BINS = 15
# Bins are (low, high]. A confidence of 0.8 must stay on its edge even if float32 made it 0.80000001.
EDGE_TOLERANCE = 2e-7

_CHANCE_DRAWS, _FEW_ROWS = 1000, 1000
_RANGE = 0.025, 0.975
_ROWS_PER_POINT = 30


class NoiseFloor(NamedTuple):
    """The mean and the central 95% of the ECE that a perfectly calibrated model would show."""

    mean: float
    low: float
    high: float


class ClassBins(NamedTuple):
    """For class-wise ECE (Kull et al., 2019).

    Each is [classes, bins]: the rows in that bin, the sum of their probabilities, and those of that class.
    """

    rows: np.ndarray
    claimed: np.ndarray
    hits: np.ndarray

    @classmethod
    def empty(cls, num_classes: int, num_bins: int) -> "ClassBins":
        return cls(*np.zeros((3, num_classes, num_bins)))

    def add(self, probabilities: np.ndarray, labels: np.ndarray) -> None:
        num_classes, num_bins = self.rows.shape
        self.rows[:, 0] += len(labels)
        self.claimed[:, 0] += probabilities.sum(axis=0)
        self.hits[:, 0] += np.bincount(labels, minlength=num_classes)
        # Only a few classes of a row can be past the first bin, so they are moved out of it one by one.
        rows, classes = np.divmod(np.flatnonzero(probabilities > 1 / num_bins), num_classes)
        values = np.minimum(probabilities[rows, classes], 1)
        bins = equal_width_bins(values, num_bins)
        for totals, amounts in zip(self, (1.0, values, 1.0 * (labels[rows] == classes)), strict=True):
            np.subtract.at(totals[:, 0], classes, amounts)
            np.add.at(totals.reshape(-1), classes * num_bins + bins, amounts)

    def errors(self) -> np.ndarray:
        """Each class's ECE."""
        return np.abs(self.hits - self.claimed).sum(axis=1) / self.rows[0].sum()

    def floors(self, design_effect: float) -> np.ndarray:
        """Each class's mean ECE if it were calibrated, by De Moivre's mean deviation of a binomial count."""
        from scipy.special import gammaln, xlog1py, xlogy  # Slow to import.

        n = np.maximum(self.rows, 1)
        p = np.clip(self.claimed / n, 0, 1) * (self.rows > 0)
        k = np.minimum(np.floor(n * p) + 1, n)
        logs = gammaln(n + 1) - gammaln(k) - gammaln(n - k + 1) + xlogy(k, p) + xlog1py(n - k + 1, -p)
        return 2 * math.sqrt(design_effect) * np.exp(logs).sum(axis=1) / self.rows[0].sum()


def equal_width_bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    # The cast rounds towards zero, which also puts a confidence of 0 in the first bin.
    return ((confidence - EDGE_TOLERANCE) * num_bins).astype(np.intp)


def occupied_bins(confidence: np.ndarray, num_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The bins that have rows, in order, and each row's place among them."""
    return np.unique(equal_width_bins(confidence, num_bins), return_inverse=True)


def ece(
    confidence: np.ndarray, correct: np.ndarray, num_bins: int, shares: np.ndarray | None = None
) -> float:
    """Σ (|B| / n) · |accuracy(B) − confidence(B)| over bins B of equal width."""
    return _binned_error(equal_width_bins(confidence, num_bins), correct - confidence, shares)


def equal_mass_ece(
    confidence: np.ndarray, correct: np.ndarray, num_bins: int, shares: np.ndarray | None = None
) -> float:
    """ECE over bins of equal size. Equal confidences share a bin, so the rows' order does not matter."""
    edges = [part[-1] for part in np.array_split(np.sort(confidence), min(num_bins, len(confidence)))]
    return _binned_error(np.searchsorted(edges, confidence), correct - confidence, shares)


def design_effect(confidence: np.ndarray, correct: np.ndarray, num_bins: int, kin: np.ndarray) -> float:
    """The factor by which a bin's gap varies more, because rows of one `kin` err together (Kish, 1965)."""
    bins = equal_width_bins(confidence, num_bins)
    # What all rows of a bin share is miscalibration, and must not pass for chance.
    surprises = correct - confidence
    surprises -= (np.bincount(bins, surprises) / np.bincount(bins).clip(1))[bins]
    together = squares_by_kin(bins, surprises, kin)
    return max(math.fsum(together) / (math.fsum(surprises**2) or math.inf), 1.0)


def squares_by_kin(cells: np.ndarray, values: np.ndarray, kin: np.ndarray) -> np.ndarray:
    """For each cell, the sum of squares of its values, once those of one `kin` are added up."""
    return _sums_by_kin(cells, values, kin).power(2).sum(axis=0)


def noise_floor(accounts: Sequence[np.ndarray], num_rows: int) -> NoiseFloor:
    """Of the first account of the gaps that chance gives. The range reaches as high as any account's."""
    errors = np.abs(accounts).sum(axis=2) / num_rows
    lows, highs = np.quantile(errors, _RANGE, axis=1)
    return NoiseFloor(float(errors[0].mean()), float(lows[0]), float(highs.max()))


def chance_band(accounts: Sequence[np.ndarray], starts: np.ndarray) -> np.ndarray:
    """[2, runs of bins]: the lowest and the highest gap in the central 95% of any account."""
    lows, highs = np.quantile(np.add.reduceat(accounts, starts, axis=2), _RANGE, axis=1)
    return np.array([lows.min(axis=0), highs.max(axis=0)])


def chance_gaps(confidence: np.ndarray, num_bins: int, design_effect: float) -> np.ndarray:
    """[draws, occupied bins]: how many more rows than expected a calibrated model gets right by chance."""
    ordered = np.sort(confidence)
    _, starts = np.unique(equal_width_bins(ordered, num_bins), return_index=True)
    random = np.random.default_rng(0)
    at_once = _CHANCE_DRAWS if len(ordered) <= _FEW_ROWS else 1
    hits = [
        np.add.reduceat(random.random((at_once, len(ordered))) < ordered, starts, axis=1, dtype=np.int32)
        for _ in range(_CHANCE_DRAWS // at_once)
    ]
    return math.sqrt(design_effect) * (np.concatenate(hits) - np.add.reduceat(ordered, starts))


def luck_of_kin(confidence: np.ndarray, correct: np.ndarray, num_bins: int, kin: np.ndarray) -> np.ndarray:
    """As `chance_gaps`, if the gaps of each `kin` are normal noise of the size that they have."""
    _, bins = occupied_bins(confidence, num_bins)
    gaps = _sums_by_kin(bins, correct - confidence, kin)
    covariance = (gaps.T @ gaps).toarray()
    # Rounding can leave an eigenvalue just below 0, as there may be fewer groups than bins.
    return np.random.default_rng(0).multivariate_normal(
        np.zeros(len(covariance)), covariance, _CHANCE_DRAWS, check_valid="ignore"
    )


def joined_for_drawing(counts: np.ndarray) -> np.ndarray:
    """Where each run of neighbouring bins starts that has enough rows for a point, for `np.add.reduceat`."""
    least, starts, held = np.clip(counts.sum() / 3, 1, _ROWS_PER_POINT), [], 0
    for index in reversed(range(len(counts))):
        held += counts[index]
        if held >= least:
            starts.append(index)
            held = 0
    return np.array([0, *reversed(starts[:-1])])


def _sums_by_kin(cells: np.ndarray, values: np.ndarray, kin: np.ndarray) -> Any:
    from scipy import sparse  # Slow to import.

    return sparse.csr_array((values, (kin, cells)))


def _binned_error(bins: np.ndarray, residuals: np.ndarray, shares: np.ndarray | None) -> float:
    if shares is not None:
        return float(np.abs(np.bincount(bins, shares * residuals)).sum())
    return float(np.abs(np.bincount(bins, residuals)).sum() / len(bins))
