"""A function for each format, which turns blocks into text. Users' words are escaped here."""

import base64
import html as entities
import io
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from mitjax.reporting.blocks import Block, Gallery, Heading, Illustration, Items, Paragraph, PlainRows, Table
from mitjax.text import one_line, printable, write_csv

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    # A bracket or star after a line break or \item would be read as its option; two hyphens, as a dash.
    **{char: f"{{{char}}}" for char in "[]*-'`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "÷": r"$\div$",
}
_ROWS_PER_PAGE = 30
# On a phone, a table of many columns and more characters across shows each row as labelled cells.
_PHONE_CHARACTERS = 42
_PAPER_CHARACTERS = 80
_LATEX_START = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[landscape, margin=15mm]{geometry}
\usepackage{booktabs, graphicx}
\newcommand{\fitted}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\small#1}}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\setlength{\parindent}{0pt}
\sloppy
\begin{document}"""
_HTML_START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430 }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-bottom: 2px solid #1f5fa8; margin-top: 2.5rem }
h3 { font-size: 1rem; margin: 1.6rem 0 .3rem }
h1, h2, h3, p, li, figcaption { overflow-wrap: anywhere }
h1 { font-size: 1.6rem; line-height: 1.25 }
p, ul { max-width: 52rem }
div { overflow: auto; max-height: 52rem; width: fit-content; max-width: 100%; margin-bottom: 1.2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #dde1e6 }
th { background: #f1f3f6; position: sticky; top: 0 }
tr > :first-child { text-align: left; white-space: pre }
img { width: 24rem; max-width: 100%; margin: 0 .6rem 1rem 0; vertical-align: top }
section { display: grid; grid-template-columns: repeat(auto-fill, 160px); gap: 1rem }
figure { margin: 0; font-size: .8rem }
figure img { width: 160px; margin: 0; image-rendering: pixelated }
@media print { div { max-height: none } }
@media screen and (max-width: 44rem) {
  div { max-height: none }
  th, td { padding: .2rem .4rem }
  tr > :first-child { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 4rem }
  .grid { font-size: .7rem }
  .grid th, .grid td { padding: .1rem .15rem }
  .grid th + th { writing-mode: vertical-rl }
  .wide, .wide table, .wide tbody { display: block; width: auto }
  .wide tr { display: flex; flex-wrap: wrap; padding: .4rem 0; border-bottom: 1px solid #dde1e6 }
  .wide tr:first-child, .wide td:empty { display: none }
  .wide td { border: 0; padding: 0 1rem .2rem 0; text-align: left; overflow-wrap: anywhere }
  .wide td:first-child { width: 100%; font-weight: 600; white-space: normal }
  .wide td::before { content: attr(data-head); display: block; font-size: .75rem; color: #5a6472 }
}
</style>"""


def terminal(blocks: Iterable[Block]) -> str:
    def wrap(text: str) -> str:
        return textwrap.fill(one_line(text), 100, break_on_hyphens=False, break_long_words=False)

    def table(rows: Sequence[Sequence[str]], is_text: bool) -> str:
        rows = [list(map(one_line, row)) for row in rows]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        gap, align = ("  ", str.ljust) if is_text else ("   ", str.rjust)
        return "\n".join(
            gap.join([name.ljust(first), *map(align, cells, widths)]).rstrip() for name, *cells in rows
        )

    parts = []
    for block in blocks:
        match block:
            case Heading(_, text):
                parts.append(f"== {one_line(text)} ==")
            case Paragraph(text):
                parts.append(wrap(text))
            case Items(lines, are_sentences):
                parts.append(
                    "\n\n".join(map(wrap, lines)) if are_sentences else "\n".join(map(one_line, lines))
                )
            case Table(rows, _, is_text):
                parts.append(table(rows, is_text))
    return printable("\n\n".join(parts))


def markdown(blocks: Iterable[Block]) -> str:
    def escape(text: str) -> str:
        text = entities.escape(one_line(text), quote=False)
        # An underscore within a word is no emphasis, so presets stay readable in a terminal.
        return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)", r"\\\g<0>", text)

    def item(text: str) -> str:
        return "- " + re.sub(r"^(\d*)([-+.)])", r"\1\\\2", escape(text).lstrip())

    def table(rows: Sequence[Sequence[str]]) -> str:
        head, *body = ([escape(cell) for cell in row] for row in rows)
        first, *widths = (max(3, *map(len, column)) for column in zip(head, *body, strict=True))
        rule = ["-" * first, *(":".rjust(width, "-") for width in widths)]
        lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in (head, rule, *body))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    parts = []
    for block in blocks:
        match block:
            case Heading(level, text):
                parts.append(f"{'#' * level} {escape(text)}")
            case Paragraph(text):
                parts.append(escape(text))
            case Items(lines):
                parts.append("\n".join(map(item, lines)))
            case Table(rows):
                parts.append(table(rows))
    return "\n\n".join(parts) + "\n"


def _width(rows: Sequence[Sequence[str]]) -> int:
    return sum(max(map(len, column)) + 1 for column in zip(*rows, strict=True))


