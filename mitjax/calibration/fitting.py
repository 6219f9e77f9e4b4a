"""Fits any parameters, such as a number, a vector or a matrix, by minimising NLL with optax's L-BFGS."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Parameters = Any
# (parameters, scores, constants) -> logits. Each such function is compiled once for each number of classes.
LogitsOf = Callable[[Parameters, jax.Array, Any], jax.Array]

_BLOCK_VALUES = 2**18
_MAX_STEPS, _MAX_HALVINGS = 200, 40
# The fit ends when no part of the gradient exceeds this share of the loss.
_TOLERANCE = 1e-7
_LBFGS = optax.lbfgs(linesearch=None)


def minimize_nll(
    logits_of: LogitsOf,
    start: Parameters,
    scores: np.ndarray,
    labels: np.ndarray,
    *,
    constants: Any = None,
    penalty: Callable[[Parameters], jax.Array] | None = None,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> Parameters:
    """The parameters at which the logits have the lowest mean NLL, plus the penalty.

    The loss must be convex in the parameters, and they should be about 1 in size. Rows whose true class has
    a score of −inf are left out, since no parameters can help them.
    """
    is_used = scores[np.arange(len(labels)), labels] > -np.inf
    blocks = list(_blocks(scores, labels, is_used / is_used.sum()))

    def loss_and_gradient(parameters: Parameters) -> tuple[float, Parameters]:
        parts = [_nll_and_gradient(logits_of, parameters, constants, *block) for block in blocks]
        parts += [jax.value_and_grad(penalty)(parameters)] if penalty else []
        return jax.tree.map(lambda *terms: sum(map(np.asarray, terms)), *parts)

    with jax.enable_x64(), _on_the_cpu():
        parameters = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), start)
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(_LBFGS.init, parameters))
        loss, gradient = loss_and_gradient(parameters)
        for _ in range(_MAX_STEPS):
            if max(np.abs(part).max() for part in jax.tree.leaves(gradient)) <= _TOLERANCE * loss:
                break
            # optax's own line searches take a second to compile, which is several times the whole fit.
            for halvings in range(_MAX_HALVINGS):
                trial, next_state = _step(parameters, gradient, state, 0.5**halvings, bounds)
                trial_loss, trial_gradient = loss_and_gradient(trial)
                if trial_loss <= loss:
                    break
            if not trial_loss < loss:
                break
            parameters, state, loss, gradient = trial, next_state, trial_loss, trial_gradient
        return jax.tree.map(np.asarray, parameters)


@jax.jit
def _step(
    parameters: Parameters, gradient: Parameters, state: Any, length: float, bounds: tuple[float, float]
) -> tuple[Parameters, Any]:
    updates, state = _LBFGS.update(gradient, state, parameters)
    target = jax.tree.map(lambda leaf: jnp.clip(leaf, *bounds), optax.apply_updates(parameters, updates))
    return optax.incremental_update(target, parameters, length), state


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=1)
def _nll_and_gradient(
    logits_of: LogitsOf,
    parameters: Parameters,
    constants: Any,
    scores: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    # A masked class's −inf would turn the gradient into NaN.
    finite = jnp.maximum(scores, jnp.finfo(jnp.float32).min).astype(jnp.float64)
    logits = logits_of(parameters, finite, constants)
    return weights @ optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def _blocks(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Rows in blocks of one size, so that memory stays flat and one compilation serves any number of rows."""
    size = max(1, _BLOCK_VALUES // scores.shape[1])
    for start in range(0, len(labels), size):
        block = [column[start : start + size] for column in (scores, labels, weights)]
        if missing := size - len(block[0]):
            block = [np.concatenate([x, np.zeros((missing, *x.shape[1:]), x.dtype)]) for x in block]
        yield block


def _on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """Accelerators are slow in float64. JAX_PLATFORMS may have ruled the CPU out, though."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        return contextlib.nullcontext()
