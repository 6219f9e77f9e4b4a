"""Schedules, optimisers and the weight average, against NumPy and closed forms, and through a stop."""

from pathlib import Path

import hypothesis
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import strategies as st
from scipy.special import logsumexp

import mitjax
from mitjax.errors import UserError
from mitjax.methods import presets
from mitjax.runs import final_config
from mitjax.training import optimizers
from mitjax.training.optimizers import make_schedule
from tests.custom.samples import noise, run_command
from tests.training import runs

MINE = '''
import jax
import jax.numpy as jnp
import mitjax
import optax
from flax import nnx

class Net(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.layer, self.norm = nnx.Linear(192, num_classes, rngs=rngs), nnx.BatchNorm(num_classes, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.layer(x.reshape(len(x), -1)))

class Staged(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.body, self.head = nnx.Linear(192, 4, rngs=rngs), nnx.Linear(4, num_classes, rngs=rngs)

    @property
    def stages(self):
        return [lambda x: self.body(x.reshape(len(x), -1)), self.head]

class Counter(nnx.Module):
    """Its logits are its parameters, but for the last: a statistic that counts the steps."""

    def __init__(self, num_classes):
        self.logits, self.count = nnx.Param(jnp.zeros(num_classes - 1)), nnx.BatchStat(jnp.zeros(1))
        self.deterministic = False

    def __call__(self, x):
        if not self.deterministic:
            self.count[...] += 1
        return jnp.append(self.logits[...], self.count[...]) + 0 * x[:, 0, 0, :1]

def climb(setting):
    """The first logit's slope is −1, drawn by way of a random key."""
    def loss(stages, pairs, key):
        return -jax.random.bernoulli(key, 1.0).astype(float) * mitjax.forward(stages, pairs.a)[:, 0].mean()
    return mitjax.Method(mitjax.random_partners, loss, draw=lambda key: key)

mitjax.register_preset("climb", climb)
mitjax.register_optimizer("lion", optax.lion, keys=["weight_decay"])
for name, build in {
    "chain": lambda rate: optax.chain(optax.clip_by_global_norm(1), optax.adam(rate), optax.ema(0.5)),
    "own_schedule": lambda _: optax.rmsprop(optax.cosine_onecycle_schedule(9, 0.01)),
    "accumulating": lambda rate: optax.MultiSteps(optax.adam(lambda step: rate(2 * step)), 2),
    "injected": optax.inject_hyperparams(optax.adamw),
    "schedule_free": optax.contrib.schedule_free_adamw,
    "plateau": lambda rate: optax.chain(optax.sgd(rate), optax.contrib.reduce_on_plateau(patience=1)),
    "line_search": lambda _: optax.lbfgs(),
    "noisy": lambda rate: optax.noisy_sgd(rate, key=0),
    "muon": optax.contrib.muon,
    "sam": lambda rate: optax.GradientTransformation(*optax.contrib.sam(optax.sgd(rate), optax.sgd(0.01))),
}.items():
    mitjax.register_optimizer(name, build)

def get_config(preset="erm"):
    config = mitjax.default_config(preset)
    config.model.function = "mine.py:Counter" if preset == "climb" else "mine.py:Net"
    config.num_epochs, config.batch_size, config.learning_rate = 3, 32, 0.01
    config.data.train_limit, config.data.val_size, config.data.test_limit = 96, 20, 20
    return config
'''


