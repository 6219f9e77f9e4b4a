"""Finds the runs below a folder and reads them. One that cannot be used is set aside, with the reason."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from etils import epath

from mitjax import console
from mitjax.calibration.metrics import METRICS, Metric, Unit, compared_metrics
from mitjax.calibration.predictions import Predictions
from mitjax.errors import UserError
from mitjax.evaluation import stored
from mitjax.predictions.load import load
from mitjax.reporting import evaluations
from mitjax.reporting.digest import Digest
from mitjax.runs.folder import CHECKPOINTS, CONFIG, DIGEST, EPOCH_LOG, LOGITS, RESULTS, RunFolder
from mitjax.runs.identity import identity

CURVES = ("val_accuracy", "val_nll")
_NAMES = ("dataset", "backbone", "method")
_FACTS = ("n_train", "n_val", "n_test", "num_epochs", "dtype", "data_fingerprint")
# results.json says the same.
_REPEATED = {"seed", "data.name", "model.name", "method.name", "data_summary.fingerprint"}


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """`recipe` is its identity apart from the names of its data set, backbone and method, and its seed."""

    name: str
    folder: RunFolder
    results: Mapping[str, Any]
    recipe: Mapping[str, Any]
    is_pretrained: bool
    epochs: list[dict[str, float | None]]
    digest: Digest | None
    evaluated: evaluations.Evaluated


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


def read_all(root: RunFolder) -> tuple[list[StoredRun], list[Note]]:
    if not root.path.is_dir():
        raise UserError(f"{root} is not a folder. Give the --workdir of a sweep, or any folder of runs.")
    notes: list[Note] = []
    found, runs = list(_walk(root.path, "", set(), notes)), []
    if not found:
        raise UserError(f"{root} holds no run. Give the --workdir of a sweep, or any folder of runs.")
    for name in console.progress_bar(iterable=found, desc="Reading", unit="run", leave=False, delay=2):
        folder, name = RunFolder(f"{str(root).rstrip('/')}/{name}" if name else str(root)), name or "."
        try:
            if folder.is_finished():
                runs.append(_read(name, folder, notes))
            else:
                notes.append(Note(name, "unfinished", _progress(folder)))
        except UserError as error:
            notes.append(Note(name, "unreadable", str(error).replace(str(folder), "its folder")))
    return runs, notes


def keep(runs: list[StoredRun], root: str) -> None:
    """Copies the small files of each run, with its digest in place of the logits."""
    for run in runs:
        copy = RunFolder(f"{root.rstrip('/')}/{run.name}")
        copy.path.mkdir(parents=True, exist_ok=True)
        if run.digest:
            copy.write_json(DIGEST, run.digest.to_json(), indent=None)
        if (run.folder.path / CONFIG).exists():
            copy.write_json(CONFIG, _without_paths(run.folder.read_config()))
        for name in (EPOCH_LOG, *stored.names(run.folder), RESULTS):
            if (run.folder.path / name).exists():
                (copy.path / name).parent.mkdir(exist_ok=True)
                copy.write(name, (run.folder.path / name).read_bytes())


def check_keep(source: RunFolder, root: str) -> None:
    target = RunFolder(root)
    if target.path.exists() and not target.path.is_dir():
        raise UserError(f"--keep={root} is a file. Give a folder.")
    if any(a.path == b.path or a.path in b.path.parents for a, b in ((source, target), (target, source))):
        raise UserError(f"--keep={root} and {source} lie inside one another. Give a folder elsewhere.")
    for name in _walk(target.path, "", set(), []) if target.path.exists() else ():
        there, here = target.path / name / RESULTS, source.path / name / RESULTS
        is_copy = there.exists() and not (target.path / name / LOGITS).exists()
        if here.exists() and not (is_copy and there.read_bytes() == here.read_bytes()):
            raise UserError(f"{root}/{name} holds another run, which would be lost. Give another --keep.")


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """A copy is for sharing, and where the data lay is no part of a run."""
    return config | {"data": config.get("data", {}) | {"path": None, "cache_dir": None}}


def _walk(path: epath.Path, name: str, seen: set[str], notes: list[Note]) -> Iterator[str]:
    try:
        # A link may lead back up.
        if (real := os.path.realpath(path)) in seen:
            return
        seen.add(real)
        if (path / CONFIG).exists() or (path / RESULTS).exists():
            yield name
        children = sorted(child.name for child in path.iterdir() if child.is_dir())
    except OSError as error:
        notes.append(Note(name or ".", "unreadable", f"{error.strerror}."))
        return
    for child in children:
        if not child.startswith(".") and not (child == CHECKPOINTS and (path / CONFIG).exists()):
            yield from _walk(path / child, f"{name}/{child}".removeprefix("/"), seen, notes)


def _read(name: str, folder: RunFolder, notes: list[Note]) -> StoredRun:
    results = folder.read_results()
    _check_results(results)
    config = folder.read_config() if (folder.path / CONFIG).exists() else None
    recipe = {k: v for k, v in identity(config).items() if k not in _REPEATED} if config else {}
    recipe |= {key: results[key] for key in _FACTS if key in results}
    is_pretrained = bool(
        config and isinstance(model := config.get("model"), dict) and model.get("pretrained")
    )
    try:
        digest = _digest(folder)
    except UserError as error:
        digest, reason = None, str(error).replace(str(folder), "its folder")
        notes.append(Note(name, "in the tables, but not in verdicts", reason, is_counted=True))
    evaluated, faults = evaluations.read_all(folder, results)
    notes += [Note(name, "in the tables, but an evaluation is not", text, is_counted=True) for text in faults]
    return StoredRun(name, folder, results, recipe, is_pretrained, _epochs(folder), digest, evaluated)


def _check_results(results: Mapping[str, Any]) -> None:
    wrong = [key for key in _NAMES if not isinstance(results.get(key), str)]
    wrong += [key for key in ("seed", "n_test") if type(results.get(key)) is not int]
    limits = {key: 1 if metric.unit is Unit.RATE else math.inf for key, metric in tabulated_metrics().items()}
    limits |= {"noise_floor": 1, "train_seconds": math.inf}
    wrong += [key for key, most in limits.items() if _number(results.get(key), most) != results.get(key)]
    wrong += [key for key in ("accuracy",) if results.get(key) is None]
    if wrong:
        raise UserError(f"{RESULTS} has no valid {', '.join(wrong)}. Restore it from a copy.")


def _number(value: Any, most: float = math.inf) -> float | None:
    return value if type(value) in (int, float) and 0 <= value <= most and math.isfinite(value) else None


def _digest(folder: RunFolder) -> Digest:
    if (folder.path / LOGITS).exists():
        model = load(f"{folder}/{LOGITS}")
        if isinstance(model.test, Predictions):
            return Digest.of(model.test, model.val)
    if not (folder.path / DIGEST).exists():
        raise UserError(f"It has no logits in {LOGITS}.")
    saved = folder.read_json(DIGEST)
    try:
        return Digest.from_json(saved)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{DIGEST} is damaged ({error!r}). Restore it from a copy.") from error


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


def _progress(folder: RunFolder) -> str:
    return f"{len(_epochs(folder))} of {folder.read_config().get('num_epochs')} epochs."
