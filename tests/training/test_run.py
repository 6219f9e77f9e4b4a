"""The real loop on a tiny model."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mitjax import console, main
from mitjax.errors import Interrupted, RunError, UserError
from mitjax.reporting import findings, renderers
from mitjax.runs import folder_lock
from mitjax.runs.folder import RunFolder
from mitjax.training import loop
from mitjax.training.optimizers import make_schedule
from tests.training import runs


@pytest.fixture
def unfinished(undisturbed, tmp_path):
    """A copy that was killed before its results, with checkpoints of steps 20 and 24."""
    workdir = shutil.copytree(undisturbed, tmp_path / "moved")
    for name in ("results.json", "logits.npz"):
        (workdir / name).unlink()
    return workdir


def test_the_folder(undisturbed):
    results = json.loads((undisturbed / "results.json").read_text())
    expected = {
        "format_version": 1,
        "dataset": "digits",
        "backbone": "resnet18",
        "method": "mit_a",
        "seed": 0,
    }
    assert results.items() >= (expected | {"n_train": 260, "n_val": 21, "n_test": 37}).items()
    with np.load(undisturbed / "logits.npz") as saved:
        assert saved["class_names"].tolist() == list("0123456789")
        assert results["accuracy"] == np.mean(saved["test_logits"].argmax(1) == saved["test_labels"])
    epochs = runs.epochs(undisturbed)
    assert [(epoch["epoch"], epoch["step"]) for epoch in epochs] == [(1, 8), (2, 16), (3, 24)]
    events = EventAccumulator(str(undisturbed)).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([epoch["train_loss"] for epoch in epochs])
    assert sorted(path.name for path in (undisturbed / "checkpoints").iterdir()) == ["20", "24"]
    with Image.open(undisturbed / "reliability.png") as picture:
        assert picture.format == "PNG"


def test_a_finished_run_prints_its_results_again(undisturbed, capsys):
    before = runs.snapshot(undisturbed)
    assert main.main(runs.flags(undisturbed, changes={"checkpoint_every_steps": 99})) == 0
    assert (
        f"{json.loads((undisturbed / 'results.json').read_text())['accuracy']:.2%}" in capsys.readouterr().out
    )
    assert runs.snapshot(undisturbed) == before


def test_kill_9_during_a_save_changes_nothing(undisturbed, tmp_path):
    command = runs.flags(tmp_path, changes={"checkpoint_every_steps": 1})
    with runs.started(command) as (process,):
        runs.wait_for(tmp_path / "checkpoints" / "10", [process])
        runs.wait_for_a_save(tmp_path, [process])
        process.kill()
    assert not (tmp_path / "results.json").exists()
    runs.train(tmp_path)
    runs.assert_identical(tmp_path, undisturbed)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(number, undisturbed, tmp_path, monkeypatch):
    after_call, previous = loop.Loop._after_call, signal.getsignal(number)
    calls = iter(range(1, 100))

    def signalled_in_step_11(*arguments):
        if next(calls) == 11:
            signal.raise_signal(number)
        after_call(*arguments)

    monkeypatch.setattr(loop.Loop, "_after_call", signalled_in_step_11)
    with pytest.raises(Interrupted, match="saved at step 11 of 24"):
        runs.train(tmp_path)
    assert signal.getsignal(number) == previous
    runs.train(tmp_path)
    runs.assert_identical(tmp_path, undisturbed)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(unfinished, undisturbed, capsys):
    largest = max((unfinished / "checkpoints" / "24").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    runs.train(unfinished)
    messages = capsys.readouterr().err
    assert "24 is damaged" in messages
    assert "Resuming from step 20" in messages
    runs.assert_identical(unfinished, undisturbed)


def test_without_an_intact_checkpoint_nothing_is_overwritten(unfinished):
    shutil.rmtree(unfinished / "checkpoints" / "24" / "state")
    (unfinished / "checkpoints" / "20" / "progress.json").write_text("{")
    before = runs.snapshot(unfinished)
    with pytest.raises(UserError, match="No checkpoint"):
        runs.train(unfinished)
    assert runs.snapshot(unfinished) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed: 0 there, 1 here"),
        ({"data.test_limit": None}, "data.test_limit: 37 there"),
        ({"dtype": "bfloat16"}, "dtype: float32 there"),
    ],
)
def test_another_run_is_refused_and_untouched(changes, message, unfinished):
    before = runs.snapshot(unfinished)
    with pytest.raises(UserError, match=message):
        runs.train(unfinished, changes=changes)
    assert runs.snapshot(unfinished) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"data_summary": {"fingerprint": "x"}}, "the data"), ({"format_version": 2}, "Upgrade")],
)
def test_other_data_and_newer_formats_are_refused(edit, message, unfinished):
    config = unfinished / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises(UserError, match=message):
        runs.train(unfinished)


def test_a_folder_of_other_work_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match=r"holds metrics\.jsonl"):
        runs.train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


def test_a_locked_folder_is_refused_and_untouched(unfinished):
    before = runs.snapshot(unfinished)
    with folder_lock.exclusive(RunFolder(unfinished)), pytest.raises(UserError, match="in use"):
        runs.train(unfinished)
    assert runs.snapshot(unfinished) == before


def test_a_resumed_run_keeps_its_dtype(unfinished, undisturbed, monkeypatch):
    monkeypatch.setattr(runs.Devices, "default_dtype", lambda _: "bfloat16")
    assert runs.train(unfinished)["dtype"] == "float32"
    runs.assert_identical(unfinished, undisturbed)


def test_a_full_disk_keeps_the_last_checkpoint(unfinished):
    """A limit on the size of files makes real writes fail, as a full disk does."""
    shutil.rmtree(unfinished / "checkpoints" / "24")
    limited = ["bash", "-c", 'ulimit -f 20; exec "$@"', "-", sys.executable, "-m", "mitjax.main"]
    # A compilation that the cache cannot hold whole would leave a broken entry for other tests.
    environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9"}
    ended = subprocess.run(
        [*limited, *runs.flags(unfinished)], capture_output=True, text=True, env=environment
    )
    assert ended.returncode == 1
    assert re.search(r"disk is full.*of step 20, is kept", ended.stderr)
    assert "Traceback" not in ended.stderr
    assert [path.name for path in (unfinished / "checkpoints").iterdir()] == ["20"]


def test_progress_survives_the_loss_of_standard_error(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as gone:
        monkeypatch.setattr(sys, "stderr", gone)
        with console.progress_bar(total=2) as bar:
            console.note("unheard")
            bar.update()
            bar.refresh()
    assert bar.n == 1


def test_divergence_keeps_the_last_checkpoint(tmp_path):
    changes = {"learning_rate": 1e6, "checkpoint_every_steps": 1, "dtype": "bfloat16"}
    with pytest.raises(RunError, match=r"not finite.*last good checkpoint"):
        runs.train(tmp_path, "erm", changes)
    assert list((tmp_path / "checkpoints").iterdir())
    assert not (tmp_path / "results.json").exists()


def test_zero_epochs_only_evaluate_into_a_folder_named_for_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main.main([*runs.flags(None, changes={"num_epochs": 0, "data.val_size": 0}), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["steps"], results["n_test"], results["temperature"]) == (0, 37, None)
    (workdir,) = tmp_path.glob("runs/digits-resnet18-mit_a-seed0-*")
    assert runs.epochs(workdir) == []

    assert results["verdict"] is None
    assert "last layer is random" in results["warnings"][0]
    assert "calibrated" not in renderers.terminal(findings.of_run(results))


@pytest.mark.usefixtures("undisturbed")
def test_the_step_the_draws_and_the_evaluation_compile_once_each(tmp_path, caplog):
    with jax.log_compiles():
        runs.train(tmp_path, changes={"seed": 1})
    assert len([message for message in caplog.messages if message.startswith("Compiling jit(_fun)")]) == 3


def test_the_schedule_is_the_papers_and_scales():
    config = runs.tiny_config(changes={"learning_rate": 0.1})
    for steps in (350 * 351, 7):
        schedule, first, second = make_schedule(config, steps), steps * 3 // 7, steps * 5 // 7
        rates = [schedule(step) for step in (0, first - 1, first, second - 1, second)]
        assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])
