import csv
import html.parser
import io
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import mitjax
from mitjax.calibration.metrics import Unit
from mitjax.commands import report
from mitjax.config.defaults import flatten
from mitjax.config.loader import load_config
from mitjax.reporting import findings, paper, renderers, sweep_figures
from mitjax.reporting.blocks import Table
from mitjax.runs.final_config import checked
from tests.calibration.helpers import plain_nll, plain_temperature

AWKWARD = ["=1+1", "a|b_c", "<script>x</script>", "_x_ $\\frac{$ 50% #&~^", "[é] 名\nline"]
FULL_SIZES = {"n_train": 45_000, "n_val": 5_000, "n_test": 10_000}


def save_run(folder, method="erm", seed=0, *, skill=None, changes=None, **results):
    """A CIFAR-10 run of the paper's recipe, with made-up results and, given a skill, logits."""
    overrides = {"dtype": "float32", "data.image_size": "32", "seed": str(seed)} | (changes or {})
    config = checked(
        load_config(f"configs/cifar10.py:{'erm' if method in AWKWARD else method}", overrides)
    ).to_dict()
    names = {"dataset": "cifar10", "backbone": config["model"]["name"], "method": method, "seed": seed}
    results = names | FULL_SIZES | {"accuracy": 0.9, "calibrated_ece": 0.01, "noise_floor": 0.005} | results
    folder.mkdir(parents=True)
    if skill is not None:
        labels, results["n_test"] = np.arange(400) % 4, 400
        val, test = np.random.default_rng([seed, skill]).normal(size=(2, 400, 4)) + skill * np.eye(4)[labels]
        np.savez(
            folder / "logits.npz", val_logits=val, val_labels=labels, test_logits=test, test_labels=labels
        )
    for name, content in (("config", config), ("results", results)):
        (folder / f"{name}.json").write_text(json.dumps({"format_version": 1} | content))
    (folder / "metrics.jsonl").write_text('{"val_accuracy": 0.5, "val_nll": null}\n' * 2)


def printed(capsys, *arguments):
    assert report.main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def rows(capsys, *arguments):
    return list(csv.DictReader(io.StringIO(printed(capsys, *arguments, "--format=csv"))))


def test_a_change_is_called_better_or_worse_only_where_its_verdict_is(tmp_path, capsys):
    save_run(tmp_path / "a", "erm", skill=2, accuracy=0.9, ece=0.02, unscaled_noise_floor=0.0123)
    save_run(tmp_path / "b", "mixup_1.0", skill=1, accuracy=0.7, ece=0.17)
    save_run(tmp_path / "c", "mit_a", skill=2, accuracy=0.91, ece=0.02)
    text = re.sub(" +", " ", printed(capsys, tmp_path))
    assert "-20.00 (worse)" in text and "| +1.00 |" in text and "better" not in text.split("### Accuracy")[1]
    assert "| erm | 90.00 | 2.00 (1.23) | 1.00 (0.50) |" in text
    assert not re.search(r"\bgain", text)


def test_a_verdict_never_stands_beside_a_zero():
    assert findings.signed(-0.00003, Unit.NUMBER, 3, is_decisive=True) == "-0.00003"
    assert findings.signed(-0.00003, Unit.NUMBER, 3, is_decisive=False) == "+0.000"


@pytest.fixture
def tuned(tmp_path):
    """The variants that are best on the validation rows are worst on the test rows."""
    for method, key, values in (("erm", "learning_rate", (0.1, 0.2)), ("mit_a", "method.alpha", (1, 0.5))):
        for skill, value in enumerate(values, 1):
            folder = tmp_path / "runs" / method / str(skill)
            save_run(folder, method, skill=skill, changes={key: str(value)}, accuracy=1 / skill)
            with np.load(folder / "logits.npz") as saved:
                arrays = dict(saved)
            np.savez(
                folder / "logits.npz", **arrays | {"test_logits": arrays["test_logits"] * (-1) ** (skill + 1)}
            )
    return tmp_path / "runs"


