"""An ONNX graph under construction, whose tensors stand for JAX's arrays.

Our arrays have their channels last, ONNX's convolutions want them first, and tracing adds many axes of
size 1. So a tensor only notes where its axes lie, and is moved when an operation needs them elsewhere.
A ResNet then has one transposition, and a runtime can fuse each convolution with what follows it.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

OPSET = 18
BATCH = "N"

# For each axis of an ONNX tensor, the array's axis that it holds. None is an axis of size 1.
Layout = tuple[int | None, ...]


class Unsupported(Exception):
    """An operation that has no translation. A message says which use of it has none."""

    operation = line = ""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array that depends on the images. `shape` and `dtype` are JAX's, and one size may be symbolic."""

    name: str
    shape: tuple[Any, ...]
    dtype: Any
    layout: Layout

    @property
    def ndim(self) -> int:
        return len(self.shape)


Value = Tensor | np.ndarray | jax.Array


def tensor(name: str, like: Any, layout: Iterable[int | None] | None = None) -> Tensor:
    """With the shape and type of `like`. Without a layout, its axes are in their own order."""
    return Tensor(name, tuple(like.shape), like.dtype, _layout_for(like.shape, layout))


def long_axes(shape: Sequence[Any]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def stored_type(dtype: Any) -> np.dtype:
    """Runtimes have kernels for few types, so all floats are float32, and all integers int64."""
    if dtype == np.bool_:
        return np.dtype(dtype)
    for kind, wide in ((jnp.floating, np.float32), (jnp.integer, np.int64)):
        if jnp.issubdtype(dtype, kind):
            return np.dtype(wide)
    raise Unsupported(f"with values of type {dtype}")


class Graph:
    def __init__(self, input_name: str, shape: Sequence[int], dtype: Any) -> None:
        """`shape` is that of one row of the input."""
        self._input = _declaration(input_name, shape, dtype)
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        (batch,) = jax.export.symbolic_shape(BATCH)
        self.input = tensor(input_name, jax.ShapeDtypeStruct((batch, *shape), dtype))

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, unless an equal one exists, and names its result. Inputs are names or constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{operator}_{len(self._nodes)}"
        node = onnx.helper.make_node(operator, names, [name], name, **attributes)
        return self._nodes.setdefault(repr((operator, names, attributes)), node).name

    def cast(self, name: str, dtype: Any) -> str:
        return self.node("Cast", name, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def arranged(self, value: Value, layout: Iterable[int | None] | None = None) -> str:
        """The name of the value with its axes in that layout, which may leave out those of size 1."""
        wanted = _layout_for(value.shape, layout)
        order = [axis for axis in wanted if axis is not None]
        if not isinstance(value, Tensor):
            array = np.asarray(value, stored_type(value.dtype))
            sizes = [1 if axis is None else array.shape[axis] for axis in wanted]
            return self._constant(np.moveaxis(array, order, range(len(order))).reshape(sizes))
        name, held = value.name, list(value.layout)
        if held == list(wanted):
            return name
        if spare := [place for place, axis in enumerate(held) if axis is None]:
            name, held = self.node("Squeeze", name, spare), [axis for axis in held if axis is not None]
        if held != order:
            name = self.node("Transpose", name, perm=[held.index(axis) for axis in order])
        if added := [place for place, axis in enumerate(wanted) if axis is None]:
            name = self.node("Unsqueeze", name, added)
        return name

    def sizes(self, shape: Sequence[Any]) -> str:
        """A shape as a tensor. A symbolic size in it must be the batch's own."""
        if any(map(jax.export.is_symbolic_dim, shape)):
            batch = self.node("Shape", self.input.name, end=1)
            parts = [batch if size == self.input.shape[0] else [size] for size in shape]
            return self.node("Concat", *parts, axis=0)
        return self._constant(shape)

    def add_output(self, name: str, value: Value, dtype: Any) -> None:
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._nodes[name] = onnx.helper.make_node("Cast", [self.arranged(value)], [name], name, to=to)
        self._outputs.append(_declaration(name, value.shape[1:], dtype))

    def num_bytes(self) -> int:
        return sum(len(constant.raw_data) for constant in self._constants.values())

    def model(self, **fields: Any) -> onnx.ModelProto:
        # A runtime warns of each constant that nothing reads.
        nodes, needed = [], {output.name for output in self._outputs}
        for node in reversed(self._nodes.values()):
            if node.name in needed:
                nodes.append(node)
                needed.update(node.input)
        constants = [constant for constant in self._constants.values() if constant.name in needed]
        graph = onnx.helper.make_graph(nodes[::-1], "classifier", [self._input], self._outputs, constants)
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        return onnx.helper.make_model_gen_version(graph, opset_imports=opsets, **fields)

    def _constant(self, value: Any) -> str:
        """Python's lists and numbers are sizes or axes."""
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        key = f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        if key not in self._constants:
            self._constants[key] = onnx.numpy_helper.from_array(array, f"constant_{len(self._constants)}")
        return self._constants[key].name


def _layout_for(shape: Sequence[Any], layout: Iterable[int | None] | None) -> Layout:
    axes = range(len(shape)) if layout is None else layout
    return tuple(None if axis is None or shape[axis] == 1 else int(axis) for axis in axes)


def _declaration(name: str, row_shape: Sequence[int], dtype: Any) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, kind, [BATCH, *map(int, row_shape)])
