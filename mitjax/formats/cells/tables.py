"""Text tables and Parquet. chardet finds the encoding, CleverCSV the separator, and Arrow parses."""

import csv
import functools
import io
import itertools
import os
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

import chardet
import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.formats.cells.sheet import Column, Sheet, check_size, clean

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NUMBER = r"(?i)^[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|inf|infinity|nan) ?%?$"
_NO_SEPARATOR = "\x1f"
_BLOCK = 2**24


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
        text = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, "nan")
        plain = pc.replace_substring(pc.replace_substring(pc.utf8_rtrim(text, " %"), ",", "."), "−", "-")
        return plain.cast("float64").to_numpy() / np.where(pc.ends_with(text, "%"), 100, 1)


def read_parquet(file: IO[bytes]) -> Sheet:
    parquet = pa.parquet.ParquetFile(file)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    values = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    check_size(parquet.metadata.num_rows, values - parquet.metadata.num_rows)
    table = parquet.read()
    return Sheet(list(filter(None, map(_typed, table.column_names, table.columns))), is_table=True)


def _typed(name: str, cells: pa.ChunkedArray) -> Column | None:
    """The column, unless it is of a type that holds neither scores nor classes."""
    if pa.types.is_floating(cells.type):
        return Column(name, cells.to_numpy)
    if hasattr(cells.type, "value_field") and pa.types.is_primitive(cells.type.value_type):
        if len(pc.unique(pc.list_value_length(cells))) == 1:
            return Column(name, lambda: pc.list_flatten(cells).to_numpy().reshape(len(cells), -1))
    elif not pa.types.is_nested(cells.type) and "binary" not in str(cells.type):
        return TextColumn(name, cells.cast("string").fill_null(""))
    return None


def read_text(file: IO[bytes], is_heading: Callable[[str], bool]) -> Sheet:
    check_size(0, 0, file.seek(0, os.SEEK_END))
    file.seek(0)
    encoding = chardet.detect(file.read(2**17), include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise UserError("It is neither text nor NumPy's format. Save the predictions as CSV, .npy or .npz.")
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="backslashreplace")
    head = list(itertools.islice(text, 100))
    separator = _separator([line for line in head if not _is_blank(line)], is_heading)
    head = [_squeezed(line, separator) for line in head]
    if not (rows := list(_rows(head, separator))):
        raise UserError("It is empty. Save the predictions again.")
    header, start = _find_header([_trimmed(cells) for _, cells in rows], is_heading)
    width = statistics.mode(len(cells) for _, cells in rows[start:])
    if any(len(_trimmed(cells)) > len(header) > 0 for _, cells in rows[start:]) or width < len(header):
        width = len(header)

    skipped = rows[start - 1][0] if start else 0
    body, count = bytearray("".join(head[skipped:]).encode()), len(rows) - start
    while block := text.read(_BLOCK) + text.readline():
        count += block.count("\n")
        check_size(count, count * (width - 1))
        body += _squeezed(block, separator).encode()

    def numbered_rows() -> Iterator[tuple[int, list[str]]]:
        """Slow, and only for messages: Arrow does not say on which line a row stood."""
        return _rows(io.TextIOWrapper(io.BytesIO(body), "utf-8"), separator, skipped)

    def line(row: int) -> int:
        return next(itertools.islice(numbered_rows(), row, None), rows[-1])[0]

    try:
        table = _parse_cells(body, separator, width)
    except pa.ArrowInvalid as error:
        number, cells = next((row for row in numbered_rows() if len(row[1]) != width), rows[-1])
        raise UserError(
            f"The row on line {number} has {len(cells)} fields where the table has {width}. The file may be "
            "truncated, or hold an unquoted separator. Correct that row."
        ) from error
    if table[-1][-1].as_py().endswith("\n") and not body[-99:].rstrip().endswith(b'"'):
        raise UserError(f"A quote near line {line(len(table) - 1)} is never closed. Correct that row.")
    names = header or [str(n + 1) for n in range(max(len(_trimmed(cells)) for _, cells in rows[start:]))]
    return Sheet(list(map(TextColumn, names, table.columns)), True, bool(header), line)


