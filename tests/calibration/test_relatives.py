"""Rows that depend on each other make no interval narrower."""

import ml_dtypes
import numpy as np
import pytest

import mitjax
from mitjax.calibration.repeats import mostly_among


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
