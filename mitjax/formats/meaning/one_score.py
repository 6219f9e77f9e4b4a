"""The readings of one column: the predicted class's confidence, or the score of one of two classes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mitjax.errors import UserError, unknown
from mitjax.formats.cells.sheet import Column, Sheet
from mitjax.formats.meaning import columns, kinds, names
from mitjax.formats.meaning.every_class import declared_classes
from mitjax.formats.meaning.hints import LOGITS, PROBABILITIES
from mitjax.formats.meaning.reading import Question, Reading


def one_score(question: Question, reading: Reading) -> Iterator[Reading]:
    hints, label, others = (
        question.hints,
        question.label,
        [c for c in question.free if c not in reading.scores],
    )
    predictions = columns.named(others, names.PREDICTED) or [
        column
        for column in columns.named(others, {"label"})
        if is_prediction(column, question.sheet) and not (label and columns.agreement(column, label) == 1)
    ]
    if hints.prediction_column is not None:
        predictions = [columns.find(question.sheet, hints.prediction_column, "prediction column")]
    if not predictions or hints.positive is not None:
        yield from _one_of_two(question, reading, _pair(question, question.seen))
    else:
        yield from (each for column in predictions for each in _beside(column, question, reading))


def is_prediction(column: Column, sheet: Sheet) -> bool:
    """Whether a column `label` fits a score beside it as only the model's own choice would."""
    for score in sheet.columns if names.key(column.name) == "label" else ():
        if column.name == "Label" and score.name.startswith("Score_"):
            return True
        name = names.parse(score.name)
        is_score = name.is_plain and name.kind != LOGITS and columns.width(score) == 1
        if is_score and columns.fractions(score) > 0.05 and len(score) == len(column):
            is_confidence = _share_below_chance(score, len(columns.classes_in(column))) < 0.05
            return is_confidence or (column.name == "Label" and _favoured(score, column)[1] > 0.999)
    return False


def _beside(prediction: Column, question: Question, reading: Reading) -> Iterator[Reading]:
    score, hints, true = reading.scores[0], question.hints, question.seen
    if (len(prediction), columns.width(prediction)) != (len(score), 1):
        raise UserError("Give one true label, one predicted label and one confidence a row.")
    name, predicted = question.name(score), columns.classes_in(prediction)
    seen = true + predicted if true.keys() & predicted else max(true, predicted, key=len)
    pair, top = _pair(question, seen), Reading([score], question.label, PROBABILITIES, "", prediction)
    is_logit = (
        LOGITS in (hints.kind, name.kind) or kinds.share_of_probabilities(columns.matrix([score])) < 0.5
    )
    favoured, rise, low = _favoured(score, prediction)
    is_cut = rise > (0.9 if is_logit or low < 0.5 else 0.999)
    binary = list(_one_of_two(question, reading, pair, favoured if is_cut else ""))
    if is_logit and (hints.is_single or (not pair and (hints.score_columns or name.kind == LOGITS))):
        raise UserError("The top label's logit gives no confidence. Save its probability, or all logits.")
    if is_logit and not pair:
        return
    if hints.is_single:
        yield top
    elif pair and ((is_cut and (is_logit or low < 0.5)) or name.rest in names.Classes(pair)):
        yield from binary
        if name.is_top and not is_logit and not (hints.classes or names.no_and_yes(pair)):
            yield top  # The rows may show only two classes of many.
    elif not is_logit and (name.is_top or _share_below_chance(score, len(seen)) < (0.1 if pair else 0.25)):
        yield top.doubted(f"{score.name!r} is not named as a confidence.", name.kind is None or name.rest)
        yield from binary if is_cut and not name.is_top else ()
    else:
        doubt = f"The predictions in {prediction.name!r} do not follow from {score.name!r}."
        is_constant = max(predicted.values(), default=0) > 0.95 * predicted.total()
        yield from [each.doubted(doubt, not is_constant) for each in binary] or [top.doubted(doubt)]


def _one_of_two(
    question: Question, reading: Reading, pair: list[str], favoured: str = ""
) -> Iterator[Reading]:
    """`favoured` is the class that the predicted labels show the score to be for."""
    hints, name = question.hints, question.name(reading.scores[0])
    if len(pair) == 1:  # The other class never occurs.
        other = hints.positive or name.rest
        pair = [*pair, other if other and other not in names.Classes(pair) else f"not {pair[0]}"]
    if not pair:
        return
    is_ordered = (
        hints.classes or question.known_classes or question.sheet.class_names or names.no_and_yes(pair)
    )
    index, words = names.Classes(pair).index, names.words(name.rest)
    said = {index(name.rest)} - {None} or set(map(index, words)) - {None}
    if name.rest in ("0", "1") and (is_ordered or all(map(names.is_integer, pair))):
        said.add(int(name.rest))  # `prob_1` may also be the second column of `predict_proba`.
    elif names.NEGATIONS.intersection(words) and index(name.rest) is None:
        said = {0, 1}
    said |= {index(favoured)} - {None}
    if hints.positive is not None and (said := {index(hints.positive)}) == {None}:
        raise unknown("class", hints.positive, [repr(text)[1:-1] for text in pair])
    is_open = name.is_top and not (said or hints.classes or question.known_kind)
    by_position = question.seen.keys() <= {"0", "1"} and not any(map(names.is_integer, pair))
    for position in said or ([1] if is_ordered and not is_open else [1, 0]):
        found = replace(reading, positive=pair[position or 0], classes=pair, by_position=by_position)
        yield found.doubted("It has a confidence but no predicted label. Add a column `pred_label`.", is_open)


def _pair(question: Question, seen: Counter[str]) -> list[str]:
    """The two classes, or none if there are more. A few rows of a third are faults, to be reported."""
    declared = list(question.hints.classes or declared_classes(question) or question.known_classes)
    pair = [text for text, _ in seen.most_common(2)]
    if len(declared) > 2 or sum(seen[text] for text in pair) < 0.95 * seen.total():
        return []
    return declared or names.no_and_yes(pair) or sorted(pair)


def _share_below_chance(score: Column, num_classes: int) -> float:
    """The likeliest of K classes has a probability of at least 1 / K."""
    return float(np.mean(kinds.as_fractions(columns.matrix([score])) < 1 / max(num_classes, 2) - 0.005))


def _favoured(score: Column, prediction: Column) -> tuple[str, float, float]:
    """One class's score is high where that class is predicted, and low elsewhere.

    Returns the predicted class with the higher scores, how often they are higher, and the others' median.
    """
    (texts, rows), values = prediction.categories, kinds.as_fractions(columns.matrix([score], "values"))[:, 0]
    if len(commonest := np.argsort(-np.bincount(rows))[:2]) < 2:
        return "", 0.5, 0.5
    low, high = sorted(commonest, key=lambda index: np.median(values[rows == index]))
    others, chosen = np.sort(values[rows == low]), np.sort(values[rows == high])
    below = sum(np.searchsorted(others, chosen, side).mean() for side in ("left", "right")) / 2
    return texts[high], below / len(others), float(np.median(others))
