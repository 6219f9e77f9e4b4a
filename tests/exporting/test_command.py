"""`mitjax export`, as a user runs it and then serves what it wrote."""

import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax

import mitjax
from mitjax.calibration.abstention import AcceptRule
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.export import onnx_file
from mitjax.runs.final_config import derive_from_model
from tests.custom.samples import config_of, noise, run_command, torch_tensors, weights_file
from tests.exporting.samples import MEAN, NAMES, STD, TEMPERATURE, make_run, unpack_release
from tests.training.runs import snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGES = noise(0, (7, 16, 16, 3))
TENSORS = {name: each for name, each in torch_tensors().items() if "num_batches" not in name}
OWN_MODEL = """
import jax.numpy as jnp
from flax import nnx

def build(num_classes, rngs, dtype):
    return nnx.Sequential(
        lambda x: x[:, :2, :2].reshape(len(x), -1),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(12, num_classes, dtype=dtype, param_dtype=dtype, rngs=rngs),
        lambda x: {last},
    )
"""


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("resnet") / "run", TENSORS, width=4, stem="imagenet")


@pytest.fixture(scope="module")
def own_model(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("own") / "run", code=OWN_MODEL.format(last="3 * x"))


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    monkeypatch.chdir(folder)
    return folder


def export(capsys, *arguments):
    status, printed, notes = run_command(capsys, "export", *arguments)
    assert (status, printed) == (0, ""), notes
    return notes


def serve(images, file="model.onnx"):
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    return dict(zip(names, session.run(None, {"images": images}), strict=True)), metadata


def fitted(method, **options):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 5, 600)
    logits = rng.normal(np.arange(5) / 3, 2, (600, 5)) + 5 * np.eye(5)[labels]
    return mitjax.fit_calibrator(logits, labels, method, kind="logits", **options)


def test_onnx_runtime_serves_a_resnet_at_any_batch_size(resnet, capsys):
    before = snapshot(resnet)
    export(capsys, resnet, "--out", "model.onnx")
    assert snapshot(resnet) == before
    logits = mitjax.load_pretrained(weights_file("weights.safetensors"))(
        np.float32((IMAGES / 255 - MEAN) / STD)
    )
    for size in (0, 1, 7):
        outputs, metadata = serve(IMAGES[:size])
        assert list(outputs) == ["probabilities"]
        expected = softmax(np.asarray(logits)[:size] / np.float32(TEMPERATURE), axis=1)
        np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5, strict=True)
    assert metadata.items() >= {"class_names": NAMES, "image_size": 16, "temperature": TEMPERATURE}.items()
    assert "16x16" in metadata["resize"]
    assert "threshold" not in metadata


@pytest.mark.parametrize("name", ["finished", "own_model"])
def test_released_runs_export(name, tmp_path, capsys):
    unpack_release(tmp_path)
    export(capsys, tmp_path / name, "--out", "model.onnx")
    run = mitjax.load_run(tmp_path / name)
    images = noise(1, (3, run.image_size, run.image_size, 3))
    np.testing.assert_allclose(serve(images)[0]["probabilities"], run(images), atol=1e-5)


@pytest.mark.parametrize("has_rules", [False, True])
@pytest.mark.parametrize("method", CALIBRATORS)
def test_the_calibrator_is_inside(method, has_rules, own_model, capsys):
    calibrator = fitted(method, **{"coverage": 0.9, "per_class": True, "max_error": 0.1} if has_rules else {})
    calibrator.save("calibrator.json")
    export(capsys, own_model, "--out", "model.onnx", "--calibrator", "calibrator.json")
    images = noise(2, (64, 16, 16, 3))
    (outputs, metadata), logits = serve(images), mitjax.load_run(own_model).logits(images)
    np.testing.assert_allclose(outputs["probabilities"], calibrator(logits), atol=1e-5)
    assert list(outputs) == ["probabilities", *["sets", "accepted"] * has_rules]
    assert metadata["calibrator"] == method
    if has_rules:
        np.testing.assert_array_equal(outputs["sets"], calibrator.sets(logits), strict=True)
        np.testing.assert_array_equal(outputs["accepted"], calibrator.accepts(logits), strict=True)
        np.testing.assert_array_equal(outputs["accepted"], calibrator(logits).max(1) >= metadata["threshold"])
        assert 0 < outputs["accepted"].mean() < 1


@pytest.mark.parametrize("threshold", [1 - 1e-10, None])
def test_a_threshold_is_not_rounded_to_float32(threshold, tmp_path, capsys):
    run = make_run(tmp_path / "run", code=OWN_MODEL.format(last="30 * x"))
    calibrator = fitted("none")
    calibrator.policy = calibrator.policy._replace(accept_rule=AcceptRule(0.01, threshold))
    calibrator.save("calibrator.json")
    export(capsys, run, "--out", "model.onnx", "--calibrator", "calibrator.json")
    outputs, metadata = serve(images := noise(2, (64, 16, 16, 3)))
    np.testing.assert_array_equal(outputs["accepted"], mitjax.load_run(run, calibrator).accepts(images))
    assert (outputs["probabilities"].max(1) == 1)[~outputs["accepted"]].any()
    assert metadata["threshold"] == threshold


def test_a_bfloat16_resnet_is_exported_in_float32(resnet, tmp_path, capsys):
    narrow = make_run(tmp_path / "run", TENSORS, dtype="bfloat16", width=4, stem="imagenet")
    assert "the run itself in bfloat16" in export(capsys, narrow, "--out", "model.onnx")
    np.testing.assert_allclose(serve(IMAGES)[0]["probabilities"], mitjax.load_run(resnet)(IMAGES), atol=1e-5)


