"""Writes probabilities in the forms that mitjax reads."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mitjax.calibration.predictions import Predictions
from mitjax.files import atomically

PROBABILITY_SUFFIXES = (".npz", ".npy", ".csv")


def save_probabilities(
    path: Path, test: Predictions, temperature: float, class_names: Sequence[str] | None
) -> None:
    """The test rows' calibrated probabilities, in a form that `calibrate` reads again."""
    probabilities, suffix = test.probabilities(temperature), path.suffix.lower()
    with atomically(path) as partial, partial.open("wb") as file:
        if suffix == ".npy":
            np.save(file, probabilities)
        elif suffix == ".npz":
            names = np.array(class_names or range(test.num_classes), dtype=str)
            np.savez(file, probabilities=probabilities, labels=test.labels, class_names=names)
        else:
            # Numbers stand for the classes: a spreadsheet would run a name that looks like a formula.
            file.write(
                ",".join([*(f"prob_{index}" for index in range(test.num_classes)), "label\n"]).encode()
            )
            template = b"%.9g," * test.num_classes + b"%d\n"
            file.writelines(
                template % (*row, label) for row, label in zip(probabilities, test.labels, strict=True)
            )
