"""What a run records of its images, and what later runs and commands make of that."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mitjax
from mitjax.errors import UserError
from tests.custom.samples import config_of, run_command
from tests.data.test_grouped_splits import photos
from tests.evaluating.test_command import AFFINE
from tests.release.make_d37eb90 import RUNS, make_photos
from tests.release.stored import unpack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(path, folder, **changes):
    Path("affine.py").write_text(AFFINE)
    keys = {"num_epochs": 0, "data__image_size": 8, "model__function": "affine.py:build"} | changes
    return mitjax.train(config_of(path, "configs/custom.py:erm", **keys), folder)


def files(run, *splits):
    rows = csv.DictReader(Path(run, "splits.csv").read_text().splitlines())
    return {Path(row["file"]).stem for row in rows if row["split"] in splits}


def test_a_line_of_runs_outlasts_its_folders_and_is_compared_on_common_images():
    first = train(photos(Path("one"), range(60)), "first")
    trained, tested = files("first", "train"), files("first", "test")
    assert {Path(name).stem for name in np.load("first/logits.npz")["test_ids"]} == tested
    assert len(files("first", "train", "val", "test")) == 60

    train(photos(Path("two"), range(100, 140)), "second", model__pretrained="first")
    Path("first").rename("moved"), shutil.rmtree("one")
    root = photos(Path("three"), [*range(60), *range(200, 220)], suffix="jpg")
    keys = {"model__pretrained": "second", "data__split_seed": 1, "data__val_size": 5}
    third = train(root, "third", **keys)
    assert not files("third", "val", "test") & trained

    shutil.rmtree("second")
    assert train(root, "third", **keys).results == third.results
    with pytest.raises(UserError, match="different run"):
        train(root, "third", **keys | {"data__val_size": None})
    result, common = mitjax.compare_models("moved", "third"), len(tested & files("third", "test"))
    assert 0 < result["n_test"] == common < third.results["n_test"]
    assert any(f"the {common} images that both held out" in text for text in result["warnings"])
    assert first.results["data_fingerprint"] != third.results["data_fingerprint"]


def test_a_patient_who_was_trained_on_is_known_from_new_photos():
    def table(name, seeds, spelling):
        rows = [f"{'ab'[n % 2]}/{n}.png,{'ab'[n % 2]},{n % 100 // 2:{spelling}}" for n in seeds]
        Path(name).write_text("\n".join(["file,label,patient", *rows]))
        photos(Path(), seeds, "ab")
        return name

    def patients(run, *splits):
        return {int(name) % 100 // 2 for name in files(run, *splits)}

    keys = {"data__group_column": "patient"}
    train(table("1.csv", range(30), "03"), "first", **keys)
    train(table("2.csv", range(130, 160), "d"), "second", model__pretrained="first", **keys)
    train(table("3.csv", range(200, 270), "d"), "third", model__pretrained="second", **keys)
    assert not patients("third", "val", "test") & (patients("first", "train") | patients("second", "train"))

    with pytest.raises(UserError, match=r"has no data\.group_column"):
        train("3.csv", "ungrouped", model__pretrained="second", data__label_column="label")

    result = mitjax.evaluate(
        "first", {"table": "3.csv", "folder": photos(Path("new"), range(300, 304), "ab")}
    )
    assert result["left_out"] == {"table": 2 * len(patients("first", "train", "val")), "folder": 0}
    assert any("'folder' is no table" in text for text in result["warnings"])


def test_the_photos_on_which_a_calibrator_was_fitted_again_are_left_out(capsys):
    train(photos(Path("one"), range(60)), "run")
    mitjax.evaluate("run", {"fresh": photos(Path("fresh"), range(100, 130))}, save="ev")
    assert run_command(capsys, "calibrate", "run", "--val", "ev/fresh.npz", "--save", "again.json")[0] == 0
    sets = {"later": photos(Path("later"), range(120, 140), suffix="jpg")}
    assert mitjax.evaluate("run", sets, calibrator="again.json")["left_out"] == {"later": 10}
    shutil.rmtree("run/evaluations")
    assert "has no record" in " ".join(mitjax.evaluate("run", sets, calibrator="again.json")["warnings"])


def test_arrays_with_the_same_labels_are_not_taken_for_the_same_images():
    for seed in (0, 1):
        images = np.random.default_rng(seed).integers(0, 256, (20, 8, 8, 3), np.uint8)
        np.savez(f"{seed}.npz", images=images, labels=np.arange(20) // 10)
        train(f"{seed}.npz", f"run{seed}")
    with pytest.raises(UserError, match="no test image in common"):
        mitjax.compare_models("run0", "run1")


def test_a_released_parent_is_known_from_its_data_or_refused(tmp_path, capsys):
    unpack("d37eb90", tmp_path)
    flags = [*RUNS["plain"], "--config.num_epochs=0", "--config.data.val_size=6"]
    flags.append("--config.model.pretrained=finished/plain")
    with np.load("finished/plain/logits.npz") as stored:
        held_out = {*stored["val_ids"], *stored["test_ids"]}
    Path("photos").rename("moved")
    status, _, error = run_command(capsys, "train", *flags, "--config.data.path=moved", "--workdir=child")
    assert status == 0, error
    with np.load("child/logits.npz") as stored:
        assert {*stored["val_ids"], *stored["test_ids"]} <= held_out
    assert json.loads(Path("child/results.json").read_text())["n_test"] == 12

    shutil.copytree("moved", "photos")
    assert mitjax.evaluate("finished/plain", {"all": "moved"})["left_out"] == {"all": 48}
    make_photos("photos/red/more", 1, seed=9)
    status, _, error = run_command(capsys, "train", *flags, "--workdir=refused")
    assert status == 2 and "Put that run's data back" in error and not Path("refused").exists()
    assert "may hold some" in mitjax.evaluate("finished/plain", {"night": "night"})["warnings"][0]
    Path("photos").rename("grown")
    with pytest.raises(UserError, match="holds the validation images"):
        mitjax.evaluate("finished/plain", {"all": "grown"})


def test_a_start_from_an_export_avoids_its_images_or_is_refused(tmp_path, monkeypatch, capsys):
    resnet = {"model__function": None, "model__width": 2}
    train(photos(Path("one"), range(60)), "first", **resnet)
    trained = files("first", "train")
    assert run_command(capsys, "export", "first", "--out", "weights/model.safetensors")[0] == 0
    root = photos(Path("two"), range(80), suffix="jpg")
    Path("loads.py").write_text(
        "import mitjax\ndef build(num_classes):\n    return mitjax.load_pretrained('first', num_classes)\n"
    )
    train(root, "loading", model__function="loads.py:build", data__split_seed=1)
    assert files("loading", "test") and not files("loading", "val", "test") & trained

    shutil.rmtree("first"), shutil.rmtree("one"), Path("weights/config.json").unlink()
    keys = {"model__function": None, "model__pretrained": "weights", "data__split_seed": 1}
    train(root, "second", **keys)
    assert files("second", "test") and not files("second", "val", "test") & trained

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(UserError, match=r"(?s)this machine has no record.*assume_unseen"):
        train(root, "third", **keys)
    assert not Path("third").exists()
    train(root, "third", **keys, data__assume_unseen=True)
    with pytest.raises(UserError, match="whose images are not known"):
        train(root, "fourth", **keys | {"model__pretrained": "third"})
    new = {"new": photos(Path("new"), range(100, 110))}
    assert "may hold some" in mitjax.evaluate("third", new)["warnings"][0]


def test_the_images_of_one_patient_count_once_towards_a_promise():
    def table(name, seeds):
        rows = [f"{'ab'[n % 2]}/{n}.png,{'ab'[n % 2]},{n // 4}" for n in seeds]
        Path(name).write_text("\n".join(["file,label,patient", *rows]))
        photos(Path(), seeds, "ab")
        return name

    train(table("1.csv", range(80)), "run", data__group_column="patient", data__val_size=24)
    fitted = mitjax.fit_calibrator("run", method="temperature", coverage=0.5)
    assert any("24 validation rows" in text and "count as 6" in text for text in fitted.warnings)

    mitjax.evaluate(
        "run", {"new": table("2.csv", range(100, 132)), "one": table("3.csv", range(200, 204))}, save="ev"
    )
    fitted = mitjax.fit_calibrator("run", val="ev/new.npz", max_error=0.5)
    assert any("32 validation rows" in text and "count as 8" in text for text in fitted.warnings)
    with pytest.raises(UserError, match="rows of more groups"):
        mitjax.fit_calibrator("run", val="ev/one.npz", max_error=0.5)


def test_a_doubt_about_the_validation_rows_outlasts_a_copy_of_them():
    run = train(photos(Path("one"), range(60)), "run", data__val_size=20)
    (doubt,) = run.stored.validation_warnings
    with np.load("run/logits.npz") as stored:
        old, new = (
            {key: stored[f"{split}_{key}"] for key in ("logits", "labels")} for split in ("val", "test")
        )
    new["logits"] = new["logits"] + np.random.default_rng(0).normal(size=new["logits"].shape)
    np.savez("new.npz", **new)
    np.savez("both.npz", **{key: np.concatenate([old[key][::-1], new[key][:3]]) for key in old})
    for name, is_kept in (("both.npz", True), ("new.npz", False)):
        calibrator = mitjax.fit_calibrator("run", val=name)
        assert (doubt in mitjax.load_run("run", calibrator).warnings) == is_kept
