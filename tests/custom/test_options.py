"""Options of presets and of users' models, and users' presets that have a rival's name."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from ml_collections import ConfigDict

import mitjax
from mitjax.config.defaults import flatten
from mitjax.config.loader import FlagText
from mitjax.config.options import Option, options_of
from mitjax.errors import UserError
from mitjax.methods import presets
from mitjax.runs.final_config import checked
from mitjax.runs.identity import default_workdir
from tests.custom.samples import run_command
from tests.training import runs

MINE = """
import mitjax
from flax import nnx

class Net(nnx.Module):
    def __init__(
        self, num_classes, rngs, hidden=(4,), gain: float = 1, norm="layer", cap: float | None = 9.0,
        spare=None, width=32, act=nnx.tanh,
    ):
        sizes = [3, *hidden, num_classes]
        self.stages = nnx.List([nnx.Linear(*each, rngs=rngs) for each in zip(sizes, sizes[1:])])
        self.stages.append(lambda x: gain * x[:, 4, 4])

def constant(setting):
    def loss(stages, pairs, _):
        return 0 * mitjax.forward(stages, pairs.a).sum() + setting.level
    return mitjax.Method(mitjax.random_partners, loss)

mitjax.register_preset("constant", constant, level=1.0, sizes=[1, 2], on=False)

def get_config(preset="constant"):
    config = mitjax.default_config(preset)
    config.model.function, config.model.hidden = "mine.py:Net", (5,)
    config.num_epochs, config.batch_size, config.data.train_limit = 1, 32, 64
    return config
