"""What the first lines say."""

import numpy as np
import pytest
from scipy.special import expit, logit

from mitjax.commands import calibrate
from mitjax.evaluation.calibrated_model import calibration_report, fit_calibrator
from tests.calibration.helpers import printed_summary, simulate, splits, summarize, words_of


@pytest.mark.parametrize(
    ("sharpness", "words"),
    [(3.0, "is overconfident"), (0.4, "is underconfident"), (1.0, "can be trusted, as far")],
)
def test_they_say_what_was_judged_how_well_it_does_and_what_to_do(sharpness, words):
    text = printed_summary(summarize(**splits(2000, sharpness=sharpness)))
    judged, accuracy, verdict, next_step = (" ".join(each.split()) for each in text.split("\n\n")[:4])
    assert judged == "Judged the model on 2,000 test rows, with 1,000 validation rows."
    assert accuracy.startswith("Accuracy is") and next_step.startswith("Next:")
    assert words in verdict and "After scaling, it is calibrated" in verdict
    assert not any(word in text for word in ("AURC", "AUGRC", "oracle", "paper"))


def test_a_large_ece_on_few_rows_is_too_few_to_tell():
    uncertain, sure = summarize(*simulate(12, signal=1.0)), summarize(20 * np.eye(2)[[0, 1] * 5], [0, 1] * 5)
    assert uncertain["ece"] > 0.15 and sure["ece"] < 1e-6
    for summary in (uncertain, sure):
        assert summary["too_few_rows"] and "too few rows to tell" in words_of(summary)


def test_a_model_that_overrates_a_class_is_not_just_underconfident():
    positive = np.r_[np.full(200, 0.6), np.full(1800, 0.2)]
    labels = np.r_[np.arange(200) < 50, np.arange(1800) < 18]
    summary = summarize(np.c_[np.zeros(2000), logit(positive)], labels, class_names=["no", "yes"])
    assert summary["mean_confidence"] < summary["accuracy"]
    text = words_of(summary)
    assert "Where it answers 'yes' with about 60% confidence, it is right in 25% of 200 rows." in text
    assert "underconfident" not in text and "Always answering 'no' would score 96.60%" in text


def test_each_promise_names_its_worst_class():
    random = np.random.default_rng(0)
    odds = random.normal(-4, 1.3, size=(2, 4000))
    labels, logits = 1 * (random.random(odds.shape) < expit(odds)), np.stack([0 * odds, odds], axis=2)
    asked = {"coverage": 0.9, "max_error": 0.07}
    summary = calibration_report(
        logits[0], labels[0], val=logits[1], val_labels=labels[1], calibrator="temperature", **asked
    )
    calibrator, rare = fit_calibrator(logits[1], labels[1], "temperature", **asked), logits[0][labels[0] == 1]
    covered, accepted = calibrator.sets(rare)[:, 1].mean(), rare[calibrator.accepts(rare)]
    assert covered < 0.2
    text = words_of(summary)
    assert f"The worst class is '1': they hold it in {covered:.2%} of its {len(rare)} rows." in text
    assert (
        f"The worst class is '1': {np.mean(accepted[:, 1] <= 0):.2%} of its {len(accepted)} accepted" in text
    )
    assert text.count("--per-class") == 3 and "Next: if every class matters" in text


def test_a_promise_without_test_rows_names_its_worst_class_too(tmp_path, capsys):
    random = np.random.default_rng(0)
    scores = expit(random.normal(-4, 1.3, 4000))
    labels = 1 * (random.random(4000) < scores)
    np.savez(file := tmp_path / "val.npz", probabilities=np.c_[1 - scores, scores], labels=labels)
    flags = ["--calibrator=none", "--coverage=0.9", "--max-error=0.07"]
    assert calibrate.main([str(file), *flags, f"--save={tmp_path}/c.json"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert f"fitted it, the worst class is '1': they hold it in 0.00% of its {labels.sum()} rows" in text
    assert text.count("fitted it, the worst class is '1': ") == 2 and "Next: if every class matters" in text
    assert "On the test rows" not in text and "It accepts" not in text
