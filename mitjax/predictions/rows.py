"""Which rows belong together: the splits of a file, and labels that come in a file of their own."""

import dataclasses

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.predictions import columns, names
from mitjax.predictions.columns import Group
from mitjax.predictions.question import Hints
from mitjax.predictions.sheet import Column, Sheet
from mitjax.text import shortlist

SPLIT_COLUMNS = ("split", "subset")

# A column of the scores and one of the labels, for each part of a row's identity.
_Key = list[tuple[Column, Column]]


def splits(sheet: Sheet, hints: Hints) -> dict[str, Sheet]:
    """The sheet's parts under `"test"`, `"val"` and, where the file does not say, `""`."""
    return _split_rows(_with_one_label(sheet)) if sheet.is_table else _split_arrays(sheet, hints)


def _split_arrays(sheet: Sheet, hints: Hints) -> dict[str, Sheet]:
    listed = next((c for c in sheet.columns if names.key(c.name) in ("classnames", "classes")), None)
    parts: dict[str, list[Column]] = {}
    # Those that start with our name say where the scores came from.
    for column in (c for c in sheet.columns if c is not listed and not c.name.startswith("mitjax_")):
        split = next(filter(None, map(names.SPLITS.get, names.words(column.name))), "")
        is_label = names.key(column.name) in {*names.LABELS, names.key(hints.label_column or "label")}
        parts.setdefault(split, []).append(columns.as_labels(column) if is_label else column)
    flagged = set(map(names.key, hints.score_columns or ()))
    roles = {split: {names.key(column.name) for column in part} for split, part in parts.items()}
    scored = {s for s in parts if any(role in flagged or names.parse(role).is_plain for role in roles[s])}
    labelled = {split for split in parts if roles[split] & names.LABELS}
    # As in scikit-learn's `y_test, y_prob`, only some of a split's arrays may bear its name.
    main = "test" if "test" in parts else "val"
    both = {"", main}
    if both <= parts.keys() and not (both <= scored or both <= labelled):
        parts[main] += parts.pop("")
        scored |= {main} if "" in scored else set()
    if scored and (bare := labelled - scored - {""}):
        raise UserError(f"It has {min(bare)} labels but no `{min(bare)}_logits` or probabilities. Add them.")
    kept = {split: part for split, part in parts.items() if split in scored or not scored} or {"": []}
    return {
        split: dataclasses.replace(sheet, columns=part, class_names=listed) for split, part in kept.items()
    }


def _split_rows(sheet: Sheet) -> dict[str, Sheet]:
    found = [c for c in sheet.columns if names.key(c.name) in SPLIT_COLUMNS and not columns.is_numeric(c)]
    if not found:
        return {"": sheet}
    marks = found[0].texts(lambda text: names.SPLITS.get(names.key(text), ""))
    if (row := checks.first(marks == "")) is not None:
        raise UserError(
            f"The split in {sheet.locate(row)} is {found[0].texts()[row][:40]!r}. Keep only rows marked "
            "`val` or `test`, or remove that column."
        )
    return {split: sheet.take(np.flatnonzero(marks == split)) for split in ("test", "val") if split in marks}


def _with_one_label(sheet: Sheet) -> Sheet:
    """Turns the one-hot columns `label_0, label_1, …` into one array."""
    parsed = {column: names.parse(column.name) for column in sheet.columns}
    hot = [c for c, name in parsed.items() if name.stem in names.LABELS and name.rest.isdecimal()]
    if len(hot) < 2 or any(map(columns.fractions, hot)) or columns.named(sheet.columns, names.LABELS):
        return sheet
    hot.sort(key=lambda column: int(parsed[column].rest))
    label = Column(
        "label", lambda: checks.as_labels(columns.matrix(hot, "values"), len(hot), None, sheet.locate)
    )
    return dataclasses.replace(sheet, columns=[*(c for c in sheet.columns if c not in hot), label])


