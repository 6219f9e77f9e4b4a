"""Draws the tables and figures of docs/study/ again, from results.tar.xz."""

import argparse
import itertools
import json
import statistics
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from measure import ARCHIVE, MAX_ERROR, METHODS, QUICK, mitjax
from scipy import stats

from mitjax.calibration.intervals import judge_all
from mitjax.calibration.metrics import Unit
from mitjax.reporting.blocks import Block, Heading, Paragraph, Table
from mitjax.reporting.digest import Digest
from mitjax.reporting.findings import signed
from mitjax.reporting.renderers import markdown

OUT = Path(__file__).parents[2] / "docs" / "study"
_TINY = "tinyimagenet/resnet18"
_NUM_TEST_IMAGES = 10_000
_ABOUT_TIMES = (
    "These runs had different CPUs and numbers of cores, so their times do not compare the methods. "
    "[Speed](../speed.md#what-each-method-costs) does that."
)
_TITLES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "calibrated_ece": "Calibrated ECE",
    "calibrated_nll": "Calibrated NLL",
    "auto_ece": "ECE after auto",
    "auto_nll": "NLL after auto",
    "aurc": "AURC",
    "accepted": "Accepted",
    "error_when_accepted": "Error when accepted",
    "corrupted_accuracy": "Corrupted: accuracy",
    "corrupted_calibrated_ece": "Corrupted: calibrated ECE",
    "corrupted_calibrated_nll": "Corrupted: calibrated NLL",
    "auroc": "Unknown: AUROC",
}
_CLEAN = ("accuracy", "calibrated_ece", "calibrated_nll")
_SHIFT = ("corrupted_accuracy", "corrupted_calibrated_ece", "corrupted_calibrated_nll", "auroc")

Seeds = Mapping[str, Sequence[Mapping[str, Any]]]


def show(key: str, value: float) -> str:
    return f"{value:z.3f}" if key.endswith("nll") else f"{100 * value:z.2f}"


def with_interval(key: str, difference: float, interval: Sequence[float]) -> str:
    unit, digits = (Unit.NUMBER, 3) if key.endswith("nll") else (Unit.RATE, 2)
    is_decisive = min(interval) > 0 or max(interval) < 0
    return "{} ({} to {})".format(*(signed(x, unit, digits, is_decisive) for x in (difference, *interval)))


def means(seeds: Seeds, keys: Sequence[str]) -> Table:
    def cell(key: str, values: list[float | None]) -> str:
        found = [value for value in values if value is not None]
        spread = f" ± {show(key, statistics.stdev(found))}" if len(found) > 1 else ""
        return show(key, statistics.fmean(found)) + spread if found else ""

    rows = [
        [method, *(cell(key, [run[key] for run in runs]) for key in keys)] for method, runs in seeds.items()
    ]
    return Table([["Method", *(_TITLES[key] for key in keys)], *rows])


def pairs(methods: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for a, b in itertools.combinations(methods, 2):
        yield f"{b} − {a}", methods[a], methods[b]


def differences_over_seeds(seeds: Seeds, keys: Sequence[str]) -> Table:
    def cell(key: str, *sides: Sequence[Mapping[str, Any]]) -> str:
        a, b = ([run[key] for run in side] for side in sides)
        interval = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
        return with_interval(key, statistics.fmean(b) - statistics.fmean(a), interval)

    rows = [[name, *(cell(key, a, b) for key in keys)] for name, a, b in pairs(seeds)]
    return Table([["Difference", *(_TITLES[key] for key in keys)], *rows])


def compared(digests: Seeds, keys: Sequence[str]) -> Table:
    def cells(*sides: Sequence[Mapping[str, Any]]) -> list[str]:
        a, b = ([Digest.from_json(each).estimates for each in side] for side in sides)
        judged = judge_all(a, b, _NUM_TEST_IMAGES)
        return [with_interval(key, judged[key]["difference"], judged[key]["interval"]) for key in keys]

    rows = [[name, *cells(a, b)] for name, a, b in pairs(digests)]
    return Table([["Difference", *(_TITLES[key] for key in keys)], *rows])


def column(seeds: Seeds, key: str) -> Seeds:
    return {method: [run[key] for run in runs] for method, runs in seeds.items()}


def read(part: Path, pattern: str, methods: Iterable[str] = METHODS) -> Seeds:
    """Each method's JSON files that match the pattern. A method that has none is left out."""
    files = {method: sorted((part / method).glob(pattern)) for method in methods}
    return {method: [json.loads(f.read_text()) for f in found] for method, found in files.items() if found}


def questions(quick: Path, tiny: Path) -> Iterator[Block]:
    ensembles = read(quick, "ensemble.json")
    seeds = read(quick, "*/figures.json", ensembles)
    over_both = "The 95% intervals are those of mitjax compare, over test images and seeds."
    over_seeds = "The 95% intervals are Welch's, over seeds. They do not cover the choice of test images."
    yield Heading(1, "The study, question by question")
    yield Paragraph(
        "Rates are in percent. A figure with ± is the mean and the standard deviation over seeds. "
        "Every section but the last is about the quick CIFAR-10 runs."
    )
    yield from (Heading(2, "After a temperature"), Paragraph(over_both))
    yield compared(read(quick, "*/digest.json", seeds), _CLEAN)

    chosen = "; ".join(f"{m}: {', '.join(run['calibrator'] for run in runs)}" for m, runs in seeds.items())
    yield Heading(2, "After the calibrator that auto chose")
    yield Paragraph(f"Its choices, seed by seed, were {chosen}. {over_both}")
    yield means(seeds, ("auto_ece", "auto_nll"))
    yield compared(column(seeds, "digest_after_auto"), ("accuracy", "ece"))

    yield Heading(2, "Corrupted and unknown images")
    yield Paragraph(f"A corrupted figure is the mean over 55 corrupted copies of the test set. {over_seeds}")
    yield from (means(seeds, _SHIFT), differences_over_seeds(seeds, _SHIFT))

    yield Heading(2, "Abstention")
    yield Paragraph(f"The threshold promises an error of at most {MAX_ERROR:.0%}. {over_seeds}")
    yield means(seeds, ("aurc", "accepted", "error_when_accepted"))
    yield differences_over_seeds(seeds, ("aurc", "accepted"))

    yield Heading(2, "Ensembles of three seeds")
    yield Paragraph("Each method has one ensemble, so the 95% intervals cover only the test images.")
    yield means(ensembles, (*_CLEAN, "ece", "auroc"))
    yield compared(column(ensembles, "digest"), _CLEAN)

    yield Heading(2, "Tiny-ImageNet, after a temperature")
    yield Paragraph("Each method has one seed, so the 95% intervals cover only the test images.")
    yield compared(read(tiny, "*/digest.json"), _CLEAN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=OUT, help="another folder to write to")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as kept, tarfile.open(ARCHIVE) as archive:
        archive.extractall(kept, filter="data")
        for part in (path for path in Path(kept).iterdir() if path.is_dir()):
            tables = mitjax("report", part, "--figure", out / f"{part.name}.png")
            (out / f"{part.name}.md").write_text(f"{tables}\n{_ABOUT_TIMES}\n", encoding="utf-8")
        answers = questions(Path(kept, QUICK), Path(kept, _TINY))
        (out / "questions.md").write_text(markdown(answers), encoding="utf-8")


if __name__ == "__main__":
    main()
