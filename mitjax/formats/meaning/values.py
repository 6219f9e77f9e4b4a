"""Carries out a reading, and checks every row against it."""

from collections.abc import Sequence

import numpy as np

from mitjax.calibration import checks
from mitjax.calibration.predictions import TopLabel
from mitjax.errors import UserError
from mitjax.formats.cells.sheet import Column, Sheet
from mitjax.formats.meaning import columns, kinds, names
from mitjax.formats.meaning.hints import LOGITS, PROBABILITIES
from mitjax.formats.meaning.names import Classes, is_integer, numbers
from mitjax.formats.meaning.reading import Reading
from mitjax.text import shortlist


def scores_of(reading: Reading, sheet: Sheet) -> np.ndarray:
    """A column for each of the reading's classes, or the one column of confidences."""
    for column in reading.scores:
        column.check_numbers(sheet.line or (lambda row: row + 1), reading.scores)
    scores = columns.matrix(reading.scores, "values")
    checks.check_finite(
        scores if scores.shape[1] > 1 else np.where(np.isinf(scores), 0, scores), sheet.locate
    )
    if reading.kind == PROBABILITIES:
        scores = kinds.as_fractions(scores)
        if (row := checks.first(~kinds.probability_rows(scores))) is not None:
            values = scores[row].astype(np.float64)
            fault = f"they run from {values.min():.6g} to {values.max():.6g} and sum to {values.sum():.6g}"
            fault = fault if values[1:].size else f"the one in {sheet.locate(row)} is {values[0]:.6g}"
            raise UserError(
                f"The scores in {sheet.locate(row)} are no probabilities: {fault}. Correct that row."
            )
        scores = scores if scores.min() >= 0 and scores.max() <= 1 else scores.clip(0, 1)
    if reading.positive is None:
        return scores
    score = scores[:, 0].astype(np.float64)
    # Unlike [0, z], this form survives z = +inf.
    pair = [np.minimum(-score, 0), np.minimum(score, 0)] if reading.kind == LOGITS else [1 - score, score]
    return np.column_stack(pair if reading.positive == reading.classes[1] else pair[::-1])


def labels_of(reading: Reading, label: Column, locate: checks.Locate) -> np.ndarray:
    """The index of each row's true class."""
    (texts, rows), classes = label.categories, reading.classes
    found = list(map(Classes(numbers(len(classes)) if reading.by_position else classes).index, texts))
    if (row := checks.first(np.array([index is None for index in found])[rows])) is None:
        return np.array(found, np.int64)[rows]
    text = names.canonical(texts[rows[row]])
    fault = f"{text[:60]!r}, which is no known class. The classes are {shortlist(classes)}"
    if (reading.by_position or classes == numbers(len(classes))) and is_integer(text):
        fault = f"{text}, out of range for {len(classes)} classes (0 to {len(classes) - 1})"
        fault += ". The labels may be 1-based" * (int(text) == len(classes))
    remedy = "Correct it, or give the label of each column of scores, in order, with --classes"
    raise UserError(f"The label in {locate(row)} is {fault if text else 'missing'}. {remedy}.")


def order_for(classes: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The columns that hold the wanted classes. Where either side only counts them, they keep their order."""
    if len(classes) != len(wanted):
        raise UserError(
            f"It has {len(classes)} classes where {len(wanted)} are expected. Give the same model's scores."
        )
    if order := Classes(classes).order_of(wanted):
        return order
    if list(classes) in (numbers(len(classes)), numbers(len(classes), 1)) or list(wanted) == numbers(
        len(wanted)
    ):
        return list(range(len(classes)))
    raise UserError(
        f"Its classes are {shortlist(classes)} where {shortlist(wanted)} are expected. Give the same "
        "model's scores."
    )


def top_label(
    true: Column,
    predicted: Column,
    confidence: np.ndarray,
    listed: Sequence[str] | None,
    locate: checks.Locate,
) -> tuple[TopLabel, list[str] | None]:
    """The rows, and the classes' names unless they are numbers."""
    sides = columns.classes_in(true), columns.classes_in(predicted)
    ours, theirs = sides[0].keys(), sides[1].keys()
    # `o` and `O` are two classes, unless the columns share no spelling: then each has its own letter case.
    is_recased = not any(text.upper() != text.lower() for text in ours & theirs)
    pairs = [names.no_and_yes(text for text, _ in side.most_common(2)) or [] for side in sides]
    if (
        not listed and ["0", "1"] in pairs and max(map(len, sides)) < 4
    ):  # as 0 and 1 beside NEGATIVE and POSITIVE
        listed = next((pair for pair in pairs if pair != ["0", "1"]), None)
    known = list(listed or (ours if is_recased else ()))
    index, can_count = Classes(known).index, listed and not any(map(is_integer, listed))

    def spell(text: str) -> str:
        text, position = names.canonical(text), index(text)
        position = int(text) if can_count and text in numbers(len(known)) else position
        return text if position is None else known[position]

    spelled = [list(map(spell, column.categories[0])) for column in (true, predicted)]
    classes = sorted({*spelled[0], *spelled[1]})
    code = {text: position for position, text in enumerate(classes)}
    both = np.array(
        [
            np.array([code[t] for t in texts])[c.categories[1]]
            for texts, c in zip(spelled, (true, predicted), strict=True)
        ]
    )
    is_number = np.array(list(map(is_integer, classes)))
    # NA is a class if it is listed, or is both true and predicted somewhere.
    missing = {"", "nan", "na", "n/a"} - {text.lower() for text in (*(listed or ()), *(ours & theirs))}
    are_numbers = is_number[both].mean(axis=1).max() > 0.9
    is_faulty = ~is_number if are_numbers else np.array([text.lower() in missing for text in classes])
    if (row := checks.first(is_faulty[both].any(axis=0))) is not None:
        cells = shortlist([classes[index] for index in both[:, row]])
        raise UserError(
            f"The true and the predicted label in {locate(row)} are {cells}. "
            "Give both as class indices or both as names, or list the classes in their order with --classes."
        )
    labels = np.array(classes, np.int64)[both[0]] if are_numbers else both[0]
    return TopLabel(
        labels, both[0] == both[1], confidence.astype(np.float64)
    ), None if are_numbers else classes
