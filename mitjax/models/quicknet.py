"""A small network that learns 32-pixel images in a few epochs.

Its design follows Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU" (2024): a fixed first layer that
whitens patches, convolutions that start as the identity, and BatchNorm whose shifts learn fast.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mitjax.methods.interface import forward
from mitjax.methods.mixing import Stage
from mitjax.methods.stacked import Stackable
from mitjax.models.family import Family, Keys
from mitjax.models.layers import BatchNorm, Conv, Fixed, Linear, max_pool

_PATCH_VALUES = 2 * 2 * 3
# Keeps the directions in which patches hardly vary from being blown up.
_LEAST_VARIANCE = 5e-4
_BLANK = 1e-9
# Under SGD, a parameter that counts g times learns g² times as fast.
_SHIFT_GAIN = 8
_LOGIT_GAIN = 1 / 9


def _activate(x: jax.Array) -> jax.Array:
    return nnx.gelu(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)


def _patches(images: jax.Array) -> jax.Array:
    """Each 2×2 window as one row. The result is one pixel lower and narrower."""
    height, width = (max(side - 1, 1) for side in images.shape[1:3])
    corners = [images[:, -height:] if low else images[:, :height] for low in (False, True)]
    return jnp.concatenate([side for x in corners for side in (x[:, :, :width], x[:, :, -width:])], -1)


def _pool(x: jax.Array) -> jax.Array:
    return max_pool(x, 2, 2) if min(x.shape[1:3]) > 1 else x


class _Whitening(nnx.Module):
    """Projects each patch on the training patches' principal axes, at unit variance and with both signs."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.axes = Fixed(jnp.eye(_PATCH_VALUES, dtype=jnp.float32))
        self.dtype = jnp.dtype(dtype)

    def fit(self, images: jax.Array) -> None:
        rows = np.asarray(_patches(images), np.float64).reshape(-1, _PATCH_VALUES)
        variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
        # An axis has no sign of its own, and libraries differ in the one that they give it.
        axes *= np.sign(axes[np.abs(axes).argmax(0), np.arange(_PATCH_VALUES)])
        # Grey images leave most axes blank, and BatchNorm would blow up a blank channel's gradient.
        used = np.resize(np.flatnonzero(variances >= _BLANK * variances[-1]), _PATCH_VALUES)
        self.axes[...] = jnp.asarray((axes / np.sqrt(variances + _LEAST_VARIANCE))[:, used], jnp.float32)

    def __call__(self, images: jax.Array, passes: int = 1) -> jax.Array:
        # The faintest axes are small differences of pixels, which bfloat16 would round away.
        both_signs = jnp.concatenate([self.axes[...], -self.axes[...]], 1)
        x = jnp.matmul(_patches(images), both_signs, precision="highest")
        return _activate(x).astype(self.dtype)


class _Norm(BatchNorm):
    """BatchNorm without a learnt scale."""

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.scale = Fixed(self.scale[...])

    def affine(self) -> tuple[jax.Array, jax.Array]:
        return self.scale[...], _SHIFT_GAIN * self.bias[...]


class _Group(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, rng: np.random.Generator) -> None:
        conv = functools.partial(_identity_conv, outputs=outputs, dtype=dtype, rng=rng)
        self.conv1, self.bn1 = conv(inputs), _Norm(outputs)
        self.conv2, self.bn2 = conv(outputs), _Norm(outputs)

    def __call__(self, x: jax.Array, passes: int = 1) -> jax.Array:
        x = _activate(self.bn1(_pool(self.conv1(x)), passes))
        return _activate(self.bn2(self.conv2(x), passes))


def _identity_conv(inputs: int, outputs: int, dtype: DTypeLike, rng: np.random.Generator) -> Conv:
    """Its first outputs start as copies of its inputs. The others are random."""
    conv, shared = Conv(inputs, outputs, 3, dtype=dtype, rng=rng), min(inputs, outputs)
    kernel = np.array(conv.kernel[...])
    kernel[..., :shared] = 0
    kernel[1, 1, np.arange(shared), np.arange(shared)] = 1
    conv.kernel[...] = jnp.asarray(kernel)
    return conv


class QuickNet(nnx.Module):
    """Whitening, three groups of two convolutions with `width`, 2·`width` and 2·`width` channels, a head."""

    def __init__(
        self, num_classes: int, *, width: int = 64, dtype: DTypeLike = jnp.float32, seed: int = 0
    ) -> None:
        rng = np.random.default_rng(seed)
        self.whitening = _Whitening(dtype)
        self.layer1 = _Group(2 * _PATCH_VALUES, width, dtype, rng)
        self.layer2 = _Group(width, 2 * width, dtype, rng)
        self.layer3 = _Group(2 * width, 2 * width, dtype, rng)
        self.fc = Linear(2 * width, num_classes, rng=rng)

    def start_from(self, images: jax.Array) -> None:
        """A run calls this once, before its first step, with some normalised training images."""
        self.whitening.fit(images)

    @property
    def stages(self) -> list[Stage]:
        """The whitening, the three groups and the head."""
        body: list[Callable[..., jax.Array]] = [self.whitening, self.layer1, self.layer2, self._last_group]
        return [*map(Stackable, body), Stackable(self._head, is_affine=True)]

    def __call__(self, images: jax.Array) -> jax.Array:
        return forward(self.stages, images)

    def _last_group(self, x: jax.Array, passes: int) -> jax.Array:
        return self.layer3(x, passes).max((1, 2))

    def _head(self, x: jax.Array, passes: int) -> jax.Array:
        return _LOGIT_GAIN * self.fc(x.astype(jnp.promote_types(x.dtype, jnp.float32)))


class QuickNets(Family):
    names, options = ("quicknet",), ("width",)

    def build(self, keys: Keys, num_classes: int, *, dtype: DTypeLike, seed: int) -> QuickNet:
        return QuickNet(num_classes, width=keys["width"], dtype=dtype, seed=seed)

    def num_weights(self, keys: Keys) -> int:
        return 9 * 15 * keys["width"] ** 2
