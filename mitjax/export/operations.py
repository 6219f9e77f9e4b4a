"""JAX's primitives as ONNX nodes. To add one, write `rule(graph, result, *inputs, **parameters)` and a row.

`result` has the shape and type that JAX expects. A primitive that other primitives can express is simpler to
add to `REWRITES` in `translation.py`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from mitjax.export.graph import (
    Graph,
    Layout,
    Tensor,
    Unsupported,
    Value,
    long_axes,
    stored_type,
    tensor,
)

Result = jax.ShapeDtypeStruct


def _shared_layout(result: Result, values: Sequence[Value]) -> Layout:
    """That of an input which has all of the result's axes, so that it need not be moved."""
    layouts = (value.layout for value in values if isinstance(value, Tensor))
    needed = set(long_axes(result.shape))
    return next((layout for layout in layouts if needed <= set(layout)), tuple(range(result.ndim)))


def _elementwise(operator: str, graph: Graph, result: Result, *values: Value, **_: Any) -> Tensor:
    layout = _shared_layout(result, values)
    if operator in ("And", "Or", "Xor", "Not") and result.dtype != np.bool_:
        raise Unsupported("on integers")
    names = (graph.arranged(value, layout if long_axes(value.shape) else ()) for value in values)
    attributes = {"fmod": 1} if operator == "Mod" else {}
    return tensor(graph.node(operator, *names, **attributes), result, layout)


def _maximum(graph: Graph, result: Result, x: Value, y: Value) -> Tensor:
    # Runtimes fuse a Relu into the convolution before it, but not a Max.
    if not isinstance(y, Tensor) and y.ndim == 0 and y == 0 and stored_type(y.dtype) == np.float32:
        return _elementwise("Relu", graph, result, x)
    return _elementwise("Max", graph, result, x, y)


def _select(graph: Graph, result: Result, which: Value, *cases: Value) -> Tensor:
    return _elementwise("Where", graph, result, which, *reversed(cases))


def _convert(graph: Graph, result: Result, x: Tensor, **_: Any) -> Tensor:
    wanted = stored_type(result.dtype)
    return tensor(x.name if stored_type(x.dtype) == wanted else graph.cast(x.name, wanted), result, x.layout)


def _relabelled(x: Tensor, result: Result, places: Iterable[tuple[int, int]]) -> Tensor:
    """The same ONNX tensor as another array. `places` pairs each old axis with its new one."""
    new = dict(places)
    return tensor(x.name, result, (None if axis is None else new[axis] for axis in x.layout))


