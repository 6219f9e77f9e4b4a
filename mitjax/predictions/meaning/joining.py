"""Finds what identifies a row in both the scores and their labels, and joins the two by it."""

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.predictions.cells.sheet import Column, Sheet
from mitjax.predictions.meaning import columns, names
from mitjax.predictions.meaning.columns import Group
from mitjax.predictions.meaning.hints import Hints

# A column of the scores and one of the labels, for each part of a row's identity.
Key = list[tuple[Column, Column]]


def find_key(scores: Sheet, labels: Sheet, hints: Hints) -> Key:
    """The likeliest columns that tell the labels' rows apart. Empty if the rows can only go by position."""
    ours, theirs = (columns.ids(sheet, hints) or columns.ids(sheet, Hints()) for sheet in (scores, labels))
    if hints.id_column is not None and not columns.ids(scores, hints) + columns.ids(labels, hints):
        columns.find(labels, hints.id_column, "id column")  # Raises, and suggests a name.
    named = _namesakes(ours, theirs) or list(zip(ours[:1], theirs[:1], strict=False))
    # A patient's id recurs, and an image's does not.
    best = sorted(named, key=lambda pair: -_share_distinct(pair[1]))[:1]
    is_settled = best and (hints.id_column is not None or _share_distinct(best[0][1]) == 1)
    if is_settled or not (scores.is_table and labels.is_table and labels.columns[1:]):
        return best

    ours, theirs = (list(filter(_may_identify, sheet.columns)) for sheet in (scores, labels))
    shared = _namesakes(ours, theirs)
    # An index comes last, for it may be fresh.
    features = [pair for pair in shared if not names.is_index(pair[0].name)]
    if single := [pair for pair in features if _share_distinct(pair[1]) == 1][:1]:
        return single
    if 0 < len(features) < len(columns.unindexed(labels)):
        return features
    return (
        best or [pair for pair in shared if pair not in features][:1] or _with_the_same_values(ours, theirs)
    )


def join(key: Key, scores: Sheet, is_asked: bool) -> np.ndarray | None:
    """The row of labels for each row of scores, or None if they are paired by position."""
    wanted, offered = (_identities(list(side)) for side in zip(*key, strict=True))
    if wanted == offered:
        return None
    row_of = {text: row for row, text in enumerate(offered)}
    rows = np.array([row_of.get(text, -1) for text in wanted])
    # pandas numbers the rows of a bare array afresh, which says nothing about them.
    ours, theirs = key[0]
    is_vague = any(names.is_index(each.name) for each in key[0]) or not (
        names.key(ours.name) == names.key(theirs.name) or all(names.is_id(each.name) for each in key[0])
    )
    if is_vague and not is_asked and (columns.counts_rows(ours) or columns.counts_rows(theirs)):
        if (rows < 0).any():
            return None
        raise UserError(
            "Its index is in another order than that of the scores. To join the rows by it, call it `id` in "
            "both files. To pair them by position, remove it from one file."
        )
    if (row := checks.first(rows < 0)) is not None:
        raise UserError(
            f"It has no label for the id {wanted[row][:60]!r}, in {scores.locate(row)} of the scores. Give "
            "the same examples' labels, or name the shared column with --id-column."
        )
    if len(row_of) < len(offered):
        repeated = next(text for row, text in enumerate(offered) if row_of[text] != row)
        raise UserError(
            f"Its rows are in another order than the scores, and it has the id {repeated[:60]!r} twice. Name "
            "distinct ids with --id-column."
        )
    return rows


def _identities(parts: Group) -> list[str]:
    each = [column.ids().tolist() for column in parts]
    return each[0] if len(each) == 1 else list(map(", ".join, zip(*each, strict=True)))


def _namesakes(ours: Group, theirs: Group) -> Key:
    by_name = {names.key(column.name): column for column in theirs}
    return [(column, by_name[key]) for column in ours if (key := names.key(column.name)) in by_name]


def _with_the_same_values(ours: Group, theirs: Group) -> Key:
    """Distinct values under two names, such as `image` and `name`."""
    ours, theirs = ([column for column in side if _share_distinct(column) == 1] for side in (ours, theirs))
    values = {column: set(column.ids().tolist()) for column in (*ours, *theirs)}
    return [(a, b) for a in ours for b in theirs if 2 * len(values[a] & values[b]) > len(a)][:1]


def _may_identify(column: Column) -> bool:
    is_label = names.key(column.name) in names.LABELS | names.PREDICTED
    return not is_label and columns.width(column) == 1 and not columns.fractions(column)


def _share_distinct(column: Column) -> float:
    return len(set(column.ids().tolist())) / len(column)
