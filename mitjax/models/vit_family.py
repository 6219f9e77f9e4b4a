"""The family of the vision transformers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from mitjax.config.recipe import Recipe, Recipes
from mitjax.errors import UserError
from mitjax.models import cards, torch_layout
from mitjax.models.architectures import Transformer
from mitjax.models.family import Contents, Export, Family, Keys
from mitjax.models.torch_layout import Tensors
from mitjax.models.vit import VisionTransformer

# Smaller images are enlarged, and larger ones would take long.
_LEAST_GRID, _MOST_PIXELS = 7, 224
_FROZEN = Recipe("training a head on a frozen transformer", 100, (3, 10), 1e-3, 0.02)

_CLASSES = {"vit": "ViTForImageClassification", "dinov2": "Dinov2ForImageClassification"}
# Those that are read, and those of parts that a classifier lacks or that its tensors replace.
_HARMLESS = """
    hidden_size num_hidden_layers num_attention_heads patch_size image_size layer_norm_eps qkv_bias
    intermediate_size mlp_ratio use_swiglu_ffn
    encoder_stride pooler_act pooler_output_size use_mask_token apply_layernorm reshape_hidden_states
    layerscale_value
"""
_SHARED_NAMES = {
    r"^embedding\.class_token": "embeddings.cls_token",
    r"^embedding\.positions": "embeddings.position_embeddings",
    r"^embedding\.projection": "embeddings.patch_embeddings.projection",
    r"^blocks\.": "encoder.layer.",
    r"\.(query|key|value)\.": r".attention.attention.\1.",
    r"\.out\.": ".attention.output.dense.",
    r"\.gain(\d)": r".layer_scale\1.lambda1",
    r"^norm\.": "layernorm.",
    r"^fc\.": "classifier.",
}
_VIT_NAMES = {
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.up\.": ".intermediate.dense.",
    r"\.down\.": ".output.dense.",
}
_DINOV2_NAMES = {r"\.up\.": ".mlp.fc1.", r"\.down\.": ".mlp.fc2."}
_GATED_NAMES = {r"\.up\.": ".mlp.weights_in.", r"\.down\.": ".mlp.weights_out."}
_MASK_TOKEN = "embeddings.mask_token"


class VisionTransformers(Family):
    """Read and exported as the library Transformers saves them."""

    names, options, needs_head = tuple(_CLASSES), ("width", "transformer"), False
    recipes = Recipes(
        Recipe("training a transformer from scratch", 1000, (15, 30), 1e-3, 0.1, warmup=0.1),
        Recipe("fine-tuning a transformer", 100, (3, 10), 1e-5, 1e-3, warmup=0.1, head=_FROZEN),
        _FROZEN,
    )

    def build(self, keys: Keys, num_classes: int, *, dtype: DTypeLike, seed: int) -> VisionTransformer:
        options = {key: keys[key] for key in self.options}
        return VisionTransformer(keys["name"], num_classes, **options, dtype=dtype, seed=seed)

    def num_weights(self, keys: Keys) -> int:
        return _shape(keys).num_weights(keys["width"])

    def canonical(self, keys: Keys) -> Keys:
        return {"transformer": str(_shape(keys))}

    def sides(self, keys: Keys) -> range:
        shape = _shape(keys)
        most = min(shape.grid, max(_LEAST_GRID, _MOST_PIXELS // shape.patch))
        return range(min(_LEAST_GRID, most) * shape.patch, most * shape.patch + 1, shape.patch)

    def check_side(self, keys: Keys, side: int) -> None:
        _shape(keys).check_sides(side)

    def keys_of(self, card: cards.Card) -> Keys | None:
        if card.model_type not in self.names:
            return None
        card.check_transformers({"hidden_act": ["gelu"]}, _HARMLESS)
        width, shape = card.settings["hidden_size"], _shape_in(card.settings)
        return {"name": card.model_type, "width": width, "transformer": str(shape)}

    def read(self, card: cards.Card, keys: Keys, tensors: Tensors) -> Contents:
        file_name = _name_in_transformers(keys)
        tensors = {name.removeprefix(f"{keys['name']}."): each for name, each in tensors.items()}
        # Only pretraining needs the first, and no classifier reads the second.
        tensors = {
            name: each for name, each in tensors.items() if not name.startswith((_MASK_TOKEN, "pooler."))
        }
        if not card.settings.get("qkv_bias", True):
            for block, part in itertools.product(range(_shape(keys).depth), ("query", "key", "value")):
                tensors[file_name(f"blocks.{block}.{part}.bias")] = np.zeros(keys["width"], "f")
        return Contents(keys, tensors, file_name)

    def normalisation(self, card: cards.Card) -> cards.Normalisation:
        return card.normalisation(cards.HALVES if card.model_type == "vit" else cards.IMAGENET)

    def export(self, model: VisionTransformer, keys: Keys, classifier: cards.Classifier) -> Export:
        kind, width, shape = keys["name"], keys["width"], _shape(keys)
        # Transformers' ViT takes only the size of its positions, so they are written for the run's.
        shape = dataclasses.replace(shape, grid=classifier.image_size // shape.patch, mlp=shape.hidden(width))
        if _shape_in(card := _nearest_card(kind, width, shape)) != shape:
            raise UserError(
                f"Transformers' {kind} cannot have this run's MLP (mlp={shape.mlp},gated={shape.gated} in "
                "model.transformer). Export it to ONNX: end --out in .onnx."
            )
        ours, file_name = torch_layout.torch_tensors(model), _name_in_transformers(keys)
        ours["embedding.positions"] = np.asarray(model.embedding.positions_for(shape.grid, shape.grid))
        tensors = {
            file_name(name) if name.startswith("fc.") else f"{kind}.{file_name(name)}": tensor
            for name, tensor in ours.items()
        }
        if kind == "dinov2":
            tensors[f"{kind}.{_MASK_TOKEN}"] = np.zeros((1, width), np.float32)
        card |= classifier.transformers_card(_CLASSES[kind])
        return Export(tensors, card, classifier.transformers_preprocessor())


def _shape(keys: Keys) -> Transformer:
    return Transformer.parse(keys["transformer"], keys["width"])


def _name_in_transformers(keys: Keys) -> Callable[[str], str]:
    own = _VIT_NAMES if keys["name"] == "vit" else _GATED_NAMES if _shape(keys).gated else _DINOV2_NAMES
    return functools.partial(torch_layout.renamed, _SHARED_NAMES | own)


def _shape_in(card: cards.Settings) -> Transformer:
    def side(key: str) -> int:
        if len(sides := np.unique(card[key])) != 1:
            raise ValueError(f"{key} is {card[key]}, which is no square")
        return int(sides[0])

    is_vit, width = card["model_type"] == "vit", int(card["hidden_size"])
    gated = not is_vit and bool(card.get("use_swiglu_ffn"))
    mlp = int(card["intermediate_size"] if is_vit else width * card["mlp_ratio"])
    return Transformer(
        depth=int(card["num_hidden_layers"]),
        heads=int(card["num_attention_heads"]),
        patch=side("patch_size"),
        grid=side("image_size") // side("patch_size"),
        # A gate has two thirds of the width, in whole eights.
        mlp=-(-int(mlp * 2 / 3) // 8) * 8 if gated else mlp,
        gated=int(gated),
        epsilon=float(card["layer_norm_eps"]),
    )


def _nearest_card(kind: str, width: int, shape: Transformer) -> dict[str, Any]:
    """Transformers' ViT has no gate, and its DINOv2 a whole `mlp_ratio`."""
    hidden, gated = shape.hidden(width), bool(shape.gated)
    ratio = max(1, round(hidden / width * (1.5 if gated else 1)))
    return {
        "model_type": kind,
        "hidden_size": width,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "patch_size": shape.patch,
        "image_size": shape.grid * shape.patch,
        "layer_norm_eps": shape.epsilon,
        "hidden_act": "gelu",
        **({"intermediate_size": hidden} if kind == "vit" else {"mlp_ratio": ratio, "use_swiglu_ffn": gated}),
    }
