import re
import subprocess
import sys
from pathlib import Path

import pytest

import mitjax
from mitjax.config.defaults import flatten

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES} <= set(links(ROOT / "README.md"))


def test_the_references_are_whole():
    def named(page):
        return set(re.findall(r"`([\w.]+)[`(]", prose(ROOT / "docs" / page)))

    assert set(mitjax.__all__) <= named("api.md")
    assert set(flatten(mitjax.default_config())) <= named("config.md")


def test_the_studys_tables_are_drawn_from_its_kept_runs(tmp_path):
    def tables(folder):
        files = [folder / "README.md", folder / "docs/study.md", *folder.glob("docs/study/*.md")]
        return {file.name: file.read_text(encoding="utf-8") for file in files}

    subprocess.run([sys.executable, ROOT / "benchmarks/study/draw.py", "--out", tmp_path], check=True)
    assert tables(tmp_path) == tables(ROOT)
    assert all("<!-- drawn: " in tables(ROOT)[page] for page in ("README.md", "study.md"))
