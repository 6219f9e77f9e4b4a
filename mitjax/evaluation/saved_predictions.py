"""The predictions that a name stands for, be it a file, a run or a folder of seeds, and their comparison."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mitjax.calibration import checks
from mitjax.calibration.comparison import compare
from mitjax.calibration.policy import PolicyOptions
from mitjax.calibration.predictions import ModelPredictions, Predictions
from mitjax.calibration.repeats import mostly_among
from mitjax.errors import UserError
from mitjax.predictions.file_types import FileOrArrays, as_path, is_path
from mitjax.predictions.provenance import Provenance, provenance_of
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import load
from mitjax.run_files import LOGITS
from mitjax.runs.folder import RunFolder, walk
from mitjax.runs.shared_rows import common_test_rows
from mitjax.runs.stored import StoredRun

_SUFFIXES = (".npz", ".npy", ".csv", ".tsv", ".parquet")
_MAX_DEPTH = 4


class Saved(NamedTuple):
    """One model's predictions, not yet read. For a run, `source` is its logits.npz."""

    source: FileOrArrays
    run: StoredRun | None = None

    def owner(self) -> StoredRun | None:
        """The run, also where only its logits.npz was named."""
        if not self.run and is_path(self.source) and as_path(self.source).name == LOGITS:
            with contextlib.suppress(UserError):
                return StoredRun.open(str(as_path(self.source).parent))
        return self.run

    def provenance(self) -> Provenance:
        """The logits.npz of a released run does not say whose it is, but the folder around it does."""
        found = Provenance() if self.run else provenance_of(self.source)
        run = None if found.origin else self.owner()
        if run is None:
            return found
        return Provenance(run.origin, run.validation_warnings if run.results.get("warnings") else [])

    def load(
        self,
        labels: FileOrArrays | None,
        val: "Saved | None",
        val_labels: FileOrArrays | None,
        hints: Hints,
        name: str = "the arrays",
        by: str | None = None,
    ) -> ModelPredictions:
        own, other = self.provenance(), (val or self).provenance()
        if own.origin and other.origin not in (None, own.origin):
            raise UserError(
                "The validation rows are of another run or ensemble than the test rows. Give both from one "
                "model: `mitjax evaluate RUN --data NAME=FOLDER --save DIR` writes them for new images."
            )
        # A set that was evaluated is given for its own rows, and not for the run's that came with it.
        is_new = val is not None and other.is_evaluation
        source, split = val.source if val else None, "test" if is_new else "val"
        model = load(self.source, labels, source, val_labels, hints, name, by=by, val_split=split)
        doubts = [*model.fit_doubts, *(other.warnings if model.val and not is_new else ())]
        if val and own.warnings and self._has_own_validation_rows(model):
            doubts = list(dict.fromkeys([*doubts, *own.warnings]))
        return dataclasses.replace(model, origin=own.origin or other.origin, fit_doubts=doubts)

    def _has_own_validation_rows(self, model: ModelPredictions) -> bool:
        """Whether those that were given are mostly the run's own, in another file."""
        if not (run := self.owner()) or not isinstance(model.val, Predictions):
            return False
        logits = run.splits["val"].logits
        return mostly_among(model.val.gaps, logits - logits.max(axis=1, keepdims=True))

    def inputs(self) -> list[str | None]:
        """What a command that reads these must not replace."""
        return [str(self.source), *([str(self.run), self.run.data_path] if self.run else [])]


def compare_models(
    a: FileOrArrays | Sequence[FileOrArrays],
    b: FileOrArrays | Sequence[FileOrArrays],
    *,
    labels: FileOrArrays | None = None,
    val_a: FileOrArrays | None = None,
    val_b: FileOrArrays | None = None,
    val_labels: FileOrArrays | None = None,
    kind: str | None = None,
    classes: Sequence[str] | None = None,
    label_column: str | None = None,
    score_columns: Sequence[str] | None = None,
    prediction_column: str | None = None,
    positive: str | None = None,
    id_column: str | None = None,
    num_bins: int = 15,
    calibrator: str | None = None,
) -> dict[str, Any]:
    """What `mitjax compare --json` prints. The arguments are that command's.

    `a` and `b` are each what `calibration_report` takes, a folder of seeds, or a list of seeds.
    """
    checks.check_num_bins(num_bins)
    PolicyOptions(calibrator)  # Refuses an unknown name before any file is read.
    sides = [_seeds(side, leave_out=(labels, val_a, val_b, val_labels)) for side in (a, b)]
    for seeds, val in zip(sides, (val_a, val_b), strict=True):
        if val is not None and len(seeds) > 1:
            raise UserError(
                "Each seed needs its own validation scores. Save them in its file as `val_logits`."
            )
    hints = Hints(kind, classes, label_column, score_columns, prediction_column, positive, id_column)
    models = [
        [
            seed.load(
                labels,
                None if val is None else find_one(val),
                val_labels,
                hints,
                f"{side}[{index}]" if len(seeds) > 1 else side,
            )
            for index, seed in enumerate(seeds)
        ]
        for side, seeds, val in zip("AB", sides, (val_a, val_b), strict=True)
    ]
    models = _on_common_images(sides, models)
    seeds_a, seeds_b = ([model.in_order_of(models[0][0]) for model in side] for side in models)
    return compare(seeds_a, seeds_b, num_bins, calibrator)


