"""The readings of a score for each class. What is open is whether the labels name or count the columns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mitjax.calibration.unknown import separation
from mitjax.errors import UserError
from mitjax.predictions.cells.sheet import Column
from mitjax.predictions.meaning import columns, names
from mitjax.predictions.meaning.columns import Group
from mitjax.predictions.meaning.hints import LOGITS
from mitjax.predictions.meaning.names import Classes, is_integer, numbers
from mitjax.predictions.meaning.reading import Question, Reading
from mitjax.text import shortlist


def every_class(question: Question, reading: Reading) -> Iterator[Reading]:
    group, is_told = reading.scores, question.hints.classes or question.hints.score_columns
    # Any columns of numbers pass for logits, so those without the name of a score may be features.
    is_open = bool(group[1:]) and not is_told and question.sheet.has_names
    is_guess = bool(group[1:]) and not is_told and question.name(group[0]).kind is None
    for each in _by_name_or_position(question, _with_classes(question, reading)):
        explained = _share_explained(question, each) if is_guess or is_open else 1
        # Predictions of two classes may come from any threshold.
        if is_guess and explained <= (0.8 if each.kind == LOGITS else 0.5 * (len(group) > 2)):
            continue
        is_spare = is_guess and each.by_position and each.label_values[-1] not in question.seen
        is_spare = is_spare and each.kind == LOGITS
        is_contradicted = len(group) > 2 and explained < 0.5
        yield (
            each.doubted(f"No label refers to {each.classes[-1]!r}, which may be no class.", is_spare)
            .doubted("The predicted labels are mostly not those of the highest score.", is_contradicted)
            .doubted(
                "The columns may not be one model's logits.", is_open and _is_unlike_logits(question, each)
            )
        )


def _is_unlike_logits(question: Question, reading: Reading) -> bool:
    """Where nothing but their position ties columns to classes, they may be features, or several models."""
    own = _own_classes(question, reading.scores)
    if (
        reading.kind != LOGITS
        or all(map(is_integer, own))
        or any(map(question.names_a_class, reading.scores))
    ):
        return False
    if question.label is None:
        return question.name(reading.scores[0]).kind is None
    scores = np.nan_to_num(columns.matrix(reading.scores, "values")).clip(-1e9, 1e9)
    if np.mean(scores > 0) > 0.95 and np.bincount(scores.argmax(axis=1)).max() > 0.95 * len(scores):
        return True
    if len(own) > 2 or question.seen.keys() != {"0", "1"}:
        return False
    # Of two logits, the difference tells the classes apart. Of two models' scores, each does alone.
    is_second = question.label.texts(names.canonical) == "1"
    *alone, together = (
        separation(values[is_second], values[~is_second])["auroc"]
        for values in (*scores.T, np.diff(scores)[:, 0])
    )
    return min(alone) > max(together, 0.5) + 0.15


def _by_name_or_position(question: Question, reading: Reading) -> list[Reading]:
    hints, seen, classes = question.hints, question.seen, reading.classes
    positions, by_position = numbers(len(classes)), replace(reading, by_position=True)
    if classes == positions or not seen or not all(map(is_integer, seen)):
        return [reading]
    named = Classes(classes).indices(seen)
    if not named and not all(map(is_integer, classes)):
        warning = (
            "The labels are numbers and the columns are names, so the columns count from 0 in this order: "
            f"{shortlist(classes)}. For another order, pass --classes."
        )
        is_told = hints.classes or hints.score_columns or len(reading.scores) == 1
        return [by_position if is_told else by_position.warned(warning)]
    if hints.classes or not seen.keys() <= set(positions):
        return [reading]

    are_all_named, counts_from_one = len(named) == len(seen), classes == numbers(len(classes), 1)
    if (listed := question.sheet.class_names) and question.label and columns.is_numeric(question.label):
        # A run's labels count its `class_names`, whereas scikit-learn's `classes` are the labels.
        is_run = names.key(listed.name) == "classnames" and not columns.is_numeric(listed)
        return [reading if are_all_named and not is_run else by_position]
    if not are_all_named and (counts_from_one or hints.score_columns):
        return [replace(reading, classes=positions)]
    if counts_from_one and classes != question.known_classes:
        doubt = "The labels could count from 0 or from 1."
        return [replace(reading, classes=positions).doubted(doubt), reading.doubted(doubt)]
    return [reading]


def _share_explained(question: Question, reading: Reading) -> float:
    """The share of the sheet's predicted labels that have the highest score; 1 if it has none."""
    if not (predicted := columns.named(question.free, names.PREDICTED)):
        return 1
    known, highest = Classes(reading.label_values), columns.matrix(reading.scores, "values").argmax(axis=1)
    texts, rows = predicted[0].categories
    if not known.indices(texts) or len(rows) != len(highest):
        return 1
    return float(np.mean(np.array(list(map(known.index, texts)))[rows] == highest))


def _with_classes(question: Question, reading: Reading) -> Reading:
    """Names the class of each column: by --classes, else as the sheet does, else as the other rows did."""
    group, listed, known = reading.scores, question.hints.classes, list(question.known_classes)
    own, count = _own_classes(question, group), sum(map(columns.width, group))
    known = known if len(known) == count else []
    # Columns that have the wanted names keep them; any others take them in order.
    wanted = list(listed or (known if len(group) > 1 else []))
    if not all(map(is_integer, wanted)) and (order := Classes(own).order_of(wanted)):
        return replace(reading, scores=_picked(group, order), classes=wanted)
    # Against labels or classes that are numbers, `no` is 0 and `yes` is 1, in whatever order they stand.
    is_counted = all(map(is_integer, [*wanted, *question.seen])) and not question.hints.score_columns
    if len(group) == 2 and is_counted and not listed and names.no_and_yes(own) == own[::-1]:
        return replace(reading, scores=group[::-1], classes=own[::-1])
    if known and own in ([], numbers(count), numbers(count, 1)) and set(own) != set(known):
        own = numbers(count) if own and all(map(is_integer, question.seen)) else known
    classes = list(listed or own or numbers(count))
    if len(classes) != count:
        raise UserError(
            f"It has scores for {count} classes, but {len(classes)} class names. Give one name a column "
            "with --classes, or choose the columns with --score-columns."
        )
    return replace(reading, classes=classes)


def _own_classes(question: Question, group: Group) -> list[str]:
    if len(group) == 1 or not question.sheet.has_names:
        return question.saved_classes
    own, positions = [question.name(column).rest or column.name for column in group], numbers(len(group))
    repeats = len(set(own)) < len(own)
    if question.hints.score_columns and (repeats or set(own) == set(positions)):
        return positions  # The flag gives the classes' order.
    if repeats:
        repeated = next(text for text in own if own.count(text) > 1)
        raise UserError(f"More than one column stands for the class {repeated!r}. Keep one of them.")
    return own


def _picked(group: Group, order: list[int]) -> Group:
    if len(group) > 1:
        return [group[index] for index in order]
    return [Column(group[0].name, lambda: group[0].values[:, order])]
