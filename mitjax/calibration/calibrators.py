"""The calibrators by name, from the simplest, and their ranking by cross-validated NLL.

To add one, write its `fit` and `apply`, and add a row.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import isotonic, structured, temperature
from mitjax.calibration.predictions import HUGE, Predictions, log_softmax

MIN_ROWS, MIN_MISTAKES = 50, 5
# How many scores a calibrator may be fitted on, over all folds.
THOROUGH, QUICK = 2**25, 2**21

_FOLDS = 5
# Doing nothing is the simplest, but a temperature cannot overfit much. So a tie between them must be close.
_TIE_WITH_NONE = 0.002
# Another calibrator is worth a mention if it lowers NLL by this share, and by this many standard errors.
_CLEAR_SHARE, _CLEAR_ERRORS = 0.02, 2.0


class Calibrator(NamedTuple):
    """Pure functions. Scores are logits [rows, classes]. Parameters are numbers, arrays or dicts of those.

    Attributes:
        fit: (validation scores, labels) -> parameters.
        apply: (parameters, scores) -> log-probabilities. It takes NumPy's arrays, and JAX's under `jit`.
        warnings: (parameters, validation scores, labels) -> reasons to distrust that fit.
        is_valid: (parameters, number of classes) -> whether parameters from a file can be applied.
        auto_classes: With more classes it is too slow to cross-validate, and `auto` leaves it out.
        can_overfit: Whether it can tell the mistakes of its own rows from the rest, so that only other rows
            can test a threshold of confidence.
    """

    fit: Callable[[np.ndarray, np.ndarray], Any]
    apply: Callable[[Any, Any], Any]
    warnings: Callable[[Any, np.ndarray, np.ndarray], list[str]] = lambda *_: []
    is_valid: Callable[[Any, int], bool] = lambda *_: True
    auto_classes: float = math.inf
    can_overfit: bool = True


CALIBRATORS = {
    "none": Calibrator(lambda *_: {}, lambda _, scores: log_softmax(scores), can_overfit=False),
    "temperature": Calibrator(
        temperature.fit, temperature.apply, temperature.warnings, temperature.is_valid, can_overfit=False
    ),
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


class Ranking(NamedTuple):
    """`losses` holds each calibrator's NLL on each of the rows that were held out, from the simplest."""

    losses: dict[str, np.ndarray]

    def nll(self, name: str) -> float:
        return float(self.losses[name].mean())

    def gap(self, name: str, other: str) -> tuple[float, float]:
        """How much higher the first one's NLL is, and the standard error of that."""
        differences = self.losses[name] - self.losses[other]
        return float(differences.mean()), float(differences.std() / math.sqrt(len(differences)))

    def best(self) -> str:
        return min(self.losses, key=self.nll)

    def chosen(self) -> str:
        """The simplest that is within one standard error of the best."""
        tied = [name for name in self.losses if np.subtract(*self.gap(name, self.best())) <= 0]
        is_close = self.nll("none") <= (1 + _TIE_WITH_NONE) * self.nll("temperature")
        return next(name for name in tied if name != "none" or is_close or tied == ["none"])

    def advice(self) -> list[str]:
        """For a user who took the temperature."""
        better = self.chosen()
        gain, error = self.gap("temperature", better)
        if gain <= max(_CLEAR_SHARE * self.nll("temperature"), _CLEAR_ERRORS * error):
            return []
        return [
            f"The calibrator {better!r} would clearly do better than a temperature: in cross-validation on "
            f"the validation rows, its NLL is {self.nll(better):.4f} against {self.nll('temperature'):.4f}. "
            "Try --calibrator auto."
        ]

    def to_json(self) -> list[dict[str, Any]]:
        """From the best. The standard error is that of the gap to the best."""
        return [
            {"calibrator": name, "nll": self.nll(name), "standard_error": self.gap(name, self.best())[1]}
            for name in sorted(self.losses, key=self.nll)
        ]


def has_enough_rows(val: Predictions) -> bool:
    """A calibrator learns from mistakes, so those count too."""
    is_used = np.isfinite(val.label_gaps)
    return bool(is_used.sum() >= MIN_ROWS and (is_used & ~val.correct).sum() >= MIN_MISTAKES)


def rank(val: Predictions, budget: int = THOROUGH) -> Ranking:
    """Past the budget, fewer of the folds take their turn, and then fewer rows are used."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(val.label_gaps)))
    order = order[: max(budget // val.num_classes, MIN_ROWS)]
    # Dealt by class, so that each fold has its share of a rare one.
    order = order[np.argsort(val.labels[order], kind="stable")]
    fold_of = np.arange(len(order)) % _FOLDS
    losses: dict[str, list[np.ndarray]] = {
        name: [] for name, each in CALIBRATORS.items() if val.num_classes <= each.auto_classes
    }
    for fold in range(np.clip(budget // (len(order) * val.num_classes), 1, _FOLDS)):
        fitting, held_out = val.take(order[fold_of != fold]), val.take(order[fold_of == fold])
        for name, parts in losses.items():
            parameters = CALIBRATORS[name].fit(fitting.gaps, fitting.labels)
            parts.append(held_out.calibrated_nll(partial(CALIBRATORS[name].apply, parameters)))
    return Ranking({name: np.minimum(np.concatenate(parts), HUGE) for name, parts in losses.items()})
