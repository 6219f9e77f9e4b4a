"""A run of the release keeps its pixels, where the newest decoding gives others."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mitjax
from mitjax.data import prepared
from mitjax.runs.decodings import load_data
from mitjax.runs.folder import RunFolder
from tests.custom.samples import config_of, run_command
from tests.release.make_image_fixtures import FLAGS
from tests.training.test_bucket import bucket  # noqa: F401


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The run's folder, and its results."""
    with tarfile.open(Path(__file__).with_name("e5e57c1_images.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    (run,) = Path("runs").iterdir()
    return run, json.loads((run / "results.json").read_text())


def train(capsys, *flags):
    status, results, said = run_command(capsys, "train", *flags, "--json")
    assert status == 0, said
    return results


@pytest.mark.parametrize("has_workdir", [False, True])
@pytest.mark.parametrize("cache", ["kept", "deleted", "damaged"])
def test_the_run_is_found(cache, has_workdir, released, monkeypatch, capsys):
    run, results = released
    (file,) = Path("prepared").rglob("train_images.npy")
    pixels = file.read_bytes()
    if cache == "kept":
        monkeypatch.setattr(prepared, "write", lambda *_: pytest.fail("The data was prepared again."))
    elif cache == "deleted":
        shutil.rmtree("prepared")
    else:
        file.write_bytes(pixels[:-1000] + bytes(1000))
    assert train(capsys, *FLAGS, *[f"--workdir={run}"] * has_workdir) == results
    assert list(Path("runs").iterdir()) == [run] and file.read_bytes() == pixels


def test_the_run_is_found_after_its_images_have_moved(released, capsys):
    Path("photos").rename("moved")
    assert train(capsys, *(flag.replace("=photos", "=moved") for flag in FLAGS)) == released[1]


def test_a_new_run_gets_the_newest_decoding_unless_it_joins_a_sweep(released, capsys):
    run, results = released
    shutil.copytree(run, "grid/mine/resnet18/erm/seed0")
    joined = train(capsys, *FLAGS, "--config.seed=1", "--workdir=grid/mine/resnet18/erm/seed1")
    new = train(capsys, *FLAGS, "--workdir=new")
    assert results["data_fingerprint"] == joined["data_fingerprint"] != new["data_fingerprint"]
    assert train(capsys, *FLAGS, "--workdir=new") == new
    assert train(capsys, *FLAGS) == results


def test_a_sweep_in_a_bucket_is_joined_too(released, bucket):  # noqa: F811
    run, results = released
    bucket.objects["grid/mine/resnet18/erm/seed0/config.json"] = (run / "config.json").read_bytes()
    config = config_of("photos", data__image_size=8, model__name="resnet18", seed=1)
    for folder, joins in (("grid/mine/resnet18/erm", True), ("new/mine/resnet18/erm", False), ("erm", False)):
        _, dataset = load_data(config, RunFolder(f"gs://bucket/{folder}/seed1"))
        assert (dataset.fingerprint == results["data_fingerprint"]) == joins


@pytest.mark.filterwarnings("ignore:The (validation set|temperature)", "ignore:.*16-bit images")
def test_the_model_is_shown_images_as_it_was_in_training(released):
    run = mitjax.load_run(released[0])
    large, dim = Image.open("photos/a/large0.jpg"), Image.open("photos/a/dim0.png")
    arrays = [np.asarray(large), np.uint8(np.rint(np.asarray(dim) / 257))]
    np.testing.assert_array_equal(run.logits([large.filename, dim.filename]), run.logits(arrays))
