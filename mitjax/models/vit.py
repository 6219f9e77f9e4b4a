"""Vision transformers: ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2023)."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mitjax.config.recipe import Recipe, Recipes
from mitjax.errors import UserError
from mitjax.methods.interface import forward
from mitjax.methods.mixing import Stage
from mitjax.methods.stacked import Stackable
from mitjax.models import cards, torch_layout
from mitjax.models.family import Contents, Export, Family, Keys
from mitjax.models.layers import Tunable
from mitjax.models.torch_layout import Tensors

# As many as a ResNet has, so that MIT-A makes the same number of rounds.
_NUM_GROUPS = 4
_STD = 0.02
# A new head starts almost silent. A loud one would send noise through a pretrained body.
_HEAD_STD = 1e-4
# Of Keys' cubic kernel. This is PyTorch's; `jax.image.resize` has -0.5.
_CUBIC_SLOPE = -0.75
# Those that cuDNN takes on every card from Ampere on.
_FUSED_HEAD_SIZES = range(8, 129, 8)


@dataclasses.dataclass(frozen=True)
class Transformer:
    """A vision transformer's shape, but for its width. The key `model.transformer` holds it as text.

    Attributes:
        patch: A patch's side, in pixels.
        grid: The patches along a side that have a learnt position. Other grids are interpolated from these.
        mlp: The hidden width of each block's MLP; 0 is four times the network's width.
        gated: 1 if that MLP is a SwiGLU.
        epsilon: LayerNorm's.
    """

    depth: int = 4
    heads: int = 2
    patch: int = 4
    grid: int = 8
    mlp: int = 0
    gated: int = 0
    epsilon: float = 1e-6

    @classmethod
    def parse(cls, text: str | None, width: int | None = None) -> "Transformer":
        """From "depth=12,heads=6". What it leaves out keeps its default."""
        kinds = {name: type(value) for name, value in vars(cls()).items()}
        try:
            pairs = [part.split("=") for part in (text or "").replace(",", " ").split()]
            shape = cls(**{name: kinds[name](value) for name, value in pairs})
            if not shape._is_possible():
                raise ValueError
        except (KeyError, ValueError) as error:
            raise UserError(f"model.transformer cannot be {text!r}. Give some or all of {cls()}.") from error
        if width and width % shape.heads:
            raise UserError(
                f"model.width={width} cannot be shared among the {shape.heads} heads of model.transformer. "
                f"Give a multiple of {shape.heads}."
            )
        return shape

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in vars(self).items())

    def hidden(self, width: int) -> int:
        return self.mlp or 4 * width

    def num_weights(self, width: int) -> int:
        block = 4 * width + (2 + self.gated) * self.hidden(width)
        return width * (self.depth * block + self.grid**2 + 3 * self.patch**2)

    def check_sides(self, *sides: int) -> None:
        for side in sides:
            if side % self.patch:
                below = side // self.patch * self.patch
                raise UserError(
                    f"The network cuts images into patches of {self.patch} pixels, which do not divide "
                    f"a side of {side}. Resize them, to {f'{below} or ' * bool(below)}{below + self.patch} "
                    "for example. In a run, data.image_size does that."
                )

    def _is_possible(self) -> bool:
        least = min(self.depth, self.heads, self.patch, self.grid)
        return least > 0 and self.mlp >= 0 and self.gated in (0, 1) and 0 < self.epsilon < math.inf


def _drawn(rng: np.random.Generator, shape: tuple[int, ...], std: float = _STD) -> nnx.Param:
    """Uniform, which is several times quicker to draw than normal."""
    return nnx.Param(jnp.asarray((rng.random(shape, np.float32) - 0.5) * (std * math.sqrt(12))))


def _filled(width: int, value: float) -> nnx.Param:
    return nnx.Param(jnp.asarray(np.full(width, value, np.float32)))


def _along_last(vector: nnx.Variable, x: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(vector[...], x.ndim)


def _bicubic(old: int, new: int) -> np.ndarray:
    """The [new, old] matrix that resamples a line, as PyTorch does without corner alignment."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t, a = np.abs(centres[:, None] - taps), _CUBIC_SLOPE
    weights = np.where(t <= 1, (a + 2) * t**3 - (a + 3) * t**2 + 1, a * (t**3 - 5 * t**2 + 8 * t - 4))
    return np.einsum("nt,nto->no", weights, taps.clip(0, old - 1)[..., None] == np.arange(old)).astype("f")


