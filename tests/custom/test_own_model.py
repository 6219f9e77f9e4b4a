import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mitjax
from mitjax.config.loader import load_config
from mitjax.config.local_imports import imported_by
from mitjax.errors import UserError
from mitjax.models.catalogue import build_model
from mitjax.runs.final_config import checked
from tests.custom.samples import run_command

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = """
from flax import nnx

class Plain(nnx.Module):
    def __init__(self, num_classes, rngs, outputs=None):
        self.layer = nnx.Linear(192, outputs or num_classes, rngs=rngs)

    def __call__(self, x):
        return self.layer(x.reshape(len(x), -1))

class Stale(Plain):
    def __init__(self, num_classes, rngs):
        super().__init__(num_classes, rngs)
        self.stages = [nnx.relu, lambda x: self(x)]

def three_outputs(rngs):
    return Plain(3, rngs)

def no_module():
    return 3

def wants_more(depth):
    pass

def fails():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def _beside_the_models(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)


def train(capsys, preset, function, *flags):
    config = f"--config=configs/digits.py:{preset}"
    return run_command(capsys, "train", config, f"--config.model.function={function}", "--json", *flags)


@pytest.mark.parametrize(
    ("preset", "function", "backbone"),
    [("mit_l", "nets:Plain", "Plain"), ("mit_a", f"{EXAMPLES}/own_loop.py:Perceptron", "Perceptron")],
)
def test_own_models_learn(preset, function, backbone, capsys):
    status, results, said = train(capsys, preset, function, "--config.num_epochs=4")
    assert status == 0, said
    assert results["backbone"] == backbone and results["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("nets.py:Plain", "no stages"),
        ("nets.py:Stale", "never learn"),
        ("nets.py:three_outputs", "logits of 10 classes"),
        ("nets.py:no_module", "nnx.Module"),
        ("nets.py:wants_more", "the argument depth"),
        ("nets.py:fails", "line 26, failed with ZeroDivisionError"),
        ("nets.py:absent", "no function absent"),
        ("absent.py:build", "does not exist"),
        ("absent.module:build", "No module named"),
        ("nets.py", "FILE.py:NAME"),
    ],
)
def test_models_that_cannot_be_used(function, message, capsys, tmp_path):
    status, _, said = train(capsys, "mit_a", function)
    assert status == 2 and message in said
    assert not (tmp_path / "runs").exists()


def test_a_config_file_finds_its_model_and_the_modules_beside_it(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "layers_beside.py").write_text(MODELS)
    (project / "config.py").write_text(
        "import mitjax\n"
        "def build(num_classes, rngs):\n"
        "    from layers_beside import Plain\n"
        "    return Plain(num_classes, rngs)\n"
        "def get_config():\n"
        "    config = mitjax.default_config()\n"
        "    config.model.function = 'config.py:build'\n"
        "    return config\n"
    )
    assert build_model(checked(load_config("project/config.py")), 7).layer.out_features == 7


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_edit_to_what_the_model_imports_makes_another_run_and_leaves_the_old_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own_parts").mkdir()
    Path("own_parts/gain.py").write_text("GAIN = 1\n")
    Path("own_parts/layers.py").write_text(
        "from .gain import GAIN\n" + MODELS.replace("return self.layer(", "return GAIN * self.layer(")
    )
    Path("net.py").write_text("from own_parts.layers import Plain\n")
    config = load_config("configs/digits.py:erm")
    config.model.function, config.num_epochs = "net.py:Plain", 0
    image = np.full((8, 8, 3), 200, np.uint8)
    logits = mitjax.train(config, "run").logits(image)

    Path("own_parts/gain.py").write_text("GAIN = -10\n")
    np.testing.assert_allclose(mitjax.train(config, "second").logits(image), -10 * logits, rtol=1e-5)
    with pytest.raises(UserError, match="the files that your model imports"):
        mitjax.train(config, "run")
    np.testing.assert_array_equal(mitjax.load_run(shutil.copytree("run", "edited")).logits(image), logits)
    assert mitjax.train(config, "third").results["nll"] == mitjax.load_run("second").results["nll"]
    shutil.rmtree("own_parts")
    np.testing.assert_array_equal(mitjax.load_run(shutil.copytree("run", "gone")).logits(image), logits)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_edit_to_a_model_in_a_package_makes_another_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_package").mkdir()
    Path("own_package/layers.py").write_text(MODELS)
    config = load_config("configs/digits.py:erm")
    config.model.function, config.num_epochs = "own_package.layers:Plain", 0
    first = mitjax.train(config).path
    assert mitjax.train(config).path == first
    importlib.reload(sys.modules["own_package.layers"])
    assert mitjax.train(config).path == first

    Path("own_package/layers.py").write_text(MODELS.replace("return self.layer(", "return -10 * self.layer("))
    importlib.reload(sys.modules["own_package.layers"])
    assert mitjax.train(config).path != first


def test_mitjax_itself_is_no_part_of_a_model_beside_it(tmp_path):
    (tmp_path / "mitjax").mkdir()
    (tmp_path / "mitjax/__init__.py").touch()
    (tmp_path / "part.py").touch()
    (tmp_path / "net.py").write_text("import mitjax, part")
    assert list(imported_by(tmp_path / "net.py")) == ["part.py"]


def test_a_built_in_preset_cannot_be_replaced():
    with pytest.raises(UserError, match="cannot be named"):
        mitjax.register_preset("erm", lambda setting: None)


@pytest.mark.parametrize("script", ["own_loop.py", "new_method.py"])
def test_the_examples_learn(script):
    done = subprocess.run([sys.executable, EXAMPLES / script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy +([\d.]+)%", done.stdout, re.IGNORECASE)[1]) > 85
