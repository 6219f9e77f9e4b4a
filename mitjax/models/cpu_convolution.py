"""Convolutions for CPUs, as matrix products. XLA's own are slower there, above all in their gradients.

Images are [batch, height, width, channels], kernels are [size, size, inputs, outputs], padding is size // 2.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Bilinear = Callable[[jax.Array, jax.Array], jax.Array]
Gradients = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

# 2 MiB of float32, so that a chunk's patches stay in the processor's cache.
_VALUES_PER_CHUNK = 2**19
_PIXELS_PER_BLOCK, _MOST_WEIGHTS_IN_BLOCKS = 512, 2**14

_TILE, _PATCH = 4, 6
_LEAST_WINOGRAD_CHANNELS = 8
# Less round-off than the usual 0, ±1, ±2, with as many zeros in the matrices.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Winograd's F(4, 3), as in Lavin and Gray (2016): tile = Aᵀ·(G·kernel ⊙ Bᵀ·patch), along each axis.
_A, _G, _BT = _evaluation(_TILE), _evaluation(3), np.linalg.inv(_evaluation(_PATCH)).T.round(14)


@functools.partial(jax.jit, static_argnames="stride")
def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    # Winograd's sums cancel too much for bfloat16.
    wide = jnp.promote_types(x.dtype, jnp.float32)
    plain = functools.partial(xla_convolve, stride=stride)
    return _with_gradients(*_quickest(x, kernel, stride), plain)(x.astype(wide), kernel.astype(wide)).astype(
        x.dtype
    )


def xla_convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    # "SAME" would pad one side only at stride 2.
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def _quickest(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[Bilinear, Gradients]:
    size, _, channels, _ = kernel.shape
    sides = x.shape[1:3]
    if size == 3 and stride == 1 and min(sides) >= _TILE and channels >= _LEAST_WINOGRAD_CHANNELS:
        return _winograd, _winograd_gradients
    if size == 1:
        parts = _pointwise, _pointwise_gradients
    elif max(sides) <= _TILE:
        parts = _by_taps, _by_taps_gradients
    else:
        parts = _direct, _direct_gradients
    return functools.partial(parts[0], stride=stride), functools.partial(parts[1], stride=stride)


def _pointwise(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return x[:, ::stride, ::stride] @ kernel[0, 0]


def _pointwise_gradients(
    x: jax.Array, kernel: jax.Array, dy: jax.Array, stride: int
) -> tuple[jax.Array, jax.Array]:
    used, scatter = jax.vjp(lambda x: x[:, ::stride, ::stride], x)
    return scatter(dy @ kernel[0, 0].T)[0], _sum_of_outer_products(used, dy)[None, None]


def _sum_of_outer_products(x: jax.Array, dy: jax.Array) -> jax.Array:
    """xᵀ·dy, over all pixels. XLA would copy x to transpose it, which takes as long as a narrow product."""
    x, dy = (values.reshape(-1, values.shape[-1]) for values in (x, dy))
    if x.shape[1] * dy.shape[1] <= _MOST_WEIGHTS_IN_BLOCKS and len(x) % _PIXELS_PER_BLOCK == 0:
        blocks = (values.reshape(-1, _PIXELS_PER_BLOCK, values.shape[1]) for values in (x, dy))
        return jnp.einsum("bpi,bpo->bio", *blocks).sum(0)
    return x.T @ dy


def _by_taps(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """One product for each position in the kernel. On a tiny map, most of a patch would be padding."""
    x, terms = x.transpose(1, 2, 0, 3), []
    rows, columns = (list(_reach(side, len(kernel), stride)) for side in x.shape[:2])
    for (i, down, around_rows), (j, across, around_columns) in itertools.product(rows, columns):
        terms.append(jnp.pad(x[down, across] @ kernel[i, j], (around_rows, around_columns, (0, 0), (0, 0))))
    return functools.reduce(jnp.add, terms).transpose(2, 0, 1, 3)


def _reach(side: int, size: int, stride: int) -> Iterator[tuple[int, slice, tuple[int, int]]]:
    """Each tap that meets a pixel, those pixels, and how many outputs before and after them it misses."""
    for tap in range(size):
        pixels = np.arange(0, side, stride) + tap - size // 2
        if met := pixels[(pixels >= 0) & (pixels < side)].tolist():
            yield tap, slice(met[0], met[-1] + 1, stride), (sum(pixels < 0), sum(pixels >= side))


def _by_taps_gradients(
    x: jax.Array, kernel: jax.Array, dy: jax.Array, stride: int
) -> tuple[jax.Array, jax.Array]:
    return jax.vjp(functools.partial(_by_taps, stride=stride), x, kernel)[1](dy)


def _in_chunks(function: Callable[..., tuple[jax.Array, Any]], *batches: jax.Array) -> tuple[jax.Array, Any]:
    """Calls `function` on chunks of the batches. Joins its first results, and adds up its second."""
    size = len(batches[0])
    least = _VALUES_PER_CHUNK // max(math.prod(x.shape[1:]) for x in batches)
    chunk = next((n for n in range(max(least, 1), size) if size % n == 0), size)
    if chunk == size:
        return function(*batches)
    function, first = jax.jit(function), [x[:chunk] for x in batches]

    def add_chunk(index: jax.Array, so_far: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        rows, term = function(*(jax.lax.dynamic_slice_in_dim(x, index * chunk, chunk) for x in batches))
        joined = jax.lax.dynamic_update_slice_in_dim(so_far[0], rows, index * chunk, 0)
        return joined, jax.tree.map(jnp.add, so_far[1], term)

    rows, term = jax.eval_shape(function, *first)
    # Any filling will do. With a constant, XLA would hold every layer's buffer from the start of the step.
    room = jnp.full((size, *rows.shape[1:]), batches[-1][0, 0, 0, 0])
    return jax.lax.fori_loop(0, size // chunk, add_chunk, (room, jax.tree.map(jnp.zeros_like, term)))


def _direct(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    weights = kernel.reshape(-1, kernel.shape[-1])
    return _in_chunks(lambda x: (_patches(x, len(kernel), stride) @ weights, None), x)[0]


def _direct_gradients(
    x: jax.Array, kernel: jax.Array, dy: jax.Array, stride: int
) -> tuple[jax.Array, jax.Array]:
    def of_chunk(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        patches, scatter = jax.vjp(lambda x: _patches(x, len(kernel), stride), x)
        (dx,) = scatter(dy @ kernel.reshape(-1, kernel.shape[-1]).T)
        return dx, _sum_of_outer_products(patches, dy).reshape(kernel.shape)

    return _in_chunks(of_chunk, x, dy)


def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    shifts = [padded[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(size, size)]
    return jnp.concatenate(shifts, axis=-1)


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution at stride 1, with 36 multiplications for each 4×4 tile in place of 144."""
    weights = _along_both_axes(_G, kernel.reshape(9, *kernel.shape[2:]))
    return _in_chunks(lambda x: (_from_tiles(_transformed_patches(x) @ weights, x.shape), None), x)[0]


