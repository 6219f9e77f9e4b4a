"""One model's predictions, from files or from arrays."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mitjax.calibration import predictions
from mitjax.calibration.predictions import ZERO_PROBABILITY, ModelPredictions, Predictions, TopLabel
from mitjax.errors import UserError
from mitjax.predictions import columns, kinds, names, rows, values
from mitjax.predictions.choice import choose_reading
from mitjax.predictions.file_types import FileOrArrays, is_path, open_sheet
from mitjax.predictions.kinds import LOGITS
from mitjax.predictions.new_scores import ONLY_TOP, ScoreFormat, reading_of
from mitjax.predictions.question import Hints, Question, Reading, as_flag
from mitjax.predictions.sheet import Column, Headings, Sheet
from mitjax.text import shortlist

_NOT_USED = " Not used: "


class Scores(NamedTuple):
    scores: np.ndarray  # [rows, classes]
    class_names: Sequence[str] | None
    ids: np.ndarray | None
    assumed: str  # how they were read, as a sentence


def load(
    source: FileOrArrays,
    labels: FileOrArrays | None = None,
    val: FileOrArrays | None = None,
    val_labels: FileOrArrays | None = None,
    hints: Hints | None = None,
    name: str = "the arrays",
    *,
    by: str | None = None,
    val_split: str = "val",
) -> ModelPredictions:
    """Reads and checks a model's predictions. `labels`, `val` and `val_labels` replace those in `source`.

    Messages call a file by its path, and arrays by `name`. The column `by` gives the test rows' groups. If
    `val` has both splits, `val_split` is taken.
    """
    hints, name = hints or Hints(), str(source) if is_path(source) else name
    with contextlib.ExitStack() as files:
        parts = _open(source, name, hints, files)
        warnings = []
        if {"", "test"} <= parts.keys():
            warnings.append("The arrays without a prefix were left out. To fit on them, put `val_` in front.")
        if parts.keys() == {"val"}:
            warnings.append("There are only validation rows, so they are judged in place of test rows.")
        model = _labelled(_pop_first(parts, "test", "", "val"), name, labels, hints, files, by)
        model.warnings[:0] = warnings
        if val is not None:
            name = str(val) if is_path(val) else name
            parts = _open(val, name, hints, files)
            parts = {"val": _pop_first(parts, val_split, "val", "", "test")}
        elif "val" not in parts or not len(parts["val"].columns[0]):
            if val_labels is not None:
                raise UserError(
                    "There are validation labels but no validation scores. Give those with --val."
                )
            return model
        fit = _labelled(
            parts.pop("val"), f"the validation rows in {name}", val_labels, hints, files, by, model
        )

    assert isinstance(model.test, Predictions) and isinstance(fit.test, Predictions)
    warnings = list(dict.fromkeys(model.warnings + fit.warnings))
    if is_repeat := _shares_rows(model.test, fit.test):
        warnings.append(
            "The validation rows repeat the test rows, so they were left out: scaled figures would flatter "
            "the model. Give validation rows that are not in the test set."
        )
    unused = fit.assumed[0].partition(_NOT_USED)[2]
    is_alike = val is None and fit.kind == model.kind and model.assumed[0].endswith(unused)
    assumed = model.assumed if is_alike else model.assumed + fit.assumed
    model = dataclasses.replace(model, assumed=assumed, warnings=warnings)
    if is_repeat:
        return model
    if fit.lone_class and model.lone_class and fit.kind == model.kind and fit.scale != model.scale:
        raise UserError(
            f"Of the test and the validation rows for {model.name}, only the "
            f"{'test' if model.scale > 1 else 'validation'} rows are surely percentages. Save both "
            "from 0 to 1."
        )
    like = fit if (fit.kind, fit.lone_class) == (model.kind, model.lone_class) else model
    model = dataclasses.replace(model, scale=like.scale, score_columns=like.score_columns)
    return dataclasses.replace(model, val=fit.test, fit_ids=fit.fit_ids, fit_doubts=fit.fit_doubts)


def load_scores(source: FileOrArrays, hints: Hints, expected: ScoreFormat) -> Scores:
    """Scores that need no labels, with their columns in the order of the expected classes."""
    name = str(source) if is_path(source) else "the arrays"
    with contextlib.ExitStack() as files:
        parts = _open(source, name, hints, files)
        sheet = _pop_first(parts, "test", "", "val")
        with _naming(name):
            reading = reading_of(sheet, hints, expected)
            scores, _, classes = values.in_order(reading, sheet, expected.classes)
            ids = _ids(hints, len(scores), sheet)
            assumed = _assumed(name, reading, _unused(sheet, reading, hints))
    return Scores(scores, classes, ids, assumed + " The validation rows were left out." * ("val" in parts))


def _labelled(
    sheet: Sheet,
    name: str,
    labels: FileOrArrays | None,
    hints: Hints,
    files: contextlib.ExitStack,
    by: str | None,
    like: ModelPredictions | None = None,
) -> ModelPredictions:
    """One split. Validation rows are read `like` the test rows, with the classes in the same order."""
    split, known, known_kind = "test", [], None
    if like is not None:
        if not isinstance(like.test, Predictions):
            raise UserError(f"Cannot fit on {name} for {like.name}.\n{ONLY_TOP}")
        split, known_kind = "val", like.kind
        known = list(like.class_names or names.numbers(like.test.num_classes))
    label, label_sheet, label_key = None, sheet, names.key(hints.label_column or "label")
    if labels is not None:
        label_name = str(labels) if is_path(labels) else "the labels"
        parts = _open(labels, label_name, hints, files, beside=sheet)
        with _naming(label_name):
            label, label_sheet = rows.labels_for(sheet, _pop_first(parts, split, "", *parts), hints)

    with _naming(f"{name} with the labels in {labels!s}" if is_path(labels) else name):
        grouping = _grouping(by, sheet, label_sheet, is_needed=like is None)
        if grouping and names.key(grouping.name) not in {*names.LABELS, *names.PREDICTED, label_key}:
            sheet = dataclasses.replace(sheet, columns=[c for c in sheet.columns if c is not grouping])
        reading = choose_reading(
            Question(sheet, hints, known, known_kind, like.lone_class if like else None, label)
        )
        unused = _unused(sheet, reading, hints)
        doubts = _about_weights(unused, "score_columns", reading.scores, hints)
        if label is not None:
            beside = [c for c in label_sheet.columns if c is not grouping and c.name != label.name]
            doubts += _about_weights(beside, "label_column", [label], hints)
        warnings = [*reading.warnings, *doubts]
        found: TopLabel
        headings = None
        if reading.prediction is None:
            scores, order, classes = values.in_order(reading, sheet, known)
            true = np.argsort(order)[values.labels_of(reading, label_sheet.locate)]
            build = predictions.from_logits if reading.kind == LOGITS else predictions.from_probabilities
            found = build(scores, true, locate=sheet.locate)
            warnings += _suspicions(found, scores, reading, split)
            group = [reading.scores[index] for index in order] if reading.scores[1:] else reading.scores
            headings = [column.name for column in group] if sheet.has_names else None
        elif like is None:
            found, classes = values.top_label(reading, sheet, hints.classes)
        else:
            raise UserError(ONLY_TOP)
        ids = _ids(hints, len(found), sheet, label_sheet, is_needed=like is None)
        relatives = [column.ids() for column in sheet.columns if _is_relatives(column, sheet)]
        return ModelPredictions(
            name,
            found.related_by(relatives[0] if relatives else None),
            None,
            classes,
            reading.kind,
            [_assumed(name, reading, unused)],
            warnings,
            ids,
            reading.positive,
            _positive(reading, hints),
            groups=_groups(grouping, len(found)) if grouping and not like else None,
            scale=reading.scale if reading.positive else 1,
            score_columns=headings,
            fit_ids=ids,
            fit_doubts=doubts,
        )


def _grouping(by: str | None, sheet: Sheet, label_sheet: Sheet, is_needed: bool) -> Column | None:
    if by is None:
        return None
    for each in (sheet, label_sheet):
        if any(names.key(column.name) == names.key(by) for column in each.columns):
            return columns.find(each, by, "column for --by")
    return columns.find(sheet, by, "column for --by") if is_needed else None


def _groups(column: Column, num_rows: int) -> np.ndarray:
    if columns.width(column) > 1 or len(column) != num_rows:
        raise UserError(f"{column.name!r} does not have one value for each test row. Give --by one that has.")
    return column.texts(lambda text: "" if text == "nan" else re.sub(r"^(-?\d+)\.0$", r"\1", text))


def _is_relatives(column: Column, sheet: Sheet) -> bool:
    """In a run's logits, rows that are not independent share a number under this name."""
    return not sheet.is_table and names.key(column.name) == "relatives" and columns.width(column) == 1


