"""The calibrators by name. To add one, write its `fit` and `apply`, and add a row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import temperature


class Calibrator(NamedTuple):
    """Pure functions. Scores are logits [rows, classes], and parameters are any pytree.

    Attributes:
        fit: (validation scores, labels) -> parameters.
        apply: (parameters, scores) -> log-probabilities. It takes NumPy's arrays, and JAX's under `jit`.
        warnings: (parameters, validation scores, labels) -> reasons to distrust that fit.
    """

    fit: Callable[[np.ndarray, np.ndarray], Any]
    apply: Callable[[Any, Any], Any]
    warnings: Callable[[Any, np.ndarray, np.ndarray], list[str]] = lambda *_: []


CALIBRATORS = {
    "temperature": Calibrator(temperature.fit, temperature.apply, temperature.warnings),
}
