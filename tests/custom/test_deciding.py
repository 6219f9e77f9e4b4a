"""A run on one's own photos, from its report to its decisions."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import mitjax
from tests.custom.samples import COLOURS, run_command
from tests.custom.test_predict import MODEL, photos  # noqa: F401  `photos` is a fixture.

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("deciding")
    (folder / "net.py").write_text(MODEL)
    config = mitjax.load_config("configs/custom.py:erm")
    config.data.path, config.model.function = str(photos), f"{folder / 'net.py'}:build"
    config.num_epochs, config.batch_size = 1, 8
    return mitjax.train(config, folder / "run")


def test_the_report_shows_each_mistakes_own_picture(run, photos, tmp_path, capsys):  # noqa: F811
    assert run_command(capsys, "calibrate", run.path, f"--out={tmp_path / 'r.html'}")[0] == 0
    page = (tmp_path / "r.html").read_text()
    found = re.findall(
        r'<figure><img alt="(test/([\w ]+)/\d+\.jpg): ([\w ]+) taken[^"]*" src="[^,]*,([^"]*)"', page
    )
    assert len(found) == min(24, round(69 * (1 - run.results["accuracy"])))
    for name, folder, true, picture in found:
        shown, file = Image.open(io.BytesIO(base64.b64decode(picture))), Image.open(photos / name)
        assert folder == true
        assert np.mean(shown, (0, 1)) == pytest.approx(np.mean(file, (0, 1)), abs=3)


def test_the_report_does_without_pictures_that_are_gone(run, tmp_path, capsys):
    moved = shutil.copytree(run.path, tmp_path / "run")
    config = json.loads((moved / "config.json").read_text())
    config["data"]["path"] = str(tmp_path / "gone")
    (moved / "config.json").write_text(json.dumps(config))
    assert run_command(capsys, "calibrate", moved, f"--out={tmp_path / 'r.html'}")[0] == 0
    assert re.search(r"cannot be shown.*<td>test/\w+/\d+\.jpg</td>", (tmp_path / "r.html").read_text(), re.S)


def test_predict_and_load_run_give_the_calibrators_decisions(run, photos, tmp_path, capsys):  # noqa: F811
    files, saved = sorted(photos.glob("test/*/*")), tmp_path / "c.json"
    assert (
        run_command(
            capsys, "calibrate", run.path, "--calibrator=vector", "--coverage=0.7", f"--save={saved}"
        )[0]
        == 0
    )
    logits = run.logits(files)
    # Set by hand, so that some rows are accepted wherever so short a training landed.
    confidence = mitjax.load_calibrator(saved)(logits).max(axis=1)
    rule = {"max_error": 0.5, "threshold": float(np.sort(confidence)[30:32].mean())}
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"abstention": rule}))
    calibrator, served = mitjax.load_calibrator(saved), mitjax.load_run(run.path, calibrator=saved)

    _, rows, said = run_command(
        capsys, "predict", run.path, photos / "test", f"--calibrator={saved}", "--json"
    )
    assert "another run" not in said
    assert [row["confidence"] for row in rows] == pytest.approx(confidence)
    assert [row["decision"] for row in rows] == np.where(
        confidence >= rule["threshold"], "accept", "defer"
    ).tolist()
    assert [[name in row["set"] for name in COLOURS] for row in rows] == calibrator.sets(logits).tolist()
    assert served(files) == pytest.approx(calibrator(logits))
    assert np.array_equal(served.accepts(files), confidence >= rule["threshold"])
    assert np.array_equal(served.sets(files[0]), calibrator.sets(logits)[0])


def test_a_calibrator_of_another_model_is_refused(run, tmp_path):
    logits, labels = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 3
    other_classes = mitjax.fit_calibrator(logits, np.array(list("xyz"))[labels], "none", classes=list("xyz"))
    with pytest.raises(ValueError, match="is for the classes"):
        mitjax.load_run(run.path, calibrator=other_classes)

    other = shutil.copytree(run.path, tmp_path / "other")
    (other / "results.json").write_text(json.dumps(run.results | {"seed": 7}))
    with pytest.raises(ValueError, match="another run"):
        mitjax.load_run(run.path, calibrator=mitjax.fit_calibrator(other, method="none"))
