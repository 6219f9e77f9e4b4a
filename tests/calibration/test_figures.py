import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx
from scipy.special import softmax
from scipy.stats import binom, entropy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss

from mitjax.calibration import bins
from mitjax.calibration.calibrators import CALIBRATORS, Calibrator
from mitjax.calibration.ece import expected_calibration_error
from mitjax.calibration.fitting import minimize_nll
from mitjax.calibration.plots import reliability_figure, render
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import from_logits
from mitjax.calibration.temperature import fit_temperature
from mitjax.errors import UserError
from mitjax.evaluation.calibrated_model import calibration_report
from tests.calibration.helpers import (
    REAL,
    needs_real_predictions,
    plain_ece,
    plain_nll,
    plain_temperature,
    printed_summary,
    simulate,
    splits,
    summarize,
)

seeds = st.integers(0, 10_000)


def test_the_summary_matches_the_definitions():
    data = splits(sharpness=2.0)
    logits, labels, val_logits, val_labels = data.values()
    temperature, grid = plain_temperature(val_logits, val_labels), np.arange(1, 500) / 100
    paper = grid[np.argmin([plain_ece(val_logits / t, val_labels) for t in grid])]
    expected = {
        "n_val": 150,
        "n_test": 300,
        "accuracy": np.mean(logits.argmax(axis=1) == labels),
        "nll": plain_nll(logits, labels),
        "brier": brier_score_loss(labels, softmax(logits, axis=1)),
        "ece": plain_ece(logits, labels),
        "temperature": temperature,
        "calibrated_ece": plain_ece(logits / temperature, labels),
        "calibrated_nll": plain_nll(logits / temperature, labels),
        "calibrated_brier": brier_score_loss(labels, softmax(logits / temperature, axis=1)),
        "paper_temperature": paper,
        "paper_calibrated_ece": plain_ece(logits / paper, labels),
        "optimal_ece": min(plain_ece(logits / t, labels) for t in (*grid, temperature)),
    }
    summary = summarize(**data)
    assert {key: summary[key] for key in expected} == approx(expected, abs=5e-6)
    assert summary == summarize(**data)


def test_the_papers_temperature_is_the_grids_best_with_many_classes():
    logits, labels = simulate(100, 300, signal=3.5, sharpness=0.4)
    grid = np.arange(1, 500) / 100
    best = grid[np.argmin([plain_ece(logits / t, labels) for t in grid])]
    assert summarize(logits, labels, logits, labels)["paper_temperature"] == best


@given(seeds, st.integers(2, 12), st.floats(0.1, 10))
def test_the_temperature_is_scipys(seed, classes, sharpness):
    logits, labels = simulate(200, classes, seed=seed, signal=1.5, sharpness=sharpness)
    assert fit_temperature(logits, labels) == approx(plain_temperature(logits, labels), rel=1e-5)


@given(st.integers(-8, 8), st.floats(-100, 100))
def test_the_temperature_follows_the_logits_scale_and_ignores_their_offset(exponent, offset):
    logits, labels = simulate()
    scaled = fit_temperature((logits + offset) * 10.0**exponent, labels)
    assert scaled == approx(fit_temperature(logits, labels) * 10.0**exponent, rel=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    arrays(np.float64, (6, 3), elements=st.floats(allow_nan=False, max_value=1e308)),
    arrays(np.int64, 6, elements=st.integers(0, 2)),
)
def test_any_logits_give_valid_json_and_no_worse_an_nll(logits, labels):
    logits[:, 0] = np.maximum(logits[:, 0], -1e308)
    summary = summarize(logits, labels, logits, labels)
    assert printed_summary(json.loads(json.dumps(summary, allow_nan=False))) == printed_summary(summary)
    assert 0 <= summary["optimal_ece"] <= summary["calibrated_ece"] <= 1
    if summary["nll"] is not None:
        assert summary["calibrated_nll"] <= summary["nll"] * (1 + 1e-6) + 1e-6