def _parse_cells(body: bytearray, separator: str, width: int) -> pa.Table:
    numbers = list(map(str, range(width)))
    table = pa.csv.read_csv(
        pa.BufferReader(body),
        pa.csv.ReadOptions(column_names=numbers, block_size=_BLOCK, use_threads=False),
        pa.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "skip" if _is_blank(row.text) else "error",
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(numbers, "string"), check_utf8=False),
    )
    if pc.any(pc.match_substring_regex(table[0], r"^\s*$|^```")).as_py():
        joined = pc.binary_join_element_wise(*table.columns, "")
        table = table.filter(pc.invert(pc.match_substring_regex(joined, r"^\s*$|^```")))
    return table


def _separator(lines: list[str], is_heading: Callable[[str], bool]) -> str:
    # Under the one heading `score`, a comma is a decimal mark.
    if (
        lines
        and re.fullmatch(r"\w+\n", lines[0])
        and is_heading(lines[0])
        and all(map(_is_number, lines[1:]))
    ):
        return _NO_SEPARATOR
    # The later lines are free of titles. A space separates only numbers, for class names have spaces too.
    sample = [_squeezed(line, " ") for line in lines[len(lines) // 2 :][-10:]]
    has_spaced_numbers = all(any(map(_is_number, line.split())) for line in sample)
    candidates = list("\t;|," + " " * has_spaced_numbers)
    dialect = clevercsv.Detector().detect("".join(sample), candidates, method="consistency")
    return (dialect and dialect.delimiter) or _NO_SEPARATOR


def _find_header(rows: list[list[str]], is_heading: Callable[[str], bool]) -> tuple[list[str], int]:
    """The header, if any, and the index of the first row of data. Whatever stands above is a title."""
    body, occurrences = rows[len(rows) // 2 :], Counter(cell for cells in rows for cell in set(cells))
    width = statistics.median_high(map(len, body))
    usual = statistics.median_high(sum(map(_is_number, cells)) for cells in body)
    start, candidates = None, []
    for index, cells in enumerate(rows):
        if len(cells) < max(width - 1, min(width, 2)):
            continue
        numbers = list(filter(_is_number, cells))
        known = sum(occurrences[cell] == 1 and is_heading(cell) for cell in cells if cell not in numbers)
        # pandas numbers the columns that have no names.
        counts = cells == list(map(str, range(len(cells)))) and (width > 2 or _has_fraction(rows[-1]))
        is_data = _has_fraction(cells) or (len(numbers) >= usual and not counts)
        start = index if start is None and is_data else start
        if not _has_fraction(cells) and (start is None or (known and (index == start or not is_data))):
            candidates.append((known, len(cells), index))
    if not candidates:
        return [], start or 0
    index = max(candidates)[-1]
    header, data = rows[index], rows[index + 1 :]
    if not data:
        raise UserError("It has a header but no rows. Save the predictions again.")
    # R's write.table gives its row names no heading.
    row_names = {cells[0] for cells in data if len(cells) == len(header) + 1 and not _has_fraction(cells[:1])}
    return [""] * (len(row_names) == len(data)) + header, index + 1


def _rows(lines: Iterable[str], separator: str, offset: int = 0) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator)
    try:
        yield from ((offset + reader.line_num, cells) for cells in reader if not _is_blank("".join(cells)))
    except csv.Error as error:
        raise UserError(f"Near line {offset + reader.line_num}: {error}. Look for an open quote.") from error


def _squeezed(lines: str, separator: str) -> str:
    """Columns that spaces align, with one space between them, and without the `#` of NumPy's header."""
    if separator != " ":
        return lines
    return re.sub("  +", " ", lines).replace(" \n", "\n").replace("\n ", "\n").strip(" ").removeprefix("# ")


def _trimmed(cells: list[str]) -> list[str]:
    cells = list(map(clean, cells))
    return cells[: max((index for index, cell in enumerate(cells) if cell), default=0) + 1]


def _is_blank(text: str) -> bool:
    return not text.strip(" \t\n\xa0,;|") or text.startswith("```")


def _is_number(cell: str) -> bool:
    return re.match(_NUMBER, cell.strip()) is not None


def _has_fraction(cells: list[str]) -> bool:
    return any(_is_number(cell) and not re.fullmatch(r"-?\d+(\.0)?", cell) for cell in cells)
