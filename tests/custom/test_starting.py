"""`model.freeze`, and a finished run as `model.pretrained`."""

import shutil

import numpy as np
import pytest

import mitjax
from mitjax.errors import UserError
from mitjax.models import torch_layout
from mitjax.models.catalogue import build_model
from mitjax.models.frozen import unwrapped
from mitjax.runs.ancestry import write_splits
from mitjax.runs.final_config import derive_from_model
from mitjax.runs.folder import RunFolder
from mitjax.training import step
from tests.custom.record_transformers_outputs import seeded_folder
from tests.custom.samples import COLOURS, class_folders, config_of, load, noise, run_command
from tests.exporting.samples import MEAN, NAMES, STD, make_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGES = noise(0, (3, 16, 16, 3))
VIT = {"name": "vit", "width": 8, "transformer": "depth=1,heads=2,patch=4,grid=4,mlp=0,gated=0,epsilon=1e-06"}
OWN_MODEL = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.first, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.last = nnx.Linear(4, num_classes, rngs=rngs)

    @property
    def stages(self):
        return [lambda x: self.norm(self.first(x)), lambda x: self.last(x.mean((1, 2)))]

def build(num_classes, rngs):
    return Net(num_classes, rngs)

def without_stages(num_classes, rngs):
    return nnx.Sequential(lambda x: x.mean((1, 2)), nnx.Linear(3, num_classes, rngs=rngs))