"""


@pytest.fixture(autouse=True)
def _own_folder_and_presets(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    yield
    presets.PRESETS.clear()
    presets.PRESETS.update(presets.BUILT_IN_PRESETS)


def settled(spec="mine.py", flags=None):
    return checked(mitjax.load_config(spec, flags))


def sweep(capsys, *flags):
    status, cells, said = run_command(capsys, "sweep", "--workdir=grid", "--dry-run", "--json", *flags)
    assert status == 0, said
    return {Path(cell["run"]).parent.name: cell["state"] for cell in cells}


def test_options_reach_the_method_and_the_model_and_come_back():
    config = mitjax.load_config("mine.py", {"model.gain": "0.5"})
    config.method.level, config.model.hidden = 7, [3, 6]
    run = mitjax.train(config)
    stored = json.loads((run.path / "config.json").read_text())
    assert options_of(stored, "method") == {"level": 7.0, "sizes": (1, 2), "on": False}
    assert options_of(stored, "model") == {"gain": 0.5, "hidden": (3, 6)}
    assert runs.epochs(run.path)[0]["train_loss"] == 7

    with pytest.raises(UserError, match=r"model.gain: 0.5 there, not set here"):
        mitjax.train(mitjax.load_config("mine.py", {"method.level": 7, "model.hidden": "3,6"}), run.path)
    Path("mine.py").unlink()
    del presets.PRESETS["constant"]
    mitjax.evaluate([run.path], save="again")
    with np.load("again/test.npz") as again, np.load(run.path / "logits.npz") as first:
        np.testing.assert_allclose(again["test_logits"], first["test_logits"], atol=1e-5)


def test_an_edit_means_the_same_as_a_flag():
    edited = mitjax.load_config("configs/digits.py:erm", {"method.gamma": "5"})
    edited.method.gamma = 1
    edited.method.gamma = np.float32(2.5)
    edited.method.name = "focal"
    expected = flatten(settled("configs/digits.py:focal", {"method.gamma": "2.5"}))
    assert expected["method.gamma"] == 2.5
    for same in (copy.deepcopy(edited), pickle.loads(pickle.dumps(edited)), checked(edited)):
        assert flatten(checked(same)) == expected


@pytest.mark.parametrize("kind", [dict, ConfigDict])
def test_a_whole_group_can_be_replaced(kind):
    config = mitjax.load_config("configs/digits.py")
    config.method = kind({"name": "focal", "gamma": 1})
    assert checked(config).method.gamma == 1


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model.hidden", "(8, 16)", (8, 16)),
        ("model.hidden", "8", (8,)),
        ("model.gain", "2", 2.0),
        ("model.norm", "none", "none"),
        ("model.norm", "007", "007"),
        ("model.cap", "None", None),
        ("model.spare", "3", 3),
        ("model.spare", "1,2.5", (1, 2.5)),
        ("model.spare", "a b", "a b"),
        ("method.on", "yes", True),
        ("method.level", "None", 1.0),
    ],
)
def test_flags_are_read_by_the_options_type(key, text, value):
    config = settled(flags={key: text})
    assert repr(config[key]) == repr(checked(config)[key]) == repr(value)


_SINGLE = [st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text("ab1")]


@hypothesis.given(st.one_of(*_SINGLE, *(st.lists(each, min_size=1).map(tuple) for each in _SINGLE[:3])))
def test_a_value_survives_a_flag_and_json(value):
    option = Option.like(value)
    for given in (FlagText(value), json.loads(json.dumps(value))):
        assert repr(option.checked("key", given)) == repr(value)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.hiden", 3, "Did you mean 'model.hidden'"),
        ("model.act", "relu", "Unknown config key"),
        ("model.num_classes", 3, "Unknown config key"),
        ("model.hidden", (1.5,), "each value is a whole number"),
        ("model.gain", True, "a finite number"),
        ("model.gain", "2", "a finite number"),
        ("model.norm", 3, "text"),
        ("method.levle", 3, "Did you mean 'method.level'"),
        ("method.on", 1, "true or false"),
    ],
)
def test_mistakes_in_python(key, value, message):
    config = mitjax.load_config("mine.py")
    config.update_from_flattened_dict({key: value})
    with pytest.raises(UserError, match=message):
        mitjax.train(config)


@pytest.mark.parametrize(
    "options", [{"labels": 1}, {"origin": "me"}, {"items": 2}, {"f": print}, {"x": np.inf}]
)
def test_options_that_cannot_be_declared(options):
    with pytest.raises(UserError, match="cannot"):
        mitjax.register_preset("mine", print, **options)


def test_only_a_changed_option_moves_a_run():
    def folder(**flags):
        return default_workdir(settled(flags={f"model.{k}": v for k, v in flags.items()}).to_dict())

    assert folder() == folder(gain="1.0") == folder(norm="None")
    assert len({folder(), folder(gain=2), folder(cap=None), folder(spare=False)}) == 4


def test_a_parameter_named_width_is_not_passed_over_in_silence(capsys):
    checked(settled())
    assert not capsys.readouterr().err
    checked(settled(flags={"model.width": 8}))
    assert capsys.readouterr().err.count("Rename that parameter") == 1


def test_sweeps_vary_options(capsys):
    cells = sweep(capsys, "--config=configs/digits.py", "--methods=all", "--vary", "method.gamma=2,3")
    assert len(cells) == 18
    assert list(cells)[-5:] == ["cutmix", "manifold_mixup", "regmixup", "focal,method.gamma=2.0", "focal"]
    cells = sweep(capsys, "--config=mine.py:erm", "--vary", "model.hidden=4,5,(6,7)")
    assert list(cells) == ["erm,model.hidden=default", "erm", "erm,model.hidden=6_7"]


def test_a_users_preset_wins_over_a_rival_and_their_runs_stay_apart(capsys):
    def store(config):
        (folder := Path("grid/digits/resnet18/cutmix/seed0")).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"format_version": 1} | config))

    def state():
        return sweep(capsys, "--config=configs/digits.py:cutmix")["cutmix"]

    ours = settled("configs/digits.py:cutmix").to_dict()
    released = ours | {"method": {"name": "cutmix", "alpha": 1.0, "margin": None, "smoothing": None}}
    store(released)
    assert state() == "blocked"

    mitjax.register_preset("cutmix", print, alpha=1.0)
    assert presets.find_preset("cutmix").build is print
    assert state() == "unfinished"
    shutil.copytree("grid/digits/resnet18/cutmix/seed0", default_workdir(released))
    assert default_workdir(settled("configs/digits.py:cutmix").to_dict()) == default_workdir(released)

    mitjax.register_preset("cutmix", print, alpha=1.0, probability=0.5)
    store(ours)
    assert state() == "blocked"
