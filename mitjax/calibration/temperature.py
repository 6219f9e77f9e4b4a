"""Temperature scaling (Guo et al., 2017): softmax(scores / T).

Ours is the T of the lowest validation NLL. The paper's is the one on a fixed grid with the lowest ECE.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mitjax.calibration import bins, checks
from mitjax.calibration.predictions import Predictions, from_logits, log_softmax

PAPER_GRID = np.arange(1, 500) / 100

_SAMPLE_VALUES, _SAMPLE_ROWS = 2**20, 1000
_KNOTS = np.geomspace(PAPER_GRID[0], PAPER_GRID[-1], 64)
_BLOCK_ROWS = 4096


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


def grid_warnings(on_grid: float | None, fitted: float | None) -> list[str]:
    if on_grid is None or fitted is None or (on_grid not in PAPER_GRID[[0, -1]] and fitted <= PAPER_GRID[-1]):
        return []
    return [
        f"The paper's grid runs from {PAPER_GRID[0]} to {PAPER_GRID[-1]}, and the best temperature may "
        f"lie beyond it. The paper's temperature, {on_grid}, is only the best on that grid."
    ]


def lowest_ece_on_grid(predictions: Predictions, num_bins: int) -> tuple[float, float]:
    """The first temperature of the grid with the lowest ECE, and that ECE."""
    estimates = _estimated_eces(predictions, num_bins)
    # The margin allows for the estimate's error, and for a row that it moves across a bin's edge.
    candidates = PAPER_GRID[estimates <= estimates.min() + 1e-5 + 2 / len(predictions)]
    errors = [bins.ece(predictions.confidence_at(t), predictions.correct, num_bins) for t in candidates]
    return float(candidates[np.argmin(errors)]), min(errors)


def _estimated_eces(predictions: Predictions, num_bins: int) -> np.ndarray:
    """Log confidence is smooth in log T, so 64 passes over the logits stand in for the grid's 499."""
    from scipy.interpolate import make_interp_spline  # Slow to import, and training needs it only at the end.

    spline = make_interp_spline(np.log(_KNOTS), np.eye(len(_KNOTS)), k=5)(np.log(PAPER_GRID))
    offsets = num_bins * np.arange(len(PAPER_GRID))[:, None]
    gaps = np.zeros(len(PAPER_GRID) * num_bins)
    for start in range(0, len(predictions), _BLOCK_ROWS):
        block = predictions.take(slice(start, start + _BLOCK_ROWS))
        at_knots = np.log([block.confidence_at(knot) for knot in _KNOTS])
        confidence = np.exp(np.minimum(spline @ at_knots, 0))
        cells = bins.equal_width_bins(confidence, num_bins) + offsets
        gaps += np.bincount(cells.ravel(), (block.correct - confidence).ravel(), len(gaps))
    return np.abs(gaps).reshape(-1, num_bins).sum(axis=1) / len(predictions)
