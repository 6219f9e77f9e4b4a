"""Every calibration figure of one model, as `results.json` and `calibrate --json` hold them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mitjax.calibration import bins, checks, classes, temperature
from mitjax.calibration.grid import grid_warnings, papers_figures
from mitjax.calibration.metrics import AFTER, BEFORE, METRICS, measure_all
from mitjax.calibration.policy import Policy, Request, fit_policy
from mitjax.calibration.predictions import Predictions, Rows, TopLabel, from_logits
from mitjax.errors import UserError

NUM_BINS = 15


class Assessment(NamedTuple):
    """One model's figures.

    Attributes:
        summary: JSON-safe, with None for what the input cannot give.
        stages: The test rows `BEFORE` calibration and, if there was one, `AFTER` it.
    """

    summary: dict[str, Any]
    stages: dict[str, Rows]
    policy: Policy | None


def assess_logits(
    test_logits: ArrayLike,
    test_labels: ArrayLike,
    val_logits: ArrayLike | None = None,
    val_labels: ArrayLike | None = None,
    num_bins: int = NUM_BINS,
    class_names: Sequence[str] | None = None,
) -> Assessment:
    """With a temperature. The validation arrays may be None or have no rows."""
    has_logits, has_labels = (rows is not None and np.size(rows) > 0 for rows in (val_logits, val_labels))
    if has_logits != has_labels:
        raise UserError("Give validation logits and validation labels together, or neither.")
    val = policy = None
    if has_logits and val_logits is not None and val_labels is not None:
        val = from_logits(val_logits, val_labels)
        policy = fit_policy(val, Request(), class_names)
    return assess(from_logits(test_logits, test_labels), val, policy, num_bins, class_names)


def assess(
    test: TopLabel,
    val: Predictions | None,
    policy: Policy | None,
    num_bins: int,
    class_names: Sequence[str] | None = None,
    positive: int = 1,
) -> Assessment:
    """`policy` was fitted on `val`, or on other rows than the test rows."""
    checks.check_num_bins(num_bins)
    check_splits(test, val)
    stages = {BEFORE: test.rows(num_bins)}
    summary: dict[str, Any] = {
        "n_val": 0 if val is None else len(val),
        "n_test": len(test),
        "num_bins": int(num_bins),
        **measure_all(stages[BEFORE]),
        "temperature": None,
        **dict.fromkeys(AFTER + name for name in METRICS),
        **dict.fromkeys(("paper_temperature", "paper_calibrated_ece", "optimal_ece")),
    }
    floor = unscaled_floor = bins.noise_floor(test.confidence, num_bins)
    about_predictions, about_the_figures, by_class = list(policy.warnings if policy else ()), [], []
    if isinstance(test, Predictions):
        if policy is not None:
            stages[AFTER] = test.calibrated_rows(policy.log_probabilities, num_bins)
            summary |= measure_all(stages[AFTER], AFTER) | {"temperature": val and _temperature(val, policy)}
            floor = bins.noise_floor(stages[AFTER].confidence, num_bins)
        summary |= papers_figures(test, val, summary["temperature"], num_bins)
        by_class = classes.class_figures(test, val, stages, classes.names_of(class_names, test.num_classes))
        about_predictions += classes.unpredicted_class_warnings(by_class)
        about_the_figures = grid_warnings(summary) + masked_label_warnings(test)
    summary |= {
        "unscaled_noise_floor": unscaled_floor.mean,
        "unscaled_noise_range": [unscaled_floor.low, unscaled_floor.high],
        "noise_floor": floor.mean,
        "noise_range": [floor.low, floor.high],
        "verdict": _verdict(summary, unscaled_floor),
        "warnings": about_predictions + about_the_figures,
        "figure_warnings": about_the_figures,
        "positive_class": classes.positive_class(by_class, stages, positive),
        "classes": by_class or None,
    }
    return Assessment(summary, stages, policy)


def check_splits(test: TopLabel, val: Predictions | None) -> None:
    if val is None:
        return
    if not isinstance(test, Predictions):
        raise UserError(
            "A temperature needs every class's score, and the test rows hold only the top label's. "
            "Leave out the validation data, or save all logits."
        )
    if val.num_classes != test.num_classes:
        raise UserError(
            f"The validation rows have {val.num_classes} classes and the test rows {test.num_classes}. "
            "Give predictions of one model."
        )


def masked_label_warnings(test: Predictions) -> list[str]:
    masked = np.isinf(test.label_gaps)
    if (row := checks.first(masked)) is None:
        return []
    return [
        f"The true class has a logit of -inf in {masked.sum():,} of the test rows, first in "
        f"{checks.array_row(row)}. NLL is therefore infinite, and is left out."
    ]


def _temperature(val: Predictions, policy: Policy) -> float:
    """The paper's figures are those of a temperature on all validation rows, whatever else was fitted."""
    is_that = (policy.method, policy.n_fit) == ("temperature", len(val))
    return policy.parameters if is_that else temperature.fit(val.gaps, val.labels)


def _verdict(summary: dict[str, Any], floor: bins.NoiseFloor) -> str:
    # The allowance is for rounding: with few rows, ECE can equal the end of the range exactly.
    if summary["ece"] <= floor.high + 1e-9:
        return "indistinguishable"
    return "overconfident" if summary["mean_confidence"] > summary["accuracy"] else "underconfident"
