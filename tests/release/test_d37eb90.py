"""What the release d37eb90 stored still opens, and what it offered still works."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import mitjax
from tests.release.make_d37eb90 import CALIBRATORS, EVALUATE, EXPORT_INPUT, PRINTED, RUNS, SCORES, STOPPED_AT
from tests.release.stored import assert_still_holds, assert_the_surface_remains, parse, printed, unpack
from tests.training import runs


@pytest.fixture(autouse=True)
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack("d37eb90", tmp_path)


@pytest.mark.parametrize("command", PRINTED)
def test_commands_print_what_they_did(command, recorded, capsys):
    before = runs.snapshot(Path())
    assert_still_holds(parse(printed(capsys, *command.split())[0]), parse(recorded["printed"][command]))
    assert runs.snapshot(Path()) == before


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_is_opened_and_not_trained_again(name, capsys):
    """The release's cache is still there, and must do no harm."""
    run = Path("finished", name)
    before, results = runs.snapshot(run), json.loads((run / "results.json").read_text())
    assert json.loads(printed(capsys, "train", *RUNS[name], f"--workdir={run}", "--json")[0]) == results
    assert runs.snapshot(run) == before


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_is_found_by_its_config_and_ends_as_it_would_have(name, capsys):
    shutil.rmtree("prepared")
    finished, before = Path("finished", name), set(Path("runs").iterdir())
    out, err = printed(capsys, "train", *RUNS[name], "--json")
    assert f"Resuming from step {STOPPED_AT} of 9" in err and set(Path("runs").iterdir()) == before
    (resumed,) = (file.parent for file in Path("runs").glob("*/results.json"))
    np.testing.assert_allclose(runs.logits(resumed), runs.logits(finished), atol=1e-4)
    assert_still_holds(runs.epochs(resumed), runs.epochs(finished))
    with np.load(resumed / "logits.npz") as ours, np.load(finished / "logits.npz") as theirs:
        for key in ("val_ids", "test_ids", "val_labels", "test_labels", "class_names"):
            np.testing.assert_array_equal(ours[key], theirs[key])
    results = json.loads((finished / "results.json").read_text())
    assert json.loads(out).keys() >= results.keys()
    assert json.loads(out)["data_fingerprint"] == results["data_fingerprint"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("scores", SCORES)
def test_saved_calibrators_decide_as_they_did(scores, capsys):
    new = f"scores/{scores}_new.csv"
    for stem in ("calibrators/" + "-".join(each) for each in CALIBRATORS if each[0] == scores):
        expected = parse(Path(f"{stem}.csv").read_text())
        printed(capsys, "apply", f"{stem}.json", new, "--out=decisions.csv")
        assert_still_holds(parse(Path("decisions.csv").read_text()), expected, stem)

        mitjax.load_calibrator(f"{stem}.json").save("again.json")
        probabilities = [[row[key] for key in row if key.startswith("prob_")] for row in expected]
        np.testing.assert_allclose(mitjax.load_calibrator("again.json")(new), probabilities, rtol=1e-7)


def test_an_evaluation_gives_the_same_figures(recorded, capsys):
    assert_still_holds(parse(printed(capsys, *EVALUATE.split(), "--json")[0]), recorded["evaluated"])


def test_a_kept_report_shows_the_same_figures(recorded, capsys):
    def figures(text):
        return set(re.findall(r"\d+\.\d\d+", text))

    report = printed(capsys, "report", "kept")[0]
    assert figures(report) >= figures(recorded["kept_report"]) and "night" in report


def test_an_export_gives_the_same_logits(recorded):
    logits = mitjax.load_pretrained("exported")(EXPORT_INPUT)
    np.testing.assert_allclose(logits, recorded["exported_logits"], atol=1e-5)


def test_the_releases_outputs_are_known_as_our_own_and_can_be_written_again(capsys):
    printed(capsys, *EVALUATE.split(), "--save=saved")
    printed(capsys, "export", "finished/plain", "--out=exported/model.safetensors")
    printed(capsys, "report", "finished", "--keep=kept")
    assert len(list(Path("kept/streamed/evaluations").iterdir())) >= 1


def test_names_keys_and_flags_remain(recorded, capsys):
    assert_the_surface_remains(recorded, capsys)
