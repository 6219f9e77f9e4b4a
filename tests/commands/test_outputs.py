"""No command destroys a file."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mitjax
from mitjax.errors import UserError
from mitjax.files import atomically, write_atomically
from mitjax.outputs import Outputs
from tests.calibration.helpers import splits
from tests.custom.samples import run_command
from tests.exporting.samples import unpack_release
from tests.training.runs import snapshot
from tests.training.test_bucket import bucket  # noqa: F401  (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("outputs")
    unpack_release(root / "release")
    shutil.copytree(root / "release/finished", root / "runs/done")
    shutil.copytree(root / "runs/done", root / "stopped")
    for name in ("results.json", "logits.npz", "reliability.png"):
        (root / "stopped" / name).unlink(missing_ok=True)
    shutil.rmtree(root / "release")
    np.savez(root / "model.npz", **splits())
    return root


@pytest.fixture(autouse=True)
def _own_copy(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def put(name, text="the user's"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def refusal(capsys, line):
    before = snapshot(Path())
    status, printed, error = run_command(capsys, *line.split())
    assert (status, printed) == (2, "") and snapshot(Path()) == before
    return error


def succeeds(capsys, line):
    status, _, notes = run_command(capsys, *line.split())
    assert status == 0, notes


@pytest.mark.parametrize(
    "flag",
    [
        "--save stopped/config.json",
        "--save stopped/results.json",
        "--save stopped/RESULTS.json",
        "--save stopped/checkpoints/{step}/progress.json",
        "--save stopped/checkpoints/../config.json",
        "--save-probabilities stopped/logits.npz",
        "--plot runs/done/reliability.png",
        "--save runs/done/evaluations/new.json",
        "--save link.json",
        "--save linked/config.json",
        "--save linked_steps/{step}/progress.json",
    ],
)
def test_no_part_of_any_run_is_written(capsys, flag):
    Path("link.json").symlink_to("stopped/config.json")
    Path("linked").symlink_to("stopped")
    Path("linked_steps").symlink_to("stopped/checkpoints")
    step = next(Path("stopped/checkpoints").iterdir()).name
    assert "belongs to a run" in refusal(capsys, f"calibrate model.npz {flag.format(step=step)}")


def test_a_run_is_known_when_its_config_is_damaged_or_its_parts_lie_elsewhere(capsys):
    put("stopped/config.json", "{")
    assert "belongs to a run" in refusal(capsys, "calibrate model.npz --save stopped/config.json")
    Path("stopped/checkpoints").rename("elsewhere")
    record = next(Path("elsewhere").glob("*/progress.json"))
    assert "belongs to a run" in refusal(capsys, f"calibrate model.npz --save {record}")
    Path("runs/done/config.json").rename("moved.json")
    Path("runs/done/config.json").symlink_to("../../moved.json")
    Path("link.json").symlink_to("runs/done/config.json")
    assert "belongs to a run" in refusal(capsys, "calibrate model.npz --save link.json")
    assert "one of the inputs" in refusal(capsys, "calibrate runs/done --save moved.json")


def test_a_hard_link_costs_no_run_and_no_input_its_content(capsys):
    os.link("model.npz", "twin.npz")
    assert "one of the inputs" in refusal(capsys, "calibrate model.npz --save-probabilities twin.npz")
    os.link("runs/done/config.json", "twin.json")
    assert "one of the inputs" in refusal(capsys, "calibrate runs/done --save twin.json")
    before = Path("runs/done/config.json").read_bytes()
    succeeds(capsys, "calibrate model.npz --save twin.json")
    assert Path("runs/done/config.json").read_bytes() == before != Path("twin.json").read_bytes()


def test_the_images_of_a_run_that_is_read_are_an_input(capsys):
    np.savez("images.npz", images=np.zeros(3))
    config = json.loads(Path("runs/done/config.json").read_text())
    config["data"]["path"] = "images.npz"
    put("runs/done/config.json", json.dumps(config))
    assert "one of the inputs" in refusal(capsys, "calibrate runs/done --save-probabilities images.npz")


@pytest.mark.parametrize("name", ["runs/done/calibrator.json", "project/config.json", "project/results.json"])
def test_a_named_file_that_is_no_part_of_a_run_is_replaced(capsys, name):
    put(name, '{"lr": 0.1}')
    for _ in range(2):
        succeeds(capsys, f"calibrate runs/done --save {name}")
    assert mitjax.load_calibrator(name).method == "temperature"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out model.npz", "does not say which format"),
        ("--format csv --out notes.md", "End it in .csv"),
        ("--out link.md", "another kind of file"),
        ("--out folder.md", "is a folder"),
        ("--out pipe.md", "a pipe"),
        ("--out gs://bucket/report.md", "local file"),
        ("--out new.md --keep new.md", "Two outputs"),
    ],
)
def test_a_report_replaces_only_a_report(capsys, flags, cause):
    put("notes.md")
    Path("link.md").symlink_to("model.npz")
    Path("folder.md").mkdir()
    os.mkfifo("pipe.md")
    assert cause in refusal(capsys, f"report runs {flags}")


def test_a_users_copy_of_the_results_makes_no_run():
    shutil.copy("runs/done/results.json", ".")
    Outputs().claim("reliability.png", [".png"]).write(b"drawn")
    assert Path("reliability.png").read_bytes() == b"drawn"


def test_training_leaves_a_users_model_code(capsys):
    put("mine/model_code.py")
    assert "model_code.py" in refusal(capsys, "train --config=configs/digits.py --workdir=mine")


def test_two_outputs_cannot_be_one_file():
    Path("link.json").symlink_to("a.json")
    (outputs := Outputs()).claim("a.json", [".json"])
    for name in ("./a.json", "link.json", "A.json"):
        with pytest.raises(UserError, match="Two outputs"):
            outputs.claim(name, [".json"])


def test_in_a_folder_of_inputs_only_our_own_output_is_replaced():
    put("photos/cats/labels.csv")
    put("outside.csv")
    Path("photos/link.csv").symlink_to("../outside.csv")
    Path("photos/loop").symlink_to(".")
    for name in ("photos/cats/labels.csv", "outside.csv"):
        with pytest.raises(UserError, match="one of the inputs"):
            Outputs(["photos"]).claim(name, [".csv"])
        Outputs(["photos"]).claim(name, [".csv"], is_ours=lambda path: True)
    Outputs(["photos"]).claim("photos/new.csv", [".csv"])


def test_evaluate_replaces_only_its_own_logits(capsys):
    Path("data").mkdir()
    for content in ({"images": np.zeros(3)}, splits()):
        np.savez("data/test.npz", **content)
        assert "belongs to something else" in refusal(capsys, "evaluate runs/done --save data")
    with pytest.raises(ValueError, match="belongs to something else"):
        mitjax.evaluate("runs/done", save="data")
    for _ in range(2):
        succeeds(capsys, "evaluate runs/done --save logits --out logits/page.html")


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "digest.json", "results.json"])
def test_a_kept_copy_replaces_only_an_earlier_copy(capsys, name):
    put(f"kept/done/{name}", '{"mine": 1}')
    assert "kept/done" in refusal(capsys, "report runs --keep kept")


def test_a_kept_copy_is_renewed_but_never_made_in_a_run(capsys):
    succeeds(capsys, "report runs --keep kept")
    put("runs/done/evaluations/later.json", "{}")
    Path("kept/done/results.json").unlink()  # As a killed command leaves it.
    for _ in range(2):
        succeeds(capsys, "report runs --keep kept")
    assert Path("kept/done/evaluations/later.json").exists()
    assert "belongs to a run" in refusal(capsys, "calibrate model.npz --save kept/done/digest.json")
    assert "would be lost" in refusal(capsys, "report runs/done --keep stopped")
    assert "belongs to a run" in refusal(capsys, "report runs --keep stopped/checkpoints")


def test_a_copy_in_a_bucket_follows_the_same_rule(capsys, request):
    objects = request.getfixturevalue("bucket").objects
    for _ in range(2):
        succeeds(capsys, "report runs --keep gs://bucket/kept")
    assert run_command(capsys, "report", "gs://bucket/kept")[:2] == run_command(capsys, "report", "runs")[:2]
    objects["other/done/config.json"] = b"the user's"
    assert "belongs to something else" in refusal(capsys, "report runs --keep gs://bucket/other")


def test_an_export_leaves_a_users_preprocessor_beside_an_earlier_export(capsys):
    card = {"model_type": "vit", "mitjax": {"format": "mitjax export", "weights": "model.safetensors"}}
    put("out/config.json", json.dumps(card))
    put("out/preprocessor_config.json", '{"do_resize": true}')
    error = refusal(capsys, "export runs/done --out out/model.safetensors")
    assert "preprocessor_config.json belongs to something else" in error


def test_a_calibrator_saved_from_python_follows_the_rule():
    calibrator, before = mitjax.fit_calibrator("model.npz", method="none"), snapshot(Path())
    for name in ("stopped/config.json", "model.npz"):
        with pytest.raises(ValueError, match="would be overwritten"):
            calibrator.save(name)
    assert snapshot(Path()) == before


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_link(mode):
    put("real/a.json")
    Path("real/a.json").chmod(mode)
    Path("link.json").symlink_to("real/a.json")
    Outputs().claim("link.json", [".json"]).write(b"new")
    assert Path("link.json").is_symlink() and Path("real/a.json").read_bytes() == b"new"
    assert stat.S_IMODE(Path("real/a.json").stat().st_mode) == mode


def test_a_new_file_gets_the_usual_mode():
    put("usual")
    write_atomically(Path("new"), b"")
    assert Path("new").stat().st_mode == Path("usual").stat().st_mode


def test_overlapping_writers_each_write_their_own_content():
    Path("out").mkdir()
    with atomically(path := Path("out/file")) as slow:
        slow.write_bytes(b"slow")
        write_atomically(path, b"quick")
        assert path.read_bytes() == b"quick"
    assert path.read_bytes() == b"slow" and list(Path("out").iterdir()) == [path]


def test_a_killed_writer_changes_nothing_and_the_next_clears_up():
    put("out/file", "old")
    program = """
import os, pathlib, mitjax.files
with mitjax.files.atomically(pathlib.Path("out/file")) as partial:
    partial.write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert Path("out/file").read_text() == "old" and len(list(Path("out").iterdir())) == 2
    write_atomically(Path("out/other"), b"")
    assert sorted(path.name for path in Path("out").iterdir()) == ["file", "other"]
