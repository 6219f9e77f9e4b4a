"""A new family of networks is one class and one row."""

import json

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import mitjax
from mitjax.config.recipe import Recipe, Recipes
from mitjax.errors import UserError
from mitjax.models import torch_layout
from mitjax.models.catalogue import NETWORKS
from mitjax.models.family import Contents, Family
from tests.custom.samples import class_folders, config_of, run_command


class Toy(nnx.Module):
    def __init__(self, width, num_classes, rngs):
        self.body, self.fc = nnx.Linear(3, width, rngs=rngs), nnx.Linear(width, num_classes, rngs=rngs)

    @property
    def stages(self):
        return [lambda x: nnx.relu(self.body(x.mean((1, 2)))), self.fc]

    def __call__(self, images):
        return mitjax.forward(self.stages, images)


class Toys(Family):
    names, options = ("toy",), ("width",)
    recipes = Recipes(fine_tuning=Recipe("tuning a toy", 1, (1, 1), 0.003, 0.1))

    def build(self, keys, num_classes, *, dtype, seed):
        return Toy(keys["width"], num_classes, nnx.Rngs(seed))

    def sides(self, keys):
        return range(5, 6)

    def keys_of(self, card):
        if card.model_type != "toy":
            return super().keys_of(card)
        card.check_transformers({"hidden_act": ["relu"]}, "hidden_size")
        return {"name": "toy", "width": card.settings["hidden_size"]}

    def read(self, card, keys, tensors):
        rewrites = {r"^body\.": "encoder.", r"^fc\.": "classifier."} if card.model_type else {}
        return Contents(keys, tensors, lambda name: torch_layout.renamed(rewrites, name))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_new_family_is_loaded_trained_and_exported(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(NETWORKS, "toy", Toys())
    rng, card = np.random.default_rng(0), {"model_type": "toy", "hidden_size": 6}
    shapes = {"encoder.weight": (6, 3), "encoder.bias": 6, "classifier.weight": (2, 6), "classifier.bias": 2}
    tensors = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    (theirs := tmp_path / "theirs").mkdir()
    save_file(tensors, theirs / "model.safetensors")
    (theirs / "config.json").write_text(json.dumps(card))
    images = np.float32(rng.normal(size=(2, 5, 5, 3)))
    w1, b1, w2, b2 = tensors.values()
    expected = np.maximum(images.mean((1, 2)) @ w1.T + b1, 0) @ w2.T + b2
    np.testing.assert_allclose(mitjax.load_pretrained(theirs)(images), expected, atol=1e-5)

    config = config_of(class_folders(tmp_path / "photos"), "configs/custom.py:erm", model__pretrained=theirs)
    run = mitjax.train(config, tmp_path / "run")
    stored = json.loads((run.path / "config.json").read_text())
    assert (stored["model"]["width"], stored["learning_rate"], run.image_size) == (6, 0.003, 5)

    status, _, said = run_command(
        capsys, "export", run.path, "--out", out := tmp_path / "out/toy.safetensors"
    )
    assert status == 0, said
    assert 0 < np.abs(load_file(out)["body.weight"] - w1).max() < 0.05
    np.testing.assert_array_equal(*(mitjax.load_pretrained(each)(images) for each in (out.parent, run.path)))

    (theirs / "config.json").write_text(json.dumps(card | {"hidden_act": "silu"}))
    with pytest.raises(UserError, match="hidden_act is 'silu'"):
        mitjax.load_pretrained(theirs)
