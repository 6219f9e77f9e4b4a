"""What the release e5e57c1 stored still opens, and what it offered still works."""

import csv
import inspect
import io
import json
import re
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

import mitjax
from mitjax import __main__ as commands
from mitjax.config.defaults import flatten
from mitjax.data import prepared
from tests.release.make_fixtures import DIGITS, PHOTOS, PRINTED, STOPPED_AT
from tests.training import runs

COMMANDS = ["train", "calibrate", "compare", "predict", "plan", "sweep", "report"]


@pytest.fixture(autouse=True)
def recorded(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("e5e57c1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("recorded.json").read_text())


def printed(capsys, *arguments):
    status = commands.main(arguments)
    out, err = capsys.readouterr()
    assert status == 0, err
    return out, err


def assert_still_holds(new, old, where=""):
    """New keys may appear, and sentences may be reworded."""
    if isinstance(old, dict):
        for key in old.keys() - {"warnings", "assumed", "note"}:
            assert_still_holds(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_still_holds(*pair, where)
    else:
        assert new == (pytest.approx(old, rel=1e-4, abs=1e-5) if isinstance(old, float) else old), where


def parse(text):
    def cell(text):
        return float(text) if re.fullmatch(r"-?[\d.]+(e-\d+)?", text) else text

    if text.startswith(("{", "[")):
        return json.loads(text)
    return [{key: cell(value) for key, value in row.items()} for row in csv.DictReader(io.StringIO(text))]


@pytest.mark.parametrize("command", PRINTED)
def test_commands_print_what_they_did(command, recorded, capsys):
    before = runs.snapshot(Path())
    assert_still_holds(parse(printed(capsys, *command.split())[0]), parse(recorded["printed"][command]))
    assert runs.snapshot(Path()) == before


def test_a_finished_run_is_opened_and_not_trained_again(capsys):
    before, flags = runs.snapshot(Path("finished")), ["--config=configs/digits.py", "--workdir=finished"]
    results = json.loads(Path("finished/results.json").read_text())
    assert json.loads(printed(capsys, "train", *flags, *DIGITS, "--json")[0]) == results
    assert printed(capsys, "train", *flags, *DIGITS)[0].count(f"{results['accuracy']:.2%}") >= 2
    assert runs.snapshot(Path("finished")) == before


def test_a_stopped_run_is_found_by_its_config_and_ends_as_it_would_have(capsys):
    (stopped,) = Path("runs").iterdir()
    out, err = printed(capsys, "train", "--config=configs/digits.py:mit_a", *DIGITS, "--json")
    assert f"Resuming from step {STOPPED_AT} of 9" in err
    np.testing.assert_allclose(runs.logits(stopped), runs.logits(Path("finished")), atol=2e-3)
    assert json.loads(out).keys() >= json.loads(Path("finished/results.json").read_text()).keys()
    assert [epoch.keys() for epoch in runs.epochs(stopped)] == [
        e.keys() for e in runs.epochs(Path("finished"))
    ]
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == [str(STOPPED_AT), "9"]


def test_a_run_of_an_own_model_resumes_from_the_prepared_data(monkeypatch, capsys):
    monkeypatch.setattr(prepared, "write", lambda *_: pytest.fail("The data was prepared again."))
    expected = runs.logits(Path("own_model"))
    Path("own_model/results.json").unlink()
    assert "Resuming from step 12" in printed(capsys, "train", *PHOTOS, "--workdir=own_model")[1]
    np.testing.assert_allclose(runs.logits(Path("own_model")), expected, atol=1e-5)


def test_a_sweep_finds_its_runs(capsys):
    flags = ["--config=configs/digits.py", "--methods=erm", "--seeds=0,1", "--workdir=grid", "--json"]
    found = json.loads(printed(capsys, "sweep", *flags, *DIGITS, "--dry-run")[0])
    assert [cell["state"] for cell in found] == ["finished"] * 2


def test_public_names_and_config_keys_remain(recorded):
    for name, parameters in recorded["parameters"].items():
        value = getattr(mitjax, name)
        found = list(inspect.signature(value).parameters) if callable(value) else []
        assert [each for each in found if each in parameters] == parameters, name
    assert flatten(mitjax.default_config()).items() >= flatten(ConfigDict(recorded["config"])).items()


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_flags_remain(command, recorded, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mitjax", command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("mitjax", run_name="__main__")
    assert set(re.findall(r"--[a-z][a-z-]+\b", capsys.readouterr().out)) >= set(recorded["flags"][command])


@pytest.mark.parametrize("script", ["own_loop.py", "new_method.py"])
def test_the_released_examples_learn(script):
    done = subprocess.run([sys.executable, f"examples/{script}"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy +([\d.]+)%", done.stdout, re.IGNORECASE)[1]) > 85
