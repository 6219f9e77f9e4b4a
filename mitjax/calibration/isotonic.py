"""Isotonic regression of each class against the rest (Zadrozny and Elkan, 2002), after a temperature.

The plain fit is a staircase from 0 to 1: it ties rows that the model told apart, and one mistake on its
lowest step makes NLL infinite. Here straight lines join the middles of the steps, and one made-up row, shared
between the two ends, keeps every probability above 0.
"""

from typing import Any

import numpy as np

from mitjax.calibration import temperature
from mitjax.calibration.predictions import among_present, blocks

_KNOTS_PER_SOURCE = 64
_PLAIN_KNOTS = np.linspace(-12, 12, 49)


def fit(scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """The curve of a class without rows leaves its probability as the temperature gives it."""
    present = np.unique(labels)
    if len(present) == scores.shape[1]:
        return _fit(scores, labels)
    found: dict[str, Any] = {"temperature": temperature.fit(scores, labels), "knots": _PLAIN_KNOTS}
    if len(present) > 1:
        found = _fit(*among_present(scores, labels))
    knots = np.union1d(found["knots"], _PLAIN_KNOTS)
    curves = np.tile(1 / (1 + np.exp(-knots)), (scores.shape[1], 1))
    for index, curve in zip(present, found.get("curves", ()), strict=False):
        curves[index] = np.interp(knots, found["knots"], curve)
    return found | {"knots": knots, "curves": curves}


def _fit(scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    fitted, num_classes = temperature.fit(scores, labels), scores.shape[1]
    odds = np.empty(scores.shape, np.float32)
    with np.errstate(over="ignore"):
        for rows in blocks(scores):
            odds[rows] = _log_odds(scores[rows] / fitted)
    # Each curve is kept at the same knots: quantiles of the true classes' scores, and of a wrong class's.
    sources = [odds[np.arange(len(labels)), (labels + shift) % num_classes] for shift in (0, 1)]
    quantiles = np.quantile(sources, np.linspace(0, 1, _KNOTS_PER_SOURCE), axis=1, method="nearest")
    knots = np.unique([quantiles.min() - 1, *quantiles.ravel()]).astype(np.float64)
    curves = [_curve(odds[:, index], labels == index, 1 / num_classes, knots) for index in range(num_classes)]
    return {"temperature": fitted, "knots": knots, "curves": np.array(curves)}


def apply(parameters: dict[str, Any], scores: Any) -> Any:
    xp, count = scores.__array_namespace__(), len(parameters["knots"])
    odds = _log_odds(scores / parameters["temperature"])
    position = xp.interp(odds, xp.asarray(parameters["knots"]), xp.arange(count))
    below = xp.clip(position.astype(xp.int32), 0, count - 2)
    curves, classes = xp.asarray(parameters["curves"]), xp.arange(scores.shape[-1])
    share = position - below
    values = (1 - share) * curves[classes, below] + share * curves[classes, below + 1]
    return xp.log(values / values.sum(axis=-1, keepdims=True))


def is_valid(parameters: dict[str, Any], num_classes: int) -> bool:
    knots, curves = parameters["knots"], parameters["curves"]
    return (
        temperature.is_valid(parameters["temperature"], num_classes)
        and (np.ndim(knots), np.shape(curves)) == (1, (num_classes, np.size(knots)))
        and len(knots) >= 2
        and bool((np.diff(knots) > 0).all() and (curves > 0).all())
    )


def _curve(odds: np.ndarray, is_true: np.ndarray, prior: float, knots: np.ndarray) -> np.ndarray:
    from scipy.optimize import isotonic_regression  # Slow to import.

    values, members = np.unique(odds, return_inverse=True)
    rows, hits = np.bincount(members).astype(np.float64), np.bincount(members, is_true)
    rows[0], hits[0] = rows[0] + prior, hits[0] + prior
    rows[-1] += 1 - prior
    steps = isotonic_regression(hits / rows, weights=rows)
    starts = steps.blocks[:-1]
    return np.interp(knots, np.add.reduceat(values * rows, starts) / steps.weights, steps.x[starts])


def _log_odds(logits: Any) -> Any:
    """log(p / (1 − p)), without forming a 1 − p that would round to 0."""
    xp = logits.__array_namespace__()
    gaps = xp.maximum(logits - logits.max(axis=-1, keepdims=True), -70)
    weights, is_first = xp.exp(gaps), gaps == 0
    beside_first = xp.where(is_first, 0, weights).sum(axis=-1, keepdims=True)
    return gaps - xp.log(beside_first + (is_first.sum(axis=-1, keepdims=True) - weights))
