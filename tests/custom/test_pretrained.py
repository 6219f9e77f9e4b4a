import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mitjax
from mitjax.errors import UserError
from mitjax.methods.presets import PRESETS
from mitjax.models.catalogue import build_model
from mitjax.models.layers import Conv
from mitjax.runs.final_config import derive_from_model
from mitjax.runs.first_weights import loader
from mitjax.runs.identity import identity
from mitjax.training.optimizers import make_schedule
from tests.custom.record_torch_logits import HUB, RECORD, SEEDED, inputs
from tests.custom.samples import config_of, run_command, torch_tensors, weights_file


def derived(weights, spec="configs/digits.py", **changes):
    config = config_of(spec=spec, model__pretrained=weights, dtype="float32", **changes)
    derive_from_model(config)
    return config


@pytest.mark.parametrize("name", [*SEEDED, *(pytest.param(name, marks=pytest.mark.slow) for name in HUB)])
def test_logits_agree_with_pytorch(name, tmp_path):
    source = name if name in HUB else weights_file(tmp_path / "w.safetensors", torch_tensors(**SEEDED[name]))
    logits = nnx.jit(lambda model, x: model(x))(mitjax.load_pretrained(source), inputs(name))
    np.testing.assert_allclose(logits, json.loads(RECORD.read_text())[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("shape", "stride"), [((1, 1), 1), ((2, 2), 1), ((2, 1), 2), ((3, 4), 2)])
def test_convolutions_of_tiny_maps_equal_xlas(shape, stride):
    rng = np.random.default_rng(0)
    conv, x = Conv(3, 5, 3, stride, dtype="float32", rng=rng), np.float32(rng.normal(size=(2, *shape, 3)))
    layout = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        x, conv.kernel[...], (stride, stride), [(1, 1)] * 2, dimension_numbers=layout
    )
    np.testing.assert_allclose(jax.jit(lambda x: conv(x))(x), expected, atol=1e-5)


def test_weights_imply_the_network_and_get_a_new_head(tmp_path):
    tensors = torch_tensors(depths=(3, 4, 6, 3))
    config = derived(weights_file(tmp_path / "w.safetensors", tensors), "configs/cifar100.py")
    assert (config.model.name, config.model.width, config.model.stem) == ("resnet34", 4, "imagenet")
    assert config.data.mean == (0.485, 0.456, 0.406)
    model = build_model(config, 5, load_pretrained=loader(config, "abcde"))
    np.testing.assert_array_equal(model.layer3[5].bn2.var[...], tensors["layer3.5.bn2.running_var"])
    assert not np.allclose(model.fc.bias[...], tensors["fc.bias"])


def test_normalisation_comes_from_timms_card_unless_it_is_given(tmp_path):
    weights_file(tmp_path / "model.safetensors")
    card = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(card))
    config = derived(tmp_path, data__std=1)
    assert (config.data.mean, config.data.std) == ((0.5,) * 3, (1.0,))


def test_weights_count_by_content(tmp_path):
    def identity_of(name, tensors):
        return identity(derived(weights_file(tmp_path / name, tensors)))

    tensors = torch_tensors()
    first = identity_of("a.safetensors", tensors)
    wrapped = {f"module.{name}": each for name, each in tensors.items() if not name.startswith("fc.")}
    assert identity_of("b.safetensors", wrapped) == first
    assert identity_of("a.safetensors", tensors | {"bn1.bias": tensors["bn1.bias"] + 1}) != first


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_other_precisions(dtype, tmp_path):
    tensors = {name: each.astype(dtype) for name, each in torch_tensors().items()}
    scale = mitjax.load_pretrained(weights_file(tmp_path / "w.safetensors", tensors)).bn1.scale[...]
    np.testing.assert_array_equal(scale, np.float32(tensors["bn1.weight"]), strict=True)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"layer2.1.conv1.weight": None}, [], "layer2.1.conv1.weight is missing"),
        ({"conv1.weight": None}, [], "conv1.weight"),
        ({"layer4.0.bn1.bias": np.zeros(3, "f")}, [], "layer4.0.bn1.bias has the shape (3,), not (32,)"),
        ({"layer1.0.se.weight": np.zeros(3, "f")}, [], "no place for the tensor 'layer1.0.se.weight'"),
        ({"bn1.bias": np.full(4, np.nan, "f")}, [], "bn1.bias is not finite"),
        ({"bn1.bias": np.zeros(4, np.int8)}, [], "'bn1.bias'"),
        ({}, ["--config.model.name=resnet34"], "layer1.2.bn1.bias is missing"),
        ({}, ["--config.model.width=8"], "conv1.weight has the shape"),
        ({}, ["--config.model.stem=cifar"], "conv1.weight has the shape"),
        ({}, ["--config.model.fingerprint=0"], "pinned"),
    ],
)
def test_a_mismatch_names_its_tensor_before_the_data_is_looked_at(changes, flags, message, tmp_path, capsys):
    tensors = {name: each for name, each in (torch_tensors() | changes).items() if each is not None}
    weights = f"--config.model.pretrained={weights_file(tmp_path / 'w.safetensors', tensors)}"
    status, _, said = run_command(
        capsys, "train", "--config=configs/custom.py", "--config.data.path=absent", weights, *flags
    )
    assert status == 2 and message in said


def test_files_that_are_no_weights(tmp_path):
    whole = weights_file(tmp_path / "w.safetensors").read_bytes()
    for name, content in {"cut.safetensors": whole[:-9], "a.pth": pickle.dumps({}), "empty": b""}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match=r"Cannot read .* as safetensors"):
            mitjax.load_pretrained(tmp_path / name)
    for name in ("resnet18", "weights/absent.safetensors"):
        with pytest.raises(UserError, match="does not exist"):
            mitjax.load_pretrained(name)


@pytest.mark.parametrize("name", ["resnet18", "resnet152"])
def test_the_dagger_rows(name):
    for preset in PRESETS:
        config = config_of(spec=f"configs/tinyimagenet_pretrained.py:{preset}", model__name=name)
        assert (config.model.pretrained, config.method.name) == (f"timm/{name}.a1_in1k", preset)
    rates = make_schedule(config, total_steps=config.num_epochs)(np.arange(200))
    np.testing.assert_allclose(rates, 0.01 * 0.5 ** (np.arange(200) // 30), rtol=1e-6)
