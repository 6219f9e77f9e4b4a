"""A fitted calibrator as users hold it: a function of scores in any form, which can be saved and loaded."""

import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import checks
from mitjax.calibration.abstention import AcceptRule
from mitjax.calibration.classes import names_of
from mitjax.calibration.conformal import SetRule
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import ZERO_PROBABILITY, ModelPredictions, Predictions, blocks
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.predictions import calibrator_file
from mitjax.predictions.calibrator_file import Inputs
from mitjax.predictions.cells.opening import is_frame
from mitjax.predictions.load import Hints, Scores, Source, is_path, load_scores
from mitjax.text import shortlist

_FEW_ROWS = 8


class Decisions(NamedTuple):
    """`sets` and `accepted` are None unless they were fitted."""

    probabilities: np.ndarray
    sets: np.ndarray | None = None
    accepted: np.ndarray | None = None


class FittedCalibrator:
    """Call it with a model's scores, to get calibrated probabilities [rows, classes].

    Scores are an array, a table or a path, with the keywords of `calibration_report` where they are needed.
    They must be of the kind and the classes that were fitted. Under `jax.jit` only their shape is checked.

    Attributes:
        method: The calibrator's name. After `auto`, it is the one that was chosen.
        kind: "logits" or "probabilities".
        class_names: The class of each column; None if the classes were only numbered.
        warnings: Reasons to distrust the fit.
    """

    def __init__(self, policy: Policy, inputs: Inputs) -> None:
        self.policy, self.inputs = policy, inputs
        self.method, self.warnings = policy.method, list(policy.warnings)
        self.kind, self.class_names = inputs.kind, inputs.class_names

    def __repr__(self) -> str:
        return f"FittedCalibrator({self.method!r}, for {self.kind} of {self.inputs.num_classes} classes)"

    def __call__(self, scores: Source, **hints: Any) -> Any:
        jax = sys.modules.get("jax")  # Without it there are no traced arrays, and it is slow to import.
        if jax and isinstance(scores, jax.core.Tracer):
            return self._probabilities(self._traced(scores))
        if self.kind == "logits" and _may_be_a_few_logits(scores):
            hints = {"kind": "logits"} | hints
        return self.decide(self.read(scores, Hints(**hints)).scores).probabilities

    def sets(self, scores: Source, **hints: Any) -> Any:
        """[rows, classes] booleans: whether each class is in the row's prediction set."""
        return self.set_rule().sets(self(scores, **hints))

    def accepts(self, scores: Source, **hints: Any) -> Any:
        """[rows] booleans: whether the row's first choice is accepted, and not deferred."""
        return self.accept_rule().accepts(self(scores, **hints).max(axis=1))

    def save(self, path: str | os.PathLike[str]) -> None:
        calibrator_file.write(user_path(path), self.policy, self.inputs)

    def set_rule(self) -> SetRule:
        if self.policy.set_rule is None:
            raise UserError("This calibrator has no prediction sets. Fit one with a coverage, such as 0.9.")
        return self.policy.set_rule

    def accept_rule(self) -> AcceptRule:
        if self.policy.accept_rule is None:
            raise UserError(
                "This calibrator has no threshold for deferring. Fit one with a max_error, such as 0.05."
            )
        return self.policy.accept_rule

    def for_classes(self, class_names: Sequence[str], model: str) -> "FittedCalibrator":
        """Itself, if it takes the logits of these classes in this order. Numbered classes match any names."""
        own = names_of(self.class_names, self.inputs.num_classes)
        if len(own) != len(class_names) or (self.class_names and own != list(class_names)):
            problem = f"is for the classes {shortlist(own)}, and {model} has {shortlist(class_names)}"
        elif self.kind != "logits":
            problem = f"was fitted on {self.kind}, and {model} gives logits"
        else:
            return self
        raise UserError(f"The calibrator {problem}. Fit one with `mitjax calibrate RUN --save`.")

    def read(self, source: Source, hints: Hints) -> Scores:
        return load_scores(
            source,
            hints,
            expected_classes=self.inputs.num_classes,
            expected_class_names=self.class_names,
            expected_kind=self.kind,
            expected_positive=self.inputs.lone_class,
        )

    def decide(self, scores: np.ndarray) -> Decisions:
        """From scores that are known to be of the right kind and classes."""
        probabilities = np.empty(scores.shape)
        with np.errstate(over="ignore"):
            for rows in blocks(scores):
                probabilities[rows] = self._probabilities(scores[rows].astype(np.float64))
        set_rule, accept_rule = self.policy.set_rule, self.policy.accept_rule
        sets = set_rule.sets(probabilities) if set_rule else None
        return Decisions(
            probabilities, sets, accept_rule.accepts(probabilities.max(axis=1)) if accept_rule else None
        )

    def _probabilities(self, scores: Any) -> Any:
        xp = scores.__array_namespace__()
        if self.kind == "probabilities":
            is_zero = scores <= 0
            scores = xp.where(is_zero, math.log(self.inputs.zero), xp.log(xp.where(is_zero, 1, scores)))
        return xp.exp(self.policy.log_probabilities(scores - scores.max(axis=1, keepdims=True)))

    def _traced(self, scores: Any) -> Any:
        xp, count = scores.__array_namespace__(), self.inputs.num_classes
        scores = scores.astype(xp.promote_types(scores.dtype, xp.float32))
        if count == 2 and scores.shape[1:] in ((), (1,)):
            own = scores.reshape(-1)
            other = 1 - own if self.kind == "probabilities" else xp.zeros_like(own)
            is_first = self.inputs.lone_class == names_of(self.class_names, 2)[0]
            return xp.stack([own, other] if is_first else [other, own], 1)
        if scores.shape[1:] != (count,):
            raise UserError(f"The scores have the shape {scores.shape}. Give (rows, {count}).")
        return scores


def _may_be_a_few_logits(scores: Source) -> bool:
    """A server's small batch of logits can resemble probabilities by chance, and must not be refused."""
    if is_path(scores) or is_frame(scores) or isinstance(scores, Mapping):
        return False
    values = checks.as_array(scores, "scores")  # type: ignore[arg-type]
    if values.dtype.kind not in "iuf" or not values.ndim or not 0 < len(values) <= _FEW_ROWS:
        return False
    is_softmax = values.ndim == 2 and values.min() >= 0 and np.abs(values.sum(axis=1) - 1).max() < 1e-6
    return not is_softmax


def fitted_on(model: ModelPredictions, val: Predictions, policy: Policy, run: str | None) -> FittedCalibrator:
    zero = ZERO_PROBABILITY
    if model.kind == "probabilities":
        lowest = np.exp(val.gaps.min(axis=1), dtype=np.float64) * val.confidence
        zero = float(np.clip(lowest.min(), sys.float_info.min, zero))
    names: Sequence[str] | None = model.class_names and list(map(str, model.class_names))
    return FittedCalibrator(policy, Inputs(model.kind, val.num_classes, names, zero, run, model.lone_class))


def load_calibrator(path: str | os.PathLike[str]) -> FittedCalibrator:
    """Loads what `calibrator.save` or `mitjax calibrate --save` wrote. A bad file raises a ValueError."""
    calibrator = open_calibrator(path)
    for warning in calibrator.warnings:
        warnings.warn(warning, stacklevel=2)
    return calibrator


def open_calibrator(path: str | os.PathLike[str]) -> FittedCalibrator:
    return FittedCalibrator(*calibrator_file.read(user_path(path)))
