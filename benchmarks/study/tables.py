"""Tables of means and of differences, from the archive's files."""

import itertools
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from scipy import stats

from mitjax.calibration.intervals import Estimate, judge_all
from mitjax.calibration.metrics import Unit
from mitjax.reporting import paper
from mitjax.reporting.blocks import Table
from mitjax.reporting.digest import Digest
from mitjax.reporting.findings import signed

CLEAN = ("accuracy", "calibrated_ece", "calibrated_nll")
_TITLES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "calibrated_ece": "Calibrated ECE",
    "paper_calibrated_ece": "The same, by the paper's rule",
    "noise_floor": "Noise floor",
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

Seeds = Mapping[str, Sequence[Mapping[str, Any]]]
Estimates = Mapping[str, Sequence[Mapping[str, Estimate]]]
Pairs = Iterable[tuple[str, str]]


def read(part: Path, pattern: str, methods: Iterable[str]) -> Seeds:
    """Each method's JSON files that match the pattern. A method that has none is left out."""
    files = {method: sorted((part / method).glob(pattern)) for method in methods}
    return {method: [json.loads(f.read_text()) for f in found] for method, found in files.items() if found}


def estimates(seeds: Seeds, key: str | None = None) -> Estimates:
    """Of digests, or of files that hold one under `key`."""
    return {
        method: [Digest.from_json(run[key] if key else run).estimates for run in runs]
        for method, runs in seeds.items()
    }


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


def beside_the_paper(results: Seeds, dataset: str, is_pretrained: bool = False) -> Table:
    """The paper's values are in brackets, and are those of ResNet-18."""

    def cell(method: str, key: str) -> str:
        theirs = paper.result(dataset, "resnet18", is_pretrained, method).get(paper.NAMES.get(key, ""))
        return show(key, statistics.fmean(run[key] for run in results[method])) + f" ({theirs})" * bool(
            theirs
        )

    keys = "accuracy", "calibrated_ece", "paper_calibrated_ece", "noise_floor"
    rows = [[method, *(cell(method, key) for key in keys)] for method in results]
    return Table([["Method", *(_TITLES[key] for key in keys)], *rows])


def differences_over_seeds(seeds: Seeds, keys: Sequence[str]) -> Table:
    def cell(key: str, *methods: str) -> str:
        a, b = ([run[key] for run in seeds[method]] for method in methods)
        interval = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
        return with_interval(key, statistics.fmean(b) - statistics.fmean(a), interval)

    rows = [[f"{b} − {a}", *(cell(key, a, b) for key in keys)] for a, b in itertools.combinations(seeds, 2)]
    return Table([["Difference", *(_TITLES[key] for key in keys)], *rows])


def compared(sides: Estimates, keys: Sequence[str], num_rows: int, pairs: Pairs | None = None) -> Table:
    """With the intervals of `mitjax compare`. By default it has every pair that has runs."""

    def cells(a: str, b: str) -> list[str]:
        judged = judge_all(sides[a], sides[b], num_rows)
        return [with_interval(key, judged[key]["difference"], judged[key]["interval"]) for key in keys]

    pairs = itertools.combinations(sides, 2) if pairs is None else pairs
    rows = [[f"{b} − {a}", *cells(a, b)] for a, b in pairs if a in sides and b in sides]
    return Table([["Difference", *(_TITLES[key] for key in keys)], *rows])
