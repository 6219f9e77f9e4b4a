"""ONNX Runtime gives what JAX gives, for the layers that users build models from."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from mitjax.errors import UserError
from mitjax.export.graph import Graph
from mitjax.export.translation import translate
from mitjax.models.resnet import ResNet

SHAPE = (7, 6, 4)


def layer(kind, *arguments, **options):
    """With every weight and statistic away from its neutral start. It is built as it is called."""

    def call(x):
        structure, state = nnx.split(nnx.eval_shape(lambda: kind(*arguments, **options, rngs=nnx.Rngs(0))))
        rng = np.random.default_rng(0)

        def filled(path, leaf):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                return jnp.uint32(0) if leaf.dtype == jnp.uint32 else jax.random.key(0)
            low = 0.5 if "'var'" in jax.tree_util.keystr(path) else -0.5
            return jnp.asarray(rng.uniform(low, low + 1, leaf.shape).astype(leaf.dtype))

        model = nnx.merge(structure, jax.tree.map_with_path(filled, state), copy=True)
        model.eval()
        return model(x)

    return call


def tokens(x):
    return x.reshape(len(x), -1, x.shape[-1])


def on_tokens(function):
    return lambda x: function(tokens(x))


def each_of(*functions):
    return lambda x: jnp.stack([function(x) for function in functions], 1)


def scanned(x):
    last, steps = lax.scan(
        lambda so_far, row: (jnp.tanh(so_far + row),) * 2, x[:, 0], x.swapaxes(0, 1), reverse=True
    )
    return steps.swapaxes(0, 1) + last[:, None]


CASES = {
    "conv": layer(nnx.Conv, 4, 5, (3, 2), 2),
    "dilated conv": layer(nnx.Conv, 4, 5, (3, 3), kernel_dilation=2, padding="VALID"),
    "grouped conv": layer(nnx.Conv, 4, 6, (3, 3), feature_group_count=2),
    "depthwise conv": layer(nnx.Conv, 4, 4, (3, 3), feature_group_count=4),
    "circular conv": layer(nnx.Conv, 4, 2, (3, 3), padding="CIRCULAR"),
    "reflecting conv": layer(nnx.Conv, 4, 2, (3, 3), padding="REFLECT"),
    "conv over the whole image": layer(nnx.Conv, 4, 1, (7, 6), padding="VALID"),
    "causal 1-d conv": on_tokens(layer(nnx.Conv, 4, 3, (3,), padding="CAUSAL")),
    "1-d conv of each row": layer(nnx.Conv, 4, 3, (3,)),
    "3-d conv": lambda x: layer(nnx.Conv, 1, 2, (2, 3, 3))(x[..., None]),
    "transposed conv": layer(nnx.ConvTranspose, 4, 3, (3, 3), (2, 3)),
    "cropping transposed conv": layer(
        nnx.ConvTranspose, 4, 3, (2, 2), 2, padding=[(-1, 0)] * 2, transpose_kernel=True
    ),
    "max pool": lambda x: nnx.max_pool(x - 3, (3, 3), (2, 2), "SAME"),
    "min pool along one axis": lambda x: nnx.min_pool(x, (2, 1), (2, 1)),
    "average pool": lambda x: nnx.avg_pool(x, (3, 2), (2, 1), "SAME"),
    "average pool without the padding": lambda x: nnx.avg_pool(
        x, (3, 3), (1, 1), "SAME", count_include_pad=False
    ),
    "pool of the whole image": lambda x: nnx.avg_pool(x, (7, 6)),
    "pool of one pixel": lambda x: nnx.max_pool(x[:, :1, :1], (2, 2), (2, 2), "SAME"),
    "batch norm": layer(nnx.BatchNorm, 4),
    "layer norm": layer(nnx.LayerNorm, 4),
    "group norm": layer(nnx.GroupNorm, 4, 2),
    "instance norm": layer(nnx.InstanceNorm, 4),
    "rms norm": layer(nnx.RMSNorm, 4),
    "dropout": layer(nnx.Dropout, 0.5),
    "flatten": lambda x: layer(nnx.Linear, 168, 3)(x.reshape(len(x), -1)),
    "attention": on_tokens(layer(nnx.MultiHeadAttention, 2, 4, 6, decode=False)),
    "causal attention": lambda x: jax.nn.dot_product_attention(x, x / 2, x, is_causal=True),
    "class token": on_tokens(lambda x: jnp.concatenate([jnp.tile(jnp.arange(4.0), (len(x), 1, 1)), x], 1)),
    "gram matrix": lambda x: jnp.einsum("nhwc,nhwd->ndc", x, jnp.cos(x)),
    "smooth activations": each_of(
        nnx.gelu, lambda x: nnx.gelu(x, False), nnx.silu, nnx.softplus, jax.nn.mish, nnx.elu, nnx.selu
    ),
    "kinked activations": each_of(
        nnx.relu,
        nnx.leaky_relu,
        jax.nn.relu6,
        nnx.hard_swish,
        nnx.hard_tanh,
        lambda x: lax.clamp(-0.5, x, 1.0),
    ),
    "softmax": each_of(nnx.softmax, nnx.log_softmax, lambda x: x - nnx.logsumexp(x, 2, keepdims=True)),
    "gate": nnx.glu,
    "arithmetic": each_of(
        jnp.floor,
        jnp.ceil,
        jnp.sign,
        jnp.sin,
        jnp.exp2,
        lambda x: x % 0.7,
        lambda x: (x * x + 1) ** -2,
        lambda x: abs(x) ** 1.5,
    ),
    "reductions": lambda x: (
        x.std((1, 2)) + x.min((1, 2)) + x[:, 0].prod(1) + (x > 2).any((1, 2)) + (x > -2).all((1, 2))
    ),
    "logic": lambda x: jnp.where(x > 0, (x > 1) ^ (x > 2), ~(x < -1) | (x < -2)) * 1.0,
    "moving": lambda x: jnp.roll(x[:, ::-1, 1::2], 2, 1).cumsum(2).repeat(2, 3),
    "padding": lambda x: lax.pad(x[:, :1], 2.0, [(0, 0, 0), (1, 2, 1), (-1, 1, 2), (0, -3, 0)]),
    "resizing": lambda x: (
        jax.image.resize(x, (len(x), 9, 4, 4), "bilinear") + jax.image.resize(x, (len(x), 9, 4, 4), "nearest")
    ),
    "indexing": lambda x: (
        x[:, np.array([4, 0]), :, np.array([1, -1])].swapaxes(0, 1)
        + lax.dynamic_slice_in_dim(x, 9, 2, 1)[..., 0]
    ),
    "indexing by the images": lambda x: (
        jnp.take_along_axis(x, x.argmax(2, keepdims=True), 2) * jnp.arange(4.0)[x.argmin(3, keepdims=True)]
    ),
    "unstacking": lambda x: jnp.stack(jnp.unstack(x, axis=3)[::-1], 1),
    "scan": scanned,
    "checkpoint": jax.checkpoint(lambda x: lax.stop_gradient(jnp.tanh(x))),
    "ignoring the images": lambda x: jnp.ones((len(x), 3)),
}


def exported(function, shape):
    graph = Graph("x", shape, np.float32)
    graph.add_output("y", *translate(graph, function, graph.input), np.float32)
    onnx.checker.check_model(model := graph.model(), full_check=True)
    return model


def assert_translates(function, shape=SHAPE):
    session = onnxruntime.InferenceSession(exported(function, shape).SerializeToString())
    x = np.random.default_rng(0).normal(size=(5, *shape)).astype(np.float32)
    expected = np.asarray(jax.jit(function)(x))
    for size in (1, 5):
        np.testing.assert_allclose(
            session.run(None, {"x": x[:size]})[0], expected[:size], 1e-4, 1e-5, strict=True
        )


@pytest.mark.parametrize("name", CASES)
def test_layers(name):
    assert_translates(CASES[name])


@given(st.lists(st.integers(1, 3), min_size=3, max_size=3), st.permutations([1, 2, 3]), st.integers(1, 3))
def test_axes_are_tracked_whichever_have_size_one(shape, order, axis):
    def function(x):
        turned = x.transpose(0, *order)
        mixed = turned * x.reshape(turned.shape) - turned.max(axis, keepdims=True)
        joined = jnp.concatenate([mixed, turned.sum(axis, keepdims=True)], axis)
        return jnp.einsum("nabc,nadc->nbda", joined, jnp.flip(joined, axis))[:, -1:]

    assert_translates(function, shape)


def test_a_resnet_is_plain_convolutions_with_nothing_moved_between_them():
    model = ResNet("resnet18", 3, width=8, stem="imagenet")
    model.eval()
    counts = Counter(node.op_type for node in exported(model, (64, 64, 3)).graph.node)
    assert [counts[name] for name in ("Conv", "Relu", "MaxPool", "MatMul", "Transpose", "Reshape")] == [
        20,
        17,
        1,
        1,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jnp.sort(x), "`sort`"),
        (lambda x: abs(jnp.fft.fft(x)), "`convert_element_type` with values of type complex64"),
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), "`while`"),
        (lambda x: x.astype(int) & 3, "`and` on integers"),
    ],
)
def test_an_unknown_operation_is_named_with_its_line(function, named):
    with pytest.raises(
        UserError, match=f"{named}, at .*test_translation.py:{function.__code__.co_firstlineno}"
    ):
        exported(function, SHAPE)
