"""Which columns could hold the true labels, the predicted labels, the ids and the scores."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError, unknown
from mitjax.formats.cells.sheet import Column, Sheet
from mitjax.formats.meaning import kinds, names
from mitjax.formats.meaning.hints import LOGITS, PROBABILITIES, Hints
from mitjax.formats.meaning.names import Classes, Name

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


def ids(sheet: Sheet, hints: Hints) -> Group:
    if hints.id_column is not None:
        return [column for column in sheet.columns if names.key(column.name) == names.key(hints.id_column)]
    found = [column for column in sheet.columns if names.is_id(column.name)]
    # An archive may hold whole images under such a name.
    found = [c for c in found if sheet.is_table or names.key(c.name).endswith(("id", "ids"))]
    return sorted((c for c in found if width(c) == 1), key=lambda column: names.key(column.name) != "id")


def unindexed(sheet: Sheet) -> Group:
    """The columns, without those that only number the rows."""
    columns = [column for column in sheet.columns if not (sheet.has_names and names.is_index(column.name))]
    is_nameless = sheet.is_table and len(columns) > 1 and names.key(columns[0].name) not in names.LABELS
    return columns[is_nameless and counts_rows(columns[0]) :]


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
    return parts[0] if len(parts) == 1 else np.concatenate([each.T for each in parts]).T


def agreement(one: Column, other: Column) -> float:
    """How often two columns hold the same class; 0 if their classes are mostly different ones."""
    if width(one) > 1 or len(one) != len(other) or fractions(one) or len(one.categories[0]) > 5000:
        return 0
    ours, theirs = (set(map(str.casefold, classes_in(column))) for column in (one, other))
    if 2 * len(ours & theirs) < len(ours | theirs):
        return 0
    return np.equal(*(c.texts(lambda text: names.canonical(text).casefold()) for c in (one, other))).mean()


def like(predicted: Column, candidates: Group) -> Group:
    """The other columns that hold much the same classes, with the one that agrees best first."""
    others = [
        c for c in candidates if names.key(c.name) not in names.PREDICTED | {"fold", "kfold", "correct"}
    ]
    shares = {column: agreement(column, predicted) for column in others if column is not predicted}
    return sorted(filter(shares.get, shares), key=lambda column: -shares[column])


def as_labels(column: Column) -> Column:
    """One label a row, from a row or column vector or from one-hot rows."""

    def read() -> np.ndarray:
        is_flat = column.values.ndim < 2 or column.values.size in column.values.shape
        return column.values.ravel() if is_flat else checks.as_labels(column.values, width(column))

    return Column(column.name, read) if type(column) is Column else column


def score_groups(parsed: dict[Column, Name], classes: Classes, kind: str | None) -> Iterator[list[Group]]:
    """Groups of columns that may be the scores, in three steps of falling certainty.

    1. Every class's score, where the names or the sums prove it.
    2. Columns with the name of a score, and columns with bare numbers as names.
    3. Any other columns of fractions.

    Where one model's scores are there in several forms, those named as `kind` stand for all.
    """

    def preferred(groups: list[Group]) -> list[Group]:
        wanted = [group for group in groups if parsed[group[0]].kind == (kind or LOGITS)]
        return wanted or [group for group in groups if parsed[group[0]].kind] or groups

    families: dict[str, Group] = defaultdict(list)
    for column, name in parsed.items():
        if name.rest and width(column) == 1:
            families[name.stem].append(column)
    proven = [[c] for c, name in parsed.items() if width(c) > 1 and name.is_plain]
    numbered: list[Group] = []
    others: list[Group] = []
    for stem, members in families.items():
        counted = [c for c in members if names.is_integer(parsed[c].rest)]
        labelled = [c for c in members if parsed[c].rest in classes and c not in counted]
        if len(counted) > 1 and len(labelled) < 2:
            members = sorted(counted, key=lambda column: int(parsed[column].rest))
        likely = [c for c in members if stem or c in counted or c in labelled or fractions(c) > 0.05]
        subsets = (
            members,
            likely,
            [c for c in members if kinds.in_range(matrix([c])).mean() > 0.9],
            labelled,
        )
        shares = [kinds.share_of_probabilities(matrix(each)) if len(each) > 1 else 0 for each in subsets]
        best = subsets[int(np.argmax(shares))]
        if max(shares) > 0.5 and (labelled or parsed[best[0]].kind or any(map(fractions, best))):
            proven.append(best)
        elif len(labelled) > 1:  # A column that no label names may be a rare class, or no class at all.
            proven += [likely] if stem or likely == labelled else [labelled, likely]
        elif len(likely) > 1 and parsed[likely[0]].kind == LOGITS:
            proven.append(likely)
        elif len(likely) > 1:
            is_scores = parsed[likely[0]].kind is not None or (not stem and len(counted) > 1)
            (numbered if is_scores else others).append(likely)
    yield preferred(proven)

    singles = [c for c in parsed if width(c) == 1]
    in_range = [c for c in singles if fractions(c) > 0.05 and kinds.in_range(matrix([c])).mean() > 0.9]
    plain = [c for c in singles if parsed[c].is_plain]
    # `churn_probability` is a score, and `credit_score` is not.
    qualified = [c for c in singles if parsed[c].rest and parsed[c].kind == LOGITS]
    qualified += [c for c in in_range if parsed[c].rest and parsed[c].kind == PROBABILITIES]
    plain = [c for c in plain if parsed[c].kind == (kind or LOGITS)] or plain
    yield numbered + [[column] for column in plain + qualified]

    measured = [column for column in singles if fractions(column) > 0.05]
    yield others + [[column] for column in (measured if len(measured) == 1 else in_range)]
