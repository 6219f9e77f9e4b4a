"""Runs that were trained on four devices, then moved away from their data, weights and code."""

import json
import shutil
import warnings

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import mitjax
from mitjax import __main__ as commands
from mitjax.errors import UserError
from tests.custom.samples import COLOURS, image_case, noise, run_command, save, weights_file

TEMPERATURE = 0.4
MODEL = """
from flax import nnx

def build(num_classes, image_size, rngs):
    return nnx.Sequential(
        nnx.Conv(3, 4, (3, 3), rngs=rngs),
        nnx.BatchNorm(4, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(4 * image_size**2, num_classes, rngs=rngs),
    )
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs of mixed sizes. A third have another class's colour."""
    root, colours, rng = tmp_path_factory.mktemp("photos"), list(COLOURS.values()), np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 9), ("test", 23)):
        for label, name in enumerate(COLOURS):
            for number in range(count):
                colour = colours[(label + (number % 3 == 0)) % 3]
                pixels = rng.normal(colour, 40, (*rng.integers(9, 30, 2), 3)).clip(0, 255)
                save(root / split / name / f"{number:02}.jpg", np.uint8(pixels))
    return root


def flags(photos, workdir, model):
    settings = [f"data.path={photos}", "num_epochs=5", "batch_size=8", model]
    return ["train", "--config=configs/custom.py:erm", f"--workdir={workdir}"] + [
        f"--config.{setting}" for setting in settings
    ]


def train_and_move(photos, folder, model):
    shutil.copytree(photos, folder / "first/photos")
    assert commands.main(flags(folder / "first/photos", folder / "first/run", model)) == 0
    (folder / "first/run").rename(folder / "moved run")
    shutil.rmtree(folder / "first")
    # Set by hand, so that no test depends on where so short a training landed.
    change(folder / "moved run/results.json", temperature=TEMPERATURE)
    return folder / "moved run"


@pytest.fixture(scope="module")
def own_model(photos, tmp_path_factory):
    file = tmp_path_factory.mktemp("own") / "first/net.py"
    file.parent.mkdir()
    file.write_text(MODEL)
    return train_and_move(photos, file.parents[1], f"model.function={file}:build")


@pytest.fixture(scope="module")
def fine_tuned(photos, tmp_path_factory):
    file = tmp_path_factory.mktemp("tuned") / "first/w.safetensors"
    file.parent.mkdir()
    return train_and_move(photos, file.parents[1], f"model.pretrained={weights_file(file)}")


@pytest.fixture
def spare(own_model, tmp_path):
    return shutil.copytree(own_model, tmp_path / "run")


def load_quietly(run):
    with warnings.catch_warnings(action="ignore"):
        return mitjax.load_run(run)


def stored_logits(run):
    with np.load(run / "logits.npz") as saved:
        return saved["test_logits"]


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize("kind", ["own_model", "fine_tuned"])
def test_predictions_are_those_of_the_run(kind, photos, request, capsys):
    run, files = request.getfixturevalue(kind), sorted(photos.glob("test/*/*"))
    expected = softmax(stored_logits(run) / TEMPERATURE, axis=1)

    status, rows, said = run_command(capsys, "predict", run, photos / "test", "--json")
    assert status == 0 and "too small to fit" in said
    assert [row["file"] for row in rows] == [str(file) for file in files]
    of_the_labels = [
        each[list(COLOURS).index(row["label"])] for row, each in zip(rows, expected, strict=True)
    ]
    for found in (of_the_labels, [row["confidence"] for row in rows]):
        np.testing.assert_allclose(found, expected.max(1), atol=1e-4)

    with pytest.warns(UserWarning, match="too small to fit"):
        classify = mitjax.load_run(run)
    np.testing.assert_allclose(classify([np.asarray(Image.open(f)) for f in files]), expected, atol=1e-4)
    np.testing.assert_allclose(classify.logits(files), stored_logits(run), atol=1e-4)
    np.testing.assert_allclose(classify(str(files[0])), expected[0], atol=1e-4)


def test_a_run_resumes_without_its_first_weights(fine_tuned, photos, tmp_path, capsys):
    run = shutil.copytree(fine_tuned, tmp_path / "run")
    (run / "results.json").unlink()
    gone = json.loads((run / "config.json").read_text())["model"]["pretrained"]
    status, _, said = run_command(capsys, *flags(photos, run, f"model.pretrained={gone}"))
    assert status == 0 and "Resuming" in said
    np.testing.assert_array_equal(stored_logits(run), stored_logits(fine_tuned))


def test_other_code_is_another_run(spare, photos, tmp_path, capsys):
    for code, expected in ((MODEL, 0), (MODEL.replace("0.2", "0.3"), 2)):
        (tmp_path / "renamed.py").write_text(code)
        status, _, said = run_command(
            capsys, *flags(photos, spare, f"model.function={tmp_path}/renamed.py:build")
        )
        assert status == expected, said


def test_the_forms_of_input(own_model):
    classify, batch = load_quietly(own_model), noise(0, (5, 11, 7, 3))
    probabilities = classify(batch)
    np.testing.assert_allclose(probabilities.sum(1), np.ones(5))
    for single in (batch[2], Image.fromarray(batch[2])):
        np.testing.assert_allclose(classify(single), probabilities[2], atol=1e-5)
    np.testing.assert_allclose(classify(batch[..., 0]), classify(batch[..., [0, 0, 0]]))
    assert classify(batch[:0]).shape == (0, 3)
    for wrong in (batch / 255, batch.transpose(0, 3, 1, 2), b"photo.jpg"):
        with pytest.raises(UserError, match="Give"):
            classify(wrong)


