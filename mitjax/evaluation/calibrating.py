"""Calibrating one model's saved predictions: what `mitjax calibrate` does, and its functions."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import checks, decisions, ranking
from mitjax.calibration.metrics import AFTER
from mitjax.calibration.policy import Request, fit_policy, too_few_rows
from mitjax.calibration.predictions import ModelPredictions, Predictions, Rows
from mitjax.calibration.summary import assess, check_splits
from mitjax.errors import UserError
from mitjax.evaluation.judging import load_model, origin_of
from mitjax.predictions.cells.opening import is_frame, is_path
from mitjax.predictions.fitted import FittedCalibrator, fitted_on
from mitjax.predictions.load import Hints, Source
from mitjax.runs.folder import RunFolder


class Calibration(NamedTuple):
    """`summary` is what `--json` prints. `stages` holds the test rows before and after calibration."""

    model: ModelPredictions
    summary: dict[str, Any]
    stages: dict[str, Rows]
    calibrator: FittedCalibrator | None
    run: RunFolder | None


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
    if hints == Hints(kind, classes):
        predictions, val = _by_position(predictions, labels), _by_position(val, val_labels)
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
    """Fits a calibrator. Give it validation rows; of a run, or a file with both splits, it takes those.

    `method` is none, temperature, vector, matrix, isotonic or auto. `coverage` adds prediction sets, and
    `max_error` a threshold for deferring; half of the rows are then kept for those. Other keywords are those
    of `calibration_report` that say how to read the scores.

        calibrator = mitjax.fit_calibrator(val_logits, val_labels, coverage=0.9)
        calibrator(new_logits), calibrator.sets(new_logits)
    """
    request = Request(method, coverage, per_class, max_error)
    model = load_model(scores, labels, None, None, Hints(kind, **hints))
    rows = _rows_to_fit(model)
    calibrator = _fit(model, rows, request, origin_of(scores))
    for warning in (*model.warnings, *calibrator.warnings):
        warnings.warn(warning, stacklevel=2)
    return calibrator


def calibrate(
    model: ModelPredictions,
    request: Request,
    num_bins: int,
    run: RunFolder | None = None,
    *,
    origin: str | None = None,
    must_fit: bool = False,
    must_rank: bool = False,
) -> Calibration:
    """With `must_fit`, a single labelled split counts as validation rows, and nothing is left to test on."""
    check_splits(model.test, model.val)
    rows = _rows_to_fit(model) if must_fit or request != Request() else model.val
    if rows and not model.val and not must_fit:
        raise UserError(
            " ".join(["--calibrator, --coverage and --max-error need validation rows.", *model.warnings])
            + " Give them with --val, or add --save to fit on this file's rows without testing."
        )
    calibrator = _fit(model, rows, request, origin) if rows else None
    policy = calibrator.policy if calibrator else None
    summary, stages, _ = assess(
        model.test, model.val, policy if model.val else None, num_bins, model.class_names, model.positive
    )
    if policy and not model.val:
        summary["warnings"][:0] = policy.warnings
    if policy and AFTER in stages and isinstance(model.test, Predictions):
        summary |= decisions.measure_policy(policy, model.test, stages[AFTER])
    else:
        summary |= decisions.describe_policy(policy)

    ranked, advice = policy.ranking if policy else None, []
    if rows and not ranked and (request.method is None or must_rank) and ranking.has_enough_rows(rows):
        ranked = ranking.rank(rows, ranking.QUICK)
    if rows and request.method is None:
        advice = decisions.better_calibrator_advice(ranked) if ranked else [too_few_rows(rows)]
    summary |= {
        "ranking": ranked and decisions.describe_ranking(ranked),
        "advice": advice,
        "kind": model.kind,
        "assumed": model.assumed,
        "warnings": model.warnings + summary["warnings"],
    }
    return Calibration(model, summary, stages, calibrator, run)


def _by_position(scores: Any, labels: Source | None) -> Any:
    """Beside an array of labels, a data frame of floats is an array, whatever its columns are called."""
    if not is_frame(scores) or labels is None or is_path(labels) or is_frame(labels):
        return scores
    are_floats = all(np.asarray(scores[name]).dtype.kind == "f" for name in scores.columns)
    return np.asarray(scores) if are_floats else scores


def _rows_to_fit(model: ModelPredictions) -> Predictions:
    if not isinstance(rows := model.val or model.test, Predictions):
        raise UserError(
            f"A calibrator needs every class's score, and {model.name} holds only the top label's "
            "confidence. Save all logits or, for two classes, say whose score it is with --positive."
        )
    return rows


def _fit(
    model: ModelPredictions, rows: Predictions, request: Request, origin: str | None
) -> FittedCalibrator:
    policy = fit_policy(rows, request, model.class_names)
    return fitted_on(model, rows, policy, origin)
