"""The one decision: list the readings that names and values allow, and use the only one or refuse."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.predictions.meaning import columns, kinds, names, values
from mitjax.predictions.meaning.candidates import label_columns, lone_log_probability, score_groups
from mitjax.predictions.meaning.columns import Group
from mitjax.predictions.meaning.every_class import every_class
from mitjax.predictions.meaning.hints import LOGITS, PROBABILITIES, Hints, as_flag
from mitjax.predictions.meaning.one_score import PIPELINE_NOTE, one_score, pipeline_label
from mitjax.predictions.meaning.reading import Question, Reading
from mitjax.text import shortlist

_MOST_SHOWN = 8


def decide(question: Question) -> Reading:
    sheet, hints = question.sheet, question.hints
    if not sheet.has_names and not sheet.is_table:  # A bare array has no columns to name.
        question = replace(question, hints=Hints(hints.kind, hints.classes, positive=hints.positive))
    readings = _readings(question)
    if not readings:
        raise UserError(_why_none(question))
    if len(readings) == 1 and not readings[0].doubts:
        return readings[0]
    if all(reading.scores == readings[0].scores for reading in readings):
        values.numbers_in(readings[0].scores, sheet)  # A faulty cell may be the cause, so it comes first.
    lines = list(dict.fromkeys(doubt for reading in readings for doubt in reading.doubts))[:3]
    lines.append("Names and values do not settle how to read it. If a reading is right, add its flags:")
    for reading in readings[:_MOST_SHOWN]:
        lines += [f"  As {reading}:", f"    {_flags(question, reading)}"]
    raise UserError("\n".join(lines))


def _readings(question: Question) -> list[Reading]:
    found = []
    for label, doubt, warning in label_columns(question):
        found += [each.doubted(doubt).warned(warning) for each in _likeliest(replace(question, label=label))]
    return found


def _likeliest(question: Question) -> list[Reading]:
    """The readings of the likeliest groups of scores. Beside doubtful ones, the next sure ones are listed."""
    found: list[Reading] = []
    for groups in score_groups(question):
        readings = [reading for group in groups if group for reading in _of_group(question, group)]
        # A confidence beside the predicted label outranks other single scores, but not every class's.
        if tops := [r.scores for r in readings if r.prediction and question.name(r.scores[0]).is_top]:
            full = [r for r in readings if r.classes and r.positive is None]
            readings = full or [r for r in readings if r.scores in tops]
        is_first = not found
        for reading in readings:
            if reading not in found and (is_first or not reading.doubts):
                found.append(reading)
        if any(not reading.doubts for reading in found):
            break
    # If none has the right classes, carrying one out will say what is wrong with it.
    fitting = [reading for reading in found if _has_the_classes(question, reading)]
    return [_beside_larger(question, reading, found) for reading in fitting] or found


def _of_group(question: Question, group: Group) -> Iterator[Reading]:
    scores, hints, label = columns.matrix(group), question.hints, question.label
    if label is not None:
        checks.check_shapes((len(group[0]), scores.shape[1]), (len(label),), min_columns=1)
    if hints.is_single and scores.shape[1] > 1:
        raise UserError("--positive and --prediction-column explain one column of scores. Leave them out.")
    if group == lone_log_probability(question):
        return
    kind, reason = kinds.likely_kind(scores, question.name(group[0]).kind)
    possible = kinds.possible_kinds(scores)
    if hints.kind:
        kind, reason = hints.kind, "as asked"
    elif kind is None and question.known_kind == PROBABILITIES and PROBABILITIES in possible:
        kind, reason = PROBABILITIES, "like the model's other scores"
    complete = one_score if scores.shape[1] == 1 else every_class
    for each in [kind] if kind else possible:
        reading = Reading(group, label, each, reason).doubted(f"The scores {reason}.", when=kind is None)
        yield from complete(question, reading)


def _has_the_classes(question: Question, reading: Reading) -> bool:
    if question.known_classes:
        return len(reading.classes) == len(question.known_classes)
    known = names.Classes(reading.label_values)
    unknown = sum(count for label, count in question.seen.items() if label not in known)
    return reading.prediction is not None or unknown <= 0.1 * question.seen.total()


def _beside_larger(question: Question, reading: Reading, rivals: list[Reading]) -> Reading:
    """Logits that leave out a column of a rival reading may leave out a class."""
    if reading.kind != LOGITS or len(reading.scores) == 1 or not question.sheet.has_names:
        return reading
    larger = [rival.scores for rival in rivals if set(reading.scores) < set(rival.scores)]
    spare = [column.name for group in larger for column in group if column not in reading.scores]
    return reading.doubted(f"It is open whether these are classes: {shortlist(spare)}.", when=bool(spare))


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
            if found == [reading] and not found[0].doubts:
                flags = fewer
    return " ".join(as_flag(keyword, value) for keyword, value in flags.items())


def _why_none(question: Question) -> str:
    sheet = question.sheet
    if question.label is None and question.hints.label_column is None and pipeline_label(sheet):
        return PIPELINE_NOTE
    if logs := lone_log_probability(question):
        return (
            f"{logs[0].name!r} is one log-probability, which is no logit. Save its exponential in its place."
        )
    needed = (
        "Calibration needs a score for each class, one score for two classes, or a confidence beside "
        "--prediction-column. Predicted labels alone say nothing of it."
    )
    if not sheet.has_names or question.hints.score_columns:
        return f"It has one column of scores, but not two classes. {needed}"
    listed = shortlist([column.name for column in sheet.columns])
    return f"It has no scores under a known name: {listed}. Name them with --score-columns. {needed}"
