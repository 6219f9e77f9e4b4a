"""Which column of scores each label refers to."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.formats import kinds, names
from mitjax.formats.raw import RawSplit
from mitjax.text import shortlist

_TRUTH_VALUES = {"false": "0", "true": "1"}


def canonical(labels: np.ndarray, class_names: Sequence[str] | None = None) -> np.ndarray:
    """Text in which 3, 3.0 and 3,0 are one label, and so are TRUE and 1."""
    known = {name.casefold() for name in class_names or ()}

    def spell(label: str) -> str:
        label = names.clean(label)
        if label.casefold() in known:
            return label
        try:
            number = float(label.replace(",", "."))
        except ValueError:
            return _TRUTH_VALUES.get(label.casefold(), label)
        return str(int(number)) if number.is_integer() and "_" not in label else label

    texts = checks.as_text(labels)
    spellings = {label: spell(label) for label in set(texts)}
    return np.array([spellings[label] for label in texts], dtype=np.dtypes.StringDType())


def match_classes(
    raw: RawSplit, labels: np.ndarray, listed: Sequence[str] | None, warnings: list[str]
) -> tuple[RawSplit, np.ndarray]:
    """The split and its labels, such that each label is in `class_names` or is a column's position."""
    if labels.ndim == 1 and (labels.dtype.kind in "SUT" or listed or raw.is_table):
        labels = canonical(labels, listed or raw.class_names)
    if listed:
        raw = _as_listed(raw, listed)
    elif raw.is_table and raw.class_names:
        seen = set(map(str, range(labels.shape[-1]))) if labels.ndim > 1 else set(labels.tolist())
        if _are_numbers(raw.class_names):
            raw = _numbered(raw, seen if labels.ndim == 1 else {"0"})
        else:
            raw = _named(raw, seen, warnings)
    num_classes = max(raw.scores.shape[1], 2)
    if raw.class_names and len(raw.class_names) != num_classes:
        raise UserError(
            f"It has scores for {num_classes} classes, but {len(raw.class_names)} class names. "
            "Give one name a column with --classes."
        )
    return raw, labels


def _are_numbers(texts: Sequence[str] | set[str]) -> bool:
    return all(text.removeprefix("-").isdecimal() for text in texts)


def _with_columns(raw: RawSplit, columns: list[int]) -> RawSplit:
    if columns == list(range(raw.scores.shape[1])):
        return raw
    class_names = [(raw.class_names or [])[index] for index in columns]
    return dataclasses.replace(raw, scores=raw.scores[:, columns], class_names=class_names)


def _as_listed(raw: RawSplit, listed: Sequence[str]) -> RawSplit:
    """Columns that have those names keep them; any others take them in order."""
    own = {name.casefold(): index for index, name in enumerate(raw.class_names or ())}
    if (
        len(own) == raw.scores.shape[1]
        and not _are_numbers(listed)
        and all(n.casefold() in own for n in listed)
    ):
        return _with_columns(raw, [own[name.casefold()] for name in listed])
    return dataclasses.replace(raw, class_names=listed)


def _numbered(raw: RawSplit, seen: set[str]) -> RawSplit:
    numbers = list(raw.class_names or ())
    positions = list(map(str, range(len(numbers))))
    counts_from_one = numbers == [*positions[1:], str(len(numbers))]
    if numbers == positions or (counts_from_one and "0" in seen and numbers[-1] not in seen):
        return dataclasses.replace(raw, class_names=None)
    if counts_from_one and seen <= set(positions[1:]):
        raise UserError(
            "Its columns count from 1, and the labels could count from 0 or from 1. Give the label of each "
            f"column with --classes, such as --classes {','.join(numbers[:3])}{',…' * (len(numbers) > 3)}."
        )
    return raw


def _named(raw: RawSplit, seen: set[str], warnings: list[str]) -> RawSplit:
    columns, seen = list(raw.class_names or ()), {label.casefold() for label in seen}
    used = [index for index, name in enumerate(columns) if name.casefold() in seen]
    if not used and _are_numbers(seen):
        used = list(range(min(len(columns), max(map(int, seen)) + 1)))
        warnings.append(
            "The labels are numbers and the columns are names, so the columns count from 0 in this order: "
            f"{shortlist(columns)}. For another order, pass --classes."
        )
    if not raw.has_unsure_columns or len(used) in (0, len(columns)):
        return raw
    # A numeric column that no label refers to may be a rare class, or no class at all. Sums can tell.
    if kinds.probability_rows(raw.scores).all() or kinds.from_percent(raw.scores) is not None:
        return raw
    if len(used) > 1 and kinds.probability_rows(raw.scores[:, used]).all():
        return _with_columns(raw, used)
    extra = shortlist([name for index, name in enumerate(columns) if index not in used])
    raise UserError(
        f"No label refers to {extra}, which may or may not be classes. List the classes with --classes."
    )
