import json
import os
import shutil
import tempfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from ml_collections import ConfigDict

from mitjax import buckets
from mitjax.errors import RunError, UserError
from mitjax.training import checkpoint_format, optimizers, step
from mitjax.training.checkpoint_format import Progress
from mitjax.training.checkpoints import Checkpoints
from tests.training import runs

TRANSFORMATIONS = {
    "sgd": lambda rate: optimizers.sgd(rate, 0.9, 0.1),
    "adamw": lambda rate: optax.adamw(rate, mu_dtype=jnp.bfloat16),
    "average": lambda rate: optax.chain(optax.sgd(rate), optax.ema(0.5)),
    "random key": lambda rate: optax.noisy_sgd(rate, key=jax.random.key(0)),
    "nested": lambda rate: optax.MultiSteps(
        optax.inject_hyperparams(optax.adam)(rate), 2
    ).gradient_transformation(),
    "masked": lambda rate: optax.masked(
        optax.adafactor(rate), lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    ),
}


def start(optimizer=None):
    _, weights = step.split_model(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    return step.initial_state(weights, optimizer or optax.sgd(0.1, 0.9), seed=0)


def save(folder, *steps):
    for each in steps:
        Checkpoints(folder).save(start(), Progress(each))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_any_optax_state_resumes_to_the_same_bits(name, tmp_path, monkeypatch):
    monkeypatch.setitem(optimizers.OPTIMIZERS, name, optimizers.Optimizer(TRANSFORMATIONS[name]))
    optimizer = optimizers.make_optimizer(ConfigDict({"optimizer": name}), optax.linear_schedule(1.0, 0.1, 9))

    @jax.jit
    def three_steps(state):
        for _ in range(3):
            updates, inner = optimizer.update(
                jax.tree.map(jnp.cos, state.params), state.optimizer, state.params
            )
            state = state._replace(params=optax.apply_updates(state.params, updates), optimizer=inner)
        return state

    halfway = three_steps(start(optimizer))
    Checkpoints(tmp_path).save(halfway, Progress(3))
    restored, progress = Checkpoints(tmp_path).restore_newest(start(optimizer))
    assert progress.step == 3
    chex.assert_trees_all_equal(three_steps(restored), three_steps(halfway))
    chex.assert_trees_all_equal(Checkpoints(tmp_path).restore(3, start().weights)[0], halfway.weights)


@pytest.mark.parametrize(
    "name", ["try[1]", "x=[1,2] é#?%20*", "a|b\\c", "a.__lock", "a.orbax-checkpoint-tmp-1"]
)
def test_any_path_works(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch[1]"))
    save(tmp_path / name / "checkpoints", 1, 2, 10)
    assert names(tmp_path / name / "checkpoints") == ["10", "2"]
    moved = shutil.move(tmp_path / name, tmp_path / "plain")
    chex.assert_trees_all_equal(Checkpoints(moved / "checkpoints").restore(10, start())[0], start())


def test_a_save_that_does_not_read_back_does_not_count(tmp_path, monkeypatch):
    save(tmp_path, 1)
    write = checkpoint_format._write_arrays

    def lose_the_manifest(root, number, arrays):
        write(root, number, arrays)
        (root / str(number) / "state" / "manifest.ocdbt").unlink()

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "_write_arrays", lose_the_manifest)
        for number in (2, 3):
            with pytest.raises(OSError, match="did not read back"):
                save(tmp_path, number)
    assert Checkpoints(tmp_path).restore_newest(start())[1].step == 1


def test_what_a_killed_save_left_pushes_no_checkpoint_out(tmp_path):
    save(tmp_path, 1)
    for name in ("7", "8.orbax-checkpoint-tmp", ".incomplete", "notes"):
        (tmp_path / name / "state").mkdir(parents=True)
    assert Checkpoints(tmp_path).steps() == [1]
    save(tmp_path, 2)
    assert names(tmp_path) == ["1", "2", "notes"]


@pytest.mark.parametrize("failure", [PermissionError(13, "denied"), OSError(5, "I/O error")])
@pytest.mark.parametrize("where", ["checkpoints", "20"])
def test_a_failure_to_look_is_no_empty_folder(failure, where, tmp_path, monkeypatch):
    save(tmp_path / "checkpoints", 10, 20)
    before, names_in = runs.snapshot(tmp_path), buckets.names_in

    def failing(folder):
        if os.path.basename(folder.rstrip("/")) == where:  # noqa: PTH119
            raise failure
        return names_in(folder)

    monkeypatch.setattr(buckets, "names_in", failing)
    with pytest.raises(RunError, match="Could not list"):
        Checkpoints(tmp_path / "checkpoints").restore_newest(start())
    with pytest.raises(RunError, match="Could not list"):
        save(tmp_path / "checkpoints", 30)
    assert runs.snapshot(tmp_path) == before


def test_a_run_that_missed_its_checkpoints_does_not_delete_them(tmp_path):
    save(tmp_path, 10, 20)
    with pytest.raises(RunError, match="step 20"):
        save(tmp_path, 5)
    assert names(tmp_path) == ["10", "20"]


def test_the_format_has_a_version(tmp_path):
    save(tmp_path, 1)
    record = json.loads((file := tmp_path / "1" / "progress.json").read_text())
    assert record["format_version"] == 2
    file.write_text(json.dumps(record | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade"):
        Checkpoints(tmp_path).restore_newest(start())


def test_another_models_checkpoint_is_refused(tmp_path):
    save(tmp_path, 1)
    wider = jax.tree.map(lambda x: np.concatenate([x, x]), start().weights)
    for template in (wider, start(optax.adam(0.1))):
        with pytest.raises(UserError, match="not those of this model"):
            Checkpoints(tmp_path).restore(1, template)
