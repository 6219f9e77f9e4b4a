"""The networks that `model.name` can name. To add one, write its module and add a row."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flax import nnx
from ml_collections import ConfigDict

from mitjax.config.user_code import Function
from mitjax.errors import UserError
from mitjax.models import user_models
from mitjax.models.architectures import ARCHITECTURES, TRANSFORMERS, Transformer
from mitjax.models.frozen import Frozen
from mitjax.models.quicknet import QuickNet
from mitjax.models.resnet import ResNet
from mitjax.models.vit import VisionTransformer

# Puts pretrained weights into a new network.
LoadPretrained = Callable[[nnx.Module], None]


class Network(NamedTuple):
    """`build(num_classes, dtype=, seed=, **options)` gives an NNX module. Options are keys below `model`.

    `num_weights(**options)` is an estimate, by which a network too large for the machine is refused unbuilt.
    """

    build: Callable[..., nnx.Module]
    options: tuple[str, ...] = ()
    num_weights: Callable[..., int] = lambda **options: 0


NETWORKS = {
    name: Network(functools.partial(ResNet, name), ("width", "stem"), architecture.num_weights)
    for name, architecture in ARCHITECTURES.items()
}
NETWORKS["quicknet"] = Network(QuickNet, ("width",), QuickNet.num_weights)
NETWORKS |= {
    name: Network(
        functools.partial(VisionTransformer, name),
        ("width", "transformer"),
        lambda width, transformer: Transformer.parse(transformer, width).num_weights(width),
    )
    for name in TRANSFORMERS
}

# The weight, its gradient and its momentum, in float32.
_BYTES_PER_WEIGHT = 12


def check_fits_in_memory(model: ConfigDict) -> None:
    """`model` is that part of a config. Keys that are still to come from pretrained weights may be None."""
    if model.function or model.name is None or model.width is None:
        return
    network = NETWORKS[model.name]
    needed = _BYTES_PER_WEIGHT * network.num_weights(**{key: model[key] for key in network.options})
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise UserError(
            f"{model.name} at model.width={model.width} needs about {needed // 10**9:,} GB for its weights "
            f"alone, and this machine has {memory // 10**9:,} GB. Lower model.width; the paper's is 64."
        )


def build_model(
    config: ConfigDict,
    num_classes: int,
    *,
    load_pretrained: LoadPretrained | None = None,
    function: Function | None = None,
) -> nnx.Module:
    """The network at the start of training, initialised from `config.seed`.

    One that a checkpoint will fill needs no `load_pretrained`. `function` stands in for `model.function`.
    """
    if config.model.function:
        model = user_models.build(function or Function.parse(config.model.function), config, num_classes)
    else:
        model = build_network(config.model, num_classes, dtype=config.dtype, seed=config.seed)
    if load_pretrained:
        load_pretrained(model)
    return Frozen(model, config.data.image_size) if config.model.freeze else model


def build_network(model: ConfigDict | Mapping[str, Any], num_classes: int, **settings: Any) -> nnx.Module:
    """`model` is that part of a config."""
    network = NETWORKS[model["name"]]
    return network.build(num_classes, **settings, **{key: model[key] for key in network.options})


def describe_model(config: ConfigDict) -> str:
    model = config.model
    if model.function:
        parts = [f"from {model.function}"]
    else:
        parts = [f"{key} {model[key]}" for key in NETWORKS[model.name].options if key != "transformer"]
    if model.pretrained:
        parts.append(f"from {model.pretrained} with {'its' if model.keep_head else 'a new'} head")
    return ", ".join([model.name, *parts, *["frozen but for the head"] * model.freeze])
