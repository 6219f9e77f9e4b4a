"""Probabilities and decisions, as files that mitjax reads again."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from mitjax.calibration.classes import names_of
from mitjax.outputs import Output
from mitjax.predictions.fitted_calibrator import Decisions
from mitjax.text import write_csv

PROBABILITY_SUFFIXES = (".npz", ".npy", ".csv")
DECISION_SUFFIXES = (".npz", ".csv")


def write_probabilities(
    out: Output,
    probabilities: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str] | None,
    ids: np.ndarray | None,
) -> None:
    names = names_of(classes, probabilities.shape[1])
    with out.open() as file:
        if out.suffix == ".npy":
            np.save(file, probabilities.astype(np.float32))
        elif out.suffix == ".npz":
            _write_npz(file, names, ids, probabilities=probabilities.astype(np.float32), labels=labels)
        else:
            rows = ([*row.tolist(), names[label]] for row, label in zip(probabilities, labels, strict=True))
            _write_table(file, [*(f"prob_{name}" for name in names), "label"], rows, ids)


def write_decisions(
    out: Output, decisions: Decisions, classes: Sequence[str] | None, ids: np.ndarray | None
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
            yield [*values.tolist(), names[values.argmax()], *flags]

    with out.open() as file:
        if out.suffix == ".npz":
            _write_npz(file, names, ids, **decisions._asdict())
        else:
            _write_table(file, head, rows(), ids)


def _write_npz(file: IO[bytes], classes: Sequence[str], ids: np.ndarray | None, **arrays: Any) -> None:
    arrays |= {"class_names": np.array(classes, str), "id": None if ids is None else ids.tolist()}
    np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def _write_table(file: IO[bytes], head: list[str], rows: Iterable[list[Any]], ids: np.ndarray | None) -> None:
    if ids is not None:
        head, rows = ["id", *head], ([name, *row] for name, row in zip(ids, rows, strict=True))
    with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        write_csv(text, head, rows, float_format=".9g")
