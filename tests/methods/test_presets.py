"""Each preset's loss and partners, against NumPy written from the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from mitjax.config.loader import load_config
from mitjax.errors import UserError
from mitjax.methods.interface import Pairs, Setting
from mitjax.methods.presets import PRESETS
from mitjax.runs.final_config import checked

RNG = np.random.default_rng(1)
A, B = RNG.normal(size=(2, 4, 3)).astype(np.float32)
YA, YB = np.eye(3, dtype=np.float32)[[[0, 1, 2, 0], [2, 2, 1, 0]]]
LABELS = np.array([0, 0, 1, 2] * 25)
MEAN = np.float32([0.5, -1, 2])
STAGES = [jnp.tanh, lambda x: 3 * x**3]


def build(name, num_stages=2):
    keys = {key: getattr(PRESETS[name], key) or 0.0 for key in ("alpha", "margin", "smoothing")}
    return PRESETS[name].build(
        Setting(**keys, labels=LABELS, num_classes=3, num_stages=num_stages, mean_image=lambda: MEAN)
    )


def net(x):
    return 3 * np.tanh(x) ** 3


def entropy(logits, targets):
    return -(log_softmax(logits, axis=1) * targets).sum(1).mean()


def mit(functions, lambdas):
    a, b = A, B
    for f, (p, q) in zip(functions, lambdas, strict=True):
        f1, f2 = f(p * a + (1 - p) * b), f(q * a + (1 - q) * b)
        slope = (f1 - f2) / (p - q)
        a, b = f1 + (1 - p) * slope, f2 - q * slope
    return (entropy(a, YA) + entropy(b, YB)) / 2


X, Y = 0.7 * A + 0.3 * B, 0.7 * YA + 0.3 * YB
ROUNDS = np.float32([[0.9, 0.2], [0.6, 0.1]])
MIT_A = (ROUNDS, mit([np.tanh, lambda x: 3 * x**3], ROUNDS))
PRIOR = np.array([0.5, 0.25, 0.25])
LOSSES = {
    "erm": (None, entropy(net(A), YA)),
    "mixup_0.1": (0.7, entropy(net(X), Y)),
    "mixup_0.5": (0.7, entropy(net(X), Y)),
    "mixup_1.0": (0.7, entropy(net(X), Y)),
    "mixup_dt": (None, entropy(net(MEAN + 0.75 * (A - MEAN)), PRIOR + 0.75 * (YA - PRIOR))),
    "mixup_to": (0.7, entropy(net(A), Y)),
    "mixup_sc": (0.7, entropy(net(X), YA)),
    "mixup_io": (0.7, entropy(net(X), YA)),
    "mit_a_no_margin": MIT_A,
    "mit_l": (ROUNDS[:1], mit([net], ROUNDS[:1])),
    "mit_a": MIT_A,
    "label_smoothing": (None, entropy(net(A), 0.9 * YA + 0.1 / 3)),
    "mit_a_paired": MIT_A,
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    method, (draws, expected) = build(name), LOSSES[name]
    assert method.loss(STAGES, Pairs(A, B, YA, YB), draws) == pytest.approx(expected, rel=1e-5)
    assert np.shape(jax.eval_shape(method.draw, jax.random.key(0))) == np.shape(draws)


@pytest.mark.parametrize(
    ("name", "alpha", "margin"),
    [
        ("mixup_0.1", 0.1, None),
        ("mixup_0.5", 0.5, None),
        ("mixup_1.0", 1, None),
        ("mit_a_no_margin", 1, 0),
        ("mit_l", 1, 0.5),
        ("mit_a", 1, 0.5),
    ],
)
def test_defaults(name, alpha, margin):
    method = checked(load_config(f"configs/cifar10.py:{name}")).method
    assert (method.name, method.alpha, method.margin) == (name, alpha, margin)


def test_each_stage_draws_fresh_lambdas():
    lambdas = np.asarray(build("mit_a", num_stages=6).draw(jax.random.key(0)))
    assert len(np.unique(lambdas)) == 12
    assert (lambdas[:, 0] - lambdas[:, 1] >= 0.5).all()


def pairs_of(name, batch):
    rows, a, b = build(name).pair(np.random.default_rng(0), batch)
    return rows[a], rows[b]


def test_partners_are_a_permutation_of_the_batch():
    a, b = pairs_of("mit_a", np.arange(10, 31))
    assert a.tolist() == sorted(b) == list(range(10, 31))
    assert (a != b).any()


def test_paired_uses_each_image_once():
    assert sorted(np.concatenate(pairs_of("mit_a_paired", np.arange(8)))) == list(range(8))
    with pytest.raises(UserError, match="even"):
        pairs_of("mit_a_paired", np.arange(7))


def test_classmates_come_from_the_whole_training_set():
    a, b = pairs_of("mixup_sc", np.array([1, 2, 3]))
    assert a.tolist() == [1, 2, 3]
    assert LABELS[b].tolist() == [0, 1, 2]
    assert b.max() > 3


def test_mit_a_refuses_a_model_without_stages():
    with pytest.raises(UserError, match="stages"):
        build("mit_a", num_stages=1)
