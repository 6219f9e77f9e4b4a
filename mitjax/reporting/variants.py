"""The variants of each method, such as its values of α, and the choice among them by validation figures."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mitjax.calibration.metrics import AFTER, BEFORE, METRICS, Better, Metric
from mitjax.errors import UserError, unknown
from mitjax.reporting.digest import VAL
from mitjax.reporting.runs import ReportedRun
from mitjax.reporting.sections import (
    CODE,
    ORIGIN,
    WEIGHTS,
    Section,
    Seeds,
    as_key,
    code_marks,
    method_order,
    natural,
    setting_mark,
    show_setting,
)

# Runs that differ in one of these met other rows, or started from another network.
_SETTING_APART = ("data_fingerprint", "n_val", "n_test", "data.split_seed", WEIGHTS)


class Variant(NamedTuple):
    """`settings` has the keys in which the variants of its method differ."""

    method: str
    settings: Mapping[str, Any]
    seeds: Seeds

    def label(self, without: str = "") -> str:
        marks = ", ".join(setting_mark(key, value) for key, value in self.settings.items() if key != without)
        return f"{self.method} ({marks})" if marks else self.method

    def value(self, key: str) -> Any:
        return self.seeds.runs[0].recipe.get(key)


class Search(NamedTuple):
    """All runs of one network on one data set, with a list of variants for each method."""

    title: str
    methods: list[list[Variant]]

    @property
    def variants(self) -> list[Variant]:
        return [variant for method in self.methods for variant in method]

    @property
    def varied_keys(self) -> list[str]:
        return list(dict.fromkeys(key for variant in self.variants for key in variant.settings))

    def lines(self, key: str) -> dict[str, list[Variant]]:
        """By label, the variants that differ in this key alone."""
        lines = collections.defaultdict(list)
        for variant in self.variants:
            lines[variant.label(without=key)].append(variant)
        return lines


def line_labels(sections: Sequence[Section], searches: Sequence[Search]) -> list[str]:
    """Of every line in a report's plots. A label's place gives it one style in all of them."""
    labels = {method for section in sections for method in section.methods}
    labels |= {label for search in searches for key in search.varied_keys for label in search.lines(key)}
    return sorted(labels, key=lambda label: (method_order(label), label))


def criterion(name: str) -> tuple[str, Metric]:
    """The key of the validation figure that `--select` names, and its metric."""
    choices = {
        prefix + key: metric._replace(title=f"Calibrated {metric.title}") if prefix else metric
        for prefix in (BEFORE, AFTER)
        for key, metric in METRICS.items()
        if metric.better is not Better.NEITHER
    }
    if (name := name.removeprefix(VAL)) not in choices:
        raise unknown("metric", name, choices)
    return VAL + name, choices[name]


def find_searches(runs: Sequence[ReportedRun]) -> list[Search]:
    groups = _grouped(
        runs,
        lambda run: [
            run.results["dataset"],
            run.results["backbone"],
            ORIGIN in run.recipe,
            *map(run.recipe.get, _SETTING_APART),
        ],
    )
    searches = []
    for group in groups:
        methods = _grouped(
            group, lambda run: [run.results["method"], run.recipe.get(ORIGIN), run.recipe.get(CODE)]
        )
        methods.sort(key=lambda each: method_order(each[0].results["method"]))
        searches.append(
            Search(
                _title(group[0], [each[0] for each in groups]), [_variants(each, group) for each in methods]
            )
        )
    return sorted(searches, key=lambda search: natural(search.title))


def best(variants: Sequence[Variant], name: str) -> Variant:
    """Of equals, the first. A method with one variant leaves nothing to choose, and needs no figure."""
    key, metric = criterion(name)
    lacking = [run for each in variants for run in each.seeds.runs if run.results.get(key) is None]
    if lacking and len(variants) > 1:
        raise UserError(
            f"--select={name} needs that figure on the validation rows, and the run {lacking[0].name} has "
            "none. It takes the run's logits.npz with validation rows, or a copy that this version of "
            "--keep made. Some metrics also need two classes."
        )
    return max(variants, key=lambda each: metric.better * (each.seeds.mean(key) or 0))


def selected_runs(searches: Sequence[Search], name: str) -> Iterator[ReportedRun]:
    """The runs of each method's best variant."""
    tuned = collections.defaultdict(set)
    chosen = [(search, best(method, name)) for search in searches for method in search.methods]
    for search, variant in chosen:
        tuned[variant.seeds.runs[0].results["dataset"]].update(search.varied_keys)
    for _, variant in chosen:
        for run in variant.seeds.runs:
            yield dataclasses.replace(run, tuned=frozenset(tuned[run.results["dataset"]]))


def _variants(runs: Sequence[ReportedRun], beside: Sequence[ReportedRun]) -> list[Variant]:
    name = " ".join([runs[0].results["method"], *code_marks(runs[0], beside)])
    groups = _grouped(runs, lambda run: run.recipe)
    keys = dict.fromkeys(key for run in runs for key in run.recipe)
    varied = [key for key in keys if len({as_key(run.recipe.get(key)) for run in runs}) > 1]
    found = [
        Variant(name, {key: group[0].recipe.get(key) for key in varied}, Seeds(group)) for group in groups
    ]
    return sorted(found, key=lambda variant: natural(variant.label()))


def _title(run: ReportedRun, leaders: Iterable[ReportedRun]) -> str:
    def name(run: ReportedRun) -> str:
        return f"{run.results['backbone']} on {run.results['dataset']}"

    namesakes = [other for other in leaders if name(other) == name(run)]
    marks = [
        f"{key}={show_setting(key, run.recipe.get(key))}"
        for key in _SETTING_APART
        if any(other.recipe.get(key) != run.recipe.get(key) for other in namesakes)
    ]
    return ", ".join([name(run), *marks])


def _grouped(runs: Iterable[ReportedRun], by: Callable[[ReportedRun], Any]) -> list[list[ReportedRun]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[as_key(by(run))].append(run)
    return list(groups.values())
