"""Draw the paper's tables from a folder of runs, with the paper's own values beside them."""

import argparse
from collections.abc import Sequence
from pathlib import PurePath

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.errors import UserError, unknown
from mitjax.exit_status import exit_status
from mitjax.text import printable

_SUFFIXES = {
    "markdown": (".md", ".markdown", ".txt"),
    "csv": (".csv", ".txt"),
    "latex": (".tex", ".txt"),
    "latex-table": (".tex", ".txt"),
    "html": (".html", ".htm"),
}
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
        "--select", metavar="METRIC", help="keep each method's variant with the best validation value of this"
    )
    parser.add_argument(
        "--keep", metavar="DIR", help="also copy the small files from which this report can be drawn again"
    )
    return parser


def _report(arguments: argparse.Namespace) -> None:
    # Imports wait until they are needed, so that --help and mistakes are answered quickly.
    from mitjax.outputs import PLOT_SUFFIXES, Outputs
    from mitjax.reporting import renderers, runs, sweep_report, variants
    from mitjax.reporting.kept_copy import KeptCopy
    from mitjax.reporting.sections import Panel, make_sections, without_repeats
    from mitjax.runs.folder import RunFolder

    if (select := arguments.select) is not None:
        variants.criterion(select)  # Refuses an unknown metric before any run is read.
    root = RunFolder(arguments.folder)
    stored, notes = runs.find_all(root)
    chosen = arguments.format or _format_of(arguments.out or "")
    outputs = Outputs(map(str, stored.values()))
    out = None if arguments.out is None else outputs.claim(arguments.out, _fitting_suffixes(arguments.format))
    figure = None if arguments.figure is None else outputs.claim(arguments.figure, PLOT_SUFFIXES)
    copy = None if arguments.keep is None else KeptCopy(outputs, root, stored, arguments.keep)

    found, faults = runs.read_all(stored)
    distinct, repeats = without_repeats(found)
    searches = variants.find_searches(distinct)
    sections = make_sections(list(variants.selected_runs(searches, select)) if select else distinct)
    notes, baseline = sorted(notes + faults + repeats), arguments.against or "erm"
    methods = dict.fromkeys(method for section in sections for method in section.methods)
    panels = [Panel(section, backbone) for section in sections for backbone in section.backbones]
    if arguments.against and not any(section.baseline(baseline, backbone) for section, backbone in panels):
        raise unknown("method", baseline, methods)
    if figure and not 0 < len(panels) <= _MOST_PANELS:
        raise UserError(
            f"--figure draws 1 to {_MOST_PANELS} backbones, and {root} has finished runs of {len(panels)}. "
            "Give another folder, or use --format html."
        )

    render = getattr(renderers, chosen.replace("-", "_"))
    text = render(sweep_report.compose(sections, searches, notes, baseline, select))
    files = {out: text.encode()} if out else {}
    if figure:
        from mitjax.reporting import sweep_figures

        labels = variants.line_labels(sections, searches)
        files[figure] = sweep_figures.draw(panels, searches, labels, not select, figure.suffix[1:])
    if not out:
        print(printable(text), end="")
    for file, content in files.items():
        file.write(content)
        console.note(f"Wrote {file}.")
    if copy:
        copy.write(found)
        console.note(f"Kept {len(found)} runs in {arguments.keep}.")
    if notes:
        console.warn(f"Runs that are unfinished or not fully counted: {len(notes)}. The report lists them.")


def _format_of(out: str) -> str:
    suffix = PurePath(out).suffix.lower()
    return next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes), "markdown")


def _fitting_suffixes(chosen: str | None) -> Sequence[str]:
    every = dict.fromkeys(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
    return _SUFFIXES[chosen] if chosen else list(every)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    return exit_status(lambda: _report(arguments))
