import csv
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import mitjax
from mitjax.commands import calibrate
from tests.calibration.test_model_report import Page
from tests.release.stored import unpack


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The logits of a run on photos, which are sure and right but for two labels."""
    monkeypatch.chdir(tmp_path)
    unpack("d37eb90", tmp_path)
    with np.load("finished/plain/logits.npz") as file:
        arrays = dict(file)
    for split, margin in (("val", 4), ("test", 5)):
        labels = arrays[f"{split}_labels"]
        arrays[f"{split}_logits"] = 3 * np.eye(3)[labels]
        arrays[f"{split}_logits"][1, labels[1] - 1] = margin
    np.savez("finished/plain/logits.npz", **arrays)
    return arrays


def test_suspects_list_every_held_out_image_from_the_most_doubted(saved):
    summary = mitjax.calibration_report("finished/plain", suspects="suspects.csv")
    rows = list(csv.DictReader(Path("suspects.csv").read_text().splitlines()))
    assert list(rows[0]) == ["file", "split", "label", "predicted", "probability"]
    assert sorted(row["file"] for row in rows) == sorted([*saved["val_ids"], *saved["test_ids"]])
    for row, split in zip(rows, ("test", "val"), strict=False):
        label, names = saved[f"{split}_labels"][1], saved["class_names"]
        probability = softmax(saved[f"{split}_logits"][1] / summary["temperature"])[label]
        assert float(row.pop("probability")) == pytest.approx(probability, rel=1e-4)
        assert list(row.values()) == [saved[f"{split}_ids"][1], split, names[label], names[label - 1]]


def test_the_report_shows_the_suspects_of_both_splits(saved):
    assert calibrate.main(["finished/plain", "--suspects=suspects.csv", "--out=report.html"]) == 0
    shown = [text.split(" (")[0] for text in Page(Path("report.html")).pictures if "looks like" in text]
    assert shown == [saved["test_ids"][1], saved["val_ids"][1]]


def test_an_evaluations_report_has_the_classes_and_pictures_of_the_mistakes(saved):
    Path("night/red").rename("night/other")
    Path("night/blue").rename("night/red")
    Path("night/other").rename("night/blue")
    summary = mitjax.evaluate("finished/plain", {"night": "night"}, out="report.html")["sets"]["night"]
    page, wrong = Page(Path("report.html")), round(summary["n_test"] * (1 - summary["accuracy"]))
    assert [row[0] for row in page.tables["night, by class"][1:]] == saved["class_names"].tolist()
    assert 0 < len(page.pictures) == min(wrong, 24) and all("taken for" in text for text in page.pictures)


def test_suspects_need_a_run(saved, capsys):
    assert calibrate.main(["saved/night.npz", "--suspects=suspects.csv"]) == 2
    assert "give the folder that training wrote" in capsys.readouterr().err
    assert not Path("suspects.csv").exists()
