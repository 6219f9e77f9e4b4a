import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import softmax

from mitjax.calibration import intervals
from mitjax.calibration.intervals import Estimate, judge
from mitjax.calibration.metrics import compared_metrics
from mitjax.calibration.predictions import from_logits
from mitjax.errors import UserError
from mitjax.evaluation.calibrated_model import calibration_report
from mitjax.evaluation.saved_predictions import compare_models
from mitjax.reporting import comparison_report, renderers
from tests.calibration.helpers import (
    REAL,
    needs_real_predictions,
    plain_ece,
    plain_nll,
    plain_temperature,
    simulate,
    splits,
)

METRICS = compared_metrics()


def words(result):
    return " ".join(renderers.terminal(comparison_report.compose(result)).split())


def test_a_resample_equals_refitting_on_the_drawn_rows(monkeypatch):
    logits, labels, val_logits, val_labels = splits(400, sharpness=2.5).values()
    drawn = {size: np.random.default_rng(size).integers(size, size=(8, size)) for size in (400, 200)}
    shares = {size: [np.bincount(each, minlength=size) / size for each in drawn[size]] for size in drawn}
    monkeypatch.setattr(intervals, "_row_shares", lambda kin, seed: shares[len(kin)])
    estimates, _ = intervals.resample(from_logits(logits, labels), from_logits(val_logits, val_labels), 15)
    for index, (rows, val_rows) in enumerate(zip(drawn[400], drawn[200], strict=True)):
        scaled = logits[rows] / plain_temperature(val_logits[val_rows], val_labels[val_rows])
        assert {metric: estimates[metric].resampled[index] for metric in METRICS} == {
            "accuracy": approx(np.mean(scaled.argmax(axis=1) == labels[rows])),
            "ece": approx(plain_ece(logits[rows], labels[rows])),
            "calibrated_ece": approx(plain_ece(scaled, labels[rows]), abs=2e-3),
            "calibrated_nll": approx(plain_nll(scaled, labels[rows]), abs=2e-4),
        }


def test_the_interval_of_accuracy_is_the_paired_one():
    a, b = splits(2000, signal=2.0), splits(2000, signal=2.2)
    right_a, right_b = (1.0 * (side["test_logits"].argmax(axis=1) == side["test_labels"]) for side in (a, b))
    result = compare_models(a, b)
    paired = stats.ttest_rel(right_b, right_a).confidence_interval()
    assert result["accuracy"]["difference"] == approx(np.mean(right_b - right_a))
    assert result["accuracy"]["interval"] == approx(paired, abs=0.1 * (paired.high - paired.low))
    assert result["accuracy"]["verdict"] == result["calibrated_nll"]["verdict"] == "B"
    assert "the spread between seeds is not covered" in words(result)

    swapped = compare_models(b, a)
    for metric in METRICS:
        assert swapped[metric]["interval"] == approx([-end for end in reversed(result[metric]["interval"])])
    assert swapped["accuracy"]["verdict"] == "A"


def test_a_model_ties_with_itself_even_at_another_temperature():
    same, hotter = compare_models(splits(), splits()), compare_models(splits(), splits(sharpness=5.0))
    assert all(same[metric]["interval"] == [0, 0] for metric in METRICS)
    assert [hotter[metric]["verdict"] for metric in METRICS] == ["inconclusive", "A", *["inconclusive"] * 2]
    assert not hotter["ranking_reverses"]


def test_without_row_noise_seeds_get_welchs_interval():
    a, b = [0.10, 0.13, 0.11], [0.15, 0.19, 0.12, 0.18]
    sides = ([Estimate(value, np.full(500, value)) for value in side] for side in (a, b))
    welch = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert judge(*sides, METRICS["ece"], 10_000)["interval"] == approx(welch)


def test_the_spread_between_seeds_can_undo_a_single_runs_win():
    a = [splits(600, seed=seed, signal=signal) for seed, signal in enumerate([1.5, 2.0, 2.5])]
    b = [splits(600, seed=seed + 3, signal=signal) for seed, signal in enumerate([2.5, 2.1, 1.9])]
    assert compare_models(a[0], b[0])["accuracy"]["verdict"] == "B"
    result = compare_models(a, b)
    assert (result["accuracy"]["verdict"], result["covers_seeds"]) == ("inconclusive", True)


def test_a_lower_noise_floor_alone_does_not_win():
    sure, unsure = splits(2000, 10, signal=4.8), splits(2000, 10, signal=1.7, seed=1)
    ece = compare_models(sure, unsure)["ece"]
    assert ece["b"] > 3 * ece["a"]
    assert ece["verdict"] == "inconclusive"