def _on_common_images(
    sides: Sequence[Sequence[Saved]], models: list[list[ModelPredictions]]
) -> list[list[ModelPredictions]]:
    """Runs with different splits are compared on the images that all of them tested on."""
    runs = [run for side in sides for seed in side if (run := seed.owner())]
    if len(runs) < sum(map(len, sides)) or (common := common_test_rows(runs)) is None:
        return models
    rows = iter(common)

    def narrowed(model: ModelPredictions) -> ModelPredictions:
        kept = next(rows)
        note = (
            f"The runs' test splits differ, so the figures are of the {len(kept):,} images that both held "
            f"out for testing, out of this run's {len(model.test):,}."
        )
        warnings = [*model.warnings, *[note] * (len(kept) < len(model.test))]
        return dataclasses.replace(model, test=model.test.take(kept), ids=None, warnings=warnings)

    return [list(map(narrowed, side)) for side in models]


def find_one(source: FileOrArrays) -> Saved:
    found = _find(source, leave_out=())
    if len(found) > 1:
        raise UserError(
            f"{source!s} holds {len(found)} sets of predictions. Give one, such as {found[0]!s}, or judge "
            "folders of seeds with `mitjax compare`."
        )
    return _opened(found[0])


def runs_in(folder: RunFolder) -> list[StoredRun]:
    """The run itself, or the seeds of one model below it."""
    is_folder = not folder.holds_run() and folder.path.is_dir()
    below = [each.name for each in walk(folder, max_depth=_MAX_DEPTH) if each.is_run] if is_folder else []
    runs = [StoredRun.open(name) for name in [*map(folder.inside, below)] or [str(folder)]]
    _check_same_recipe(runs)
    return runs


def _seeds(side: Any, leave_out: Sequence[FileOrArrays | None]) -> list[Saved]:
    is_list = isinstance(side, list | tuple) and bool(side)
    is_list = is_list and (
        is_path(side[0]) or isinstance(side[0], Mapping) or getattr(side[0], "ndim", 0) == 2
    )
    seeds = [_opened(seed) for source in (side if is_list else [side]) for seed in _find(source, leave_out)]
    runs = [seed.run for seed in seeds if seed.run]
    if runs and len(runs) < len(seeds):
        loose = next(seed.source for seed in seeds if not seed.run)
        raise UserError(
            f"The seeds mix runs, such as {runs[0]}, with files, such as {loose!s}. Keep them apart."
        )
    _check_same_recipe(runs)
    return seeds


def _find(source: FileOrArrays, leave_out: Sequence[FileOrArrays | None]) -> list[FileOrArrays | RunFolder]:
    try:
        if not is_path(source) or not as_path(source).is_dir():
            return [source]
    except OSError as error:
        raise UserError(f"Cannot read {source!s}: {error.strerror or error}. Check the path.") from error
    root = RunFolder(str(source))
    below = list(walk(root, max_depth=_MAX_DEPTH))
    # Beside runs, a table is a report on them and no seed.
    has_runs = any(each.is_run for each in below)
    suffixes = tuple(each for each in _SUFFIXES if not (has_runs and each in (".csv", ".tsv")))
    skipped = {str(as_path(other).resolve()) for other in leave_out if other is not None and is_path(other)}
    found: list[FileOrArrays | RunFolder] = [
        RunFolder(root.inside(name)) if is_run else root.inside(name)
        for name, is_run in below
        if is_run or (name.lower().endswith(suffixes) and str(root.path / name) not in skipped)
    ]
    if not found:
        raise UserError(
            f"{source!s} holds no run and no predictions ({', '.join(_SUFFIXES)}). Give a file of "
            "predictions, the folder that training wrote, or a folder of those."
        )
    return found


def _opened(found: FileOrArrays | RunFolder) -> Saved:
    if not isinstance(found, RunFolder):
        return Saved(found)
    return Saved(found.inside(LOGITS), StoredRun.open(str(found)))


def _check_same_recipe(runs: Sequence[StoredRun]) -> None:
    for run in runs[1:]:
        one, other = runs[0].recipe(), run.recipe()
        for key in {**one, **other}:
            if one.get(key) != other.get(key):
                raise UserError(
                    f"{runs[0]} and {run} are not seeds of one model: {key} is {one.get(key)!r} in one and "
                    f"{other.get(key)!r} in the other. Give a folder whose runs differ only in their seed."
                )
