"""Numbers and users' own words as text for a terminal."""

import sys
import textwrap
from collections.abc import Sequence

_ABSENT = "-"


def align(rows: Sequence[Sequence[str]]) -> str:
    """Text to the left in the first column, figures to the right in the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for title, *cells in rows
    )


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def one_line(text: object) -> str:
    """Writes line breaks and other control characters as their escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def printable(text: str) -> str:
    """Users' text with whatever a terminal would act on, or could not show, written as an escape."""
    text = "\n".join(map(one_line, text.split("\n")))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def percent(rate: float | None, sign: str = "") -> str:
    return _ABSENT if rate is None else f"{rate:{sign}.2%}"


def number(value: float | None, sign: str = "") -> str:
    return _ABSENT if value is None else format(value, sign + (".4f" if abs(value) < 1e6 else ".3e"))


def shortlist(names: Sequence[object], most: int = 12) -> str:
    """Users' names for a message: quoted, so that control characters stay text."""
    shown = ", ".join(repr(str(name)[:80]) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