class _Dense(nnx.Module):
    """Computes in `dtype`. `inputs` may have several axes, which it merges."""

    def __init__(
        self,
        inputs: tuple[int, ...],
        outputs: int,
        dtype: DTypeLike,
        rng: np.random.Generator,
        std: float = _STD,
    ) -> None:
        self.kernel, self.bias = _drawn(rng, (*inputs, outputs), std), _filled(outputs, 0)
        self.dtype = jnp.dtype(dtype)

    def __call__(self, x: jax.Array, precision: str | None = None) -> jax.Array:
        kernel = self.kernel[...].astype(self.dtype).reshape(x.shape[-1], -1)
        x = jnp.matmul(x.astype(self.dtype), kernel, precision=precision)
        # Broadcast before it is narrowed, so that its gradient is added up in float32.
        return x + jnp.broadcast_to(self.bias[...], x.shape).astype(self.dtype)


class _LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.scale, self.bias, self.epsilon = _filled(width, 1), _filled(width, 0), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * _along_last(self.scale, x) + _along_last(self.bias, x)


class _Embedding(nnx.Module):
    def __init__(self, width: int, shape: Transformer, dtype: DTypeLike, rng: np.random.Generator) -> None:
        self.shape = shape
        self.projection = _Dense((shape.patch, shape.patch, 3), width, dtype, rng)
        self.class_token = _drawn(rng, (1, 1, width))
        self.positions = _drawn(rng, (1, 1 + shape.grid**2, width))

    def __call__(self, images: jax.Array, passes: int = 1) -> jax.Array:
        (batch, height, width, _), patch = images.shape, self.shape.patch
        self.shape.check_sides(height, width)
        rows, columns = height // patch, width // patch
        patches = images.reshape(batch, rows, patch, columns, patch * 3).swapaxes(2, 3)
        tokens = self.projection(patches.reshape(batch, rows * columns, -1))
        first = jnp.broadcast_to(self.class_token[...], (batch, *self.class_token.shape[1:]))
        return jnp.concatenate([first, tokens], 1) + self.positions_for(rows, columns)

    def positions_for(self, rows: int, columns: int) -> jax.Array:
        """The position embeddings of the class token, and of that many patches."""
        positions, grid = self.positions[...], self.shape.grid
        if rows == columns == grid:
            return positions
        square = positions[0, 1:].reshape(grid, grid, -1)
        resized = jnp.einsum(
            "ri,cj,ijw->rcw", _bicubic(grid, rows), _bicubic(grid, columns), square, precision="highest"
        )
        return jnp.concatenate([positions[:, :1], resized.reshape(1, rows * columns, -1)], 1)


