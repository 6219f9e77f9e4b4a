"""Runs on other sets of images: each set's figures, and the reasons to distrust them."""

import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mitjax import console
from mitjax.calibration.assessment import Assessor
from mitjax.calibration.metrics import AFTER, BEFORE, FLOORS, METRICS, separation
from mitjax.calibration.policy import Policy
from mitjax.data.evaluation_set import ImageSet, open_set
from mitjax.evaluation.ensemble import Ensemble, check_members, origin_of
from mitjax.evaluation.mistakes import Mistakes, Pictures, most_confident_mistakes
from mitjax.evaluation.task import EvaluationTask
from mitjax.evaluation.unseen_images import UnseenImages, unseen_images
from mitjax.outputs import Output
from mitjax.predictions.fitted_calibrator import fingerprint_of_rows
from mitjax.predictions.provenance import Provenance
from mitjax.runs.logits import SplitLogits, write_logits
from mitjax.runs.trained import Run

_SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}


def evaluate(
    task: EvaluationTask, saved: Mapping[str, Output], with_mistakes: bool
) -> tuple[dict[str, Any], dict[str, Mistakes]]:
    """What `mitjax evaluate --json` prints, and each labelled set's worst mistakes if they are asked for.

    `saved` has a file for each set's logits, or is empty.
    """
    members = [Run(run) for run in task.runs]
    check_members(task.runs, ["val"] if task.data else ["val", "test"])
    first, names = members[0], members[0].class_names
    own, given = first.stored.splits, task.calibrator
    provenance = Provenance(
        origin_of(task),
        list(dict.fromkeys(text for run in task.runs for text in run.validation_warnings)),
        is_evaluation=True,
    )
    if given:
        is_plain = len(members) == 1 and not task.mixup_inference
        given.check_model(names, provenance.origin, f"the run {first.stored}" if is_plain else "this one")

    fitted_rows = given.origin.rows if given else None
    fitted_on = next(filter(None, (run.saved_set(fitted_rows) for run in task.runs if fitted_rows)), None)

    summaries, confidences, mistakes = {}, {}, {}
    with tempfile.TemporaryDirectory(prefix="mitjax-") as scratch:
        unseen = unseen_images(_open_sets(task, first, Path(scratch)), members, fitted_on)
        sets = unseen.sets
        ensemble = Ensemble(task, members, sets, Path(scratch))
        with console.progress_bar(total=ensemble.num_passes, unit=" images", leave=False, delay=1) as bar:
            ensemble.on_images = bar.update
            val = own["val"]._replace(logits=ensemble.validation_logits())
            assessor = Assessor.of(val.predictions_if_any(), names, given.policy if given else None)
            warnings = list(_calibrator_warnings(task, members, provenance, assessor.policy))
            is_of_own_rows = given and assessor.val and given.was_fitted_on(assessor.val)
            if fitted_rows and not fitted_on and not is_of_own_rows:
                warnings.append(
                    "The calibrator was fitted on images of which the run's folder has no record. If a set "
                    "holds some of them, its calibrated figures look too good."
                )
            for name in task.names:
                bar.set_description(ascii(name)[1:-1], refresh=False)
                logits, is_corrupted = ensemble.logits(name), name in task.corrupted
                labels, ids, relatives = _rows(task.labelled[0] if is_corrupted else name, unseen, first)
                if labels is None:
                    confidences[name] = assessor.confidence(logits)
                else:
                    predictions = SplitLogits(logits, labels, ids, relatives).predictions()
                    if given:
                        given.check_test_rows(predictions, f"the set {name!r}")
                    assessment = assessor.assess(predictions)
                    if is_corrupted:  # Over fifty sets of a thousand classes would be too much to read.
                        assessment = dataclasses.replace(assessment, classes=None, positive_class=None)
                    elif with_mistakes:
                        pictures = _pictures(sets.get(name), first)
                        mistakes[name] = most_confident_mistakes(assessment, labels, names, ids, pictures)
                    summaries[name] = assessment.to_json()
                    confidences[name] = assessment.stages.get(AFTER, assessment.stages[BEFORE]).confidence
                if name in sets:
                    warnings += (f"The set {name!r}: {warning}" for warning in sets[name].warnings)
                if saved:
                    splits = {"test": (logits, labels, ids, relatives)} | (
                        {} if labels is None else {"val": val}
                    )
                    with saved[name].open() as file:
                        write_logits(file, names, splits, provenance)
                    if name in sets and labels is not None:
                        first.stored.add_set(fingerprint_of_rows(predictions), unseen.records[name])
        fingerprints = {
            name: each.fingerprint(first.image_size, first.decoding) for name, each in sets.items()
        }

    known = confidences[task.labelled[0]]
    result = {
        "runs": list(map(str, task.runs)),
        "calibrator": assessor.policy and assessor.policy.method,
        "has_saved_calibrator": given is not None,
        "mixup_inference": task.mixup_inference and int(task.mixup_inference),
        "sets": summaries,
        "unknown": {name: _unknown(known, confidences[name], assessor.policy) for name in task.unknown},
        "corruptions": _corruptions(task, summaries),
        "fingerprints": fingerprints,
        "left_out": unseen.left_out,
        "warnings": list(dict.fromkeys([*unseen.warnings, *warnings])),
    }
    if len(members) == 1:
        first.stored.add_evaluation(result)
    return result, mistakes


