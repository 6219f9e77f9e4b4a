"""`mitjax evaluate` on runs of an affine model, against what `load_run` and SciPy give."""

import csv
import io
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from pytest import approx
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score

import mitjax
from mitjax.evaluation.corruptions import CORRUPTIONS
from tests.calibration.helpers import plain_temperature
from tests.custom.samples import noise, run_command, save
from tests.exporting.samples import unpack_release
from tests.training.runs import snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = ["<b>blue", "=green()", "red"]
AFFINE = """
from flax import nnx

def build(num_classes, rngs, dtype):
    return nnx.Sequential(lambda x: x.mean(axis=(1, 2)), nnx.Linear(3, num_classes, rngs=rngs))
"""


def tinted(root, names, count, seed, tint=35):
    """The classes overlap, so that any model makes mistakes."""
    rng = np.random.default_rng(seed)
    for name in names:
        for index in range(count):
            colour = rng.normal(110, 20, 3) + tint * np.eye(3)[NAMES.index(name)]
            save(
                root / name / f"{index:03}.png", np.uint8((colour + rng.normal(0, 9, (8, 8, 3))).clip(0, 255))
            )
    return root


def train(root, workdir, preset="erm", **changes):
    keys = {"data.path": root / "photos", "data.val_size": 240, "model.function": f"{root}/affine.py:build"}
    keys |= {"num_epochs": 2, "batch_size": 16} | {key.replace("__", "."): v for key, v in changes.items()}
    return mitjax.train(mitjax.load_config(f"configs/custom.py:{preset}", keys), root / workdir)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluated")
    (root / "affine.py").write_text(AFFINE)
    tinted(root / "photos", NAMES, 180, seed=0)
    tinted(root / "new", NAMES[1:], 35, seed=1)
    tinted(root / "reversed", NAMES, 30, seed=2, tint=-60)
    for index in range(21):
        save(root / f"odd/{index:02}.png", noise(index, (11, 13, 3)))
    for seed in (0, 1):
        train(root, f"runs/seed{seed}", seed=seed)
    return root


@pytest.fixture(autouse=True)
def _own_copy(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("photos"))
    monkeypatch.chdir(tmp_path)


def evaluate(capsys, line):
    status, result, notes = run_command(capsys, "evaluate", *line.split(), "--json")
    assert status == 0, notes
    return result


def files_and_labels(folder):
    files = sorted(Path(folder).rglob("*.png"))
    return files, [NAMES.index(file.parent.name) for file in files if file.parent.name in NAMES]


def test_the_runs_own_test_split_gives_its_results(capsys):
    found, stored = evaluate(capsys, "runs/seed0")["sets"], mitjax.load_run("runs/seed0").results
    assert list(found) == ["test"]
    for key in ("n_test", "accuracy", "ece", "temperature", "calibrated_ece", "calibrated_nll"):
        assert found["test"][key] == approx(stored[key])


def test_other_and_unknown_images_get_the_runs_probabilities(capsys):
    result = evaluate(capsys, "runs/seed0 --data new=new --data reversed=reversed --unknown odd=odd")
    run, (files, labels) = mitjax.load_run("runs/seed0"), files_and_labels("new")
    known, unknown = run(files), run(files_and_labels("odd")[0])
    new = result["sets"]["new"]
    assert list(result["sets"]) == ["new", "reversed"] and new["temperature"] == approx(run.temperature)
    assert new["accuracy"] == approx(np.mean(known.argmax(1) == labels))
    assert new["calibrated_nll"] == approx(log_loss(labels, known, labels=range(3)), rel=1e-5)
    confidence = np.concatenate([known, unknown]).max(1)
    assert result["unknown"]["odd"]["auroc"] == approx(roc_auc_score([1] * 70 + [0] * 21, confidence))
    assert mitjax.evaluate(run, {"new": Path("new")})["sets"]["new"]["nll"] == approx(new["nll"])


