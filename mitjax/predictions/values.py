"""Carries out a reading, and checks every row against it."""

from collections.abc import Callable, Sequence

import numpy as np

from mitjax.calibration import checks
from mitjax.calibration.predictions import TopLabel
from mitjax.errors import UserError
from mitjax.predictions import columns, kinds, names
from mitjax.predictions.kinds import LOGITS, PROBABILITIES
from mitjax.predictions.names import Classes, is_integer, numbers
from mitjax.predictions.question import Reading
from mitjax.predictions.sheet import Column, Sheet
from mitjax.text import shortlist


def numbers_in(group: columns.Group, sheet: Sheet) -> np.ndarray:
    for column in group:
        column.check_numbers(sheet.line or (lambda row: row + 1), group)
    scores = columns.matrix(group, "values")
    # The logit of one class of two may be +inf.
    checks.check_finite(
        scores if scores.shape[1] > 1 else np.where(np.isinf(scores), 0, scores), sheet.locate
    )
    return scores


def _no_probabilities(scores: np.ndarray, place: str) -> str:
    if len(scores) == 1:
        return (
            f"The score in {place} is {scores[0]:.6g}, which is no probability. Correct that row or, if the "
            "scores are percentages, divide them all by 100."
        )
    return (
        f"The scores in {place} are no probabilities: they run from {scores.min():.6g} to "
        f"{scores.max():.6g} and sum to {scores.sum():.6g}. Correct that row."
    )


def _scores_of(reading: Reading, sheet: Sheet) -> np.ndarray:
    """A column for each of the reading's classes, or the one column of confidences."""
    scores = numbers_in(reading.scores, sheet)
    if reading.kind == PROBABILITIES:
        if scores.shape[1] > 1:
            scores = kinds.by_their_sums(scores)
        elif reading.scale > 1:
            scores = scores / np.where(reading.scores[0].has_percent_sign(), 1, reading.scale).reshape(-1, 1)
        if (row := checks.first(~kinds.probability_rows(scores))) is not None:
            raise UserError(_no_probabilities(scores[row].astype(np.float64), sheet.locate(row)))
        scores = scores if scores.min() >= 0 and scores.max() <= 1 else scores.clip(0, 1)
    if reading.positive is None:
        return scores
    score = scores[:, 0].astype(np.float64)
    # Unlike [0, z], this form survives z = +inf.
    pair = [np.minimum(-score, 0), np.minimum(score, 0)] if reading.kind == LOGITS else [1 - score, score]
    return np.column_stack(pair if reading.positive == reading.classes[1] else pair[::-1])


def in_order(
    reading: Reading, sheet: Sheet, known: list[str]
) -> tuple[np.ndarray, list[int], list[str] | None]:
    """The scores in the known classes' order; that order; the names."""
    classes = known or list(reading.classes)
    scores, order = _scores_of(reading, sheet), _order_for(reading.classes, classes)
    scores = scores if order == sorted(order) else scores[:, order]
    return scores, order, None if classes == numbers(len(classes)) else classes


def labels_of(reading: Reading, locate: checks.Locate) -> np.ndarray:
    """The index of each row's true class."""
    assert reading.label is not None
    (texts, rows), classes = reading.label.categories, reading.classes
    found = list(map(Classes(reading.label_values).index, texts))
    if (row := checks.first(np.array([index is None for index in found])[rows])) is None:
        return np.array(found, np.int64)[rows]
    text = names.canonical(texts[rows[row]])
    fault = f"{text[:60]!r}, which is no known class. The classes are {shortlist(classes)}"
    if (reading.by_position or classes == numbers(len(classes))) and is_integer(text):
        fault = f"{text}, out of range for {len(classes)} classes (0 to {len(classes) - 1})"
        if int(text) == len(classes):
            fault += ". The labels may be 1-based"
    remedy = "Correct it, or give the label of each column of scores, in order, with --classes"
    raise UserError(f"The label in {locate(row)} is {fault if text else 'missing'}. {remedy}.")


