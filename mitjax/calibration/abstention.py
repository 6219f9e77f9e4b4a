"""A threshold of confidence at which the accepted rows keep to an error rate, with 95% confidence.

This is Learn then Test (Angelopoulos et al., 2021) with the fallback procedure (Wiens, 2003). Falling
thresholds get an exact binomial test in turn. Three of them each start with a third of the 5% risk. One that
passes hands its risk on to the next, and one that fails loses it. So an unlucky mistake ends only one start.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration.predictions import Rows, just_below

CONFIDENCE = 0.95

_CANDIDATES = 200
# The shares of the rows that are accepted at each start.
_STARTS = np.array([0.1, 0.4, 0.75])


class AcceptRule(NamedTuple):
    """`threshold` is None if none could be guaranteed. Every row is then deferred."""

    max_error: float
    threshold: float | None

    def accepts(self, confidence: Any) -> Any:
        return confidence >= (math.inf if self.threshold is None else self.threshold)


def fit_threshold(rows: Rows, max_error: float) -> AcceptRule:
    """The candidates and the starts follow from the confidences alone, and never from the labels."""
    candidates, risk = _quantiles(rows), (1 - CONFIDENCE) / len(_STARTS)
    accepted, _ = _counts(rows, candidates)
    # No start is too early to pass. With very many rows, the first need not wait for a tenth of them.
    least = accepted_rows_needed(max_error, risk)
    counts = np.clip(_STARTS * len(rows.correct), least, [10 * least, math.inf, math.inf])
    starts = np.searchsorted(accepted[:-1], counts)
    threshold, level = None, 0.0
    for index, p_value in enumerate(_p_values(rows, candidates, max_error)):
        level += risk * np.sum(starts == index)
        if level and p_value <= level:
            threshold = float(candidates[index])
        else:
            level = 0.0
    return AcceptRule(max_error, threshold)


def accepted_rows_needed(max_error: float, risk: float = 1 - CONFIDENCE) -> int:
    """The fewest accepted rows that prove the bound, if none of them is wrong."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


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
