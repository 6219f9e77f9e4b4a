"""Whether scores are logits or probabilities."""

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.formats.raw import LOGITS, PROBABILITIES, RawSplit

# Covers bfloat16, and rounding to three significant digits.
_SUM_TOLERANCE = 0.01
_RANGE_TOLERANCE = 1e-6


def settle_kind(raw: RawSplit, asked: str | None, warnings: list[str]) -> tuple[str, str]:
    """The kind, and the reason for it. The flag comes first, then the names, then the values."""
    scores = raw.scores
    fits = probability_rows(scores) if asked != LOGITS else np.zeros(1, bool)
    if asked or raw.named_kind:
        kind, reason = (asked, "as asked") if asked else (raw.named_kind or "", "as they are named")
    elif scores.shape[1] == 1:
        kind = PROBABILITIES if fits.mean() > 0.9 else LOGITS
        reason = "since they lie between 0 and 1" if kind == PROBABILITIES else "since they leave 0 to 1"
    elif fits.mean() > 0.5:
        kind, reason = PROBABILITIES, "since their rows sum to 1"
    else:
        kind, reason = LOGITS, "since their rows do not sum to 1"

    if kind == PROBABILITIES and (row := checks.first(~fits)) is not None:
        values = scores[row].astype(np.float64)
        raise UserError(
            f"The scores in {raw.locate(row)} are no probabilities: they run from {values.min():.4g} to "
            f"{values.max():.4g} and sum to {values.sum():.4g}. Correct that row, or, if the scores are "
            "logits or log-probabilities, pass --kind logits."
        )
    if kind == LOGITS and not asked:
        if not raw.named_kind:
            _refuse_doubtful_logits(scores)
        elif fits.all():
            warnings.append(
                "The scores are named as logits and were read so, but they look like probabilities. If they "
                "are, pass --kind probabilities."
            )
    return kind, reason


def probability_rows(scores: np.ndarray) -> np.ndarray:
    """Which rows could be probabilities, given how coarsely they were rounded."""
    in_range = (scores.min(axis=1) >= -_RANGE_TOLERANCE) & (scores.max(axis=1) <= 1 + _RANGE_TOLERANCE)
    if scores.shape[1] == 1 or not in_range.any():
        return in_range
    with np.errstate(over="ignore", invalid="ignore"):
        excess = scores.sum(axis=1, dtype=np.float64) - 1
    half_unit = _rounding_unit(scores[np.flatnonzero(in_range)[:200]]) / 2
    # Any class can have been rounded down, but only those above 0 can have been rounded up.
    most_lost, most_gained = scores.shape[1] * half_unit, np.count_nonzero(scores, axis=1) * half_unit
    return in_range & (excess >= -most_lost - _SUM_TOLERANCE) & (excess <= most_gained + _SUM_TOLERANCE)


def from_percent(scores: np.ndarray) -> np.ndarray | None:
    """Rows that sum to 100, as fractions."""
    if scores.shape[1] == 1 or scores.min() < 0 or not 1 < scores.max() <= 100:
        return None
    fractions = scores / 100
    return fractions if probability_rows(fractions).all() and fractions.sum(axis=1).std() < 0.03 else None


def _rounding_unit(scores: np.ndarray) -> float:
    exact = scores.astype(np.float64)
    slack = np.finfo(scores.dtype).eps * exact + 1e-12 if scores.dtype.kind == "f" else 0
    return next((10.0**-d for d in range(1, 7) if (np.abs(exact - exact.round(d)) <= slack).all()), 0.0)


def _refuse_doubtful_logits(scores: np.ndarray) -> None:
    if scores.min() >= 0 and scores.max() <= 1:
        cause = "lie between 0 and 1, but their rows do not sum to 1: a class may be missing"
    elif len(scores) > 10 and scores.min() >= 0 and (scores[:1000] == np.floor(scores[:1000])).all():
        cause = "are all whole numbers, like votes or predicted labels"
    elif len(scores) > 10 and scores.shape[1] == 1 and scores.min() >= 0 and scores.max() <= 100:
        cause = "lie between 0 and 100, like percentages"
    elif len(scores) > 10 and scores.shape[1] > 2 and _has_whole_column(scores[:1000]):
        cause = "have one column of whole numbers, perhaps an index or the labels"
    else:
        return
    raise UserError(
        f"The scores {cause}. If they are logits, pass --kind logits; if not, save only the logits or "
        "probabilities."
    )


def _has_whole_column(scores: np.ndarray) -> bool:
    is_whole = (scores == np.floor(scores)).all(axis=0) & (scores != scores[0]).any(axis=0)
    return np.count_nonzero(is_whole) == 1 and bool(is_whole[0] or is_whole[-1])
