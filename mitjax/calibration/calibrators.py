"""The calibrators by name, from the simplest. To add one, write its `fit` and `apply`, and add a row."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import isotonic, structured, temperature
from mitjax.calibration.predictions import log_softmax


class Calibrator(NamedTuple):
    """Pure functions. Scores are logits [rows, classes]. Parameters are numbers, arrays or dicts of those.

    Attributes:
        fit: (validation scores, labels) -> parameters.
        apply: (parameters, scores) -> log-probabilities. It takes NumPy's arrays, and JAX's under `jit`.
        warnings: (parameters, validation scores, labels) -> reasons to distrust that fit.
        is_valid: (parameters, number of classes) -> whether parameters from a file can be applied.
        auto_classes: With more classes it is too slow to cross-validate, and `auto` leaves it out.
    """

    fit: Callable[[np.ndarray, np.ndarray], Any]
    apply: Callable[[Any, Any], Any]
    warnings: Callable[[Any, np.ndarray, np.ndarray], list[str]] = lambda *_: []
    is_valid: Callable[[Any, int], bool] = lambda *_: True
    auto_classes: float = math.inf


CALIBRATORS = {
    "none": Calibrator(lambda *_: {}, lambda _, scores: log_softmax(scores)),
    "temperature": Calibrator(temperature.fit, temperature.apply, temperature.warnings, temperature.is_valid),
    "vector": Calibrator(
        partial(structured.fit, is_matrix=False),
        structured.apply,
        is_valid=partial(structured.is_valid, is_matrix=False),
    ),
    "matrix": Calibrator(
        partial(structured.fit, is_matrix=True),
        structured.apply,
        is_valid=partial(structured.is_valid, is_matrix=True),
        auto_classes=200,
    ),
    "isotonic": Calibrator(isotonic.fit, isotonic.apply, is_valid=isotonic.is_valid, auto_classes=200),
}