def test_select_chooses_on_validation_rows_and_shows_only_that_variants_test_figures(tuned, tmp_path, capsys):
    found = rows(capsys, tuned, "--select=calibrated_nll", "--keep", tmp_path / "kept")
    assert [(row["method"], row["section"], row["accuracy"]) for row in found] == [
        ("erm (learning_rate=0.2)", "cifar10", "50.0"),
        ("mit_a (learning_rate=0.1, alpha=0.5)", "cifar10", "50.0"),
    ]
    assert found[1]["accuracy_verdict"] == "inconclusive"
    with np.load(tuned / "erm" / "2" / "logits.npz") as saved:
        logits, labels = saved["val_logits"], saved["val_labels"]
    assert float(found[0]["val_accuracy"]) == pytest.approx(100 * np.mean(logits.argmax(1) == labels))
    expected = plain_nll(logits / plain_temperature(logits, labels), labels)
    assert float(found[0]["val_calibrated_nll"]) == pytest.approx(expected, abs=1e-5)
    text = printed(capsys, tmp_path / "kept", "--select=brier")
    assert text == printed(capsys, tuned, "--select=brier") and "100.00" not in text

    digest = tmp_path / "kept" / "erm" / "1" / "digest.json"
    saved = json.loads(digest.read_text())
    assert saved.pop("validation") and saved["format_version"] == 2
    digest.write_text(json.dumps(saved | {"format_version": 1}))
    assert [row["val_accuracy"] for row in rows(capsys, tmp_path / "kept")].count("") == 1
    assert report.main([str(tmp_path / "kept"), "--select=accuracy"]) == 2
    assert "the run erm/1 has none" in capsys.readouterr().err
    digest.write_text(json.dumps(saved | {"format_version": 3}))
    assert "format version 3. Upgrade" in printed(capsys, tmp_path / "kept")


def test_the_metrics_are_plotted_against_each_varied_key(tuned, capsys, figure_of):
    shares = {row["method"]: float(row["val_accuracy"]) / 100 for row in rows(capsys, tuned)}
    axis = next(each for each in figure_of(tuned).axes if each.get_xlabel() == "method.alpha")
    (line,) = (line for line in axis.lines if line.get_marker() and not line.get_alpha())  # Not the pale one.
    assert line.get_xydata() == pytest.approx(
        np.array([[0.5, shares["mit_a (alpha=0.5)"]], [1, shares["mit_a"]]])
    )


def test_means_spreads_ranks_changes_and_the_papers_values(tmp_path, capsys):
    accuracies = {
        ("erm", "resnet18"): [0.90, 0.92, 0.94],
        ("mit_a", "resnet18"): [0.95, 0.97],
        ("erm", "resnet110"): [0.80],
        ("mit_a", "resnet110"): [0.78],
        ("mit_a", "resnet50"): [0.5],
    }
    for (method, backbone), values in accuracies.items():
        for seed, value in enumerate(values):
            folder = tmp_path / backbone / method / str(seed)
            save_run(folder, method, seed, changes={"model.name": backbone}, accuracy=value)
    text = re.sub(" +", " ", printed(capsys, tmp_path))
    assert "This is the paper's recipe." in text
    assert "| Method | resnet18 | paper | resnet50 | paper | resnet110 | paper | Change from erm |" in text
    assert re.search(r"\| erm \| 92.00 ± 2.00 \(2\) \| [\d.]+ \| \| \| 80.00 \(1\) \|", text)
    assert re.search(
        r"\| mit_a \| 96.00 ± 1.41 \(1\) \|.*\| 78.00 \(2\) \| [\d.]+ \| \+1.00 \| \+1.41 \|", text
    )
    erm, mit_a = rows(capsys, tmp_path)[:2]
    assert float(mit_a["reported_accuracy"]) - float(erm["reported_accuracy"]) == pytest.approx(1.4)


@pytest.mark.parametrize(
    "difference",
    [
        {"changes": {"learning_rate": "0.2"}},
        {"changes": {"method.alpha": "0.5"}},
        {"changes": {"dtype": "bfloat16"}},
        {"changes": {"data.split_seed": "1"}},
        {"changes": {"model.fingerprint": "other weights"}},
        {"data_fingerprint": "other data"},
        {"n_train": 100},
    ],
    ids=str,
)
def test_runs_that_differ_are_never_averaged(tmp_path, capsys, difference):
    save_run(tmp_path / "a", "mit_a", 0, accuracy=0.5, data_fingerprint="data")
    save_run(tmp_path / "b", "mit_a", 1, **{"accuracy": 0.7, "data_fingerprint": "data"} | difference)
    found = rows(capsys, tmp_path)
    assert sorted(float(row["accuracy"]) for row in found) == [50, 70]
    assert len({(row["section"], row["method"], row["backbone"]) for row in found}) == 2


