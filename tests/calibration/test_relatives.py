"""Rows that depend on each other make no interval narrower."""

import ml_dtypes
import numpy as np
import pytest
from scipy.stats import binomtest

import mitjax
from mitjax.calibration import classes, metrics, plots, subgroups
from mitjax.calibration.assessment import stages_of
from mitjax.calibration.predictions import TopLabel, from_logits
from mitjax.calibration.repeats import mostly_among
from mitjax.reporting import figures
from tests.calibration.helpers import simulate, splits


def model(seed, labels, copies):
    logits = np.random.default_rng(seed).normal(size=(len(labels), 3)) + 1.5 * np.eye(3)[labels]
    arrays = {"logits": logits, "labels": labels, "relatives": np.arange(len(labels))[::-1]}
    halves = {"val": slice(0, None, 2), "test": slice(1, None, 2)}
    return {
        f"{split}_{name}": values[rows].repeat(copies, axis=0)
        for split, rows in halves.items()
        for name, values in arrays.items()
    }


LABELS = np.random.default_rng(0).integers(3, size=400)


def test_copies_of_every_row_leave_the_intervals_as_they_were():
    once, fivefold = (mitjax.compare_models(model(1, LABELS, n), model(2, LABELS, n)) for n in (1, 5))
    for key in ("accuracy", "calibrated_nll"):
        # The validation rows are drawn by a seed that follows from their labels, and so differs.
        assert fivefold[key]["interval"] == pytest.approx(once[key]["interval"], abs=2e-3)
    report = mitjax.calibration_report(model(1, LABELS, 5), calibrator="temperature")
    assert (report["n_test"], report["n_independent"]) == (1000, 200)


def test_a_few_groups_name_no_winner_however_many_rows_they_have():
    better = model(1, LABELS[:40], 20)
    worse = better | {"test_logits": -better["test_logits"]}
    result = mitjax.compare_models(better, worse)
    assert result["accuracy"]["verdict"] == "inconclusive"
    assert any("fewer than 30 groups" in text for text in result["warnings"])


@pytest.mark.parametrize("num_classes", [2, 10])
def test_rows_are_known_again_after_rounding_and_not_by_chance(num_classes):
    many, fresh = (3 * np.random.default_rng(n).normal(size=(n, num_classes)) for n in (20_000, 500))
    gaps = [each - each.max(axis=1, keepdims=True) for each in (many, fresh)]
    assert mostly_among(gaps[0][:500], gaps[0]) and not mostly_among(gaps[1], gaps[0])
    assert mostly_among(fresh[:100].astype(ml_dtypes.bfloat16).astype(float), fresh)


def repeated(copies, seed=0, **recipe):
    once = splits(400, seed=seed, **recipe)
    once |= {f"{split}_relatives": np.arange(len(once[f"{split}_labels"])) for split in ("val", "test")}
    return {name: values.repeat(copies, axis=0) for name, values in once.items()}


@pytest.mark.parametrize("sharpness", [1.0, 3.0])
def test_copies_of_every_row_leave_the_noise_floor_and_the_verdict_as_they_were(sharpness):
    once, tenfold = (
        mitjax.calibration_report(repeated(n, sharpness=sharpness), calibrator="temperature") for n in (1, 10)
    )
    assert (
        tenfold["verdict"] == once["verdict"] == ("overconfident" if sharpness > 1 else "indistinguishable")
    )
    for key in ("noise_floor", "unscaled_noise_floor", "classwise_noise_floor"):
        assert tenfold[key] == pytest.approx(once[key], rel=0.15)
    assert len(tenfold["worst_gaps"]) == len(once["worst_gaps"])


