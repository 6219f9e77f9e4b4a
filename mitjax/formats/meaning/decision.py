"""The one decision: list the readings that names and values allow, and use the only one or refuse."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError, unknown
from mitjax.formats.cells.opening import Pickled
from mitjax.formats.cells.sheet import Column, Sheet
from mitjax.formats.meaning import columns, kinds, names
from mitjax.formats.meaning.columns import Group
from mitjax.formats.meaning.hints import LOGITS, PROBABILITIES, Hints, as_flag
from mitjax.formats.meaning.names import Classes, is_integer, numbers
from mitjax.text import shortlist

_MOST_SHOWN = 8


class Known(NamedTuple):
    """What other rows of the same model have shown. It settles what a sheet leaves open."""

    classes: Sequence[str] = ()
    kind: str | None = None


class Question(NamedTuple):
    sheet: Sheet
    hints: Hints
    known: Known = Known()
    label: Column | None = None  # if the labels came in a file of their own
    needs_label: bool = True


@dataclasses.dataclass(frozen=True)
class Reading:
    scores: Group
    label: Column | None
    kind: str
    reason: str = dataclasses.field(compare=False)  # for the kind
    prediction: Column | None = None  # if set, the one score is the predicted class's
    positive: str | None = None  # if set, the one score is this class's
    classes: Sequence[str] = ()
    doubts: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # why it needs flags even if alone
    warnings: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    by_position: bool = False  # whether the labels count the classes from 0, or name them

    def doubted(self, doubt: str, if_so: object = True) -> "Reading":
        return replace(self, doubts=(*self.doubts, doubt)) if if_so else self

    def warned(self, warning: str) -> "Reading":
        return replace(self, warnings=(*self.warnings, warning))

    def __str__(self) -> str:
        whose = f"{len(self.classes)} classes" if self.positive is None else f"the class {self.positive!r}"
        places = {"scores": self.scores, "predicted labels": [self.prediction], "true labels": [self.label]}
        found = {role: [c.name for c in group if c is not None and c.name] for role, group in places.items()}
        where = "; ".join(f"{role} in {shortlist(each, 4)}" for role, each in found.items() if each)
        return (
            f"{self.kind} of {whose if self.prediction is None else 'the top label'}"
            + f" ({where})" * bool(where)
        )


def decide(question: Question) -> Reading:
    readings = _readings(question)
    if len(readings) == 1 and not readings[0].doubts:
        return readings[0]
    if not readings:
        raise UserError(
            f"It has no scores under a known name among {shortlist([c.name for c in question.sheet.columns])}. "
            "Name them with --score-columns. They must be a score for each class, one score for two classes, "
            "or a confidence beside --prediction-column. Predicted labels alone say nothing of calibration."
        )
    lines = list(dict.fromkeys(doubt for reading in readings for doubt in reading.doubts))[:3]
    lines.append(
        "If one of these readings is right, add its flags:" if readings[1:] else "Only if this is right:"
    )
    for reading in readings[:_MOST_SHOWN]:
        lines += [f"  As {reading}:", f"    {_flags(question, reading)}"]
    raise UserError("\n".join(lines))


def _flags(question: Question, reading: Reading) -> str:
    """The flags that spell a reading out, less each one that a trial shows to be needless."""
    is_full = reading.prediction is None and reading.positive is None
    flags: dict[str, Any] = {
        "score_columns": [column.name for column in reading.scores],
        "classes": reading.classes if is_full else None,
        "kind": reading.kind,
        "label_column": reading.label.name if reading.label in question.sheet.columns else None,
        "prediction_column": None if reading.prediction is None else reading.prediction.name,
        "positive": reading.positive,
    }
    flags = {keyword: value for keyword, value in flags.items() if value is not None}
    for keyword in list(flags):
        fewer = {other: value for other, value in flags.items() if other != keyword}
        with contextlib.suppress(UserError):
            found = _readings(question._replace(hints=replace(question.hints, **fewer)))
            flags = fewer if found == [reading] and not found[0].doubts else flags
    return " ".join(map(as_flag, flags, flags.values()))


def _readings(question: Question) -> list[Reading]:
    if not question.sheet.has_names and not question.sheet.is_table:  # A bare array has no columns to name.
        hints = question.hints
        question = question._replace(hints=Hints(hints.kind, hints.classes, positive=hints.positive))
    found = []
    for label, doubt, warning in _labels(question):
        for reading in _Search(question, label).readings():
            found.append((reading.warned(warning) if warning else reading).doubted(doubt, doubt))
    return found


def _labels(question: Question) -> list[tuple[Column | None, str, str]]:
    """Each column that may hold the true labels, with a doubt and a warning about it."""
    sheet, hints = question.sheet, question.hints
    if question.label is not None or not question.needs_label:
        return [(question.label, "", "")]
    if hints.label_column is not None:
        return [(columns.find(sheet, hints.label_column, "label column"), "", "")]
    flagged = [name for name in (hints.prediction_column, *(hints.score_columns or ())) if name is not None]
    taken = [columns.find(sheet, name, "column") for name in flagged]
    free = [column for column in columns.unindexed(sheet) if column not in taken]
    found = columns.named(free, *names.LABEL_RANKS)
    if not sheet.has_names and len(sheet.columns) > 1:
        found = [column for column in free if columns.fractions(column) < 0.05]

    # Pipelines and PyCaret 2 call their prediction `label`. The true label then has any other name.
    outputs = [c for c in found if sheet.is_table and names.key(c.name) == "label" and _is_output(c, sheet)]
    if others := columns.named([column for column in free if column not in outputs], *names.LABEL_RANKS):
        return [(column, "", "") for column in others]
    predicted = (
        taken[: hints.prediction_column is not None] or outputs or columns.named(free, names.PREDICTED)
    )
    rest = [
        c for c in free if sheet.is_table and predicted and c not in predicted + columns.ids(sheet, hints)
    ]
    agreement = {c: columns.agreement(c, predicted[0]) for c in rest if "fold" not in names.key(c.name)}
    alike = sorted(filter(agreement.get, agreement), key=lambda column: -agreement[column])[:_MOST_SHOWN]
    if alike and predicted[0].name in ("Label", "prediction_label"):  # PyCaret keeps it just before those.
        if sheet.columns.index(alike[0]) + 1 == sheet.columns.index(predicted[0]):
            return [
                (alike[0], "", f"{alike[0].name!r} was taken as the true label. If not, pass --label-column.")
            ]
    if not found + alike:
        raise UserError(
            f"Its columns or arrays are {shortlist([column.name for column in sheet.columns])}. Name them with "
            f"--label-column and --score-columns, or give the labels with {'--val-labels' if question.known.kind else '--labels'}."
            if sheet.has_names
            else f"It holds scores but no labels. Give them with {'--val-labels' if question.known.kind else '--labels'}."
        )
    note = "`label` looks like the model's prediction. If so, give the true labels with --labels." * len(
        outputs
    )
    is_usual = not alike and (hints.classes or all(map(columns.is_numeric, outputs)))
    return [(column, "No column is named as the true label.", "") for column in alike] + [
        (column, "" if is_usual else note, note) for column in found
    ]


def _is_output(label: Column, sheet: Sheet) -> bool:
    """Whether a score beside the column fits it as a prediction's would."""
    for column in sheet.columns:
        name = names.parse(column.name)
        if label.name == "Label" and column.name.startswith("Score_"):
            return True
        if name.kind in ("", PROBABILITIES) and not name.rest and columns.fractions(column) > 0.05:
            is_confidence = _share_below_chance(column, len(columns.classes_in(label))) < 0.02
            return columns.width(column) == 1 and is_confidence
    return False


