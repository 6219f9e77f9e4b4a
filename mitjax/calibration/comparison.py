"""Whether one model really beats another, as `compare --json` holds it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mitjax.calibration import checks
from mitjax.calibration.assessment import masked_label_warnings
from mitjax.calibration.intervals import MIN_ROWS, Estimate, judge_all, resample, resample_after
from mitjax.calibration.metrics import compared_metrics
from mitjax.calibration.policy import PolicyOptions, fit_policy, fit_warnings
from mitjax.calibration.predictions import ModelPredictions, Predictions
from mitjax.errors import UserError

_FEW_MISTAKES = 10


def compare(
    a: Sequence[ModelPredictions], b: Sequence[ModelPredictions], num_bins: int, calibrator: str | None = None
) -> dict[str, Any]:
    """Each side is one model, or several seeds of one. With no calibrator named, it is the temperature."""
    checks.check_num_bins(num_bins)
    models, num_rows = [*a, *b], len(a[0].test)
    for model in models[1:]:
        _check_same_rows(models[0], model)
    # All must be resampled alike, so the coarsest groups that any of them knows hold for all.
    coarsest = min((model.test for model in models), key=lambda test: test.num_independent)
    models = [dataclasses.replace(model, test=model.test.related_by(coarsest.relatives)) for model in models]
    warnings = [f"{model.name}: {warning}" for model in models for warning in model.warnings]
    warnings += [*_repeat_warnings(a), *_repeat_warnings(b)]
    unfitted = [model.name for model in models if model.val is None]
    if unfitted and calibrator:
        raise UserError(
            " ".join([f"--calibrator needs validation rows, and {unfitted[0]} has none.", *warnings])
            + " Add `val_logits` and `val_labels` to each file, or pass --val-a and --val-b."
        )
    if unfitted:
        warnings.append(
            f"No temperature can be fitted for {', '.join(dict.fromkeys(unfitted))}, and a ranking by "
            "unscaled ECE can mislead. Add `val_logits` and `val_labels` to each file, or pass --val-a and "
            "--val-b."
        )
    if coarsest.num_independent < MIN_ROWS:
        unit = "rows" if coarsest.num_independent == num_rows else "groups of rows"
        warnings.append(
            f"Resampling cannot be trusted on fewer than {MIN_ROWS} {unit}, so no winner is named."
        )

    if calibrator in (None, "temperature"):
        seeds = [_estimates(model, not unfitted, num_bins, warnings) for model in models]
        used = [] if unfitted else ["temperature"] * len(models)
    else:
        fits = [_estimates_after(PolicyOptions(calibrator), model, num_bins, warnings) for model in models]
        seeds, used = [estimates for estimates, _ in fits], [method for _, method in fits]
    result: dict[str, Any] = dict.fromkeys(compared_metrics())
    result |= judge_all(seeds[: len(a)], seeds[len(a) :], coarsest.num_independent)
    scaled = result["calibrated_ece"]
    reverses = None if scaled is None else _reverses(result["ece"], scaled)
    # As mixup does against ERM: B leads before scaling by being less sure, and trails after it.
    leads_by_caution = result["ece"]["difference"] < 0 and _mean_confidence(b) < _mean_confidence(a)
    return result | {
        "ranking_reverses": reverses,
        "is_pitfall": reverses and leads_by_caution,
        "covers_seeds": min(len(a), len(b)) > 1,
        "runs_a": [model.name for model in a],
        "runs_b": [model.name for model in b],
        "calibrators_a": used[: len(a)],
        "calibrators_b": used[len(a) :],
        "n_test": num_rows,
        "num_bins": int(num_bins),
        "assumed": [
            f"{side}: {line}"
            for side, seeds in (("A", a), ("B", b))
            for model in seeds
            for line in model.assumed
        ],
        "warnings": list(dict.fromkeys(warnings)),
    }


def _estimates(
    model: ModelPredictions, is_scaled: bool, num_bins: int, warnings: list[str]
) -> dict[str, Estimate]:
    estimates, temperature = resample(model.test, model.val if is_scaled else None, num_bins)
    if temperature is not None and model.val is not None and isinstance(model.test, Predictions):
        found = fit_warnings("temperature", temperature, model.val) + masked_label_warnings(model.test)
        if 0 < (mistakes := np.count_nonzero(~model.val.correct)) < _FEW_MISTAKES:
            found.append(
                f"The temperature rests on the mistakes among the validation rows, and there are only "
                f"{mistakes}. The rows are too few for firm calibrated figures; hold out more."
            )
        warnings += [f"{model.name}: {warning}" for warning in found]
    return estimates


def _estimates_after(
    options: PolicyOptions, model: ModelPredictions, num_bins: int, warnings: list[str]
) -> tuple[dict[str, Estimate], str]:
    """Also the calibrator's name, which `auto` chooses for each model."""
    assert model.val is not None and isinstance(model.test, Predictions)
    policy = fit_policy(model.val, options, model.class_names)
    warnings += [f"{model.name}: {each}" for each in (*policy.warnings, *masked_label_warnings(model.test))]
    before = resample(model.test, None, num_bins)[0]
    return before | resample_after(policy, model.test, model.val, num_bins), policy.method


def _mean_confidence(seeds: Sequence[ModelPredictions]) -> float:
    return float(np.mean([model.test.confidence.mean() for model in seeds]))


def _reverses(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    differences = before["difference"], after["difference"]
    return min(differences) < -1e-6 and max(differences) > 1e-6


def _check_same_rows(first: ModelPredictions, second: ModelPredictions) -> None:
    remedy = "Compare predictions for the same test examples, in the same order."
    if len(first.test) != len(second.test):
        raise UserError(
            f"The test labels differ: {first.name} has {len(first.test):,} rows and {second.name} has "
            f"{len(second.test):,}. {remedy}"
        )
    if first.ids is not None and second.ids is not None:
        row = checks.first(first.ids != second.ids)
        if row is not None and set(first.ids) & set(second.ids):
            raise UserError(
                f"The ids of {first.name} and {second.name} cannot be joined: in {checks.array_row(row)} "
                f"they are {first.ids[row][:60]!r} and {second.ids[row][:60]!r}. Give the same examples, "
                "each once."
            )
    labels = [first.test.labels, second.test.labels]
    # Two tables may list the same classes in different orders, or in another letter case.
    names = [np.array(m.class_names, str) for m in (first, second) if m.class_names]
    if len(names) == 2 and not set(names[0]) & set(names[1]):
        names = list(map(np.char.lower, names))
    if len(names) == 2 and set(names[0]) & set(names[1]):
        labels = [known[indices] for known, indices in zip(names, labels, strict=True)]
    differs = labels[0] != labels[1]
    if (row := checks.first(differs)) is not None:
        raise UserError(
            f"The test labels of {first.name} and {second.name} differ in {differs.sum():,} rows, first in "
            f"{checks.array_row(row)}: {labels[0][row].item()!r} and {labels[1][row].item()!r}. {remedy}"
        )


def _repeat_warnings(seeds: Sequence[ModelPredictions]) -> list[str]:
    seen: dict[bytes, ModelPredictions] = {}
    return [
        f"{model.name} repeats {other.name}, which understates the spread between seeds. Remove one."
        for model in seeds
        if (other := seen.setdefault(model.test.confidence.tobytes(), model)) is not model
    ]
