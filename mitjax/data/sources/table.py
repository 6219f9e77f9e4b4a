"""A table that lists image files with their labels, and perhaps with their splits and groups."""

import contextlib
import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax.data.source import SPLIT_NAMES, Contents, Examples, Found, best_split, check_classes
from mitjax.data.sources import listed_files
from mitjax.data.sources.layout import split_of
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.predictions import names
from mitjax.predictions.file_types import open_sheet
from mitjax.predictions.sheet import Column, Headings, Sheet
from mitjax.text import one_line, shortlist

# Workbooks and JSON are among them so that the reader of tables can say what to do with one.
_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", ".xlsx", ".xls", ".ods", ".json", ".jsonl")
# Patterns for headings, in lower case and without punctuation. The first that fits any heading wins.
_IMAGE = "(image|img|photo|picture)s?"
_FILE_HEADINGS = (
    f"({_IMAGE}|rel|relative|full)?(file)?paths?",
    f"({_IMAGE})?(files?|filenames?|fname)",
    f"{_IMAGE}(name)?",
    f"({_IMAGE}|file)ids?",
    "id|idcode|uid|uuid|name",
)
_LABEL_HEADINGS = (
    *("|".join(rank) for rank in names.LABEL_RANKS),
    "(class|label|category)name|category|categoryid|species|breed|diagnosis|dx|choice",
)
_SPLIT_HEADINGS = "(data)?(split|set)|subset|partition|phase|usage"
_SPLITS = SPLIT_NAMES | {"dev": "val"}
# What programs write for no value. A class may have such a name too.
_NO_VALUE = re.compile(r"n/?a|nan|null|none|<na>|\?", re.IGNORECASE)
_NO_LABEL = re.compile(f"|-1?|unknown|unlabell?ed|{_NO_VALUE.pattern}", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
_CONTROL = re.compile(r"[\0-\x1f\x7f]")
_MAX_NAMED = 20


class TableKeys(NamedTuple):
    """The keys below `data` that say how a table is read."""

    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    image_folder: str | None = None

    @classmethod
    def of(cls, data: Any) -> "TableKeys":
        return cls(*map(data.get, cls._fields))


class _Row(NamedTuple):
    """`number` counts from the first row below the header."""

    number: int
    name: str
    label: str
    split: str
    group: str | None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def find(table: Path, keys: TableKeys) -> Found:
    """A whole data set, to train on."""
    sheet = _open(table, keys)
    rows, warnings = _labelled(_rows(table, sheet, keys))
    folder = _image_folder(table, keys.image_folder)
    found = _found(table, sheet, rows, folder, [], warnings)

    def read() -> Contents:
        check_classes(contents := found.read())
        return contents

    return found._replace(read=read)


def find_part(table: Path, keys: TableKeys, known: Sequence[str] | None) -> Found:
    """The split on which to evaluate a model with the `known` classes. Without those, it needs no labels.

    `keys` are those of the model's run, and count where they fit this table.
    """
    sheet = _open(table, keys)
    own = [key if key and _named(sheet, key) else None for key in keys[:3]]
    rows, warnings = _rows(table, sheet, TableKeys(*own), needs_labels=known is not None), list[str]()
    if known is not None:
        rows, warnings = _labelled(rows)
        classes = names.Classes(known)
        indices = {label: classes.index(label) for label in {row.label for row in rows}}
        spelled = {label: label if index is None else known[index] for label, index in indices.items()}
        rows = [row._replace(label=spelled[row.label]) for row in rows]
    split = best_split({row.split or "train" for row in rows})
    rows = [row for row in rows if row.split not in _SPLITS or row.split == split]
    # An image whose group is not known is one of its own.
    rows = [row._replace(group=f"of {row.name}") if row.group == "" else row for row in rows]
    others = [user_path(keys.image_folder).absolute()] if keys.image_folder else []
    return _found(table, sheet, rows, table.absolute().parent, others, warnings, known is not None)


def _open(table: Path, keys: TableKeys) -> Sheet:
    given = [re.escape(_plain(key)) for key in keys[:3] if key]
    known = re.compile("|".join([*given, *_FILE_HEADINGS, *_LABEL_HEADINGS, _SPLIT_HEADINGS]))
    headings = Headings(lambda name: known.fullmatch(_plain(name)) is not None, is_text=lambda name: True)
    try:
        with contextlib.ExitStack() as files:
            return open_sheet(table, headings, files)
    except UserError as error:
        raise UserError(f"Cannot read the table {table}. {error}") from error


def _rows(table: Path, sheet: Sheet, keys: TableKeys, needs_labels: bool = True) -> list[_Row]:
    """Without a column for it, a row's split is "train"."""
    columns = [each for each in sheet.columns if not names.is_index(each.name) and len(each)]
    if not columns:
        raise UserError(f"The table {table} lists no images. Give it a header, and a row for each image.")

    def choose(key: str, candidates: Sequence[Column]) -> Column:
        given = getattr(keys, key)
        found = _named(sheet, given) if given is not None else candidates
        if len(found) == 1:
            return found[0]
        role, headings = key.removesuffix("_column"), shortlist([each.name for each in sheet.columns])
        headings = headings if sheet.has_names else "unnamed, or have no heading that mitjax knows"
        problem = (
            f"has no column {given!r}" if given is not None else f"has no heading that names the {role}s"
        )
        if found:
            problem = (
                f"has the columns {shortlist([each.name for each in found])}, and each may hold the {role}s"
            )
        raise UserError(
            f"The table {table} {problem}. Its columns are {headings}. "
            f"Head the right one `{role}`, or train with --config.data.{key}=NAME."
        )

    group = None if keys.group_column is None else choose("group_column", [])
    file = choose("file_column", _headed([each for each in columns if each is not group], _FILE_HEADINGS))
    split = _split_column([each for each in columns if each.name != keys.label_column])
    rest = [each for each in columns if all(each is not taken for taken in (file, split, group))]
    # Kaggle's tables often have just two columns, as in `id,has_cactus`.
    candidates = _headed(rest, _LABEL_HEADINGS) or (
        rest if len(rest) == 1 and not names.is_id(rest[0].name) else []
    )
    count = len(file)
    return list(
        map(
            _Row,
            range(count),
            _cells(file),
            _labels(choose("label_column", candidates)) if needs_labels else [""] * count,
            [_SPLITS.get(cell.lower(), cell or "?") for cell in _cells(split)]
            if split
            else ["train"] * count,
            _values(group) if group else [None] * count,
        )
    )


def _plain(heading: str) -> str:
    return "".join(names.words(heading))


def _named(sheet: Sheet, heading: str) -> list[Column]:
    exact = [each for each in sheet.columns if each.name == heading]
    return exact or [each for each in sheet.columns if _plain(each.name) == _plain(heading)]


def _headed(columns: Sequence[Column], patterns: Sequence[str]) -> list[Column]:
    ranks = ([each for each in columns if re.fullmatch(pattern, _plain(each.name))] for pattern in patterns)
    return next(filter(None, ranks), [])


def _split_column(columns: Sequence[Column]) -> Column | None:
    """Under another heading than `split`, it must name a training split to be taken for one."""
    likely = [
        each
        for each in _headed(columns, [_SPLIT_HEADINGS])
        if "train" in {_SPLITS.get(cell.lower()) for cell in _cells(each)}
    ]
    return next(iter(_headed(columns, ["split"]) or likely), None)


def _cells(column: Column) -> list[str]:
    """As text, however the table was saved. Parquet holds a missing number as NaN."""
    cells = column.ids().tolist()
    if len(cells) != len(column):
        raise UserError(f"The column {column.name!r} holds several values in a row. Give each image one.")
    empty = "nan" if type(column) is Column else ""
    # After `, ` a parser keeps a cell's quotes. Exports of fixed width pad with NULs.
    bare = (re.sub(r'^"(.*)"$', r"\1", cell.strip("\0")) for cell in cells)
    return ["" if cell == empty else unicodedata.normalize("NFC", cell) for cell in bare]


def _values(column: Column) -> list[str]:
    """Labels or groups. Spreadsheets and pandas respell numbers and truth values, but keep all other text."""

    def spelled(cell: str) -> str:
        if _SPREADSHEET_ERROR.fullmatch(cell):
            return ""
        if cell.lower() in ("true", "false"):
            return cell.title()
        return re.sub(r"^(-?\d+)[.,]00?$", r"\1", cell.replace("\xa0", " "))

    cells = _cells(column)
    return list(map({cell: spelled(cell) for cell in set(cells)}.get, cells, cells))


def _labels(column: Column) -> list[str]:
    """Among numbers, NA is no label. Among words it is a class, such as North America."""
    labels = _values(column)
    missing = set(filter(_NO_VALUE.fullmatch, set(labels)))
    if all(map(names.is_integer, set(labels) - missing - {""})):
        return ["" if label in missing else label for label in labels]
    return labels


def _labelled(rows: list[_Row]) -> tuple[list[_Row], list[str]]:
    """Leaves out a test split without labels, as competitions give. Also returns the warnings."""
    warnings = []
    of_test, of_others = (
        {row.label for row in rows if (row.split == "test") == side} for side in (True, False)
    )
    is_no_class = of_test.isdisjoint(filter(None, of_others)) and all(map(_NO_LABEL.fullmatch, of_test))
    if of_test and any(of_others) and is_no_class:
        rows = [row for row in rows if row.split != "test"]
        warnings.append("Ignoring the table's test split, which has no labels.")
    labels = sorted({row.label for row in rows})
    if doubtful := list(filter(_NO_VALUE.fullmatch, labels)):
        warnings.append(f"Reading {shortlist(doubtful)} as a class. If it means no label, remove those rows.")
    forms = [names.canonical(label).casefold() for label in labels]
    if len(set(forms)) < len(forms):
        alike = [label for label, form in zip(labels, forms, strict=True) if forms.count(form) > 1]
        warnings.append(f"Reading {shortlist(alike)} as different classes, though their names are alike.")
    return rows, warnings


def _image_folder(table: Path, given: str | None) -> Path:
    beside = table.absolute().parent
    if given is None:
        return beside
    for folder in (user_path(given).absolute(), beside / given):
        if folder.is_dir():
            return folder
    raise UserError(
        f"data.image_folder {str(given)!r} is no folder. Give the local one that holds the images."
    )


def _found(
    table: Path,
    sheet: Sheet,
    rows: Sequence[_Row],
    folder: Path,
    other_folders: Sequence[Path],
    warnings: Sequence[str],
    needs_labels: bool = True,
) -> Found:
    by_split: dict[str, list[_Row]] = {}
    for row in rows:
        by_split.setdefault(row.split, []).append(row)
    has_splits = set(by_split) != {"train"}
    finder, matches = listed_files.Finder(folder, other_folders), dict[_Row, list[Path]]()
    for split, part in by_split.items():
        found = finder.matches([row.name for row in part], split if has_splits else split_of(table.stem))
        matches.update(zip(part, found, strict=True))
    _check(table, sheet, {row: matches[row] for row in rows}, folder, needs_labels)

    # Neither the order of the rows nor the spelling of the paths bears on the result.
    labels = sorted({row.label for row in rows})
    class_names = sorted(labels, key=int) if all(map(names.is_integer, labels)) else labels
    number = {name: index for index, name in enumerate(class_names)}

    def examples(part: Sequence[_Row]) -> Examples:
        part = sorted(part, key=lambda row: (number[row.label], matches[row][0].parts))
        files = [matches[row][0] for row in part]
        shown = [file.relative_to(folder) if file.is_relative_to(folder) else file for file in files]
        return Examples(
            np.array([number[row.label] for row in part]),
            files.__getitem__,
            [file.as_posix() for file in shown],
            [row.group for row in part if row.group],
        )

    splits = {split: examples(by_split[split]) for split in sorted(by_split, key=list(_SPLITS).index)}
    contents = Contents(class_names if needs_labels else [], splits, has_splits)
    files = [matches[row][0] for row in rows]
    facts = hashlib.sha256(ascii([folder, *(row[2:] for row in rows)]).encode()).hexdigest()[:24]
    return Found(files, lambda: contents, [*warnings, *finder.warnings(files)], facts)


def _check(
    table: Path, sheet: Sheet, matches: Mapping[_Row, Sequence[Path]], folder: Path, needs_labels: bool
) -> None:
    """Names the faulty rows, all in one go."""

    def place(row: _Row) -> str:
        return f"line {sheet.line(row.number)}" if sheet.line else f"row {row.number + 1}"

    garbled = {label for label in {row.label for row in matches} if _is_garbled(label, table)}
    first: dict[Path, _Row] = {}
    faults: list[tuple[_Row, str, _Row | None]] = []
    for row, files in matches.items():
        earlier = first.setdefault(files[0], row) if len(files) == 1 else row
        problems = {
            "has no file's name": not row.name,
            "is missing": row.name and not files,
            f"may be any of {shortlist([file.name for file in files]) if files[1:] else ''}": files[1:],
            "has an empty label": needs_labels and not row.label,
            "has a label with a line break or a control character": _CONTROL.search(row.label),
            "has a label in an unknown encoding; save the table as CSV UTF-8": row.label in garbled,
            "has an empty group": row.group == "",
            f"has the split {row.split!r}, which is not train, val or test": row.split not in _SPLITS,
            "is repeated": earlier is not row,
        }
        if found := [text for text, applies in problems.items() if applies]:
            faults.append((row, " and ".join(found), None if earlier is row else earlier))
    if not faults:
        return
    # A few of each kind, so that many missing files hide no other fault.
    shown: dict[str, list[str]] = {}
    for row, text, repeated in faults:
        if len(lines := shown.setdefault(text[:14], [])) < _MAX_NAMED:
            origin = f", after {place(repeated)}" if repeated else ""
            lines.append(one_line(f"  {place(row)}: {row.name[:200]!r} {text}{origin}"))
    lines = [line for kind in shown.values() for line in kind]
    if len(faults) > len(lines):
        lines.append(f"  and {len(faults) - len(lines):,} more")
    remedy = "Correct or remove these rows."
    if not all(matches.values()):
        remedy += f" The files were sought in {folder}. For training, data.image_folder names another folder."
    raise UserError("\n".join([f"{len(faults):,} of the rows of {table} cannot be used:", *lines, remedy]))


def _is_garbled(label: str, table: Path) -> bool:
    """Text that is not Unicode is read as Western European. Chinese or Russian then turns into accents."""
    letters = "".join(char if char.encode("cp1252", "ignore") else " " for char in label)
    is_odd = re.search(r"[^\0-\x7f]{3}|^[^\0-\x7f]{2}$|\\x[89][0-9a-f]", letters) is not None
    return is_odd and label.encode() not in table.read_bytes()
