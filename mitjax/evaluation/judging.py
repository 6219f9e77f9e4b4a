"""Judging saved predictions: a file, a run, or a folder of seeds."""

import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration import checks
from mitjax.calibration.comparison import compare
from mitjax.calibration.predictions import ModelPredictions
from mitjax.errors import UserError
from mitjax.predictions.load import Hints, Source, as_path, is_path, load
from mitjax.predictions.writing import origin_of_logits
from mitjax.runs.folder import CONFIG, LOGITS, RELIABILITY, RUN_FILES, RunFolder, results_fingerprint
from mitjax.runs.identity import identity

_SUFFIXES = (".npz", ".npy", ".csv", ".tsv", ".parquet")
_MAX_DEPTH = 4
_SAME_RESULTS = ("dataset", "backbone", "method", "n_train", "data_fingerprint")


def compare_models(
    a: Source | Sequence[Source],
    b: Source | Sequence[Source],
    *,
    labels: Source | None = None,
    val_a: Source | None = None,
    val_b: Source | None = None,
    val_labels: Source | None = None,
    kind: str | None = None,
    classes: Sequence[str] | None = None,
    label_column: str | None = None,
    score_columns: Sequence[str] | None = None,
    prediction_column: str | None = None,
    positive: str | None = None,
    id_column: str | None = None,
    num_bins: int = 15,
) -> dict[str, Any]:
    """What `mitjax compare --json` prints. The arguments are that command's.

    `a` and `b` are each what `calibration_report` takes, a folder of seeds, or a list of seeds.
    """
    checks.check_num_bins(num_bins)
    sides = [_seeds(side, leave_out=(labels, val_a, val_b, val_labels)) for side in (a, b)]
    for seeds, val in zip(sides, (val_a, val_b), strict=True):
        if val is not None and len(seeds) > 1:
            raise UserError(
                "Each seed needs its own validation scores. Save them in its file as `val_logits`."
            )
    hints = Hints(kind, classes, label_column, score_columns, prediction_column, positive, id_column)
    models = [
        [
            load(seed, labels, val, val_labels, hints, name=f"{side}[{index}]" if len(seeds) > 1 else side)
            for index, seed in enumerate(seeds)
        ]
        for side, seeds, val in zip("AB", sides, (val_a, val_b), strict=True)
    ]
    seeds_a, seeds_b = ([model.in_order_of(models[0][0]) for model in side] for side in models)
    return compare(seeds_a, seeds_b, num_bins)


def load_model(
    predictions: Source, labels: Source | None, val: Source | None, val_labels: Source | None, hints: Hints
) -> ModelPredictions:
    return load(
        single_source(predictions), labels, val if val is None else single_source(val), val_labels, hints
    )


def single_source(source: Source) -> Source:
    """The file that a run's folder stands for; anything else as it is."""
    return _file_of(_find_one(source))


def run_of(source: Source) -> RunFolder | None:
    return found if isinstance(found := _find_one(source), RunFolder) else None


def origin_of(source: Source) -> str | None:
    """The fingerprint of the model behind a run, or behind a file that `evaluate --save` wrote."""
    if isinstance(found := _find_one(source), RunFolder):
        return results_fingerprint(found.read_results())
    is_local = is_path(found) and isinstance(path := as_path(found), pathlib.Path)
    return origin_of_logits(pathlib.Path(path)) if is_local else None


def runs_in(folder: RunFolder) -> list[RunFolder]:
    """The run itself, or the seeds of one model below it."""
    is_folder = not folder.holds_run() and folder.path.is_dir()
    runs = (
        [each for each in _walk(folder, set(), _MAX_DEPTH) if isinstance(each, RunFolder)]
        if is_folder
        else []
    )
    for run in runs[1:]:
        _check_same_recipe(runs[0], run)
    return runs or [folder]


def files_of(source: str) -> list[str]:
    """The files behind a command's input, which no output may replace."""
    run = run_of(source)
    return (
        [_inside(run, name) for name in RUN_FILES if name != RELIABILITY]
        if run
        else [str(single_source(source))]
    )