def test_departures_from_the_papers_recipe_are_named(tmp_path, capsys):
    save_run(tmp_path / "a", "mit_a", changes={"num_epochs": "5", "method.margin": "0.3"})
    (row,) = rows(capsys, tmp_path)
    assert row["note"].endswith("num_epochs 5 (paper: 350).")
    assert (row["method"], row["reported_accuracy"]) == ("mit_a (margin=0.3)", "")


@pytest.mark.parametrize(
    "change",
    [
        "schedule=cosine",
        "warmup_epochs=1",
        "head_learning_rate=1",
        "ema=0.9",
        "data.balanced=True",
        "model.freeze=True",
    ],
)
def test_a_newer_recipe_does_not_pass_for_the_papers(change):
    config = flatten(load_config("configs/cifar10.py", dict([change.split("=")])))
    assert change.split("=")[0] in paper.differences("cifar10", False, config)


def test_options_tell_rows_and_columns_apart(tmp_path, capsys):
    (tmp_path / "net.py").write_text("def net(depth=2): pass")
    own = {"model.function": f"{tmp_path}/net.py:net"}
    cells = [("erm", {}), ("focal", {}), ("focal", {"method.gamma": 2}), ("focal", {"model.depth": 5})]
    for index, (method, changes) in enumerate(cells):
        save_run(tmp_path / str(index), method, changes=own | changes)
    found = rows(capsys, tmp_path)
    assert {row["section"] for row in found} == {"cifar10"}
    assert {(row["method"], row["backbone"]) for row in found} == {
        ("erm", "net"),
        ("focal", "net"),
        ("focal (gamma=2.0)", "net"),
        ("focal", "net (depth=5)"),
    }


def test_versions_of_a_users_method_never_share_a_row(tmp_path, capsys):
    for seed, code in enumerate(["a" * 32, "b" * 32]):
        save_run(tmp_path / code, AWKWARD[1], seed)
        stored = json.loads((file := tmp_path / code / "config.json").read_text())
        stored["method"] |= {"fingerprint": code, "origin": None}
        file.write_text(json.dumps(stored))
    for flags in ([], ["--select=accuracy"]):
        assert [row["method"] for row in rows(capsys, tmp_path, *flags)] == [
            f"a|b_c (code={c * 8})" for c in "ab"
        ]


def test_a_users_preset_is_not_taken_for_the_rival_of_its_name(tmp_path, capsys):
    save_run(tmp_path / "theirs", "cutmix", 1, accuracy=0.5)
    stored = json.loads((file := tmp_path / "theirs" / "config.json").read_text())
    stored["method"] = {"name": "cutmix", "alpha": 1.0, "margin": None, "smoothing": None}  # as released
    file.write_text(json.dumps(stored))
    assert [row["method"] for row in rows(capsys, tmp_path)] == ["cutmix (alpha=1.0)"]
    save_run(tmp_path / "ours", "cutmix", 0, accuracy=0.7)
    found = {row["method"]: float(row["accuracy"]) for row in rows(capsys, tmp_path)}
    assert found == {"cutmix": 70, "cutmix (your own, alpha=1.0)": 50}


@pytest.mark.parametrize(("dataset", "is_pretrained"), paper.RECIPES)
def test_the_shipped_configs_are_the_papers_recipes(dataset, is_pretrained):
    config = flatten(load_config(f"configs/{dataset}{'_pretrained' * is_pretrained}.py"))
    derived = {"dtype", "data.image_size", *FULL_SIZES}
    assert paper.differences(dataset, is_pretrained, config).keys() == derived


