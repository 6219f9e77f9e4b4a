"""A threshold of confidence at which the accepted rows keep to an error rate, with 95% confidence.

This is Learn then Test (Angelopoulos et al., 2021) with a fixed sequence. One set of rows proposes falling
thresholds. The other tests them in turn with an exact binomial test, and the first failure ends the search.
A bad threshold can only be reached by passing the first bad one, so the whole search costs one test's 5%.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration.predictions import Rows, just_below

CONFIDENCE = 0.95

_CANDIDATES = 200


class AcceptRule(NamedTuple):
    """`threshold` is None if none could be guaranteed. Every row is then deferred."""

    max_error: float
    threshold: float | None

    def accepts(self, confidence: Any) -> Any:
        return confidence >= (math.inf if self.threshold is None else self.threshold)


def fit_threshold(proposing: Rows, testing: Rows, max_error: float) -> AcceptRule:
    candidates = _sequence(proposing, max_error)
    passed = np.logical_and.accumulate(_p_values(testing, candidates, max_error) <= 1 - CONFIDENCE)
    return AcceptRule(max_error, float(candidates[passed][-1]) if passed[0] else None)


def accepted_rows_needed(max_error: float) -> int:
    """The fewest accepted rows that prove the bound, if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))


def rows_needed(rows: Rows, max_error: float) -> int | None:
    """Roughly how many rows like these would prove the bound four times in five. None if no number would."""
    accepted, wrong = _counts(rows, _quantiles(rows))
    is_under = wrong < max_error * accepted
    if not is_under.any():
        return None
    error, share = wrong[is_under] / accepted[is_under], accepted[is_under] / len(rows.correct)
    spread = 1.645 * math.sqrt(max_error * (1 - max_error)) + 0.84 * np.sqrt(error * (1 - error))
    return math.ceil(
        np.min(np.maximum((spread / (max_error - error)) ** 2, accepted_rows_needed(max_error)) / share)
    )


def _sequence(rows: Rows, max_error: float) -> np.ndarray:
    """It starts at the threshold likeliest to pass. A higher one could fail for want of rows, and end it."""
    candidates = _quantiles(rows)
    return candidates[_p_values(rows, candidates, max_error).argmin() :]


def _quantiles(rows: Rows) -> np.ndarray:
    """From the highest. The lowest is 0, to accept every row."""
    values = np.unique(np.quantile(rows.confidence, np.linspace(0, 1, _CANDIDATES), method="nearest"))
    return np.append(just_below(values[:0:-1]), 0.0)


def _p_values(rows: Rows, thresholds: np.ndarray, max_error: float) -> np.ndarray:
    """The chance of so few mistakes among the accepted rows, if their error rate were `max_error`."""
    from scipy.special import bdtr  # Slow to import.

    accepted, wrong = _counts(rows, thresholds)
    return bdtr(wrong, accepted, max_error)


def _counts(rows: Rows, thresholds: np.ndarray) -> list[np.ndarray]:
    groups = rows.confidence, rows.confidence[~rows.correct]
    return [len(group) - np.searchsorted(np.sort(group), thresholds) for group in groups]