def _find_one(source: Source) -> Source | RunFolder:
    found = _find(source, leave_out=())
    if len(found) > 1:
        raise UserError(
            f"{source!s} holds {len(found)} sets of predictions. Give one, such as {found[0]!s}, or judge "
            "folders of seeds with `mitjax compare`."
        )
    return found[0]


def _seeds(side: Any, leave_out: Sequence[Source | None]) -> list[Source]:
    is_list = isinstance(side, list | tuple) and bool(side)
    is_list = is_list and (
        is_path(side[0]) or isinstance(side[0], Mapping) or getattr(side[0], "ndim", 0) == 2
    )
    found = [seed for source in (side if is_list else [side]) for seed in _find(source, leave_out)]
    files = [_file_of(seed) for seed in found]
    runs = [seed for seed in found if isinstance(seed, RunFolder)]
    if runs and len(runs) < len(found):
        loose = next(seed for seed in found if not isinstance(seed, RunFolder))
        raise UserError(
            f"The seeds mix runs, such as {runs[0]}, with files, such as {loose!s}. Keep them apart."
        )
    for run in runs[1:]:
        _check_same_recipe(runs[0], run)
    return files


def _find(source: Source, leave_out: Sequence[Source | None]) -> list[Source | RunFolder]:
    if not is_path(source):
        return [source]
    try:
        if not as_path(source).is_dir():
            return [source]
        skipped = {
            str(as_path(other).resolve()) for other in leave_out if other is not None and is_path(other)
        }
        found = list(_walk(RunFolder(str(source)), skipped, _MAX_DEPTH))
    except OSError as error:
        raise UserError(f"Cannot read {source!s}: {error.strerror or error}. Check the path.") from error
    if not found:
        raise UserError(
            f"{source!s} holds no run and no predictions ({', '.join(_SUFFIXES)}). Give a file of "
            "predictions, the folder that training wrote, or a folder of those."
        )
    # Beside runs, a table is a report on them and no seed.
    is_table = [isinstance(seed, str) and seed.lower().endswith((".csv", ".tsv")) for seed in found]
    if any(isinstance(seed, RunFolder) for seed in found):
        found = [seed for seed, skip in zip(found, is_table, strict=True) if not skip]
    return list(found)


def _walk(folder: RunFolder, skipped: set[str], depth: int) -> Iterator[str | RunFolder]:
    if folder.holds_run():
        yield folder
        return
    for path in sorted(folder.path.iterdir()):
        if path.name.startswith(".") or str(path) in skipped:
            continue
        if path.is_dir():
            yield from _walk(RunFolder(_inside(folder, path.name)), skipped, depth - 1) if depth else ()
        elif path.suffix.lower() in _SUFFIXES:
            yield _inside(folder, path.name)


def _inside(folder: RunFolder, name: str) -> str:
    """A path that starts as the user typed it."""
    return str(folder.path / name if folder.is_remote else pathlib.Path(str(folder), name))


def _file_of(seed: Source | RunFolder) -> Source:
    if not isinstance(seed, RunFolder):
        return seed
    seed.read_results()
    return _inside(seed, LOGITS)


def _check_same_recipe(first: RunFolder, second: RunFolder) -> None:
    one, other = _recipe(first), _recipe(second)
    for key in {**one, **other}:
        if one.get(key) != other.get(key):
            raise UserError(
                f"{first} and {second} are not seeds of one model: {key} is {one.get(key)!r} in one and "
                f"{other.get(key)!r} in the other. Give a folder whose runs differ only in their seed."
            )


def _recipe(run: RunFolder) -> dict[str, Any]:
    results = run.read_results()
    recipe = identity(run.read_config()) if (run.path / CONFIG).exists() else {}
    recipe.pop("seed", None)
    return {key: results.get(key) for key in _SAME_RESULTS} | recipe