def _unused(sheet: Sheet, reading: Reading, hints: Hints) -> list[Column]:
    used = [*reading.scores, reading.label, reading.prediction, *columns.ids(sheet, hints.id_column)[:1]]
    taken = {column.name for column in used if column}
    return [
        c
        for c in sheet.columns
        if c.name not in taken and not names.is_index(c.name) and not _is_relatives(c, sheet)
        if names.key(c.name) not in rows.SPLIT_COLUMNS or columns.is_numeric(c)
    ]


def _about_weights(unused: list[Column], flag: str, read: list[Column], hints: Hints) -> list[str]:
    """Weights are refused, unless the user has named the columns to read. Then they get a warning."""
    named = [column for column in unused if names.is_weight(column.name) and columns.is_numeric(column)]
    found = [c.name for c in named if 0 <= np.nanmin(c.values) < np.nanmax(c.values)]
    if not found:
        return []
    problem = f"{shortlist(found)} may hold weights of the rows, and mitjax counts every row once"
    if getattr(hints, flag):
        return [f"{problem}. If so, the figures and the calibrator hold only for the rows as they stand."]
    raise UserError(
        f"{problem}. Its figures and calibrator would then be wrong for the weighted rows. Draw rows in "
        "proportion to their weights or, to go on without them, add:\n"
        f"    {as_flag(flag, [column.name for column in read])}"
    )


