"""One model's test and validation predictions, from files known by their content or from arrays."""

import contextlib
import math
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, cast

import numpy as np
from etils import epath
from numpy.typing import ArrayLike

from mitjax.calibration import checks
from mitjax.calibration.predictions import ModelPredictions, Predictions, TopLabel
from mitjax.calibration.summary import check_splits
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.formats import arrays, tables
from mitjax.formats.interpret import Reading, interpret
from mitjax.formats.overlap import shares_rows
from mitjax.formats.raw import Hints, RawSplit, check_size

Source = str | os.PathLike[str] | Mapping[str, Any] | ArrayLike

_OTHER_FORMATS = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh9": "compressed with bzip2. Unpack it first",
    b"PAR1": "a Parquet file. Save it as CSV or .npz",
    b"\x89HDF": "an HDF5 file. Save it as .npz",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"{": "JSON. Save the predictions as CSV or .npz",
    b"[[": "JSON. Save the predictions as CSV or .npz",
    b"[{": "JSON. Save the predictions as CSV or .npz",
}
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(dp0", b"(lp0", b"cnumpy", b"}q", b"]q")


def load(
    source: Source,
    labels: Source | None = None,
    val: Source | None = None,
    val_labels: Source | None = None,
    hints: Hints | None = None,
    name: str = "the arrays",
) -> ModelPredictions:
    """Reads and checks a model's predictions. `labels`, `val` and `val_labels` replace those in `source`.

    Messages call a file by its path, and arrays by `name`.
    """
    hints, name = hints or Hints(), str(source) if is_path(source) else name
    warnings: list[str] = []
    splits = _read_splits(source, hints, needs_label=labels is None)
    if {"", "test"} <= splits.keys():
        warnings.append("The arrays without a prefix were left out. To fit on them, put `val_` in front.")
    if splits.keys() == {"val"}:
        warnings.append("There are only validation rows, so they are judged in place of test rows.")
    # Each split is popped, so that its raw scores are freed before the next one is converted.
    test = _interpret(name, splits.pop(_first_of(splits, "test", "", "val")), labels, "test", hints, warnings)
    assumed = [f"Read {name} as {test.description}."]

    if val is not None:
        splits = _read_splits(val, hints, needs_label=val_labels is None)
        splits = {"val": splits[_first_of(splits, "val", "", "test")]}
    fit_on = None
    if "val" in splits and (splits["val"].scores.size or val is not None):
        val_name = str(val) if is_path(val) else name
        reading = _interpret(val_name, splits.pop("val"), val_labels, "val", hints, warnings)
        if val is not None or reading.description != test.description:
            assumed.append(f"Read the validation rows in {val_name} as {reading.description}.")
        fit_on = _validation(test.predictions, reading.predictions, warnings)
    elif val_labels is not None:
        raise UserError("There are validation labels but no validation scores. Give those with --val.")
    return ModelPredictions(
        name, test.predictions, fit_on, test.class_names, test.kind, assumed, list(dict.fromkeys(warnings))
    )


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def as_path(source: Source) -> pathlib.Path | epath.Path:
    name = str(source)
    if name.startswith("gs://"):
        return epath.Path(name)
    if "://" in name or "\0" in name or not name:
        raise UserError(f"{name!r} is neither a local path nor a gs:// one. Give the path of a saved file.")
    return user_path(name)


def _first_of(splits: Mapping[str, RawSplit], *choices: str) -> str:
    return next(split for split in choices if split in splits)


def _validation(test: TopLabel, val: TopLabel, warnings: list[str]) -> Predictions | None:
    if not isinstance(val, Predictions):
        raise UserError(
            "A temperature needs every class's score, and the validation rows hold only the top label's. "
            "Leave them out, or save all logits."
        )
    check_splits(test, val)
    if isinstance(test, Predictions) and shares_rows(test, val):
        warnings.append(
            "The validation rows repeat the test rows, so no temperature was fitted: it would flatter the "
            "model. Give validation rows that are not in the test set."
        )
        return None
    return val


def _interpret(
    name: str, raw: RawSplit, labels: Source | None, split: str, hints: Hints, warnings: list[str]
) -> Reading:
    name += " (validation rows)" if split == "val" else ""
    if labels is not None:
        raw.labels, locate = _read_labels(labels, hints, split, len(np.atleast_1d(raw.scores)))
        name += f" with the labels in {labels}" if is_path(labels) else ""
        if locate and raw.locate is checks.array_row and raw.labels.shape[:1] == raw.scores.shape[:1]:
            raw.locate = lambda row: f"{checks.array_row(row)}, which among the labels is {locate(row)},"
    with _naming(name):
        if raw.labels is None:
            flag = "--labels" if split == "test" else "--val-labels"
            raise UserError(f"It holds scores but no labels. Give them with {flag}.")
        reading = interpret(raw, raw.labels, hints, warnings)
    rows = reading.predictions
    if isinstance(rows, Predictions) and len(rows) >= 100:
        chance = 1 / rows.num_classes
        if rows.correct.mean() < chance + 3 * math.sqrt(chance * (1 - chance) / len(rows)):
            warnings.append(
                f"Accuracy on the {split} rows is {rows.correct.mean():.1%}, no better than chance. Check "
                "that the labels are in the rows' order, and count the columns from 0."
            )
    return reading


def _read_splits(source: Source, hints: Hints, needs_label: bool) -> dict[str, RawSplit]:
    with _opened(source) as content:
        if isinstance(content, np.ndarray):
            return {"": RawSplit(content)}
        if isinstance(content, Mapping):
            return arrays.read_splits(content, hints)
        return tables.read_splits(
            content, hints if needs_label else Hints(hints.kind, hints.classes), needs_label
        )


def _read_labels(
    source: Source, hints: Hints, split: str, num_rows: int
) -> tuple[np.ndarray, checks.Locate | None]:
    with _opened(source) as content:
        if isinstance(content, np.ndarray):
            return content, None
        if isinstance(content, Mapping):
            return arrays.read_labels(content, split), None
        return tables.read_labels(content, hints, num_rows)


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[np.ndarray | Mapping[str, Any] | IO[bytes]]:
    """An array, named arrays, or the open file of a table."""
    if not is_path(source):
        yield source if isinstance(source, Mapping) else checks.as_array(cast(ArrayLike, source), "arrays")
        return
    with _naming(str(source)), cast(IO[bytes], as_path(source).open("rb")) as file:
        if not file.seekable():
            raise UserError("It is a pipe, which cannot be read twice. Save it to a file first.")
        magic = file.read(8)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if not magic:
            raise UserError("It is empty. Save the predictions again.")
        if magic.startswith(_PICKLES):
            raise UserError(arrays.PICKLE_REFUSAL)
        for start, remedy in _OTHER_FORMATS.items():
            if magic.startswith(start):
                raise UserError(f"It is {remedy}.")
        if magic.startswith(b"\x93NUM"):
            yield arrays.read_npy(file)
        elif magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            yield arrays.Archive(file)
        else:
            check_size(0, 0, size)
            yield file


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Puts the file's name in front of whatever is wrong with it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot use {name}.\n{error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from error
