"""Finds columns by name, and says what sort of values they hold."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError, unknown
from mitjax.predictions import names
from mitjax.predictions.sheet import Column, Pickled, Sheet

Group = list[Column]


def find(sheet: Sheet, name: str, role: str) -> Column:
    """The column that a flag names, as it is spelled or nearly so."""
    for spell in (str, names.key):
        found = [column for column in sheet.columns if spell(column.name) == spell(name)]
        if len(found) > 1:
            raise UserError(f"More than one column is called {name!r}. Rename one of them.")
        if found:
            return found[0]
    raise unknown(role, name, [repr(column.name)[1:-1] for column in sheet.columns[:50]])


def named(columns: Iterable[Column], *ranks: Iterable[str]) -> Group:
    """The columns of classes under the first of those sets of names that occurs."""
    found = ([c for c in columns if names.key(c.name) in rank and fractions(c) < 0.3] for rank in ranks)
    return next(filter(None, found), [])


def ids(sheet: Sheet, id_column: str | None = None) -> Group:
    if id_column is not None:
        return [column for column in sheet.columns if names.key(column.name) == names.key(id_column)]
    found = [column for column in sheet.columns if names.is_id(column.name)]
    if not sheet.is_table:  # An archive may hold whole images under such a name.
        found = [column for column in found if names.key(column.name).endswith(("id", "ids"))]
    return sorted(filter(_is_plain_vector, found), key=lambda column: names.key(column.name) != "id")


def _is_plain_vector(column: Column) -> bool:
    try:
        return width(column) == 1
    except Pickled:
        return False


def unindexed(sheet: Sheet) -> Group:
    """The columns, without those that only number the rows."""
    indices = [column for column in sheet.columns if sheet.has_names and names.is_index(column.name)]
    columns = [c for c in sheet.columns if c not in indices or (c.name and is_measured(c))]  # a class `row`
    may_count = sheet.is_table and len(columns) > 1 and names.key(columns[0].name) not in names.LABELS
    return columns[1:] if may_count and counts_rows(columns[0]) else columns


def counts_rows(column: Column) -> bool:
    """Whether it runs 0, 1, 2, … or 1, 2, 3, …. Over three rows or fewer, labels often do that too."""
    if len(column) < 4 or width(column) > 1 or not is_numeric(column) or fractions(column):
        return False
    return column.values[0] in (0, 1) and bool((np.diff(column.values) == 1).all())


def width(column: Column) -> int:
    return column.sample.shape[-1] if column.sample.ndim > 1 else 1


def is_numeric(column: Column) -> bool:
    return column.sample.dtype.kind in "biuf" and np.isnan(column.sample).mean() < 0.5


def fractions(column: Column) -> float:
    """The share of its values that are not whole. Classes, counts and ids have none."""
    return float(np.mean(column.sample > np.floor(column.sample))) if column.sample.dtype.kind == "f" else 0


def is_measured(column: Column) -> bool:
    return fractions(column) > 0.05


def classes_in(column: Column | None) -> Counter[str]:
    """The number of rows of each class."""
    found: Counter[str] = Counter()
    if column is not None:
        for text, count in zip(column.categories[0], np.bincount(column.categories[1]).tolist(), strict=True):
            found[names.canonical(text)] += count * bool(text)
    return +found


def matrix(group: Group, part: str = "sample") -> np.ndarray:
    """The columns' `sample` or `values`, side by side."""
    parts = [checks.as_numbers(getattr(column, part), "scores") for column in group]
    parts = [each[:, None] if each.ndim == 1 else each for each in parts]
    for each in parts:
        checks.check_shapes(each.shape, parts[0].shape[:1], min_columns=1)
    if len(parts) == 1:
        return parts[0]
    dtype = np.result_type(*{each.dtype for each in parts})
    found = np.empty((len(parts[0]), sum(each.shape[1] for each in parts)), dtype)
    for start in range(0, len(found), 4096):  # Blocks that fit the cache are several times faster.
        found[start : start + 4096] = np.concatenate([each[start : start + 4096].T for each in parts]).T
    return found


def agreement(one: Column, other: Column) -> float:
    """How often two columns hold the same class; 0 if their classes are mostly different ones."""
    if width(one) > 1 or len(one) != len(other) or fractions(one) or len(one.categories[0]) > 5000:
        return 0
    ours, theirs = (set(map(str.casefold, classes_in(column))) for column in (one, other))
    if 2 * len(ours & theirs) < len(ours | theirs):
        return 0
    return np.equal(*(c.texts(lambda text: names.canonical(text).casefold()) for c in (one, other))).mean()


def like(column: Column, others: Group) -> Group:
    """A few other columns that hold much the same classes, with the one that agrees best first."""
    others = [c for c in others if names.key(c.name) not in names.PREDICTED | {"fold", "kfold", "correct"}]
    shares = {other: agreement(other, column) for other in others}
    return sorted(filter(shares.get, shares), key=lambda other: -shares[other])[:8]


def as_labels(column: Column) -> Column:
    """One label a row, from a row or column vector or from one-hot rows."""

    def read() -> np.ndarray:
        is_flat = column.values.ndim < 2 or column.values.size in column.values.shape
        return column.values.ravel() if is_flat else checks.as_labels(column.values, width(column))

    return Column(column.name, read) if type(column) is Column else column
