"""The pure training step, written for one device of a named batch axis."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from mitjax.data.augmentation import Preprocessing
from mitjax.data.batches import RawExamples
from mitjax.methods.interface import Method, Pairs, forward, stages_of
from mitjax.methods.stacked import unstacked
from mitjax.models.layers import Tunable, Tuning

BATCH_AXIS = "batch"

_AUGMENT, _METHOD, _MODEL = range(3)
_STATISTICS = nnx.Not((nnx.Param, nnx.RngState))


class Weights(NamedTuple):
    """All that a prediction needs of a run."""

    params: nnx.State
    statistics: nnx.State


class TrainState(NamedTuple):
    """All that training changes. It holds the seed, so that other seeds can reuse the compiled step."""

    params: nnx.State
    statistics: nnx.State
    optimizer: optax.OptState
    step: jax.Array
    seed: jax.Array
    average: Weights | None = None

    @property
    def weights(self) -> Weights:
        """Those that are evaluated and served."""
        return self.average or Weights(self.params, self.statistics)


class Skeleton(NamedTuple):
    """A model without its weights: its structure, and its random streams, which each step seeds anew."""

    graph: nnx.GraphDef
    streams: nnx.State

    def for_training(self, params: nnx.State, statistics: nnx.State, key: jax.Array) -> nnx.Module:
        def seeded(index: int, leaf: jax.Array) -> jax.Array:
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.split(jax.random.fold_in(key, index), leaf.shape) if is_key else leaf

        leaves, structure = jax.tree.flatten(self.streams)
        streams = jax.tree.unflatten(structure, itertools.starmap(seeded, enumerate(leaves)))
        model = nnx.merge(self.graph, params, statistics, streams, copy=True)
        model.train()
        # LayerNorm and GroupNorm have an `axis_name` too, but must not average over devices.
        model.set_attributes(_is_batch_norm, axis_name=BATCH_AXIS, raise_if_not_found=False)
        return model

    def for_evaluation(self, params: nnx.State, statistics: nnx.State) -> nnx.Module:
        model = nnx.merge(self.graph, params, statistics, self.streams, copy=True)
        model.eval()
        return model


Update = Callable[[TrainState, Pairs, Any], tuple[TrainState, jax.Array]]
Step = Callable[[TrainState, tuple[RawExamples, RawExamples], Any], tuple[TrainState, jax.Array]]


def split_model(model: nnx.Module) -> tuple[Skeleton, Weights]:
    graph, variables = nnx.split(model)
    params, streams, statistics = (
        nnx.filter_state(variables, kind) for kind in (nnx.Param, nnx.RngState, _STATISTICS)
    )
    return Skeleton(graph, streams), Weights(params, statistics)


def initial_state(
    weights: Weights, optimizer: optax.GradientTransformation, seed: int, ema: float = 0
) -> TrainState:
    optimizer_state = jax.jit(optimizer.init)(weights.params)
    return TrainState(*weights, optimizer_state, jnp.int32(0), jnp.uint32(seed), weights if ema else None)


def make_update(
    skeleton: Skeleton,
    optimizer: optax.GradientTransformation,
    method: Method,
    tuning: Tuning,
    *,
    ema: float = 0,
) -> Update:
    """The core of a step: (state, ready pairs, λs) -> (state, the loss before the update)."""

    def update(state: TrainState, pairs: Pairs, draws: Any) -> tuple[TrainState, jax.Array]:
        model_key = jax.random.fold_in(_key(state.seed, state.step, _MODEL), jax.lax.axis_index(BATCH_AXIS))

        def loss_of(params: nnx.State) -> tuple[jax.Array, nnx.State]:
            model = skeleton.for_training(params, state.statistics, model_key)
            model.set_attributes(Tunable, tuning=tuning, raise_if_not_found=False)
            stages = stages_of(model)
            loss = method.loss(stages if tuning.stacks_mixes else unstacked(stages), pairs, draws)
            return loss, nnx.state(model, _STATISTICS)

        def shared_loss_of(params: nnx.State) -> jax.Array:
            """For line searches. The inner mean changes no value, but averages the gradient."""
            return jax.lax.pmean(loss_of(jax.lax.pmean(params, BATCH_AXIS))[0], BATCH_AXIS)

        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        loss, gradients = jax.lax.pmean((loss, gradients), BATCH_AXIS)
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradients, state.optimizer, state.params, value=loss, grad=gradients, value_fn=shared_loss_of
        )
        weights, count = Weights(optax.apply_updates(state.params, updates), statistics), state.step + 1
        average = state.average and _averaged(state.average, weights, ema, count)
        return TrainState(*weights, optimizer_state, count, state.seed, average), loss

    return update


def _averaged(average: Weights, newest: Weights, decay: float, count: jax.Array) -> Weights:
    """The mean of the weights after each of `count` steps, in which the step k back counts decay^k times.

    The initial weights have no part in it, so a short run is not held back by them.
    """
    share = (1 - decay) / -jnp.expm1(count * math.log(decay))

    def moved(old: jax.Array, new: jax.Array) -> jax.Array:
        if not jnp.issubdtype(new.dtype, jnp.floating):
            return new
        # Rounding must not move a weight that is frozen.
        return jnp.where(old == new, old, optax.incremental_update(new, old, share).astype(old.dtype))

    return jax.tree.map(moved, average, newest)


def make_step(update: Update, augment: Callable[..., jax.Array], num_classes: int) -> Step:
    """The whole step: augments raw pixels, at random by (seed, step), then updates."""

    def step(
        state: TrainState, batch: tuple[RawExamples, RawExamples], draws: Any
    ) -> tuple[TrainState, jax.Array]:
        key = _key(state.seed, state.step, _AUGMENT)
        a, b = (augment(key, side.images, side.positions) for side in batch)
        ya, yb = (jax.nn.one_hot(side.labels, num_classes) for side in batch)
        return update(state, Pairs(a, b, ya, yb), draws)

    return step


def draw(method: Method, seed: jax.Array, step: jax.Array) -> Any:
    """A step's λs, or whatever else its method draws."""
    return method.draw(_key(seed, step, _METHOD))


def make_classify(
    skeleton: Skeleton, preprocessing: Preprocessing
) -> Callable[[Weights, jax.Array], jax.Array]:
    """An ordinary forward pass, from raw pixels to float32 logits."""

    def classify(weights: Weights, images: jax.Array) -> jax.Array:
        model = skeleton.for_evaluation(*weights)
        return forward(stages_of(model), preprocessing.normalize(images)).astype(jnp.float32)

    return classify


def _key(seed: jax.Array, step: jax.Array, purpose: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), purpose)


def _is_batch_norm(_: Any, module: Any) -> bool:
    return hasattr(module, "use_running_average")
