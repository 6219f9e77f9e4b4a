"""One model's saved predictions with a calibrator fitted to them: `mitjax calibrate`, and its functions."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mitjax.calibration import calibrators, checks, subgroups
from mitjax.calibration.assessment import Assessment, Assessor, check_splits
from mitjax.calibration.calibrators import Ranking
from mitjax.calibration.policy import PolicyOptions, fit_policy, too_few_rows
from mitjax.calibration.predictions import ModelPredictions, Predictions, Rows
from mitjax.calibration.repeats import without_copies
from mitjax.errors import Caveat, UserError
from mitjax.evaluation import mistakes
from mitjax.evaluation.saved_predictions import Saved, find_one
from mitjax.outputs import Name, Output, Outputs
from mitjax.predictions.file_types import FileOrArrays, is_frame, is_path
from mitjax.predictions.fitted_calibrator import FittedCalibrator, fitted_on
from mitjax.predictions.question import Hints
from mitjax.runs.stored import StoredRun


@dataclasses.dataclass(frozen=True)
class CalibratedModel:
    model: ModelPredictions
    run: StoredRun | None
    calibrator: FittedCalibrator | None
    assessment: Assessment
    ranking: Ranking | None
    advice: list[str]
    groups: dict[str, dict[str, Any]] | None

    @property
    def stages(self) -> dict[str, Rows]:
        return self.assessment.stages

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        shared = {
            "ranking": self.ranking.to_json() if self.ranking else None,
            "advice": self.advice,
            "kind": self.model.kind,
            "assumed": self.model.assumed,
        }
        groups = self.groups and {name: figures | shared for name, figures in self.groups.items()}
        return self.assessment.to_json() | shared | {"groups": groups}

    @property
    def name(self) -> str:
        return str(self.run or self.model.name)

    @functools.cached_property
    def suspects(self) -> list[mistakes.Suspect]:
        return mistakes.suspects(self.run, self.assessment.policy) if self.run else []


def calibration_report(
    predictions: FileOrArrays,
    labels: FileOrArrays | None = None,
    *,
    val: FileOrArrays | None = None,
    val_labels: FileOrArrays | None = None,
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
    by: str | None = None,
    suspects: Name | None = None,
) -> dict[str, Any]:
    """What `mitjax calibrate --json` prints. The arguments are that command's.

    Where the command takes a file, this also takes an array, or a dict of arrays named as in an `.npz`.
    Bad input raises a ValueError.
    """
    checks.check_num_bins(num_bins)
    options = PolicyOptions(calibrator, coverage, per_class, max_error)
    hints = Hints(kind, classes, label_column, score_columns, prediction_column, positive, id_column)
    if hints == Hints(kind, classes):
        predictions, val = _by_position(predictions, labels), _by_position(val, val_labels)
    saved = find_one(predictions)
    inputs = [*saved.inputs(), *(str(each) for each in (labels, val, val_labels) if is_path(each))]
    file = None if suspects is None else claim_suspects(Outputs(inputs), suspects, saved)
    model = saved.load(labels, None if val is None else find_one(val), val_labels, hints, by=by)
    result = calibrate(saved, model, options, num_bins)
    if file:
        file.write(mistakes.suspects_csv(result.suspects))
    return result.summary


def fit_calibrator(
    scores: FileOrArrays,
    labels: FileOrArrays | None = None,
    method: str = "auto",
    *,
    val: FileOrArrays | None = None,
    kind: str | None = None,
    coverage: float | None = None,
    per_class: bool = False,
    max_error: float | None = None,
    **hints: Any,
) -> FittedCalibrator:
    """Fits a calibrator. Give it validation rows; of a run, or a file with both splits, it takes those.

    `val` replaces them, as `--val` does: `fit_calibrator(run, val="saved/fresh.npz")` fits on new images.

    `method` is none, temperature, vector, matrix, isotonic or auto. `coverage` adds prediction sets, and
    `max_error` a threshold for deferring; half of the rows then fit the calibrator. Other keywords are those
    of `calibration_report` that say how to read the scores.

        calibrator = mitjax.fit_calibrator(val_logits, val_labels, coverage=0.9)
        calibrator(new_logits), calibrator.sets(new_logits)
    """
    options = PolicyOptions(method, coverage, per_class, max_error)
    model = find_one(scores).load(labels, None if val is None else find_one(val), None, Hints(kind, **hints))
    if val is not None and model.val is None:
        raise UserError(" ".join(["`val` has no rows to fit on.", *model.warnings]))
    calibrator = _fit(model, _rows_to_fit(model), options)
    for warning in dict.fromkeys([*model.warnings, *calibrator.warnings]):
        warnings.warn(warning, stacklevel=2)
    return calibrator


def calibrate(
    saved: Saved,
    model: ModelPredictions,
    options: PolicyOptions,
    num_bins: int,
    *,
    must_fit: bool = False,
    must_rank: bool = False,
) -> CalibratedModel:
    """With `must_fit`, a single labelled split counts as validation rows, and nothing is left to test on."""
    check_splits(model.test, model.val)
    if model.groups is not None:
        subgroups.check_groups(model.groups)
    rows = _rows_to_fit(model) if must_fit or options != PolicyOptions() else model.val
    if rows and not model.val and not must_fit:
        raise UserError(
            " ".join(["--calibrator, --coverage and --max-error need validation rows.", *model.warnings])
            + " Give them with --val, or add --save to fit on this file's rows without testing."
        )
    calibrator = _fit(model, rows, options) if rows else None
    policy = calibrator.policy if calibrator else None
    assessor = Assessor(model.val, policy if model.val else None, model.class_names, num_bins, model.positive)
    assessment = assessor.assess(model.test)
    caveats = [*map(Caveat, [*model.warnings, *(policy.warnings if policy else ())]), *assessment.caveats]
    assessment = dataclasses.replace(assessment, policy=policy, caveats=list(dict.fromkeys(caveats)))
    if rows and policy and not model.val and (policy.set_rule or policy.accept_rule):
        fitted = Assessor(None, policy, model.class_names).assess(rows)
        assessment = dataclasses.replace(
            assessment, sets=fitted.sets, abstention=fitted.abstention, are_promises_tested=False
        )

    ranking, advice = policy.ranking if policy else None, []
    if rows and not ranking and (options.method is None or must_rank) and calibrators.has_enough_rows(rows):
        ranking = calibrators.rank(rows, calibrators.QUICK)
    if rows and options.method is None:
        advice = ranking.advice() if ranking else [too_few_rows(rows)]
    groups = None
    if model.groups is not None:
        groups = subgroups.assess_groups(assessor, model.test, assessment, model.groups)
    return CalibratedModel(model, saved.run, calibrator, assessment, ranking, advice, groups)


def claim_suspects(outputs: Outputs, name: Name, saved: Saved) -> Output:
    if saved.run is None:
        raise UserError(
            "--suspects lists the images of a run, so give the folder that training wrote. For other "
            "predictions, the report of --out lists the most confident mistakes."
        )
    return outputs.claim(name, (".csv",), is_ours=mistakes.holds_suspects)


def _by_position(scores: Any, labels: FileOrArrays | None) -> Any:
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


def _fit(model: ModelPredictions, rows: Predictions, options: PolicyOptions) -> FittedCalibrator:
    is_promising = options.coverage is not None or options.max_error is not None
    distinct = without_copies(rows, model.fit_ids) if is_promising else rows
    found = list(model.fit_doubts)
    if len(distinct) < len(rows):
        cause = "repeat one another, by their ids or their scores"
        if rows.relatives is not None:
            cause = "repeat one another, as copies or as images of one group"
        found.append(
            f"The {len(rows):,} validation rows {cause}. A guarantee needs independent rows, so they count "
            f"as {len(distinct):,}."
        )
        if len(distinct) < 2:
            raise UserError(f"{found[-1]} Give rows of more groups, or leave out --coverage and --max-error.")
    policy = fit_policy(distinct, options, model.class_names)
    return fitted_on(model, rows, policy._replace(warnings=[*found, *policy.warnings]))
