"""Sets and abstention, by hand and by simulation. `benchmarks/guarantees.py` does the latter in full."""

import numpy as np
import pytest
from pytest import approx
from scipy.special import softmax
from scipy.stats import binom

from mitjax import calibration_report
from mitjax.calibration import abstention, conformal
from mitjax.calibration.policy import PolicyOptions, fit_policy
from mitjax.calibration.predictions import Rows, from_logits
from mitjax.errors import UserError
from tests.calibration.helpers import simulate


@pytest.mark.parametrize(
    ("rows", "coverage", "lowest_kept"),
    [(9, 0.9, 1), (19, 0.9, 2), (20, 0.9, 2), (99, 0.55, 45), (8, 0.9, 0)],
)
def test_the_threshold_is_the_conformal_rank(rows, coverage, lowest_kept):
    probabilities = np.arange(1, rows + 1) / 100
    rule = conformal.fit_sets(probabilities, np.zeros(rows, int), 2, coverage, per_class=False)
    assert rule.thresholds == approx([lowest_kept / 100] * 2, abs=1e-5)
    assert (rule.thresholds <= lowest_kept / 100).all()


def test_sets_hold_their_coverage_for_a_calibrator_that_overfits():
    logits, labels = simulate(20_000, signal=1.0)
    found = []
    for start in range(0, 6000, 40):
        val = from_logits(logits[start : start + 40], labels[start : start + 40])
        policy = fit_policy(val, PolicyOptions("isotonic", coverage=0.8))
        sets = policy.set_rule.sets(np.exp(policy.log_probabilities(logits[-2000:])))
        found.append(sets[np.arange(2000), labels[-2000:]].mean())
    # 17 of 21 is what the rank gives on 20 rows. The margin is three standard errors.
    assert np.mean(found) == approx(17 / 21, abs=0.025)


def test_per_class_sets_cover_a_class_that_the_model_slights():
    (val, labels), (test, _) = simulate(6000, seed=1), simulate(6000, seed=2)
    slight = np.array([-4, 0, 0, 0])

    def coverage(per_class):
        policy = fit_policy(from_logits(val + slight, labels), PolicyOptions("none", 0.9, per_class))
        sets = policy.set_rule.sets(softmax(test + slight, axis=1))
        return [sets[labels == index, index].mean() for index in range(4)]

    assert coverage(False)[0] < 0.8
    assert coverage(True) == approx([0.9] * 4, abs=0.03)


def test_too_few_rows_give_full_sets_and_say_how_many_are_needed():
    policy = fit_policy(from_logits(*simulate(60)), PolicyOptions(coverage=0.99))
    assert policy.set_rule.sets(np.zeros((1, 4))).all()
    assert "takes 99 rows" in policy.warnings[-1] and "198 validation rows" in policy.warnings[-1]


def uniform_rows(random, count):
    """The error at a confidence c is 0.3 (1 − c), so the rows from t upwards have 0.15 (1 − t)."""
    confidence = random.random(count)
    return Rows(random.random(count) > 0.3 * (1 - confidence), confidence, 1)


def test_the_error_bound_fails_at_most_one_time_in_twenty_and_is_not_idle():
    random, trials = np.random.default_rng(0), 1000
    rules = [abstention.fit_threshold(uniform_rows(random, 1000), 0.1) for _ in range(trials)]
    accepted = np.array([0 if rule.threshold is None else 1 - rule.threshold for rule in rules])
    assert np.sum(0.15 * accepted > 0.1) <= binom.ppf(0.99, trials, 0.05)
    assert accepted.mean() > 0.45  # Knowing the truth, one could accept two thirds.


@pytest.mark.parametrize(("rows", "is_proved"), [(58, False), (59, True)])
def test_five_percent_takes_59_rows_without_a_mistake(rows, is_proved):
    perfect = Rows(np.ones(rows, bool), np.linspace(0.5, 1, rows), 1)
    assert abstention.fit_threshold(perfect, 0.05).accepts(perfect.confidence).tolist() == [is_proved] * rows


def test_four_hundred_rows_nearly_always_give_a_threshold_that_holds():
    logits, labels = simulate(40_000, signal=3.0)
    confidence, wrong = softmax(logits, axis=1).max(axis=1), logits.argmax(axis=1) != labels
    errors = []
    for rows in np.split(np.arange(40_000), 100):
        policy = fit_policy(from_logits(logits[rows], labels[rows]), PolicyOptions("none", max_error=0.05))
        if (accepted := policy.accept_rule.accepts(confidence)).any():
            errors.append(wrong[accepted].mean())
    assert len(errors) >= 97 and np.sum(np.array(errors) > 0.05) <= binom.ppf(0.99, 100, 0.05)


def test_mistakes_among_the_surest_rows_do_not_end_the_search():
    correct = np.arange(400) < 394
    assert abstention.fit_threshold(Rows(correct, np.linspace(0.5, 1, 400), 1), 0.05).threshold == 0


def test_without_a_threshold_the_warning_says_what_would_give_one():
    few = fit_policy(from_logits(*simulate(50, signal=9)), PolicyOptions("none", max_error=0.05))
    assert "59 accepted rows" in few.warnings[-1] and "about 59" in few.warnings[-1]
    hopeless = fit_policy(from_logits(*simulate(800, signal=0)), PolicyOptions("none", max_error=0.05))
    assert hopeless.accept_rule.threshold is None
    assert "Allow a larger error" in hopeless.warnings[-1]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"coverage": 90}, "give 0.9"),
        ({"coverage": float("nan")}, "between 0 and 1"),
        ({"max_error": 0}, "between 0 and 1"),
        ({"per_class": True}, "--coverage"),
        ({"method": "vektor"}, "vector"),
    ],
)
def test_impossible_requests_are_refused(request_, message):
    with pytest.raises(UserError, match=message):
        PolicyOptions(**request_)


@pytest.mark.parametrize(("test_signal", "holds"), [(2.0, True), (1.4, False)])
@pytest.mark.parametrize("per_class", [False, True])
def test_harder_test_rows_are_reported_to_break_the_promises(test_signal, holds, per_class):
    test, labels = simulate(2000, seed=1, signal=test_signal, sharpness=2 / test_signal)
    val, val_labels = simulate(2001, seed=2)
    asked = {"coverage": 0.9, "per_class": per_class, "max_error": 0.1}
    summary = calibration_report(test, labels, val=val, val_labels=val_labels, calibrator="none", **asked)
    assert summary["sets"]["holds"] == summary["abstention"]["holds"] == holds
