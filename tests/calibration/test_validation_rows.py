"""Which rows fit a calibrator, whose they are, and what is known against them."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scipy.special import expit, softmax

import mitjax
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.predictions import from_logits, from_probabilities
from mitjax.calibration.repeats import without_copies
from tests.calibration.helpers import simulate
from tests.custom.samples import noise, run_command, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NET = """
from flax import nnx

def build(num_classes, rngs):
    return nnx.Sequential(lambda x: x[:, 0, 0], nnx.Linear(3, num_classes, rngs=rngs))
"""
TOO_FEW = "too small to fit"


@pytest.mark.parametrize("absent", [[2], [0, 1, 3]])
@pytest.mark.parametrize("method", CALIBRATORS)
def test_a_class_without_validation_rows_is_still_found(method, absent):
    (val, val_labels), (test, labels) = simulate(600, seed=1, sharpness=1.5), simulate(2000, sharpness=1.5)
    is_kept, is_absent = ~np.isin(val_labels, absent), np.isin(labels, absent)
    calibrator = mitjax.fit_calibrator(val[is_kept], val_labels[is_kept], method)
    before, after = ((each.argmax(axis=1) == labels)[is_absent].mean() for each in (test, calibrator(test)))
    assert after == approx(before, abs=0.04)


@pytest.mark.parametrize(("classes", "count", "digits"), [(2, 100, 9), (4, 15, 9), (10, 300, 2)])
def test_copies_count_once(classes, count, digits):
    logits, labels = simulate(count, classes)
    rows = np.random.default_rng(0).permutation(np.tile(np.arange(count), 5))
    options = {"method": "none", "coverage": 0.8}
    once, copied = (mitjax.fit_calibrator(logits.round(digits)[r], labels[r], **options) for r in (..., rows))
    assert copied.set_rule().thresholds == approx(once.set_rule().thresholds)
    assert f"count as {count}" in copied.warnings[0]


def test_ids_show_copies_whose_scores_differ_unless_they_are_a_sites():
    logits, labels = simulate(50)
    rows = from_logits(np.tile(logits, (5, 1)) + simulate(250)[0] / 100, np.tile(labels, 5))
    assert len(without_copies(rows, np.tile(np.arange(50), 5))) == 50
    assert len(without_copies(rows, np.arange(250) // 10)) == 250


@pytest.mark.parametrize("signal", [1.0, 2.0, 4.0])
@pytest.mark.parametrize("count", [100, 3000])
def test_ties_of_coarse_scores_are_no_copies(signal, count):
    (logits, labels), random = simulate(count, 2, signal=signal), np.random.default_rng(0)
    odds, (wide, classes) = np.diff(logits)[:, 0], simulate(count, 4, signal=signal)
    leaves = expit(1.2345 * np.round(odds + 0.1 * odds**2 * np.sign(odds)))
    forms = [*(expit(odds).round(digits) for digits in (1, 2, 3, 4)), np.float32(expit(9 * odds))]
    # Without a mistake, nothing tells the leaves of a tree from copies.
    for p in forms + [leaves] * bool(np.any((odds > 0) != labels)):
        assert len(without_copies(from_probabilities(np.c_[1 - p, p], labels), None)) == count
    for rows in (
        from_logits(logits.round(1), labels),
        from_probabilities(softmax(wide, axis=1).round(2), classes),
        from_probabilities(random.multinomial(7, softmax(wide, axis=1)) / 7, classes),
    ):
        assert len(without_copies(rows, None)) == count


def test_a_calibrator_keeps_the_warning_about_the_weights_of_its_own_rows():
    logits, labels = simulate(100)
    plain, other = {"logits": logits, "labels": labels}, simulate(100, seed=1)
    weighted = {"logits": other[0], "labels": other[1], "sample_weight": 1.0 + other[1]}
    options = {"method": "none", "score_columns": ["logits"]}
    assert "weights" in mitjax.fit_calibrator(weighted, **options).warnings[0]
    assert "weights" in mitjax.fit_calibrator(plain, val=weighted, **options).warnings[0]
    assert not mitjax.fit_calibrator(weighted, val=plain, **options).warnings


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("origins")
    (root / "net.py").write_text(NET)
    for index in range(200):
        save(
            root / f"{'photos' if index < 80 else 'fresh'}/{'ab'[index % 2]}/{index}.png",
            noise(index, (8, 8, 3)),
        )
    for seed in (0, 1):
        keys = {"data.path": root / "photos", "model.function": f"{root}/net.py:build", "num_epochs": 1}
        mitjax.train(mitjax.load_config("configs/custom.py:erm", keys | {"seed": seed}), root / f"run{seed}")
    mitjax.evaluate(root / "run0", {"fresh": root / "fresh"}, save=root / "ev")
    (root / "copy.npz").write_bytes((root / "run0/logits.npz").read_bytes())
    return root


@pytest.fixture
def run(made, monkeypatch, capsys):
    monkeypatch.chdir(made)
    return lambda line: run_command(capsys, *line.split())


def warnings_of_run():
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        mitjax.load_run("run0", "c.json")
    return " ".join(str(each.message) for each in found)


@pytest.mark.parametrize("source", ["run0", "run0/logits.npz", "copy.npz", "ev/fresh.npz"])
def test_a_calibrator_knows_its_run_and_what_speaks_against_its_rows(run, source):
    assert TOO_FEW in run(f"calibrate {source} --coverage 0.5 --save c.json")[2]
    status, _, notes = run("apply c.json ev/fresh.npz --out out.csv")
    assert status == 0 and TOO_FEW in notes
    for line in (
        "predict run1 fresh --calibrator c.json",
        "evaluate run1 --calibrator c.json",
        "export run1 --calibrator c.json --out model.onnx",
        "apply c.json run1 --out out.csv",
        "apply c.json run1/logits.npz --out out.csv",
        f"calibrate run1 --val {source}",
    ):
        status, _, notes = run(line)
        assert status == 2 and "another run" in notes, line
    with pytest.raises(ValueError, match="another run"):
        mitjax.load_run("run1", "c.json")


def test_a_calibrator_is_not_tested_on_the_rows_that_fitted_it(run):
    with np.load("copy.npz") as saved:
        mitjax.fit_calibrator(saved["test_logits"], saved["test_labels"], "none").save("c.json")
    status, _, notes = run("evaluate run0 --calibrator c.json")
    assert status == 2 and "fitted on the set 'test'" in notes


def test_a_fit_on_new_photos_takes_those_and_ends_the_warnings(run):
    with np.load("copy.npz") as saved:
        mitjax.fit_calibrator(saved["val_logits"], saved["val_labels"], "none").save("c.json")
    assert TOO_FEW in warnings_of_run()
    assert TOO_FEW not in run("calibrate run0 --val ev/fresh.npz --save c.json")[2]
    assert json.loads(Path("c.json").read_text())["n_fit"] == 120
    assert TOO_FEW not in warnings_of_run()
    in_python = mitjax.fit_calibrator("run0", method="temperature", val="ev/fresh.npz")
    assert in_python.to_text() == Path("c.json").read_text()
    assert run("calibrate ev/fresh.npz --val ev/fresh.npz --save c.json")[0] == 0
    assert in_python.to_text() == Path("c.json").read_text()