class _Block(Tunable):
    def __init__(
        self, width: int, shape: Transformer, has_gains: bool, dtype: DTypeLike, rng: np.random.Generator
    ) -> None:
        dense = functools.partial(_Dense, dtype=dtype, rng=rng)
        self.shape, hidden = shape, shape.hidden(width)
        self.norm1, self.norm2 = (_LayerNorm(width, shape.epsilon) for _ in range(2))
        self.query, self.key, self.value, self.out = (dense((width,), width) for _ in range(4))
        self.up, self.down = dense((width,), hidden * (1 + shape.gated)), dense((hidden,), width)
        self.gain1, self.gain2 = (_filled(width, 1) if has_gains else None for _ in range(2))

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.shape
        if self.tuning.for_gpu:  # With three axes, XLA would turn the tokens to and fro between the products.
            x = x.reshape(-1, tokens[-1])
        for norm, branch, gain in (
            (self.norm1, functools.partial(self._attend, length=tokens[1]), self.gain1),
            (self.norm2, self._mlp, self.gain2),
        ):
            change = branch(norm(x))
            x = x + (change if gain is None else change * _along_last(gain, x))
        return x.reshape(tokens)

    def _attend(self, x: jax.Array, length: int) -> jax.Array:
        query, key, value = (
            layer(x).reshape(-1, length, self.shape.heads, x.shape[-1] // self.shape.heads)
            for layer in (self.query, self.key, self.value)
        )
        fused = self.tuning.fused_attention
        if not (fused and query.dtype.itemsize == 2 and query.shape[-1] in _FUSED_HEAD_SIZES):
            return self.out(jax.nn.dot_product_attention(query, key, value).reshape(x.shape))
        # JAX refuses the gradient of an odd length, which the class token makes usual. The filler is masked.
        even = (jnp.pad(each, ((0, 0), (0, length % 2), (0, 0), (0, 0))) for each in (query, key, value))
        lengths = jnp.full(len(query), length, jnp.int32)
        return self.out(fused(*even, key_value_seq_lengths=lengths)[:, :length].reshape(x.shape))

    def _mlp(self, x: jax.Array) -> jax.Array:
        # A GPU works the activation out again more quickly than it stores its float32 parts for the gradient.
        activate = jax.checkpoint(self._activate) if self.tuning.for_gpu else self._activate
        return self.down(activate(self.up(x)))

    def _activate(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if not self.shape.gated:
            return nnx.gelu(wide, approximate=False).astype(x.dtype)
        gate, wide = jnp.split(wide, 2, -1)
        return (nnx.silu(gate) * wide).astype(x.dtype)


class VisionTransformer(nnx.Module):
    """Takes channels-last images of any size that its patches divide. `name` is "vit" or "dinov2".

    DINOv2 has a learnt gain on each branch, and its head reads the mean patch beside the class token.
    With `num_classes=0` there is no head, and the result is the class token.
    A branch keeps its activations in `dtype`. Parameters and the head stay in float32. So do the tokens
    between the branches, since decoupling amplifies their rounding.
    """

    def __init__(
        self,
        name: str,
        num_classes: int,
        *,
        width: int = 64,
        transformer: str | None = None,
        dtype: DTypeLike = jnp.float32,
        seed: int = 0,
    ) -> None:
        shape, rng = Transformer.parse(transformer, width), np.random.default_rng(seed)
        self.is_dinov2 = name == "dinov2"
        self.embedding = _Embedding(width, shape, dtype, rng)
        self.blocks = nnx.List([_Block(width, shape, self.is_dinov2, dtype, rng) for _ in range(shape.depth)])
        self.norm = _LayerNorm(width, shape.epsilon)
        features = (width * (1 + self.is_dinov2),)
        self.fc = _Dense(features, num_classes, jnp.float32, rng, _HEAD_STD) if num_classes else None

    @property
    def stages(self) -> list[Stage]:
        """The patches' embedding, four groups of blocks, and the head. The last group ends in the norm."""
        count = min(_NUM_GROUPS, len(self.blocks))
        layers: list[Stage] = [*self.blocks, self.norm]
        edges = [*(group * len(self.blocks) // count for group in range(count)), len(layers)]
        groups = (_per_image(layers[start:end]) for start, end in itertools.pairwise(edges))
        return [Stackable(self.embedding, is_affine=True), *groups, Stackable(self._head, is_affine=True)]

    def __call__(self, images: jax.Array) -> jax.Array:
        return forward(self.stages, images)

    def condense_for_head(self, tokens: jax.Array) -> jax.Array:
        """The class token and the mean patch, from which the head gives the same logits."""
        return jnp.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    def _head(self, tokens: jax.Array, passes: int) -> jax.Array:
        x = tokens[:, 0]
        if self.fc is None:
            return x
        if self.is_dinov2:
            x = jnp.concatenate([x, tokens[:, 1:].mean(1)], -1)
        return self.fc(x, precision="highest")


def _per_image(layers: list[Stage]) -> Stackable:
    """No layer here looks across the batch, so stacked passes are only a larger batch."""
    return Stackable(lambda x, passes: forward(layers, x))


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
