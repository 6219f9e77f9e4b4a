"""Tables, which Arrow holds: text, Parquet and data frames. Nothing here knows what a column means."""

import csv
import dataclasses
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
from mitjax.predictions.sheet import Column, Headings, Sheet, check_size, clean

NUMBER = r"(?i)^[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|inf|infinity|nan) ?%?$"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NO_SEPARATOR = "\x1f"
_SEPARATORS = "\t;|, "
# A row of empty cells, or the fence around a table that was copied from Markdown.
_BLANK = re.compile(r'^(?:(?:[ \t\xa0,;|]|"")+|```\w* *)$', re.MULTILINE)
_BLANK_INITIALS = frozenset(' \t\xa0,;|"`'.encode())
# As in `0,9 0,1`, which CleverCSV would cut at the commas.
_COMMA_IN_A_NUMBER = re.compile(
    r"((?:(?<= )|^(?=\S+ ))[-+−]?\d+),(?=\d+(?:[eE][-+]?\d+)?%?(?!\S))", re.MULTILINE
)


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

    def has_percent_sign(self) -> np.ndarray | bool:
        return pc.match_substring_regex(self.cells, "[%％]").to_numpy()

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


@dataclasses.dataclass
class _Body:
    """The rows under the header, in UTF-8."""

    data: pa.Buffer
    separator: str
    width: int
    lines_above: int
    has_quotes: bool

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Slow, and only for messages: Arrow does not say on which line a row stood."""
        return _rows(io.TextIOWrapper(io.BytesIO(self.data), "utf-8"), self.separator, self.lines_above)

    def line(self, row: int) -> int:
        return max(number for number, _ in itertools.islice(self.rows(), row + 1))


def read_text(file: IO[bytes], headings: Headings) -> Sheet:
    """chardet finds the encoding, CleverCSV the separator, and Arrow parses."""
    text, is_heading = _decoded(file), headings.is_known
    head = list(map(_emptied, itertools.islice(text, 100)))
    separator = _separator([line for line in head if line.strip()], is_heading)
    head = [_squeezed(line, separator) for line in head]
    if not (numbered := list(_rows(head, separator))):
        raise UserError("It is empty. Save it again.")
    header, start = _find_header([_trimmed(cells) for _, cells in numbered], is_heading)
    rows, above = [cells for _, cells in numbered[start:]], numbered[start - 1][0] if start else 0
    # Spreadsheets pad rows with empty cells, which are no columns.
    width, filled = statistics.mode(map(len, rows)), max(len(_trimmed(cells)) for cells in rows)
    if header and (filled > len(header) or width < len(header)):
        width = len(header)

    body = _body("".join(head[above:]), text, separator, width, above)
    names = header or [str(number + 1) for number in range(filled)]
    tops = zip(names, *rows[:5], strict=False)
    table = _parsed(body, [_is_plain_score(cells) and not headings.is_text(name) for name, *cells in tops])
    found = map(as_column, names, table.columns)
    return Sheet(list(filter(None, found)), is_table=True, has_names=bool(header), line=body.line)


def _decoded(file: IO[bytes]) -> IO[str]:
    check_size(0, 0, file.seek(0, os.SEEK_END))
    file.seek(0)
    encoding = chardet.detect(file.read(2**17), include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise UserError("It is neither text nor NumPy's format. Save it as CSV, .npy or .npz.")
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="backslashreplace")


def _body(start: str, rest: IO[str], separator: str, width: int, lines_above: int) -> _Body:
    """Refuses a table past the limits as its lines are counted, before any cell is parsed."""
    data, count, has_quotes = pa.BufferOutputStream(), 0, False
    for lines in itertools.chain([start], iter(lambda: rest.read(2**16) + rest.readline(), "")):
        block = _squeezed(lines, separator).encode()
        codes = np.frombuffer(b"\n" + block, np.uint8)
        initials = codes[1:][codes[:-1] == ord("\n")].tobytes()
        count += len(initials)
        check_size(count, count * (width - 1))
        has_quotes |= b'"' in block
        # Searching every block for blank rows would slow the reading of a large file.
        data.write(_emptied(block.decode()).encode() if _BLANK_INITIALS.intersection(initials) else block)
    return _Body(data.getvalue(), separator, width, lines_above, has_quotes)


def _parsed(body: _Body, may_be_scores: Sequence[bool]) -> pa.Table:
    """Arrow makes numbers of the scores, unless a cell is none. All else stays text, as it was written."""
    names = list(map(str, range(body.width)))
    texts = set(names) - set(itertools.compress(names, may_be_scores))
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(body.data),
            pa.csv.ReadOptions(column_names=names, block_size=2**22),
            pa.csv.ParseOptions(delimiter=body.separator, newlines_in_values=body.has_quotes),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(texts, "string"), null_values=[], check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        if (ragged := next((row for row in body.rows() if len(row[1]) != body.width), None)) is None:
            raise
        raise UserError(
            f"The row on line {ragged[0]} has {len(ragged[1])} fields where the table has {body.width}. The "
            "file may be truncated, or hold an unquoted separator. Correct that row."
        ) from error
    # To infer a type, Arrow held all cells as text too. Its pool would keep that memory.
    pa.default_memory_pool().release_unused()
    # Arrow lets an open quote swallow the rest of the file.
    if str(table[-1][-1].as_py()).endswith("\n") and not bytes(body.data[-99:]).rstrip().endswith(b'"'):
        raise UserError(f"A quote near line {body.line(len(table) - 1)} is never closed. Correct that row.")
    return table


def _separator(lines: list[str], is_heading: Callable[[str], bool]) -> str:
    """CleverCSV is shown the header and some later rows. Titles would mislead it."""
    earlier, later = lines[: len(lines) // 2], lines[len(lines) // 2 :][-10:]
    # A row may have a heading's word too, as in `images/1.jpg`, but seldom as many as the header.
    known = {line: min(2, sum(map(is_heading, re.findall(r"\b[^\W\d]\w*", line)))) for line in earlier}
    header = sorted(filter(known.get, earlier), key=known.__getitem__)[-1:]
    if _is_a_list(header, later):
        return _NO_SEPARATOR
    sample = _COMMA_IN_A_NUMBER.sub(r"\1.", _squeezed("".join(header + later), " "))
    dialect = clevercsv.Detector().detect(sample, list(_SEPARATORS), method="consistency")
    return (dialect and dialect.delimiter) or _NO_SEPARATOR


def _is_a_list(header: list[str], rows: list[str]) -> bool:
    """One column of scores such as `0,9`, or of classes such as `white shark`. CleverCSV would split both."""
    if header and re.fullmatch(r"\w+\n", header[0]) and all(map(_is_number, rows)):
        return True
    has_numbers = all(any(map(_is_number, row.split())) for row in rows)
    return not has_numbers and set("".join(rows)).intersection(_SEPARATORS) <= {" "}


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
        # In a table of text alone, a title looks like data. Two known headings then mark the header.
        is_headed = known and (index == start or not is_data or (known > 1 and not usual))
        if not _has_fraction(cells) and (start is None or is_headed):
            candidates.append((known, len(cells), index))
    if not candidates:
        return [], start or 0
    index = max(candidates)[-1]
    header, data = rows[index], rows[index + 1 :]
    if not data:
        raise UserError("It has a header but no rows. Save it again.")
    # R's write.table gives its row names no heading.
    row_names = {cells[0] for cells in data if len(cells) == len(header) + 1 and not _has_fraction(cells[:1])}
    return [""] * (len(row_names) == len(data)) + header, index + 1


def _rows(lines: Iterable[str], separator: str, offset: int = 0) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator)
    try:
        yield from ((offset + reader.line_num, cells) for cells in reader if cells)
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


def _emptied(lines: str) -> str:
    """The parsers skip an empty line, and it still counts in the line numbers of messages."""
    return _BLANK.sub("", lines)


def _is_number(cell: str) -> bool:
    return re.match(NUMBER, cell.strip()) is not None


def _has_fraction(cells: list[str]) -> bool:
    return any(_is_number(cell) and not re.fullmatch(r"-?\d+(\.0)?", cell) for cell in cells)


def _is_plain_score(cells: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*(e[-+]?\d+)?", cell) for cell in cells)
