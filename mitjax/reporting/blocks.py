"""The parts of all that is shown. Every string is plain text, which each renderer escapes in its own way."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple


class Heading(NamedTuple):
    level: int
    text: str


class Paragraph(NamedTuple):
    text: str


class Items(NamedTuple):
    """A list. A terminal wraps sentences, and leaves other lines whole, such as those that name files."""

    lines: Sequence[str]
    are_sentences: bool = True


class Table(NamedTuple):
    """The first row is the head, and the first column names the rows.

    Attributes:
        shades: Tints the other cells, from 0 to 1.
        is_text: Whether those hold words, which a terminal aligns to the left, and not figures.
        caption: Only a table that can stand alone in a paper has one.
        best: The row and the column of each cell that is set in bold.
    """

    rows: list[list[str]]
    shades: list[list[float]] | None = None
    is_text: bool = False
    caption: str = ""
    best: Collection[tuple[int, int]] = ()


class PlainRows(NamedTuple):
    """Plain values for a program to read. CSV shows only these, and no other format goes through them."""

    rows: Iterable[Mapping[str, object]]
    first_columns: Sequence[str] = ()


class Illustration(NamedTuple):
    """Only HTML asks for the PNG, so no other format waits for Matplotlib."""

    description: str
    png: Callable[[], bytes]


class Gallery(NamedTuple):
    """Each picture is shown above its description."""

    pictures: list[Illustration]


Block = Heading | Paragraph | Items | Table | PlainRows | Illustration | Gallery


def paragraphs(*texts: str) -> list[Paragraph]:
    """Of the texts that are not empty."""
    return [Paragraph(text) for text in texts if text]
