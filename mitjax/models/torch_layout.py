"""A network's variables under PyTorch's names and in its order of axes."""

import re
from collections.abc import Mapping

import numpy as np
from flax import nnx

Tensors = Mapping[str, np.ndarray]

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# By rank: Flax keeps (in, out) and (height, width, in, out); PyTorch (out, in) and (out, in, height, width).
# Rank 3 is a transformer's tokens.
_TORCH_AXES = {1: (0,), 2: (1, 0), 3: (0, 1, 2), 4: (3, 2, 0, 1)}


def variables_by_torch_name(tree: nnx.Module | nnx.State) -> dict[str, nnx.Variable]:
    state = nnx.state(tree) if isinstance(tree, nnx.Module) else tree
    return {
        ".".join([*map(str, path[:-1]), _TORCH_NAMES.get(str(path[-1]), str(path[-1]))]): variable
        for path, variable in nnx.to_flat_state(state)
    }


def torch_shape(variable: nnx.Variable) -> tuple[int, ...]:
    return tuple(variable.shape[axis] for axis in _TORCH_AXES[len(variable.shape)])


def assign(model: nnx.Module, tensors: Tensors) -> None:
    """Sets the model's variables that `tensors` names."""
    variables = variables_by_torch_name(model)
    for name, tensor in tensors.items():
        variables[name].set_value(tensor.transpose(np.argsort(_TORCH_AXES[tensor.ndim])))


def torch_tensors(model: nnx.Module) -> dict[str, np.ndarray]:
    """The inverse of `assign`."""
    return {
        name: np.ascontiguousarray(
            np.asarray(variable.get_value()).transpose(_TORCH_AXES[len(variable.shape)])
        )
        for name, variable in variables_by_torch_name(model).items()
    }


def renamed(rewrites: Mapping[str, str], name: str) -> str:
    """Another library's name for a tensor. `rewrites` are patterns and replacements, and apply in order."""
    for pattern, replacement in rewrites.items():
        name = re.sub(pattern, replacement, name)
    return name
