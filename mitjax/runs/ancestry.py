"""The images that a run and its ancestors saw: writing them down, and finding them for a released run."""

import io
from collections.abc import Sequence

import numpy as np

from mitjax.data.lineage import Lineage
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.run_files import LINEAGE, SPLITS
from mitjax.runs.first_weights import SourceRun
from mitjax.runs.folder import RunFolder
from mitjax.runs.stored import StoredRun
from mitjax.text import write_csv


def write_splits(folder: RunFolder, dataset: Dataset, parent: Lineage | None) -> None:
    if dataset.train.groups is not None:
        folder.write(SPLITS, _table(dataset).encode(errors="backslashreplace"))
    folder.write(LINEAGE, Lineage.of(dataset, parent).to_bytes())


def _table(dataset: Dataset) -> str:
    head = ["file", "label", "group", "split", *["fold"] * (dataset.folds is not None)]
    rows: list[Sequence[object]] = []
    for name, split in ({"train": dataset.train} | dataset.unseen).items():
        assert split.groups is not None
        folds = np.full(len(split), None)
        if name == "train" and dataset.folds is not None:
            folds[dataset.val.positions_in(split)] = dataset.folds.tolist()
        labels = [dataset.class_names[label] for label in split.labels]
        rows += zip(split.names(), labels, split.groups.tolist(), [name] * len(split), folds, strict=True)
    write_csv(text := io.StringIO(), head, (row[: len(head)] for row in rows))
    return text.getvalue()


def of_parent(source: str, new_data: str | None) -> Lineage:
    """Of the run that another starts from. `new_data` is where a released run's images may lie today."""
    try:
        return lineage_of(StoredRun.open(source), new_data)
    except UserError as error:
        raise UserError(
            f"This run must not be validated or tested on images that {source} was trained on, and those are "
            f"not known. {error}\nPut that run's data back as it was, with the new data in another folder. "
            "Or start from the weights that it started from. If none of its images are in the new data, you "
            "can also start from the file that `mitjax export RUN --out model.safetensors` writes."
        ) from error


def lineage_of(run: StoredRun, elsewhere: str | None = None) -> Lineage:
    """A release kept no record, so its run needs its data as it was, and the run that it started from."""
    if run.lineage:
        return run.lineage
    try:
        dataset = run.dataset
    except UserError as error:
        try:
            if not elsewhere:
                raise
            dataset = run.dataset_at(elsewhere)
        except UserError:
            place = f" at {run.data_path}" if run.data_path else ""
            raise UserError(f"{run} has no {LINEAGE}, so its data{place} is needed. {error}") from error
    model = run.config.model
    if model.keep_head is None:  # Only a start from another run sets it.
        return Lineage.of(dataset, None)
    if SourceRun(model.pretrained).fingerprint() != model.fingerprint.rpartition("+")[2]:
        raise UserError(f"{model.pretrained} is no longer the run from which {run} started.")
    return Lineage.of(dataset, lineage_of(StoredRun.open(model.pretrained), elsewhere))