@pytest.fixture(autouse=True)
def _own_folder_and_tables(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    before = dict(optimizers.OPTIMIZERS)
    yield
    optimizers.OPTIMIZERS.clear()
    optimizers.OPTIMIZERS.update(before)
    presets.PRESETS.pop("climb", None)


def config_of(**values):
    config = mitjax.default_config()
    config.update(values)
    return config


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@hypothesis.given(st.sampled_from(["step", "cosine", "linear"]), st.integers(0, 50), st.booleans())
def test_schedules_by_their_formulas(name, warmup, is_halved):
    config = config_of(schedule=name, num_epochs=10, warmup_epochs=warmup / 4, learning_rate=0.3)
    config.decay_at, config.decay_factor = (0.25, 0.5) * is_halved, 0.5
    steps = np.arange(40)
    fallen = np.maximum(steps - warmup, 0) / max(40 - warmup, 1)
    shapes = {
        "step": 0.5 ** (is_halved * np.digitize(steps, [10, 20])),
        "cosine": np.cos(np.pi / 2 * fallen) ** 2,
        "linear": 1 - fallen,
    }
    expected = 0.3 * shapes[name] * np.minimum((steps + 1) / max(warmup, 1), 1)
    np.testing.assert_allclose(make_schedule(config, 40)(steps), expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["step", "cosine", "linear"])
def test_a_warm_up_that_outlasts_the_run_is_pointed_out(name, capsys):
    schedule = make_schedule(config_of(schedule=name, num_epochs=1, warmup_epochs=1e6), 10**4)
    assert jax.jit(schedule)(4) == pytest.approx(0.1 * 5 / 1e10, rel=1e-5, abs=0)
    assert "never reaches learning_rate" in capsys.readouterr().err


def by_hand(name, weight, gradients, rates, beta, decay):
    first = second = 0
    for count, (gradient, rate) in enumerate(zip(gradients, rates, strict=True), start=1):
        if name == "adamw":
            first, second = beta * first + (1 - beta) * gradient, 0.999 * second + 0.001 * gradient**2
            direction = first / (1 - beta**count) / (np.sqrt(second / (1 - 0.999**count)) + 1e-8)
            direction = direction + (decay * weight if weight.ndim > 1 else 0)
        else:
            gradient = gradient + decay * weight
            first = beta * first + gradient
            direction = gradient + beta * first if name == "nesterov" else first
        weight = weight - rate * direction
    return weight


@pytest.mark.parametrize("name", ["sgd", "nesterov", "adamw"])
def test_optimisers_against_numpy(name):
    rng, rates = np.random.default_rng(0), [0.04, 0.03, 0.02, 0.01]
    weights = [rng.normal(size=shape) for shape in [(3, 2), (2,)]]
    gradients = [rng.normal(size=(4, *weight.shape)) for weight in weights]
    config = config_of(optimizer=name, momentum=0.8, weight_decay=0.3, learning_rate=0.04, schedule="linear")
    optimizer = optimizers.make_optimizer(config, make_schedule(config, 4))

    def step(carried, gradient):
        updates, state = optimizer.update(gradient, carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), None

    found = jax.jit(lambda start: jax.lax.scan(step, (start, optimizer.init(start)), gradients))(weights)
    for ours, weight, gradient in zip(found[0][0], weights, gradients, strict=True):
        np.testing.assert_allclose(ours, by_hand(name, weight, gradient, rates, 0.8, 0.3), atol=1e-5)


def test_adamw_decays_no_bias_or_norm_of_any_rank():
    attention = nnx.MultiHeadAttention(2, 4, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    own = {name: nnx.Param(np.ones((2, 2), "f")) for name in ("gamma", "position_bias_table", "positions")}
    model = nnx.Dict(attention=attention, bias=nnx.Linear(2, 2, rngs=nnx.Rngs(0)), **own)
    params, optimizer = nnx.state(model, nnx.Param), optimizers.adamw(0.1, 0.9, 0.5)
    steps, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    decayed = {".".join(path) for path, step in nnx.to_flat_state(steps) if step[...].any()}
    kernels = {f"attention.{name}.kernel" for name in ("query", "key", "value", "out")}
    assert decayed == kernels | {"bias.kernel", "positions"}


@pytest.mark.parametrize("name", ["adamw", slow("sgd")])
def test_the_head_alone_steps_at_its_own_rate(name):
    def after_a_step(**rates):
        flags = {"model.function": "mine.py:Staged", "batch_size": 96, "num_epochs": 1, "optimizer": name}
        model = mitjax.load_pretrained(mitjax.train(mitjax.load_config("mine.py", flags | rates)).path)
        return [np.append(layer.kernel[...], layer.bias[...]) for layer in (model.body, model.head)]

    low, high = after_a_step(learning_rate=0.001), after_a_step(learning_rate=0.02)
    body, head = after_a_step(learning_rate=0.001, head_learning_rate=0.02)
    np.testing.assert_allclose(body, low[0], atol=1e-6)
    np.testing.assert_allclose(head, high[1], atol=1e-6)
    assert all(np.abs(one - other).max() > 1e-4 for one, other in zip(low, high, strict=True))


def test_the_average_is_what_is_validated_evaluated_and_served():
    flags = {"ema": 0.7, "momentum": 0, "weight_decay": 0, "decay_at": "", "steps_per_call": 2}
    run = mitjax.train(mitjax.load_config("mine.py:climb", flags | {"learning_rate": 0.5}))

    def logits(last):  # After the step t, the first logit is t/2 and the last is t.
        steps = np.arange(1, last + 1)
        mean = np.average(steps, weights=0.7 ** (last - steps))
        return np.array([mean / 2, *[0] * 8, mean])

    with np.load(run.path / "logits.npz") as saved:
        labels = saved["val_labels"]
    for line in runs.epochs(run.path):
        expected = logits(line["step"])
        assert line["val_nll"] == pytest.approx(logsumexp(expected) - expected[labels].mean(), rel=1e-5)
    # Training itself goes on from the newest weights: the losses of the last epoch are −3, −3.5 and −4.
    assert line["train_loss"] == pytest.approx(-3.5)
    for found in (*runs.logits(run.path), run.logits(noise(0))):
        np.testing.assert_allclose(found, logits(9), rtol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "optimizer=adamw schedule=cosine warmup_epochs=1.5 ema=0.9",
        slow("optimizer=nesterov schedule=linear warmup_epochs=0.5"),
        slow("optimizer=sgd ema=0.99 steps_per_call=2"),
        slow("optimizer=accumulating steps_per_call=2"),
        slow("optimizer=schedule_free warmup_epochs=2 decay_at="),
        slow("optimizer=injected schedule=cosine steps_per_call=4"),
        *(
            slow(f"optimizer={name}")
            for name in ["lion", "chain", "own_schedule", "plateau", "line_search", "noisy", "muon", "sam"]
        ),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits(flags, capsys):
    def stop(line):
        raise InterruptedError

    config = mitjax.load_config("mine.py", dict(flag.split("=") for flag in flags.split()))
    mitjax.train(config, "whole")
    with pytest.raises(InterruptedError):
        mitjax.train(config, "stopped", on_epoch=stop)
    mitjax.train(config, "stopped")
    assert "Resuming from step 3 of 9" in capsys.readouterr().err
    runs.assert_identical(Path("stopped"), Path("whole"))
    first, *_, last = runs.epochs(Path("whole"))
    assert last["train_loss"] < first["train_loss"]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits():
    keys = "optimizer=adamw schedule=cosine warmup_epochs=2 ema=0.9 num_epochs=20 checkpoint_every_steps=4"
    flags = ["--config=mine.py:mit_l", *(f"--config.{key}" for key in keys.split())]
    with runs.started([*flags, "--workdir=killed"]) as processes:
        runs.wait_for(Path("killed/checkpoints/8"), processes)
    assert not Path("killed/results.json").exists()
    (resumed,), (whole,) = (runs.complete([*flags, f"--workdir={name}"]) for name in ("killed", "whole"))
    assert "Resuming from step" in resumed.stderr and resumed.returncode == whole.returncode == 0
    runs.assert_identical(Path("killed"), Path("whole"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("optimizer=adam", "Did you mean 'adamw'"),
        ("optimizer=None", "cannot be None"),
        ("schedule=cos", "Did you mean 'cosine'"),
        ("warmup_epochs=-1", "0 or more"),
        ("warmup_epochs=1e308", "at most 1,000,000"),
        ("head_learning_rate=0", "above 0"),
        ("ema=1", "[0, 1)"),
        ("ema=nan", "[0, 1)"),
        ("ema=true", "Give a number"),
    ],
)
def test_bad_values(flag, message, capsys):
    status, _, said = run_command(capsys, "train", "--config=configs/digits.py", f"--config.{flag}")
    assert status == 2 and message in said and not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "build", "keys", "message"),
    [
        ("adamw", optax.adamw, (), "cannot be named"),
        (optax.lion, optax.lion, (), "cannot be named"),
        ("mine", optax.adam(0.1), (), "it is a GradientTransformation"),
        ("mine", optax.adam, ["momentum"], "unexpected keyword argument 'momentum'"),
        ("mine", optax.lion, ["weight_deacy"], "Did you mean 'weight_decay'"),
        ("mine", lambda rate, steps_per_call: None, "steps_per_call", "Unknown key"),
        ("mine", lambda rate: optax.adam, (), "gave a function"),
        ("mine", lambda rate: optax.adam(rate / 2), (), "as a schedule"),
    ],
)
def test_bad_optimisers_are_refused_before_any_data_is_read(name, build, keys, message):
    with pytest.raises(UserError, match=message):
        mitjax.register_optimizer(name, build, keys=keys)
        final_config.checked(config_of(optimizer=name))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (optax.sm3, "as a schedule"),
        (lambda _: optax.GradientTransformation(lambda _: 0, lambda g, n, _: (g, n + 0.5)), "dtypes"),
    ],
)
def test_an_optimiser_that_cannot_step_leaves_no_run(build, message):
    mitjax.register_optimizer("mine", build)
    with pytest.raises(UserError, match=message):
        mitjax.train(mitjax.load_config("mine.py", {"optimizer": "mine"}))
    assert not Path("runs").exists()


def test_a_transformation_in_place_of_a_name_points_to_registering():
    with pytest.raises(UserError, match="register_optimizer"):
        mitjax.default_config().optimizer = optax.adam(0.1)


def test_keys_that_would_change_nothing_are_pointed_out(capsys):
    flags = {"optimizer": "lion", "schedule": "cosine", "weight_decay": 0.1}
    final_config.checked(final_config.checked(mitjax.load_config("mine.py", flags)))
    assert not capsys.readouterr().err
    final_config.checked(mitjax.load_config("mine.py", flags | {"momentum": 0.5, "decay_at": "0.5"}))
    said = capsys.readouterr().err
    assert "optimizer=lion does not use momentum" in said and "schedule=cosine does not use decay_at" in said


@pytest.mark.parametrize("rate", [0.001, 0.05])
def test_adamw_at_the_rate_of_sgd_is_pointed_out(rate, capsys):
    optimizers.make_optimizer(config_of(optimizer="adamw", learning_rate=rate), lambda _: rate)
    assert ("suits SGD" in capsys.readouterr().err) == (rate > 0.001)
