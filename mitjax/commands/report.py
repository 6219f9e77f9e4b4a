"""Draw the paper's tables from a folder of runs, with the paper's own values beside them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.errors import UserError, unknown
from mitjax.exit_status import exit_status
from mitjax.files import user_path, write_atomically
from mitjax.text import printable

_SUFFIXES = {"markdown": (".md", ".txt"), "csv": (".csv",), "latex": (".tex",), "html": (".html", ".htm")}
_MOST_PANELS = 20


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("report", __doc__, "mitjax report runs/grid --out report.html")
    parser.add_argument("folder", metavar="DIR", help="a folder with runs at any depth, local or gs://")
    parser.add_argument("--format", choices=_SUFFIXES, help="(default: by the ending of --out, or markdown)")
    parser.add_argument("--out", metavar="FILE", help="(default: standard output)")
    parser.add_argument("--figure", metavar="OUT.png", help="also draw the plots to a file (or .svg, .pdf)")
    parser.add_argument(
        "--against", metavar="METHOD", help="the baseline of gains and verdicts (default: erm)"
    )
    parser.add_argument(
        "--keep", metavar="DIR", help="also copy the small files from which this report can be drawn again"
    )
    return parser


def _report(arguments: argparse.Namespace) -> None:
    # Imports wait until they are needed, so that --help and mistakes are answered quickly.
    from mitjax.commands import outputs
    from mitjax.reporting import document, formats, grouping, runs, spreadsheet
    from mitjax.runs.folder import RUN_FILES, RunFolder

    root = RunFolder(arguments.folder)
    out, figure = (None if name is None else user_path(name) for name in (arguments.out, arguments.figure))
    chosen = arguments.format or _format_of(out)
    for path, suffixes in ((out, None), (figure, outputs.PLOT_SUFFIXES)):
        if path:
            outputs.check_output(path, suffixes or [path.suffix.lower()], inputs=[])
            if path.name in RUN_FILES and RunFolder(path.parent).holds_run():
                raise UserError(f"{path} belongs to a run, and would be overwritten. Choose another name.")
    if arguments.keep is not None:
        runs.check_keep(root, arguments.keep)

    found, notes = runs.read_all(root)
    sections, repeats = grouping.make_sections(found)
    notes, baseline = sorted(notes + repeats), arguments.against or "erm"
    methods = dict.fromkeys(method for section in sections for method in section.methods)
    if arguments.against and baseline not in methods:
        raise unknown("method", baseline, methods)
    plots = [document.Plots(section, backbone) for section in sections for backbone in section.backbones]
    if figure and not 0 < len(plots) <= _MOST_PANELS:
        raise UserError(
            f"--figure draws 1 to {_MOST_PANELS} backbones, and {root} has finished runs of {len(plots)}. "
            "Give another folder, or use --format html."
        )

    writers = {"markdown": formats.markdown, "latex": formats.latex, "html": formats.page}
    if chosen == "csv":
        text = spreadsheet.to_csv(sections, notes, baseline)
    else:
        text = writers[chosen](document.compose(sections, notes, baseline))
    files = {out: text.encode()} if out else {}
    if figure:
        from mitjax.reporting import figures

        files[figure] = figures.draw(plots, figure.suffix[1:].lower())
    if not out:
        print(printable(text), end="")
    for path, content in files.items():
        write_atomically(path, content)
        console.note(f"Wrote {path}.")
    if arguments.keep is not None:
        runs.keep(found, arguments.keep)
        console.note(f"Kept {len(found)} runs in {arguments.keep}.")
    if notes:
        console.warn(f"Runs that are unfinished or not fully counted: {len(notes)}. The report lists them.")


def _format_of(out: Path | None) -> str:
    suffix = out.suffix.lower() if out else ""
    return next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes), "markdown")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    return exit_status(lambda: _report(arguments))
