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

_BLOCK_VALUES, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 2**17, 256, 2048
_MAX_STEPS, _MAX_HALVINGS = 200, 12
_LBFGS = optax.lbfgs(linesearch=None)


def minimize_nll(
    logits_of: LogitsOf,
    start: Parameters,
    scores: np.ndarray,
    labels: np.ndarray,
    *,
    constants: Any = None,
    ridge: Any = 0.0,
    curvature: Any = 1.0,
    bounds: tuple[Any, Any] = (-np.inf, np.inf),
    tolerance: float = 1e-14,
    dtype: type = np.float64,
) -> Parameters:
    """The parameters at which mean NLL + Σ ridge · (parameter − start)² is lowest. It must be convex in them.

    `ridge`, `curvature` and the bounds are each one number, or a pytree like `start`. Rows whose true class
    has a score of −inf are left out, since no parameters can help them.

    Args:
        curvature: A rough second derivative of the loss by each parameter. A good one saves most steps.
        tolerance: The last step is the one that promises to gain less than this share of the loss.
        dtype: float32 is twice as fast, and allows a tolerance down to about 1e-6.
    """
    is_used = scores[np.arange(len(labels)), labels] > -np.inf
    blocks = list(_blocks(scores, labels, is_used / max(is_used.sum(), 1)))
    flatten, unflatten = _flattening(start)
    origin, ridge, scale = flatten(start), flatten(ridge), np.sqrt(flatten(curvature))
    lowest, highest = map(flatten, bounds)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = jax.device_put(unflatten(point.astype(dtype)))
        totals = np.float64(0), unflatten(np.zeros(point.shape, dtype))
        for block in blocks:
            totals = _add_block(logits_of, dtype, totals, parameters, constants, *block)
        loss = float(totals[0]) + np.sum(ridge * (point - origin) ** 2)
        gradient = flatten(totals[1]) + 2 * ridge * (point - origin)
        is_blocked = np.where(gradient > 0, point <= lowest, point >= highest)
        return loss, np.where(is_blocked, 0, gradient)

    with jax.enable_x64(), _on_the_cpu():
        point, (loss, gradient) = origin, loss_and_gradient(origin)
        state = fresh = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(_LBFGS.init, point))
        for _ in range(_MAX_STEPS):
            update, next_state = _update(gradient / scale, state, point * scale)
            target = np.clip(point + np.where(gradient, update, 0) / scale, lowest, highest)
            if np.sum((gradient / scale) ** 2) <= tolerance * loss:
                return unflatten(target)
            if found := _line_search(loss_and_gradient, point, target, loss):
                (point, loss, gradient), state = found, next_state
            elif state is fresh:
                break
            else:
                state = fresh  # At a bound, what L-BFGS remembers can point uphill.
        return unflatten(point)


_update = jax.jit(_LBFGS.update)


def _line_search(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    point: np.ndarray,
    trial: np.ndarray,
    loss: float,
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """optax's own line searches take a second to compile, which is several times the whole fit."""
    for _ in range(_MAX_HALVINGS):
        trial_loss, gradient = evaluate(trial)
        if trial_loss <= loss:
            return (trial, trial_loss, gradient) if trial_loss < loss else None
        trial = (point + trial) / 2
    return None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _add_block(
    logits_of: LogitsOf,
    dtype: type,
    totals: tuple[Any, Parameters],
    parameters: Parameters,
    constants: Any,
    scores: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
) -> tuple[Any, Parameters]:
    """Adds these rows' part of the loss and of its gradient to the totals."""
    # A masked class's −inf would turn the gradient into NaN.
    finite = jnp.maximum(scores, jnp.finfo(jnp.float32).min).astype(dtype)

    def nll(parameters: Parameters) -> jax.Array:
        logits = logits_of(parameters, finite, constants)
        return weights @ optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    return jax.tree.map(jnp.add, totals, jax.value_and_grad(nll)(parameters))


def _flattening(like: Parameters) -> tuple[Callable[[Any], np.ndarray], Callable[[np.ndarray], Parameters]]:
    """To one vector and back, in NumPy: `ravel_pytree` would compile a program for each leaf."""
    structure: Any
    leaves, structure = jax.tree.flatten(like)
    shapes, ends = [np.shape(leaf) for leaf in leaves], np.cumsum([np.size(leaf) for leaf in leaves])

    def flatten(tree: Any) -> np.ndarray:
        parts = [tree] * len(shapes) if np.isscalar(tree) else structure.flatten_up_to(tree)
        return np.concatenate(list(map(np.broadcast_to, parts, shapes)), axis=None, dtype=np.float64)

    return flatten, lambda vector: structure.unflatten(map(np.reshape, np.split(vector, ends[:-1]), shapes))


def _blocks(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Rows in blocks of one size, so that memory stays flat and one compilation serves any number of rows."""
    size = min(max(_BLOCK_VALUES // scores.shape[1], _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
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
