import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import log_softmax, softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import (
    average_precision_score,
    balanced_accuracy_score,
    precision_score,
    recall_score,
    roc_auc_score,
)

from mitjax.calibration import metrics
from mitjax.calibration.assessment import stages_of
from mitjax.calibration.predictions import Rows, from_logits
from tests.calibration.helpers import printed_summary, rare_positives, simulate, splits, summarize


def plain_classwise_ece(probabilities, labels):
    errors = []
    for index, column in enumerate(probabilities.T):
        bins = np.digitize(column, np.linspace(0, 1, 16)[1:-1], right=True)
        errors.append(sum(abs(((labels == index) - column)[bins == each].sum()) for each in range(15)))
    return np.mean(errors) / len(labels)


def test_the_figures_by_class_match_the_definitions():
    data = splits(sharpness=2.0)
    logits, labels, summary = data["test_logits"], data["test_labels"], summarize(**data)
    for prefix, scaled in (("", logits), ("calibrated_", logits / summary["temperature"])):
        expected = plain_classwise_ece(softmax(scaled, axis=1), labels)
        assert summary[f"{prefix}classwise_ece"] == approx(expected, abs=1e-6)
    for key, score in (("recall", recall_score), ("precision", precision_score)):
        assert [each[key] for each in summary["classes"]] == approx(
            score(labels, logits.argmax(1), average=None)
        )


def test_the_classwise_floor_is_what_calibrated_labels_give():
    logits, _ = simulate(200, 8)
    probabilities, random = softmax(logits, axis=1), np.random.default_rng(0)
    draws = [random.multinomial(1, probabilities).argmax(axis=1) for _ in range(200)]
    floor = metrics.classwise_floor(from_logits(logits, draws[0]).rows(15))
    assert floor == approx(np.mean([plain_classwise_ece(probabilities, each) for each in draws]), rel=0.03)


def test_the_areas_by_hand():
    rows = Rows(np.array([True, False, True, False]), np.array([0.9, 0.8, 0.7, 0.6]), 15)
    assert metrics.aurc(rows) == approx((0 + 1 / 2 + 1 / 3 + 2 / 4) / 4)
    assert metrics.aurc(rows._replace(confidence=np.ones(4))) == approx(0.5)


@given(st.integers(0, 10_000))
def test_augrc_follows_from_accuracy_and_auroc_in_any_order_of_ties(seed):
    random = np.random.default_rng(seed)
    confidence = random.random(60).round(1)
    correct = np.r_[True, False, random.random(58) < confidence[2:]]
    accuracy, rows = correct.mean(), Rows(correct, confidence, 15)
    expected = (1 - roc_auc_score(correct, confidence)) * accuracy * (1 - accuracy) + (1 - accuracy) ** 2 / 2
    assert metrics.augrc(rows) == approx(expected)
    assert metrics.aurc(rows) == approx(metrics.aurc(Rows(correct[::-1], confidence[::-1], 15)))


@given(st.integers(0, 10_000), st.sampled_from([0.01, 1, 100]), st.integers(0, 1))
def test_ranking_metrics_are_scikit_learns_with_ties_and_saturated_scores(seed, scale, positive):
    random = np.random.default_rng(seed)
    labels = np.r_[0, 1, random.random(40) < 0.2]
    odds = scale * (random.normal(size=42) + labels).round(seed % 2)
    stages = stages_of(
        from_logits(np.c_[np.zeros(42), odds], labels), lambda x: log_softmax(x / 3, 1), 15, positive
    )
    is_positive, scores = labels == positive, odds if positive else -odds
    for found in map(metrics.measure_all, stages.values()):
        assert found["roc_auc"] == approx(roc_auc_score(is_positive, scores))
        assert found["average_precision"] == approx(average_precision_score(is_positive, scores))
        assert found["balanced_accuracy"] == approx(balanced_accuracy_score(labels, odds > 0))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_a_class_without_rows_counts_in_no_metric():
    logits, labels = simulate()
    summary = summarize(logits, labels.clip(1))
    assert summary["balanced_accuracy"] == approx(balanced_accuracy_score(labels.clip(1), logits.argmax(1)))
    assert summary["roc_auc"] is None
    assert summarize(logits[:, :2], np.ones(300, int))["average_precision"] is None


def test_a_rare_class_that_top_label_ece_hides_is_shown():
    data = rare_positives()
    summary = summarize(**data)
    positive, scaled = (
        summary["positive_class"],
        softmax(data["test_logits"] / summary["temperature"], axis=1)[:, 1],
    )
    assert positive["true_rate"] == data["test_labels"].mean()
    assert positive["calibrated_mean_probability"] == approx(scaled.mean())
    rates, claims = calibration_curve(data["test_labels"], scaled, n_bins=15)
    curve = positive["calibrated_reliability"]
    assert [[each["true_rate"], each["mean_probability"]] for each in curve] == approx(np.c_[rates, claims])
    assert "That probability is not calibrated" in " ".join(printed_summary(summary).split())


def test_unpredicted_and_scarce_classes_are_named():
    data, names = splits(), ["a", "b", "never", "scarce"]
    data["test_logits"][:, 2] -= 50
    data["val_labels"][np.flatnonzero(data["val_labels"] == 3)[2:]] = 0
    scarce, never = summarize(**data, class_names=names)["warnings"][:2]
    assert "fewer than 5 validation rows: 'scarce'." in scarce
    assert "never predicted, though the test rows hold it: 'never'." in never
    assert summarize(**splits())["warnings"] == []
