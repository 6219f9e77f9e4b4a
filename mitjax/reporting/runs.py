"""The runs below a folder, as a report needs them. One that cannot be used is set aside, with the reason."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mitjax import console
from mitjax.calibration.metrics import FLOORS, METRICS, Better, Metric, Unit, compared_metrics
from mitjax.config.defaults import flatten
from mitjax.errors import UserError
from mitjax.reporting.digest import VAL, VERSION, Digest
from mitjax.reporting.evaluation_report import uncorrupted_sets
from mitjax.run_files import DIGEST, EPOCH_LOG, LOGITS, RESULTS
from mitjax.runs.folder import RunFolder, walk
from mitjax.runs.stored import StoredRun

CURVES = ("val_accuracy", "val_nll")
_NAMES = ("dataset", "backbone", "method")
_FACTS = ("n_train", "n_val", "n_test", "num_epochs", "dtype", "data_fingerprint")
# results.json says the same.
_REPEATED = {"seed", "data.name", "model.name", "method.name", "data_summary.fingerprint"}


class EvaluatedSet(NamedTuple):
    """Evaluations are averaged where all of this agrees.

    Attributes:
        fingerprint: Tells apart other images under one name.
        variant: What was changed from the run's own predictions; usually nothing.
    """

    set: str
    fingerprint: str
    variant: str


@dataclasses.dataclass(frozen=True)
class ReportedRun:
    """A finished run.

    Attributes:
        results: Those of results.json, and the validation figures of its digest.
        recipe: Its identity apart from the names of its data set, backbone and method, and its seed.
        tuned: The keys whose values `--select` chose. They belong to its method's name, and not to the recipe
            that the methods of a table share.
    """

    name: str
    results: Mapping[str, Any]
    recipe: Mapping[str, Any]
    is_pretrained: bool
    epochs: list[dict[str, float | None]]
    digest: Digest | None
    evaluated: dict[EvaluatedSet, dict[str, float]]
    tuned: frozenset[str] = frozenset()


class Note(NamedTuple):
    run: str
    status: str
    text: str
    is_counted: bool = False


def tabulated_metrics() -> dict[str, Metric]:
    """The keys of results.json that get a table: those that get a verdict, and two more of the paper's."""
    ece = METRICS["ece"]
    return compared_metrics() | {
        "paper_calibrated_ece": ece._replace(title="Calibrated ECE, at the paper's grid temperature"),
        "optimal_ece": ece._replace(title="Optimal ECE (an oracle)"),
    }


def evaluated_metrics() -> dict[str, Metric]:
    titles = {"auroc": "AUROC", "fpr95": "FPR95", "coverage": "Coverage", "error": "Error when accepted"}
    return compared_metrics() | {
        key: Metric(title, lambda rows: None, Unit.RATE, Better.NEITHER) for key, title in titles.items()
    }


def find_all(root: RunFolder) -> tuple[dict[str, StoredRun], list[Note]]:
    """The finished runs by their names below `root`, and a note on each of the others. This is quick."""
    if not root.path.is_dir():
        raise UserError(f"{root} is not a folder. Give the --workdir of a sweep, or any folder of runs.")
    runs, notes = {}, []

    def set_aside(name: str, error: OSError) -> None:
        notes.append(Note(name, "unreadable", f"{error.strerror}."))

    names = [each.name for each in walk(root, enters_runs=True, on_error=set_aside) if each.is_run]
    if not names:
        raise UserError(f"{root} holds no run. Give the --workdir of a sweep, or any folder of runs.")
    for name in names:
        folder = RunFolder(root.inside(name))
        try:
            if folder.is_finished():
                runs[name] = _checked(StoredRun.open(str(folder)))
            else:
                progress = f"{len(_epochs(folder))} of {folder.read_config().get('num_epochs')} epochs."
                notes.append(Note(name, "unfinished", progress))
        except UserError as error:
            notes.append(Note(name, "unreadable", _reason(error, folder)))
    return runs, notes


def read_all(runs: Mapping[str, StoredRun]) -> tuple[list[ReportedRun], list[Note]]:
    notes: list[Note] = []
    bar = console.progress_bar(iterable=runs.items(), desc="Reading", unit="run", leave=False, delay=2)
    return [_read(name, run, notes) for name, run in bar], notes


def _read(name: str, run: StoredRun, notes: list[Note]) -> ReportedRun:
    recipe = {key: value for key, value in run.identity.items() if key not in _REPEATED}
    recipe |= {key: run.results[key] for key in _FACTS if key in run.results}
    is_pretrained = bool(run.identity and flatten(run.description).get("model.pretrained"))
    try:
        digest = _digest(run)
    except UserError as error:
        digest, reason = None, _reason(error, run.folder)
        notes.append(Note(name, "in the tables, but not in verdicts", reason, is_counted=True))
    evaluated, faults = _evaluations(run)
    notes += [Note(name, "in the tables, but an evaluation is not", text, is_counted=True) for text in faults]
    results = run.results | {VAL + key: value for key, value in (digest.validation if digest else {}).items()}
    return ReportedRun(name, results, recipe, is_pretrained, _epochs(run.folder), digest, evaluated)


