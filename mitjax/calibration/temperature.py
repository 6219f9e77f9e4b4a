"""Temperature scaling (Guo et al., 2017): softmax(scores / T), with the T of the lowest validation NLL."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mitjax.calibration import checks
from mitjax.calibration.predictions import from_logits, log_softmax

_SAMPLE_VALUES, _SAMPLE_ROWS = 2**20, 1000


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The T > 0 at which softmax(logits / T) has the lowest NLL. Give validation logits, never test ones.

    Logits that are all right, or no better than chance, have no finite optimum. T then stops at a bound:
    0.01 or 100, widened for logits of an unusual scale.
    """
    val = from_logits(logits, labels)
    checks.warn_of_probabilities(logits)
    return fit(val.gaps, val.labels)


def fit(scores: np.ndarray, labels: np.ndarray) -> float:
    from mitjax.calibration.fitting import minimize_nll  # A file with nothing to fit does not wait for JAX.

    low, high = _bounds(margins := mistake_margins(scores, labels))
    if not margins.size:
        return low
    # NLL is convex in 1 / T. In units of the typical mistake, the optimum is near 1 for scores of any scale.
    unit = _typical(margins)
    limits = {unit / high: high, unit / low: low}
    minimize = functools.partial(minimize_nll, _sharpened, constants=unit, bounds=(min(limits), max(limits)))
    # Of many rows, a sample is fitted first. That leaves about three passes over them all.
    stride = max(1, min(scores.size // _SAMPLE_VALUES, len(scores) // _SAMPLE_ROWS))
    best = float(minimize(1.0, scores[::stride], labels[::stride]))
    if stride > 1 and best in limits:
        best = float(minimize(1.0, scores, labels))
    elif stride > 1:
        curvature = _curvature(scores[::stride], best / unit) / unit**2
        best = float(minimize(best, scores, labels, curvature=curvature, tolerance=1e-7))
    return limits.get(best, unit / best)


def apply(temperature: float, scores: Any) -> Any:
    return log_softmax(scores / temperature)


def is_valid(temperature: Any, num_classes: int) -> bool:
    return isinstance(temperature, float) and temperature > 0


def warnings(temperature: float, scores: np.ndarray, labels: np.ndarray) -> list[str]:
    low, high = bounds(scores, labels)
    if temperature == low:
        return [
            f"The temperature stopped at its lower bound, {low:.3g}: with no clear mistake among the "
            "validation rows, NLL has no finite optimum. Do not trust the scaled figures; hold out more rows."
        ]
    if temperature == high:
        return [
            f"The temperature stopped at its upper bound, {high:.3g}: the validation scores are no better "
            "than chance, so NLL has no finite optimum. Check that the labels match the rows and columns."
        ]
    return []


def bounds(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    return _bounds(mistake_margins(scores, labels))


def _bounds(margins: np.ndarray) -> tuple[float, float]:
    unit = _typical(margins)
    return 0.01 * min(unit, 1.0), 100 * max(unit, 1.0)


def mistake_margins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far the true class's score trails the highest, in the rows where it does."""
    margins = scores.max(axis=1).astype(np.float64) - scores[np.arange(len(labels)), labels]
    return margins[np.isfinite(margins) & (margins > 0)]


def _typical(margins: np.ndarray) -> float:
    return float(np.median(margins.clip(1e-12, 1e12))) if margins.size else 1.0


def _curvature(scores: np.ndarray, sharpness: float) -> float:
    """NLL's second derivative by 1 / T: the scores' mean variance under their own probabilities."""
    logs = np.maximum(log_softmax(scores * np.float64(sharpness)), -70)
    p = np.exp(logs)
    return max(float(np.mean((p * logs**2).sum(axis=1) - (p * logs).sum(axis=1) ** 2)), 1e-6) / sharpness**2


def _sharpened(sharpness: Any, scores: Any, unit: float) -> Any:
    return scores * (sharpness / unit)
