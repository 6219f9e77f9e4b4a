"""Draws docs/study/ again from results.tar.xz, and the marked tables of README.md and docs/study.md."""

import argparse
import re
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

import long_runs
import short_runs
from parts import ARCHIVE, mitjax

from mitjax.calibration.plots import render
from mitjax.reporting.blocks import Paragraph, Table
from mitjax.reporting.renderers import markdown

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "docs/study.md")
_MARKED = re.compile(r"(<!-- drawn: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_ABOUT_TIMES = (
    "These runs had different CPUs and numbers of cores, so their times do not compare the methods. "
    "[Speed](../speed.md#what-each-method-costs) does that."
)


def with_tables(page: str, tables: Mapping[str, Table]) -> str:
    def drawn(match: re.Match[str]) -> str:
        table = tables[match[2]]
        block = table if table.rows[1:] else Paragraph("The runs for this table have not been trained.")
        return f"{match[1]}{markdown([block])}{match[3]}"

    return _MARKED.sub(drawn, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=ROOT, help="a folder to write to, in place of the checkout"
    )
    root = parser.parse_args().out
    (out := root / "docs" / "study").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE) as archive:
        archive.extractall(kept := Path(scratch), filter="data")
        for part in (path for path in kept.iterdir() if path.is_dir()):
            report = mitjax("report", part, "--figure", out / f"{part.name}.png")
            (out / f"{part.name}.md").write_text(f"{report}\n{_ABOUT_TIMES}\n", encoding="utf-8")
        (out / "questions.md").write_text(markdown(short_runs.questions(kept)), encoding="utf-8")
        if figure := long_runs.ours_against_theirs(kept):
            (out / "order.png").write_bytes(render(figure, "png"))
        tables = short_runs.summaries(kept) | long_runs.summaries(kept)
    for page in PAGES:
        (root / page).write_text(with_tables((ROOT / page).read_text("utf-8"), tables), encoding="utf-8")


if __name__ == "__main__":
    main()
