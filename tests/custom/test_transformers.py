"""Vision transformers, and weights in the layout of the library Transformers."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import mitjax
from mitjax.methods.interface import forward
from mitjax.models.catalogue import NETWORKS
from mitjax.models.vit import Transformer, VisionTransformer
from mitjax.runs.final_config import derive_from_data, derive_from_model, image_sizes
from tests.custom.record_transformers_outputs import CARDS, RECORD, SIZES, inputs, seeded_folder
from tests.custom.samples import class_folders, config_of, load, run_command


@pytest.mark.parametrize(
    "name", [name if name in CARDS else pytest.param(name, marks=pytest.mark.slow) for name in SIZES]
)
def test_outputs_agree_with_transformers(name, tmp_path):
    model = mitjax.load_pretrained(seeded_folder(tmp_path, name) if name in CARDS else name)
    with np.load(RECORD) as record:
        for size in SIZES[name]:
            found, expected = (
                nnx.jit(lambda model, x: model(x))(model, inputs(size)),
                record[f"{name} {size}"],
            )
            print(name, size, np.abs(found - expected).max())
            np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0, strict=True)


@pytest.mark.parametrize("depth", [1, 4, 6])
def test_the_stages_hold_every_block_once(depth):
    model = VisionTransformer("vit", 3, width=2, transformer=f"depth={depth}")
    assert len(model.stages) == min(depth, 4) + 2
    traced = jax.make_jaxpr(lambda x: forward(model.stages[1:-1], x))(np.zeros((1, 2, 2), "f"))
    queries = [id(block.query.kernel.get_value()) for block in model.blocks]
    assert [id(each) for each in traced.consts if id(each) in queries] == queries


@given(st.builds(Transformer, *[st.integers(1, 99)] * 5, st.integers(0, 1), st.floats(1e-30, 1)))
def test_a_shape_survives_as_text(shape):
    assert Transformer.parse(str(shape)) == shape


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("pretrained={vit} data.image_size=18", "to 16 or 20"),
        ("pretrained={vit} name=dinov2", "is a vit, not a dinov2"),
        ("pretrained={vit} width=32", "does not fit the network"),
        ("pretrained={vit} name=resnet18", "is a vit, not a resnet18"),
        ("pretrained={vit} transformer=depth=2,heads=4,grid=4,mlp=24,epsilon=1e-3", "heads=2"),
        ("pretrained={vit} keep_head=true", "is for a finished run"),
        ("pretrained={bare}", "no readable config.json"),
        ("name=vit transformer=depth=0", "model.transformer cannot be"),
        ("name=vit transformer=layers=2", "model.transformer cannot be"),
        ("name=vit transformer=heads=5", "a multiple of 5"),
        ("transformer=depth=2", "does not apply to resnet18"),
    ],
)
def test_mistakes_are_refused_before_the_data_is_looked_at(flags, message, tmp_path, capsys):
    vit = seeded_folder(tmp_path / "vit", "vit")
    flags = flags.format(vit=vit, bare=shutil.copy(vit / "model.safetensors", tmp_path)).split()
    flags = [f"--config.{'' if flag.startswith('data.') else 'model.'}{flag}" for flag in flags]
    status, _, said = run_command(
        capsys, "train", "--config=configs/custom.py", "--config.data.path=absent", *flags
    )
    assert status == 2 and message in said


@pytest.mark.parametrize(("side", "chosen"), [(32, 98), (150, 154), (4000, 224)])
def test_photos_get_a_size_that_the_patches_divide(side, chosen):
    config = config_of("absent", model__name="dinov2", model__transformer="patch=14,grid=37")
    assert image_sizes(config).nearest(side) == chosen


@pytest.mark.parametrize(
    ("changes", "title", "optimizer", "rate"),
    [
        ({}, "training from scratch", "sgd", 0.00625),
        ({"optimizer": "nesterov"}, "training from scratch", "nesterov", 0.00625),
        ({"optimizer": "adamw"}, "training from scratch", "adamw", 1e-3),
        ({"model__pretrained": "resnet"}, "fine-tuning", "sgd", 0.00625),
        ({"model__pretrained": "resnet", "optimizer": "adamw"}, "fine-tuning", "adamw", 3e-4),
        (
            {"model__pretrained": "resnet", "model__freeze": True},
            "training a head on a frozen network",
            "adamw",
            1e-2,
        ),
        ({"model__name": "vit"}, "training a transformer from scratch", "adamw", 1e-3),
        ({"model__pretrained": "vit"}, "fine-tuning a transformer", "adamw", 1e-5),
        ({"model__pretrained": "vit", "optimizer": "sgd"}, "fine-tuning a transformer", "sgd", 1e-3 / 16),
        ({"model__pretrained": "vit", "learning_rate": 0.5}, "fine-tuning a transformer", "adamw", 0.5),
    ],
)
def test_the_recipe_suits_the_network_and_the_optimiser(changes, title, optimizer, rate, tmp_path, capsys):
    if name := changes.get("model__pretrained"):
        changes = changes | {"model__pretrained": str(seeded_folder(tmp_path / name, name))}
    photos = class_folders(tmp_path / "photos")
    derive_from_model(config := config_of(photos, **changes))
    derive_from_data(config, load(photos))
    assert (config.batch_size, config.optimizer, config.learning_rate) == (8, optimizer, rate)
    assert f"with the recipe for {title};" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "flags", "rate"),
    [
        ("custom", {}, 1e-3),
        ("custom", {"optimizer": "sgd"}, 0.005),
        ("custom", {"learning_rate": 0.01}, None),
        ("custom", {"optimizer": "lion", "learning_rate": 1e-6}, None),
        ("cifar10", {"optimizer": "adamw", "learning_rate": 1e-5}, None),
    ],
)
def test_a_fine_tuned_transformers_head_learns_as_fast_as_a_frozen_ones(file, flags, rate):
    config = mitjax.load_config(f"configs/{file}.py", flags)
    assert NETWORKS["vit"].recipes.fine_tuning.choices(config, 1000, 98)["head_learning_rate"] == rate


def test_an_optimiser_without_a_known_rate_is_warned_of(tmp_path, capsys):
    config = config_of(photos := class_folders(tmp_path / "photos"))
    config.optimizer = "lion"
    derive_from_data(config, load(photos))
    assert config.learning_rate == 1e-3
    assert "Set learning_rate" in capsys.readouterr().err
