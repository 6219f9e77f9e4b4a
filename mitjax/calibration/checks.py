"""Turns scores and labels in their many forms into plain arrays, or says what is wrong with them."""

import numbers
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from mitjax.errors import UserError
from mitjax.text import shortlist

MAX_BINS = 1000

# Says where a row is, in the terms of the file that it came from.
Locate = Callable[[int], str]


def array_row(row: int) -> str:
    return f"row {row} (counting from 0)"


def first(flags: np.ndarray) -> int | None:
    """The index of the first true flag."""
    return int(flags.argmax()) if flags.any() else None


def check_num_bins(num_bins: int) -> None:
    if not isinstance(num_bins, numbers.Integral) or not 1 <= num_bins <= MAX_BINS:
        raise UserError(f"The number of bins must be a whole number from 1 to {MAX_BINS}, not {num_bins!r}.")


def warn_of_probabilities(logits: ArrayLike) -> None:
    """For a public function that takes logits. The wide tolerance is for rounded probabilities."""
    values = as_numbers(logits, "scores")
    if all(part.min() >= 0 and part.max() < 1.01 for part in (values[0], values)):
        sums = values.sum(axis=1, dtype=np.float64)
        if np.median(np.abs(sums - 1)) < 0.1:
            warnings.warn(
                "These logits look like probabilities: they lie in [0, 1], and their rows sum to 1. Taken as "
                "logits they give a wrong result. Pass their logarithm, or use mitjax.calibration_report.",
                stacklevel=3,
            )


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    array = as_array(values, name)
    if array.dtype.kind in "biuf":
        return array
    # bfloat16 and its kin are no NumPy floats, but they convert without loss.
    if np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)
    raise UserError(f"The {name} must be real numbers, not {array.dtype}. Convert them to float32.")


def as_array(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        # pandas hands over its columns as arrays of Python objects.
        return np.asarray(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise UserError(f"The rows of the {name} differ in length. Give every row the same.") from error
    except (TypeError, RuntimeError) as error:
        raise UserError(f"The {name} do not convert to a NumPy array: {error}") from error


def check_shapes(scores: tuple[int, ...], labels: tuple[int, ...], min_columns: int = 2) -> None:
    if scores[:1] == (0,):
        raise UserError("There are no rows of scores. Give at least one example.")
    if len(scores) != 2 or scores[1] < min_columns:
        raise UserError(f"The scores have shape {scores}. Give a row an example and a column a class.")
    if len(labels) != 1:
        raise UserError(f"The labels have shape {labels}. Give one label an example.")
    if labels[0] != scores[0]:
        remedy = "Transpose the scores" if labels[0] == scores[1] else "Give one label a row"
        raise UserError(f"There are {scores[0]:,} rows of scores but {labels[0]:,} labels. {remedy}.")


def align_labels(values: ArrayLike, scores: tuple[int, ...]) -> np.ndarray:
    """One entry for each row of the scores, with a row or column vector flattened."""
    labels = as_array(values, "labels")
    if labels.ndim == 2 and 1 in labels.shape and scores[:1] == (labels.size,):
        labels = labels.ravel()
    check_shapes(scores, labels.shape[:1], min_columns=1)
    return labels


def check_finite(scores: np.ndarray, locate: Locate = array_row) -> None:
    """Allows −inf for a masked class, as long as a row keeps one class."""
    if np.isfinite(scores).all():  # Several times quicker than the maximum of short rows.
        return
    highest = scores.max(axis=1)
    if (row := first(~np.isfinite(highest))) is not None:
        fault = "hold NaN" if np.isnan(highest[row]) else "hold +inf" if highest[row] > 0 else "are all -inf"
        raise UserError(f"The scores in {locate(row)} {fault}. Remove that row, or compute it again.")


def as_labels(
    labels: np.ndarray, num_classes: int, class_names: Sequence[str] | None = None, locate: Locate = array_row
) -> np.ndarray:
    """Class indices from integers, whole floats, class names or one-hot rows."""
    if labels.dtype.kind in "SUT" and labels.ndim == 1:
        labels = _from_text(as_text(labels), class_names, locate)
    labels = as_numbers(labels, "labels")
    if labels.ndim == 2 and labels.shape[1] == num_classes:
        return _from_one_hot(labels, locate)
    if labels.ndim != 1:
        raise UserError(
            f"The labels have shape {labels.shape}. Give one label a row, or one-hot rows of {num_classes}."
        )
    if (row := first(labels != np.floor(labels))) is not None:
        raise UserError(f"The label in {locate(row)} is {labels[row]}. Labels must be whole numbers.")
    if (row := first((labels < 0) | (labels >= num_classes))) is not None:
        remedy = "Remove such rows, or give each column's label with --classes"
        if labels[row] == num_classes:
            remedy = "If the labels are 1-based, subtract 1 from each"
        raise UserError(
            f"The label in {locate(row)} is {labels[row]:g}, out of range for {num_classes} classes "
            f"(0 to {num_classes - 1}). {remedy}."
        )
    return labels.astype(np.int64)


def as_text(array: np.ndarray) -> list[str]:
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.tolist()
    ]


def _from_one_hot(rows: np.ndarray, locate: Locate) -> np.ndarray:
    if (row := first(((rows != 0).sum(axis=1) != 1) | (rows.max(axis=1) != 1))) is not None:
        raise UserError(f"The labels in {locate(row)} are not one-hot. Give each example one true class.")
    return rows.argmax(axis=1)


def _from_text(labels: list[str], class_names: Sequence[str] | None, locate: Locate) -> np.ndarray:
    names = {name: index for index, name in enumerate(class_names or ())}
    folded = {name.casefold(): index for name, index in names.items()}
    if len(folded) == len(names):
        names |= {label: folded[label.casefold()] for label in set(labels) if label.casefold() in folded}
    unknown = np.array([label not in names for label in labels], dtype=bool)
    if (row := first(unknown)) is None:
        return np.array([names[label] for label in labels], dtype=np.int64)
    if unknown.all():
        try:
            return np.array(labels, dtype=np.float64)
        except ValueError:
            row = next(row for row, label in enumerate(labels) if not label.isdecimal())
    if not labels[row]:
        raise UserError(f"The label in {locate(row)} is missing. Fill it in, or remove the row.")
    remedy = "Give class indices, or name the classes in the columns' order with --classes"
    if class_names:
        remedy = f"The classes are {shortlist(class_names)}. Correct the label, or name them with --classes"
    raise UserError(f"The label in {locate(row)} is {labels[row][:60]!r}, which is no known class. {remedy}.")
