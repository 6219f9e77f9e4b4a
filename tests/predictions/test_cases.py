"""Small files that were once misread or refused, each with the figures that are right for it."""

import json
from pathlib import Path

import pytest
from pytest import approx

from mitjax.commands import calibrate

CASES = Path(__file__).parent / "cases"
CALIBRATED, THREE_CLASSES = (0.9, 0, 0.3251), (1, 0.2, 0.2231)


def run(line, monkeypatch):
    folder, *arguments = line.split()
    monkeypatch.chdir(CASES / folder)
    return calibrate.main([*arguments, "--json"])


@pytest.mark.parametrize(
    ("line", "figures"),
    [
        ("binary_few_rows p.csv", (1, 0.1, 0.1054)),
        ("binary_rounded_tie p.csv", (0.8636, 0, 0.3585)),
        ("binary_rounded_tie p.csv --classes 0,1", (0.8636, 0, 0.3585)),
        ("binary_rounded_tie without_pred.csv", (0.8636, 0, 0.3585)),
        ("class_named_NA p.csv", (1, 0.2, None)),
        ("class_named_NA p.csv --classes EU,NA,AS", (1, 0.2, None)),
        ("classes_differ_by_case p.csv", (0.5, 0.4, None)),
        ("extra_numeric_column p.csv", CALIBRATED),
        ("extra_numeric_column features.csv", CALIBRATED),
        ("first_class_column p.csv", CALIBRATED),
        ("first_class_column p.csv --classes cat,dog", CALIBRATED),
        ("label_is_prediction p.csv", (0.9, 0, None)),
        ("label_is_prediction q.csv", (0.9, 0, None)),
        ("label_is_prediction q.csv --label-column bought", (0.9, 0, None)),
        ("label_is_prediction r.csv", (0.9, 0, None)),
        ("labels_in_another_order p.csv --labels y.csv", THREE_CLASSES),
        ("npz_bfloat16 p.npz", (1, 0.2008, 0.2242)),
        ("npz_names trainer.npz", THREE_CLASSES),
        ("npz_names trainer.npz --label-column label_ids", THREE_CLASSES),
        ("npz_names sklearn.npz", THREE_CLASSES),
        ("npz_numeric_classes p.npz", THREE_CLASSES),
        ("npz_numeric_classes all.npz", THREE_CLASSES),
        ("probability_just_over_1 p.npz", (0.95, 0.03, 0.1941)),
        ("probability_just_over_1 p.npz --kind probabilities", (0.95, 0.03, 0.1941)),
        ("score_column_names p.csv", CALIBRATED),
        ("score_column_names top.csv", (0.9, 0, None)),
        ("score_column_names oof.csv", CALIBRATED),
        ("score_column_names features.csv", CALIBRATED),
        ("score_column_names features.csv --classes 0,1", CALIBRATED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_right_figures(line, figures, monkeypatch, capsys):
    assert run(line, monkeypatch) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["accuracy"], report["ece"], report["nll"]) == approx(figures, abs=1e-4)


def test_predicted_labels_alone_are_refused_and_no_flag_is_offered(monkeypatch, capsys):
    assert run("hard_labels_only p.csv", monkeypatch) == 2
    message = capsys.readouterr().err
    assert "Predicted labels alone" in message
    assert "--kind" not in message
