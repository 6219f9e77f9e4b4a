"""Columns that Arrow holds: the cells of a text table, Parquet and data frames."""

import functools
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.predictions.cells.sheet import Column, Sheet, check_size, clean

NUMBER = r"(?i)^[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|inf|infinity|nan) ?%?$"


class TextColumn(Column):
    """Its values are the cells as numbers, with NaN for a cell that is none."""

    def __init__(self, name: str, cells: pa.ChunkedArray) -> None:
        super().__init__(name, self._parse)
        self.cells, self._is_plain = cells, True

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: np.ndarray) -> Column:
        return TextColumn(self.name, self.cells.take(rows))

    @functools.cached_property
    def categories(self) -> tuple[list[str], np.ndarray]:
        distinct = pc.unique(self.cells)
        return list(map(clean, distinct.to_pylist())), pc.index_in(self.cells, distinct).to_numpy()

    def ids(self) -> np.ndarray:
        cells = pc.utf8_trim_whitespace(self.cells)
        if pc.any(pc.or_(pc.ends_with(cells, ".0"), pc.starts_with(cells, "'"))).as_py():
            # The apostrophe is what keeps a spreadsheet from running a cell as a formula.
            cells = pc.replace_substring_regex(cells, r"^(\d+)\.0$|^'([-+=@])", r"\1\2")
        return cells.to_numpy().astype(np.dtypes.StringDType())

    def check_numbers(self, line: Callable[[int], int], others: Sequence[Column]) -> None:
        row = checks.first(np.isnan(self.values))
        if row is not None and (cell := self.cells[row].as_py().strip()).lower() != "nan":
            content = f"holds {cell[:40]!r}" if cell else "is empty"
            raise UserError(
                f"In the row on line {line(row)}, column {self.name!r} {content}. Give a plain number there, "
                "without thousands separators, or remove the row."
            )
        if not self._is_plain and (comma := self._first_with(",")) is not None:
            for other in (self, others[0]):
                if isinstance(other, TextColumn) and (point := other._first_with(".")) is not None:
                    raise UserError(
                        f"Its numbers hold points (line {line(point)}) and commas (line {line(comma)}). "
                        "Save them with one decimal mark and without thousands separators."
                    )

    def _first_with(self, mark: str) -> int | None:
        return checks.first(pc.match_substring(self.cells, mark).to_numpy())

    def _parse(self) -> np.ndarray:
        try:
            return self.cells.cast("float64").to_numpy()
        except pa.ArrowInvalid:  # Spreadsheets have more ways to write a number than Arrow.
            self._is_plain = False
        text = pc.utf8_trim(pc.utf8_normalize(self.cells, "NFKC"), ' \t"')
        text = pc.if_else(pc.match_substring_regex(text, NUMBER), text, "nan")
        plain = pc.replace_substring(pc.replace_substring(pc.utf8_rtrim(text, " %"), ",", "."), "−", "-")
        return plain.cast("float64").to_numpy() / np.where(pc.ends_with(text, "%"), 100, 1)


def read_parquet(file: IO[bytes]) -> Sheet:
    parquet = pa.parquet.ParquetFile(file)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    values = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    check_size(parquet.metadata.num_rows, values - parquet.metadata.num_rows)
    return read_frame(parquet.read())


def read_frame(frame: object) -> Sheet:
    table = pa.table(frame)
    # pandas stores an index of evenly spaced numbers as a description, and not as a column.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and (index["name"] or index["start"]):
            numbers = np.arange(index["start"], index["stop"], index["step"])
            table = table.add_column(0, str(index["name"] or "index"), pa.array(numbers))
    return Sheet(list(filter(None, map(as_column, table.column_names, table.columns))), is_table=True)


def as_column(name: str, cells: pa.ChunkedArray) -> Column | None:
    """The column, unless it is of a type that holds neither scores nor classes."""
    if pa.types.is_floating(cells.type):
        return Column(name, cells.to_numpy)
    if hasattr(cells.type, "value_field") and pa.types.is_primitive(cells.type.value_type):
        if len(pc.unique(pc.list_value_length(cells))) == 1:
            return Column(name, lambda: pc.list_flatten(cells).to_numpy().reshape(len(cells), -1))
    elif not pa.types.is_nested(cells.type) and "binary" not in str(cells.type):
        return TextColumn(name, cells.cast("string").fill_null(""))
    return None
