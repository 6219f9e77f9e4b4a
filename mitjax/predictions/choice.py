"""The one choice: list the readings that names and values allow, and use the only one or refuse."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.predictions import columns, kinds, names, values
from mitjax.predictions.columns import Group
from mitjax.predictions.kinds import LOGITS, PROBABILITIES
from mitjax.predictions.question import Hints, Question, Reading, as_flag
from mitjax.predictions.readings import (
    PIPELINE_NOTE,
    every_class,
    first_of_ranked,
    one_score,
    pipeline_label,
    tells_mistakes,
)
from mitjax.predictions.sheet import Column
from mitjax.text import shortlist

_MOST_SHOWN = 8
# How sure it is that a group holds scores. The first rank that gives a reading hides the others.
_PROVEN = 0  # every class's score, as the sums, the labels or the name `logit` show
_NAMED = 1  # columns with the name of a score, or with bare numbers as names
_OTHER = 2  # any other columns of fractions


def choose_reading(question: Question) -> Reading:
    sheet, hints = question.sheet, question.hints
    if not sheet.has_names and not sheet.is_table:  # A bare array has no columns to name.
        question = replace(question, hints=Hints(hints.kind, hints.classes, positive=hints.positive))
    if not (hints.score_columns or hints.is_single) and (first := first_of_ranked(question)):
        score, prediction = (column.name for column in first)
        question = replace(
            question, hints=replace(hints, score_columns=[score], prediction_column=prediction)
        )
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
    for label, doubt, warning in _label_columns(question):
        found += [each.doubted(doubt).warned(warning) for each in _likeliest(replace(question, label=label))]
    return found


def _likeliest(question: Question) -> list[Reading]:
    """The readings of the likeliest groups of scores. Beside doubtful ones, the next sure ones are listed."""
    found: list[Reading] = []
    for groups in _score_groups(question):
        readings = [reading for group in groups if group for reading in _of_group(question, group)]
        readings = [_unless_a_feature(question, reading) for reading in readings]
        # A confidence beside the predicted label outranks other single scores, but not every class's.
        if tops := [r for r in readings if r.prediction and question.name(r.scores[0]).is_top]:
            full = [r for r in readings if r.classes and r.positive is None]
            others = [r for r in readings if any(not top.doubts and _gives_way(r, top) for top in tops)]
            spare = [r for r in others if all(r.scores != top.scores for top in tops)]
            readings = full or [r for r in readings if r not in spare]
        is_first = not found
        for reading in readings:
            if reading not in found and (is_first or not reading.doubts):
                found.append(reading)
        if any(not reading.doubts for reading in found):
            break
    # If none has the right classes, carrying one out will say what is wrong with it.
    fitting = [reading for reading in found if _has_the_classes(question, reading)]
    return [_beside_larger(question, reading, found) for reading in fitting] or found


def _unless_a_feature(question: Question, reading: Reading) -> Reading:
    """A column that is named as a confidence may be an annotator's or a sensor's."""
    if reading.prediction is None or question.hints.score_columns or tells_mistakes(reading):
        return reading
    doubt = f"{reading.scores[0].name!r} is hardly lower in the wrong rows, so it may not be the model's."
    has_rivals = any(
        column not in reading.scores and columns.is_measured(column) for column in _usable(question)
    )
    return reading.doubted(doubt) if has_rivals else reading.warned(doubt)


def _gives_way(reading: Reading, top: Reading) -> bool:
    """A score that contradicts the confidence stays its rival, unless it is doubtful itself."""
    score, confidence = (kinds.as_fractions(columns.matrix(each.scores))[:, 0] for each in (reading, top))
    score = (1 + np.tanh(score / 2)) / 2 if reading.kind == LOGITS else score
    implied = score if reading.prediction else np.maximum(score, 1 - score)
    return bool(reading.doubts or np.median(np.abs(implied - confidence)) < 0.01)


def _of_group(question: Question, group: Group) -> Iterator[Reading]:
    scores, hints, label = columns.matrix(group), question.hints, question.label
    if label is not None:
        checks.check_shapes((len(group[0]), scores.shape[1]), (len(label),), min_columns=1)
    if hints.is_single and scores.shape[1] > 1:
        raise UserError("--positive and --prediction-column explain one column of scores. Leave them out.")
    if group == _lone_log_probability(question):
        return
    kind, reason = kinds.likely_kind(scores, question.name(group[0]).kind)
    possible = kinds.possible_kinds(scores)
    if hints.kind:
        kind, reason = hints.kind, "as asked"
    elif kind is None and question.known_kind == PROBABILITIES and PROBABILITIES in possible:
        kind, reason = PROBABILITIES, "like the model's other scores"
    complete = one_score if scores.shape[1] == 1 else every_class
    for each in [kind] if kind else possible:
        scale = kinds.scale_of(scores) if each == PROBABILITIES else 1
        reading = Reading(group, label, each, reason, scale=scale).doubted(
            f"The scores {reason}.", when=kind is None
        )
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
    if logs := _lone_log_probability(question):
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


class _Label(NamedTuple):
    column: Column | None
    doubt: str = ""
    warning: str = ""


def _label_columns(question: Question) -> list[_Label]:
    sheet, hints = question.sheet, question.hints
    if question.label is not None:
        return [_Label(question.label)]
    if hints.label_column is not None:
        return [_Label(columns.find(sheet, hints.label_column, "label column"))]
    if hints.prediction_column is not None:
        predicted = [columns.find(sheet, hints.prediction_column, "prediction column")]
    else:
        predicted = columns.named(question.free, names.PREDICTED) or pipeline_label(sheet)
    scores = [columns.find(sheet, name, "score column") for name in hints.score_columns or ()]
    free = [column for column in question.free if column not in predicted + scores]
    if sheet.has_names:
        found = columns.named(free, *names.LABEL_RANKS) or _fractional_labels(free)
        if len(found) == 1 and predicted and _is_a_feature(found[0], question, free, predicted[0]):
            found = []
    else:
        found = [column for column in free if question.free[1:] and not columns.is_measured(column)]
    return [_Label(column) for column in found] or _unnamed_labels(question, free, predicted)


def _fractional_labels(free: Group) -> Group:
    """Classes such as 1.5 or 25%, each of which has a column of scores."""
    return [c for c in free if names.key(c.name) in names.LABELS and len(c.categories[0]) < len(free)]


def _is_a_feature(label: Column, question: Question, free: Group, predicted: Column) -> bool:
    """Whether a column called `class` or `y` lacks the predictions' classes, while another has them."""
    if not question.sheet.is_table or names.key(label.name) in names.LABEL_RANKS[0]:
        return False
    best = columns.like(predicted, free)[:1]
    is_unlike = not columns.agreement(label, predicted) and columns.width(label) == 1
    return best not in ([], [label]) and (is_unlike or best[0] is _pycarets_target(question, predicted))


