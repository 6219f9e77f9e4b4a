"""Where new scores stand for a fitted calibrator, and what they mean.

Its record and the columns' names decide. Values can get a file refused, but never change how a row is read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mitjax.errors import UserError, unknown
from mitjax.predictions import columns, kinds, names, values
from mitjax.predictions.columns import Group
from mitjax.predictions.kinds import LOGITS, PROBABILITIES
from mitjax.predictions.question import Hints, Question, Reading
from mitjax.predictions.readings import places_by_name, with_classes
from mitjax.predictions.sheet import Column, Sheet
from mitjax.text import shortlist

ONLY_TOP = (
    "It holds only the top label's confidence, and a calibrator needs every class's score. Save all logits "
    "or, if the column is the score of one of two classes, pass --positive."
)
_FEW_ROWS = 8


class ScoreFormat(NamedTuple):
    """The scores that a calibrator takes.

    Attributes:
        zero: What a probability of 0 counted as in the fit.
        lone_class: If it was fitted on one score for two classes, the class of that score.
        scale: What a lone probability is divided by: 1 or 100. None if that was not recorded.
        columns: The names under which the scores stood, in the classes' order.
    """

    kind: str
    num_classes: int
    class_names: Sequence[str] | None
    zero: float
    lone_class: str | None = None
    scale: int | None = 1
    columns: Sequence[str] | None = None

    @property
    def classes(self) -> list[str]:
        return list(self.class_names or names.numbers(self.num_classes))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape == (self.num_classes,) and self.lone_class is None:
            raise UserError(
                f"The scores have the shape {shape}, which may be one row or a score for each of "
                f"{shape[0]} rows. Give (rows, {shape[0]}): for one row, scores[None]."
            )


def reading_of(sheet: Sheet, hints: Hints, expected: ScoreFormat) -> Reading:
    if hints.prediction_column is not None:
        raise UserError(ONLY_TOP)
    question = Question(sheet, hints, expected.classes)
    recorded = [] if hints.score_columns else _recorded(question, expected)
    group = recorded or _by_name(question, expected)
    if not sheet.is_table and hints.positive is None:
        expected.check_shape(group[0].values.shape)
    reading = Reading(group, None, expected.kind, "as the calibrator was fitted", scale=expected.scale or 1)
    if sum(map(columns.width, group)) == 1:
        reading = _of_one_class(question, reading, expected, is_recorded=bool(recorded))
    elif recorded[1:] and not hints.classes:
        reading = replace(reading, classes=expected.classes)
    else:
        reading = with_classes(question, reading)
    _check_kind(question, reading, is_recorded=bool(recorded))
    return reading


def _recorded(question: Question, expected: ScoreFormat) -> Group:
    """The columns of the fit, if all are there, and no further logit that would be another class."""
    sheet, wanted = question.sheet, expected.columns or []
    for spell in (str, names.key):
        found = [[c for c in sheet.columns if spell(c.name) == spell(name)] for name in wanted]
        if sheet.has_names and found and all(len(each) == 1 for each in found):
            group = [each[0] for each in found]
            stem = question.name(group[0]).stem
            others = [c for c in sheet.columns if c not in group and question.name(c).stem == stem]
            return [] if group[1:] and stem and others and expected.kind == LOGITS else group
    return []


def _by_name(question: Question, expected: ScoreFormat) -> Group:
    sheet, hints = question.sheet, question.hints
    if hints.score_columns and (sheet.has_names or sheet.is_table):
        return [columns.find(sheet, name, "score column") for name in hints.score_columns]
    if len(sheet.columns) == 1:
        return sheet.columns
    if not sheet.has_names:
        return _without_header(sheet, 1 if expected.lone_class or hints.positive else expected.num_classes)
    for groups in _ranked(question, expected):
        groups = [group for group in groups if question.name(group[0]).kind == expected.kind] or groups
        fitting = [group for group in groups if sum(map(columns.width, group)) in (1, expected.num_classes)]
        if len(groups := fitting or groups) == 1:
            return groups[0]
        if groups:
            break
    raise UserError(
        f"Its names do not settle which of {shortlist([column.name for column in sheet.columns])} hold the "
        "scores. Name those with --score-columns."
    )


def _without_header(sheet: Sheet, count: int) -> Group:
    """Labels, ids and an index have no fractions. So if just enough columns have any, they are the scores."""
    if len(sheet.columns) <= count:
        return sheet.columns
    measured = list(filter(_has_fractions, sheet.columns))
    if len(measured) < count:
        raise UserError(
            f"It has {len(sheet.columns)} columns without names, of which {count} are expected to hold "
            "scores. Number those with --score-columns, from 1."
        )
    return measured


def _ranked(question: Question, expected: ScoreFormat) -> list[list[Group]]:
    """The groups that may hold the scores, from the likeliest."""
    sheet, hints, name = question.sheet, question.hints, question.name
    ids = columns.ids(sheet, hints.id_column)

    def is_free(column: Column) -> bool:
        is_label = names.key(column.name) in names.LABELS or column.name == hints.label_column
        is_aside = not names.NOT_SCORES.isdisjoint(names.words(column.name)[-1:])
        is_taken = is_label or is_aside or column in ids or names.is_index(column.name)
        return question.names_a_class(column) or not is_taken

    free = [c for c in sheet.columns if (sheet.is_table or name(c).kind is not None) and is_free(c)]
    arrays = [[column] for column in free if columns.width(column) > 1]
    singles = [column for column in free if columns.width(column) == 1]
    singles = [c for c in singles if names.key(c.name) not in names.PREDICTED] or singles
    families: dict[str, Group] = defaultdict(list)
    for column in singles:
        if name(column).rest and not column.name.startswith("in_set_"):
            families[name(column).stem].append(column)
    groups = [group for each in families.values() if (group := _of_family(question, each, expected))[1:]]
    named = arrays + [group for group in groups if name(group[0]).kind is not None]
    bare = [group for group in groups if group not in named]
    lone = [[c] for c in singles if name(c).is_plain or name(c).kind or question.names_a_class(c)]
    lone = [each for each in lone if not any(each[0] in group for group in groups)]
    return [named, *([lone, bare] if expected.lone_class else [bare, lone]), [[c] for c in singles]]


def _of_family(question: Question, family: Group, expected: ScoreFormat) -> Group:
    """Of columns with one stem. Probabilities show by their sum that a class is missing; logits do not."""
    labelled = [column for column in family if question.names_a_class(column)]
    numbered = [column for column in family if names.is_integer(question.name(column).rest)]
    if len(numbered) >= max(2, len(labelled)):
        return sorted(numbered, key=lambda column: int(question.name(column).rest))
    if len(labelled) == expected.num_classes:
        return [c for c in family if c in labelled or (expected.kind == LOGITS and _has_fractions(c))]
    may_count = expected.kind == PROBABILITIES and len(family) == expected.num_classes
    return family if labelled[1:] or may_count or question.name(family[0]).kind is not None else []


def _has_fractions(column: Column) -> bool:
    return column.values.dtype.kind == "f" and bool(np.any(column.values > np.floor(column.values)))


def _of_one_class(question: Question, reading: Reading, expected: ScoreFormat, is_recorded: bool) -> Reading:
    hints, name, pair = question.hints, question.name(reading.scores[0]), question.listed_classes
    predicted = [c for c in question.sheet.columns if names.key(c.name) in names.PREDICTED]
    has_prediction = bool(set(predicted) - set(reading.scores)) and not name.rest
    may_be_top = name.is_top and has_prediction if expected.lone_class else name.is_top or has_prediction
    if may_be_top and not (is_recorded or hints.positive):
        raise UserError(ONLY_TOP)
    if len(pair) != 2:
        raise UserError(f"It has one score a row where {len(pair)} are expected. Give every class's score.")
    if name.is_log_probability and not (is_recorded or hints.kind):
        raise UserError("It has one log-probability, which is no logit. Save its exponential in its place.")
    classes, natural = names.Classes(pair), names.no_and_yes(pair)
    if hints.positive is not None:
        if not (places := classes.indices([hints.positive])):
            raise unknown("class", hints.positive, pair)
    else:
        usual = pair[1] if hints.classes else expected.lone_class or (natural[1] if natural else "")
        places = set() if is_recorded else places_by_name(name.rest, pair, is_ordered=True)
        places = places or classes.indices([usual])
    if len(places) != 1:
        raise UserError(
            f"Its names do not settle whose score it holds, of {shortlist(pair)}. Say so with --positive."
        )
    if expected.scale is None and expected.kind == PROBABILITIES:
        reading = replace(reading, reason="from 0 to 1: this older calibrator does not record percentages")
    return replace(reading, classes=pair, positive=pair[places.pop()])


def _check_kind(question: Question, reading: Reading, is_recorded: bool) -> None:
    found = question.hints.kind or (None if is_recorded else question.name(reading.scores[0]).kind)
    if not found and reading.positive is None:
        scores = values.numbers_in(reading.scores, question.sheet)
        if reading.kind == LOGITS and _are_surely_probabilities(scores):
            found = PROBABILITIES
        elif reading.kind == PROBABILITIES and np.mean(scores.min(axis=1) < -0.01) > 0.5:
            found = LOGITS
    if found and found != reading.kind:
        raise UserError(
            f"It holds {found}, where {reading.kind} are expected. Give the model's {reading.kind} or, if "
            f"these are, pass --kind {reading.kind}."
        )


def _are_surely_probabilities(scores: np.ndarray) -> bool:
    """A few rounded logits can sum to 1 by chance. Many cannot, and nor can those with many digits."""
    if not kinds.probability_rows(fractions := kinds.by_their_sums(scores)).all():
        return False
    has_digits = np.abs(fractions - fractions.round(4)).max(axis=1) > 1e-6
    is_exact = np.abs(fractions.sum(axis=1, dtype=np.float64) - 1) < 1e-6
    return bool((has_digits & is_exact).any()) or len(np.unique(scores[:1000], axis=0)) > _FEW_ROWS
