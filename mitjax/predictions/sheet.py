"""A file's columns as they were saved."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError

MAX_SCORES = 500_000_000
MAX_ROWS = 10_000_000
MAX_BYTES = 8 * MAX_SCORES
_SAMPLE_ROWS = 3000


class Pickled(UserError):
    """An array that only unpickling would give. It is a fault only if the array is needed."""


class Column:
    """A column of a table, or a whole array, which may have a column a class. It is read on first use."""

    def __init__(self, name: str, read: Callable[[], np.ndarray]) -> None:
        self.name, self._read = name, read

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        return True

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.name, lambda: self.values[rows])

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.atleast_1d(self._read())

    @functools.cached_property
    def sample(self) -> np.ndarray:
        """Some of the values, from the same rows in each column."""
        if len(self) <= _SAMPLE_ROWS:
            return self.values
        return self.take(np.random.default_rng(0).integers(len(self), size=_SAMPLE_ROWS)).values

    @functools.cached_property
    def categories(self) -> tuple[list[str], np.ndarray]:
        """The distinct values as text, and each row's index among them."""
        distinct, indices = np.unique(self.values.ravel(), return_inverse=True)
        return list(map(clean, checks.as_text(distinct))), indices

    def texts(self, spell: Callable[[str], str] = str) -> np.ndarray:
        # Of variable width, so that one long cell does not widen every row.
        return np.array(list(map(spell, self.categories[0])), np.dtypes.StringDType())[self.categories[1]]

    def ids(self) -> np.ndarray:
        """Each row's value as text, with 7.0 as 7. Unlike `texts`, it is quick where all values differ."""
        values = self.values.ravel()
        if values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values % 1 == 0).all():
            values = values.astype(np.int64)
        return np.array(checks.as_text(values), np.dtypes.StringDType())

    def has_percent_sign(self) -> np.ndarray | bool:
        """For each cell. The value of such a cell is a fraction already."""
        return False

    def check_numbers(self, line: Callable[[int], int], others: Sequence["Column"]) -> None:
        """Raises if a cell of text is no number, or has another decimal mark than the other columns."""


@dataclasses.dataclass(frozen=True)
class Sheet:
    columns: list[Column]
    is_table: bool = False
    has_names: bool = True  # If not, a table's columns are called 1, 2, 3, …
    line: Callable[[int], int] | None = None  # where a row stands in a text file
    class_names: Column | None = None

    def locate(self, row: int) -> str:
        return f"row {row + 1} (line {self.line(row)})" if self.line else checks.array_row(row)

    def take(self, rows: np.ndarray) -> "Sheet":
        columns, line = [column.take(rows) for column in self.columns], self.line
        return dataclasses.replace(self, columns=columns, line=line and (lambda row: line(rows[row])))


class Headings(NamedTuple):
    """What is known of a table's headings: which tell it from a title, and which stand above text."""

    is_known: Callable[[str], bool]
    is_text: Callable[[str], bool]


def clean(text: str) -> str:
    """Evens out what looks the same: composed accents, no-break spaces, padding and leftover quotes."""
    text = text.strip() if text.isascii() else unicodedata.normalize("NFKC", text).strip()
    # The apostrophe is what keeps a spreadsheet from running a cell as a formula.
    text = text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def check_size(rows: int, values: int, num_bytes: int = 0) -> None:
    if rows > MAX_ROWS or values > MAX_SCORES or num_bytes > MAX_BYTES:
        raise UserError(
            f"It is too large. The limit is {MAX_SCORES:,} scores, {MAX_ROWS:,} rows and "
            f"{MAX_BYTES / 1e9:.0f} GB a split. Save a random sample of the rows."
        )