def _pycarets_target(question: Question, predicted: Column) -> Column | None:
    every = question.sheet.columns
    return every[every.index(predicted) - 1] if predicted.name in ("Label", "prediction_label") else None


def _unnamed_labels(question: Question, free: Group, predicted: Group) -> list[_Label]:
    """Where no other column is named as the true label, it may be one that resembles the predictions."""
    sheet, hints = question.sheet, question.hints
    alike = columns.like(predicted[0], free) if predicted and sheet.is_table else []
    if alike and (target := _pycarets_target(question, predicted[0])) and target in alike:
        warning = f"{target.name!r} was taken as the label. If it is not, pass --label-column."
        return [_Label(target, warning=warning)]
    found = [_Label(column, "No column is named as the true label.") for column in alike]
    if hints.prediction_column is None and predicted and predicted == pipeline_label(sheet):
        # A pipeline names its classes, so `score,label` with numbers and nothing else is a score of two.
        is_sure = not alike and (hints.classes or columns.is_numeric(predicted[0]))
        found.append(_Label(predicted[0], "" if is_sure else PIPELINE_NOTE, PIPELINE_NOTE))
    if found:
        return found
    if len(sheet.columns) == 1:
        columns.width(sheet.columns[0])  # Reads the lone array, for a fault in it comes first.
    flag = "--val-labels" if question.known_kind else "--labels"
    if not sheet.has_names:
        raise UserError(f"It has no labels. Give them with {flag}.")
    raise UserError(
        f"It has no labels under a known name. Its columns are {shortlist([c.name for c in sheet.columns])}. "
        f"Name them with --label-column and --score-columns, or give the labels with {flag}."
    )


def _score_groups(question: Question) -> list[list[Group]]:
    """The groups of each rank, with the surest rank first."""
    sheet, hints, free = question.sheet, question.hints, question.free
    if hints.score_columns:
        return [[[columns.find(sheet, name, "score column") for name in hints.score_columns]]]
    if not sheet.has_names or (len(sheet.columns) == 1 and not sheet.is_table):
        every = list(filter(columns.is_numeric, free)) or free
        measured = list(filter(columns.is_measured, every))
        # One column of whole numbers may be the labels or an index.
        return [[every, measured] if len(measured) == len(every) - 1 else [every]]
    if hints.classes and (listed := names.Classes(c.name for c in free).order_of(hints.classes)):
        return [[[free[index] for index in listed]]]
    ranks = _ranked(question, _usable(question))
    if hints.is_single:
        return [[group for group in rank if len(group) == columns.width(group[0]) == 1] for rank in ranks]
    return ranks


