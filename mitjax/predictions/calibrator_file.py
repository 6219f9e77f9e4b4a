"""A saved calibrator as JSON: what `--save` writes, and `load_calibrator` reads."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration.abstention import AcceptRule
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.conformal import SetRule
from mitjax.calibration.policy import Policy
from mitjax.errors import UserError
from mitjax.files import write_atomically
from mitjax.predictions.load import KINDS
from mitjax.version import __version__

FORMAT, FORMAT_VERSION = "mitjax calibrator", 1

_MAX_BYTES = 2**28
_REMEDY = "Give a file that `mitjax calibrate --save` wrote."


class Inputs(NamedTuple):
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


def write(path: Path, policy: Policy, inputs: Inputs) -> None:
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "mitjax": __version__,
        "method": policy.method,
        **inputs._asdict(),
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
    write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(path: Path) -> tuple[Policy, Inputs]:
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
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UserError(f"{path} is not a calibrator. {_REMEDY}")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"The calibrator {path} has format {version!r}, and this mitjax reads format {FORMAT_VERSION}. "
            "Upgrade mitjax."
        )
    try:
        inputs = _inputs(content)
        return _policy(content, inputs.num_classes), inputs
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"The calibrator {path} is damaged: {cause}. Save it again.") from error


def _inputs(content: dict[str, Any]) -> Inputs:
    inputs = Inputs(*((Inputs._field_defaults | content)[key] for key in Inputs._fields))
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
