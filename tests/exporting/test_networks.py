"""Both exports, for the networks beside the plain ResNets."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

import mitjax
from mitjax.models import torch_layout
from mitjax.models.pretrained import read_pretrained
from tests.custom.record_transformers_outputs import seeded_folder
from tests.custom.samples import noise, run_command
from tests.exporting.samples import MEAN, NAMES, STD, make_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SLOW = pytest.mark.slow


def run_of(name, folder, **changes):
    if name == "quicknet":
        return make_run(folder / "run", name=name, width=4, **changes)
    weights = seeded_folder(folder / "weights", name)
    tensors = torch_layout.torch_tensors(mitjax.load_pretrained(weights))
    if changes.get("freeze"):
        tensors = {f"network.{key}": each for key, each in tensors.items()}
    return make_run(folder / "run", tensors, **read_pretrained(str(weights)).contents.keys, **changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dinov2", {"freeze": True}),
        pytest.param("quicknet", {}, marks=SLOW),
        pytest.param("vit", {}, marks=SLOW),
        pytest.param("gated dinov2", {}, marks=SLOW),
        pytest.param("resnet", {"freeze": True}, marks=SLOW),
    ],
)
def test_both_exports_compute_what_the_run_does(name, changes, tmp_path, capsys):
    # At this size the transformers interpolate their positions.
    run, images = mitjax.load_run(run_of(name, tmp_path, size=24, **changes)), noise(0, (3, 24, 24, 3))
    for file in ("model.onnx", "out/model.safetensors"):
        status, _, said = run_command(capsys, "export", run.path, "--out", tmp_path / file)
        assert status == 0, said
    (served,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(served, run(images), atol=1e-5)

    weights, model = read_pretrained(str(tmp_path / "out")), mitjax.load_pretrained(tmp_path / "out")
    assert (list(weights.mean), list(weights.std)) == (MEAN, STD)
    logits = jax.jit(lambda x: model(x))(np.float32((images / 255 - MEAN) / STD))
    np.testing.assert_allclose(logits, run.logits(images), atol=1e-5)


@pytest.mark.parametrize("name", ["vit", "gated dinov2"])
def test_a_transformer_gets_the_names_that_transformers_gave(name, tmp_path, capsys):
    run, out = run_of(name, tmp_path), tmp_path / "out"
    assert run_command(capsys, "export", run, "--out", out / "model.safetensors")[0] == 0
    found, expected = (load_file(each / "model.safetensors") for each in (out, tmp_path / "weights"))
    assert found.keys() == expected.keys()
    for key in (key for key in expected if "mask_token" not in key):
        np.testing.assert_array_equal(found[key], expected[key], strict=True)
    assert list(json.loads((out / "config.json").read_text())["id2label"].values()) == NAMES


@pytest.mark.parametrize(("name", "shape"), [("vit", "depth=1,gated=1"), ("dinov2", "depth=1,mlp=9")])
def test_a_shape_that_transformers_lacks_is_refused(name, shape, tmp_path, capsys):
    run = make_run(tmp_path / "run", name=name, width=4, transformer=shape)
    status, _, said = run_command(capsys, "export", run, "--out", tmp_path / "out/model.safetensors")
    assert (status, "Export it to ONNX" in said, list(tmp_path.glob("out/*"))) == (2, True, [])


def test_another_models_preprocessor_is_not_replaced(tmp_path, capsys):
    (tmp_path / "preprocessor_config.json").write_text("{}")
    status, _, said = run_command(
        capsys, "export", run_of("vit", tmp_path), "--out", tmp_path / "model.safetensors"
    )
    assert status == 2 and "preprocessor_config.json belongs to something else" in said


@pytest.mark.parametrize(
    "decoding", [{"centre_crop": 0.875}, {"white_level": 4095}, {"has_deep_images": True}]
)
def test_no_processor_is_written_that_would_disagree_with_the_run(decoding, tmp_path, capsys):
    run, out = run_of("vit", tmp_path), tmp_path / "out"
    run_command(capsys, "export", run, "--out", out / "model.safetensors")
    assert (out / "preprocessor_config.json").exists()
    stored = json.loads((run / "config.json").read_text())
    stored["data_summary"]["decoding"] = {"version": 2, "white_level": 65535} | decoding
    (run / "config.json").write_text(json.dumps(stored))
    status, _, said = run_command(capsys, "export", run, "--out", out / "model.safetensors")
    assert status == 0 and "no preprocessor_config.json was written" in said
    assert not (out / "preprocessor_config.json").exists()
    weights = read_pretrained(str(out))
    assert (list(weights.mean), list(weights.std)) == (MEAN, STD)