def test_an_ensemble_is_calibrated_after_averaging(capsys):
    runs, (files, labels) = [mitjax.load_run(f"runs/seed{seed}") for seed in (0, 1)], files_and_labels("new")
    stored = [np.load(run.path / "logits.npz") for run in runs]
    val = np.log(np.mean([softmax(each["val_logits"], 1) for each in stored], 0))
    temperature = plain_temperature(val, stored[0]["val_labels"])
    mean = np.mean([softmax(run.logits(files), 1) for run in runs], 0)
    for given in ("runs", "runs/seed0 runs/seed1"):
        new = evaluate(capsys, f"{given} --data new=new")["sets"]["new"]
        assert new["temperature"] == approx(temperature, rel=1e-3)
        scaled = softmax(np.log(mean) / temperature, 1)
        assert new["calibrated_nll"] == approx(log_loss(labels, scaled, labels=range(3)), rel=1e-3)
    assert not list(Path("runs").rglob("evaluations"))


def test_members_may_differ_in_size_but_not_in_their_validation_rows(capsys, made):
    larger = train(made, "larger", data__image_size=12).path
    assert evaluate(capsys, f"runs/seed0 {larger} --data new=new")["sets"]["new"]["n_test"] == 70
    # With class folders, another draw has the very same labels.
    other = train(made, "other", data__split_seed=5).path
    status, _, error = run_command(capsys, "evaluate", "runs/seed0", other, "--data", "new=new")
    assert status == 2 and "share their validation rows" in error


def test_members_that_differ_only_in_size_each_keep_their_network(capsys, made):
    sized = AFFINE.replace("dtype):", "dtype, image_size):").replace(
        "x.mean(axis=(1, 2))", "x.sum((1, 2)) / image_size**2"
    )
    (made / "sized.py").write_text(sized)
    same = {"model__function": f"{made}/sized.py:build", "data__mean": (0.5,) * 3, "data__std": (0.2,) * 3}
    runs = [train(made, f"sized{size}", data__image_size=size, **same) for size in (8, 16)]
    evaluate(capsys, f"{runs[0].path} {runs[1].path} --data new=new --save .")
    mean = np.mean([softmax(run.logits(files_and_labels("new")[0]), 1) for run in runs], 0)
    assert np.exp(np.load("new.npz")["test_logits"]) == approx(mean, abs=1e-5)


def test_images_that_trained_or_calibrated_the_model_are_left_out_wherever_they_lie(capsys, made):
    rows = list(csv.DictReader(Path("runs/seed0/splits.csv").read_text().splitlines()))
    shutil.copytree("new", "mixed")
    for number, row in enumerate(rows[::9]):
        with Image.open(made / "photos" / row["file"].lstrip("'")) as picture:
            copy = picture.point(lambda level: level + 9).resize((24, 24))
        for root in ["mixed", *["seen"] * (row["split"] != "test")]:
            save(Path(root, row["label"].lstrip("'"), f"copy{number}.jpg"), copy, quality=95)
    tested = sum(row["split"] == "test" for row in rows[::9])
    result = evaluate(capsys, "runs --data mixed=mixed new=new --unknown odd=mixed")
    assert result["left_out"] == {"mixed": 60 - tested, "new": 0, "odd": 60 - tested}
    assert result["sets"]["mixed"]["n_test"] == result["unknown"]["odd"]["n"] == 70 + tested
    assert f"{60 - tested} of the 130 images of the set 'mixed' trained" in result["warnings"][0]
    status, _, error = run_command(capsys, "evaluate", "runs/seed0", "--data", "seen=seen")
    assert status == 2 and "Give other images" in error


def test_an_ensembles_calibrator_is_not_taken_for_a_members(capsys):
    evaluate(capsys, "runs --save out --out out/page.html")
    mitjax.fit_calibrator("out/test.npz", method="temperature").save("c.json")
    assert evaluate(capsys, "runs/seed1 runs/seed0 --calibrator c.json")["warnings"] == []
    with pytest.raises(ValueError, match="another run or ensemble"):
        mitjax.load_run("runs/seed0", "c.json")


def test_mixup_inference_is_exact_for_an_affine_model(capsys):
    for extra in ("", "--data new=new"):
        evaluate(capsys, f"runs/seed0 {extra} --save plain")
        assert (
            evaluate(capsys, f"runs/seed0 {extra} --save mixed --mixup-inference 3")["mixup_inference"] == 3
        )
    for name in ("test.npz", "new.npz"):
        for key in ("test_logits", "val_logits"):
            plain, mixed = (np.load(f"{folder}/{name}")[key] for folder in ("plain", "mixed"))
            np.testing.assert_allclose(mixed, plain, atol=1e-4)


