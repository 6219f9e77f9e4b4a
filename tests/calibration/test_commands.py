import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scipy.special import softmax

from mitjax.commands import calibrate, compare
from mitjax.evaluation.calibrated_model import calibration_report
from mitjax.run_files import CONFIG, LOGITS, RESULTS
from mitjax.runs.folder import RunFolder
from tests.calibration.helpers import plain_temperature, splits, summarize

DATA = splits(sharpness=3.0)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("model.npz", **DATA)
    for name, values in DATA.items():
        np.save(name, values)


@pytest.fixture
def run(capsys):
    def run(command, line, status=0):
        assert command.main(line.split()) == status
        return capsys.readouterr()

    return run


def write_run(path, seed, method="erm", **config):
    Path(path).mkdir(parents=True)
    np.savez(Path(path, LOGITS), **splits(seed=seed), class_names=np.array(list("abcd")))
    folder = RunFolder(path)
    folder.write_json(
        CONFIG, {"seed": seed, "data": {"path": f"/data/{seed}"}, "model": {"width": 64}} | config
    )
    folder.write_json(RESULTS, {"method": method, "seed": seed})


def test_one_archive_and_four_arrays_give_what_training_reports(run):
    four = "test_logits.npy --labels test_labels.npy --val val_logits.npy --val-labels val_labels.npy"
    for line in ("model.npz", four):
        out, err = run(calibrate, f"{line} --json --bins 10")
        assert json.loads(out).items() >= summarize(**DATA, num_bins=10).items()
        assert "as logits" in err


def test_without_validation_rows_it_says_how_to_get_the_rest(run):
    out, _ = run(calibrate, "test_logits.npy --labels test_labels.npy")
    _, _, verdict, next_step, *_ = out.split("\n\n")
    assert "overconfident" in verdict and "--val" in next_step
    assert (
        "--val"
        in run(calibrate, "test_logits.npy --labels test_labels.npy --save-probabilities p.npy", 2).err
    )


def test_writes_a_plot_and_calibrated_probabilities(run):
    expected = softmax(
        DATA["test_logits"] / plain_temperature(DATA["val_logits"], DATA["val_labels"]), axis=1
    )
    summary = json.loads(run(calibrate, "model.npz --json --plot p.PNG --save-probabilities p.npy").out)
    assert Path("p.PNG").read_bytes().startswith(b"\x89PNG")
    assert np.load("p.npy") == approx(expected, abs=1e-5)
    for name in ("p.npz", "p.csv"):
        run(calibrate, f"model.npz --save-probabilities {name}")
        assert calibration_report(name)["ece"] == approx(summary["calibrated_ece"], abs=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.npz --save-probabilities link.npz", "one of the inputs"),
        ("run --save-probabilities run/logits.npz", "belongs to a run"),
        ("model.npz --labels test_labels.npy --save-probabilities ./test_labels.npy", "one of the inputs"),
        ("model.npz --plot missing/plot.png", "missing or read-only"),
        ("model.npz --plot plot.txt", ".png"),
        ("model.npz --bins 0", "bins"),
        (".", "mitjax compare"),
    ],
)
def test_a_mistake_gets_status_2_and_changes_no_file(run, line, message):
    write_run("run", 0)
    Path("link.npz").symlink_to("model.npz")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    out, err = run(calibrate, line, status=2)
    assert (out, message in err) == ("", True)
    assert before == {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_a_files_name_stays_text(run):
    Path("model.npz").rename("\x1b[2J.npz")
    assert r"\x1b[2J.npz" in run(calibrate, "\x1b[2J.npz").out


def test_a_run_must_be_finished_and_of_a_known_format(run):
    write_run("run", 0)
    assert json.loads(run(calibrate, "run --json").out)["n_val"] == 150
    for content, message in (('{"format_version": 99}', "Upgrade"), ("{", "damaged")):
        Path("run", RESULTS).write_text(content)
        assert message in run(calibrate, "run", status=2).err
    Path("run", RESULTS).unlink()
    assert "unfinished" in run(calibrate, "run", status=2).err


def test_compares_folders_of_seeds(run):
    Path("b").mkdir()
    for seed in range(2):
        write_run(f"a/seed{seed}", seed)
        np.savez(f"b/{seed}.npz", **splits(seed=seed + 2, signal=3.5))
    Path("a/report.csv").write_text("not,a,seed\n")
    result = json.loads(run(compare, "a b --json").out)
    assert (result["runs_a"], result["covers_seeds"]) == (["a/seed0/logits.npz", "a/seed1/logits.npz"], True)
    assert result["accuracy"]["verdict"] == "B"
    assert "B is a single run" in run(compare, "a b/0.npz").out


@pytest.mark.parametrize(
    ("change", "message"),
    [({"method": "mit_a"}, "method is 'erm'"), ({"model": {"width": 8}}, "model.width is 64")],
)
def test_runs_of_different_recipes_are_not_averaged(run, change, message):
    write_run("a/0", 0)
    write_run("a/1", 1, **change)
    assert message in run(compare, "a model.npz", status=2).err


def test_an_unfinished_seed_or_an_empty_folder_is_refused(run):
    write_run("a/0", 0)
    write_run("a/1", 1)
    Path("a/1", RESULTS).unlink()
    assert "a/1 is unfinished" in run(compare, "a model.npz", status=2).err
    Path("empty").mkdir()
    assert "holds no run" in run(compare, "empty model.npz", status=2).err


def test_compares_bare_arrays(run):
    flags = (
        "--labels test_labels.npy --val-a val_logits.npy --val-b val_logits.npy --val-labels val_labels.npy"
    )
    result = json.loads(run(compare, f"test_logits.npy model.npz {flags} --json").out)
    assert result["calibrated_nll"]["interval"] == [0, 0]


def test_calibrate_imports_nothing_of_training():
    line = [sys.executable, "-X", "importtime", "-m", "mitjax", "calibrate", "model.npz"]
    log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    imported = {entry.split("|")[-1].strip().split(".")[0] for entry in log.splitlines()}
    assert "optax" in imported
    assert not imported & {"flax", "orbax", "tensorflow_datasets", "matplotlib", "sklearn"}
