"""Numbers and users' own words as text, for a terminal or a spreadsheet."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from typing import IO

_ABSENT = "-"
# A spreadsheet runs a cell that starts so. A whole number, such as the class -1, stays a number.
_FORMULA = re.compile(r"(?![-+][0-9]+\Z)\s*[-+=@]")


def one_line(text: object) -> str:
    """Writes line breaks and other control characters as their escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def printable(text: str) -> str:
    """Users' text with whatever a terminal would act on, or could not show, written as an escape."""
    text = "\n".join(map(one_line, text.split("\n")))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def percent(rate: float | None) -> str:
    return _ABSENT if rate is None else f"{rate:.2%}"


def number(value: float | None) -> str:
    return _ABSENT if value is None else format(value, ".4f" if abs(value) < 1e6 else ".3e")


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def in_a_sentence(title: str) -> str:
    """Without its capital, unless it starts with an abbreviation."""
    return title if title[:2].isupper() else title[:1].lower() + title[1:]


def shortlist(names: Sequence[object], most: int = 12) -> str:
    """Users' names for a message: quoted, so that control characters stay text."""
    shown = ", ".join(repr(str(name)[:80]) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def write_csv(
    file: IO[str], head: Iterable[str], rows: Iterable[Iterable[object]], float_format: str = ""
) -> None:
    """Every CSV is written here, so that no text in one is run as a formula. Give numbers as numbers."""

    def cell(value: object) -> object:
        if isinstance(value, float):
            return format(value, float_format)
        if not isinstance(value, str):
            return value
        # Before Python 3.11.9 a carriage return is not quoted, and would start a row that is not guarded.
        return "'" * bool(_FORMULA.match(value)) + value.replace("\r", "\\r")

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(cell, head))
    writer.writerows(map(cell, row) for row in rows)
