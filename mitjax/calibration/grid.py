"""The paper's temperature: the one on a fixed grid with the lowest ECE."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mitjax.calibration import bins, metrics, temperature
from mitjax.calibration.predictions import Predictions

PAPER_GRID = np.arange(1, 500) / 100

_KNOTS = np.geomspace(PAPER_GRID[0], PAPER_GRID[-1], 64)
_BLOCK_ROWS = 4096


def papers_figures(
    test: Predictions, val: Predictions | None, fitted: float | None, num_bins: int
) -> dict[str, float]:
    """The paper's temperature and its test ECE, and the lowest test ECE on the grid, at 1 or at `fitted`."""

    def ece_at(value: float) -> float:
        return metrics.ece(test.calibrated_rows(functools.partial(temperature.apply, value), num_bins))

    figures, tried = (
        {},
        [bins.ece(test.confidence, test.correct, num_bins), lowest_ece_on_grid(test, num_bins)[1]],
    )
    if val is not None and fitted is not None:
        on_grid, _ = lowest_ece_on_grid(val, num_bins)
        figures = {"paper_temperature": on_grid, "paper_calibrated_ece": ece_at(on_grid)}
        tried += [figures["paper_calibrated_ece"], ece_at(fitted)]
    return figures | {"optimal_ece": min(tried)}


def grid_warnings(summary: Mapping[str, Any]) -> list[str]:
    on_grid, fitted = summary.get("paper_temperature"), summary["temperature"]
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
