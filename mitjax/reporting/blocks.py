"""The parts of a report. Every string is plain text, which each format escapes in its own way."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # It is slow to import, and one model's report does without it.
    from mitjax.reporting.grouping import Section


class Heading(NamedTuple):
    level: int
    text: str


class Paragraph(NamedTuple):
    text: str


class Items(NamedTuple):
    lines: list[str]


class Table(NamedTuple):
    """The first row is the head, and the first column names the rows. `shades` tints the rest, 0 to 1."""

    rows: list[list[str]]
    shades: list[list[float]] | None = None


class Plots(NamedTuple):
    """Drawn only by the formats that show it."""

    section: "Section"
    backbone: str


class Picture(NamedTuple):
    description: str
    png: bytes


class Gallery(NamedTuple):
    """Each picture is shown above its description."""

    pictures: list[Picture]


Block = Heading | Paragraph | Items | Table | Plots | Picture | Gallery