def test_without_a_temperature_the_confidences_are_unscaled(spare, photos):
    change(spare / "results.json", temperature=None)
    with pytest.warns(UserWarning, match="unscaled"):
        probabilities = mitjax.load_run(spare)(Image.open(photos / "test/red/00.jpg"))
    np.testing.assert_allclose(probabilities, softmax(stored_logits(spare)[0]), atol=1e-4)


def test_a_temperature_at_its_bound_comes_with_the_runs_warning(spare):
    warned = mitjax.calibration_report(
        np.eye(3), [0, 1, 2], val=np.eye(3), val_labels=[0, 1, 2], kind="logits"
    )
    change(
        spare / "results.json", **{key: warned[key] for key in ("temperature", "warnings", "figure_warnings")}
    )
    with pytest.warns(UserWarning, match="lower bound"):
        assert mitjax.load_run(spare).temperature == 0.01


def test_only_warnings_about_the_confidences_are_repeated(spare):
    change(spare / "results.json", warnings=["one", "two"], figure_warnings=["one"])
    assert load_quietly(spare).warnings == ["two"]


def test_odd_or_large_metadata_changes_no_prediction(own_model, tmp_path, capsys):
    folders = [image_case(name, tmp_path) for name in ("exif_odd_tag", "png_large_metadata")]
    status, rows, _ = run_command(capsys, "predict", own_model, *folders, "--json")
    assert status == 0 and len(rows) == 4
    assert [row["confidence"] for row in rows[1:3]] == pytest.approx([rows[0]["confidence"]] * 2, abs=1e-6)


def test_new_images_are_scaled_as_those_of_training_were(spare, tmp_path, capsys):
    deep = save(tmp_path / "deep.png", noise(0, (8, 8)).astype(np.uint16))
    plain = save(tmp_path / "plain.png", noise(0, (8, 8)))
    assert "use almost none" in run_command(capsys, "predict", spare, deep)[2]
    summary = json.loads((spare / "config.json").read_text())["data_summary"]
    change(spare / "config.json", data_summary=summary | {"decoding": {"version": 2, "white_level": 255}})
    _, rows, said = run_command(capsys, "predict", spare, deep, plain, "--json")
    assert rows[0]["confidence"] == pytest.approx(rows[1]["confidence"], abs=1e-6) and "16-bit" not in said

    change(spare / "config.json", data_summary=summary | {"decoding": {"version": 99}})
    status, _, said = run_command(capsys, "predict", spare, plain)
    assert status == 2 and "a newer mitjax" in said


def test_names_stay_text_in_the_table(own_model, tmp_path, capsys):
    file = save(tmp_path / "a\x1b[2J\n.png", noise(0))
    status, table, _ = run_command(capsys, "predict", own_model, file)
    assert status == 0 and len(table.splitlines()) == 2 and r"a\x1b[2J\n.png" in table


def cut_arrays(run):
    largest = max((file for file in run.glob("checkpoints/**/d/*")), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "holds no run"),
        (lambda run: (run / "results.json").unlink(), "unfinished"),
        (lambda run: (run / "results.json").write_text("{"), "damaged"),
        (lambda run: (run / "config.json").unlink(), "config.json"),
        (lambda run: change(run / "results.json", format_version=99), "Upgrade"),
        (lambda run: change(run / "results.json", temperature=-1), "damaged"),
        (lambda run: change(run / "config.json", data_summary={}), "damaged"),
        (lambda run: change(run / "config.json", data={}), "damaged"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "final checkpoint"),
        (cut_arrays, "damaged"),
        (lambda run: (run / "model_code.py").unlink(), "lacks model_code.py"),
        (lambda run: (run / "model_code.py").write_text("raise SystemExit"), "not the code that was trained"),
    ],
)
def test_runs_that_cannot_be_used(damage, message, spare, photos, capsys):
    damage(spare)
    status, out, said = run_command(capsys, "predict", spare, photos / "test/red")
    assert (status, out) == (2, "") and message in said


def test_inputs_that_cannot_be_used(own_model, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("no image")
    for name, message in (
        ("absent", "does not exist"),
        ("", "holds no images"),
        ("notes.txt", "notes.txt: "),
    ):
        status, _, said = run_command(capsys, "predict", own_model, tmp_path / name)
        assert status == 2 and message in said


def test_among_the_images_only_earlier_answers_are_replaced(own_model, photos, tmp_path, capsys):
    folder = shutil.copytree(photos / "val/red", tmp_path / "new")
    (folder / "labels.csv").write_text("file,label\n00.jpg,red\n")
    names = ("p.csv", "p.csv", "p.json", "p.json", "labels.csv")
    statuses = [commands.main(["predict", str(own_model), str(folder), f"--out={folder / n}"]) for n in names]
    assert statuses == [0, 0, 0, 0, 2] and "one of the inputs" in capsys.readouterr().err
    assert (folder / "labels.csv").read_text() == "file,label\n00.jpg,red\n"
