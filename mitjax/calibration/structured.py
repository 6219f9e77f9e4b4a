"""Vector and matrix scaling: softmax(curve(x) + x·W + b), where x are log-probabilities after a temperature.

The ridge penalties on W and b are those of structured scaling (Berta, Holzmüller, Jordan and Bach). They grow
with the classes and shrink with the rows, so that few rows leave little more than the temperature.

The curve is our addition. A network can be too sure of its first choice and yet right about the long tail,
which no single slope mends. The curve's slope in x is s₀(1 − r)² + 2s₁r(1 − r) + s₂r², with r = p^¼. All
classes share the three slopes, which start at 1 and are never negative, so the curve keeps the classes'
order.
"""

import math
from typing import Any

import numpy as np

from mitjax.calibration import temperature
from mitjax.calibration.predictions import among_present, blocks, log_softmax

_SLOPE_RIDGE = 0.1
_CURVATURE_ROWS = 2000


def fit(scores: np.ndarray, labels: np.ndarray, *, is_matrix: bool) -> dict[str, Any]:
    """A class without rows keeps a weight and a bias of 0, which the ridge makes the others' average."""
    k, present = scores.shape[1], np.unique(labels)
    if len(present) == k:
        return _fit(scores, labels, is_matrix)
    weights, bias = np.zeros((k, k) if is_matrix else k), np.zeros(k)
    found: dict[str, Any]
    if len(present) == 1:
        found = {
            "temperature": temperature.fit(scores, labels),
            "smoothing": 1 / (len(labels) + 1),
            "slopes": np.ones(3),
        }
    else:
        found = _fit(*among_present(scores, labels), is_matrix)
        weights[np.ix_(*[present] * weights.ndim)], bias[present] = found["weights"], found["bias"]
    return found | {"weights": weights, "bias": bias}


def _fit(scores: np.ndarray, labels: np.ndarray, is_matrix: bool) -> dict[str, Any]:
    from mitjax.calibration.fitting import minimize_nll  # A saved calibrator is applied without JAX.

    n, k = scores.shape
    first_step = {"temperature": temperature.fit(scores, labels), "smoothing": 1 / (n + 1)}
    x = np.empty(scores.shape, np.float32)
    with np.errstate(over="ignore"):
        for rows in blocks(scores):
            x[rows] = _smoothed(first_step, scores[rows])
    start = {"slopes": np.zeros(3), "weights": np.zeros((k, k) if is_matrix else k), "bias": np.zeros(k)}
    weights_ridge = np.where(np.eye(k), k, k * (k - 1)) if is_matrix else k
    ridge = {"slopes": _SLOPE_RIDGE / n, "weights": weights_ridge / n, "bias": k / n}
    of_slopes, of_others = _curvature(x[:: math.ceil(n / _CURVATURE_ROWS)], is_matrix)

    # A slope that comes out negative is held at 0, and the rest is fitted again.
    is_free = np.ones(3, bool)
    while True:
        # The slopes act much alike. Along their principal axes, the fit takes a third of the steps.
        spreads, axes = np.linalg.eigh(of_slopes * np.outer(is_free, is_free))
        base, axes = is_free.astype(np.float32), (is_free[:, None] * axes).astype(np.float32)
        curvature = of_others | {"slopes": spreads.clip(0)}
        found = minimize_nll(
            _logits_along,
            start,
            x,
            labels,
            constants=(base, axes),
            ridge=ridge,
            curvature={name: curvature[name] + 2 * ridge[name] for name in start},
            tolerance=1e-5,
            dtype=np.float32,
        )
        if (slopes := base + axes @ found["slopes"]).min() >= 0:
            return first_step | found | {"slopes": slopes}
        is_free[_slope_to_hold(slopes, of_slopes + 2 * ridge["slopes"] * np.eye(3))] = False


def apply(parameters: dict[str, Any], scores: Any) -> Any:
    return log_softmax(_logits(parameters, _smoothed(parameters, scores)))


def is_valid(parameters: dict[str, Any], num_classes: int, *, is_matrix: bool) -> bool:
    shapes = {"slopes": (3,), "weights": (num_classes,) * (1 + is_matrix), "bias": (num_classes,)}
    return (
        all(np.shape(parameters[name]) == shape for name, shape in shapes.items())
        and temperature.is_valid(parameters["temperature"], num_classes)
        and 0 < float(parameters["smoothing"]) < 1
    )


def _smoothed(parameters: dict[str, Any], scores: Any) -> Any:
    """A little of the uniform distribution keeps the logarithms of hopeless classes from ruling the fit."""
    xp, share = scores.__array_namespace__(), parameters["smoothing"]
    probabilities = xp.exp(xp.maximum(temperature.apply(parameters["temperature"], scores), -70))
    return xp.log((1 - share) * probabilities + share / scores.shape[-1])


def _logits(parameters: dict[str, Any], x: Any) -> Any:
    weights = parameters["weights"]
    # An accelerator would multiply matrices with only three digits.
    exact = {} if isinstance(x, np.ndarray) else {"precision": "highest"}
    linear = x.__array_namespace__().matmul(x, weights, **exact) if weights.ndim == 2 else x * weights
    return _curve(parameters["slopes"], x) + linear + parameters["bias"]


def _slope_to_hold(slopes: np.ndarray, hessian: np.ndarray) -> int:
    """The one that is furthest below 0, in units of its own uncertainty."""
    return int(np.argmin(slopes / np.sqrt(np.diag(np.linalg.inv(hessian)))))


def _logits_along(parameters: dict[str, Any], x: Any, frame: tuple[Any, Any]) -> Any:
    base, axes = frame
    return _logits(parameters | {"slopes": base + axes @ parameters["slopes"]}, x)


def _curve(slopes: Any, x: Any) -> Any:
    low, middle, high = slopes
    r = x.__array_namespace__().exp(x / 4)
    return low * x + 8 * (middle - low) * r + 2 * (low - 2 * middle + high) * r * r


def _curvature(x: np.ndarray, is_matrix: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """NLL's Hessian at the start: all of it for the slopes, and its diagonal for the rest."""
    p = np.exp(x)
    spread = p * (1 - p) / len(x)
    shapes = np.stack([_curve(slopes.tolist(), x) for slopes in np.eye(3)])
    centred = (np.sqrt(p) * (shapes - (p * shapes).sum(axis=2, keepdims=True))).reshape(3, -1)
    of_weights = np.einsum("ij,ik->jk" if is_matrix else "ij,ij->j", x * x, spread)
    of_slopes = np.einsum("ai,bi->ab", centred, centred, dtype=np.float64) / len(x)
    return of_slopes, {"weights": of_weights, "bias": spread.sum(axis=0)}
