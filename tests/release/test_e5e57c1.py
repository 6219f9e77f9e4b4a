"""What the release e5e57c1 stored still opens, and what it offered still works."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.release.make_e5e57c1 import DIGITS, PHOTOS, PRINTED, STOPPED_AT
from tests.release.stored import assert_still_holds, assert_the_surface_remains, parse, printed, unpack
from tests.training import runs


@pytest.fixture(autouse=True)
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack("e5e57c1", tmp_path)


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


def test_a_run_of_an_own_model_resumes(capsys):
    expected = runs.logits(Path("own_model"))
    Path("own_model/results.json").unlink()
    assert "Resuming from step 12" in printed(capsys, "train", *PHOTOS, "--workdir=own_model")[1]
    np.testing.assert_allclose(runs.logits(Path("own_model")), expected, atol=1e-5)


def test_a_sweep_finds_its_runs(capsys):
    flags = ["--config=configs/digits.py", "--methods=erm", "--seeds=0,1", "--workdir=grid", "--json"]
    found = json.loads(printed(capsys, "sweep", *flags, *DIGITS, "--dry-run")[0])
    assert [cell["state"] for cell in found] == ["finished"] * 2


def test_names_keys_and_flags_remain(recorded, capsys):
    assert_the_surface_remains(recorded, capsys)


@pytest.mark.parametrize("script", ["own_loop.py", "new_method.py"])
def test_the_released_examples_learn(script):
    done = subprocess.run([sys.executable, f"examples/{script}"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy +([\d.]+)%", done.stdout, re.IGNORECASE)[1]) > 85
