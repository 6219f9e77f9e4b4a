"""Vision transformers: ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2023)."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mitjax.methods.interface import forward
from mitjax.methods.mixing import Stage
from mitjax.methods.stacked import Stackable
from mitjax.models.architectures import Transformer
from mitjax.models.layers import Tunable

# As many as a ResNet has, so that MIT-A makes the same number of rounds.
_NUM_GROUPS = 4
_STD = 0.02
# A new head starts almost silent. A loud one would send noise through a pretrained body.
_HEAD_STD = 1e-4
# Of Keys' cubic kernel. This is PyTorch's; `jax.image.resize` has -0.5.
_CUBIC_SLOPE = -0.75
# Those that cuDNN takes on every card from Ampere on.
_FUSED_HEAD_SIZES = range(8, 129, 8)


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
