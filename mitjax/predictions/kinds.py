"""Whether scores can be logits or probabilities. Shares of rows decide, and never a single one."""

from typing import Any

import numpy as np

KINDS = LOGITS, PROBABILITIES = "logits", "probabilities"
AS_NAMED = "as they are named"
# These cover bfloat16, rounding to three significant digits, and a small constant added against log(0).
_SUM_TOLERANCE = 0.01
_RANGE_TOLERANCE = 1e-3


def likely_kind(scores: np.ndarray, named: str | None) -> tuple[str | None, str]:
    """The kind that the names and the values leave, and why. If they leave a doubt, None and the doubt."""
    is_single, fits = scores.shape[1] == 1, share_of_probabilities(scores)
    is_whole = (scores == np.floor(scores)).mean(axis=0) > 0.95
    is_positive = np.mean(scores.min(axis=1) >= 0) > 0.9
    if named == LOGITS or (named and fits > 0.5):
        return named, AS_NAMED
    if fits > 0.5 and not is_single:
        return PROBABILITIES, f"since their rows sum to {scale_of(scores)}"
    if is_positive and is_whole.all():
        return None, "are all whole numbers, like votes or predicted labels"
    if is_single and fits > 0.9 and _is_percent(scores):
        return None, "lie between 0 and 100, like percentages"
    if is_single and fits > 0.9:
        return PROBABILITIES, "since they lie between 0 and 1"
    if in_range(scores).mean() > 0.9:
        return None, "lie between 0 and 1, but their rows do not sum to 1: a class may be missing"
    is_whole &= (scores != scores[0]).any(axis=0)
    if scores.shape[1] > 2 and is_whole.sum() == 1 and (is_whole[0] or is_whole[-1]):
        return None, "have one column of whole numbers, perhaps an index or the labels"
    if named:
        return None, "are named as probabilities, but most rows cannot be such"
    return LOGITS, "since they leave 0 to 1" if is_single else "since their rows do not sum to 1"


def possible_kinds(scores: np.ndarray) -> list[str]:
    if scores.shape[1] == 1 and np.isin(scores, (0, 1)).all():
        return [PROBABILITIES]
    return [PROBABILITIES, LOGITS] if share_of_probabilities(scores) > 0.5 else [LOGITS]


def share_of_probabilities(scores: np.ndarray) -> float:
    return float(probability_rows(as_fractions(scores)).mean())


def as_fractions(scores: np.ndarray) -> np.ndarray:
    return scores / 100 if _is_percent(scores) else scores


def scale_of(scores: np.ndarray) -> int:
    return 100 if _is_percent(scores) else 1


def by_their_sums(scores: Any) -> Any:
    """As fractions. With a score for every class, each row shows by itself whether it is in percent."""
    is_percent = scores.sum(axis=1, keepdims=True) > 50
    if isinstance(scores, np.ndarray) and not is_percent.any():
        return scores
    return scores.__array_namespace__().where(is_percent, scores / 100, scores)


def in_range(scores: np.ndarray) -> np.ndarray:
    fits = (scores >= -_RANGE_TOLERANCE) & (scores <= 1 + _RANGE_TOLERANCE)
    return np.asarray(fits.all(axis=1))


def probability_rows(scores: np.ndarray) -> np.ndarray:
    """Which rows could be probabilities, given how coarsely they were rounded."""
    fits = in_range(scores)
    if scores.shape[1] == 1 or not fits.any():
        return fits
    excess = np.einsum("ij->i", scores, dtype=np.float64, casting="same_kind") - 1
    if (np.abs(excess) <= _SUM_TOLERANCE).all():
        return fits
    half_unit = _rounding_unit(scores[np.flatnonzero(fits)[:200]]) / 2
    # Any class can have been rounded down, but only those above 0 can have been rounded up.
    most_lost, most_gained = scores.shape[1] * half_unit, np.count_nonzero(scores, axis=1) * half_unit
    return fits & (excess >= -most_lost - _SUM_TOLERANCE) & (excess <= most_gained + _SUM_TOLERANCE)


def _is_percent(scores: np.ndarray) -> bool:
    fractions = scores[:: len(scores) // 1000 + 1] / 100
    if scores.shape[1] == 1:
        return bool(np.mean(fractions > 0.0101) > 0.3 and in_range(fractions).mean() > 0.9)
    sums = fractions.clip(0, 1).sum(axis=1)
    return bool(np.mean(probability_rows(fractions) & (np.abs(sums - 1) < 0.1)) > 0.5)


def _rounding_unit(scores: np.ndarray) -> float:
    exact = scores.astype(np.float64)
    slack = np.finfo(scores.dtype).eps * exact + 1e-12 if scores.dtype.kind == "f" else 0
    fits = ((np.abs(exact - exact.round(digits)) <= slack).all(axis=1).mean() for digits in range(1, 7))
    return next((10.0**-digits for digits, share in enumerate(fits, 1) if share > 0.9), 0.0)
