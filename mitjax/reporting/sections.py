"""Sorts runs into sections of one recipe, with a row for each method and a column for each backbone."""

import collections
import dataclasses
import functools
import json
import re
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mitjax.calibration.assessment import num_independent
from mitjax.calibration.intervals import judge_all
from mitjax.calibration.metrics import Better
from mitjax.config.defaults import is_option
from mitjax.methods.presets import BUILT_IN_PRESETS
from mitjax.reporting import paper
from mitjax.reporting.digest import Digest
from mitjax.reporting.runs import Note, ReportedRun

WEIGHTS = "model.fingerprint"
ORIGIN, CODE = "method.origin", "method.fingerprint"
# The titles of a panel's plots.
PLOTS = (
    "Reliability before scaling",
    "Reliability after scaling",
    "ECE against temperature",
    "Validation accuracy",
    "Validation NLL, unscaled",
    "Seeds and their means",
)


@dataclasses.dataclass(frozen=True)
class Seeds:
    """Runs that differ only in their seed: one cell of a table."""

    runs: list[ReportedRun]

    def values(self, key: str) -> list[float]:
        values = [run.results.get(key) for run in self.runs]
        return [] if None in values else [float(value or 0) for value in values]

    def mean(self, key: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(key)) else None

    def spread(self, key: str) -> float | None:
        return statistics.stdev(values) if len(values := self.values(key)) > 1 else None

    @property
    def digests(self) -> list[Digest]:
        return [run.digest for run in self.runs if run.digest]

    @functools.cached_property
    def in_paper(self) -> Mapping[str, str]:
        first = self.runs[0]
        names = first.results["dataset"], first.results["backbone"]
        return paper.result(*names, first.is_pretrained, _method_label(first))


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    dataset: str
    is_pretrained: bool
    recipe: Mapping[str, Any]
    methods: list[str]
    backbones: list[str]
    cells: Mapping[tuple[str, str], Seeds]  # by (method, backbone)

    def column(self, backbone: str) -> dict[str, Seeds]:
        return {m: self.cells[m, backbone] for m in self.methods if (m, backbone) in self.cells}

    def evaluations(self, backbone: str) -> dict[str, dict[str, Seeds]]:
        """By set and by method, the runs that were evaluated so, with those figures as their results."""
        column = self.column(backbone)
        keys = {key for seeds in column.values() for run in seeds.runs for key in run.evaluated}
        tables: dict[str, dict[str, Seeds]] = {}
        for key in sorted(keys, key=lambda key: (natural(key.set), key.fingerprint, natural(key.variant))):
            is_shared = len({other.fingerprint for other in keys if other.set == key.set}) > 1
            title = f"{key.set} (images {key.fingerprint or 'of the run'})" if is_shared else key.set
            for method, seeds in column.items():
                found = [
                    dataclasses.replace(run, results=run.evaluated[key])
                    for run in seeds.runs
                    if key in run.evaluated
                ]
                if found:
                    tables.setdefault(title, {})[", ".join(filter(None, (method, key.variant)))] = Seeds(
                        found
                    )
        return tables

    def rank(self, method: str, backbone: str, key: str, better: Better) -> int | None:
        """From 1, the best. Equal means share a rank."""
        own = self.cells[method, backbone].mean(key)
        others = [mean for seeds in self.column(backbone).values() if (mean := seeds.mean(key)) is not None]
        return None if own is None else 1 + sum(better * (other - own) > 1e-12 for other in others)

    def baseline(self, name: str, backbone: str) -> str | None:
        """The row of that name, or else the only variant of the method of that name."""
        column = self.column(backbone)
        rows = [label for label, seeds in column.items() if seeds.runs[0].results["method"] == name]
        return name if name in column else rows[0] if len(rows) == 1 else None

    def average_change(self, method: str, baseline: str, key: str) -> float | None:
        """The method's mean less the baseline's, over the backbones that have both."""
        means = [(a.mean(key), b.mean(key)) for a, b in self._pairs(method, baseline).values()]
        changes = [b - a for a, b in means if a is not None and b is not None]
        return statistics.fmean(changes) if changes else None

    def verdicts(self, method: str, baseline: str, backbone: str) -> dict[str, dict[str, Any]]:
        """What `compare` says of each metric, with the baseline as A."""
        if not (pair := self._pairs(method, baseline).get(backbone)):
            return {}
        a, b = (seeds.digests for seeds in pair)
        if not a or not b or len({digest.test_labels for digest in a + b}) > 1:
            return {}
        results = pair[1].runs[0].results
        return judge_all(
            [d.estimates for d in a],
            [d.estimates for d in b],
            num_independent(results),
        )

    def verdicts_of_backbones(self, method: str, baseline: str, key: str) -> set[str]:
        return {
            self.verdicts(method, baseline, backbone).get(key, {}).get("verdict", "inconclusive")
            for backbone in self._pairs(method, baseline)
        }

    def _pairs(self, method: str, baseline: str) -> dict[str, tuple[Seeds, Seeds]]:
        """For each backbone that has both, the baseline's runs and the method's."""
        return {
            backbone: (self.cells[row, backbone], self.cells[method, backbone])
            for backbone in self.backbones
            if (method, backbone) in self.cells
            and (row := self.baseline(baseline, backbone))
            and row != method
        }


class Panel(NamedTuple):
    """What one set of plots shows."""

    section: Section
    backbone: str


