"""Split conformal prediction sets (Vovk et al., 2005), with the score 1 − p of Sadinle et al. (2019)."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration.predictions import just_below


class SetRule(NamedTuple):
    """A class is in a row's set if its probability reaches that class's threshold."""

    coverage: float
    per_class: bool
    thresholds: np.ndarray

    def sets(self, probabilities: Any) -> Any:
        return probabilities >= self.thresholds


def fit_sets(
    true_probabilities: np.ndarray, labels: np.ndarray, num_classes: int, coverage: float, per_class: bool
) -> SetRule:
    """From each row's probability of its true class. The rows must not have fitted the calibrator."""
    groups = (
        [true_probabilities[labels == index] for index in range(num_classes)]
        if per_class
        else [true_probabilities]
    )
    thresholds = [_threshold(group, coverage) for group in groups]
    return SetRule(coverage, per_class, np.resize(thresholds, num_classes))


def rows_needed(coverage: float) -> int:
    """With fewer, only a threshold of 0 is sure to give this coverage."""
    return math.ceil(_as_typed(coverage) / (1 - _as_typed(coverage)))


def _threshold(true_probabilities: np.ndarray, coverage: float) -> float:
    rank = math.ceil((len(true_probabilities) + 1) * _as_typed(coverage))
    return float(just_below(np.sort(true_probabilities)[-rank])) if rank <= len(true_probabilities) else 0.0


def _as_typed(coverage: float) -> Fraction:
    """In floats, 100 · 0.55 exceeds 55, and the rank would be one too high."""
    return Fraction(str(coverage))
