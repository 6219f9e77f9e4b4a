"""The readings of a score for each class. What is open is whether the labels name or count the columns."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from mitjax.errors import UserError
from mitjax.formats.cells.opening import Pickled
from mitjax.formats.cells.sheet import Column
from mitjax.formats.meaning import columns, names
from mitjax.formats.meaning.hints import LOGITS
from mitjax.formats.meaning.names import Classes, is_integer, numbers
from mitjax.formats.meaning.reading import Question, Reading
from mitjax.text import shortlist


def every_class(question: Question, reading: Reading) -> Iterator[Reading]:
    reading, hints, seen = _with_classes(question, reading), question.hints, question.seen
    group, classes, positions = reading.scores, reading.classes, numbers(len(reading.classes))
    are_numbers, is_told = all(map(is_integer, seen)), hints.classes or hints.score_columns
    if group[1:] and not is_told and reading.kind == LOGITS and question.name(group[0]).kind is None:
        predicted = columns.named(question.free, names.PREDICTED)
        choices = Column("", lambda: columns.matrix(group, "values").argmax(axis=1))
        if (
            predicted
            and are_numbers
            and classes == positions
            and columns.agreement(choices, predicted[0]) < 0.8
        ):
            return  # They are features: the model's predictions do not follow from them.
        is_spare = seen and are_numbers and not is_integer(classes[0]) and positions[-1] not in seen
        reading = reading.doubted(f"No label refers to {classes[-1]!r}, which may be no class.", is_spare)

    by_position, named = replace(reading, by_position=True), list(map(Classes(classes).__contains__, seen))
    can_count, declared = set(seen) <= set(positions) and not hints.classes, question.sheet.class_names
    if classes == positions or not seen or not are_numbers:
        yield reading
    elif not any(named) and not all(map(is_integer, classes)):
        yield by_position.warned(
            "The labels are numbers and the columns are names, so the columns count from 0 in this order: "
            f"{shortlist(classes)}. For another order, pass --classes.",
            group[1:] and not is_told,
        )
    elif can_count and declared and question.label and columns.is_numeric(question.label):
        # A run's labels count its `class_names`, whereas scikit-learn's `classes` are the labels.
        are_folders = names.key(declared.name) == "classnames" and not columns.is_numeric(declared)
        yield reading if all(named) and not are_folders else by_position
    elif can_count and not all(named) and (classes == numbers(len(classes), 1) or hints.score_columns):
        yield replace(reading, classes=positions)
    elif can_count and classes == numbers(len(classes), 1) != question.known_classes:
        for each in (positions, classes):
            yield replace(reading, classes=each).doubted("The labels could count from 0 or from 1.")
    else:
        yield reading


def declared_classes(question: Question) -> list[str]:
    with contextlib.suppress(Pickled):  # Only labels that are names need them, and those ask for --classes.
        return question.sheet.class_names.texts().tolist() if question.sheet.class_names else []
    return []


def _with_classes(question: Question, reading: Reading) -> Reading:
    """Names the class of each column: by --classes, else as the sheet does, else as the other rows did."""
    group, hints, known = reading.scores, question.hints, list(question.known_classes)
    own, positions = declared_classes(question), numbers(sum(map(columns.width, group)))
    if group[1:] and question.sheet.has_names:
        own = [question.name(column).rest or column.name for column in group]
        if len(set(own)) < len(own) and not hints.score_columns:
            repeated = next(text for text in own if own.count(text) > 1)
            raise UserError(f"More than one column stands for the class {repeated!r}. Keep one of them.")
        own = (
            positions
            if len(set(own)) < len(own) or (hints.score_columns and set(own) == set(positions))
            else own
        )
    # Columns that have the wanted names keep them; any others take them in order.
    wanted = list(hints.classes or (known if len(known) == len(group) else []))
    if not all(map(is_integer, wanted)) and (order := Classes(own).order_of(wanted)):
        picked = (
            [group[i] for i in order]
            if group[1:]
            else [Column(group[0].name, lambda: group[0].values[:, order])]
        )
        return replace(reading, scores=picked, classes=wanted)
    if len(known) == len(positions) and own in ([], positions, numbers(len(own), 1)) and own != known:
        own = positions if own and all(map(is_integer, question.seen)) else known
    classes = list(hints.classes or own or positions)
    if len(classes) != len(positions):
        raise UserError(
            f"It has scores for {len(positions)} classes, but {len(classes)} class names. Give one name a "
            "column with --classes, or choose the columns with --score-columns."
        )
    return replace(reading, classes=classes)