def _positive(reading: Reading, hints: Hints) -> int:
    """Of two classes, the one that a report is about: as asked, else `yes`, else the one with the score."""
    natural = None if hints.positive or hints.classes else names.no_and_yes(reading.classes)
    chosen = natural[1] if natural else reading.positive
    return list(reading.classes).index(chosen) if chosen and chosen in reading.classes else 1


def _suspicions(found: Predictions, scores: np.ndarray, reading: Reading, split: str) -> Iterator[str]:
    if reading.kind != LOGITS and (zeros := np.sum(scores[np.arange(len(found)), found.labels] <= 0)):
        yield (
            f"The true class has probability 0 in {zeros:,} rows. Zeros count as {ZERO_PROBABILITY:g} or "
            "less, and NLL and the temperature depend on that choice. Save logits, or more digits."
        )
    is_named_logits = (reading.kind, reading.reason) == (LOGITS, kinds.AS_NAMED)
    if is_named_logits and kinds.probability_rows(columns.matrix(reading.scores)).mean() > 0.9:
        yield (
            "The scores are named as logits and were read so, but they look like probabilities. If they are, "
            "pass --kind probabilities."
        )
    chance, accuracy = 1 / found.num_classes, found.correct.mean()
    if len(found) >= 100 and accuracy < chance + 3 * math.sqrt(chance * (1 - chance) / len(found)):
        yield (
            f"Accuracy on the {split} rows is {accuracy:.1%}, no better than chance. Check that the labels "
            "are in the rows' order, and count the columns from 0."
        )


def _ids(hints: Hints, num_rows: int, *sheets: Sheet, is_needed: bool = True) -> np.ndarray | None:
    found = [
        column
        for sheet in sheets
        for column in columns.ids(sheet, hints.id_column)
        if len(column) == num_rows
    ]
    if hints.id_column is not None and not found and sheets[0].has_names and is_needed:
        columns.find(sheets[0], hints.id_column, "id column")  # Raises, and suggests a name.
    if not found and sheets[0].is_table and sheets[0].has_names:  # An index counts, unless it is fresh.
        indices = [column for column in sheets[0].columns if names.is_index(column.name)]
        found = [c for c in indices if not columns.counts_rows(c) and not columns.fractions(c) and len(c) > 3]
    return found[0].ids() if found else None


def _assumed(name: str, reading: Reading, unused: list[Column]) -> str:
    text = f"Read {name} as {reading}, {reading.reason}." if reading.reason else f"Read {name} as {reading}."
    return text + f"{_NOT_USED}{shortlist([column.name for column in unused], 20)}." * bool(unused)


def _open(
    source: FileOrArrays, name: str, hints: Hints, files: contextlib.ExitStack, beside: Sheet | None = None
) -> dict[str, Sheet]:
    """A file of labels may have a heading in common with the scores `beside` it."""
    given = [hints.label_column, hints.id_column]
    if beside is not None and beside.is_table and beside.has_names:
        given += [column.name for column in beside.columns if not columns.fractions(column)]
    headings = names.LABELS | {names.key(text) for text in given if text}

    def is_heading(cell: str) -> bool:
        is_word = not any(map(str.isdecimal, cell))
        is_known = is_word and (names.is_id(cell) or bool(names.parse(cell).stem))
        return is_known or names.key(cell) in headings

    def is_id(cell: str) -> bool:
        return names.is_id(cell) or cell == hints.id_column

    with _naming(name):
        return rows.splits(open_sheet(source, Headings(is_heading, is_id), files), hints)


def _pop_first(parts: dict[str, Sheet], *choices: str) -> Sheet:
    """Takes the split out, so that its raw scores are freed before the next one is converted."""
    return parts.pop(next(split for split in choices if split in parts))


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Puts the file's name in front of whatever is wrong with it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot use {name}.\n{error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from error


def _shares_rows(test: Predictions, val: Predictions) -> bool:
    """True for a copy, a shuffle or a good part of the same rows; false for coarse scores that recur."""
    (test_rows, test_counts), (val_rows, val_counts) = (
        np.unique(_fingerprints(split), return_counts=True) for split in (test, val)
    )
    if (
        len(test_rows) >= 10
        and np.array_equal(test_rows, val_rows)
        and np.array_equal(test_counts, val_counts)
    ):
        return True
    singles = test_rows[test_counts == 1], val_rows[val_counts == 1]
    shared = len(np.intersect1d(*singles, assume_unique=True))
    # Where values recur, up to 1 / e of the rows that are single in one split are so in the other by chance.
    values_recur = min(len(singles[0]) / len(test), len(singles[1]) / len(val)) < 0.99
    return shared >= max(20, (0.6 if values_recur else 0.05) * min(map(len, singles)))


def _fingerprints(split: Predictions) -> np.ndarray:
    bits = np.column_stack([split.gaps[:, :16].view(np.uint32), split.labels.astype(np.uint32)])
    return bits @ np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64)
