"""How well confidence tells images of the known classes, which are the positives, from those of none."""

import numpy as np

_KNOWN_ACCEPTED_PERCENT = 95


def separation(known: np.ndarray, unknown: np.ndarray) -> dict[str, float]:
    """AUROC with DeLong's standard error, and the share of unknown images accepted with 95% of known ones."""
    known, unknown = np.sort(known), np.sort(unknown)
    wins, losses = _share_below(known, unknown), _share_below(unknown, known)
    threshold = known[len(known) * (100 - _KNOWN_ACCEPTED_PERCENT) // 100]
    variance = sum(each.var() / max(len(each) - 1, 1) for each in (wins, losses))
    return {
        "auroc": float(wins.mean()),
        "auroc_standard_error": float(np.sqrt(variance)),
        "fpr95": float(np.mean(unknown >= threshold)),
    }


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    return (others.searchsorted(values, "left") + others.searchsorted(values, "right")) / (2 * len(others))
