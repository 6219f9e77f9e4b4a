"""A row's result depends on that row alone."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit, softmax

import mitjax
from tests.calibration.helpers import simulate

ROWS = 60
THREE, LABELS3 = simulate(ROWS, 3, signal=1.5)
TWO, LABELS2 = simulate(ROWS, 2, signal=2.0)
# Rows that, on their own, look like another kind or scale.
THREE[:4] = [[0.2, 0.3, 0.5], [1, 2, 3], [0, 1, 0], [20, 30, 50]]
ODDS = np.r_[0, 1, 2, 3, 0.5, 2.3, -5, -6, -7, np.diff(TWO)[9:, 0]]
P = expit(ODDS)


def named(template, scores):
    return {template.format(index): column for index, column in enumerate(scores.T)}


# Each has the scores, and the probability of class 1 that they stand for.
FORMS = {
    "logits": (named("logit_{}", THREE), softmax(THREE, axis=1)[:, 1]),
    "bare logits": (THREE, softmax(THREE, axis=1)[:, 1]),
    "two logits": (TWO, softmax(TWO, axis=1)[:, 1]),
    "percent for each class": (named("{}", 100 * softmax(THREE, axis=1)), softmax(THREE, axis=1)[:, 1]),
    "one logit": ({"score": ODDS}, P),
    "a vector of logits": (ODDS, P),
    "one probability": ({"y_prob": P, "y_pred": (P > 0.2) * 1, "age": np.arange(ROWS) + 0.5}, P),
    "the first class's": ({"prob_0": 1 - P}, P),
    "percent": ({"probability": 100 * P}, P),
    "percent signs": ({"probability": [f"{100 * each}%" for each in P]}, P),
    "an unnamed score": ({"xgb": P, "income": 100 * ODDS}, P),
}
NEEDS_FORMAT_2 = ("percent", "an unnamed score")


def rows_of(scores, rows):
    return pd.DataFrame(scores).iloc[rows] if isinstance(scores, dict) else scores[rows]


@pytest.fixture(scope="module")
def calibrators(tmp_path_factory):
    found, path = {}, tmp_path_factory.mktemp("calibrators") / "c.json"
    for form, (scores, _) in FORMS.items():
        labels = LABELS3 if form in ("logits", "bare logits", "percent for each class") else LABELS2
        hints = {"score_columns": ["xgb"]} if form == "an unnamed score" else {}
        mitjax.fit_calibrator(rows_of(scores, slice(None)), labels, "none", **hints).save(path)
        found[form, 2], content = mitjax.load_calibrator(path), json.loads(path.read_text())
        content = {key: value for key, value in content.items() if key not in ("scale", "columns", "rows")}
        path.write_text(json.dumps(content | {"format_version": 1}))
        found[form, 1] = mitjax.load_calibrator(path)
    return found


@pytest.mark.parametrize("form", FORMS)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(rows=st.lists(st.integers(0, 8) | st.integers(0, ROWS - 1), min_size=1, max_size=12))
def test_any_rows_in_any_order_give_the_same_rows_back(calibrators, form, rows):
    scores, expected = FORMS[form]
    for version in (2,) if form in NEEDS_FORMAT_2 else (1, 2):
        assert calibrators[form, version](rows_of(scores, rows))[:, 1] == approx(expected[rows], abs=1e-9)


def test_percentages_are_percentages_in_every_form(calibrators):
    calibrator, small = calibrators["percent", 2], np.array([0.3, 0.9])
    signed = pd.DataFrame({"probability": ["0.3%", "0.9"]})
    for found in (calibrator(small), jax.jit(calibrator)(small), calibrator(signed)):
        assert found[:, 1] == approx([0.003, 0.009], abs=1e-6)
    with pytest.raises(ValueError, match="divide them all by 100"):
        calibrators["percent", 1](np.array([0.3, 42]))


def test_a_vector_that_could_be_one_row_or_two_is_refused(calibrators):
    for call in (calibrators["two logits", 2], jax.jit(calibrators["two logits", 1])):
        with pytest.raises(ValueError, match="one row or"):
            call(TWO[0])
