"""Calibrating one model's saved predictions: what `mitjax calibrate` does, and its functions."""


import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from mitjax.calibration import checks, decisions
from mitjax.calibration.metrics import AFTER
from mitjax.calibration.policy import Request, fit_policy
from mitjax.calibration.predictions import ModelPredictions, Predictions, Rows
from mitjax.calibration.summary import assess, check_splits
from mitjax.errors import UserError
from mitjax.formats.fitted import FittedCalibrator, fitted_on
from mitjax.formats.load import Hints, Source
from mitjax.runs.folder import RunFolder, results_fingerprint
from mitjax.runs.judging import load_model, run_of


class Calibration(NamedTuple):
    """`summary` is what `--json` prints. `stages` holds the test rows before and after calibration."""

    model: ModelPredictions
    summary: dict[str, Any]
    stages: dict[str, Rows]
    calibrator: FittedCalibrator | None


def calibration_report(
    predictions: Source,
    labels: Source | None = None,
    *,
    val: Source | None = None,
    val_labels: Source | None = None,
    kind: str | None = None,
    classes: Sequence[str] | None = None,
    label_column: str | None = None,
    score_columns: Sequence[str] | None = None,
    prediction_column: str | None = None,
    positive: str | None = None,
    id_column: str | None = None,
    num_bins: int = 15,
    calibrator: str | None = None,
    coverage: float | None = None,
    per_class: bool = False,
    max_error: float | None = None,
) -> dict[str, Any]:
    """What `mitjax calibrate --json` prints. The arguments are that command's.

    Where the command takes a file, this also takes an array, or a dict of arrays named as in an `.npz`.
    Bad input raises a ValueError.
    """
    checks.check_num_bins(num_bins)
    request = Request(calibrator, coverage, per_class, max_error)
    hints = Hints(kind, classes, label_column, score_columns, prediction_column, positive, id_column)
    return calibrate(load_model(predictions, labels, val, val_labels, hints), request, num_bins).summary


def fit_calibrator(
    scores: Source,
    labels: Source | None = None,
    method: str = "auto",
    *,
    kind: str | None = None,
    coverage: float | None = None,
    per_class: bool = False,
    max_error: float | None = None,
    **hints: Any,
) -> FittedCalibrator:
    """Fits a calibrator on validation rows, never on test rows. Of a run or a file with both, it takes the former.

    `method` is none, temperature, vector, matrix, isotonic or auto. `coverage` adds prediction sets, and
    `max_error` a threshold for deferring; half of the rows are then kept for those. Other keywords are those
    of `calibration_report` that say how to read the scores.

        calibrator = mitjax.fit_calibrator(val_logits, val_labels, coverage=0.9)
        calibrator(new_logits), calibrator.sets(new_logits)
    """
    request = Request(method, coverage, per_class, max_error)
    model = load_model(scores, labels, None, None, Hints(kind, **hints))
    rows = _rows_to_fit(model)
    calibrator = _fit(model, rows, request, run_of(scores))
    for warning in (*model.warnings, *calibrator.warnings):
        warnings.warn(warning, stacklevel=2)
    return calibrator


def calibrate(
    model: ModelPredictions, request: Request, num_bins: int, run: RunFolder | None = None, must_fit: bool = False
) -> Calibration:
    """With `must_fit`, a single labelled split counts as validation rows, and nothing is left to test on."""
    check_splits(model.test, model.val)
    if model.val is None and not must_fit and request != Request():
        raise UserError(
            " ".join(["--calibrator, --coverage and --max-error need validation rows.", *model.warnings])
            + " Give them with --val, or add --save to fit on this file's rows without testing."
        )
    rows = _rows_to_fit(model) if must_fit else model.val
    calibrator = None if rows is None else _fit(model, rows, request, run)
    policy = calibrator.policy if calibrator else None
    summary, stages = assess(model.test, model.val, policy if model.val else None, num_bins, model.class_names)
    if policy and model.val and isinstance(model.test, Predictions):
        summary |= decisions.measure_policy(policy, model.test, stages[AFTER])
    else:
        summary |= decisions.describe_policy(policy)
    advice = []
    if policy and rows:
        advice = decisions.advise(rows, request, policy)
        summary["warnings"] = list(dict.fromkeys([*policy.warnings, *summary["warnings"]]))
    summary |= {"kind": model.kind, "assumed": model.assumed, "advice": advice}
    return Calibration(model, summary | {"warnings": model.warnings + summary["warnings"]}, stages, calibrator)


def _rows_to_fit(model: ModelPredictions) -> Predictions:
    if not isinstance(rows := model.val or model.test, Predictions):
        raise UserError(
            f"A calibrator needs every class's score, and {model.name} holds only the top label's confidence. "
            "Save all logits or, for two classes, say whose score it is with --positive."
        )
    return rows


def _fit(model: ModelPredictions, rows: Predictions, request: Request, run: RunFolder | None) -> FittedCalibrator:
    policy = fit_policy(rows, request, model.class_names)
    return fitted_on(model, rows, policy, run and results_fingerprint(run.read_results()))
