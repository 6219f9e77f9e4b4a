"""Faults that users of other calibration libraries have reported."""

import warnings

import jax
import numpy as np
import pytest
from pytest import approx
from scipy.special import softmax

from mitjax.calibration.ece import expected_calibration_error
from mitjax.calibration.temperature import fit_temperature
from mitjax.errors import UserError
from mitjax.evaluation.calibrated_model import calibration_report
from tests.calibration.helpers import simulate, summarize


@pytest.mark.parametrize(
    ("probabilities", "labels", "ece"),
    [
        pytest.param([[0.94, 0.06], [1, 0]], [0, 1], 0.47, id="a confidence of 1 is in the last bin"),
        pytest.param([[0.8, 0.2], [0.75, 0.25]], [1, 0], 0.275, id="an inner edge belongs to the bin below"),
        pytest.param([[0.8, 0.2], [0.2, 0.8]], [1, 1], 0.3, id="two classes are still top-label"),
        pytest.param([[0.9, 0.1]] * 3 + [[0.6, 0.4]], [0, 0, 0, 1], 0.225, id="bins are weighted by size"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ece_by_every_route(probabilities, labels, ece, dtype):
    probabilities, labels = np.array(probabilities, dtype), np.array(labels)
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities)
    assert expected_calibration_error(logits, labels) == approx(ece, abs=1e-6)
    assert jax.jit(expected_calibration_error)(logits, labels) == approx(ece, abs=1e-6)
    assert calibration_report(probabilities, labels)["ece"] == approx(ece, abs=1e-6)
    assert calibration_report(probabilities[:, 1], labels)["ece"] == approx(ece, abs=1e-6)


@pytest.mark.parametrize(
    ("asked", "kind", "ece"),
    [(None, "probabilities", 0.1), ("probabilities", "probabilities", 0.1), ("logits", "logits", 0.31)],
)
def test_says_whether_logits_or_probabilities_were_assumed(asked, kind, ece):
    report = calibration_report([[0.9, 0.1]], [0], kind=asked)
    assert (report["kind"], report["ece"]) == (kind, approx(ece, abs=1e-4))
    assert f"as {kind}" in report["assumed"][0]


@pytest.mark.parametrize(("margin", "temperature"), [(6, 5.4614), (2, 1.8205), (0.5, 0.4551)])
def test_the_fit_reaches_the_optimum(margin, temperature):
    logits, labels = [[margin, 0]] * 4, [0, 0, 0, 1]
    summary = summarize(logits, labels, logits, labels)
    assert fit_temperature(logits, labels) == summary["temperature"] == approx(temperature, abs=1e-4)
    assert summary["calibrated_nll"] == approx(0.5623, abs=1e-4)
    assert any("4.99" in warning for warning in summary["warnings"]) == (temperature > 4.99)


def test_the_fit_does_not_make_nll_worse():
    logits, labels = [[0.5, 0]] * 4, [0, 0, 0, 1]
    summary = summarize(logits, labels, logits, labels)
    assert (summary["nll"], summary["calibrated_nll"]) == approx((0.5991, 0.5623), abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "bound", "temperature"), [([0, 1, 1, 1], "upper", 200), ([0] * 4, "lower", 0.01)]
)
def test_no_finite_optimum_stops_at_a_bound_with_a_warning(labels, bound, temperature):
    summary = summarize([[2, 0]] * 4, labels, [[2, 0]] * 4, labels)
    assert summary["temperature"] == temperature
    assert f"{bound} bound" in summary["warnings"][0]


def test_a_masked_class_changes_nothing():
    assert summarize([[0, 0, -np.inf]], [0])["nll"] == approx(0.6931, abs=1e-4)
    assert fit_temperature([[2, 0, -np.inf]] * 4, [0, 0, 0, 1]) == approx(1.8205, abs=1e-4)


@pytest.mark.parametrize(
    "function", [expected_calibration_error, fit_temperature, summarize, calibration_report]
)
def test_a_label_out_of_range_names_the_row(function):
    with pytest.raises(UserError, match=r"row 2 .* is 10, out of range for 10 classes.*1-based"):
        function(5 * np.eye(10)[:3] - 1, [1, 2, 10])


@pytest.mark.parametrize("function", [expected_calibration_error, fit_temperature])
def test_probabilities_given_as_logits_get_a_warning(function):
    logits, labels = simulate()
    with pytest.warns(UserWarning, match="look like probabilities"):
        function(softmax(logits, axis=1).round(2), labels)
    with warnings.catch_warnings(action="error"):
        function(logits, labels)