def test_weights_that_are_stored_in_bfloat16_are_widened(tmp_path, capsys):
    run = make_run(tmp_path / "run", code=OWN_MODEL.format(last="x"), dtype="bfloat16")
    export(capsys, run, "--out", "model.onnx")
    np.testing.assert_allclose(serve(IMAGES)[0]["probabilities"], mitjax.load_run(run)(IMAGES), atol=0.02)


@pytest.mark.parametrize(
    ("last", "status", "message"),
    [
        ("jnp.sort(x)", 2, "the operation `sort`, at {run}/model_code.py:10"),
        ("x - x.mean(0)", 1, "apart from the rest of its batch"),
        ("x.astype(jnp.bfloat16)", 1, "its `dtype` argument"),
    ],
)
def test_a_model_that_cannot_be_matched_leaves_the_old_file(last, status, message, out, tmp_path, capsys):
    run = make_run(tmp_path / "run", code=OWN_MODEL.format(last=last))
    (out / "model.onnx").write_text("earlier")
    before = snapshot(out)
    found, _, notes = run_command(capsys, "export", run, "--out", "model.onnx")
    assert found == status
    assert message.format(run=run) in notes
    assert snapshot(out) == before


def test_a_run_without_a_temperature_is_not_called_calibrated(own_model, tmp_path, capsys):
    results = shutil.copytree(own_model, tmp_path / "run") / "results.json"
    results.write_text(json.dumps(json.loads(results.read_text()) | {"temperature": None}))
    export(capsys, results.parent, "--out", "model.onnx")
    about = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert about["calibrator"] == '"none"' and "temperature" not in about


def test_weights_past_the_limit_of_the_format_are_refused(own_model, out, monkeypatch, capsys):
    monkeypatch.setattr(onnx_file, "_MAX_WEIGHT_BYTES", 100)
    status, _, notes = run_command(capsys, "export", own_model, "--out", "model.onnx")
    assert (status, "holds 2 GB" in notes, snapshot(out)) == (2, True, {})


def test_safetensors_are_the_tensors_that_pytorch_was_given(resnet, out, capsys):
    """`tests/custom/torch_logits.json` records what PyTorch computes from them."""
    fitted("vector", max_error=0.1).save("calibrator.json")
    before = snapshot(resnet)
    for _ in range(2):
        notes = export(capsys, resnet, "--out", "model.safetensors", "--calibrator", "calibrator.json")
    assert snapshot(resnet) == before
    assert "give 4 channels" in notes
    tensors = load_file("model.safetensors")
    assert sum(name.endswith(".num_batches_tracked") for name in tensors) == len(tensors) - len(TENSORS) == 20
    for name, expected in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], expected, strict=True)

    card = json.loads((out / "config.json").read_text())
    assert (card["architecture"], card["label_names"]) == ("resnet18", NAMES)
    assert card["model_args"] == {"layers": [2, 2, 2, 2], "channels": [4, 8, 16, 32]}
    assert card["mitjax"]["calibrator_file"] == json.loads((out / "calibrator.json").read_text())
    assert "temperature" not in card["mitjax"]


def test_an_export_serves_as_pretrained_weights(tmp_path, out, capsys):
    unpack_release(tmp_path)
    assert "no maxpool" in export(capsys, tmp_path / "finished", "--out", "new/model.safetensors")
    config = config_of(spec="configs/cifar10.py", model__pretrained=str(out / "new"))
    derive_from_model(config, None)
    assert (config.model.name, config.model.width, config.model.stem) == ("resnet18", 2, "cifar")
    assert (tuple(config.data.mean), tuple(config.data.std)) == ((0.302,) * 3, (0.374,) * 3)
    images = noise(3, (2, 8, 8, 3))
    logits = mitjax.load_pretrained(out / "new")(np.float32((images / 255 - 0.302) / 0.374))
    np.testing.assert_allclose(logits, mitjax.load_run(tmp_path / "finished").logits(images), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere --out model.onnx", "holds no run"),
        ("unfinished --out model.onnx", "is unfinished"),
        ("run --out model.pt", "End it in .onnx, .safetensors"),
        ("run --out missing/model.onnx", "The folder missing is missing"),
        ("run --out model.onnx --calibrator nothing.json", "Cannot read the calibrator"),
        ("run --out run/model.safetensors", "run/config.json belongs to a run"),
        ("run --out other/model.safetensors", "other/config.json belongs to something else"),
        ("run --out earlier/model.safetensors", "earlier/config.json belongs to something else"),
        ("own --out model.safetensors", "has its own model"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_loaded(arguments, message, resnet, own_model, out, capsys):
    # Without checkpoints, loading would fail with another message.
    for source, name in ((resnet, "run"), (resnet, "unfinished"), (own_model, "own")):
        shutil.copytree(source, out / name, ignore=shutil.ignore_patterns("checkpoints"))
    (out / "unfinished/results.json").unlink()
    earlier = {"mitjax": {"format": "mitjax export", "weights": "first.safetensors"}}
    for name, text in (("other", "not JSON"), ("earlier", json.dumps(earlier))):
        (out / name).mkdir()
        (out / name / "config.json").write_text(text)
    before = snapshot(out)
    status, _, notes = run_command(capsys, "export", *arguments.split())
    assert status == 2
    assert message in notes
    assert snapshot(out) == before


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_extra_is_explained(package, resnet, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    status, _, notes = run_command(capsys, "export", resnet, "--out", "model.onnx")
    assert status == 2
    assert "pip install 'mitjax[onnx]'" in notes
