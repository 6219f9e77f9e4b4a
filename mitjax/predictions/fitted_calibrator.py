"""A fitted calibrator as users hold it: a function of scores in any form, and the JSON file that keeps it."""

import json
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import checks
from mitjax.calibration.abstention import AcceptRule
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.classes import names_of
from mitjax.calibration.conformal import SetRule
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import ZERO_PROBABILITY, ModelPredictions, Predictions, blocks
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.outputs import Outputs
from mitjax.predictions.file_types import FileOrArrays, is_frame, is_path
from mitjax.predictions.kinds import KINDS
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import Scores, load_scores
from mitjax.text import shortlist
from mitjax.version import __version__

_FEW_ROWS = 8
_FORMAT, _FORMAT_VERSION = "mitjax calibrator", 1

_MAX_BYTES = 2**28
_REMEDY = "Give a file that `mitjax calibrate --save` wrote."


class ScoreFormat(NamedTuple):
    """The scores that a calibrator takes.

    Attributes:
        zero: What a probability of 0 counted as in the fit.
        run: The fingerprint of the run on which it was fitted, if it was fitted on one.
        lone_class: If it was fitted on one score for two classes, the class of that score.
    """

    kind: str
    num_classes: int
    class_names: Sequence[str] | None
    zero: float
    run: str | None = None
    lone_class: str | None = None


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

    def __init__(self, policy: Policy, inputs: ScoreFormat) -> None:
        self.policy, self.inputs = policy, inputs
        self.method, self.warnings = policy.method, list(policy.warnings)
        self.kind, self.class_names = inputs.kind, inputs.class_names

    def __repr__(self) -> str:
        return f"FittedCalibrator({self.method!r}, for {self.kind} of {self.inputs.num_classes} classes)"

    def __call__(self, scores: FileOrArrays, **hints: Any) -> Any:
        jax = sys.modules.get("jax")  # Without it there are no traced arrays, and it is slow to import.
        if jax and isinstance(scores, jax.core.Tracer):
            return self._probabilities(self._traced(scores))
        if self.kind == "logits" and _may_be_a_few_logits(scores):
            hints = {"kind": "logits"} | hints
        return self.decide(self.read(scores, Hints(**hints)).scores).probabilities

    def sets(self, scores: FileOrArrays, **hints: Any) -> Any:
        """[rows, classes] booleans: whether each class is in the row's prediction set."""
        return self.set_rule().sets(self(scores, **hints))

    def accepts(self, scores: FileOrArrays, **hints: Any) -> Any:
        """[rows] booleans: whether the row's first choice is accepted, and not deferred."""
        return self.accept_rule().accepts(self(scores, **hints).max(axis=1))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Under any name but a `.json`, it replaces only another calibrator."""
        suffixes = [".json"] if Path(path).suffix.lower() == ".json" else None
        out = Outputs().claim(path, suffixes, is_ours=lambda file: bool(_read(file)))
        out.write(self.to_text().encode())

    def to_text(self) -> str:
        """The content of its file: JSON, with a line for each key."""
        policy = self.policy
        content = {
            "format": _FORMAT,
            "format_version": _FORMAT_VERSION,
            "mitjax": __version__,
            "method": policy.method,
            **self.inputs._asdict(),
            "n_fit": policy.n_fit,
            "warnings": policy.warnings,
            "sets": policy.set_rule and policy.set_rule._asdict(),
            "abstention": policy.accept_rule and policy.accept_rule._asdict(),
            "parameters": policy.parameters,
        }
        lines = (
            f'  "{key}": {json.dumps(value, default=lambda array: array.tolist(), allow_nan=False)}'
            for key, value in content.items()
        )
        return "{\n" + ",\n".join(lines) + "\n}\n"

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

    def read(self, source: FileOrArrays, hints: Hints) -> Scores:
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


def _may_be_a_few_logits(scores: FileOrArrays) -> bool:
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
    return FittedCalibrator(
        policy, ScoreFormat(model.kind, val.num_classes, names, zero, run, model.lone_class)
    )


def load_calibrator(path: str | os.PathLike[str]) -> FittedCalibrator:
    """Loads what `calibrator.save` or `mitjax calibrate --save` wrote. A bad file raises a ValueError."""
    calibrator = open_calibrator(path)
    for warning in calibrator.warnings:
        warnings.warn(warning, stacklevel=2)
    return calibrator


def open_calibrator(path: str | os.PathLike[str]) -> FittedCalibrator:
    return FittedCalibrator(*_read(user_path(path)))


def _read(path: Path) -> tuple[Policy, ScoreFormat]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is too large to be a calibrator. {_REMEDY}")
        text = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the calibrator {path}: {error.strerror}. {_REMEDY}") from error
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a calibrator, since it is not JSON ({error}). {_REMEDY}") from error
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise UserError(f"{path} is not a calibrator. {_REMEDY}")
    if (version := content.get("format_version")) != _FORMAT_VERSION:
        raise UserError(
            f"The calibrator {path} has format {version!r}, and this mitjax reads format {_FORMAT_VERSION}. "
            "Upgrade mitjax."
        )
    try:
        inputs = _score_format(content)
        return _policy(content, inputs.num_classes), inputs
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"The calibrator {path} is damaged: {cause}. Save it again.") from error


def _score_format(content: dict[str, Any]) -> ScoreFormat:
    inputs = ScoreFormat(*((ScoreFormat._field_defaults | content)[key] for key in ScoreFormat._fields))
    count, names = inputs.num_classes, inputs.class_names
    _require(inputs.kind in KINDS, "kind")
    _require(isinstance(count, int) and 2 <= count < 2**24, "num_classes")
    _require(names is None or (_is_texts(names) and len(set(names)) == len(names) == count), "class_names")
    _require(inputs.lone_class in (None, *(names or ("0", "1"))), "lone_class")
    _require(0 < inputs.zero < 1, "zero")
    return inputs


def _policy(content: dict[str, Any], num_classes: int) -> Policy:
    method, parameters = content["method"], _arrays(content["parameters"])
    if method not in CALIBRATORS:
        raise ValueError(f"this mitjax knows no method {method!r}")
    _require(CALIBRATORS[method].is_valid(parameters, num_classes), "parameters")
    _require(_is_texts(content["warnings"]), "warnings")
    set_rule = accept_rule = None
    if (sets := content["sets"]) is not None:
        set_rule = SetRule(float(sets["coverage"]), bool(sets["per_class"]), _arrays(sets["thresholds"]))
        _require(set_rule.thresholds.shape == (num_classes,) and _are_shares(set_rule.thresholds), "sets")
    if (abstention := content["abstention"]) is not None:
        accept_rule = AcceptRule(float(abstention["max_error"]), abstention["threshold"])
        _require(accept_rule.threshold is None or 0 <= accept_rule.threshold <= 1, "abstention")
    return Policy(method, parameters, int(content["n_fit"]), set_rule, accept_rule, content["warnings"])


def _arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays(each) for key, each in value.items()}
    array = np.array(value, np.float64)
    _require(math.isfinite(array.sum()), "list of numbers")
    return array if array.ndim else float(array)


def _is_texts(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _are_shares(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _require(is_sound: bool, part: str) -> None:
    if not is_sound:
        raise ValueError(f"a value in its {part} is impossible")
