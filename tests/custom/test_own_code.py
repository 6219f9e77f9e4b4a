"""A user's method or optimiser is known by its code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import mitjax
from mitjax.runs.final_config import checked
from mitjax.runs.identity import default_workdir
from tests.custom.samples import run_command

HELPERS = """
def shifted(x):
    return x + 0.0

def unused():
    return 1
"""
MINE = '''
import functools

import jax
import numpy as np
import optax

import mitjax
import own_helpers

SCALE, WEIGHTS, NAMES, CALLS = 1.0, np.ones(10), {"a", "b", "c"}, []
CLIP = optax.clip(5.0)
EPOCHS = 1

class Penalty:
    def of(self, logits):
        return 0.0 * logits.sum()

@jax.jit
def squashed(x, power=1):
    return x**power * SCALE

def build(setting):
    """A method."""
    def loss(stages, pairs, _):
        CALLS.append(len(NAMES))
        logits = own_helpers.shifted(squashed(mitjax.forward(stages, pairs.a))) * WEIGHTS
        return mitjax.cross_entropy(logits, pairs.ya) + Penalty().of(logits)  # plain

    return mitjax.Method(mitjax.random_partners, loss)

def descent(rate, momentum):
    return optax.chain(CLIP, optax.sgd(rate, momentum))

mitjax.register_preset("mine", build)
mitjax.register_optimizer("descent", functools.partial(descent, momentum=0.5))

def get_config(preset="mine"):
    config = mitjax.default_config(preset)
    config.model.function, config.optimizer = "net.py:build", "descent"
    config.num_epochs, config.batch_size, config.data.train_limit = EPOCHS, 32, 64
    return config
'''
NET = """
from flax import nnx

def build(num_classes, rngs):
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.Linear(192, num_classes, rngs=rngs))
"""
LOSS = "pairs.ya)", "pairs.yb)"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in {"mine.py": MINE, "own_helpers.py": HELPERS, "net.py": NET}.items():
        Path(name).write_text(text)
    sys.modules.pop("own_helpers", None)


def edit(old, new):
    (file,) = [file for file in map(Path, ("mine.py", "own_helpers.py")) if old in file.read_text()]
    file.write_text(file.read_text().replace(old, new))
    sys.modules.pop("own_helpers", None)


def fingerprints():
    config = checked(mitjax.load_config("mine.py"))
    return [config.method.fingerprint, config.optimizer_fingerprint]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (*LOSS, [True, False]),
        ("= 1.0,", "= 2.0,", [True, False]),
        ("np.ones(10)", "np.arange(10.0)", [True, False]),
        ("power=1", "power=3", [True, False]),
        ("0.0 * logits", "0.1 * logits", [True, False]),
        ("x + 0.0", "x - 0.0", [True, False]),
        ("clip(5.0)", "clip(1.0)", [False, True]),
        ("momentum=0.5", "momentum=0.6", [False, True]),
        ("optax.sgd", "optax.adam", [False, True]),
        ("# plain", "\n\n        # a longer comment", [False, False]),
        ("A method.", "My method.", [False, False]),
        ("EPOCHS = 1", "EPOCHS = 20", [False, False]),
        ("return 1\n", "return 22\n", [False, False]),
    ],
)
def test_only_what_the_code_uses_counts(old, new, changed):
    before = fingerprints()
    edit(old, new)
    assert [one != other for one, other in zip(before, fingerprints(), strict=True)] == changed


def test_another_process_finds_the_same_fingerprints():
    code = "import mitjax, mitjax.runs.final_config as f; c = f.checked(mitjax.load_config('mine.py'))"
    code += "; print(c.method.fingerprint, c.optimizer_fingerprint)"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert found.decode().split() == fingerprints()


def test_a_sweep_keeps_old_and_new_code_apart(capsys):
    def sweep(*flags):
        status, cells, notes = run_command(
            capsys, "sweep", "--config=mine.py", "--workdir=grid", "--json", *flags
        )
        assert status == 0, notes
        return [(cell["run"], cell["state"]) for cell in cells]

    old = sweep("--seeds=0,1")
    edit(*LOSS)
    ((folder, state),) = sweep("--seeds=2", "--dry-run")
    assert (Path(folder).parent.name.partition("=")[0], state) == ("mine,code", "new")
    with pytest.raises(ValueError, match="the code of your method"):
        mitjax.train(mitjax.load_config("mine.py"), old[0][0])
    edit(*LOSS[::-1])
    assert sweep("--seeds=0,1", "--dry-run") == old


def test_a_run_without_a_record_of_its_code_is_found_until_the_next_edit(capsys):
    run = mitjax.train(mitjax.load_config("mine.py"))
    stored = json.loads((run.path / "config.json").read_text())
    del stored["optimizer_fingerprint"], stored["method"]["fingerprint"]
    (run.path / "config.json").write_text(json.dumps(stored))
    released = run.path.rename(Path(default_workdir(stored | {"dtype": None})).absolute())
    assert mitjax.train(mitjax.load_config("mine.py")).path == released != run.path
    assert "kept no record of the code" in capsys.readouterr().err
    edit(*LOSS)
    with pytest.raises(ValueError, match="the code of your method"):
        mitjax.train(mitjax.load_config("mine.py"), released)
    assert mitjax.train(mitjax.load_config("mine.py")).results["nll"] != run.results["nll"]
