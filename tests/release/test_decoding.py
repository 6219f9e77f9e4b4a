"""A run of the release keeps its pixels, where the newest decoding gives others."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mitjax
from tests.custom.samples import load, run_command
from tests.release.make_image_fixtures import FLAGS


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


def test_the_run_finds_its_data_wherever_the_images_lie_and_a_new_run_gets_other_pixels(released, capsys):
    run, results = released
    Path("photos").rename("moved")
    flags = [flag.replace("=photos", "=moved") for flag in FLAGS]
    assert train(capsys, *flags, f"--workdir={run}") == results
    assert load("moved", image_size=8).fingerprint != results["data_fingerprint"]


@pytest.mark.filterwarnings("ignore:The (validation set|temperature)", "ignore:.*16-bit images")
def test_the_model_is_shown_images_as_it_was_in_training(released):
    run = mitjax.load_run(released[0])
    large, dim = Image.open("photos/a/large0.jpg"), Image.open("photos/a/dim0.png")
    arrays = [np.asarray(large), np.uint8(np.rint(np.asarray(dim) / 257))]
    np.testing.assert_array_equal(run.logits([large.filename, dim.filename]), run.logits(arrays))
