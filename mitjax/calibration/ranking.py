"""Ranks the calibrators by cross-validated NLL on validation rows."""

import functools
import math
from typing import NamedTuple

import numpy as np

from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.predictions import HUGE, Predictions

MIN_ROWS, MIN_MISTAKES = 50, 5
# How many scores a calibrator may be fitted on, over all folds.
THOROUGH, QUICK = 2**25, 2**21

_FOLDS = 5
# Doing nothing is the simplest, but a temperature cannot overfit much. So a tie between them must be close.
_TIE_WITH_NONE = 0.002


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
            parts.append(held_out.calibrated_nll(functools.partial(CALIBRATORS[name].apply, parameters)))
    return Ranking({name: np.minimum(np.concatenate(parts), HUGE) for name, parts in losses.items()})