def test_says_when_the_ranking_reverses_after_scaling():
    overconfident, uneven = splits(4000, signal=1.5, sharpness=6.0), splits(4000, signal=1.5)
    for split in ("test", "val"):
        logits = uneven[f"{split}_logits"]
        logits *= np.where(softmax(logits, axis=1).max(axis=1) > 0.7, 4, 0.3)[:, None]
    result = compare_models(overconfident, uneven)
    assert (result["ece"]["verdict"], result["calibrated_ece"]["verdict"]) == ("B", "A")
    assert result["ranking_reverses"]
    assert "reverses after scaling: B is ahead before it and A after it" in words(result)
    assert "paper's pitfall" in words(result)

    opposite = compare_models(uneven, overconfident)
    assert (opposite["ranking_reverses"], opposite["is_pitfall"]) == (True, False)
    assert "pitfall" not in words(opposite)


def test_a_few_validation_mistakes_give_a_warning_and_an_interval_of_a_useful_width():
    result = compare_models(*(splits(360, 10, seed=seed, signal=4.0) for seed in (0, 1)))
    low, high = result["calibrated_nll"]["interval"]
    assert high - low < 2 * (result["calibrated_nll"]["a"] + result["calibrated_nll"]["b"])
    assert any("there are only 3" in warning for warning in result["warnings"])


def test_without_validation_rows_on_one_side_only_unscaled_figures_are_compared():
    logits, labels = simulate(seed=5)
    result = compare_models(splits(), {"logits": logits, "labels": labels})
    assert [result[metric] is None for metric in METRICS] == [False, False, True, True]
    assert "--val-b" in result["warnings"][0]


def test_a_calibrator_that_mends_a_bias_turns_the_ranking_round():
    fair, biased = splits(1500, signal=1.5), splits(1500, signal=2.0, seed=1)
    for split in ("test", "val"):
        biased[f"{split}_logits"][:, 0] += 6
    assert compare_models(fair, biased)["calibrated_nll"]["verdict"] == "A"
    result, alone = (
        compare_models(fair, biased, calibrator="vector"),
        calibration_report(biased, calibrator="vector"),
    )
    for key in ("calibrated_accuracy", "calibrated_ece", "calibrated_nll"):
        assert result[key]["b"] == approx(alone[key])
    assert [result[key]["verdict"] for key in ("accuracy", "calibrated_accuracy", "calibrated_nll")] == list(
        "ABB"
    )
    assert "After the calibrator 'vector'" in words(result)
    with pytest.raises(UserError, match="needs validation rows, and B has none"):
        compare_models(fair, {key: value for key, value in fair.items() if "test" in key}, calibrator="auto")


def test_a_difference_that_only_the_refits_move_gets_the_t_interval_of_so_few():
    values = np.random.default_rng(0).normal(size=10)
    moved = Estimate(0.0, intervals._widened(np.tile(values, 50)))
    found = judge([Estimate(0.0, np.zeros(500))], [moved], compared_metrics()["calibrated_nll"], 10_000)
    assert found["interval"][1] == approx(stats.t.ppf(0.975, 9) * values.std(ddof=1), rel=0.02)


def test_a_handful_of_rows_names_no_winner():
    result = compare_models(np.tile([2.0, -1], (3, 1)), np.tile([-1.0, 2], (3, 1)), labels=[1, 1, 1])
    assert (result["accuracy"]["difference"], result["accuracy"]["verdict"]) == (1, "inconclusive")


def test_other_test_labels_are_refused():
    changed = splits()
    changed["test_labels"][7] ^= 1
    with pytest.raises(UserError, match="differ in 1 rows, first in row 7"):
        compare_models(splits(), changed)
    with pytest.raises(UserError, match="A has 300 rows and B has 200"):
        compare_models(splits(), splits(200))


def test_classes_may_be_listed_in_another_order():
    (logits, labels), names = simulate(), np.array(list("abcd"))
    a = {"logits": logits, "labels": names[labels], "class_names": names}
    b = {"logits": logits[:, ::-1], "labels": names[labels], "class_names": names[::-1]}
    assert compare_models(a, b)["accuracy"]["interval"] == [0, 0]


@needs_real_predictions
def test_focal_loss_beats_cross_entropy_only_before_scaling():
    result = compare_models(
        *(REAL / f"resnet50_cifar10_{loss}.npz" for loss in ("cross_entropy", "focal_loss"))
    )
    assert [result[metric]["verdict"] for metric in METRICS] == ["inconclusive", "B", "inconclusive", "B"]
    assert result["calibrated_ece"]["difference"] == approx(0.009714 - 0.013730, abs=1e-5)
