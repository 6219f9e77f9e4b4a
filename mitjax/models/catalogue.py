"""The networks that `model.name` can name. To add a family of them, write its file and add a row."""

import os
from collections.abc import Callable

from flax import nnx
from ml_collections import ConfigDict

from mitjax.config.user_code import Function
from mitjax.errors import UserError
from mitjax.models import user_models
from mitjax.models.cards import Classifier
from mitjax.models.family import Export, Family
from mitjax.models.frozen import Frozen, unwrapped
from mitjax.models.quicknet import QuickNets
from mitjax.models.resnet import ResNets
from mitjax.models.vit import VisionTransformers

_FAMILIES = (
    ResNets(),
    QuickNets(),
    VisionTransformers(),
)
NETWORKS: dict[str, Family] = {name: family for family in _FAMILIES for name in family.names}

# Puts pretrained weights into a new network.
LoadPretrained = Callable[[nnx.Module], None]

# The weight, its gradient and its momentum, in float32.
_BYTES_PER_WEIGHT = 12


def family_of(model: ConfigDict) -> Family:
    """`model` is that part of a config. A user's own model has a family's defaults."""
    return Family() if model.function else NETWORKS[model.name]


def check_fits_in_memory(model: ConfigDict) -> None:
    """Keys that are still to come from pretrained weights may be None."""
    if model.name is None or model.width is None:
        return
    needed = _BYTES_PER_WEIGHT * family_of(model).num_weights(model)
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
        model = family_of(config.model).build(config.model, num_classes, dtype=config.dtype, seed=config.seed)
    if load_pretrained:
        load_pretrained(model)
    return Frozen(model, config.data.image_size) if config.model.freeze else model


def describe_model(config: ConfigDict) -> str:
    model = config.model
    parts = [f"{key} {model[key]}" for key in family_of(model).options if key != "transformer"]
    if model.function:
        parts.append(f"from {model.function}")
    if model.pretrained:
        parts.append(f"from {model.pretrained} with {'its' if model.keep_head else 'a new'} head")
    return ", ".join([model.name, *parts, *["frozen but for the head"] * model.freeze])


def export_network(model: nnx.Module, config: ConfigDict, classifier: Classifier) -> Export:
    """As its family's library stores it. The card's `mitjax` names the network in our own keys."""
    family = family_of(config.model)
    keys = {key: config.model[key] for key in ("name", *family.options)}
    export = family.export(unwrapped(model), keys, classifier)
    return export._replace(card=export.card | {"mitjax": {"model": keys, **export.card.get("mitjax", {})}})
