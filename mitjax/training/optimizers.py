"""The optimisers and schedules that the keys `optimizer` and `schedule` can name. To add one, add a row."""

import collections
import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from ml_collections import ConfigDict

from mitjax import console
from mitjax.errors import UserError, unknown

# Fifty times AdamW's usual rate. The configs that train from scratch with SGD have at least this.
_TOO_FAST_FOR_ADAMW = 0.05
_BIASES_AND_NORMS = {"bias", "biases", "scale", "gamma", "beta", "gain", "shift", "offset"}
# All are part of a run's identity, so a resumed run builds the same optimiser.
_OFFERED_KEYS = ("momentum", "weight_decay", "learning_rate", "num_epochs", "batch_size", "seed")


class Optimizer(NamedTuple):
    """`build(learning_rate, **options)` gives any optax transformation. Options are keys of the config."""

    build: Callable[..., optax.GradientTransformation]
    options: tuple[str, ...] = ()


def sgd(
    learning_rate: optax.ScalarOrSchedule, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    """As in PyTorch: the decay joins the gradient of every parameter, before the momentum."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate, momentum))


def nesterov(
    learning_rate: optax.ScalarOrSchedule, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    descent = optax.sgd(learning_rate, momentum, nesterov=True)
    return optax.chain(optax.add_decayed_weights(weight_decay), descent)


def adamw(
    learning_rate: optax.ScalarOrSchedule, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    """Loshchilov and Hutter (2019), with `momentum` as β1. As is usual, biases and norms do not decay."""

    def decays(path: tuple[Any, ...], parameter: jax.Array) -> bool:
        # The rank alone does not tell: in Flax's attention, a bias has a row for each head.
        names = [each.key for each in path if isinstance(getattr(each, "key", None), str)]
        words = set(re.findall("[a-z]+", names[-1].lower())) if names else set()
        return parameter.ndim > 1 and ("kernel" in words or not words & _BIASES_AND_NORMS)

    mask = functools.partial(jax.tree.map_with_path, decays)
    return optax.adamw(learning_rate, momentum, weight_decay=weight_decay, mask=mask)


OPTIMIZERS = {
    build.__name__: Optimizer(build, ("momentum", "weight_decay")) for build in (sgd, nesterov, adamw)
}
_BUILT_IN = tuple(OPTIMIZERS)


def register_optimizer(
    name: str, build: Callable[..., optax.GradientTransformation], *, keys: Sequence[str] = ()
) -> None:
    """Lets the key `optimizer` name any optax transformation. Call it in your config file.

    `build` gets the run's schedule of learning rates, and by name the values of the config's `keys`.

        mitjax.register_optimizer("lion", optax.lion, keys=["weight_decay"])
        config.optimizer = "lion"
    """
    if name in _BUILT_IN or not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise UserError(
            f"An optimiser cannot be named {name!r}. "
            "Use letters, digits, _ . and -, and no name of mitjax's own."
        )
    keys = (keys,) if isinstance(keys, str) else tuple(keys)
    for key in keys:
        if key not in _OFFERED_KEYS:
            raise unknown("key for an optimiser", key, _OFFERED_KEYS)
    try:
        inspect.signature(build).bind(None, **dict.fromkeys(keys))
    except TypeError as error:
        cause = error if callable(build) else f"it is a {type(build).__name__}"
        raise UserError(
            f"The optimiser {name!r} must be a function of the learning rate and its keys ({cause}). "
            "Write, for example, `lambda learning_rate: optax.lion(learning_rate)`."
        ) from error
    OPTIMIZERS[name] = Optimizer(build, keys)


def own_optimizer(name: str | None) -> Optimizer | None:
    """The one that a user registered under this name, if any."""
    return None if name is None or name in _BUILT_IN else OPTIMIZERS[name]


def check_optimizer(config: ConfigDict) -> None:
    """Builds it once before any data is read, unless it takes a key that only the data can fill."""
    if all(config[key] is not None for key in OPTIMIZERS[config.optimizer].options):
        _build(config, optax.constant_schedule(1.0))


def make_optimizer(config: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    if OPTIMIZERS[config.optimizer].build is adamw and config.learning_rate >= _TOO_FAST_FOR_ADAMW:
        console.warn(f"learning_rate={config.learning_rate:g} suits SGD. AdamW usually needs about 0.001.")
    optimizer = _with_plain_arrays(_build(config, schedule))

    def init(params: Any) -> optax.OptState:
        with _explaining_failures(config.optimizer):
            state = optimizer.init(params)
            _try_a_step(optimizer, state, params)
        return state

    return optax.GradientTransformationExtraArgs(init, optimizer.update)


def with_head_rate(
    optimizer: optax.GradientTransformation, head: Collection[tuple[Any, ...]], factor: float
) -> optax.GradientTransformation:
    """The parameters at the paths `head` take steps that are `factor` times as long."""

    def update(gradients: Any, state: optax.OptState, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(gradients, state, params, **extra)

        def scaled(path: tuple[Any, ...], step: Any) -> Any:
            return jax.tree.map(lambda x: factor * x, step) if path in head else step

        return nnx.map_state(scaled, updates), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _build(config: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    build, options = OPTIMIZERS[config.optimizer]
    with _explaining_failures(config.optimizer):
        built = build(schedule, **{key: config[key] for key in options})
        if isinstance(built, optax.MultiSteps):
            return optax.GradientTransformationExtraArgs(built.init, built.update)
        if not isinstance(built, optax.GradientTransformation):
            raise TypeError(f"its function gave a {type(built).__name__}")
    return optax.with_extra_args_support(built)


def _try_a_step(optimizer: optax.GradientTransformationExtraArgs, state: optax.OptState, params: Any) -> None:
    """From shapes alone. A state that changed its form could be saved, but never restored."""

    def form(tree: Any) -> Any:
        return jax.tree.structure(tree), [(jnp.shape(x), jnp.result_type(x)) for x in jax.tree.leaves(tree)]

    def update(state: optax.OptState, params: Any, loss: jax.Array) -> optax.OptState:
        return optimizer.update(params, state, params, value=loss, grad=params, value_fn=lambda _: loss)[1]

    if form(jax.eval_shape(update, state, params, jnp.float32(0))) != form(state):
        raise TypeError("a step changes the structure, shapes or dtypes of its state")


@contextlib.contextmanager
def _explaining_failures(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It is the user's own program, and can fail in any way.
        raise UserError(
            f"The optimiser {name!r} failed with {type(error).__name__}: {error}\n"
            "Its function gets the learning rate as a schedule, which maps a step to a rate. "
            "It must return an optax transformation that works on a tree of parameters."
        ) from error


def _with_plain_arrays(inner: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """Keeps any random key in the state as its raw bits, since NumPy and checkpoints cannot hold a key."""

    def is_key(leaf: Any) -> bool:
        return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)

    def plain(state: optax.OptState) -> optax.OptState:
        return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)

    def update(gradients: Any, state: optax.OptState, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        shapes = jax.eval_shape(inner.init, params)
        state = jax.tree.map(
            lambda x, like: jax.random.wrap_key_data(x) if is_key(like) else x, state, shapes
        )
        updates, state = inner.update(gradients, state, params, **extra)
        return updates, plain(state)

    return optax.GradientTransformationExtraArgs(lambda params: plain(inner.init(params)), update)


def _step(config: ConfigDict, total_steps: int, warmup_steps: int) -> optax.Schedule:
    # In a short run two decays can fall on one step. None falls before the first step.
    decays = collections.Counter(max(1, round(fraction * total_steps)) for fraction in config.decay_at)
    scales = {step: config.decay_factor**count for step, count in decays.items()}
    return optax.piecewise_constant_schedule(config.learning_rate, scales)


def _cosine(config: ConfigDict, total_steps: int, warmup_steps: int) -> optax.Schedule:
    falling = optax.cosine_decay_schedule(config.learning_rate, max(1, total_steps - warmup_steps))
    return lambda step: falling(jnp.maximum(step - warmup_steps, 0))


def _linear(config: ConfigDict, total_steps: int, warmup_steps: int) -> optax.Schedule:
    return optax.linear_schedule(config.learning_rate, 0, max(1, total_steps - warmup_steps), warmup_steps)


SCHEDULES: dict[str, Callable[[ConfigDict, int, int], optax.Schedule]] = {
    "step": _step,
    "cosine": _cosine,
    "linear": _linear,
}


def make_schedule(config: ConfigDict, total_steps: int) -> optax.Schedule:
    if 0 < config.num_epochs < config.warmup_epochs:
        console.warn(
            f"warmup_epochs={config.warmup_epochs:g} is more than num_epochs={config.num_epochs}, "
            "so the rate never reaches learning_rate."
        )
    warmup_steps = round(config.warmup_epochs * total_steps / max(config.num_epochs, 1))
    schedule = SCHEDULES[config.schedule](config, total_steps, min(warmup_steps, total_steps))
    if not warmup_steps:
        return schedule

    def warmed_up(step: jax.typing.ArrayLike) -> jax.Array:
        # From 1/n, and not from 0, so that the first step learns too.
        return jnp.minimum((step + 1) / float(warmup_steps), 1) * schedule(step)

    return warmed_up
