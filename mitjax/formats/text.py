"""From the bytes of a table to its header and rows, whatever wrote it."""

import codecs
import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from mitjax.errors import UserError
from mitjax.formats import names

_SAMPLE_LINES = 100
_SEPARATORS = ("\t", ";", ",", "|", " ")
_NO_SEPARATOR = "\x1f"
# A number in any spelling. Whether it can be read without doubt is settled later.
_NUMBER = re.compile(r"[-+−]?([.,]?\d([\d.,\s]*\d)?\.?(e[-+−]?\d+)?\s*%?|inf|infinity|nan)", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"[-+−]?\d*[.,]?\d+(e[-+−]?\d+)?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    header: list[str] | None
    width: int
    sample: list[Row]  # the first rows below the header
    rows: Iterator[Row]  # all of them, each at least `width` long

    def column(self, index: int) -> list[str]:
        return [row.cells[index].strip() for row in self.sample]

    def holds_numbers(self, index: int) -> bool:
        return 2 * sum(map(is_number, self.column(index))) > len(self.sample)

    def counts_rows(self, index: int) -> bool:
        """Whether the column is an index that lost its name."""
        counts = [list(map(str, range(start, start + len(self.sample)))) for start in (0, 1)]
        return len(self.sample) > 3 and self.column(index) in counts


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def read_table(file: IO[bytes], label_column: str | None) -> Table:
    lines = io.TextIOWrapper(file, _encoding(file), errors="surrogateescape")
    head = list(itertools.islice(lines, _SAMPLE_LINES))
    rows = _rows(itertools.chain(head, lines), _separator(head))
    sample = list(itertools.islice(rows, _SAMPLE_LINES))
    if not sample:
        raise UserError("It is empty. Save the predictions again.")
    header, start = _find_header(sample, names.LABELS | {names.key(label_column or "label")})
    sample = sample[start:]
    if not sample:
        raise UserError("It has a header but no rows. Save the predictions again.")
    width = len(header) if header else statistics.mode(len(_trimmed(row.cells)) for row in sample)
    # R's write.table gives its row names no heading.
    if header and all(len(_trimmed(row.cells)) == width + 1 for row in sample) and _has_row_names(sample):
        header, width = ["", *header], width + 1
    sample = list(_even(sample, width))
    return Table(header, width, sample, itertools.chain(sample, _even(rows, width)))


def _encoding(file: IO[bytes]) -> str:
    head = file.read(1 << 20)
    file.seek(0)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high_bytes, low_bytes in (
        ("utf-16-le", head[1::2], head[::2]),
        ("utf-16-be", head[::2], head[1::2]),
    ):
        if 2 * high_bytes.count(0) > len(high_bytes) and 0 not in low_bytes[:20]:
            return encoding
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", head[:4096])) > len(head[:4096]) / 50:
        raise UserError("It is neither text nor NumPy's format. Save the predictions as CSV, .npy or .npz.")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        # Names only have to match each other, so this also serves the other legacy encodings.
        return "cp1252"
    return "utf-8-sig"


def _separator(lines: list[str]) -> str:
    """Of those that cut the lines at all, the one that leaves the most characters in well-formed numbers."""
    # Under a heading of one word, a comma is a decimal mark.
    if len(lines) > 1 and names.key(lines[0]) in names.SCORES and all(map(is_number, lines[1:3])):
        return _NO_SEPARATOR
    merit = {}
    for separator in _SEPARATORS:
        try:
            rows = [row.cells for row in _rows(lines, separator)]
        except UserError:
            continue
        if 3 * sum(len(cells) > 1 for cells in rows) > len(rows):
            last_cells = (cell.strip() for cells in rows[-10:] for cell in cells)
            merit[separator] = sum(len(cell) for cell in last_cells if _PLAIN_NUMBER.fullmatch(cell))
    if not merit.get(" "):  # The spaces are those of class names.
        merit.pop(" ", None)
    return max(merit, key=merit.__getitem__, default=_NO_SEPARATOR)


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line.strip().removeprefix("# ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not cells[0].startswith("```"):
                yield Row(reader.line_num, cells)
    except (csv.Error, UnicodeError) as error:
        raise UserError(
            f"It cannot be read as a table near line {reader.line_num} ({error}). Look for an unclosed "
            "quote, or save it again."
        ) from error


def _find_header(sample: list[Row], label_names: frozenset[str]) -> tuple[list[str] | None, int]:
    """The header, if any, and the index of the first row of data. Whatever stands above is a title."""
    rows = [_trimmed(row.cells) for row in sample]
    body = rows[len(rows) // 2 :]
    width = statistics.median_high(map(len, body))
    wide = [index for index, cells in enumerate(rows) if len(cells) >= max(width - 1, min(width, 2))]
    header = _row_with_label(rows, wide, label_names)
    if header is None:
        usual = statistics.median_high(sum(map(is_number, cells)) for cells in body)
        start = next(index for index in wide if 2 * sum(map(is_number, rows[index])) >= usual)
        if _heads_columns(rows[start], rows[-1]):
            header = start
        else:
            # A short row of numbers is ragged data, not a title.
            while start and all(map(is_number, rows[start - 1])):
                start -= 1
            header = max((index for index in wide if index < start), default=None)
            if header is None:
                return None, start
    return list(map(names.clean, rows[header])), header + 1


def _row_with_label(rows: list[list[str]], wide: list[int], label_names: frozenset[str]) -> int | None:
    keys = [[names.key(cell) for cell in cells if not is_number(cell)] for cells in rows]
    # TRUE and y are also values of labels, but then they recur.
    label_names -= {name for name in ("true", "y") if sum(name in cells for cells in keys) > 1}
    for index in wide:
        if label_names.intersection(keys[index]) and not any(map(_is_fraction, rows[index])):
            return index
    return None


def _heads_columns(cells: list[str], data: list[str]) -> bool:
    """Whether a row with as many numbers as the data is a header all the same, like pandas' `,0,1,2`."""
    if any(map(_is_fraction, cells)):
        return False
    if not cells[0].strip() and data[0].strip():
        return True
    has_fractions = any(map(_is_fraction, data))
    if [cell.strip() for cell in cells] == list(map(str, range(len(cells)))):
        return len(cells) > 2 or has_fractions
    return has_fractions and list(map(is_number, cells)) != list(map(is_number, data))


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not cell.strip().lstrip("-").isdecimal()


def _has_row_names(sample: list[Row]) -> bool:
    firsts = {row.cells[0] for row in sample}
    return len(firsts) == len(sample) and not any(map(_is_fraction, firsts))


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell.strip()) + 1]


def _even(rows: Iterable[Row], width: int) -> Iterator[Row]:
    for row in rows:
        if len(row.cells) < width or any(map(str.strip, row.cells[width:])):
            raise UserError(
                f"The row on line {row.line} has {len(row.cells)} fields where the table has {width}. "
                "The file may be truncated, or hold an unquoted separator. Correct that row."
            )
        yield row
