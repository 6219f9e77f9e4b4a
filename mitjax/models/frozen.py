"""`model.freeze`: a network of which only the head learns. The head is its last stage."""

from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.interpreters import partial_eval

from mitjax.errors import UserError
from mitjax.methods.interface import forward, stages_of
from mitjax.methods.mixing import Stage
from mitjax.models.layers import Fixed


class Frozen(nnx.Module):
    """The body's weights are no longer parameters, so no gradient, decay or optimiser state is made for them.

    The body also stays in evaluation mode: BatchNorm keeps its statistics, and dropout drops nothing.
    """

    def __init__(self, network: nnx.Module, image_size: int) -> None:
        graph, state = nnx.split(network)
        head = parameters_of_head(network, image_size, "model.freeze")

        def held(path: tuple[Any, ...], variable: nnx.Variable) -> nnx.Variable:
            is_held = isinstance(variable, nnx.Param) and path not in head
            return Fixed(variable.get_value(), **variable.get_metadata()) if is_held else variable

        self.network = nnx.merge(graph, nnx.map_state(held, state))

    @property
    def stages(self) -> list[Stage]:
        body = nnx.clone(self.network)
        body.eval()
        return [*stages_of(body)[:-1], stages_of(self.network)[-1]]

    def __call__(self, images: jax.Array) -> jax.Array:
        return forward(self.stages, images)

    # A user's network may have its own way to change modes.
    def train(self, **attributes: Any) -> None:
        self.network.train(**attributes)

    def eval(self, **attributes: Any) -> None:
        self.network.eval(**attributes)

    def start_from(self, images: jax.Array) -> None:
        if hasattr(self.network, "start_from"):
            self.network.start_from(images)


def unwrapped(model: nnx.Module) -> nnx.Module:
    return model.network if isinstance(model, Frozen) else model


def parameters_of_head(network: nnx.Module, image_size: int, key: str) -> set[tuple[Any, ...]]:
    """The paths of those that the logits depend on, and the last stage's input does not. `key` needs them.

    A stage can be any function, so only a trace tells which parameters it reads.
    """
    graph, parameters, *rest = nnx.split(network, nnx.Param, ...)
    flat = nnx.to_flat_state(parameters)
    paths, variables = flat.paths, flat.leaves

    def features_and_logits(images: jax.Array, *variables: nnx.Variable) -> tuple[jax.Array, jax.Array]:
        copy = nnx.merge(graph, nnx.from_flat_state(zip(paths, variables, strict=True)), *rest, copy=True)
        copy.eval()
        *body, head = stages_of(copy)
        features = forward(body, images)
        return features, head(features)

    traced = jax.make_jaxpr(features_and_logits)(np.zeros((2, image_size, image_size, 3), "f"), *variables)
    owners = [
        path for path, variable in zip(paths, variables, strict=True) for _ in jax.tree.leaves(variable)
    ]

    def read_for(outputs: list[bool]) -> set[tuple[Any, ...]]:
        _, (_, *are_read) = partial_eval.dce_jaxpr(traced.jaxpr, outputs)
        return {path for path, is_read in zip(owners, are_read, strict=True) if is_read}

    num_features = len(traced.out_avals) - 1
    head = read_for([True] * (num_features + 1)) - read_for([True] * num_features + [False])
    if len(stages_of(network)) < 2 or not head:
        fault = "this model has no stages" if len(stages_of(network)) < 2 else "it has no weights of its own"
        raise UserError(
            f"{key} sets the last stage apart, and {fault}. "
            f"Give the model `stages` of which the last is its head, or leave {key} out."
        )
    return head