def _winograd_gradients(x: jax.Array, kernel: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """dx convolves dy with the flipped kernel. The kernel's gradient reuses those patches of dy."""
    flipped = _G[:, ::-1]
    weights = _along_both_axes(flipped, kernel.reshape(9, *kernel.shape[2:]))

    def of_chunk(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        patches = _transformed_patches(dy)
        dx = _from_tiles(jnp.einsum("pto,pio->pti", patches, weights), x.shape)
        return dx, jnp.einsum("pti,pto->pio", _transformed_tiles(x), patches)

    dx, products = _in_chunks(of_chunk, x, dy)
    return dx, _along_both_axes(flipped.T, products).reshape(kernel.shape)


def _along_both_axes(matrix: np.ndarray, squares: jax.Array) -> jax.Array:
    """Applies `matrix` to the rows and the columns of squares that are flattened into the first axis."""
    both = jnp.asarray(np.kron(matrix, matrix), squares.dtype)
    return (both @ squares.reshape(len(squares), -1)).reshape(len(both), *squares.shape[1:])


def _pad_to_tiles(x: jax.Array, margin: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), *((margin, margin + -side % _TILE) for side in x.shape[1:3]), (0, 0)))


def _transformed_patches(x: jax.Array) -> jax.Array:
    return _transformed(_BT, _pad_to_tiles(x, 1))


def _transformed_tiles(x: jax.Array) -> jax.Array:
    return _transformed(_A, _pad_to_tiles(x, 0))


def _transformed(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix` along both axes of each tile's square, as [36, tiles, channels].

    Sums of slices are quicker than gathering the squares for a product.
    """

    def combine(lines: list[jax.Array]) -> jax.Array:
        terms = ([float(w) * line for w, line in zip(row, lines, strict=True) if w] for row in matrix)
        return jnp.stack([functools.reduce(jnp.add, row) for row in terms])

    side, (_, height, width, channels) = matrix.shape[1], x.shape
    x = combine([x[:, :, j : j + width - side + 1 : _TILE] for j in range(side)])
    x = combine([x[:, :, i : i + height - side + 1 : _TILE] for i in range(side)])
    return x.reshape(_PATCH**2, -1, channels)


def _from_tiles(products: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    batch, height, width, _ = shape
    rows, columns, channels = math.ceil(height / _TILE), math.ceil(width / _TILE), products.shape[-1]
    tiles = _along_both_axes(_A.T, products).reshape(_TILE, _TILE, batch, rows, columns, channels)
    images = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(batch, rows * _TILE, columns * _TILE, channels)
    return images[:, :height, :width]


_tangent = Primitive("bilinear_tangent")


def _with_gradients(fast: Bilinear, gradients: Gradients, plain: Bilinear) -> Bilinear:
    """`fast` and `plain` both compute f(x, w). `gradients(x, w, dy)` gives (dx, dw).

    `jax.custom_vjp` would rule out `jax.jvp`. Here the function's tangent is a primitive whose transpose is
    the given gradient. For every other transformation, the primitive stands for `plain`.
    """
    function = jax.custom_jvp(fast)

    @function.defjvp
    def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return function(*primals), _tangent.bind(*primals, *tangents, plain=plain, gradients=gradients)

    return function


def _product_rule(x: Any, w: Any, dx: Any, dw: Any, *, plain: Bilinear, gradients: Gradients) -> jax.Array:
    return plain(dx, w) + plain(x, dw)


def _shape(*operands: Any, **options: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_product_rule, **options))(*operands).out_avals[0]


def _transpose(dy: Any, x: Any, w: Any, *tangents: Any, plain: Bilinear, gradients: Gradients) -> list[Any]:
    found = zip(tangents, gradients(x, w, ad.instantiate_zeros(dy)), strict=True)
    return [None, None, *(value if ad.is_undefined_primal(tangent) else None for tangent, value in found)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **options: Any) -> Any:
    filled = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_product_rule, **options), tuple(primals), filled)


def _vmap(operands: Sequence[Any], axes: Sequence[int | None], **options: Any) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_product_rule, **options), tuple(axes))(*operands), 0


_tangent.def_impl(_product_rule)
_tangent.def_abstract_eval(_shape)
mlir.register_lowering(_tangent, mlir.lower_fun(_product_rule, multiple_results=False))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _jvp
batching.primitive_batchers[_tangent] = _vmap
