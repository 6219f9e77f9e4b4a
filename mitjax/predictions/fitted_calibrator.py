"""A fitted calibrator as users hold it: a function of scores in any form, and the JSON file that keeps it."""

import hashlib
import json
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration.abstention import AcceptRule
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.conformal import SetRule
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import ZERO_PROBABILITY, ModelPredictions, Predictions, blocks
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.outputs import Outputs
from mitjax.predictions.file_types import FileOrArrays
from mitjax.predictions.kinds import KINDS, by_their_sums
from mitjax.predictions.new_scores import ScoreFormat
from mitjax.predictions.provenance import provenance_of
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import Scores, load_scores
from mitjax.text import shortlist
from mitjax.version import __version__

_FORMAT, _FORMAT_VERSION = "mitjax calibrator", 2

_MAX_BYTES = 2**28
_REMEDY = "Give a file that `mitjax calibrate --save` wrote."


class Origin(NamedTuple):
    """What a calibrator was fitted on, as far as that is known.

    Attributes:
        run: The fingerprint of the run or the ensemble.
        rows: That of the validation rows.
    """

    run: str | None = None
    rows: str | None = None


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

    def __init__(self, policy: Policy, inputs: ScoreFormat, origin: Origin) -> None:
        self.policy, self.inputs, self.origin = policy, inputs, origin
        self.method, self.warnings = policy.method, list(policy.warnings)
        self.kind, self.class_names = inputs.kind, inputs.class_names

    def __repr__(self) -> str:
        return f"FittedCalibrator({self.method!r}, for {self.kind} of {self.inputs.num_classes} classes)"

    def __call__(self, scores: FileOrArrays, **hints: Any) -> Any:
        jax = sys.modules.get("jax")  # Without it there are no traced arrays, and it is slow to import.
        if jax and isinstance(scores, jax.core.Tracer):
            return self._probabilities(self._traced(scores))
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
            **self.origin._asdict(),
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

    def check_model(self, class_names: Sequence[str], origin: str | None, model: str) -> None:
        """Refuses unless it was fitted on such a model's logits. Numbered classes match any names."""
        own = self.inputs.classes
        if len(own) != len(class_names) or (self.class_names and own != list(class_names)):
            problem = f"is for the classes {shortlist(own)}, and {model} has {shortlist(class_names)}"
        elif self.kind != "logits":
            problem = f"was fitted on {self.kind}, and {model} gives logits"
        else:
            return self.check_origin(origin, model)
        raise UserError(f"The calibrator {problem}. Fit one with `mitjax calibrate RUN --save`.")

    def check_origin(self, origin: str | None, model: str) -> None:
        if origin and self.origin.run not in (None, origin):
            raise UserError(
                f"The calibrator was fitted on another run or ensemble than {model}, so its confidences and "
                "guarantees would not hold. Fit one with `mitjax calibrate RUN --save`. For an ensemble or "
                "mixup inference, give that command a file from `evaluate --save` in place of RUN."
            )

    def was_fitted_on(self, rows: Predictions) -> bool:
        return self.origin.rows == fingerprint_of_rows(rows)

    def check_test_rows(self, rows: Predictions, name: str) -> None:
        if self.was_fitted_on(rows):
            raise UserError(
                f"The calibrator was fitted on {name}, which would flatter its figures and its promises. "
                "Test it on other images, or leave out --calibrator."
            )

    def read(self, source: FileOrArrays, hints: Hints) -> Scores:
        self.check_origin(provenance_of(source).origin, "the one that gave these scores")
        return load_scores(source, hints, self.inputs)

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
        self.inputs.check_shape(scores.shape)
        if count == 2 and scores.ndim and scores.shape[1:] in ((), (1,)):
            own = scores.reshape(-1) / (self.inputs.scale or 1)
            other = 1 - own if self.kind == "probabilities" else xp.zeros_like(own)
            is_first = self.inputs.lone_class == self.inputs.classes[0]
            return xp.stack([own, other] if is_first else [other, own], 1)
        if scores.shape[1:] != (count,):
            raise UserError(f"The scores have the shape {scores.shape}. Give (rows, {count}).")
        return by_their_sums(scores) if self.kind == "probabilities" else scores


def fitted_on(model: ModelPredictions, val: Predictions, policy: Policy) -> FittedCalibrator:
    zero = ZERO_PROBABILITY
    if model.kind == "probabilities":
        lowest = np.exp(val.gaps.min(axis=1), dtype=np.float64) * val.confidence
        zero = float(np.clip(lowest.min(), sys.float_info.min, zero))
    names: Sequence[str] | None = model.class_names and list(map(str, model.class_names))
    inputs = ScoreFormat(
        model.kind, val.num_classes, names, zero, model.lone_class, model.scale, model.score_columns
    )
    return FittedCalibrator(policy, inputs, Origin(model.origin, fingerprint_of_rows(val)))


def fingerprint_of_rows(rows: Predictions) -> str:
    return hashlib.sha256(np.ascontiguousarray(rows.gaps).data).hexdigest()[:16]


def load_calibrator(path: str | os.PathLike[str]) -> FittedCalibrator:
    """Loads what `calibrator.save` or `mitjax calibrate --save` wrote. A bad file raises a ValueError."""
    calibrator = open_calibrator(path)
    for warning in calibrator.warnings:
        warnings.warn(warning, stacklevel=2)
    return calibrator


def open_calibrator(path: str | os.PathLike[str]) -> FittedCalibrator:
    return FittedCalibrator(*_read(user_path(path)))


def _read(path: Path) -> tuple[Policy, ScoreFormat, Origin]:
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
    if (version := content.get("format_version")) not in range(1, _FORMAT_VERSION + 1):
        raise UserError(
            f"The calibrator {path} has format {version!r}, and this mitjax reads those up to "
            f"{_FORMAT_VERSION}. Upgrade mitjax."
        )
    try:
        inputs = _score_format(content)
        return _policy(content, inputs.num_classes), inputs, Origin(*map(content.get, Origin._fields))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"The calibrator {path} is damaged: {cause}. Save it again.") from error


def _score_format(content: dict[str, Any]) -> ScoreFormat:
    content = dict.fromkeys(ScoreFormat._field_defaults) | content  # Format 1 lacks some.
    inputs = ScoreFormat(*(content[key] for key in ScoreFormat._fields))
    count, names = inputs.num_classes, inputs.class_names
    _require(inputs.kind in KINDS, "kind")
    _require(isinstance(count, int) and 2 <= count < 2**24, "num_classes")
    _require(names is None or (_is_texts(names) and len(set(names)) == len(names) == count), "class_names")
    _require(inputs.lone_class in (None, *(names or ("0", "1"))), "lone_class")
    _require(inputs.scale in (None, 1, 100), "scale")
    _require(inputs.columns is None or _is_texts(inputs.columns), "columns")
    _require(inputs.columns is None or len(inputs.columns) in (1, count), "columns")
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