def _share_below_chance(score: Column, num_classes: int) -> float:
    """The likeliest of K classes has a probability of at least 1 / K."""
    return float(np.mean(kinds.as_fractions(columns.matrix([score])) < 1 / max(num_classes, 2) - 0.005))


class _Search:
    """The readings of a sheet in which one column, or none, holds the true labels."""

    def __init__(self, question: Question, label: Column | None) -> None:
        self.sheet, self.hints, self.known, self.label = question.sheet, question.hints, question.known, label
        self.seen = columns.classes_in(label)
        self.classes = Classes(dict.fromkeys([*(self.hints.classes or self.known.classes), *self.seen]))
        self.columns = [column for column in columns.unindexed(self.sheet) if column is not label]
        self.names = {column: self._parse(column) for column in self.sheet.columns}
        self.is_single = self.hints.prediction_column is not None or self.hints.positive is not None

    def readings(self) -> list[Reading]:
        found: list[Reading] = []
        for groups in self._groups():
            new = [each for group in groups if group for each in self._read(group) if each not in found]
            # A confidence beside the predicted label is the model's, whatever other scores there are.
            tops = [
                each
                for each in new
                if each.prediction is not None and self.names[each.scores[0]].is_confidence
            ]
            new = [each for each in new if each.classes and each.positive is None] * bool(tops) or [
                each for each in new if not tops or each.scores in [top.scores for top in tops]
            ]
            found += [each for each in new if not found or not each.doubts]
            if any(not each.doubts for each in found):
                break
        return [each for each in found if len(each.classes) == len(self.known.classes)] or found

    def _parse(self, column: Column) -> names.Name:
        words = [word for word in names.words(column.name) if word not in names.SPLITS]
        if not self.sheet.has_names:
            return names.Name("", "")
        return names.parse(column.name, self.classes) if self.sheet.is_table else names.parse("_".join(words))

    def _groups(self) -> Iterator[list[Group]]:
        sheet, hints = self.sheet, self.hints
        listed = Classes(column.name for column in self.columns).order_of(hints.classes or ())
        if hints.score_columns:
            yield [[columns.find(sheet, name, "score column") for name in hints.score_columns]]
        elif len(sheet.columns) == 1 and not columns.named(self.columns, names.PREDICTED):
            yield [self.columns]
        elif not sheet.has_names:
            every = list(filter(columns.is_numeric, self.columns))
            yield [every]
            yield [[column for column in every if columns.fractions(column) > 0.05]]
        elif listed and not self.is_single:
            yield [[self.columns[index] for index in listed]]
        else:
            roles = names.LABELS | names.PREDICTED | {"correct"}
            taken = [*columns.named(self.columns, roles), *columns.ids(sheet, hints)]
            usable = {
                column: name
                for column, name in self.names.items()
                if column in self.columns and (sheet.is_table or name.kind is not None)
                if name.rest in self.classes or (column not in taken and columns.is_numeric(column))
            }
            for groups in columns.score_groups(usable, self.classes, hints.kind or self.known.kind or LOGITS):
                yield [g for g in groups if not self.is_single or len(g) == columns.width(g[0]) == 1]

    def _read(self, group: Group) -> Iterator[Reading]:
        scores, name = columns.matrix(group), self.names[group[0]]
        if self.label is not None:
            checks.check_shapes((len(group[0]), scores.shape[1]), (len(self.label),), min_columns=1)
        kind, reason = kinds.likely_kind(scores, name.kind)
        if self.hints.kind or (self.known.kind and not kind):
            kind, reason = (
                self.hints.kind or self.known.kind,
                "as asked" if self.hints.kind else "like the others",
            )
        possible = [PROBABILITIES] * (kinds.share_of_probabilities(scores) > 0.5) + [LOGITS]
        options = [
            Reading(group, self.label, each, reason).doubted(f"The scores {reason}.", not kind)
            for each in ([kind] if kind else possible)
        ]
        if scores.shape[1] == 1:
            yield from self._single(options)
        elif self.is_single:
            raise UserError(
                "--positive and --prediction-column explain one column of scores. Leave them out."
            )
        else:
            yield from (reading for option in options for reading in self._every_class(option, scores))

    def _every_class(self, reading: Reading, scores: np.ndarray) -> Iterator[Reading]:
        """A score for each class. What remains open is whether the labels name the columns or count them."""
        group, listed, known = reading.scores, self.hints.classes, list(self.known.classes)
        own, is_flagged, positions = (
            self._own_classes(group),
            self.hints.score_columns,
            numbers(scores.shape[1]),
        )
        are_numbers = all(map(is_integer, self.seen))
        # Columns that have the wanted names keep them; any others take them in order.
        wanted = listed or (known if len(known) == len(own) == len(group) else [])
        if not all(map(is_integer, wanted)) and (order := Classes(own).order_of(wanted)):
            whole, listed, positions = group[0], wanted, numbers(len(order))
            picked = (
                [group[i] for i in order]
                if group[1:]
                else [Column(whole.name, lambda: whole.values[:, order])]
            )
            reading = replace(reading, scores=picked)
        if is_flagged and group[1:] and set(own) == set(positions):
            own = positions
        if len(known) == len(positions) and own in ([], positions, numbers(len(own), 1)):
            own = known if not own or not are_numbers or own == known else positions
        classes = list(listed or own or positions)
        if len(classes) != len(positions):
            raise UserError(
                f"It has scores for {len(positions)} classes, but {len(classes)} class names. Give one name a "
                "column with --classes, or choose the columns with --score-columns."
            )
        is_proven = (
            is_flagged or listed or reading.kind == PROBABILITIES or self.names[group[0]].kind is not None
        )
        if not is_proven and group[1:] and self.sheet.has_names and are_numbers:
            predictions = columns.named(self.columns, names.PREDICTED)
            choices = Column("", lambda: columns.matrix(group, "values").argmax(axis=1))
            if predictions and classes == positions and columns.agreement(predictions[0], choices) < 0.8:
                return  # They are features: the model's predictions do not follow from them.
            is_spare = (
                not is_integer(classes[0]) and len(classes) > max(map(int, self.seen), default=np.inf) + 1
            )
            reading = reading.doubted(f"No label refers to {classes[-1]!r}, which may be no class.", is_spare)

        by_name = replace(reading, classes=classes)
        by_position, named = (
            replace(by_name, by_position=True),
            list(map(Classes(classes).__contains__, self.seen)),
        )
        can_count, declared = set(self.seen) <= set(positions) and not listed, self.sheet.class_names
        if classes == positions or not self.seen:
            yield by_position if are_numbers else by_name
        elif are_numbers and not any(named) and not all(map(is_integer, classes)):
            warning = (
                "The labels are numbers and the columns are names, so the columns count from 0 in this order: "
                f"{shortlist(classes)}. For another order, pass --classes."
            )
            yield by_position.warned(warning) if group[1:] and not (listed or is_flagged) else by_position
        elif can_count and declared is not None and self.label is not None and columns.is_numeric(self.label):
            # A run's `class_names` are its folders', and its labels count them. scikit-learn's `classes` are labels.
            is_ours = names.key(declared.name) == "classnames" and not columns.is_numeric(declared)
            yield by_name if all(named) and not is_ours else by_position
        elif can_count and (classes == numbers(len(classes), 1) or (is_flagged and not all(named))):
            doubt, is_open = "The labels could count from 0 or from 1.", all(named) and classes != known
            if is_open or not all(named):
                yield replace(by_position, classes=positions).doubted(doubt, is_open)
            if all(named):
                yield by_name.doubted(doubt, is_open)
        else:
            yield by_name

    def _own_classes(self, group: Group) -> list[str]:
        """The class of each column, if the sheet names them."""
        if len(group) == 1 or not self.sheet.has_names:
            with contextlib.suppress(Pickled):  # Only labels that are names need them, and ask for --classes.
                return [] if self.sheet.class_names is None else self.sheet.class_names.texts().tolist()
            return []
        found = [self.names[column].rest or column.name for column in group]
        found = list(map(names.canonical, found)) if all(map(str.isdecimal, found)) else found
        if len(set(found)) < len(found) and not self.hints.score_columns:
            repeated = next(text for text in found if found.count(text) > 1)
            raise UserError(f"More than one column stands for the class {repeated!r}. Keep one of them.")
        return found if len(set(found)) == len(found) else [column.name for column in group]

    def _single(self, options: list[Reading]) -> Iterator[Reading]:
        """One column: the predicted class's confidence, or the score of one of two classes."""
        score, hints = options[0].scores[0], self.hints
        name, others = self.names[score], [column for column in self.columns if column is not score]
        predictions = columns.named(others, names.PREDICTED) or [
            column
            for column in columns.named(others, {"label"})
            if _is_output(column, self.sheet)
            and (self.label is None or columns.agreement(column, self.label) < 1)
        ]
        if hints.prediction_column is not None:
            predictions = [columns.find(self.sheet, hints.prediction_column, "prediction column")]
        if not predictions or hints.positive is not None:
            yield from self._one_of_two(options, self._pair(self.seen))
            return
        values = kinds.as_fractions(columns.matrix([score], "values"))[:, 0]
        is_logit = LOGITS in (hints.kind, name.kind) or np.mean(kinds.in_range(values[:, None])) < 0.5
        for prediction in predictions:
            if (len(prediction), columns.width(prediction)) != (len(values), 1):
                raise UserError("Give one true label, one predicted label and one confidence a row.")
            predicted = columns.classes_in(prediction)
            seen = (
                self.seen + predicted if self.seen.keys() & predicted else max(self.seen, predicted, key=len)
            )
            pair, top = self._pair(seen), Reading([score], self.label, PROBABILITIES, "", prediction)
            if is_logit and (self.is_single or not pair):
                raise UserError(
                    "The top label's logit gives no confidence. Save its probability, or all logits."
                )
            below = _share_below_chance(score, len(hints.classes or seen))
            # One class's score is high where that class is predicted, and low elsewhere.
            rises = {text: _rise(values, prediction, pair, text) for text in pair if not self.is_single}
            follows = max(rises, key=rises.__getitem__, default="")
            is_low = (
                bool(rises)
                and _median_apart_from(values, prediction, pair, follows) < (0.5, np.inf)[bool(is_logit)]
            )
            is_cut = bool(rises) and rises[follows] > (0.9 if is_low else 0.995)
            if self.is_single:
                yield top
            elif pair and (is_logit or name.rest in Classes(pair) or (is_cut and is_low)):
                yield from self._one_of_two(options, pair, follows if is_cut else None)
                # The rows may show only two classes of many.
                yield from [top] * (name.is_confidence and not (hints.classes or names.no_and_yes(pair)))
            elif name.is_confidence or below < (0.05 if pair else 0.25):
                yield top.doubted(
                    f"{score.name!r} is not named as a confidence.", name.kind is None or name.rest
                )
                if is_cut and not name.is_confidence:
                    yield from self._one_of_two(options, pair, follows)
            else:
                doubt = f"The predictions in {prediction.name!r} do not follow from {score.name!r}."
                is_odd = len(predicted) > 1 or not pair
                yield from (each.doubted(doubt, is_odd) for each in self._one_of_two(options, pair))
                yield from [top.doubted(doubt)] * (not pair)

    def _pair(self, seen: Any) -> list[str]:
        """The two classes, or none if there are more. A few rows of a third are faults, to be reported."""
        declared = self.hints.classes or self._own_classes(self.columns[:1]) or self.known.classes
        pair = [text for text, _ in seen.most_common(2)]
        if len(declared) > 2 or sum(map(seen.get, pair)) < 0.95 * seen.total():
            return []
        return list(declared) or names.no_and_yes(pair) or sorted(pair)

    def _one_of_two(
        self, options: list[Reading], pair: list[str], follows: str | None = None
    ) -> Iterator[Reading]:
        """`follows` is the class that the predicted labels show the score to be for."""
        hints, name = self.hints, self.names[options[0].scores[0]]
        if len(pair) == 1:  # The other class never occurs.
            other = name.rest if hints.positive is None else hints.positive
            pair = [*pair, other if other and other not in Classes(pair) else f"not {pair[0]}"]
        if not pair:
            yield from [
                replace(option, classes=["0", "1"], positive="1", by_position=True)
                for option in options
                if option.doubts and len(self.sheet.columns) == 1
            ]
            return
        is_ordered = (
            hints.classes
            or self.known.classes
            or self.sheet.class_names is not None
            or names.no_and_yes(pair)
        )
        index, words = Classes(pair).index, names.words(name.rest)
        said = {index(name.rest)} - {None} or set(map(index, words)) - {None}
        if name.rest in ("0", "1") and (is_ordered or all(map(is_integer, pair))):
            said.add(int(name.rest))  # `prob_1` may also be the second column of `predict_proba`.
        elif names.NEGATIONS.intersection(words) and index(name.rest) is None:
            said = {0, 1}
        said |= {index(follows)} if follows else set()
        is_open = name.is_confidence and not (said or hints.classes or self.known.kind)
        if hints.positive is not None:
            said, is_open = {index(hints.positive)}, False
            if said == {None}:
                raise unknown("class", hints.positive, [repr(text)[1:-1] for text in pair])
        by_position = pair == ["0", "1"] or (
            self.seen.keys() <= {"0", "1"} and not any(map(is_integer, pair))
        )
        for position in said or ([1] if is_ordered and not is_open else [1, 0]):
            for option in options:
                reading = replace(option, positive=pair[position or 0], classes=pair, by_position=by_position)
                yield reading.doubted(
                    "It has a confidence but no predicted label. Add `pred_label`.", is_open
                )


def _chosen(prediction: Column, pair: list[str], text: str) -> np.ndarray:
    """The rows in which that class is predicted."""
    texts, rows = prediction.categories
    return np.array([Classes(pair).index(each) == pair.index(text) for each in texts])[rows]


def _median_apart_from(values: np.ndarray, prediction: Column, pair: list[str], text: str) -> float:
    others = values[~_chosen(prediction, pair, text)]
    return float(np.median(others)) if len(others) else np.inf


def _rise(values: np.ndarray, prediction: Column, pair: list[str], text: str) -> float:
    """How often a row with that predicted class has a higher score than another row."""
    chosen = _chosen(prediction, pair, text)
    others = np.sort(values[~chosen])
    if not 0 < len(others) < len(values):
        return 0.5
    return (
        sum(np.searchsorted(others, values[chosen], side).mean() for side in ("left", "right"))
        / 2
        / len(others)
    )