def test_mixup_inference_gets_its_own_temperature(capsys, made):
    (made / "curved.py").write_text(AFFINE.replace("x.mean(axis=(1, 2))", "nnx.relu(x.mean(axis=(1, 2)))"))
    run = train(made, "curved", model__function=f"{made}/curved.py:build")
    found = evaluate(capsys, f"{run.path} --mixup-inference 2 --save mixed")["sets"]["test"]["temperature"]
    saved = np.load("mixed/test.npz")
    assert np.abs(saved["val_logits"] - np.load(run.path / "logits.npz")["val_logits"]).max() > 0.01
    assert found == approx(plain_temperature(saved["val_logits"], saved["val_labels"]), rel=1e-3)


def test_corruptions_compile_once_and_come_with_their_means_and_a_plot(capsys, caplog):
    with jax.log_compiles():
        result = evaluate(capsys, "runs --data new=new --unknown odd=odd --corruptions --out page.html")
    assert sum("Compiling" in line and "uint8" in line for line in caplog.messages) == 2  # one for each model
    assert len(result["sets"]) == 1 + 5 * len(CORRUPTIONS)
    for means in result["corruptions"]["by_severity"]:
        each = [result["sets"][f"new-{kind}-{means['severity']}"]["accuracy"] for kind in CORRUPTIONS]
        assert means["accuracy"] == approx(np.mean(each))
    assert result["sets"]["new-contrast-5"]["nll"] != result["sets"]["new"]["nll"]
    page = Path("page.html").read_text()
    assert "data:image/png" in page and "motion_blur" in page and "<b>" not in page


def test_a_saved_calibrator_says_where_its_promises_break(capsys):
    line = "calibrate runs/seed0 --calibrator vector --coverage 0.9 --max-error 0.4 --save c.json"
    assert run_command(capsys, *line.split())[0] == 0
    line = "runs/seed0 --data new=new reversed=reversed --unknown odd=odd --calibrator c.json"
    result = evaluate(capsys, line)
    kept, broken = result["sets"].values()
    run, (files, labels) = mitjax.load_run("runs/seed0", "c.json"), files_and_labels("new")
    assert kept["sets"]["coverage"] == approx(run.sets(files)[range(70), labels].mean())
    assert kept["abstention"]["accepted"] == approx(run.accepts(files).mean())
    assert (broken["sets"]["holds"], broken["abstention"]["holds"]) == (False, False)
    assert run_command(capsys, "evaluate", *line.split())[1].count("BROKEN") >= 2
    assert "another run or ensemble" in run_command(capsys, "evaluate", "runs", "--calibrator=c.json")[2]


def test_saved_sets_are_read_by_calibrate_and_compare(capsys):
    a, b = (
        evaluate(capsys, f"runs/seed{seed} --data new=new --save {seed}")["sets"]["new"] for seed in (0, 1)
    )
    compared = mitjax.compare_models("0/new.npz", "1/new.npz")["calibrated_nll"]
    assert (compared["a"], compared["b"]) == approx((a["calibrated_nll"], b["calibrated_nll"]))
    assert np.load("0/new.npz")["test_ids"][0] == "=green()/000.png"


def test_report_shows_evaluations_by_method_and_nothing_of_the_run_changes(capsys):
    before = {path: state for path, state in snapshot(Path("runs")).items() if path.is_file()}
    found = [evaluate(capsys, f"runs/seed{seed} --data new=new --unknown odd=odd") for seed in (0, 1, 1)]
    evaluate(capsys, "runs/seed0 --data new=reversed --mixup-inference 1")
    after = snapshot(Path("runs"))
    assert before.items() <= after.items() and len(list(Path("runs").rglob("evaluations/*"))) == 3

    Path("runs/seed1/evaluations/cut.json").write_text("{")
    _, text, _ = run_command(capsys, "report", "runs", "--keep", "kept")
    assert "Evaluated on odd, as unknown beside new" in text and "cut.json is damaged" in text
    rows = csv.DictReader(io.StringIO(run_command(capsys, "report", "kept", "--format", "csv")[1]))
    by_method = {row["method"]: row for row in rows if row["set"].startswith("new (images")}
    assert {method: row["seeds"] for method, row in by_method.items()} == {
        "erm": "2",
        "erm, mixup inference 1": "1",
    }
    mean = np.mean([each["sets"]["new"]["accuracy"] for each in found[:2]])
    assert float(by_method["erm"]["accuracy"]) == approx(100 * mean)