def _transpose(graph: Graph, result: Result, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return _relabelled(x, result, ((old, new) for new, old in enumerate(permutation)))


def _reshape(graph: Graph, result: Result, x: Tensor, *, dimensions: Any = None, **_: Any) -> Tensor:
    old, new = long_axes(x.shape), long_axes(result.shape)
    if [x.shape[axis] for axis in old] == [result.shape[axis] for axis in new] and dimensions is None:
        return _relabelled(x, result, zip(old, new, strict=True))
    return _reshaped(graph, graph.arranged(x, dimensions or old), result)


def _reshaped(graph: Graph, name: str, result: Result) -> Tensor:
    sizes = [-1 if jax.export.is_symbolic_dim(size) else size for size in result.shape]
    return tensor(graph.node("Reshape", name, sizes), result)


def _broadcast(graph: Graph, result: Result, x: Value, *, broadcast_dimensions: Any, **_: Any) -> Tensor:
    if isinstance(x, Tensor) and len(long_axes(x.shape)) == len(long_axes(result.shape)):
        return _relabelled(x, result, enumerate(broadcast_dimensions))
    sources = {new: old for old, new in enumerate(broadcast_dimensions)}
    name = graph.arranged(x, map(sources.get, range(result.ndim)))
    return tensor(graph.node("Expand", name, graph.sizes(result.shape)), result)


def _concatenate(graph: Graph, result: Result, *values: Value, dimension: int) -> Tensor:
    layout = _shared_layout(result, values)
    names = (graph.arranged(value, layout) for value in values)
    return tensor(graph.node("Concat", *names, axis=layout.index(dimension)), result, layout)


def _sliced(graph: Graph, result: Result, x: Tensor, ranges: dict[int, tuple[int, int, int]]) -> Tensor:
    """`ranges` holds the start, end and step of some axes."""
    rows = [
        (*ranges[axis][:2], place, ranges[axis][2]) for place, axis in enumerate(x.layout) if axis in ranges
    ]
    name = graph.node("Slice", x.name, *zip(*rows, strict=True)) if rows else x.name
    return tensor(name, result, x.layout)


def _slice(
    graph: Graph, result: Result, x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Tensor:
    ranges = enumerate(zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True))
    return _sliced(graph, result, x, {a: each for a, each in ranges if result.shape[a] != x.shape[a]})


def _dynamic_slice(graph: Graph, result: Result, x: Any, *starts: Any, **_: Any) -> Tensor:
    if any(isinstance(start, Tensor) for start in starts):
        raise Unsupported("at a place that depends on the images")
    ranges = {}
    for axis, (start, size, whole) in enumerate(zip(starts, result.shape, x.shape, strict=True)):
        if size != whole:
            first = min(max(int(start), 0), whole - size)
            ranges[axis] = (first, first + size, 1)
    return _sliced(graph, result, x, ranges)


def _reverse(graph: Graph, result: Result, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    return _sliced(graph, result, x, {axis: (-1, -x.shape[axis] - 1, -1) for axis in dimensions})


def _pad(graph: Graph, result: Result, x: Value, filling: Value, *, padding_config: Any) -> Tensor:
    """Only at the edges: `rewrites.py` does the rest. ONNX crops for a negative amount, as JAX does."""
    layout = _shared_layout(result, [x])
    if not set(long_axes(x.shape)) <= set(layout):
        layout = tuple(range(x.ndim))
    amounts = [0 if axis is None else padding_config[axis][side] for side in (0, 1) for axis in layout]
    name = graph.node("Pad", graph.arranged(x, layout), amounts, graph.arranged(filling))
    return tensor(name, result, layout)


def _gather(
    graph: Graph,
    result: Result,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    **_: Any,
) -> Tensor:
    """Indexing with arrays: each axis of `x` is picked from, or kept whole."""
    numbers = dimension_numbers
    paired, picked = numbers.operand_batching_dims, numbers.start_index_map
    if indices.ndim == 1 and not isinstance(indices, Tensor):  # What `vmap` makes of a dynamic slice.
        starts = dict(zip(picked, np.asarray(indices), strict=True))
        window = Result(slice_sizes, x.dtype)
        return _reshape(
            graph, result, _dynamic_slice(graph, window, x, *(starts.get(a, 0) for a in range(x.ndim)))
        )
    whole = [axis for axis in range(x.ndim) if axis not in (*paired, *picked)]
    if any(slice_sizes[a] != 1 for a in picked) or any(slice_sizes[a] != x.shape[a] for a in whole):
        raise Unsupported("of several windows, or of one that moves with the images")
    *index_axes, last = range(indices.ndim)
    first = numbers.start_indices_batching_dims
    index_order = [*first, *(axis for axis in index_axes if axis not in first)]
    places = graph.node("Max", graph.arranged(indices, [*index_order, last]), 0)
    places = graph.node("Min", places, [x.shape[axis] - 1 for axis in picked])
    name = graph.node(
        "GatherND", graph.arranged(x, [*paired, *picked, *whole]), places, batch_dims=len(paired)
    )

    from_indices = [axis for axis in range(result.ndim) if axis not in numbers.offset_dims]
    kept = [axis for axis in range(x.ndim) if axis not in (*paired, *numbers.collapsed_slice_dims)]
    from_x = dict(zip(kept, numbers.offset_dims, strict=True))
    return tensor(name, result, [*(from_indices[a] for a in index_order), *(from_x[a] for a in whole)])


def _reduce(
    operator: str, graph: Graph, result: Result, x: Tensor, *, axes: Sequence[int], **_: Any
) -> Tensor:
    places = [place for place, axis in enumerate(x.layout) if axis in axes]
    kept = {old: new for new, old in enumerate(axis for axis in range(x.ndim) if axis not in axes)}
    layout = [None if axis is None else kept[axis] for axis in x.layout if axis not in axes]
    return tensor(graph.node(operator, x.name, places, keepdims=0) if places else x.name, result, layout)


def _find(operator: str, graph: Graph, result: Result, x: Tensor, *, axes: Sequence[int], **_: Any) -> Tensor:
    return tensor(graph.node(operator, graph.arranged(x), axis=int(axes[0]), keepdims=0), result)


def _cumulative_sum(graph: Graph, result: Result, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return tensor(graph.node("CumSum", graph.arranged(x), axis, reverse=int(reverse)), result)


def _product(graph: Graph, result: Result, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Tensor:
    """Any `dot_general` is a stack of matrix products, once its axes are sorted and merged."""
    (x_summed, y_summed), (x_stacked, y_stacked) = dimension_numbers
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_stacked)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_stacked)]

    def matrices(value: Value, stacked: Sequence[int], *merged: Sequence[int]) -> str:
        groups = [*([axis] for axis in stacked), *merged]
        long = [[axis for axis in group if value.shape[axis] != 1] for group in groups]
        if all(len(group) <= 1 for group in long):
            return graph.arranged(value, [group[0] if group else None for group in long])
        shape = [math.prod(value.shape[axis] for axis in group) for group in groups]
        name = graph.arranged(value, [axis for group in long for axis in group])
        return _reshaped(graph, name, Result(shape, value.dtype)).name

    name = graph.node(
        "MatMul", matrices(x, x_stacked, x_free, x_summed), matrices(y, y_stacked, y_summed, y_free)
    )
    rows, columns = math.prod(x.shape[a] for a in x_free), math.prod(y.shape[a] for a in y_free)
    stack = Result((*result.shape[: len(x_stacked)], rows, columns), result.dtype)
    return _reshape(graph, result, tensor(name, stack))


def _convolve(graph: Graph, result: Result, x: Value, kernel: Value, **options: Any) -> Tensor:
    """Without gaps in the input or negative padding: `rewrites.py` takes those out."""
    if options["batch_group_count"] != 1 or jax.export.is_symbolic_dim(options["feature_group_count"]):
        raise Unsupported("with a kernel that depends on the images")
    x_layout, kernel_layout, layout = options["dimension_numbers"]
    name = graph.node(
        "Conv",
        graph.arranged(x, x_layout),
        graph.arranged(kernel, kernel_layout),
        strides=list(map(int, options["window_strides"])),
        dilations=list(map(int, options["rhs_dilation"])),
        pads=[int(pair[side]) for side in (0, 1) for pair in options["padding"]],
        group=int(options["feature_group_count"]),
    )
    return tensor(name, result, layout)


def _pool(is_sum: bool, graph: Graph, result: Result, x: Tensor, **options: Any) -> Tensor:
    window, strides, padding = (options[key] for key in ("window_dimensions", "window_strides", "padding"))
    if any(gap != 1 for gap in (*options["base_dilation"], *options["window_dilation"])):
        raise Unsupported("with dilation")
    moving = [a for a in range(x.ndim) if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    still = [axis for axis in long_axes(x.shape) if axis not in moving]
    # ONNX pools over all but the first two axes.
    batch, channels = still[0], still[-1] if len(still) > 1 else None
    pooled = sorted([*moving, *still[1:-1]])
    if not moving:
        return x
    layout = [batch, channels, *pooled]
    attributes = {
        "kernel_shape": [int(window[axis]) for axis in pooled],
        "strides": [int(strides[axis]) for axis in pooled],
        "pads": [int(padding[axis][side]) for side in (0, 1) for axis in pooled],
    }
    if not is_sum:
        return tensor(graph.node("MaxPool", graph.arranged(x, layout), **attributes), result, layout)
    mean = graph.node("AveragePool", graph.arranged(x, layout), count_include_pad=1, **attributes)
    return tensor(graph.node("Mul", mean, np.array(math.prod(window), stored_type(x.dtype))), result, layout)


_SAME_NAME = "abs add and ceil cos div erf exp floor log min mul neg not or pow sign sin sqrt sub tanh xor"
_ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "le_to": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "lt_to": "Less",
    "rem": "Mod",
}

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(_elementwise, operator) for name, operator in _ELEMENTWISE.items()},
    **{
        f"reduce_{kind}": functools.partial(_reduce, f"Reduce{kind.capitalize()}")
        for kind in ("max", "min", "prod", "sum")
    },
    "argmax": functools.partial(_find, "ArgMax"),
    "argmin": functools.partial(_find, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "cumsum": _cumulative_sum,
    "dot_general": _product,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "max": _maximum,
    "pad": _pad,
    "reduce_window_max": functools.partial(_pool, False),
    "reduce_window_sum": functools.partial(_pool, True),
    "reshape": _reshape,
    "rev": _reverse,
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda graph, result, x, **_: _reshape(graph, result, x),
    "transpose": _transpose,
}
