"""Which column of a table is which."""

import dataclasses
import re
from collections import defaultdict

from mitjax.errors import UserError, unknown
from mitjax.formats import names
from mitjax.formats.raw import LOGITS, Hints
from mitjax.formats.text import Table, is_number
from mitjax.text import shortlist

# `logit_3`, `V3`, `p[3]` or a bare `3`
_NUMBERED = re.compile(r"(\D*?)[\W_]*(\d{1,9})\W*")
# `prob_cat`, `P(cat)` or tidymodels' `.pred_cat`
_NAMED = re.compile(r"\W*([^\W_]+)(?:[\s_.:-]+(.+)|[(\[](.+)[)\]])")
_SCORE_PREFIXES = (*names.SCORES, "pred")

# (class, column) for each member
Family = list[tuple[str, int]]


@dataclasses.dataclass
class Columns:
    scores: list[int]
    label: int | None = None
    one_hot: list[int] = dataclasses.field(default_factory=list)
    predicted: int | None = None
    split: int | None = None
    named_kind: str | None = None
    class_names: list[str] | None = None
    unsure: bool = False


def find_columns(table: Table, hints: Hints, needs_label: bool) -> Columns:
    if table.header is None:
        return _without_header(table, hints, needs_label)
    header = table.header
    label = find_label(header, hints.label_column)
    one_hot = _one_hot(header) if label is None else []
    if label is None and not one_hot and needs_label:
        raise UserError(
            f"None of its columns ({shortlist(header)}) is known as the label. Name that column with "
            "--label-column, or give the labels with --labels."
        )
    splits = (index for index, name in enumerate(header) if names.key(name) in ("split", "subset"))
    split = next((index for index in splits if not table.holds_numbers(index)), None)
    taken = {label, split, *one_hot}
    others = {index: name for index, name in enumerate(header) if index not in taken}
    if 0 in others and table.counts_rows(0):
        del others[0]
    label_texts = set() if label is None else {names.key(text) for text in table.column(label)}
    families = _families(others, table, label_texts)
    columns = (
        _listed(others, hints)
        or _best_family({p: families[p] for p in families if p in (*_SCORE_PREFIXES, "")}, hints)
        or _single(others, table, hints, label_texts)
        or _best_family(families, hints)
        or _class_named(others, table, label_texts)
    )
    return dataclasses.replace(columns, label=label, one_hot=one_hot, split=split)


def find_label(header: list[str], label_column: str | None) -> int | None:
    keys = [names.key(name) for name in header]
    if label_column is not None:
        if label_column in header:
            return header.index(label_column)
        if names.key(label_column) not in keys:
            raise unknown("label column", label_column, [repr(name)[1:-1] for name in header[:50]])
        return keys.index(names.key(label_column))
    # `true` and `y` can also be classes, so they come last.
    for known in (names.TRUE_LABELS - {"true"}, names.PLAIN_LABELS - {"y"}, {"true", "y"}):
        found = [index for index, key in enumerate(keys) if key in known]
        if len(found) > 1:
            rivals = shortlist([header[index] for index in found])
            raise UserError(f"Each of the columns {rivals} could be the label. Choose with --label-column.")
        if found:
            return found[0]
    return None


def _one_hot(header: list[str]) -> list[int]:
    """The columns `label_0, label_1, …`, ordered by their number."""
    matches = {index: _NUMBERED.fullmatch(name) for index, name in enumerate(header)}
    found = sorted(
        (int(m[2]), index) for index, m in matches.items() if m and names.key(m[1]) in names.LABELS
    )
    return [index for _, index in found] if len(found) > 1 else []


def _without_header(table: Table, hints: Hints, needs_label: bool) -> Columns:
    scores = list(range(1 if table.width > 1 and table.counts_rows(0) else 0, table.width))
    if hints.label_column is not None:
        raise UserError(f"It has no header with a column {hints.label_column!r}. Add one, or use --labels.")
    if not needs_label:
        return Columns(scores)
    whole = [index for index in scores if all(map(_is_whole, table.column(index)))]
    if len(whole) != 1 or len(scores) < 2:
        raise UserError(
            "It has no header that names a label column. Add one such as `logit_0,logit_1,label`, or give "
            "the labels with --labels."
        )
    return Columns([index for index in scores if index != whole[0]], label=whole[0])


def _is_whole(cell: str) -> bool:
    try:
        return float(cell.replace(",", ".")).is_integer()
    except ValueError:
        return False


def _listed(others: dict[int, str], hints: Hints) -> Columns | None:
    """The columns that --classes names."""
    wanted = [name.casefold() for name in hints.classes or ()]
    found = {name.casefold(): index for index, name in others.items()}
    if not wanted or not all(name in found for name in wanted):
        return None
    _check_distinct([name for name in others.values() if name.casefold() in wanted])
    return Columns([found[name] for name in wanted], class_names=list(hints.classes or ()))