def test_a_run_that_cannot_be_written_is_still_evaluated(capsys):
    Path("runs/seed0/evaluations").write_text("in the way")
    status, text, notes = run_command(capsys, "evaluate", "runs/seed0")
    assert status == 0 and "Calibrated ECE" in text and "are not kept" in notes
    assert run_command(capsys, "report", "runs")[0] == 0


def test_runs_of_the_first_release_are_evaluated(capsys):
    unpack_release(Path("release"))
    stored = json.loads(Path("release/finished/results.json").read_text())
    assert evaluate(capsys, "release/finished --unknown odd=odd")["sets"]["test"]["ece"] == approx(
        stored["ece"]
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nowhere", "holds no run"),
        ("new", "holds no run"),
        ("unfinished", "is unfinished"),
        ("runs/seed0 runs", "given twice"),
        ("runs --data new", "NAME=PATH"),
        ("runs --data a=nowhere", "does not exist"),
        ("runs --data a=", "does not exist"),
        ("runs --data ../a=new", "that of a file"),
        ("runs --data a=new A=new", "More than one set"),
        ("runs --unknown test=odd", "More than one set"),
        ("runs --data a=empty", "holds no images"),
        ("runs --unknown a=empty", "holds no images"),
        ("runs --data a=odd", "no labels"),
        ("runs --data a=new b=strange", "the class 'Red', which the model lacks"),
        ("runs --unknown a=damaged", "cut.png"),
        ("runs --data a=affine.py", "not a zip or tar archive"),
        ("runs --mixup-inference 0", "1 to 1,000 partners"),
        ("runs --out page.txt", "End it in .html"),
        ("runs --save affine.py/sets", "is a file"),
        ("runs/seed0 --data logits=new --save runs/seed0", "would be overwritten"),
        ("runs/seed0 --data logits=new --save runs/seed1", "belongs to a run"),
        ("runs --data set=set.npz --save .", "one of the inputs"),
    ],
)
def test_bad_input_is_refused_before_any_image_is_classified(capsys, monkeypatch, line, cause):
    monkeypatch.delattr("mitjax.evaluation.ensemble.logits_of")
    shutil.copytree("runs/seed0", "unfinished", ignore=shutil.ignore_patterns("results.json"))
    Path("empty").mkdir()
    save(Path("strange/Red/1.png"), noise(0))
    save(Path("damaged/cut.png"), noise(0)).write_bytes(b"\x89PNG")
    Path("set.npz").touch()
    before = snapshot(Path())
    status, printed, error = run_command(capsys, "evaluate", *line.split())
    assert (status, printed) == (2, "") and cause in error
    assert snapshot(Path()) == before


def test_predict_gives_the_top_classes_as_json_and_csv(capsys):
    files = files_and_labels("new")[0]
    expected = mitjax.load_run("runs/seed0")(files)
    rows = run_command(capsys, "predict", "runs/seed0", "new", "--top", "9", "--json")[1]
    assert [each["label"] for each in rows[0]["top"]] == [NAMES[index] for index in (-expected[0]).argsort()]
    printed = run_command(capsys, "predict", "runs/seed0", "new", "--top", "2", "--csv")[1]
    assert run_command(capsys, "predict", "runs/seed0", "new", "--top", "2", "--out", "p.csv")[:2] == (0, "")
    assert Path("p.csv").read_text() == printed
    table = list(csv.DictReader(io.StringIO(printed)))
    assert list(table[0]) == ["file", "label", "confidence", "label_2", "confidence_2"]
    assert [float(row["confidence_2"]) for row in table] == approx(np.sort(expected)[:, 1], abs=1e-6)
    assert "'=green()" in {row["label"] for row in table}
    assert run_command(capsys, "predict", "runs/seed0", "new", "--top", "0")[0] == 2