"""


def train(folder, photos, preset="mit_a", **changes):
    changes = {"num_epochs": 1, "data__image_size": 16, "data__val_size": 6} | changes
    return mitjax.train(config_of(photos, f"configs/custom.py:{preset}", **changes), folder)


def tensors_of(source):
    return torch_layout.torch_tensors(mitjax.load_pretrained(source))


def changed(before, after):
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    head = {
        "fc.weight": np.float32(np.random.default_rng(0).normal(size=(5, 8))),
        "fc.bias": np.arange(5, dtype="f"),
    }
    run = make_run(tmp_path_factory.mktemp("source") / "run", head, **VIT)
    write_splits(RunFolder(run), load(class_folders(run.with_name("earlier"))), None)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(("name", "freeze"), [("dinov2", True), ("dinov2", False), ("resnet", True)])
def test_a_run_changes_the_body_unless_it_is_frozen(name, freeze, tmp_path, capsys):
    weights, photos = seeded_folder(tmp_path / "weights", name), class_folders(tmp_path / "photos")
    before = torch_layout.torch_tensors(mitjax.load_pretrained(weights, len(COLOURS)))
    run = train(
        tmp_path / "run", photos, model__pretrained=str(weights), model__freeze=freeze, weight_decay=0.1
    )
    # A key's bias shifts all of a query's scores alike, so it has no gradient.
    expected = {"fc.weight", "fc.bias"} if freeze else {*before}
    ignored = {name for name in before if name.endswith("key.bias") and not freeze}
    assert changed(before, tensors_of(run.path)) - ignored == expected - ignored

    shutil.rmtree(weights)
    status, found, _ = run_command(capsys, "evaluate", run.path, "--json")
    assert (status, found["sets"]["test"]["nll"]) == (0, pytest.approx(run.results["nll"], abs=1e-5))
    assert run_command(capsys, "predict", run.path, photos / "red/0.png")[0] == 0


@pytest.mark.slow
def test_a_users_model_is_frozen_with_its_statistics_and_continued(tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODEL)
    photos, own = class_folders(tmp_path / "photos"), {"model__function": f"{tmp_path}/net.py:build"}
    first = train(tmp_path / "first", photos, num_epochs=0, seed=1, **own)
    second = train(tmp_path / "second", photos, model__pretrained=str(first.path), model__freeze=True, **own)
    assert changed(tensors_of(first.path), tensors_of(second.path)) == {"last.weight", "last.bias"}

    with pytest.raises(UserError, match="has its own model"):
        train(tmp_path / "third", photos, model__pretrained=str(first.path))
    with pytest.raises(UserError, match="this model has no stages"):
        train(
            tmp_path / "third",
            photos,
            model__function=f"{tmp_path}/net.py:without_stages",
            model__freeze=True,
        )


@pytest.mark.parametrize("name", ["resnet18", "quicknet", "vit", "dinov2"])
def test_a_frozen_network_has_only_its_head_for_parameters(name):
    config = config_of("absent", model__name=name, model__width=2, model__stem="cifar", model__freeze=True)
    config.dtype, config.data.image_size = "float32", 8
    model = build_model(config, 3)
    parameters = torch_layout.variables_by_torch_name(step.split_model(model)[1].params)
    assert set(parameters) == {"network.fc.weight", "network.fc.bias"}
    assert len(model.stages) == len(unwrapped(model).stages)


def test_the_same_classes_keep_the_head_in_any_order(source, tmp_path):
    photos = class_folders(tmp_path / "photos", 4, NAMES)
    run = train(tmp_path / "run", photos, model__pretrained=str(source), num_epochs=0)
    order = [NAMES.index(name) for name in run.class_names]
    assert order != sorted(order)
    np.testing.assert_allclose(
        run.logits(IMAGES), mitjax.load_run(source).logits(IMAGES)[:, order], atol=1e-5
    )
    assert not any("random" in warning for warning in run.results["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "keep_head"), [("abcde", None), ("abc", None), (NAMES, False)])
def test_otherwise_only_the_head_is_new(classes, keep_head, source, tmp_path):
    photos = class_folders(tmp_path / "photos", 5, classes)
    changes = {"model__pretrained": str(source), "model__keep_head": keep_head, "seed": 7}
    run = train(tmp_path / "run", photos, num_epochs=0, **changes)
    assert changed(tensors_of(source), tensors_of(run.path)) == {"fc.weight", "fc.bias"}
    assert "last layer is random" in run.results["warnings"][0]


def test_a_run_implies_its_network_and_counts_by_content(source, tmp_path):
    def derived(folder):
        derive_from_model(config := config_of("absent", model__pretrained=str(folder)))
        return config

    config = derived(source)
    assert {key: config.model[key] for key in VIT} == VIT
    assert (list(config.data.mean), list(config.data.std), config.data.image_size) == (MEAN, STD, 16)
    assert derived(shutil.copytree(source, tmp_path / "copy")).model.fingerprint == config.model.fingerprint
    assert derived(make_run(tmp_path / "other", **VIT)).model.fingerprint != config.model.fingerprint


@pytest.mark.slow
def test_a_run_opens_after_its_source_is_gone(source, tmp_path):
    photos, copy = class_folders(tmp_path / "photos", 4, NAMES), shutil.copytree(source, tmp_path / "copy")
    changes = {"model__pretrained": str(copy), "num_epochs": 0, "data__image_size": None}
    first = train(tmp_path / "run", photos, **changes)
    shutil.rmtree(copy)
    assert train(tmp_path / "run", photos, **changes).results == first.results


def test_mistakes(source, tmp_path):
    photos, unfinished = class_folders(tmp_path / "photos"), shutil.copytree(source, tmp_path / "unfinished")
    (unfinished / "results.json").unlink()
    for changes, message in [
        ({"model__keep_head": True}, "cannot be kept, since the classes differ"),
        ({"model__width": 16}, "model.width is 8 in"),
        ({"model__name": "resnet18"}, "is a vit, not a resnet18"),
        ({"model__pretrained": str(unfinished)}, "is unfinished"),
        ({"model__pretrained": None, "model__keep_head": True}, "needs a finished run"),
    ]:
        with pytest.raises(UserError, match=message):
            train(tmp_path / "run", photos, **{"model__pretrained": str(source)} | changes)
    assert not (tmp_path / "run").exists()
