"""Writes probabilities in the forms that mitjax reads."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mitjax.calibration.predictions import Predictions
from mitjax.files import atomically

PROBABILITY_SUFFIXES = (".npz", ".npy", ".csv")


def save_probabilities(
    path: Path, test: Predictions, temperature: float, classes: Sequence[str] | None, ids: np.ndarray | None
) -> None:
    """The test rows' calibrated probabilities, in a form that `calibrate` reads again."""
    probabilities, suffix = test.probabilities(temperature), path.suffix.lower()
    named: dict[str, Any] = {} if ids is None else {"id": ids.tolist()}
    with atomically(path) as partial, partial.open("wb") as file:
        if suffix == ".npy":
            np.save(file, probabilities)
        elif suffix == ".npz":
            names = np.array(classes or range(test.num_classes), dtype=str)
            np.savez(file, probabilities=probabilities, labels=test.labels, class_names=names, **named)
        else:
            with io.TextIOWrapper(file, "utf-8", newline="") as text:
                writer = csv.writer(text, lineterminator="\n")
                writer.writerow([*named, *(f"prob_{index}" for index in range(test.num_classes)), "label"])
                for row, label, *name in zip(probabilities, test.labels, *named.values(), strict=True):
                    writer.writerow([*map(as_cell, name), *map("{:.9g}".format, row.tolist()), label])


def as_cell(text: str) -> str:
    """Users' text, such that a spreadsheet does not run it as a formula."""
    return "'" * (text.startswith(("=", "+", "-", "@")) and not text[1:].isdecimal()) + text
