"""The one decision: list the readings that names and values allow, and use the only one or refuse."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.formats.cells.sheet import Column
from mitjax.formats.meaning import columns, kinds, names
from mitjax.formats.meaning.every_class import every_class
from mitjax.formats.meaning.hints import LOGITS, PROBABILITIES, Hints, as_flag
from mitjax.formats.meaning.one_score import is_prediction, one_score
from mitjax.formats.meaning.reading import Question, Reading
from mitjax.text import shortlist

_MOST_SHOWN = 8


def decide(question: Question) -> Reading:
    if not question.sheet.has_names and not question.sheet.is_table:  # A bare array has no columns to name.
        hints = question.hints
        question = replace(question, hints=Hints(hints.kind, hints.classes, positive=hints.positive))
    readings = _readings(question)
    if len(readings) == 1 and not readings[0].doubts:
        return readings[0]
    if not readings and not question.sheet.has_names:
        raise UserError(
            "It has one column of scores, but more than two classes. Save a score for each class: predicted "
            "labels alone say nothing of calibration."
        )
    if not readings:
        raise UserError(
            f"It has no scores under a known name: {shortlist([c.name for c in question.sheet.columns])}. "
            "Name them with --score-columns. They must be a score for each class, one score for two classes, "
            "or a confidence beside --prediction-column. Predicted labels alone say nothing of calibration."
        )
    lines = list(dict.fromkeys(doubt for reading in readings for doubt in reading.doubts))[:3]
    lines.append("Names and values do not settle how to read it. If a reading is right, add its flags:")
    for reading in readings[:_MOST_SHOWN]:
        lines += [f"  As {reading}:", f"    {_flags(question, reading)}"]
    raise UserError("\n".join(lines))


def _flags(question: Question, reading: Reading) -> str:
    """The flags that spell a reading out, less each one that a trial shows to be needless."""
    flags: dict[str, Any] = {
        "score_columns": [column.name for column in reading.scores],
        "classes": reading.classes if reading.classes and reading.positive is None else None,
        "kind": reading.kind,
        "label_column": reading.label.name if reading.label in question.sheet.columns else None,
        "prediction_column": None if reading.prediction is None else reading.prediction.name,
        "positive": reading.positive,
    }
    flags = {keyword: value for keyword, value in flags.items() if value is not None}
    for keyword in list(flags):
        fewer = {other: value for other, value in flags.items() if other != keyword}
        with contextlib.suppress(UserError):
            found = _readings(replace(question, hints=replace(question.hints, **fewer)))
            flags = fewer if found == [reading] and not found[0].doubts else flags
    return " ".join(map(as_flag, flags, flags.values()))


def _readings(question: Question) -> list[Reading]:
    return [
        reading.doubted(doubt).warned(warning)
        for label, doubt, warning in _labels(question)
        for reading in _with_label(replace(question, label=label))
    ]


def _labels(question: Question) -> list[tuple[Column | None, str, str]]:
    """Each column that may hold the true labels, with a doubt and a warning about it."""
    sheet, hints = question.sheet, question.hints
    if question.label is not None or not question.needs_label:
        return [(question.label, "", "")]
    if hints.label_column is not None:
        return [(columns.find(sheet, hints.label_column, "label column"), "", "")]
    flagged = [name for name in (hints.prediction_column, *(hints.score_columns or ())) if name is not None]
    taken = [columns.find(sheet, name, "column") for name in flagged]
    free = [column for column in question.free if column not in taken]
    found = columns.named(free, *names.LABEL_RANKS)
    if not sheet.has_names and len(free) > 1:
        found = [column for column in free if columns.fractions(column) < 0.05]

    # Pipelines and PyCaret 2 call their prediction `label`. The true label then has any other name.
    outputs = [column for column in found if sheet.is_table and is_prediction(column, sheet)]
    if others := columns.named([column for column in free if column not in outputs], *names.LABEL_RANKS):
        return [(column, "", "") for column in others]
    predicted = outputs or columns.named(free, names.PREDICTED)
    predicted = predicted if hints.prediction_column is None else taken
    alike = columns.like(predicted[0], free)[:_MOST_SHOWN] if predicted and sheet.is_table else []
    is_pycaret = alike and predicted[0].name in ("Label", "prediction_label")
    if is_pycaret and sheet.columns.index(alike[0]) + 1 == sheet.columns.index(predicted[0]):
        return [
            (alike[0], "", f"{alike[0].name!r} was taken as the label. If it is not, pass --label-column.")
        ]
    if not found and not alike:
        len(sheet.columns[0]) if len(sheet.columns) == 1 else None  # A fault in the scores comes first.
        listed = (
            f"Its columns are {shortlist([c.name for c in sheet.columns])}. Name them with --label-column"
        )
        remedy = f"{listed} and --score-columns, or give" if sheet.has_names else "Give"
        flag = "--val-labels" if question.known_kind else "--labels"
        raise UserError(f"It has no labels under a known name. {remedy} the labels with {flag}.")
    note = "`label` looks like the model's prediction. If so, give the true labels with --labels."
    note, is_usual = note if outputs else "", hints.classes or all(map(columns.is_numeric, outputs))
    return [
        *((column, "No column is named as the true label.", "") for column in alike),
        *((column, "" if is_usual and not alike else note, note) for column in found),
    ]


def _with_label(question: Question) -> list[Reading]:
    """The readings of the likeliest groups of scores. Beside doubtful ones, the next sure ones are listed."""
    found: list[Reading] = []
    for groups in _groups(question):
        new = [each for group in groups if group for each in _of_group(question, group) if each not in found]
        new = [each for index, each in enumerate(new) if each not in new[:index]]
        # A confidence beside the predicted label outranks other single scores, but not every class's.
        if tops := [each.scores for each in new if each.prediction and question.name(each.scores[0]).is_top]:
            full = [each for each in new if each.classes and each.positive is None]
            new = full or [each for each in new if each.scores in tops]
        found += [each for each in new if not found or not each.doubts]
        if any(not each.doubts for each in found):
            break
    return [each for each in found if 0 < len(each.classes) == len(question.known_classes)] or found


def _groups(question: Question) -> Iterator[list[list[Column]]]:
    sheet, hints, free = question.sheet, question.hints, question.free
    if hints.score_columns:
        yield [[columns.find(sheet, name, "score column") for name in hints.score_columns]]
    elif not sheet.has_names or (len(sheet.columns) == 1 and not sheet.is_table):
        every = list(filter(columns.is_numeric, free)) or free
        measured = [column for column in every if columns.fractions(column) > 0.05]
        yield [every] if measured == every or len(measured) < len(every) - 1 else [every, measured]
    elif hints.classes and (listed := names.Classes(c.name for c in free).order_of(hints.classes)):
        yield [[free[index] for index in listed]]
    else:
        parsed = {column: question.name(column) for column in free}
        parsed = {column: name for column, name in parsed.items() if sheet.is_table or name.kind is not None}
        taken = columns.named(parsed, names.LABELS | names.PREDICTED | {"correct"}) + columns.ids(
            sheet, hints
        )
        usable = {
            column: name
            for column, name in parsed.items()
            if name.rest in question.classes or (column not in taken and columns.is_numeric(column))
        }
        for groups in columns.score_groups(usable, question.classes, hints.kind or question.known_kind):
            yield [each for each in groups if not hints.is_single or len(each) == columns.width(each[0]) == 1]


def _of_group(question: Question, group: list[Column]) -> Iterator[Reading]:
    scores, hints, label = columns.matrix(group), question.hints, question.label
    if label is not None:
        checks.check_shapes((len(group[0]), scores.shape[1]), (len(label),), min_columns=1)
    if hints.is_single and scores.shape[1] > 1:
        raise UserError("--positive and --prediction-column explain one column of scores. Leave them out.")
    kind, reason = kinds.likely_kind(scores, question.name(group[0]).kind)
    if hints.kind:
        kind, reason = hints.kind, "as asked"
    elif kind is None and question.known_kind == PROBABILITIES and kinds.share_of_probabilities(scores) > 0.5:
        kind, reason = PROBABILITIES, "like the model's other scores"
    possible = [PROBABILITIES, LOGITS] if kinds.share_of_probabilities(scores) > 0.5 else [LOGITS]
    options = [
        Reading(group, label, each, reason).doubted(f"The scores {reason}.", kind is None)
        for each in ([kind] if kind else possible)
    ]
    for option in options:
        yield from (one_score if scores.shape[1] == 1 else every_class)(question, option)
