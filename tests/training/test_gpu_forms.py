"""The forms that a step takes on a GPU, run on a CPU against the plain ones."""

import dataclasses
import functools
import os
import shutil
import subprocess
import sys

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import strategies as st
from scipy.signal import correlate

from mitjax.models.layers import BatchNorm, Conv, Tunable, Tuning
from mitjax.models.vit import VisionTransformer
from mitjax.training import devices as devices_module
from mitjax.training import trainer as trainers
from mitjax.training.bundles import Bundling
from mitjax.training.devices import Devices
from tests.training import runs
from tests.training.test_devices import TwoStages

ON_A_GPU = Tuning(for_gpu=True)
GRAPH = {"xla_gpu_enable_command_buffer": devices_module._IN_ONE_GRAPH, "xla_gpu_graph_min_graph_size": 1}
SHAPES = st.sampled_from([(), (0,), (3,), (5, 2), (3, 3, 2, 4), (1, 1, 300, 300), (70_000,)])


def tuned(module, tuning):
    module.set_attributes(Tunable, tuning=tuning)
    return module


@hypothesis.given(
    st.lists(st.tuples(SHAPES, st.sampled_from([np.float32, np.int32, jnp.bfloat16])), max_size=9)
)
def test_bundles_give_back_every_array(kinds):
    rng = np.random.default_rng(0)
    tree = {"any": [rng.integers(99, size=shape).astype(dtype) for shape, dtype in kinds]}
    tree["a user's counter"] = 3
    tree["vectors"] = list(rng.random((100, 2), np.float32))
    bundling = Bundling(tree, for_gpu=True)
    held = bundling.pack(tree)
    assert len(held) <= len(kinds) + 4
    assert all(isinstance(bundle, np.ndarray | np.generic | int) for bundle in held)
    chex.assert_trees_all_equal(bundling.unpack(held), tree, strict=True)


