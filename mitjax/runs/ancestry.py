"""The images that a run and its ancestors saw: writing them down, and finding them again."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import safetensors
from ml_collections import ConfigDict

from mitjax.config.defaults import IMAGENET, OWN_DATA
from mitjax.data.lineage import Lineage
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.files import user_cache, write_atomically
from mitjax.models import hub
from mitjax.models.cards import Card
from mitjax.run_files import LINEAGE, SPLITS
from mitjax.runs.first_weights import SourceRun, is_run
from mitjax.runs.folder import RunFolder
from mitjax.runs.stored import StoredRun
from mitjax.text import write_csv

# The key of the run's origin in the metadata of its exported weights.
EXPORTED_RUN = "mitjax_run"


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


def of_parent(sources: Iterable[str], data: ConfigDict) -> Lineage | None:
    """Of the run behind the first weights, if any. What cannot be checked, the user must vouch for."""
    if not (parents := [source for source in sources if is_run(source) or _exported_run(source) is not None]):
        return None
    source = parents[0]

    def refuse_unless_assumed(doubt: str) -> None:
        if not data.assume_unseen:
            raise UserError(
                f"This run must not be validated or tested on images that {source} was trained on. {doubt}\n"
                "If you know that those are not in your data, add --config.data.assume_unseen=true."
            )

    try:
        if parents[1:]:
            raise UserError(f"It also starts from {parents[1]}, and only one run's images can be followed.")
        parent = _of_run(source, data.path) if is_run(source) else _of_export(source, data.assume_unseen)
    except UserError as error:
        refuse_unless_assumed(str(error))
        return Lineage.unknown()
    if parent.has_gap:
        refuse_unless_assumed("It started from weights whose images are not known. Start from other weights.")
    if parent.has_groups and data.group_column is None and data.name in (OWN_DATA, IMAGENET):
        refuse_unless_assumed(
            "That includes other images of the same groups, and this run has no data.group_column. Give a "
            "table with that column."
        )
    return parent


def keep_for_export(run: StoredRun) -> None:
    """An export gets shared, so it holds no trace of the images. They are kept on this machine."""
    with contextlib.suppress(OSError, RuntimeError, UserError):  # Without it, such a start is refused.
        if run.lineage:
            (file := _kept_file(run.origin)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(file, run.lineage.to_bytes())


def _of_run(source: str, new_data: str | None) -> Lineage:
    try:
        return lineage_of(StoredRun.open(source), new_data)
    except UserError as error:
        raise UserError(
            f"Those are not known. {error}\nPut that run's data back as it was, with the new data in another "
            "folder. Or start from the weights that it started from."
        ) from error


def _of_export(source: str, is_assumed_unseen: bool) -> Lineage:
    if is_assumed_unseen:  # Hosts that differ in their caches must not differ in their splits.
        return Lineage.unknown()
    try:
        return Lineage.read(io.BytesIO(_kept_file(_exported_run(source) or "").read_bytes()))
    except Exception as error:  # Damage is reported with many types.
        raise UserError(
            "An export does not tell which those are, and this machine has no record of them. Give the "
            "folder of the run that was exported."
        ) from error


def _exported_run(source: str) -> str | None:
    """Its origin, which is empty for a release's export. None for weights that mitjax did not write."""
    card = Card.read(source)
    with safetensors.safe_open(card.files.weights(card.exported_file)[0], "numpy") as weights:
        return (weights.metadata() or {}).get(EXPORTED_RUN, "" if card.exported_file else None)


def _kept_file(origin: str) -> Path:
    return user_cache() / "exported" / f"{bytes.fromhex(origin).hex()}.npz"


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
        is_local = model.pretrained and hub.is_local(model.pretrained)
        is_from_export = is_local and _exported_run(model.pretrained) is not None
        return Lineage.of(dataset, Lineage.unknown() if is_from_export else None)
    if SourceRun(model.pretrained).fingerprint() != model.fingerprint.rpartition("+")[2]:
        raise UserError(f"{model.pretrained} is no longer the run from which {run} started.")
    return Lineage.of(dataset, lineage_of(StoredRun.open(model.pretrained), elsewhere))