def _order_for(classes: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The columns that hold the wanted classes. Where either side only counts them, they keep their order."""
    if len(classes) != len(wanted):
        raise UserError(
            f"It has {len(classes)} classes where {len(wanted)} are expected. Give the same model's scores."
        )
    if order := Classes(classes).order_of(wanted):
        return order
    positions = numbers(len(classes))
    if list(classes) in (positions, numbers(len(classes), 1)) or list(wanted) == positions:
        return list(range(len(classes)))
    raise UserError(
        f"Its classes are {shortlist(classes)} where {shortlist(wanted)} are expected. Give the same "
        "model's scores."
    )


def top_label(
    reading: Reading, sheet: Sheet, listed: Sequence[str] | None
) -> tuple[TopLabel, list[str] | None]:
    """The rows, and the classes' names unless they are numbers."""
    true, predicted, confidence = reading.label, reading.prediction, _scores_of(reading, sheet)[:, 0]
    assert true is not None and predicted is not None
    spelled = _spelled_alike(true, predicted, listed)
    classes = sorted({*spelled[0], *spelled[1]})
    index_of = {text: index for index, text in enumerate(classes)}
    labels, choices = (
        np.array([index_of[text] for text in texts])[column.categories[1]]
        for texts, column in zip(spelled, (true, predicted), strict=True)
    )

    is_number = np.array(list(map(is_integer, classes)))
    are_numbers = max(is_number[labels].mean(), is_number[choices].mean()) > 0.9
    # NA is a class if it is listed, or is both true and predicted somewhere.
    real = {text.lower() for text in (*(listed or ()), *set(spelled[0]).intersection(spelled[1]))}
    missing = {""} | ({"nan", "na", "n/a"} - real)
    is_faulty = ~is_number if are_numbers else np.array([text.lower() in missing for text in classes])
    if (row := checks.first(is_faulty[labels] | is_faulty[choices])) is not None:
        cells = shortlist([classes[labels[row]], classes[choices[row]]])
        raise UserError(
            f"The true and the predicted label in {sheet.locate(row)} are {cells}. Give both as class "
            "indices or both as names, or list the classes in their order with --classes."
        )
    correct, confidence = labels == choices, confidence.astype(np.float64)
    if are_numbers:
        labels, choices = (np.array(classes, np.int64)[each] for each in (labels, choices))
        shift = labels.min() - choices.min()
        if not listed and abs(shift) == 1 and np.mean(labels == choices + shift) > correct.mean():
            raise UserError(
                f"The true labels count from {labels.min()}, and the predicted ones from {choices.min()}. "
                "Number them alike or, if the predictions count from 0, list the true labels in order with "
                "--classes."
            )
        return TopLabel(labels, correct, confidence), None
    if len(classes) > 2 and set(spelled[0]).isdisjoint(spelled[1]):
        raise UserError(
            f"No true label, such as {shortlist(spelled[0], 3)}, is spelled like a predicted one, such as "
            f"{shortlist(spelled[1], 3)}. Give each class one name in both columns."
        )
    return TopLabel(labels, correct, confidence), classes


def _spelled_alike(true: Column, predicted: Column, listed: Sequence[str] | None) -> list[list[str]]:
    """Each column's distinct values, with one spelling for a class."""
    spell = _common_spelling(true, predicted, listed)
    ours, theirs = (list(map(spell, column.categories[0])) for column in (true, predicted))
    pairs = [names.no_and_yes(set(side)) for side in (theirs, ours)]
    if listed and set(theirs) - set(listed) == {"0"} and all(map(is_integer, listed)):
        pairs = [numbers(len(listed)), list(listed)]  # The predictions count the listed classes.
    renamed = dict(zip(pairs[0], pairs[1], strict=True)) if pairs[0] and pairs[1] else {}
    return [ours, [renamed.get(text, text) for text in theirs]]


def _common_spelling(true: Column, predicted: Column, listed: Sequence[str] | None) -> Callable[[str], str]:
    """Gives a class one spelling in both columns."""
    ours, theirs = columns.classes_in(true), columns.classes_in(predicted)
    pairs = [names.no_and_yes(text for text, _ in side.most_common(2)) for side in (ours, theirs)]
    if not listed and ["0", "1"] in pairs and max(len(ours), len(theirs)) < 4:
        listed = next((pair for pair in pairs if pair != ["0", "1"]), None)  # such as NEGATIVE and POSITIVE
    # `o` and `O` are two classes, unless the columns share no spelling: then each has its own letter case.
    is_recased = not any(text.upper() != text.lower() for text in ours.keys() & theirs.keys())
    known = list(listed or (ours if is_recased else ()))
    by_position = dict(zip(numbers(len(known)), known, strict=True))
    can_count, find = listed and not any(map(is_integer, listed)), Classes(known).index

    def spell(text: str) -> str:
        if (index := find(text)) is not None:
            return known[index]
        text = names.canonical(text)
        return by_position.get(text, text) if can_count else text

    return spell