@pytest.mark.parametrize("sides", [(1, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (7, 2)])
def test_a_tiny_maps_convolution(sides, size, stride):
    rng = np.random.default_rng(0)
    conv = tuned(Conv(3, 2, size, stride, dtype="float32", rng=rng), ON_A_GPU)
    image = rng.normal(size=(*sides, 3)).astype("f")
    padded = np.pad(image, [(size // 2,) * 2] * 2 + [(0, 0)])
    channels = [
        correlate(padded, kernel, "valid") for kernel in np.moveaxis(np.array(conv.kernel[...]), -1, 0)
    ]
    expected = np.concatenate(channels, -1)[::stride, ::stride]
    np.testing.assert_allclose(nnx.jit(Conv.__call__)(conv, image[None])[0], expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(6, 3, 3, 2), (2, 31, 31, 2), (514, 1, 1, 2), (8, 16, 16, 2)])
def test_batch_norm_in_parts(shape):
    x = np.random.default_rng(0).normal(3, 2, shape).astype("f")
    found = nnx.jit(lambda norm: norm(x, 2))(tuned(BatchNorm(2), ON_A_GPU))
    expected = [
        (half - half.mean((0, 1, 2))) / np.sqrt(half.var((0, 1, 2)) + 1e-5) for half in np.split(x, 2)
    ]
    np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-4)


def transformer(dtype, tuning, name="vit", width=16, shape=""):
    return tuned(
        VisionTransformer(name, 0, width=width, transformer=f"depth=1,grid=2,{shape}", dtype=dtype), tuning
    )


def gradients(model):
    images = np.random.default_rng(0).normal(size=(3, 8, 8, 3)).astype("f")
    return nnx.grad(lambda model: jnp.sin(model(images)).sum())(model)


@pytest.mark.parametrize(("name", "shape"), [("vit", ""), ("dinov2", "gated=1")])
def test_a_transformers_gradients(name, shape):
    fusing = dataclasses.replace(ON_A_GPU, fused_attention=jax.nn.dot_product_attention)
    plain, on_a_gpu, narrow = (
        jax.tree.leaves(nnx.jit(gradients)(transformer(dtype, tuning, name, shape=shape)))
        for dtype, tuning in [("float32", Tuning()), ("float32", ON_A_GPU), ("bfloat16", fusing)]
    )
    scale = max(np.abs(each).max() for each in plain)
    chex.assert_trees_all_close(on_a_gpu, plain, atol=1e-5 * scale)
    chex.assert_trees_all_close(narrow, plain, atol=0.03 * scale)


def test_the_token_that_makes_a_length_even_is_not_attended_to():
    def run(attention):
        model = transformer("bfloat16", dataclasses.replace(ON_A_GPU, fused_attention=attention))
        model.blocks[0].value.bias[...] += 3  # The filler's value of zero would then show.
        model.blocks[0].out.kernel[...] *= 5
        return nnx.jit(VisionTransformer.__call__)(model, np.random.default_rng(0).random((3, 8, 8, 3), "f"))

    np.testing.assert_allclose(run(jax.nn.dot_product_attention), run(None), atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "width", "is_fused"),
    [("bfloat16", 16, True), ("float32", 16, False), ("bfloat16", 24, False), ("bfloat16", 272, False)],
)
def test_attention_is_cudnns_where_the_type_and_the_shape_allow(dtype, width, is_fused, monkeypatch):
    """JAX lowers it for CUDA, within a mapped step, as it would beside a card."""
    from jax._src.cudnn import fused_attention_stablehlo

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    tuning = dataclasses.replace(ON_A_GPU, fused_attention=devices_module._CUDNN_ATTENTION)
    graph, state = nnx.split(transformer(dtype, tuning, width=width))
    devices = Devices(jax.devices()[:2])
    mapped = jax.jit(devices.map(lambda state: gradients(nnx.merge(graph, state))))
    text = mapped.trace(devices.replicate(state)).lower(lowering_platforms=("cuda",)).as_text()
    assert ("__cudnn$fmhaSoftmaxBackward" in text) == is_fused


@dataclasses.dataclass(frozen=True)
class Chip:
    platform: str
    compute_capability: str = ""
    process_index: int = 1


@pytest.mark.parametrize(
    ("chip", "stacks", "fuses", "has_options"),
    [
        (Chip("gpu", "9.0"), True, True, True),
        (Chip("gpu", "7.5"), True, False, True),
        (Chip("gpu", "gfx90a"), True, False, False),
        (Chip("tpu"), False, False, False),
    ],
)
def test_each_chip_gets_its_own_step(chip, stacks, fuses, has_options, monkeypatch):
    monkeypatch.setattr(jax, "NamedSharding", lambda *_: None)
    monkeypatch.setattr(jax.sharding, "Mesh", lambda *_: None)
    devices, flags = Devices([chip]), os.environ["XLA_FLAGS"]
    assert (devices.tuning.stacks_mixes, bool(devices.tuning.fused_attention)) == (stacks, fuses)
    assert ("CONVOLUTION" in str(devices.step_options(one_cuda_graph=True))) == has_options
    assert "CONVOLUTION" not in str(devices.step_options(one_cuda_graph=False))
    assert os.environ["XLA_FLAGS"] == flags


def pretend_to_be_a_gpu(patch=setattr):
    patch(devices_module, "Tuning", lambda **_: ON_A_GPU)
    patch(Devices, "step_options", lambda *_: GRAPH)


def test_a_run_moves_between_a_gpus_step_and_a_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "build_model", TwoStages)
    train = functools.partial(runs.train, changes={"steps_per_call": 4}, devices=2)
    train(tmp_path / "cpu")
    with monkeypatch.context() as patch:
        pretend_to_be_a_gpu(patch.setattr)
        train(tmp_path / "gpu")
    np.testing.assert_allclose(runs.logits(tmp_path / "gpu"), runs.logits(tmp_path / "cpu"), atol=1e-5)

    shutil.rmtree(tmp_path / "gpu" / "checkpoints" / "24")
    (tmp_path / "gpu" / "results.json").unlink()
    train(tmp_path / "gpu")
    np.testing.assert_allclose(runs.logits(tmp_path / "gpu"), runs.logits(tmp_path / "cpu"), atol=1e-5)


@pytest.mark.slow
def test_two_hosts_take_a_gpus_step(tmp_path):
    program = (
        "import sys; from tests.training.test_gpu_forms import pretend_to_be_a_gpu; pretend_to_be_a_gpu();"
        "from mitjax.main import main; sys.exit(main())"
    )
    short, port = {"num_epochs": 1, "data.train_limit": 96, "checkpoint_every_steps": 2}, runs.free_port()
    command = [sys.executable, "-c", program, *runs.flags(tmp_path / "hosts", changes=short)]
    command += [f"--coordinator=127.0.0.1:{port}", "--num-hosts=2"]
    hosts = [subprocess.Popen([*command, f"--host-id={host}"]) for host in range(2)]
    assert [host.wait(600) for host in hosts] == [0, 0]
    runs.train(tmp_path / "one", changes=short)
    np.testing.assert_allclose(runs.logits(tmp_path / "hosts"), runs.logits(tmp_path / "one"), atol=1e-4)
