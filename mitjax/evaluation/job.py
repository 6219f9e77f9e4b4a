"""One evaluation: open the runs and the sets, calibrate on validation rows, then judge each set."""

import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax import console
from mitjax.calibration import decisions, policy, unknown
from mitjax.calibration.metrics import AFTER, BEFORE, METRICS
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import Predictions, from_logits
from mitjax.calibration.summary import NUM_BINS, assess
from mitjax.data.named_sets import ImageSet, open_set
from mitjax.evaluation import doubts, stored
from mitjax.evaluation.members import Member, check_ensemble, fingerprint
from mitjax.evaluation.request import Request
from mitjax.evaluation.scoring import Scorer
from mitjax.predictions import writing
from mitjax.predictions.fitted import FittedCalibrator

_SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}


class _Fit(NamedTuple):
    """Both are None for a run with no validation images and no given calibrator."""

    val: Predictions | None
    policy: Policy | None


def evaluate(request: Request, save: Path | None = None) -> dict[str, Any]:
    """`save` is a folder for each set's logits."""
    members = list(map(Member.open, request.runs))
    check_ensemble(members, ["val"] if request.data else ["val", "test"])
    first, names = members[0], members[0].run.class_names
    if request.calibrator:
        request.calibrator.for_classes(names, f"the run {first.folder}")

    with tempfile.TemporaryDirectory(prefix="mitjax-") as scratch:
        sets = _open_sets(request, first, Path(scratch))
        scorer = Scorer(request, members, sets, Path(scratch))
        figures: dict[str, _Judged] = {}
        with console.progress_bar(total=scorer.num_passes, unit=" images", leave=False, delay=1) as bar:
            scorer.on_images = bar.update
            val = first.val._replace(logits=scorer.validation_logits())
            fit = _fit(val.logits, val.labels, request.calibrator, names)
            warnings = list(doubts.about_the_calibrator(request, members, fit.policy))
            for name in request.names:
                bar.set_description(ascii(name)[1:-1], refresh=False)
                logits = scorer.logits(name)
                labels, ids = _rows(
                    sets.get(request.labelled[0] if name in request.corrupted else name), first
                )
                figures[name] = _judge(logits, labels, fit, names, name not in request.corrupted)
                if name in sets:
                    warnings += doubts.about_a_set(
                        name, request.paths[name], sets[name], logits, val.logits, first
                    )
                if save:
                    save.mkdir(parents=True, exist_ok=True)
                    splits = {"test": (logits, labels, ids)} | ({} if labels is None else {"val": val})
                    writing.save_logits(
                        save / f"{name}.npz", names, splits, fingerprint(members, request.mixup_inference)
                    )
        fingerprints = {
            name: each.fingerprint(first.run.image_size, first.run.decoding) for name, each in sets.items()
        }

    known = figures[request.labelled[0]].confidence
    result = {
        "runs": list(map(str, request.runs)),
        "calibrator": fit.policy and fit.policy.method,
        "has_saved_calibrator": request.calibrator is not None,
        "mixup_inference": request.mixup_inference and int(request.mixup_inference),
        "sets": {name: each.summary for name, each in figures.items() if name not in request.unknown},
        "unknown": {
            name: unknown.separation(known, figures[name].confidence) | figures[name].summary
            for name in request.unknown
        },
        "corruptions": _corruptions(request, {name: each.summary for name, each in figures.items()}),
        "fingerprints": fingerprints,
        "warnings": list(dict.fromkeys(warnings)),
    }
    if len(members) == 1:
        stored.add(first.folder, result)
    return result


def _open_sets(request: Request, member: Member, scratch: Path) -> dict[str, ImageSet]:
    sets, run = {}, member.run
    for index, (name, path) in enumerate(request.paths.items()):
        folder, is_labelled = scratch / str(index), name in request.data
        sets[name] = found = open_set(path, run.class_names, run.decoding, folder, is_labelled=is_labelled)
        if found.split:
            console.note(f"The set {name!r} is the {_SPLIT_TITLES[found.split]} split of {path}.")
    return sets


def _rows(found: ImageSet | None, member: Member) -> tuple[np.ndarray | None, Sequence[str] | None]:
    """The labels and ids of a set, or else of the run's own test split."""
    if found is None:
        return member.test.labels, member.test.ids
    return None if found.classes is None else found.labels(member.run.class_names), found.ids


def _fit(
    logits: np.ndarray, labels: np.ndarray, given: FittedCalibrator | None, names: Sequence[str]
) -> _Fit:
    val = from_logits(logits, labels) if len(labels) else None
    if given:
        return _Fit(val, given.policy)
    return _Fit(val, policy.fit_policy(val, policy.Request(), names) if val else None)


class _Judged(NamedTuple):
    summary: dict[str, Any]
    confidence: np.ndarray


def _judge(
    logits: np.ndarray, labels: np.ndarray | None, fit: _Fit, names: Sequence[str], by_class: bool
) -> _Judged:
    test = from_logits(logits, np.zeros(len(logits), int) if labels is None else labels)
    if labels is None:
        confidence = (
            test.calibrated_rows(fit.policy.log_probabilities, 1).confidence
            if fit.policy
            else test.confidence
        )
        rule = fit.policy.accept_rule if fit.policy else None
        accepted = float(rule.accepts(confidence).mean()) if rule else None
        return _Judged(
            {"n": len(test), "mean_confidence": float(confidence.mean()), "accepted": accepted}, confidence
        )

    summary, stages, _ = assess(test, fit.val, fit.policy, NUM_BINS, names)
    summary |= (
        decisions.measure_policy(fit.policy, test, stages[AFTER])
        if fit.policy
        else decisions.describe_policy(None)
    )
    if not by_class:  # Over fifty sets of a thousand classes would make the results too large to read.
        summary |= {"classes": None, "positive_class": None}
    return _Judged(summary, stages.get(AFTER, stages[BEFORE]).confidence)


def _corruptions(request: Request, summaries: Mapping[str, Any]) -> dict[str, Any] | None:
    if not request.corruptions:
        return None
    by_kind: dict[str, list[str]] = {}
    for name, (kind, _) in request.corrupted.items():
        by_kind.setdefault(kind, []).append(name)
    keys = [prefix + name for prefix in (BEFORE, AFTER) for name in METRICS] + ["noise_floor"]

    def mean(names: Sequence[str], key: str) -> float | None:
        values = [summaries[name][key] for name in names]
        return None if None in values else statistics.fmean(values)

    by_severity = [
        {"severity": severity} | {key: mean(names, key) for key in keys}
        for severity, names in enumerate(zip(*by_kind.values(), strict=True), 1)
    ]
    return {"set": request.labelled[0], "sets": by_kind, "by_severity": by_severity}
