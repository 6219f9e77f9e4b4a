"""Every calibration figure of one model, as `results.json` and `calibrate --json` hold them."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mitjax.calibration import bins, checks
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.grid import grid_warnings, papers_figures
from mitjax.calibration.metrics import AFTER, METRICS, measure_all
from mitjax.calibration.predictions import Predictions, TopLabel, from_logits
from mitjax.errors import UserError

NUM_BINS = 15


def summarize(
    test_logits: ArrayLike,
    test_labels: ArrayLike,
    val_logits: ArrayLike | None = None,
    val_labels: ArrayLike | None = None,
    num_bins: int = NUM_BINS,
) -> dict[str, Any]:
    """The calibration keys from logits. The validation arrays may be None or have no rows."""
    has_logits, has_labels = (rows is not None and np.size(rows) > 0 for rows in (val_logits, val_labels))
    if has_logits != has_labels:
        raise UserError("Give validation logits and validation labels together, or neither.")
    val = None
    if has_logits and val_logits is not None and val_labels is not None:
        val = from_logits(val_logits, val_labels)
    return summarize_predictions(from_logits(test_logits, test_labels), val, num_bins)


def summarize_predictions(
    test: TopLabel, val: Predictions | None, num_bins: int, calibrator: str = "temperature"
) -> dict[str, Any]:
    """A JSON-safe dict in which a figure that the input cannot give is None."""
    checks.check_num_bins(num_bins)
    check_splits(test, val)
    summary: dict[str, Any] = {
        "n_val": 0 if val is None else len(val),
        "n_test": len(test),
        "num_bins": int(num_bins),
        **measure_all(test.rows(num_bins)),
        "temperature": None,
        **dict.fromkeys(AFTER + name for name in METRICS),
        **dict.fromkeys(("paper_temperature", "paper_calibrated_ece", "optimal_ece")),
    }
    floor = unscaled_floor = bins.noise_floor(test.confidence, num_bins)
    about_the_fit, about_the_figures = [], []
    if isinstance(test, Predictions):
        if val is not None:
            # The paper's figures are the temperature's, whichever calibrator is chosen.
            fits = {name: CALIBRATORS[name].fit(val.gaps, val.labels) for name in {"temperature", calibrator}}
            apply = functools.partial(CALIBRATORS[calibrator].apply, fits[calibrator])
            after = test.calibrated_rows(apply, num_bins)
            summary |= measure_all(after, AFTER) | {"temperature": fits["temperature"]}
            floor = bins.noise_floor(after.confidence, num_bins)
            about_the_fit = fit_warnings(calibrator, fits[calibrator], val)
        summary |= papers_figures(test, val, summary["temperature"], num_bins)
        about_the_figures = grid_warnings(summary) + masked_label_warnings(test)
    return summary | {
        "unscaled_noise_floor": unscaled_floor.mean,
        "unscaled_noise_range": [unscaled_floor.low, unscaled_floor.high],
        "noise_floor": floor.mean,
        "noise_range": [floor.low, floor.high],
        "verdict": _verdict(summary, unscaled_floor),
        "warnings": about_the_fit + about_the_figures,
        "figure_warnings": about_the_figures,
    }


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


def fit_warnings(calibrator: str, parameters: Any, val: Predictions) -> list[str]:
    warnings = []
    if masked := np.isinf(val.label_gaps).sum():
        warnings.append(
            f"The true class has a logit of -inf in {masked:,} of the validation rows. The fit by NLL "
            "leaves them out."
        )
    return warnings + CALIBRATORS[calibrator].warnings(parameters, val.gaps, val.labels)


def _verdict(summary: dict[str, Any], floor: bins.NoiseFloor) -> str:
    # The allowance is for rounding: with few rows, ECE can equal the end of the range exactly.
    if summary["ece"] <= floor.high + 1e-9:
        return "indistinguishable"
    return "overconfident" if summary["mean_confidence"] > summary["accuracy"] else "underconfident"
