"""Traces a JAX function, and adds what it does to an ONNX graph.

The library jax2onnx does this too, but it needs an older orbax than our checkpoints do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from mitjax.errors import UserError
from mitjax.export.graph import Graph, Tensor, Unsupported, Value
from mitjax.export.operations import OPERATIONS
from mitjax.export.rewrites import REWRITES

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
