"""One model's predictions, from files or from arrays."""

import contextlib
import dataclasses
import math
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
from mitjax.predictions.question import Hints, Question, Reading
from mitjax.predictions.sheet import Headings, Sheet

_ONLY_TOP = (
    "It holds only the top label's confidence, and a calibrator needs every class's score. Save all logits "
    "or, if the column is the score of one of two classes, pass --positive."
)


class Scores(NamedTuple):
    scores: np.ndarray  # [rows, classes]
    kind: str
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
) -> ModelPredictions:
    """Reads and checks a model's predictions. `labels`, `val` and `val_labels` replace those in `source`.

    Messages call a file by its path, and arrays by `name`.
    """
    hints, name = hints or Hints(), str(source) if is_path(source) else name
    with contextlib.ExitStack() as files:
        parts = _open(source, name, hints, files)
        warnings = []
        if {"", "test"} <= parts.keys():
            warnings.append("The arrays without a prefix were left out. To fit on them, put `val_` in front.")
        if parts.keys() == {"val"}:
            warnings.append("There are only validation rows, so they are judged in place of test rows.")
        model = _labelled(_pop_first(parts, "test", "", "val"), name, labels, hints, files)
        model.warnings[:0] = warnings
        if val is not None:
            name = str(val) if is_path(val) else name
            parts = _open(val, name, hints, files)
            parts = {"val": _pop_first(parts, "val", "", "test")}
        elif "val" not in parts or not len(parts["val"].columns[0]):
            if val_labels is not None:
                raise UserError(
                    "There are validation labels but no validation scores. Give those with --val."
                )
            return model
        fit = _labelled(parts.pop("val"), f"the validation rows in {name}", val_labels, hints, files, model)

    assert isinstance(model.test, Predictions) and isinstance(fit.test, Predictions)
    warnings = list(dict.fromkeys(model.warnings + fit.warnings))
    if is_repeat := _shares_rows(model.test, fit.test):
        warnings.append(
            "The validation rows repeat the test rows, so no temperature was fitted: it would flatter the "
            "model. Give validation rows that are not in the test set."
        )
    assumed = model.assumed + fit.assumed if val is not None or fit.kind != model.kind else model.assumed
    return dataclasses.replace(model, val=None if is_repeat else fit.test, assumed=assumed, warnings=warnings)


def load_scores(
    source: FileOrArrays,
    hints: Hints | None = None,
    *,
    expected_classes: int | None = None,
    expected_class_names: Sequence[str] | None = None,
    expected_kind: str | None = None,
    expected_positive: str | None = None,
) -> Scores:
    """Scores that need no labels, with their columns in the order of the expected classes."""
    hints, name = hints or Hints(), str(source) if is_path(source) else "the arrays"
    known = list(expected_class_names or names.numbers(expected_classes or 0))
    with contextlib.ExitStack() as files:
        parts = _open(source, name, hints, files)
        sheet = _pop_first(parts, "test", "", "val")
        with _naming(name):
            reading = choose_reading(
                Question(sheet, hints, known, expected_kind, expected_positive, needs_label=False)
            )
            if reading.prediction is not None:
                raise UserError(_ONLY_TOP)
            if expected_kind not in (None, reading.kind):
                raise UserError(
                    f"It holds {reading.kind}, {reading.reason}, where {expected_kind} are expected. Give "
                    f"the model's {expected_kind}."
                )
            scores, _, classes = values.in_order(reading, sheet, known)
            ids = _ids(hints, len(scores), sheet)
    left_out = " The validation rows were left out." * ("val" in parts)
    return Scores(scores, reading.kind, classes, ids, _assumed(name, reading) + left_out)


def _labelled(
    sheet: Sheet,
    name: str,
    labels: FileOrArrays | None,
    hints: Hints,
    files: contextlib.ExitStack,
    like: ModelPredictions | None = None,
) -> ModelPredictions:
    """One split. Validation rows are read `like` the test rows, with the classes in the same order."""
    split, known, known_kind = "test", [], None
    if like is not None:
        if not isinstance(like.test, Predictions):
            raise UserError(f"Cannot fit on {name} for {like.name}.\n{_ONLY_TOP}")
        split, known_kind = "val", like.kind
        known = list(like.class_names or names.numbers(like.test.num_classes))
    label, label_sheet = None, sheet
    if labels is not None:
        label_name = str(labels) if is_path(labels) else "the labels"
        parts = _open(labels, label_name, hints, files, beside=sheet)
        with _naming(label_name):
            label, label_sheet = rows.labels_for(sheet, _pop_first(parts, split, "", *parts), hints)

    with _naming(f"{name} with the labels in {labels!s}" if is_path(labels) else name):
        reading = choose_reading(
            Question(sheet, hints, known, known_kind, like.lone_class if like else None, label)
        )
        warnings = list(reading.warnings)
        found: TopLabel
        if reading.prediction is None:
            scores, order, classes = values.in_order(reading, sheet, known)
            true = np.argsort(order)[values.labels_of(reading, label_sheet.locate)]
            build = predictions.from_logits if reading.kind == LOGITS else predictions.from_probabilities
            found = build(scores, true, locate=sheet.locate)
            warnings += _suspicions(found, scores, reading, split)
        elif like is None:
            found, classes = values.top_label(reading, sheet, hints.classes)
        else:
            raise UserError(_ONLY_TOP)
        ids = None if like else _ids(hints, len(found), sheet, label_sheet)
    assumed = [_assumed(name, reading)]
    return ModelPredictions(
        name,
        found,
        None,
        classes,
        reading.kind,
        assumed,
        warnings,
        ids,
        reading.positive,
        _positive(reading, hints),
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


def _ids(hints: Hints, num_rows: int, *sheets: Sheet) -> np.ndarray | None:
    found = [
        column
        for sheet in sheets
        for column in columns.ids(sheet, hints.id_column)
        if len(column) == num_rows
    ]
    if hints.id_column is not None and not found and sheets[0].has_names:
        columns.find(sheets[0], hints.id_column, "id column")  # Raises, and suggests a name.
    if not found and sheets[0].is_table and sheets[0].has_names:  # An index counts, unless it is fresh.
        indices = [column for column in sheets[0].columns if names.is_index(column.name)]
        found = [c for c in indices if not columns.counts_rows(c) and not columns.fractions(c) and len(c) > 3]
    return found[0].ids() if found else None


def _assumed(name: str, reading: Reading) -> str:
    return f"Read {name} as {reading}, {reading.reason}." if reading.reason else f"Read {name} as {reading}."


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