@given(seeds, st.integers(1, 40))
def test_ece_is_the_definitions_in_any_order_of_rows(seed, num_bins):
    logits, labels = simulate(50, seed=seed)
    order = np.random.default_rng(seed).permutation(50)
    found = expected_calibration_error(logits[order], labels[order], num_bins)
    assert found == approx(plain_ece(logits, labels, num_bins), abs=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_ece_under_jit_and_vmap(dtype):
    labels = simulate()[1]
    batch = jnp.array([simulate(seed=seed)[0] for seed in range(3)], dtype)
    expected = [plain_ece(np.asarray(logits, np.float64), labels) for logits in batch]
    mapped = jax.jit(jax.vmap(expected_calibration_error, (0, None)))
    with jax.numpy_rank_promotion("raise"):
        assert mapped(batch, labels).tolist() == approx(expected, abs=1e-6)
    assert mapped(batch, np.eye(4)[labels]).tolist() == approx(expected, abs=1e-6)
    assert expected_calibration_error(batch[0], labels) == approx(expected[0], abs=1e-6)


def test_traced_bad_input_gives_nan():
    ece = jax.jit(expected_calibration_error)
    assert np.isnan(ece(np.eye(2), np.array([0, 2])))
    assert np.isnan(ece(np.array([[np.nan, 0], [0, 1]]), np.array([0, 1])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1], [np.nan, 0]], [0, 1]), "row 1 .* NaN"),
        (([[0, np.inf]], [0]), r"\+inf"),
        (([[-np.inf, -np.inf]], [0]), "all -inf"),
        (([[0, 1], [1]], [0, 1]), "differ in length"),
        (([[0, 1]], [0, 1, 1]), "1 rows of scores but 3 labels"),
        (([[0, 1, 2], [2, 1, 0]], [0, 1, 1]), "Transpose"),
        (([0.5, 0.5], [0, 1]), "shape"),
        ((np.zeros((0, 3)), []), "no rows"),
        (([[0, 1]], [0.5]), "whole"),
        (([[0, 1]], [-1]), "out of range"),
        (([[0, 1], [1, 0]], [[0.5, 0.5], [1, 0]]), "one-hot"),
        (([[0, 1j]], [0]), "real numbers"),
        (([[0, 1]], [0], 0), "bins"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        expected_calibration_error(*arguments)


def test_equal_mass_bins_hold_equal_numbers_and_keep_ties_together():
    assert bins.equal_mass_ece(np.array([0.6, 0.7, 0.8, 0.9]), np.array([1, 1, 0, 1]), 2) == approx(0.35)
    assert bins.equal_mass_ece(np.full(4, 0.5), np.array([1, 1, 0, 0]), 2) == 0


def test_the_noise_floor_is_the_binomials():
    hits = np.arange(401)
    floor = bins.noise_floor([bins.chance_gaps(np.full(400, 0.7), 15, 1.0)], 400)
    assert floor.mean == approx(binom.pmf(hits, 400, 0.7) @ abs(hits / 400 - 0.7), rel=0.06)
    assert floor.high == approx(2.24 * np.sqrt(0.21 / 400), rel=0.1)


def test_the_noise_floor_is_taken_at_the_calibrated_confidences():
    data = splits(sharpness=4.0)
    summary = summarize(**data)
    rescaled = summarize(data["test_logits"] / summary["temperature"], data["test_labels"])
    assert summary["noise_floor"] == approx(rescaled["noise_floor"], rel=1e-3)
    assert summary["noise_floor"] > 1.5 * summary["unscaled_noise_floor"]


def test_without_validation_rows_nothing_is_fitted():
    summary = summarize(*simulate(), np.zeros((0, 4)), np.zeros(0, int))
    fitted = [key for key in summary if "calibrated" in key or "temperature" in key]
    assert len(fitted) == 17
    assert all(summary[key] is None for key in fitted)
    assert "temperature" not in printed_summary(summary)


def test_a_masked_true_class_is_reported_and_left_out_of_the_fit():
    logits, labels = [[2, 0]] * 4 + [[0, -np.inf]], [0, 0, 0, 1, 1]
    summary = summarize(logits, labels, logits, labels)
    assert (summary["nll"], summary["temperature"]) == (None, approx(1.8205, abs=1e-4))
    assert sum("-inf" in warning for warning in summary["warnings"]) == 2


def test_the_diagram_shows_each_bins_accuracy_count_and_band():
    logits, labels = np.log([[0.9, 0.1]] * 100 + [[0.55, 0.45]] * 40), [0] * 70 + [1] * 30 + [0, 0, 0, 1] * 10
    test, policy = from_logits(logits, labels), Policy("temperature", 2.0, 0)
    stages = {"": test.rows(15), "calibrated_": test.calibrated_rows(policy.log_probabilities, 15)}
    before, after, counts, _ = reliability_figure(stages, policy).axes
    assert before.lines[1].get_xydata() == approx(np.array([[0.55, 0.75], [0.9, 0.7]]))
    assert after.lines[1].get_xdata()[-1] == approx(0.75)
    assert [bar.get_height() for bar in counts.patches] == [40, 100]
    band = before.patches[-1].get_bbox()
    assert (band.y0, band.y1) == approx(binom.ppf([0.025, 0.975], 100, 0.9) / 100, abs=0.011)
    assert render(reliability_figure(stages, None), "png").startswith(b"\x89PNG")


def test_a_diagram_of_few_rows_has_few_points_and_loses_no_row():
    rows = from_logits(*simulate(100, signal=1.0)).rows(15)
    diagram, bars = reliability_figure({"": rows}, None).axes
    counts = [bar.get_height() for bar in bars.patches]
    assert (sum(counts), len(counts) > 1, min(counts) >= 30) == (100, True, True)
    assert np.average(diagram.lines[1].get_ydata(), weights=counts) == approx(rows.correct.mean())


@pytest.mark.parametrize(
    ("classes", "sharpness", "expected"),
    [
        (10, 7.0, [0.05731, 2.36, 0.014921, 2.305019, 0.015066]),
        (100, 1.5, [0.351351, 0.51, 0.023511, 0.510952, 0.024173]),
    ],
)
def test_seeded_logits_against_the_authors_ece(classes, sharpness, expected):
    """Each ECE is from the authors' `ECELoss`, and the NLL's optimum from PyTorch and SciPy in float64."""

    def made(seed):
        random = np.random.RandomState(seed)
        labels = random.randint(classes, size=2000)
        return np.float32(
            sharpness * (random.standard_normal((2000, classes)) + 3 * np.eye(classes)[labels])
        ), labels

    summary = summarize(*made(1), *made(0))
    keys = ("ece", "paper_temperature", "paper_calibrated_ece", "temperature", "calibrated_ece")
    assert [summary[key] for key in keys] == approx(expected, abs=1e-5)


def test_the_same_fit_serves_a_vector_and_a_matrix():
    logits, labels = simulate(500, 3, signal=1.0)
    found = minimize_nll(
        lambda p, x, _: x @ p["matrix"] + p["bias"],
        {"matrix": np.zeros((3, 3)), "bias": np.zeros(3)},
        logits,
        labels,
        ridge={"matrix": 1 / (2 * 500), "bias": 0},
    )
    expected = LogisticRegression(C=1, tol=1e-10).fit(logits, labels).predict_proba(logits)
    assert softmax(logits @ found["matrix"] + found["bias"], axis=1) == approx(expected, abs=1e-5)


def test_a_calibrator_costs_a_row(monkeypatch):
    def prior(_, labels):
        return np.log(np.bincount(labels) / len(labels))

    monkeypatch.setitem(
        CALIBRATORS, "prior", Calibrator(prior, lambda logs, x: np.broadcast_to(logs, x.shape))
    )
    logits, labels = np.array([[2, 0], [2, 0], [0, 2], [0, 2]]), [0, 0, 0, 1]
    summary = calibration_report(
        logits + np.eye(4, 2), labels, val=logits, val_labels=labels, calibrator="prior", kind="logits"
    )
    assert (summary["calibrated_nll"], summary["calibrated_ece"]) == approx((entropy([3, 1]), 0))
    assert summary["temperature"] == approx(1.8205, abs=1e-4)


def test_the_temperature_applies_under_jit():
    logits, _ = simulate()
    found = jax.jit(CALIBRATORS["temperature"].apply)(2.5, logits)
    assert np.exp(found) == approx(softmax(logits / 2.5, axis=1), abs=1e-6)


@needs_real_predictions
@pytest.mark.parametrize(("model", "column"), [("cross_entropy", 0), ("focal_loss", 1)])
def test_real_resnets(model, column):
    """The ECEs and the paper's temperatures come from the authors' code, the rest from float64."""
    expected = {
        "accuracy": (0.9505, 0.9502),
        "nll": (0.412120, 0.175504),
        "brier": (0.092177, 0.080054),
        "ece": (0.043543, 0.015513),
        "temperature": (2.49752, 1.06262),
        "calibrated_ece": (0.013730, 0.009714),
        "paper_temperature": (2.48, 1.07),
        "paper_calibrated_ece": (0.014369, 0.009279),
        "optimal_ece": (0.011199, 0.008296),
    }
    report = calibration_report(REAL / f"resnet50_cifar10_{model}.npz")
    assert [report[key] for key in expected] == approx([pair[column] for pair in expected.values()], abs=1e-5)


@needs_real_predictions
def test_real_published_figures():
    assert calibration_report(REAL / "resnet110_cifar100_top1.csv")["ece"] == approx(0.184805, abs=1e-5)
    report = calibration_report(REAL / "cifar10_probabilities.npy", REAL / "cifar10_labels.npy")
    assert (report["accuracy"], report["ece"]) == approx((0.9294, 0.032588), abs=1e-5)
    with np.load(REAL / "resnet50_cifar10_cross_entropy.npz") as data:
        ece = expected_calibration_error(data["test_logits"] / 2.5, data["test_labels"])
    assert ece == approx(0.013545, abs=1e-4)