def labels_for(scores: Sheet, labels: Sheet, hints: Hints) -> tuple[Column, Sheet]:
    """The labels in the order of the scores, and the rows of their sheet that they came from."""
    key = _find_key(scores, labels, hints) if labels.has_names and scores.has_names else []
    if key and (rows := _join(key, scores, is_asked=hints.id_column is not None)) is not None:
        labels = labels.take(rows)
    elif labels.is_table and not labels.has_names:
        labels = _without_heading(labels, len(scores.columns[0]))
    taken = [
        column.name for column in (*columns.ids(labels, hints.id_column), *(theirs for _, theirs in key))
    ]
    # Kaggle's solutions mark each row's usage as public or private.
    found = [c for c in columns.unindexed(labels) if c.name not in taken and names.key(c.name) != "usage"]
    if hints.label_column is not None and (labels.has_names or labels.is_table):
        found = [columns.find(labels, hints.label_column, "label column")]
    found = columns.named(found, *names.LABEL_RANKS) or found
    if len(found) > 1 and labels.is_table and all(columns.classes_in(c).keys() <= {"0", "1"} for c in found):
        positions = checks.as_labels(columns.matrix(found, "values"), len(found), locate=labels.locate)
        headings = [column.name for column in found]
        own = (names.parse(column.name, names.Classes(headings)).rest for column in scores.columns)
        by_name = labels.has_names and names.Classes(own).order_of(headings)
        found = [Column("", lambda: np.array(headings)[positions] if by_name else positions)]
    if len(found) != 1:
        rivals = shortlist([column.name for column in found or labels.columns])
        raise UserError(f"Any of {rivals} could hold the labels. Name the right one with --label-column.")
    return columns.as_labels(found[0]), labels


def _without_heading(labels: Sheet, num_rows: int) -> Sheet:
    """Above labels that are names, only the count of rows tells a heading from a label."""
    texts = labels.columns[-1].texts()
    if len(texts) == num_rows + 1 and texts[0] == "0":
        raise UserError(
            f"It has {len(texts):,} labels for {num_rows:,} rows of scores. If the first, 0, is the heading "
            "that pandas gives an unnamed column, change it to `label`."
        )
    is_heading = len(texts) == num_rows + 1 and np.isnan(labels.columns[-1].values[0])
    return labels.take(np.arange(1, len(texts))) if is_heading and texts[0] not in texts[1:] else labels


def _find_key(scores: Sheet, labels: Sheet, hints: Hints) -> _Key:
    """The likeliest columns that tell the labels' rows apart. Empty if the rows can only go by position."""
    ours, theirs = (columns.ids(sheet, hints.id_column) or columns.ids(sheet) for sheet in (scores, labels))
    if hints.id_column is not None and not any(
        columns.ids(each, hints.id_column) for each in (scores, labels)
    ):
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


def _join(key: _Key, scores: Sheet, is_asked: bool) -> np.ndarray | None:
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


def _namesakes(ours: Group, theirs: Group) -> _Key:
    by_name = {names.key(column.name): column for column in theirs}
    return [(column, by_name[key]) for column in ours if (key := names.key(column.name)) in by_name]


def _with_the_same_values(ours: Group, theirs: Group) -> _Key:
    """Distinct values under two names, such as `image` and `name`."""
    ours, theirs = ([column for column in side if _share_distinct(column) == 1] for side in (ours, theirs))
    values = {column: set(column.ids().tolist()) for column in (*ours, *theirs)}
    return [(a, b) for a in ours for b in theirs if 2 * len(values[a] & values[b]) > len(a)][:1]


def _may_identify(column: Column) -> bool:
    is_label = names.key(column.name) in names.LABELS | names.PREDICTED
    return not is_label and columns.width(column) == 1 and not columns.fractions(column)


def _share_distinct(column: Column) -> float:
    return len(set(column.ids().tolist())) / len(column)