def test_unfinished_damaged_and_repeated_runs_are_listed_and_not_counted(tmp_path, capsys):
    for seed, name in enumerate(["good", "unfinished", "cut", "newer", "wrong"]):
        save_run(tmp_path / name, seed=seed, **({"ece": "high"} if name == "wrong" else {}))
    shutil.copytree(tmp_path / "good", tmp_path / "twin")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "unfinished" / "results.json").unlink()
    (tmp_path / "cut" / "results.json").write_text('{"format_version": 1, "data')
    (tmp_path / "newer" / "results.json").write_text('{"format_version": 2}')
    cell, *notes = rows(capsys, tmp_path)
    assert cell["seeds"] == "1"
    assert {note["run"]: note["status"] for note in notes} == {
        "cut": "unreadable",
        "newer": "unreadable",
        "twin": "left out",
        "unfinished": "unfinished",
        "wrong": "unreadable",
    }
    assert "unfinished: unfinished. 2 of 350 epochs." in printed(capsys, tmp_path)


def test_verdicts_are_compares_and_a_kept_copy_draws_the_same_report(tmp_path, capsys):
    runs, kept = tmp_path / "runs", tmp_path / "kept"
    for method, skill in (("erm", 1), ("mit_a", 2)):
        for seed in range(3):
            save_run(runs / method / str(seed), method, seed, skill=skill, changes={"data.path": "/private"})
    stored = json.loads((file := runs / "erm" / "0" / "config.json").read_text())
    file.write_text(json.dumps(stored | {"data": stored["data"] | {"image_folder": "/private/photos"}}))
    expected, found = mitjax.compare_models(runs / "erm", runs / "mit_a"), rows(capsys, runs)[1]
    assert found["accuracy_verdict"] == "better"
    for metric in ("accuracy", "ece", "calibrated_ece"):
        interval = [float(found[f"{metric}_{end}"]) / 100 for end in ("low", "high")]
        assert interval == pytest.approx(expected[metric]["interval"], abs=1e-8)

    assert printed(capsys, runs, "--keep", kept) == printed(capsys, kept)
    assert {file.suffix for file in kept.rglob("*.*")} == {".json", ".jsonl"}
    assert "/private" not in (kept / "erm" / "0" / "config.json").read_text()
    assert report.main([str(kept), f"--keep={runs}"]) == 2
    assert "would be lost" in capsys.readouterr().err


@pytest.fixture
def awkward(tmp_path):
    for index, name in enumerate(AWKWARD):
        save_run(tmp_path / "runs" / name.replace("/", ""), name, skill=index, dataset=AWKWARD[0])
    save_run(tmp_path / "runs" / "[unfinished] & <b>")
    (tmp_path / "runs" / "[unfinished] & <b>" / "results.json").unlink()
    return tmp_path / "runs"


def test_names_stay_text_in_csv_and_html(awkward, capsys):
    found = rows(capsys, awkward)
    assert {"'=1+1", "a|b_c"} < {row["method"] for row in found}
    assert not any(cell.startswith("=") for row in found for cell in row.values())

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(printed(capsys, awkward, "--format=html", "--against==1+1"))
    assert set(AWKWARD[:-1]) < set(texts)
    assert not {"script", "b"} & {name for name, _ in tags}
    links = [value for _, attributes in tags for key, value in attributes if key in ("src", "href")]
    assert [link.partition(",")[0] for link in links] == ["data:", *["data:image/png;base64"] * 6]


@pytest.fixture
def figure_of(tmp_path, monkeypatch, capsys):
    def draw(run):
        drawn = []
        monkeypatch.setattr(sweep_figures, "render", lambda figure, _: drawn.append(figure) or b"")
        printed(capsys, run, "--figure", tmp_path / "plots.png")
        return drawn[0]

    return draw


def test_a_wild_first_epoch_does_not_flatten_the_nll_curve(tmp_path, figure_of):
    save_run(tmp_path / "run")
    curve = [50.0, None, *np.linspace(2, 1, 38)]
    (tmp_path / "run" / "metrics.jsonl").write_text("\n".join(json.dumps({"val_nll": v}) for v in curve))
    figure = figure_of(tmp_path / "run")
    (axis,) = (axis for axis in figure.axes if "NLL" in axis.get_title())
    assert axis.get_ylim() == pytest.approx((0.9, 2.1))