def test_groups_whose_rows_are_independent_keep_the_noise_floor():
    rows = from_logits(*simulate(3000, sharpness=2.0))
    grouped = rows.related_by(np.arange(3000) // 10).rows(15)
    assert grouped.noise_floor().mean == pytest.approx(rows.rows(15).noise_floor().mean, rel=0.1)


def in_large_groups(rng, num_groups, gap=0.0):
    """Half of a group's rows share one throw of the dice. Each row alone is calibrated, but for `gap`."""
    kin = np.arange(num_groups).repeat(50)
    confidence = np.clip(rng.uniform(0.5, 1, num_groups)[kin] + rng.normal(0, 0.05, len(kin)), 0.35, 0.99)
    throws = np.where(rng.random(len(kin)) < 0.5, rng.random(num_groups)[kin], rng.random(len(kin)))
    return TopLabel(np.zeros(len(kin), int), throws < confidence - gap, confidence).related_by(kin).rows(15)


@pytest.mark.parametrize("num_groups", [5, 10, 20])
def test_a_few_large_groups_seldom_make_a_calibrated_model_look_miscalibrated(num_groups):
    rng = np.random.default_rng(num_groups)
    trials = [in_large_groups(rng, num_groups) for _ in range(60)]
    assert sum(metrics.ece(rows) > rows.noise_floor().high for rows in trials) <= 3
    assert not any(classes.worst_gaps(rows, None) for rows in trials)


def points_outside_the_band(rows):
    diagram = plots.reliability_figure({"": rows}, None).axes[0]
    return [
        not bar.get_y() <= accuracy <= bar.get_y() + bar.get_height()
        for bar, accuracy in zip(diagram.patches, diagram.lines[-1].get_ydata(), strict=True)
    ]


def test_a_calibrated_model_with_a_few_large_groups_stays_in_the_plots_band():
    rng = np.random.default_rng(0)
    outside = [point for _ in range(30) for point in points_outside_the_band(in_large_groups(rng, 5))]
    assert np.mean(outside) <= 0.05


def test_a_real_gap_still_shows_through_large_groups():
    rows = in_large_groups(np.random.default_rng(0), 100, gap=0.25)
    assert metrics.ece(rows) > rows.noise_floor().high
    assert classes.worst_gaps(rows, None)
    assert np.mean(points_outside_the_band(rows)) >= 0.5


@pytest.mark.parametrize("copies", [1, 20])
def test_the_positive_classs_intervals_count_copies_once(copies):
    logits = np.log([[0.75, 0.25]] * 40 + [[0.1, 0.9]] * 50)
    labels = np.repeat([1, 0, 1, 0], [12, 28, 40, 10])
    test = from_logits(logits, labels).related_by(np.arange(90)).take(np.arange(90).repeat(copies))
    lines = figures.positive_reliability(stages_of(test, None, 15)).axes[0].collections[0].get_segments()
    expected = [
        [[claimed, end] for end in binomtest(hits, n).proportion_ci(method="wilson")]
        for claimed, hits, n in ((0.25, 12, 40), (0.9, 40, 50))
    ]
    assert np.array(lines) == pytest.approx(np.array(expected), abs=1e-3)


def test_a_few_groups_are_too_few_to_be_called_calibrated():
    arrays = splits(5000) | {"test_relatives": np.arange(5000) % 4}
    assert mitjax.calibration_report(arrays, calibrator="temperature")["too_few_rows"]


def test_copies_make_no_subgroup_differ():
    once = from_logits(*simulate(300, signal=1.0)).related_by(np.arange(300))
    test = once.take(np.arange(300).repeat(30))
    assert not any(subgroups.differences(test, stages_of(test, None, 15), None, test.relatives % 5))


def test_copies_of_the_test_rows_break_no_promise():
    for seed in range(4):
        arrays = repeated(100, seed) | {k: v for k, v in splits(4000, seed=seed).items() if "val" in k}
        del arrays["val_relatives"]
        report = mitjax.calibration_report(arrays, calibrator="temperature", coverage=0.9, max_error=0.1)
        assert report["sets"]["holds"] and report["abstention"]["holds"]
