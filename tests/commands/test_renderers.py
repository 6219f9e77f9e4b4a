"""Blocks in each format, and the one writer of CSV."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitjax.reporting import renderers
from mitjax.reporting.blocks import Heading, Illustration, Items, PlainRows, Table
from mitjax.text import write_csv


def written(head, *rows):
    write_csv(file := io.StringIO(), head, rows)
    return list(csv.reader(io.StringIO(file.getvalue(), newline="")))


@given(st.text('=+-@ \t\r\n,;"1a', max_size=6))
def test_no_text_becomes_a_formula_or_another_cell(text):
    rows = written([text, "end"], [text, "end"])
    assert [row[1:] for row in rows] == [["end"]] * 2
    for cell, _ in rows:
        assert not cell.lstrip().startswith(("=", "+", "-", "@")) or cell == f"{int(cell):+}"


def test_only_formulas_are_changed():
    cells = ["-1", -0.5, None, True, "a=b", "New\xa0York", "=1", "-1+2", "@1", "x\r=1"]
    expected = ["-1", "-0.5", "", "True", "a=b", "New\xa0York", "'=1", "'-1+2", "'@1", "x\\r=1"]
    assert written(["head"], cells)[1] == expected


def test_csv_shows_the_records_of_all_blocks_as_one_table():
    blocks = [Heading(1, "Title"), PlainRows([{"b": 1, "a": "x"}], ["a"]), PlainRows([{"c": 2.5}])]
    assert renderers.csv(blocks) == "a,b,c\nx,1,\n,,2.5\n"


@pytest.mark.parametrize("render", [renderers.terminal, renderers.markdown, renderers.latex, renderers.csv])
def test_only_html_draws(render):
    assert "plot" not in render([Illustration("plot", lambda: pytest.fail("It was drawn."))])


def test_a_terminal_aligns_words_left_and_figures_right_and_keeps_paths_whole():
    rows, line = [["", "x", "y"], ["ab", "100", "\x1b"]], "Read " + "a " * 60 + "b"
    shown = renderers.terminal([Table(rows), Table(rows, is_text=True), Items([line], are_sentences=False)])
    assert shown.split("\n\n") == ["       x      y\nab   100   \\x1b", "    x    y\nab  100  \\x1b", line]