def without_repeats(runs: Sequence[ReportedRun]) -> tuple[list[ReportedRun], list[Note]]:
    firsts: dict[str, ReportedRun] = {}
    notes = []
    for run in runs:
        names = [run.results[key] for key in ("dataset", "backbone", "method", "seed")]
        if (first := firsts.setdefault(as_key(names, run.recipe), run)) is not run:
            notes.append(Note(run.name, "left out", f"It repeats the config and seed of {first.name}."))
    return list(firsts.values()), notes


def make_sections(runs: Sequence[ReportedRun]) -> list[Section]:
    groups: dict[str, list[ReportedRun]] = collections.defaultdict(list)
    for run in runs:
        groups[as_key(run.results["dataset"], run.is_pretrained, _shared(run))].append(run)
    leaders = [group[0] for group in groups.values()]
    rivals = {run.results["method"] for run in runs if run.recipe.get(ORIGIN)}
    sections = [_section(group, _title(group[0], leaders), rivals) for group in groups.values()]
    return sorted(sections, key=lambda section: natural(section.title))


def show_setting(key: str, value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(show_setting(key, each) for each in value)})"
    if key.endswith("fingerprint"):
        return str(value)[:8]
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def setting_mark(key: str, value: Any) -> str:
    """As it stands behind a method's name."""
    group, _, option = key.partition(".")
    return f"{option}={value}" if group == "method" else f"{key}={show_setting(key, value)}"


def _section(runs: Sequence[ReportedRun], title: str, rivals: Collection[str]) -> Section:
    cells: dict[tuple[str, str], Seeds] = collections.defaultdict(lambda: Seeds([]))
    for run in runs:
        cells[_method_label(run, rivals, runs), _backbone_label(run, runs)].runs.append(run)
    methods = sorted({method for method, _ in cells}, key=method_order)
    backbones = sorted({backbone for _, backbone in cells}, key=natural)
    first = runs[0]
    return Section(
        title, first.results["dataset"], first.is_pretrained, _shared(first), methods, backbones, dict(cells)
    )


def _shared(run: ReportedRun) -> dict[str, Any]:
    """The recipe, without the keys that tell the rows and the columns of a table apart."""
    return {
        key: value
        for key, value in run.recipe.items()
        if not (key == WEIGHTS or key.startswith("method.") or is_option(key) or key in run.tuned)
    }


def _title(run: ReportedRun, leaders: Iterable[ReportedRun]) -> str:
    """The data set, and whatever sets this section apart from its other ones."""
    dataset, own = run.results["dataset"], _shared(run)
    kind = dataset, run.is_pretrained
    others = [_shared(other) for other in leaders if (other.results["dataset"], other.is_pretrained) == kind]
    marks = ["pretrained"] * run.is_pretrained
    if not any(key.startswith("data.") for key in own):
        marks.append("without config.json")
    for key, value in own.items():
        if any(other.get(key, value) != value for other in others):
            marks.append(f"{key}={show_setting(key, value)}")
    return ", ".join([dataset, *marks])


def _method_label(run: ReportedRun, rivals: Collection[str] = (), runs: Iterable[ReportedRun] = ()) -> str:
    """`rivals` are those of mitjax's presets in the report whose names a user's preset may have too."""
    name, origin = run.results["method"], run.recipe.get(ORIGIN)
    preset = BUILT_IN_PRESETS.get(name)
    defaults = preset.defaults() if preset and preset.origin == origin else {}
    marks = ["your own"] if name in rivals and not origin and ORIGIN in run.recipe else []
    for key, value in run.recipe.items():
        group, _, option = key.partition(".")
        is_changed = key not in (ORIGIN, CODE) and value not in (None, defaults.get(option))
        if is_changed if group == "method" else key in run.tuned:
            marks.append(setting_mark(key, value))
    return _marked(name, marks + code_marks(run, runs))


def code_marks(run: ReportedRun, runs: Iterable[ReportedRun]) -> list[str]:
    """Tells apart the versions of a user's method, if the runs hold several."""
    namesakes = (other for other in runs if other.results["method"] == run.results["method"])
    versions = {other.recipe.get(CODE) for other in namesakes if not other.recipe.get(ORIGIN)}
    is_marked = len(versions) > 1 and not run.recipe.get(ORIGIN)
    return [f"code={show_setting(CODE, run.recipe.get(CODE) or 'unknown')}"] * is_marked


def _backbone_label(run: ReportedRun, runs: Sequence[ReportedRun]) -> str:
    name = run.results["backbone"]
    weights = {str(other.recipe.get(WEIGHTS)) for other in runs if other.results["backbone"] == name}
    marks = [show_setting(WEIGHTS, run.recipe.get(WEIGHTS))] if len(weights) > 1 else []
    for key, value in run.recipe.items():
        if key.startswith("model.") and is_option(key) and key not in run.tuned:
            marks.append(f"{key.removeprefix('model.')}={value}")
    return _marked(name, marks)


def _marked(name: str, marks: Sequence[str]) -> str:
    return f"{name} ({', '.join(marks)})" if marks else name


def method_order(label: str) -> tuple[int, list[Any]]:
    name, known = label.partition(" ")[0], list(BUILT_IN_PRESETS)
    return known.index(name) if name in known else len(known), natural(label)


def natural(text: str) -> list[Any]:
    """Sorts resnet50 before resnet110."""
    return [float(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", text))]


def as_key(*parts: Any) -> str:
    return json.dumps(parts, sort_keys=True)
