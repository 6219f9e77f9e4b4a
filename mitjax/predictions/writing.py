"""Writes probabilities and decisions in forms that mitjax reads again."""

import csv
import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from mitjax.calibration.classes import names_of
from mitjax.files import atomically
from mitjax.predictions.fitted import Decisions

PROBABILITY_SUFFIXES = (".npz", ".npy", ".csv")
DECISION_SUFFIXES = (".npz", ".csv")

_ORIGIN = "mitjax_fingerprint"

# Logits, labels and ids.
Rows = tuple[np.ndarray, np.ndarray | None, Sequence[str] | None]


def save_probabilities(
    path: Path,
    probabilities: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str] | None,
    ids: np.ndarray | None,
) -> None:
    """Labelled rows. A CSV numbers the classes."""
    count, suffix = probabilities.shape[1], path.suffix.lower()
    with atomically(path) as partial, partial.open("wb") as file:
        if suffix == ".npy":
            np.save(file, probabilities.astype(np.float32))
        elif suffix == ".npz":
            _write_npz(
                file,
                classes or range(count),
                ids,
                probabilities=probabilities.astype(np.float32),
                labels=labels,
            )
        else:
            rows = ([*_figures(row), label] for row, label in zip(probabilities, labels, strict=True))
            _write_csv(file, [*(f"prob_{index}" for index in range(count)), "label"], rows, ids)


def save_decisions(
    path: Path, decisions: Decisions, classes: Sequence[str] | None, ids: np.ndarray | None
) -> None:
    probabilities, sets, accepted = decisions
    names = names_of(classes, probabilities.shape[1])
    head = [*(f"prob_{name}" for name in names), "prediction"]
    head += [f"in_set_{name}" for name in names] * (sets is not None) + ["accepted"] * (accepted is not None)

    def rows() -> Iterator[list[Any]]:
        for row, values in enumerate(probabilities):
            flags = [
                flag for part in (sets, accepted) if part is not None for flag in np.ravel(part[row]).tolist()
            ]
            yield [*_figures(values), as_cell(names[values.argmax()]), *flags]

    with atomically(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npz":
            _write_npz(file, names, ids, **decisions._asdict())
        else:
            _write_csv(file, head, rows(), ids)


def save_logits(path: Path, classes: Sequence[str], splits: Mapping[str, Rows], origin: str) -> None:
    with atomically(path) as partial, partial.open("wb") as file:
        write_logits(file, classes, splits, origin)


def write_logits(
    file: IO[bytes], classes: Sequence[str], splits: Mapping[str, Rows], origin: str | None = None
) -> None:
    """The form of a run's logits.npz. `origin` is the fingerprint of the model that gave them."""
    arrays: dict[str, Any] = {_ORIGIN: origin}
    for split, (logits, labels, ids) in splits.items():
        arrays |= {f"{split}_logits": logits, f"{split}_labels": labels, f"{split}_ids": ids}
    _write_npz(file, classes, None, **arrays)


def origin_of_logits(path: Path) -> str | None:
    """What `save_logits` was given, if it wrote that file."""
    if not zipfile.is_zipfile(path):
        return None
    with np.load(path) as arrays:
        return str(arrays[_ORIGIN]) if _ORIGIN in arrays else None


def as_cell(text: str) -> str:
    """Users' text, such that a spreadsheet does not run it as a formula."""
    return "'" * (text.lstrip().startswith(("=", "+", "-", "@")) and not text[1:].isdecimal()) + text


def _figures(values: np.ndarray) -> Iterator[str]:
    return map("{:.9g}".format, values.tolist())


def _write_npz(file: IO[bytes], classes: Sequence[object], ids: np.ndarray | None, **arrays: Any) -> None:
    arrays |= {"class_names": np.array(classes, str), "id": None if ids is None else ids.tolist()}
    np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def _write_csv(file: IO[bytes], head: list[str], rows: Iterator[list[Any]], ids: np.ndarray | None) -> None:
    if ids is not None:
        head, rows = ["id", *head], ([as_cell(name), *row] for name, row in zip(ids, rows, strict=True))
    with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(head)
        writer.writerows(rows)