def _latex_text(text: str) -> str:
    # pdfLaTeX stops at a letter that its fonts lack, so all beyond Latin-1's is written as its code.
    return "".join(
        _LATEX.get(char, char if char.isascii() or "À" <= char <= "ÿ" else f"(U+{ord(char):04X})")
        for char in one_line(text)
    )


def _tabulars(table: Table, most_rows: int) -> Iterator[str]:
    def cell(text: str, place: tuple[int, int]) -> str:
        return rf"\textbf{{{_latex_text(text)}}}" if place in table.best else _latex_text(text)

    head, *body = (
        " & ".join(cell(text, (i, j)) for j, text in enumerate(row)) + r" \\"
        for i, row in enumerate(table.rows)
    )
    start = [
        rf"\begin{{tabular}}{{@{{}}l{'r' * (len(table.rows[0]) - 1)}@{{}}}}",
        r"\toprule",
        head,
        r"\midrule",
    ]
    for first in range(0, len(body), most_rows):
        yield "\n".join([*start, *body[first : first + most_rows], r"\bottomrule", r"\end{tabular}"])


def latex_table(blocks: Iterable[Block]) -> str:
    """Only the tables that have a caption, to paste into a paper."""
    lines = [r"% Needs \usepackage{booktabs}. On a page of two columns, use table* in place of table."]
    for block in blocks:
        if isinstance(block, Table) and block.caption:
            size = "footnotesize" if _width(block.rows) <= _PAPER_CHARACTERS else "scriptsize"
            lines += [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(block.caption)}}}"]
            lines += [
                rf"\smallskip\{size}\setlength{{\tabcolsep}}{{3pt}}",
                *_tabulars(block, len(block.rows)),
            ]
            lines.append(r"\end{table}")
    return "\n".join([*lines, ""])


def latex(blocks: Iterable[Block]) -> str:
    lines = [_LATEX_START]
    for block in blocks:
        match block:
            case Heading(level, text):
                lines.append(rf"\{'sub' * (level - 1)}section*{{{_latex_text(text)}}}")
            case Paragraph(text):
                lines.append(f"{_latex_text(text)}\n")
            case Items(texts):
                lines += [
                    r"\begin{itemize}",
                    *(rf"\item {_latex_text(text)}" for text in texts),
                    r"\end{itemize}",
                ]
            case Table():
                lines += [rf"\fitted{{{part}}}\par\medskip" for part in _tabulars(block, _ROWS_PER_PAGE)]
    return "\n".join([*lines, r"\end{document}", ""])


def html(blocks: Iterable[Block]) -> str:
    """One file, with no script and nothing to fetch."""

    def element(tag: str, text: str, attributes: str = "") -> str:
        return f"<{tag}{attributes}>{entities.escape(one_line(text))}</{tag}>"

    def table(block: Table) -> Iterator[str]:
        head, *body = block.rows
        # A heading can wrap at its spaces.
        longest_words = [max(text.split(" "), key=len) for text in head]
        is_wide = _width([longest_words, *body]) > _PHONE_CHARACTERS and len(head) > 3 and not block.shades

        def cell(i: int, j: int) -> str:
            attributes = f' data-head="{entities.escape(one_line(head[j]))}"' * (is_wide and j > 0)
            if block.shades and j:
                attributes += f' style="background: rgb(31 95 168 / {block.shades[i - 1][j - 1] / 2:.0%})"'
            elif (i, j) in block.best:
                attributes += ' style="font-weight: 600"'
            return element("td", block.rows[i][j], attributes)

        yield f'<div class="{"grid" if block.shades else "wide" * is_wide}"><table>'
        yield f"<tr>{''.join(element('th', text) for text in head)}</tr>"
        for i in range(1, len(block.rows)):
            yield f"<tr>{''.join(cell(i, j) for j in range(len(head)))}</tr>"
        yield "</table></div>"

    def image(picture: Illustration) -> str:
        source = f"data:image/png;base64,{base64.b64encode(picture.png()).decode()}"
        return f'<img alt="{entities.escape(one_line(picture.description))}" src="{source}">'

    lines = [_HTML_START]
    for block in blocks:
        match block:
            case Heading(level, text):
                lines += [element("title", text)] * (level == 1) + [element(f"h{level}", text)]
            case Paragraph(text):
                lines.append(element("p", text))
            case Items(texts):
                lines += ["<ul>", *(element("li", text) for text in texts), "</ul>"]
            case Table():
                lines += table(block)
            case Illustration():
                lines.append(image(block))
            case Gallery(pictures):
                cards = (
                    f"<figure>{image(each)}{element('figcaption', each.description)}</figure>"
                    for each in pictures
                )
                lines += ["<section>", *cards, "</section>"]
    return "\n".join([*lines, "</html>", ""])


def csv(blocks: Iterable[Block]) -> str:
    """One table of all records, with an empty cell where one lacks a column."""

    def cell(value: object) -> object:
        return one_line(value) if isinstance(value, str) else value

    found = [block for block in blocks if isinstance(block, PlainRows)]
    rows = [row for block in found for row in block.rows]
    head = dict.fromkeys(itertools.chain(*(block.first_columns for block in found), *rows))
    write_csv(text := io.StringIO(), head, ([cell(row.get(key)) for key in head] for row in rows))
    return text.getvalue()
