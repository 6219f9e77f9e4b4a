"""Traces a JAX function, and adds what it does to an ONNX graph.

The library jax2onnx does this too, but it needs an older orbax than our checkpoints do.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.extend.core import jaxpr_as_fun

from mitjax.errors import UserError
from mitjax.export.graph import Graph, Tensor, Unsupported, Value
from mitjax.export.operations import OPERATIONS

# Primitives that only wrap a function, and the parameter that holds it.
_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


def translate(graph: Graph, function: Callable[[jax.Array], Any], batch: Value) -> list[Value]:
    """The results of a function that treats each row of `batch` on its own.

    It is traced for a batch of one, under `vmap`. Code such as `len(x)` would fail on a symbolic size.
    """

    def of_row(row: jax.Array) -> Any:
        return jax.tree.map(lambda result: result[0], function(row[None]))

    try:
        return _follow(graph, _traced(jax.vmap(of_row), [batch]), [batch])
    except Unsupported as error:
        operation = f"`{error.operation}` {error}".strip()
        raise UserError(
            f"The model cannot be exported to ONNX: it uses the operation {operation}, at {error.line}.\n"
            "Write that part with other operations and train again, or serve it with mitjax.load_run."
        ) from None


def _traced(function: Callable[..., Any], values: Sequence[Value]) -> Any:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in values))


def _follow(graph: Graph, traced: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, core.Literal)
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

    for equation in jaxpr.eqns:
        if not equation.outvars:  # Such as a print.
            continue
        try:
            results = _apply(graph, equation, list(map(read, equation.invars)))
        except Unsupported as error:
            # JAX's own functions have no lines to show. The line is then that of their caller.
            error.operation = error.operation or equation.primitive.name
            error.line = error.line or source_info_util.summarize(equation.source_info)
            raise
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(graph: Graph, equation: Any, inputs: list[Value]) -> Sequence[Value]:
    primitive, parameters = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return _follow(graph, parameters[_CALLS[primitive.name]], inputs)
    if primitive.name == "cond" and not isinstance(inputs[0], Tensor):
        # Of code for several platforms, the last branch is the general one: XLA's plain convolution.
        branch = -1 if parameters.get("branches_platforms") else int(inputs[0])
        return _follow(graph, parameters["branches"][branch], inputs[1:])

    shapes = [variable.aval.shape for variable in equation.outvars]
    has_batch = any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)
    if not has_batch and not any(isinstance(value, Tensor) for value in inputs):
        results = primitive.bind(*inputs, **parameters)
        return results if primitive.multiple_results else [results]
    # Some primitives, such as `searchsorted` in JAX 0.12, bring their own rewrite.
    is_composite = primitive.is_high(*(atom.aval for atom in equation.invars), **parameters)
    if rewrite := primitive.to_lojax if is_composite else REWRITES.get(primitive.name):
        rewritten = _traced(functools.partial(rewrite, **parameters), inputs)
        if rewritten.out_avals:
            return _follow(graph, rewritten, inputs)
    if primitive.name not in OPERATIONS:
        raise Unsupported
    result = jax.ShapeDtypeStruct(shapes[0], equation.outvars[0].aval.dtype)
    return [OPERATIONS[primitive.name](graph, result, *inputs, **parameters)]


def _power(x: jax.Array, *, y: int) -> jax.Array:
    product = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _split(x: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in edges]


def _tile(x: jax.Array, *, reps: Sequence[int]) -> jax.Array:
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis)
    return x


def _pad_between(x: jax.Array, filling: jax.Array, *, padding_config: Any) -> jax.Array | None:
    """Puts filling after every element, along a new axis that is then merged. The last of it is cropped."""
    if not any(gap for _, _, gap in padding_config):
        return None
    for axis, (_, _, gap) in enumerate(padding_config):
        if gap:
            after = [(0, gap * (each == axis + 1), 0) for each in range(x.ndim + 1)]
            x = lax.collapse(lax.pad(jnp.expand_dims(x, axis + 1), filling, after), axis, axis + 2)
    return lax.pad(x, filling, [(low, high - gap, 0) for low, high, gap in padding_config])


def _pad_then_convolve(x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array | None:
    """For transposed convolutions, which spread their input out and may crop it."""
    padding, spreads = options["padding"], options["lhs_dilation"]
    if max(spreads) == 1 and min(map(min, padding)) >= 0:
        return None
    amounts = [(0, 0, 0)] * x.ndim
    for axis, edges, spread in zip(options["dimension_numbers"].lhs_spec[2:], padding, spreads, strict=True):
        amounts[axis] = (*edges, spread - 1)
    plain = {"padding": ((0, 0),) * len(padding), "lhs_dilation": (1,) * len(padding)}
    return lax.conv_general_dilated_p.bind(
        lax.pad(x, jnp.zeros((), x.dtype), amounts), kernel, **options | plain
    )


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array | None:
    """ONNX chooses between two cases, and its runtime not between booleans."""
    if cases[0].dtype == bool:
        return lax.select_n(which, *(case.astype(jnp.int32) for case in cases)) > 0
    if which.dtype == bool:
        return None
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = lax.select(which == number, case, chosen)
    return chosen


def _unrolled_scan(
    *values: jax.Array, jaxpr: Any, length: int, reverse: bool, **options: Any
) -> list[jax.Array]:
    # JAX 0.10 counts the kinds of input, and 0.12 groups them.
    if "ft_in" in options:
        num_fixed, num_carried, _ = map(len, options["ft_in"].unpack())
    else:
        num_fixed, num_carried = options["num_consts"], options["num_carry"]
    fixed, carried = values[:num_fixed], values[num_fixed : num_fixed + num_carried]
    sequences, steps, direction = values[num_fixed + num_carried :], [], -1 if reverse else 1
    for index in range(length)[::direction]:
        results = jaxpr_as_fun(jaxpr)(*fixed, *carried, *(each[index] for each in sequences))
        carried = results[:num_carried]
        steps.append(results[num_carried:])
    return [*carried, *map(jnp.stack, zip(*steps[::direction], strict=True))]


def _unchanged(x: jax.Array, **_: Any) -> jax.Array:
    return x


# Primitives that ONNX lacks, written in JAX with those that it has. A rewrite takes the primitive's inputs
# and parameters. It returns None for a use that needs no rewriting.
REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "name", "sharding_constraint", "stop_gradient"), _unchanged),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "conv_general_dilated": _pad_then_convolve,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "exp2": lambda x, **_: 2**x,
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "integer_pow": _power,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "ne": lambda x, y: ~(x == y),
    "pad": _pad_between,
    "reduce_and": lambda x, *, axes, **_: (~x).sum(axes) == 0,
    "reduce_or": lambda x, *, axes, **_: x.sum(axes) > 0,
    "reduce_window_min": lambda x, **options: -lax.reduce_window_max_p.bind(-x, **options),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "scan": _unrolled_scan,
    "select_n": _select,
    "split": _split,
    "square": lambda x: x * x,
    "stack": lambda *values, axis: lax.concatenate([jnp.expand_dims(x, axis) for x in values], axis),
    "tile": _tile,
    "unstack": lambda x, *, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}
