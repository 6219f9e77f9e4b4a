"""A frozen body runs once, and that gives the model which running it at every step gives."""

import dataclasses

import jax
import numpy as np
import pytest

from mitjax.config.loader import load_config
from mitjax.data.datasets import load_dataset
from mitjax.planning import plans
from mitjax.planning.programs import Target
from mitjax.runs.experiment import run_experiment
from mitjax.runs.final_config import derive_from_data
from mitjax.runs.trained import open_run
from mitjax.training import trainer as trainers
from mitjax.training.devices import Devices
from mitjax.training.process import Hooks
from tests.training import runs

OWN_MODEL = """
import jax
from flax import nnx

class Net(nnx.Module):
    def __init__(self, num_classes, rngs, noise=0.0):
        self.first, self.norm = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.drop, self.fc = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(256, num_classes, rngs=rngs)
        self.noise, self.rngs = noise, rngs.fork()

    def body(self, x):
        x = self.first(x)
        return x + self.noise * jax.random.normal(self.rngs(), x.shape) if self.noise else x

    @property
    def stages(self):
        return [self.body, lambda x: self.fc(self.drop(self.norm(x)).reshape(len(x), -1))]
"""
FROZEN = {"model.freeze": True, "data.flip": False, "data.crop_padding": 0, "num_epochs": 2}
FROZEN |= {"data.train_limit": 64, "learning_rate": 0.05, "checkpoint_every_steps": 0}
VIT = {"model.name": "dinov2", "model.width": 8, "model.transformer": "depth=1,heads=2,patch=4"}


@pytest.fixture
def own_model(tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODEL)
    return {"model.function": f"{tmp_path}/net.py:Net"}


def train(workdir, changes, preset="erm", on_epoch=None):
    """Returns the run's trainer."""
    made = []

    def make(*arguments, **options):
        made.append(trainers.Trainer(*arguments, **options))
        return made[0]

    run_experiment(runs.tiny_config(preset, FROZEN | changes), workdir, Hooks(on_epoch=on_epoch), None, make)
    return made[0]


@pytest.mark.parametrize("network", ["resnet", "dinov2", "own"])
def test_it_gives_the_model_of_the_plain_path(network, own_model, tmp_path, monkeypatch):
    changes = {"resnet": {}, "dinov2": VIT, "own": own_model}[network]
    trainer = train(tmp_path / "once", changes)
    assert trainer.examples.image_shape == {"resnet": (1, 1, 16), "dinov2": (2, 8), "own": (8, 8, 4)}[network]
    monkeypatch.setattr(trainers, "has_fixed_features", lambda config: False)
    assert train(tmp_path / "plain", changes).features is None

    np.testing.assert_allclose(runs.logits(tmp_path / "once"), runs.logits(tmp_path / "plain"), atol=1e-4)
    images = trainer.dataset.test.images(np.arange(8))
    np.testing.assert_allclose(
        open_run(tmp_path / "once").logits(images), runs.logits(tmp_path / "once")[21:29], atol=1e-4
    )


def test_a_stopped_run_resumes_to_the_same_bits(own_model, tmp_path):
    def stop(line):
        raise KeyboardInterrupt

    train(tmp_path / "whole", own_model)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "stopped", own_model, on_epoch=stop)
    train(tmp_path / "stopped", own_model)
    runs.assert_identical(tmp_path / "stopped", tmp_path / "whole")


def test_a_body_that_draws_at_random_runs_at_every_step(own_model, tmp_path):
    assert train(tmp_path / "run", own_model | {"model.noise": 0.1}).features is None


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("mit_l", {}),
        ("mixup_1.0", {}),
        ("erm", {"data.flip": True}),
        ("erm", {"data.crop_padding": 1}),
        ("erm", {"data.min_crop_area": 0.5}),
        ("erm", {"model.freeze": False}),
    ],
)
def test_features_that_change_are_not_kept(preset, changes):
    assert trainers.has_fixed_features(runs.tiny_config("erm", FROZEN))
    assert not trainers.has_fixed_features(runs.tiny_config(preset, FROZEN | changes))


@pytest.mark.parametrize(
    ("preset", "changes", "as_released", "padding"),
    [
        ("erm", {}, False, 0),
        ("erm", {}, True, 1),
        ("erm", {"data.flip": True}, False, 1),
        ("mit_l", {}, False, 1),
    ],
)
def test_the_recipe_drops_the_crops_only_where_the_body_then_runs_once(preset, changes, as_released, padding):
    config = load_config(
        f"configs/custom.py:{preset}", {"data.path": "unread", "model.freeze": True} | changes
    )
    derive_from_data(config, load_dataset(runs.tiny_config().data), as_released)
    assert config.data.crop_padding == padding


def test_a_step_in_the_form_for_a_gpu_takes_features_of_16_bits(tmp_path):
    devices = Devices(jax.devices()[:1])
    devices.tuning = dataclasses.replace(devices.tuning, for_gpu=True)
    changes = VIT | {"dtype": "bfloat16", "steps_per_call": 2}
    run_experiment(runs.tiny_config("erm", FROZEN | changes), tmp_path / "gpu", Hooks(), devices)
    train(tmp_path / "cpu", changes)
    np.testing.assert_allclose(runs.logits(tmp_path / "gpu"), runs.logits(tmp_path / "cpu"), atol=0.01)


def test_a_plan_is_of_the_head_alone(monkeypatch):
    def flops(trainer):
        return {"flops_per_device": trainer.lower_step().cost_analysis()["flops"]}

    monkeypatch.setattr(plans, "find_target", lambda _: Target(Devices(jax.devices()[:1]), 2**30, flops))
    once, cropped = (
        plans.plan(runs.tiny_config("erm", FROZEN | VIT | {"data.crop_padding": padding}), "any")
        for padding in (0, 1)
    )
    assert 0 < once["flops_per_device"] < cropped["flops_per_device"] / 5


def test_the_memory_for_large_features_does_not_grow_with_the_images(tmp_path, monkeypatch):
    wide = OWN_MODEL.replace("x = self.first(x)", "x = self.first(x)[:, None].repeat(1000, 1)")
    (tmp_path / "wide.py").write_text(wide.replace("self.norm(x)", "self.norm(x.mean(1))"))
    fill, sizes = trainers.Features.fill, []
    monkeypatch.setattr(
        trainers.Features, "fill", lambda self, body: sizes.append(body.batch_size) or fill(self, body)
    )
    train(tmp_path / "run", {"model.function": f"{tmp_path}/wide.py:Net", "num_epochs": 1})
    assert sizes == [len(jax.devices())]
