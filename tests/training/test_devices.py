"""The number of devices changes nothing beyond rounding."""

import functools
import itertools

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from mitjax import expected_calibration_error
from mitjax.data.datasets import load_dataset
from mitjax.data.splits import Split
from mitjax.methods.presets import PRESETS
from mitjax.models.layers import BatchNorm, Conv, Linear
from mitjax.runs.final_config import checked, derive_from_data
from mitjax.training import trainer as trainers
from mitjax.training.calls import Votes
from mitjax.training.devices import Devices
from mitjax.training.evaluation import Predictor, evaluate, map_classify
from tests.training import runs


class TwoStages(nnx.Module):
    """The ResNets' layers, in a network that compiles quickly."""

    def __init__(self, config, num_classes, load_pretrained):
        rng = np.random.default_rng(0)
        self.conv, self.norm = Conv(3, 4, 3, dtype="float32", rng=rng), BatchNorm(4)
        self.head = Linear(4, num_classes, rng=rng)

    @property
    def stages(self):
        return [lambda x: nnx.tanh(self.norm(self.conv(x))), lambda x: self.head(x.mean((1, 2)))]


def two_steps(preset, count):
    config = checked(runs.tiny_config(preset, {"learning_rate": 0.5}))
    dataset, devices = load_dataset(config.data), Devices(jax.devices()[:count])
    derive_from_data(config, dataset)
    trainer = trainers.Trainer(config, dataset, devices)
    state = devices.replicate(trainer.bundles_of(trainer.take_initial_state()))
    for steps, inputs in itertools.islice(trainer.feeder.inputs_from(0), 2):
        consumed = state
        state, report = trainer.advance(state, steps, inputs, Votes())
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(consumed))
    return devices.fetch((state, report.losses))


@pytest.mark.parametrize("preset", list(PRESETS))
def test_each_step_on_one_and_four_devices(preset, monkeypatch):
    monkeypatch.setattr(trainers, "build_model", TwoStages)
    chex.assert_trees_all_close(two_steps(preset, 1), two_steps(preset, 4), atol=1e-5)


def test_padding_is_not_counted():
    devices = Devices(jax.devices()[:4])
    labels = np.array([1, 0, 0, 0, 0])
    split = Split(np.float32([[np.log(9) + row, row] for row in range(5)]), np.arange(5), labels)
    classify = functools.partial(map_classify(lambda _, rows: rows, devices), devices.replicate(0))
    logits = evaluate(Predictor(classify, devices, 4, 2), {"five": split})["five"]
    np.testing.assert_array_equal(logits, split.pixels)
    assert expected_calibration_error(logits, labels) == pytest.approx(0.10, abs=1e-6)
