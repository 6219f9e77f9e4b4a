"""Bins of top-label confidence, the ECE over them, and what chance alone puts into them."""

from typing import NamedTuple

import numpy as np

# Bins are (low, high]. A confidence of 0.8 must stay on its edge even if float32 made it 0.80000001.
EDGE_TOLERANCE = 2e-7

_CHANCE_DRAWS = 1000


class NoiseFloor(NamedTuple):
    """The mean and the central 95% of the ECE that a perfectly calibrated model would show."""

    mean: float
    low: float
    high: float


def equal_width_bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    # The cast rounds towards zero, which also puts a confidence of 0 in the first bin.
    return ((confidence - EDGE_TOLERANCE) * num_bins).astype(np.intp)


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


def noise_floor(confidence: np.ndarray, num_bins: int) -> NoiseFloor:
    errors = np.abs(chance_gaps(confidence, num_bins)).sum(axis=1) / len(confidence)
    low, high = np.quantile(errors, [0.025, 0.975])
    return NoiseFloor(float(errors.mean()), float(low), float(high))


def chance_gaps(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    """[draws, occupied bins]: how many more rows than expected a calibrated model gets right by chance."""
    ordered = np.sort(confidence)
    _, starts = np.unique(equal_width_bins(ordered, num_bins), return_index=True)
    random = np.random.default_rng(0)
    hits = [
        np.add.reduceat(random.random(len(ordered)) < ordered, starts, dtype=np.int32)
        for _ in range(_CHANCE_DRAWS)
    ]
    return np.array(hits) - np.add.reduceat(ordered, starts)


def _binned_error(bins: np.ndarray, residuals: np.ndarray, shares: np.ndarray | None) -> float:
    if shares is not None:
        return float(np.abs(np.bincount(bins, shares * residuals)).sum())
    return float(np.abs(np.bincount(bins, residuals)).sum() / len(bins))