def _reason(error: UserError, folder: RunFolder) -> str:
    return str(error).replace(f" {folder}", " its folder")


def _checked(run: StoredRun) -> StoredRun:
    results = run.results
    wrong = [key for key in _NAMES if not isinstance(results.get(key), str)]
    wrong += [key for key in ("seed", "n_test") if type(results.get(key)) is not int]
    limits = {key: 1 if metric.unit is Unit.RATE else math.inf for key, metric in tabulated_metrics().items()}
    limits |= dict.fromkeys(FLOORS.values(), 1) | {"train_seconds": math.inf}
    wrong += [key for key, most in limits.items() if _number(results.get(key), most) != results.get(key)]
    wrong += [key for key in ("accuracy",) if results.get(key) is None]
    ends = results.get("noise_range", [0, 0])
    if not (isinstance(ends, list) and len(ends) == 2 and None not in map(_number, ends)):
        wrong.append("noise_range")
    if wrong:
        raise UserError(f"{RESULTS} has no valid {', '.join(wrong)}. Restore it from a copy.")
    _ = run.identity, run.evaluation_names()  # Each raises if its files cannot be read.
    return run


def _number(value: Any, most: float = math.inf) -> float | None:
    return value if type(value) in (int, float) and 0 <= value <= most and math.isfinite(value) else None


def _digest(run: StoredRun) -> Digest:
    if run.folder.holds(LOGITS):
        return Digest.of(run.splits["test"].predictions(), run.splits["val"].predictions_if_any())
    if not run.folder.holds(DIGEST):
        raise UserError(f"It has no logits in {LOGITS}.")
    try:
        saved = json.loads((run.folder.path / DIGEST).read_bytes())
        if saved["format_version"] <= VERSION:
            return Digest.from_json(saved)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{DIGEST} is damaged ({error!r}). Restore it from a copy.") from error
    raise UserError(f"{DIGEST} has format version {saved['format_version']}. Upgrade mitjax.")


def _epochs(folder: RunFolder) -> list[dict[str, float | None]]:
    """As many as can be read: they serve only the curves."""
    epochs = []
    try:
        for line in (folder.path / EPOCH_LOG).read_bytes().splitlines():
            if line.strip():
                epoch = dict(json.loads(line))
                epochs.append({key: _number(epoch.get(key)) for key in CURVES})
    except (OSError, ValueError, TypeError):
        pass
    return epochs


def _evaluations(run: StoredRun) -> tuple[dict[EvaluatedSet, dict[str, float]], list[str]]:
    """The newest figures for each set, and what is wrong with the files that cannot be used."""
    found, faults = [], []
    for name in run.evaluation_names():
        try:
            content = run.read_evaluation(name)
            found.append((str(content["created"]), dict(_evaluated_sets(content))))
        except UserError as error:
            faults.append(str(error))
        except (AttributeError, KeyError, TypeError, ValueError, StopIteration) as error:
            faults.append(f"{name} is damaged ({error!r}). Delete it, and evaluate again.")
    found.sort(key=lambda each: each[0])
    return {key: figures for _, rows in found for key, figures in rows.items()}, faults


def _evaluated_sets(content: Mapping[str, Any]) -> Iterator[tuple[EvaluatedSet, dict[str, float]]]:
    changes = []
    if partners := content["mixup_inference"]:
        changes.append(f"mixup inference {partners}")
    if content["has_saved_calibrator"]:
        changes.append(_calibrator(next(iter(content["sets"].values()))))
    variant, prints = ", ".join(changes), content["fingerprints"]
    known, corruptions = next(iter(content["sets"])), content["corruptions"]

    def key(title: str, *names: str) -> EvaluatedSet:
        return EvaluatedSet(title, "".join(str(prints.get(name, ""))[:8] for name in names), variant)

    for name, summary in uncorrupted_sets(content).items():
        yield (
            key(name, name),
            _figures(dict(summary) | (summary["sets"] or {}) | (summary["abstention"] or {})),
        )
    for means in corruptions["by_severity"] if corruptions else ():
        yield key(f"{known}, corrupted at severity {means['severity']}", known), _figures(means)
    for name, figures in content["unknown"].items():
        yield key(f"{name}, as unknown beside {known}", name, known), _figures(figures)


def _calibrator(summary: Mapping[str, Any]) -> str:
    words = [f"saved {summary['calibrator']}"]
    if sets := summary["sets"]:
        words.append(f"for a coverage of {100 * sets['target']:g}%" + " per class" * sets["per_class"])
    if rule := summary["abstention"]:
        words.append(f"for an error of {100 * rule['max_error']:g}%")
    return " ".join(words)


def _figures(figures: Mapping[str, Any]) -> dict[str, float]:
    keys = [*evaluated_metrics(), *FLOORS.values()]
    found = {key: float(figures[key]) for key in keys if figures.get(key) is not None}
    if not all(map(math.isfinite, found.values())):
        raise ValueError("a figure is not finite")
    return found