def _usable(question: Question) -> Group:
    """The columns of numbers that have no other role. An array counts only under the name of a score."""
    free = [c for c in question.free if question.sheet.is_table or question.name(c).kind is not None]
    taken = columns.named(free, names.LABELS | names.PREDICTED | {"correct"})
    taken += columns.ids(question.sheet, question.hints.id_column) + _lone_log_probability(question)
    return [c for c in free if question.names_a_class(c) or (c not in taken and columns.is_numeric(c))]


def _lone_log_probability(question: Question) -> Group:
    """Several such columns are logits. One alone is neither a logit nor a probability."""
    found = [column for column in question.free if question.name(column).is_log_probability]
    is_lone = len(found) == 1 and columns.width(found[0]) == 1 and not question.hints.kind
    return found if is_lone and columns.is_numeric(found[0]) and not (found[0].sample > 1e-3).any() else []


def _ranked(question: Question, usable: Group) -> list[list[Group]]:
    name, wanted = question.name, question.hints.kind or question.known_kind or LOGITS
    singles = [column for column in usable if columns.width(column) == 1]
    arrays = [[column] for column in usable if columns.width(column) > 1 and name(column).is_plain]
    ranks: list[list[Group]] = [arrays, [], []]

    families: dict[str, Group] = defaultdict(list)
    for column in singles:
        if name(column).rest:
            families[name(column).stem].append(column)
    for family in families.values():
        rank, groups = _of_family(question, family)
        if rank == _PROVEN and _may_be_features(question, groups[0], singles):
            rank = _OTHER
        ranks[rank] += groups
    # Where one model's scores are there in several forms, one form stands for all.
    typed = [group for group in ranks[_PROVEN] if name(group[0]).kind]
    ranks[_PROVEN] = [group for group in typed if name(group[0]).kind == wanted] or typed or ranks[_PROVEN]

    singles = [
        c
        for c in singles
        if question.names_a_class(c) or names.NOT_SCORES.isdisjoint(names.words(c.name)[-1:])
    ]
    measured = list(filter(columns.is_measured, singles))
    bounded = list(filter(_lies_in_unit_range, measured))
    plain = [column for column in singles if name(column).is_plain]
    plain = [column for column in plain if name(column).kind == wanted] or plain
    # `churn_probability` is a score, and `credit_score` is not.
    qualified = [column for column in singles if name(column).rest and name(column).kind == LOGITS]
    qualified += [column for column in bounded if name(column).rest and name(column).kind == PROBABILITIES]
    ranks[_NAMED] += [[column] for column in plain + qualified]
    ranks[_OTHER] += [[column] for column in (measured if len(singles) == 1 else bounded)]
    return ranks


def _may_be_features(question: Question, group: Group, others: Group) -> bool:
    """Shares such as `sand, silt, clay` sum to 1 too. A column named as a probability outranks them."""
    first = question.name(group[0])
    if first.kind is not None or (not first.stem and any(map(question.names_a_class, group))):
        return False
    scores = columns.matrix(group)
    derived = np.column_stack([scores, scores.max(axis=1)])
    return any(
        np.median(np.abs(derived - columns.matrix([column])), axis=0).min() > 0.01
        for column in others
        if question.name(column).is_plain and question.name(column).kind == PROBABILITIES
    )


def _of_family(question: Question, family: Group) -> tuple[int, list[Group]]:
    """The rank and the groups among columns with one stem, such as `p_cat, p_dog` or `cat, dog, age`."""
    stem, kind = question.name(family[0]).stem, question.name(family[0]).kind
    numbered = [column for column in family if names.is_integer(question.name(column).rest)]
    labelled = [column for column in family if question.names_a_class(column) and column not in numbered]
    if len(numbered) > 1 and len(labelled) < 2:
        family = sorted(numbered, key=lambda column: int(question.name(column).rest))
    known = {*numbered, *labelled}
    likely = [column for column in family if stem or column in known or columns.is_measured(column)]

    subsets = [family, likely, list(filter(_lies_in_unit_range, family)), labelled]
    best = max(subsets, key=_share_summing_to_one)
    is_one_hot = (stem or not labelled) and not kind and not any(map(columns.fractions, best))
    if _share_summing_to_one(best) > 0.5 and not is_one_hot:
        return _PROVEN, [best]
    if len(labelled) > 1 and not (
        stem and is_one_hot
    ):  # A bare name that no label has may be a rare class, or no class at all.
        return _PROVEN, [likely] if stem or likely == labelled else [labelled, likely]
    if len(likely) < 2:
        return _OTHER, []
    if kind == LOGITS:
        return _PROVEN, [likely]
    return _NAMED if kind is not None or (not stem and len(numbered) > 1) else _OTHER, [likely]


def _share_summing_to_one(group: Group) -> float:
    return kinds.share_of_probabilities(columns.matrix(group)) if len(group) > 1 else 0


def _lies_in_unit_range(column: Column) -> bool:
    return kinds.in_range(columns.matrix([column])).mean() > 0.9
