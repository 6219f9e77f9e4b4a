"""From `calibrate --save` to `apply` and `load_calibrator`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import softmax

import mitjax
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.commands import dispatch
from tests.calibration.helpers import plain_nll, plain_temperature, rare_positives, splits

DATA = splits(2000, 3, sharpness=2.0)
LOGITS, LABELS, VAL, VAL_LABELS = DATA.values()
NAMES = np.array(["cat", "=dog()", "Émeu"])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("model.npz", **DATA)
    np.save("new.npy", LOGITS)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert dispatch.main(line.split()) == status
        return capsys.readouterr()

    return run


def table(logits):
    return pd.DataFrame(softmax(logits, axis=1), columns=[f"prob_{name}" for name in NAMES])


@pytest.mark.parametrize("method", CALIBRATORS)
def test_the_saved_calibrator_gives_the_figures_that_were_reported(run, method):
    line = f"calibrate model.npz --calibrator {method} --coverage 0.95 --max-error 0.05 --save c.json --json"
    summary = json.loads(run(line).out)
    run("apply c.json new.npy --out out.npz")
    with np.load("out.npz") as out:
        probabilities, sets, accepted = out["probabilities"], out["sets"], out["accepted"]
    assert summary["calibrator"] == method
    assert summary["temperature"] == approx(plain_temperature(VAL, VAL_LABELS), rel=1e-5)
    assert summary["calibrated_nll"] == approx(plain_nll(np.log(probabilities), LABELS), abs=1e-6)
    assert summary["sets"]["coverage"] == sets[np.arange(2000), LABELS].mean() == approx(0.95, abs=0.03)
    assert summary["sets"]["mean_size"] == sets.sum(axis=1).mean()
    assert summary["abstention"]["accepted"] == accepted.mean() > 0.3
    assert summary["abstention"]["error"] == np.mean((probabilities.argmax(axis=1) != LABELS)[accepted])

    loaded = mitjax.load_calibrator("c.json")
    assert np.array_equal(loaded(LOGITS), probabilities)
    assert jax.jit(loaded)(LOGITS) == approx(probabilities, abs=1e-4)
    assert np.mean(jax.jit(loaded.sets)(LOGITS) == sets) > 0.999
    assert np.mean(jax.jit(loaded.accepts)(LOGITS) == accepted) > 0.999


def test_a_table_keeps_its_ids_and_class_names_in_any_order_of_columns(run):
    table(VAL).assign(label=NAMES[VAL_LABELS]).to_csv("val.csv", index=False)
    out = run("calibrate val.csv --coverage 0.9 --max-error 0.1 --save c.json").out
    assert "no others to test it on" in " ".join(out.split())
    table(LOGITS[:3]).iloc[:, ::-1].assign(id=["007", "=1+1", "b,c"]).to_csv("new.csv", index=False)
    run("apply c.json new.csv --out out.csv")

    with Path("out.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    calibrator, scores = mitjax.load_calibrator("c.json"), softmax(LOGITS[:3], axis=1)
    assert [row["id"] for row in rows] == ["007", "'=1+1", "b,c"]
    assert [[float(row[f"prob_{name}"]) for name in NAMES] for row in rows] == approx(calibrator(scores))
    assert [[row[f"in_set_{name}"] == "True" for name in NAMES] for row in rows] == calibrator.sets(
        scores
    ).tolist()
    assert [row["accepted"] == "True" for row in rows] == calibrator.accepts(scores).tolist()
    assert [row["prediction"].lstrip("'") for row in rows] == NAMES[LOGITS[:3].argmax(axis=1)].tolist()


def test_saved_probabilities_keep_their_class_names(run):
    for name, logits, labels in (("val", VAL, VAL_LABELS), ("test", LOGITS, LABELS)):
        table(logits).assign(label=NAMES[labels]).to_csv(f"{name}.csv", index=False)
    summary = json.loads(run("calibrate test.csv --val val.csv --save-probabilities p.csv --json").out)
    again = mitjax.calibration_report("p.csv")
    assert [each["name"] for each in again["classes"]] == list(NAMES)
    assert again["nll"] == approx(summary["calibrated_nll"], abs=1e-6)


def test_one_column_of_probabilities_is_mended_by_a_bias():
    logits, labels, val, val_labels = rare_positives().values()
    scores, val_scores = softmax(logits, axis=1)[:, 1], softmax(val, axis=1)[:, 1]
    calibrator = mitjax.fit_calibrator(val_scores, val_labels)
    assert calibrator.method in ("vector", "matrix")
    assert calibrator(scores)[:, 1].mean() == approx(labels.mean(), abs=0.01)
    assert jax.jit(calibrator)(scores) == approx(calibrator(scores), abs=1e-4)


def test_a_better_calibrator_is_suggested_only_where_there_is_one(run):
    np.savez("rare.npz", **rare_positives())
    np.savez("few.npz", **splits(40))
    assert "would clearly do better" in run("calibrate rare.npz").out
    assert (
        "would clearly"
        not in run("calibrate model.npz").out + run("calibrate rare.npz --calibrator none").out
    )
    assert "too few" in run("calibrate few.npz").out
    assert "validation NLL" in run("calibrate rare.npz --calibrator auto").out


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 2, 3], [0.2, 0.3, 0.4], [-np.inf, 0, 5], [1e30, 0, -1e30]])
def test_any_single_row_of_logits_is_served(row):
    calibrator = mitjax.fit_calibrator(VAL, VAL_LABELS, "temperature")
    expected = softmax(np.array([row]) / plain_temperature(VAL, VAL_LABELS), axis=1)
    assert calibrator(np.array([row])) == approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="probabilities"):
        calibrator(softmax(VAL[:1], axis=1))


def test_ties_at_the_threshold_stay_in_the_set():
    votes = np.random.default_rng(0).multinomial(5, softmax(VAL / 2, axis=1)) / 5
    calibrator = mitjax.fit_calibrator(votes, VAL_LABELS, "none", coverage=0.9)
    needed = np.sort(votes[np.arange(1000), VAL_LABELS])[-901]
    assert np.array_equal(calibrator.sets(votes), votes >= needed)
    assert np.array_equal(jax.jit(calibrator.sets)(votes), votes >= needed)


def test_other_classes_and_another_kind_are_refused(run):
    run("calibrate model.npz --save logits.json")
    np.save("wide.npy", np.c_[LOGITS, LOGITS])
    np.save("soft.npy", softmax(LOGITS, axis=1))
    assert "3" in run("apply logits.json wide.npy --out out.npz", 2).err
    assert "probabilities" in run("apply logits.json soft.npy --out out.npz", 2).err
    mitjax.fit_calibrator(table(VAL), NAMES[VAL_LABELS], "none").save("named.json")
    table(LOGITS).rename(columns={"prob_cat": "prob_lynx"}).to_csv("other.csv", index=False)
    assert "lynx" in run("apply named.json other.csv --out out.npz", 2).err
    assert "logits" in run("apply named.json new.npy --out out.npz", 2).err
    assert not Path("out.npz").exists()


def test_what_was_not_fitted_says_how_to_fit_it(run):
    calibrator = mitjax.fit_calibrator(VAL, VAL_LABELS, "none")
    for call, word in ((calibrator.sets, "coverage"), (calibrator.accepts, "max_error")):
        with pytest.raises(ValueError, match=word):
            call(LOGITS)
    np.savez("test.npz", logits=LOGITS, labels=LABELS)
    assert "--val" in run("calibrate test.npz --coverage 0.9", 2).err


def test_no_input_is_overwritten(run):
    run("calibrate model.npz --save c.json")
    assert "one of the inputs" in run("apply c.json model.npz --out model.npz", 2).err
    Path("run").mkdir()
    shutil.copy("model.npz", "run/logits.npz")
    Path("run/results.json").write_text('{"format_version": 1}')
    assert "belongs to a run" in run("calibrate run --save run/results.json", 2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "Upgrade mitjax"),
        ({"format": None}, "not a calibrator"),
        ({"method": "spline"}, "spline"),
        ({"method": "vector"}, "damaged"),
        ({"parameters": -1.0}, "damaged"),
        ({"parameters": float("nan")}, "damaged"),
        ({"parameters": [1, 2]}, "damaged"),
        ({"class_names": ["a"]}, "damaged"),
        ({"sets": {"coverage": 0.9, "per_class": False, "thresholds": [0.1]}}, "damaged"),
        ({"abstention": {"max_error": 0.1, "threshold": "high"}}, "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(run, change, message):
    mitjax.fit_calibrator(VAL, VAL_LABELS, "temperature").save("c.json")
    Path("c.json").write_text(json.dumps(json.loads(Path("c.json").read_text()) | change))
    assert message in run("apply c.json new.npy --out out.npz", 2).err


def test_format_1_as_written_by_hand_is_applied_without_jax():
    content = {"format": "mitjax calibrator", "format_version": 1, "method": "vector", "kind": "logits"}
    content |= {"num_classes": 2, "class_names": None, "zero": 1e-12, "run": None, "n_fit": 9, "warnings": []}
    content |= {"sets": None, "abstention": {"max_error": 0.1, "threshold": 0.7}}
    content["parameters"] = {
        "temperature": 2,
        "smoothing": 0.1,
        "slopes": [1, 1, 1],
        "weights": [0, 0],
        "bias": [0, np.log(3)],
    }
    Path("c.json").write_text(json.dumps(content), encoding="utf-8-sig")
    code = "import mitjax, sys; p = mitjax.load_calibrator('c.json')([[2.5, 2.5]])"
    code += "; print(p[0, 1], 'jax' in sys.modules)"
    probability, has_jax = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (float(probability), has_jax) == (approx(0.75), "False")


def test_a_data_frames_columns_are_matched_by_name():
    calibrator = mitjax.fit_calibrator(table(VAL), pd.Series(NAMES[VAL_LABELS]), "vector")
    frame = table(LOGITS)
    assert calibrator.class_names == list(NAMES)
    assert calibrator(frame[frame.columns[::-1]]) == approx(calibrator(frame.to_numpy()))


def test_beside_labels_a_data_frame_is_still_an_array_of_scores():
    frame = pd.DataFrame(LOGITS, columns=["label", "index", "prediction"])
    assert mitjax.calibration_report(frame, LABELS)["nll"] == approx(plain_nll(LOGITS, LABELS))