def _open_sets(task: EvaluationTask, run: Run, scratch: Path) -> dict[str, ImageSet]:
    sets = {}
    for index, (name, path) in enumerate(task.paths.items()):
        folder, is_labelled = scratch / str(index), name in task.data
        sets[name] = found = open_set(
            path, run.class_names, run.decoding, folder, is_labelled=is_labelled, data=run.stored.config.data
        )
        if found.split:
            console.note(f"The set {name!r} is the {_SPLIT_TITLES[found.split]} split of {path}.")
    return sets


def _pictures(found: ImageSet | None, run: Run) -> Pictures:
    """Of a set as the model saw it, or else of the run's own test split."""
    if found is None:
        return functools.partial(run.stored.pictures, "test")
    return lambda rows: list(found.at(run.image_size, run.decoding).images(rows))


def _rows(
    name: str, unseen: UnseenImages, run: Run
) -> tuple[np.ndarray | None, Sequence[str] | None, np.ndarray | None]:
    """The labels, ids and relatives of a set, or else of the run's own test split."""
    if (found := unseen.sets.get(name)) is None:
        return run.stored.splits["test"][1:]
    return None if found.classes is None else found.labels(run.class_names), found.ids, unseen.relatives[name]


def _unknown(known: np.ndarray, unknown: np.ndarray, policy: Policy | None) -> dict[str, Any]:
    """From the confidences on known and on unknown images."""
    rule = policy.accept_rule if policy else None
    return separation(known, unknown) | {
        "n": len(unknown),
        "mean_confidence": float(unknown.mean()),
        "accepted": float(rule.accepts(unknown).mean()) if rule else None,
    }


def _corruptions(task: EvaluationTask, summaries: Mapping[str, Any]) -> dict[str, Any] | None:
    if not task.corruptions:
        return None
    by_kind: dict[str, list[str]] = {}
    for name, (kind, _) in task.corrupted.items():
        by_kind.setdefault(kind, []).append(name)
    keys = [prefix + name for prefix in (BEFORE, AFTER) for name in METRICS] + list(FLOORS.values())

    def mean(names: Sequence[str], key: str) -> float | None:
        values = [summaries[name][key] for name in names]
        return None if None in values else statistics.fmean(values)

    by_severity = [
        {"severity": severity} | {key: mean(names, key) for key in keys}
        for severity, names in enumerate(zip(*by_kind.values(), strict=True), 1)
    ]
    return {"set": task.labelled[0], "sets": by_kind, "by_severity": by_severity}


def _calibrator_warnings(
    task: EvaluationTask, members: Sequence[Run], provenance: Provenance, policy: Policy | None
) -> Iterator[str]:
    if len(members) == 1 and not task.mixup_inference:
        yield from Run(members[0].stored, task.calibrator).warnings
    elif task.calibrator:
        yield from task.calibrator.warnings
    elif policy is None:
        yield "The runs had no validation images, so there is no temperature: the confidences are unscaled."
    else:
        yield from (*policy.warnings, *provenance.warnings)
