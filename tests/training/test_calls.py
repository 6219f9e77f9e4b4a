"""Many steps in one call, as on an accelerator. A CPU takes that path only on request."""

import json
import re
import shutil
import signal

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from mitjax.data.datasets import load_dataset
from mitjax.errors import Interrupted
from mitjax.runs.final_config import checked, derive_from_data
from mitjax.training import calls, feeding, step
from mitjax.training import trainer as trainers
from mitjax.training.devices import Devices
from mitjax.training.loop import Loop
from tests.training import runs
from tests.training.test_devices import TwoStages

# An epoch has 8 steps, and a checkpoint is due every 5. So calls end early, and at varying places.
GROUPED = {"steps_per_call": 4}


@pytest.fixture(scope="module", autouse=True)
def _smooth_network():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainers, "build_model", TwoStages)
        yield


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("grouped")
    runs.train(workdir, changes=GROUPED, devices=2)
    return workdir


def make_trainer(changes, devices=1):
    config = checked(runs.tiny_config("mit_a", changes))
    dataset = load_dataset(config.data)
    derive_from_data(config, dataset)
    return trainers.Trainer(config, dataset, Devices(jax.devices()[:devices]))


def checkpoints(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


@hypothesis.given(
    first=st.integers(0, 40),
    count=st.integers(0, 60),
    length=st.integers(1, 20),
    periods=st.lists(st.integers(1, 25), max_size=2),
)
def test_calls_cover_every_step_once_and_end_where_the_host_needs_the_state(first, count, length, periods):
    spans = list(calls.spans(first, first + count, length, periods))
    assert [number for span in spans for number in span] == list(range(first, first + count))
    assert all(0 < len(span) <= length for span in spans)
    assert not any(number % period == 0 for span in spans for number in span[1:] for period in periods)


def test_the_length_wastes_no_step_if_it_can():
    assert calls.choose_length(128, 350 * 351, [351]) == 117
    assert calls.choose_length(1, 24, [8]) == 1


def test_results_epochs_and_checkpoints_are_those_of_single_steps(grouped, tmp_path):
    runs.train(tmp_path, devices=2)
    np.testing.assert_allclose(runs.logits(grouped), runs.logits(tmp_path), atol=1e-5)
    for ours, single in zip(runs.epochs(grouped), runs.epochs(tmp_path), strict=True):
        assert ours == pytest.approx(single, rel=1e-4)
    assert checkpoints(grouped) == checkpoints(tmp_path)


def test_images_on_the_devices_give_the_same_run(grouped, tmp_path, monkeypatch):
    assert make_trainer(GROUPED).feeder.keeps_images
    monkeypatch.setattr(feeding, "SHARE_FOR_IMAGES", 0)
    assert not make_trainer(GROUPED).feeder.keeps_images
    runs.train(tmp_path, changes=GROUPED, devices=2)
    np.testing.assert_allclose(runs.logits(tmp_path), runs.logits(grouped), atol=1e-6)


def test_a_signal_saves_and_the_run_resumes_to_the_same_bits(grouped, tmp_path, monkeypatch):
    after_call = Loop._after_call

    def signalled(self, number, stop):
        signal.raise_signal(signal.SIGTERM)
        after_call(self, number, stop)

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match=r"saved at step [2-4] of 24"):
        patch.setattr(Loop, "_after_call", signalled)
        runs.train(tmp_path, changes=GROUPED, devices=2)
    runs.train(tmp_path, changes=GROUPED, devices=2)
    runs.assert_identical(tmp_path, grouped)


def test_a_run_resumes_with_another_length_and_fewer_validations(grouped, tmp_path):
    workdir = shutil.copytree(grouped, tmp_path / "run")
    (workdir / "results.json").unlink()
    shutil.rmtree(workdir / "checkpoints" / "24")
    runs.train(workdir, changes={"steps_per_call": 1, "validate_every_epochs": 2}, devices=2)
    np.testing.assert_allclose(runs.logits(workdir), runs.logits(grouped), atol=1e-5)


def test_skipped_validations_change_nothing_and_the_last_epoch_has_one(grouped, tmp_path):
    runs.train(tmp_path, changes=GROUPED | {"validate_every_epochs": 2}, devices=2)
    np.testing.assert_array_equal(runs.logits(tmp_path), runs.logits(grouped))
    first, *others = runs.epochs(tmp_path)
    assert first["val_accuracy"] is None and others == runs.epochs(grouped)[1:]
    assert json.loads((tmp_path / "results.json").read_text())["steps"] == 24


def test_lambdas_drawn_in_bulk_are_those_of_each_step(monkeypatch):
    methods = []
    make = calls.make_draw_table
    monkeypatch.setattr(calls, "make_draw_table", lambda method, _: make(methods.append(method) or method, 2))
    _, table = jax.jit(make_trainer({})._draw_table)(np.uint32(7), np.int32(32))
    one = jax.jit(lambda number: step.draw(methods[0], np.uint32(7), number))
    np.testing.assert_array_equal(table, [one(np.int32(32 + index)) for index in range(len(table))])


def test_votes_are_exchanged_only_after_the_steps():
    """Otherwise a CPU, in a program from the cache, now and then mixes the two exchanges up and aborts."""
    trainer = make_trainer(GROUPED, devices=2)
    _, inputs = next(trainer.feeder.inputs_from(0))
    state, seed, start, votes = trainer.devices.replicate(
        (trainer.bundles_of(trainer.take_initial_state()), np.uint32(0), np.int32(0), np.int32(calls.Votes()))
    )
    arguments = state, trainer.feeder.pixels, inputs, trainer.programs.draw(seed, start), votes
    program = trainer.programs.train.lower(*arguments).compile().as_text()
    after_the_loop, exchanges = set(), set()
    for name, operation in re.findall(r"(%\S+) = (.*)", program.partition("\nENTRY")[2]):
        if " while(" in operation or after_the_loop.intersection(re.findall(r"%[\w.-]+", operation)):
            after_the_loop.add(name)
        if " all-reduce(" in operation:
            exchanges.add(name)
    assert exchanges and exchanges <= after_the_loop


def test_a_gpus_step_has_no_loop_and_no_call_to_the_host():
    trainer = make_trainer({})
    table = jax.eval_shape(trainer._draw_table, np.uint32(0), np.int32(0))
    state = trainer.bundles_of(trainer.take_initial_state())
    arguments = state, None, trainer.feeder.inputs_of_one_device(), table, np.int32(calls.Votes())
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), arguments)
    program = jax.jit(trainer.programs.train).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.convolution" in program
    assert "stablehlo.while" not in program and "callback" not in program
