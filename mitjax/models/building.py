"""From the `model` keys of a config to a network."""

from flax import nnx
from ml_collections import ConfigDict

from mitjax.config.user_code import Function
from mitjax.methods.mixing import Stage
from mitjax.models import pretrained, user_models
from mitjax.models.resnet import ResNet


def build_model(config: ConfigDict, num_classes: int) -> nnx.Module:
    """The network at the start of training, initialised from `config.seed`."""
    model = config.model
    if model.function:
        return user_models.build(Function.parse(model.function), config, num_classes)
    resnet = ResNet(
        model.name, num_classes, width=model.width, stem=model.stem, dtype=config.dtype, seed=config.seed
    )
    if model.pretrained:
        pretrained.read_weights(model.pretrained).load_into(resnet, with_head=False)
    return resnet


def describe_model(config: ConfigDict) -> str:
    model = config.model
    if model.function:
        return f"{model.name}, from {model.function}"
    origin = f", from {model.pretrained} with a new head" if model.pretrained else ""
    return f"{model.name}, width {model.width}, {model.stem} stem{origin}"


def stages_of(model: nnx.Module) -> list[Stage]:
    """A model without `stages` is one stage."""
    return list(getattr(model, "stages", [model]))
