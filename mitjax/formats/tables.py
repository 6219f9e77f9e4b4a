"""Predictions and labels in text tables."""

import array
import functools
from collections.abc import Sequence
from typing import IO

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.formats import names, text
from mitjax.formats.columns import find_columns, find_label
from mitjax.formats.raw import Hints, RawSplit, check_size


def read_splits(file: IO[bytes], hints: Hints, needs_label: bool) -> dict[str, RawSplit]:
    """The table's rows under `""` or, if a column `split` divides them, under `"test"` and `"val"`."""
    table = text.read_table(file, hints.label_column if needs_label else None)
    columns = find_columns(table, hints, needs_label)
    texts: dict[int, list[str]] = {
        index: [] for index in (columns.label, columns.predicted, columns.split) if index is not None
    }
    scores, one_hot, lines = (
        _Numbers(table, columns.scores),
        _Numbers(table, columns.one_hot),
        array.array("q"),
    )
    for row in table.rows:
        scores.append(row)
        if columns.one_hot:
            one_hot.append(row)
        for index, cells in texts.items():
            cells.append(names.clean(row.cells[index]))
        lines.append(row.line)
        check_size(len(lines), len(lines) * len(columns.scores))

    def take(rows: np.ndarray | slice) -> RawSplit:
        labels, predicted = (
            None if i is None else _strings(texts[i])[rows] for i in (columns.label, columns.predicted)
        )
        return RawSplit(
            scores.matrix()[rows],
            one_hot.matrix()[rows] if columns.one_hot else labels,
            predicted,
            named_kind=columns.named_kind,
            class_names=columns.class_names,
            locate=functools.partial(_locate, np.asarray(lines)[rows]),
            is_table=True,
            has_unsure_columns=columns.unsure,
        )

    if columns.split is None:
        return {"": take(slice(None))}
    splits = np.array([names.SPLITS.get(names.key(cell), "") for cell in texts[columns.split]])
    if (stray := checks.first(splits == "")) is not None:
        raise UserError(
            f"The split in {_locate(lines, stray)} is {texts[columns.split][stray][:40]!r}. Keep only rows "
            "marked `val` or `test`, or remove that column."
        )
    return {str(split): take(splits == split) for split in np.unique(splits)}


def read_labels(file: IO[bytes], hints: Hints, num_rows: int) -> tuple[np.ndarray, checks.Locate]:
    """A column of labels, or one-hot rows, with or without a header and an index."""
    table = text.read_table(file, hints.label_column)
    label = find_label(table.header, hints.label_column) if table.header else None
    columns = list(range(table.width)) if label is None else [label]
    if len(columns) > 1 and (table.counts_rows(0) or (table.header and names.is_row_name(table.header[0]))):
        del columns[0]
    rows = list(table.rows)
    if len(columns) > 1:
        numbers = _Numbers(table, columns)
        for row in rows:
            numbers.append(row)
        return numbers.matrix(), functools.partial(_locate, [row.line for row in rows])
    labels = [names.clean(row.cells[columns[0]]) for row in rows]
    if table.header is None and len(labels) == num_rows + 1:
        if labels[0] == "0":
            raise UserError(
                f"It has {len(labels):,} labels for {num_rows:,} rows of scores. If the first, 0, is the "
                "heading that pandas gives an unnamed column, change it to `label`."
            )
        # Above a column of names, only the count tells a heading from a label.
        if not text.is_number(labels[0]) and labels[0] not in labels[1:]:
            del labels[0], rows[0]
    return _strings(labels), functools.partial(_locate, [row.line for row in rows])


def _strings(cells: list[str]) -> np.ndarray:
    # Of variable width, so that one long cell does not widen every row.
    return np.array(cells, dtype=np.dtypes.StringDType())


def _locate(lines: Sequence[int] | np.ndarray, row: int) -> str:
    return f"row {row + 1} (line {lines[row]})"


class _Numbers:
    """Collects numeric columns row by row, and holds the whole table to one decimal mark."""

    def __init__(self, table: text.Table, columns: list[int]) -> None:
        self._header, self._columns = table.header, columns
        self._values = array.array("d")
        self._marks: dict[str, int] = {}

    def append(self, row: text.Row) -> None:
        cells = [row.cells[index] for index in self._columns]
        joined = "".join(cells)
        for mark in ".,":
            if mark in joined:
                self._marks.setdefault(mark, row.line)
        try:
            values = list(map(float, cells))
        except ValueError:
            values = [self._parse(row, index) for index in self._columns]
        if len(self._marks) > 1:
            raise UserError(
                f"Its numbers hold points (line {self._marks['.']}) and commas (line {self._marks[',']}). "
                "Save them with one decimal mark and without thousands separators."
            )
        self._values.extend(values)

    def matrix(self) -> np.ndarray:
        return np.frombuffer(self._values).reshape(-1, len(self._columns))

    def _parse(self, row: text.Row, index: int) -> float:
        cell = names.clean(row.cells[index]).replace("−", "-").replace(",", ".")
        try:
            return float(cell[:-1]) / 100 if cell.endswith("%") else float(cell)
        except ValueError:
            column = repr(self._header[index]) if self._header else index + 1
            content = f"holds {row.cells[index][:40]!r}" if cell else "is empty or NaN"
            raise UserError(
                f"In the row on line {row.line}, column {column} {content}. Give a plain number there, "
                "without thousands separators, or remove the row."
            ) from None
