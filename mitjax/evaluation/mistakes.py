"""The rows in which a model most firmly contradicts the label: its mistakes, or wrong labels."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mitjax.calibration.assessment import Assessment
from mitjax.calibration.metrics import AFTER, BEFORE
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import from_logits
from mitjax.errors import UserError
from mitjax.runs.stored import StoredRun
from mitjax.text import write_csv

_MOST_MISTAKES, _MOST_SUSPECTS = 24, 60

# Row numbers -> those rows' pixels, or nothing if the rows are no pictures.
Pictures = Callable[[np.ndarray], Sequence[np.ndarray]]


class Mistake(NamedTuple):
    """The classes are None where the input does not name them."""

    name: str
    label: str | None
    predicted: str | None
    confidence: float


class Mistakes(NamedTuple):
    """The worst of `total`. If there should be pictures and are none, `problem` says why."""

    total: int
    worst: list[Mistake]
    has_ids: bool
    pictures: Sequence[np.ndarray]
    problem: str


class Suspect(NamedTuple):
    """`probability` is that of the label. `row` is the place in the split, and is not written."""

    file: str
    split: str
    label: str
    predicted: str
    probability: float
    row: int


def most_confident_mistakes(
    assessment: Assessment,
    labels: np.ndarray,
    class_names: Sequence[str] | None,
    ids: Sequence[str] | np.ndarray | None,
    pictures: Pictures,
) -> Mistakes:
    rows = assessment.stages.get(AFTER, assessment.stages[BEFORE])
    wrong = np.flatnonzero(~rows.correct)
    worst = wrong[np.argsort(-rows.confidence[wrong], kind="stable")[:_MOST_MISTAKES]]

    def named(classes: np.ndarray | None, row: int) -> str | None:
        if classes is None or (not class_names and rows.predicted is None):
            return None
        return str(class_names[classes[row]] if class_names else classes[row])

    listed = [
        Mistake(
            str(row if ids is None else ids[row]),
            named(labels, row),
            named(rows.predicted, row),
            rows.confidence[row],
        )
        for row in worst
    ]
    try:
        return Mistakes(len(wrong), listed, ids is not None, pictures(worst) if listed else [], "")
    except UserError as error:
        return Mistakes(len(wrong), listed, ids is not None, [], str(error))


def suspects(run: StoredRun, policy: Policy | None) -> list[Suspect]:
    """Every held-out image, from the lowest probability of its label."""
    found, names = [], run.class_names
    calibrate = (policy or Policy("none", {}, 0)).log_probabilities
    for split, (logits, labels, ids, _) in run.splits.items():
        if not len(labels):
            continue
        rows = from_logits(logits, labels).calibrated_rows(calibrate, 1)
        assert rows.nll is not None and rows.predicted is not None
        for row, (label, predicted, nll) in enumerate(zip(labels, rows.predicted, rows.nll, strict=True)):
            file = ids[row] if ids else f"{split} row {row}"
            found.append(
                (nll, Suspect(file, split, names[label], names[predicted], float(np.exp(-nll)), row))
            )
    # By the logarithm, since the smallest probabilities round to 0.
    return [suspect for _, suspect in sorted(found, key=lambda each: -each[0])]


def suspects_csv(found: Sequence[Suspect]) -> bytes:
    write_csv(text := io.StringIO(), Suspect._fields[:-1], (each[:-1] for each in found), ".6g")
    return text.getvalue().encode()


def holds_suspects(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100) == suspects_csv([])


def pictured_suspects(run: StoredRun, found: Sequence[Suspect]) -> list[tuple[Suspect, np.ndarray]]:
    """The first of those that the model takes for another class. None for a built-in data set."""
    shown = [each for each in found if each.label != each.predicted][:_MOST_SUSPECTS]
    pixels: dict[Suspect, np.ndarray] = {}
    for split in {each.split for each in shown}:
        members = [each for each in shown if each.split == split]
        pixels |= dict(
            zip(members, run.pictures(split, np.array([each.row for each in members])), strict=False)
        )
    return [(each, pixels[each]) for each in shown if each in pixels]
