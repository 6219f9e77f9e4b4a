"""`mitjax.train` and `mitjax.load_config`, on a small network that compiles quickly."""

import asyncio
import concurrent.futures
import copy
import ctypes
import json
import signal
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import mitjax
from mitjax import __main__ as commands
from mitjax.calibration import metrics
from mitjax.config.defaults import flatten
from mitjax.data.splits import Dataset
from mitjax.models.catalogue import NETWORKS
from mitjax.models.family import Family
from mitjax.runs.final_config import checked
from mitjax.training import optimizers
from tests.custom.samples import noise
from tests.training import runs


class Linear(nnx.Module):
    def __init__(self, num_classes, dtype, seed):
        self.layer = nnx.Linear(192, num_classes, rngs=nnx.Rngs(seed))

    def __call__(self, x):
        return self.layer(x.reshape(len(x), -1))


class Linears(Family):
    def build(self, keys, num_classes, *, dtype, seed):
        return Linear(num_classes, dtype, seed)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(NETWORKS, "linear", Linears())
    config = mitjax.load_config("configs/digits.py:erm")
    config.model.name, config.num_epochs = "linear", 3
    return config


def test_a_run_is_trained_opened_again_and_used(config):
    before, lines = flatten(config), []
    run = mitjax.train(config, on_epoch=lines.append)
    assert flatten(config) == before
    assert run.path.parent == Path("runs").absolute()
    assert run.results == json.loads((run.path / "results.json").read_text())
    assert lines == [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]

    files = runs.snapshot(run.path)
    again, loaded, images = (
        mitjax.train(config, on_epoch=pytest.fail),
        mitjax.load_run(run.path),
        noise(0, (3, 8, 8, 3)),
    )
    assert type(again) is type(loaded) and again.results == loaded.results == run.results
    assert runs.snapshot(run.path) == files
    np.testing.assert_allclose(
        run(images), jax.nn.softmax(loaded.logits(images) / run.temperature), atol=1e-6
    )


def test_a_config_built_in_python_gets_its_presets_values(config, capsys):
    smooth = mitjax.default_config("label_smoothing")
    smooth.model.name, smooth.num_epochs, smooth.data.cache_dir = "linear", 1, Path("cache")
    run = mitjax.train(smooth, Path("try[1]"))
    # No predictions can get below the entropy of labels smoothed by 0.1.
    assert runs.epochs(run.path)[0]["train_loss"] > 0.5
    assert json.loads((run.path / "config.json").read_text())["method"]["smoothing"] == 0.1
    flags = [
        "--config.model.name=linear",
        "--config.num_epochs=1",
        "--config.batch_size=128",
        "--workdir=try[1]",
    ]
    flags += ["--config.model.width=64", "--config.learning_rate=0.1"]
    assert commands.main(["train", "--config=configs/digits.py:label_smoothing", *flags]) == 0
    assert "is finished" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spec", "edits"),
    [
        ("configs/digits.py:mit_a", {"method.name": "mixup_0.1"}),
        ("configs/cifar100.py", {"model.pretrained": "some/weights"}),
        ("configs/digits.py", {"model.pretrained": "some/weights", "model.width": 8}),
        ("configs/tinyimagenet_pretrained.py", {"model.name": "resnet152"}),
    ],
)
def test_an_edit_means_the_same_as_a_flag(spec, edits):
    edited = mitjax.load_config(spec)
    edited.update_from_flattened_dict(edits)
    expected = flatten(checked(mitjax.load_config(spec, edits)))
    assert flatten(checked(copy.deepcopy(edited))) == flatten(checked(checked(edited))) == expected


def test_it_works_in_a_thread_and_in_a_notebooks_event_loop(config):
    async def cell():
        return mitjax.train(config, "notebook")

    with concurrent.futures.ThreadPoolExecutor() as threads:
        pair = list(threads.map(mitjax.train, [config] * 2, ["first", "second"]))
    for run in pair:
        runs.assert_identical(run.path, asyncio.run(cell()).path)


@pytest.mark.parametrize(
    "stop", [lambda: signal.raise_signal(signal.SIGINT), lambda: 1 / 0], ids=["ctrl-c", "raise"]
)
def test_a_stopped_run_is_saved_and_leaves_the_process_as_it_was(stop, config, monkeypatch):
    def settings():
        return [signal.getsignal(number) for number in signal.valid_signals()], dict(jax.config.values)

    # A shell's background job starts with Ctrl-C ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, real=ctypes.CDLL, **k: real(name, **k) if name else pytest.fail("libc")
    )
    before, lines = settings(), []
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        mitjax.train(config, "stopped", on_epoch=lambda _: stop())
    assert settings() == before
    signal.signal(signal.SIGINT, previous)
    resumed = mitjax.train(config, "stopped", on_epoch=lines.append)
    assert [line["epoch"] for line in lines] == [2, 3]
    runs.assert_identical(resumed.path, mitjax.train(config, "whole").path)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"num_epochs": -1}, "0 or more"),
        ({"method.name": "mit-a"}, "Did you mean 'mit_a'"),
        ({"optimizer": "sdg"}, "Did you mean 'sgd'"),
        ({"data.path": 3}, "type path"),
    ],
)
def test_mistakes_raise(edits, message, config):
    config.update_from_flattened_dict(edits)
    with pytest.raises(ValueError, match=message):
        mitjax.train(config)
    with pytest.raises(ValueError, match="load_config"):
        mitjax.train("configs/digits.py")
    assert not list(Path().iterdir())


def test_an_optimiser_a_metric_and_a_set_cost_a_row_each(config, monkeypatch, capsys):
    error = metrics.Metric(
        "Error rate", lambda rows: 1 - rows.mean(rows.correct), metrics.Unit.RATE, metrics.Better.LOWER
    )
    monkeypatch.setitem(metrics.METRICS, "error", error)
    monkeypatch.setitem(optimizers.OPTIMIZERS, "adamw", optimizers.Optimizer(optax.adamw, ("weight_decay",)))
    monkeypatch.setattr(
        Dataset, "held_out", property(lambda d: {"val": d.val, "test": d.test, "seen": d.train})
    )
    config.optimizer, config.learning_rate = "adamw", 0.01
    run = mitjax.train(config, "grid/trained")
    assert run.results["calibrated_error"] == pytest.approx(1 - run.results["accuracy"])
    with np.load(run.path / "logits.npz") as saved:
        assert saved["seen_logits"].shape == (run.results["n_train"], 10)

    monkeypatch.setattr(optimizers, "OPTIMIZERS", {})
    assert mitjax.load_run(run.path)(noise(0)).shape == (10,)

    with np.load(run.path / "logits.npz") as saved:
        always_wrong = {**saved, "test_logits": -np.eye(10)[saved["test_labels"]]}
    assert mitjax.compare_models(always_wrong, run.path)["calibrated_error"]["verdict"] == "B"
    for command in (["report", "grid"], ["calibrate", "grid/trained"]):
        assert commands.main(command) == 0
        assert "Error rate" in capsys.readouterr().out


def test_a_resnet_learns(tmp_path):
    config = mitjax.load_config("configs/digits.py:mit_a", {"model.width": 8, "num_epochs": 5})
    # Chance is 10%. Seeds 0 to 4 reach 93% or more.
    assert mitjax.train(config, tmp_path).results["accuracy"] > 0.7