def _families(others: dict[int, str], table: Table, label_texts: set[str]) -> dict[str, Family]:
    """Columns that share a prefix, and end in a class's number or name."""
    families: dict[str, Family] = defaultdict(list)
    for index, name in others.items():
        if names.is_row_name(name) or names.key(name) in names.PREDICTED:
            continue
        named, numbered = _NAMED.fullmatch(name), _NUMBERED.fullmatch(name)
        prefix, rest = (names.key(named[1]), named[2] or named[3]) if named else ("", "")
        if prefix in _SCORE_PREFIXES and (not numbered or names.key(rest) in label_texts):
            families[prefix].append((rest, index))
        elif numbered and (prefix := names.key(numbered[1]).removesuffix("class")) in _SCORE_PREFIXES:
            families[prefix].append((str(int(numbered[2])), index))
        elif numbered and table.holds_numbers(index):
            families[prefix].append((name if is_number(name) else str(int(numbered[2])), index))
    labels_name_columns = any(
        names.key(name) in label_texts for name in others.values() if not is_number(name)
    )

    def is_scores(prefix: str, family: Family) -> bool:
        if prefix in _SCORE_PREFIXES or all(is_number(others[index]) for _, index in family):
            return True
        # `V1, V2` number the classes. `n01440764` does not, nor `feature_1` beside columns that labels name.
        return not labels_name_columns and min(int(number) for number, _ in family) <= 1

    return {
        prefix: family for prefix, family in families.items() if len(family) > 1 and is_scores(prefix, family)
    }


def _best_family(families: dict[str, Family], hints: Hints) -> Columns | None:
    wanted = [prefix for prefix in families if names.SCORES.get(prefix) == (hints.kind or LOGITS)]
    prefixes = wanted or [prefix for prefix in families if names.SCORES.get(prefix)] or list(families)
    if len(prefixes) > 1:
        raise UserError(
            f"Its columns form several groups ({shortlist(prefixes)}). Keep one, or name its columns "
            "with --classes."
        )
    if not prefixes:
        return None
    family = families[prefixes[0]]
    if all(name.removeprefix("-").isdecimal() for name, _ in family):
        family = sorted(family, key=lambda member: int(member[0]))
    class_names = [name for name, _ in family]
    _check_distinct(class_names)
    return Columns(
        [index for _, index in family], named_kind=names.SCORES.get(prefixes[0]), class_names=class_names
    )


def _single(others: dict[int, str], table: Table, hints: Hints, label_texts: set[str]) -> Columns | None:
    """One column of scores: the second class's of two, or the top label's confidence."""
    keys, numeric = {index: names.key(name) for index, name in others.items()}, _numeric(others, table)
    if sum(key in label_texts for key in keys.values()) > 1 or 2 < len(label_texts) < len(numeric) - 2:
        return None  # The columns are named for classes, even if one of them is `score`.
    predicted = next((index for index, key in keys.items() if key in names.PREDICTED), None)
    confidences = [index for index, key in keys.items() if key in names.CONFIDENCES]
    if confidences and predicted is not None:
        return Columns(confidences[:1], predicted=predicted)
    if confidences and len(numeric) == 1 and not hints.classes:
        raise UserError(
            f"It has {others[confidences[0]]!r} but no predicted label. Add a column `pred_label`, or, if "
            "this is the probability of the second of two classes, list them, as in --classes 0,1."
        )
    keys = {index: re.sub(r"(class)?(1|pos|positive)$", "", key) for index, key in keys.items()}
    scores = [index for index, key in keys.items() if key in names.SCORES]
    scores = [index for index in scores if names.SCORES[keys[index]] == LOGITS] or scores
    if len(scores) > 1:
        rivals = shortlist([others[index] for index in scores])
        raise UserError(f"Each of the columns {rivals} could be the score. Keep only one of them.")
    if scores:
        return Columns(scores, predicted=predicted, named_kind=names.SCORES[keys[scores[0]]])
    # A lone column of numbers is the score under any name but the first class's, such as `prob_0`.
    if (
        len(numeric) == 1
        and len(label_texts) <= 2
        and not keys[min(numeric)].endswith(("0", "neg", "negative"))
    ):
        return Columns(list(numeric))
    return Columns([0]) if table.width == 1 and others else None


def _class_named(others: dict[int, str], table: Table, label_texts: set[str]) -> Columns:
    derived = names.PREDICTED | names.CONFIDENCES | {"correct"}
    numeric = _numeric(others, table)
    scores = [
        index
        for index, name in others.items()
        if (name and names.key(name) in label_texts) or (index in numeric and names.key(name) not in derived)
    ]
    class_names = [others[index] for index in scores]
    if len(scores) < 2:
        raise UserError(
            f"Its columns ({shortlist(table.header or [])}) hold no scores under a known name. Use "
            "`logit_0, logit_1, …`, `prob_0, prob_1, …` or the classes' names; `score` for the second of two "
            "classes; or `pred_label` and `confidence`."
        )
    _check_distinct(class_names)
    return Columns(scores, class_names=class_names, unsure=True)


def _numeric(others: dict[int, str], table: Table) -> set[int]:
    return {
        index for index, name in others.items() if not names.is_row_name(name) and table.holds_numbers(index)
    }


def _check_distinct(class_names: list[str]) -> None:
    if len(set(class_names)) < len(class_names):
        repeated = next(name for name in class_names if class_names.count(name) > 1)
        raise UserError(f"More than one column stands for the class {repeated!r}. Keep one of them.")
