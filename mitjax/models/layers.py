"""The layers of the ResNets, with PyTorch's initialisation, padding and running statistics."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mitjax.models import cpu_convolution

_EPSILON = 1e-5
_KEEP = 0.9
_MOST_PARTS, _LEAST_ROWS_IN_A_PART = 256, 128


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How a training step is written for one kind of device. It changes rounding, and never the maths.

    Attributes:
        stacks_mixes: MIT's two mixes run as one batch, in a model that can.
        for_gpu: The layers and the state take the forms that cost a GPU the fewest kernels and bytes.
        fused_attention: `jax.nn.dot_product_attention` in one kernel, for the heads that cuDNN takes.
    """

    stacks_mixes: bool = True
    for_gpu: bool = False
    fused_attention: Callable[..., jax.Array] | None = None


class Tunable(nnx.Module):
    """A layer whose `tuning` the training step sets."""

    tuning = Tuning()


class Fixed(nnx.Variable):
    """A weight that training leaves alone. Checkpoints hold it beside BatchNorm's statistics."""


def _uniform(rng: np.random.Generator, shape: tuple[int, ...], fan_in: int) -> nnx.Param:
    """Within ±1/√fan_in. Drawn with NumPy: JAX would compile for up to a second for each shape."""
    return nnx.Param(jnp.asarray((rng.uniform(-1, 1, shape) / math.sqrt(fan_in)).astype(np.float32)))


class Conv(Tunable):
    """A square convolution without bias, computed in `dtype`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        dtype: DTypeLike,
        rng: np.random.Generator,
    ) -> None:
        self.kernel = _uniform(rng, (size, size, inputs, outputs), size * size * inputs)
        self.stride = stride
        self.dtype = jnp.dtype(dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, kernel = x.astype(self.dtype), self.kernel[...]
        if self.tuning.for_gpu and max(x.shape[1:3]) <= 2 < len(kernel):
            return _as_one_product(x, kernel, self.stride)
        elsewhere = functools.partial(cpu_convolution.xla_convolve, stride=self.stride)
        if self.tuning.for_gpu:
            return elsewhere(x, kernel.astype(self.dtype))
        on_cpu = functools.partial(cpu_convolution.convolve, stride=self.stride)
        return jax.lax.platform_dependent(x, kernel.astype(self.dtype), cpu=on_cpu, default=elsewhere)


def _as_one_product(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A convolution of a map so small that every output sees all of it.

    XLA would swap the roles of the map and the kernel, and then transpose both, forwards and backwards.
    """
    (batch, height, width, _), centre = x.shape, len(kernel) // 2
    tops, lefts = (range(centre, centre - side, -stride) for side in (height, width))
    by_output = jnp.moveaxis(kernel, -1, 0)
    windows = [by_output[:, top : top + height, left : left + width] for top in tops for left in lefts]
    matrix = jnp.concatenate(windows).astype(x.dtype).reshape(-1, x[0].size)
    return (x.reshape(batch, -1) @ matrix.T).reshape(batch, len(tops), len(lefts), -1)


def max_pool(x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
    """As in PyTorch, the gradient goes to the first of equal maxima."""

    def on_cpu(x: jax.Array) -> jax.Array:
        # XLA's own gradient takes five times as long there.
        x = jnp.pad(x, ((0, 0), (padding,) * 2, (padding,) * 2, (0, 0)), constant_values=-jnp.inf)
        height, width = (side - size + 1 for side in x.shape[1:3])
        shifts = (x[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(size, size))
        return functools.reduce(lambda most, x: jnp.where((x > most) | jnp.isnan(x), x, most), shifts)

    def elsewhere(x: jax.Array) -> jax.Array:
        return nnx.max_pool(x, (size, size), (stride, stride), ((padding, padding),) * 2)

    return jax.lax.platform_dependent(x, cpu=on_cpu, default=elsewhere)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, rng: np.random.Generator) -> None:
        self.kernel = _uniform(rng, (inputs, outputs), inputs)
        self.bias = _uniform(rng, (outputs,), inputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # An accelerator's default would round these inputs to bfloat16 or TF32.
        return jnp.matmul(x, self.kernel[...], precision="highest") + self.bias[...][None]


class BatchNorm(Tunable):
    """Like `nnx.BatchNorm`, but its running variance is unbiased, as the authors' is.

    With an `axis_name`, the statistics are those of the whole batch across devices.
    """

    def __init__(self, features: int) -> None:
        self.scale: nnx.Variable = nnx.Param(jnp.ones(features, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(features, jnp.float32))
        self.mean = nnx.BatchStat(jnp.zeros(features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(features, jnp.float32))
        self.use_running_average = False
        self.axis_name: str | None = None

    def __call__(self, x: jax.Array, passes: int = 1) -> jax.Array:
        """`x` holds `passes` batches end to end. Each is normalised by its own statistics."""
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32)).reshape(passes, -1, *x.shape[1:])
        if self.tuning.for_gpu:
            wide = _in_parts(wide)
        mean, var = (
            (self.mean[...][None], self.var[...][None]) if self.use_running_average else self._observe(wide)
        )
        scale, bias = self.affine()
        gain = scale[None] * jax.lax.rsqrt(var + _EPSILON)
        shift = bias[None] - mean * gain
        gain, shift = (jnp.expand_dims(v, range(1, wide.ndim - 1)) for v in (gain, shift))
        if self.tuning.for_gpu:  # The gradient of this adds up the parts of both in one kernel.
            shape = (2, *wide.shape[:2], 1, wide.shape[-1])
            gain, shift = jnp.unstack(jnp.broadcast_to(jnp.stack([gain, shift]), shape))
        return (wide * gain + shift).astype(x.dtype).reshape(x.shape)

    def affine(self) -> tuple[jax.Array, jax.Array]:
        return self.scale[...], self.bias[...]

    def _observe(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each pass's mean and variance, and moves the running ones towards them."""
        axes, count = tuple(range(1, x.ndim - 1)), math.prod(x.shape[1:-1])
        # Both moments of all passes travel in one all-reduce.
        if self.tuning.for_gpu:
            moments, terms = jnp.stack([x.sum(2), jnp.square(x).sum(2)]).sum(2), count
        else:
            moments, terms = jnp.stack([x.mean(axes), jnp.square(x).mean(axes)]), 1
        if self.axis_name is not None:
            moments = jax.lax.pmean(moments, self.axis_name)
            count *= jax.lax.axis_size(self.axis_name)
        means, squares = (moment / terms for moment in jnp.unstack(moments))
        variances = jnp.maximum(squares - jnp.square(means), 0)
        for mean, var in zip(means, variances, strict=True):
            self.mean[...] = _KEEP * self.mean[...] + (1 - _KEEP) * mean
            self.var[...] = _KEEP * self.var[...] + (1 - _KEEP) * var * (count / max(count - 1, 1))
        return means, variances


def _in_parts(x: jax.Array) -> jax.Array:
    """As [passes, parts, rows, channels].

    A GPU adds up a long column in two kernels: first its parts, and then their sums. XLA would give each sum
    a second kernel of its own. With the parts written out, two sums can share it.
    """
    rows = math.prod(x.shape[1:-1])
    most = min(_MOST_PARTS, rows // _LEAST_ROWS_IN_A_PART)
    parts = next((count for count in range(most, 0, -1) if rows % count == 0), 1)
    return x.reshape(len(x), parts, -1, x.shape[-1])