def test_a_figure_joins_the_validated_epochs_and_says_what_was_trained(tmp_path, figure_of):
    save_run(tmp_path / "run")
    results = tmp_path / "run" / "results.json"
    results.write_text(json.dumps(json.loads(results.read_text()) | {"num_epochs": 4, "n_train": 500}))
    curve = [None, 0.5, None, 0.75]
    (tmp_path / "run" / "metrics.jsonl").write_text("\n".join(json.dumps({"val_accuracy": v}) for v in curve))
    figure = figure_of(tmp_path / "run")
    (axis,) = (axis for axis in figure.axes if axis.get_title() == "Validation accuracy")
    assert axis.lines[0].get_xydata().tolist() == [[2, 0.5], [4, 0.75]]
    assert "epochs: 4, training images: 500" in figure.subfigs[0].get_suptitle()


def test_a_method_is_drawn_only_at_the_values_that_it_was_trained_with(tmp_path, figure_of):
    for method, alpha in [("mit_a", 1), ("mit_a", 2), ("mixup_0.5", 0.5), ("erm", None)]:
        changes = {"method.alpha": str(alpha)} if alpha else {}
        save_run(tmp_path / "runs" / f"{method}-{alpha}", method, skill=1, changes=changes)
    axis = figure_of(tmp_path / "runs").axes[0]
    erm, mixup, mit = (list(line.get_xdata()) for line in axis.lines[::2])
    assert (mixup, mit) == ([0.5], [1, 2])
    assert erm == [0, 1]  # A level line, from one edge to the other.
    assert [label.get_text() for label in axis.get_xticklabels()] == ["0.5", "1", "2"]


def test_a_method_has_one_colour_in_all_plots(tmp_path, figure_of):
    for method, epochs in [("erm", 9), ("mit_a", 9), ("erm", 36), ("mixup_1.0", 36), ("mit_a", 36)]:
        save_run(tmp_path / "runs" / f"{method}-{epochs}", method, changes={"num_epochs": str(epochs)})
    legends = [area.legends[0] for area in figure_of(tmp_path / "runs").subfigs]
    pairs = {
        (text.get_text(), line.get_color())
        for legend in legends
        for text, line in zip(legend.get_texts(), legend.get_lines(), strict=True)
    }
    assert len(legends) == len(pairs) == len({colour for _, colour in pairs}) == 3


@pytest.mark.parametrize("error", [0.0007, 0.0035, 0.0075, 0.0129, 0.04, 0.3])
def test_a_figures_tick_labels_stand_apart(error, tmp_path, figure_of):
    save_run(tmp_path / "run", calibrated_ece=error, noise_floor=error / 2)
    figure = figure_of(tmp_path / "run")
    figure.draw_without_rendering()
    for axis in figure.axes:
        boxes = [label.get_window_extent().padded(3) for label in axis.get_xticklabels()]
        assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes)), axis.get_title()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("form", ["latex", "latex-table"])
def test_latex_compiles(awkward, tmp_path, capsys, form):
    text = printed(capsys, awkward, "--format", form)
    if form == "latex-table":
        assert text.count(r"\begin{tabular}") == 1
        text = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{text}\end{{document}}"
    (tmp_path / "report.tex").write_text(text, encoding="utf-8")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "report.tex"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert done.returncode == 0, done.stdout[-2000:]


@hypothesis.given(st.text("ab_|\\&%<>`*[]\n{}$^~#", max_size=12))
def test_no_name_breaks_a_row_of_markdown_or_latex(name):
    table = [Table([["name", "value"], [name, "1"]])]
    row = re.sub(r"\\.", "", renderers.markdown(table).splitlines()[-1])
    assert row.count("|") == 3
    assert not set(row) & set("<>`*[]")
    row = re.sub(r"\\.", "", renderers.latex(table).split("\\midrule\n")[1].split("\n\\bottomrule")[0])
    assert (row.count("&"), row.count("{")) == (1, row.count("}"))
    assert not set(row) & set("_|%<>$^~#\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "not a folder"),
        (["empty"], "holds no run"),
        (["runs", "--against=emr"], "Did you mean 'erm'"),
        (["runs", "--select=acuracy"], "Did you mean 'accuracy'"),
        (["runs", "--out=missing/report.md"], "missing or read-only"),
        (["runs", "--out=runs/a/results.json"], "belongs to a run"),
        (["runs", "--figure=plots.bmp"], ".png"),
        (["runs", "--keep=runs/kept"], "inside one another"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, capsys, arguments, message):
    save_run(tmp_path / "runs" / "a")
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    assert report.main(arguments) == 2
    assert message in capsys.readouterr().err
