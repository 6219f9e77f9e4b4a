"""A network as another library stores it: a ResNet as in timm, and a transformer as in Transformers."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL import Image

from mitjax.errors import UserError
from mitjax.models import cards, torch_layout, transformers_layout
from mitjax.models.architectures import ARCHITECTURES
from mitjax.models.vit import VisionTransformer
from mitjax.runs.trained import Run

_TIMM_WIDTH = 64
# timm builds this one from its neighbour, with other depths.
_TIMM_NAMES = {"resnet110": "resnet101"}
_TRANSFORMERS_CLASSES = {"vit": "ViTForImageClassification", "dinov2": "Dinov2ForImageClassification"}


class Layout(NamedTuple):
    """`card` and `preprocessor` are the contents of `config.json` and `preprocessor_config.json`."""

    tensors: dict[str, np.ndarray]
    card: dict[str, Any]
    preprocessor: dict[str, Any] | None = None
    warning: str | None = None


def lay_out(model: nnx.Module, run: Run, config: ConfigDict) -> Layout:
    if isinstance(model, VisionTransformer):
        return _as_in_transformers(model, run, config)
    tensors, name = torch_layout.torch_tensors(model), config.model.name
    card = {
        "architecture": _TIMM_NAMES.get(name, name),
        "num_classes": len(run.class_names),
        "label_names": run.class_names,
        "pretrained_cfg": {
            "input_size": [3, run.image_size, run.image_size],
            "interpolation": "bilinear" if run.decoding.centre_crop else "bicubic",
            "crop_pct": run.decoding.centre_crop or 1.0,
            "crop_mode": "center" if run.decoding.centre_crop else "squash",
            "mean": list(config.data.mean),
            "std": list(config.data.std),
            "num_classes": len(run.class_names),
        },
    }
    if name in ARCHITECTURES:
        return _as_in_timm(tensors, card, config.model)
    warning = f"Neither timm nor Transformers has {name}. To serve it without mitjax, export it to ONNX."
    return Layout(tensors, card, warning=warning)


def _as_in_timm(tensors: dict[str, np.ndarray], card: dict[str, Any], model: ConfigDict) -> Layout:
    # PyTorch's BatchNorm keeps a count, which prediction does not use.
    norms = [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]
    counts = {f"{norm}num_batches_tracked": np.array(0, np.int64) for norm in norms}
    # Where the network differs from all that timm's arguments can build.
    changes = []
    if model.stem == "cifar":
        changes.append("conv1 is 3x3 with stride 1 and padding 1, and there is no maxpool")
    if model.width != _TIMM_WIDTH:
        changes.append(f"conv1 and bn1 give {model.width} channels to layer1.0, and not {_TIMM_WIDTH}")
    card = card | {
        "num_features": tensors["fc.weight"].shape[1],
        "model_args": {
            "layers": ARCHITECTURES[model.name].depths,
            "channels": [model.width * 2**group for group in range(4)],
        },
        "pretrained_cfg": card["pretrained_cfg"] | {"first_conv": "conv1", "classifier": "fc"},
        "mitjax": {"changes_to_timm": changes},
    }
    warning = f"timm's ResNet takes these weights only after a change: {'; '.join(changes)}."
    return Layout(tensors | counts, card, warning=warning if changes else None)


def _as_in_transformers(model: VisionTransformer, run: Run, config: ConfigDict) -> Layout:
    kind, width, shape = config.model.name, config.model.width, model.embedding.shape
    # Transformers' ViT takes only the size of its positions, so they are written for the run's.
    shape = dataclasses.replace(shape, grid=run.image_size // shape.patch, mlp=shape.hidden(width))
    card = cards.card_of_transformer(kind, width, shape)
    if cards.network_of(kind, card)["transformer"] != str(shape):
        raise UserError(
            f"Transformers' {kind} cannot have this run's MLP (mlp={shape.mlp},gated={shape.gated} in "
            "model.transformer). Export it to ONNX: end --out in .onnx."
        )
    card |= {
        "architectures": [_TRANSFORMERS_CLASSES[kind]],
        "id2label": dict(enumerate(run.class_names)),
        "label2id": {name: number for number, name in enumerate(run.class_names)},
    }
    ours = torch_layout.torch_tensors(model)
    ours["embedding.positions"] = np.asarray(model.embedding.positions_for(shape.grid, shape.grid))
    tensors = {}
    for name, tensor in ours.items():
        name = transformers_layout.their_name(name, kind, bool(shape.gated))
        tensors[name if name.startswith(transformers_layout.HEAD) else f"{kind}.{name}"] = tensor
    if kind == "dinov2":
        tensors[f"{kind}.{transformers_layout.MASK_TOKEN}"] = np.zeros((1, width), np.float32)
    return Layout(tensors, card, _preprocessor(run, config.data))


def _preprocessor(run: Run, data: ConfigDict) -> dict[str, Any]:
    square, share = {"height": run.image_size, "width": run.image_size}, run.decoding.centre_crop
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": round(run.image_size / share)} if share else square,
        "resample": int(Image.Resampling.BILINEAR if share else Image.Resampling.BICUBIC),
        "do_center_crop": bool(share),
        "crop_size": square,
        "image_mean": list(data.mean),
        "image_std": list(data.std),
    }
