"""The evaluations that runs keep, as rows for a report: one for each run, set and way of predicting."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mitjax.calibration.metrics import Better, Metric, Unit, compared_metrics
from mitjax.errors import UserError
from mitjax.evaluation import stored
from mitjax.reporting.evaluation_report import uncorrupted_sets
from mitjax.runs.folder import RunFolder


class Key(NamedTuple):
    """Runs are averaged where all of this agrees.

    Attributes:
        fingerprint: Tells apart other images under one name.
        variant: What was changed from the run's own predictions; usually nothing.
    """

    set: str
    fingerprint: str
    variant: str


Evaluated = dict[Key, dict[str, float]]


def shown_metrics() -> dict[str, Metric]:
    titles = {"auroc": "AUROC", "fpr95": "FPR95", "coverage": "Coverage", "error": "Error when accepted"}
    return compared_metrics() | {
        key: Metric(title, lambda rows: None, Unit.RATE, Better.NEITHER) for key, title in titles.items()
    }


def read_all(folder: RunFolder, results: Mapping[str, Any]) -> tuple[Evaluated, list[str]]:
    """The newest figures for each key, and what is wrong with the files that cannot be used."""
    found, faults = [], []
    for name in stored.names(folder):
        try:
            content = stored.read(folder, name, results)
            found.append((str(content["created"]), dict(_rows(content))))
        except UserError as error:
            faults.append(str(error))
        except (AttributeError, KeyError, TypeError, ValueError, StopIteration) as error:
            faults.append(f"{name} is damaged ({error!r}). Delete it, and evaluate again.")
    found.sort(key=lambda each: each[0])
    return {key: figures for _, rows in found for key, figures in rows.items()}, faults


def _rows(content: Mapping[str, Any]) -> Iterator[tuple[Key, dict[str, float]]]:
    changes = []
    if partners := content["mixup_inference"]:
        changes.append(f"mixup inference {partners}")
    if content["has_saved_calibrator"]:
        changes.append(_calibrator(next(iter(content["sets"].values()))))
    variant, prints = ", ".join(changes), content["fingerprints"]
    known, corruptions = next(iter(content["sets"])), content["corruptions"]

    def key(title: str, *names: str) -> Key:
        return Key(title, "".join(str(prints.get(name, ""))[:8] for name in names), variant)

    for name, summary in uncorrupted_sets(content).items():
        yield (
            key(name, name),
            _numbers(dict(summary) | (summary["sets"] or {}) | (summary["abstention"] or {})),
        )
    for means in corruptions["by_severity"] if corruptions else ():
        yield key(f"{known}, corrupted at severity {means['severity']}", known), _numbers(means)
    for name, figures in content["unknown"].items():
        yield key(f"{name}, as unknown beside {known}", name, known), _numbers(figures)


def _calibrator(summary: Mapping[str, Any]) -> str:
    words = [f"saved {summary['calibrator']}"]
    if sets := summary["sets"]:
        words.append(f"for a coverage of {100 * sets['target']:g}%" + " per class" * sets["per_class"])
    if rule := summary["abstention"]:
        words.append(f"for an error of {100 * rule['max_error']:g}%")
    return " ".join(words)


def _numbers(figures: Mapping[str, Any]) -> dict[str, float]:
    found = {key: float(figures[key]) for key in shown_metrics() if figures.get(key) is not None}
    if not all(map(math.isfinite, found.values())):
        raise ValueError("a figure is not finite")
    return found
