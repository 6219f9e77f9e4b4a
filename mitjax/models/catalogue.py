"""The networks that `model.name` can name. To add one, write its module and add a row."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from flax import nnx
from ml_collections import ConfigDict

from mitjax.config.user_code import Function
from mitjax.models import pretrained, user_models
from mitjax.models.architectures import ARCHITECTURES
from mitjax.models.resnet import ResNet


class Network(NamedTuple):
    """`build(num_classes, dtype=, seed=, **options)` gives an NNX module. Options are keys below `model`."""

    build: Callable[..., nnx.Module]
    options: tuple[str, ...] = ()


NETWORKS = {name: Network(functools.partial(ResNet, name), ("width", "stem")) for name in ARCHITECTURES}


def build_model(config: ConfigDict, num_classes: int, *, load_pretrained: bool = True) -> nnx.Module:
    """The network at the start of training, initialised from `config.seed`.

    One that a checkpoint will fill need not `load_pretrained`.
    """
    if config.model.function:
        return user_models.build(Function.parse(config.model.function), config, num_classes)
    network = NETWORKS[config.model.name]
    options = {key: config.model[key] for key in network.options}
    model = network.build(num_classes, dtype=config.dtype, seed=config.seed, **options)
    if config.model.pretrained and load_pretrained:
        pretrained.read_weights(config.model.pretrained).load_into(model, with_head=False)
    return model


def describe_model(config: ConfigDict) -> str:
    model = config.model
    if model.function:
        return f"{model.name}, from {model.function}"
    options = [f"{key} {model[key]}" for key in NETWORKS[model.name].options]
    origin = [f"from {model.pretrained} with a new head"] if model.pretrained else []
    return ", ".join([model.name, *options, *origin])
