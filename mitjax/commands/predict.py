"""Label images with a finished run, with calibrated confidence."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mitjax import console
from mitjax.commands.common import exit_status, make_parser
from mitjax.data import images, levels, listing
from mitjax.errors import UserError
from mitjax.formats.fitted import Decisions, open_calibrator
from mitjax.runs.folder import RunFolder
from mitjax.text import one_line, printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("predict", __doc__, "mitjax predict runs/pets new_photos/ one_more.jpg")
    parser.add_argument(
        "run", metavar="RUN", help="a finished run's folder; the code of a run's own model is run"
    )
    parser.add_argument(
        "inputs", metavar="IMAGE_OR_FOLDER", nargs="+", help="folders are searched at every depth"
    )
    parser.add_argument(
        "--calibrator",
        metavar="FILE.json",
        help="from `mitjax calibrate --save`, in place of the run's temperature",
    )
    parser.add_argument("--json", action="store_true", help="print a list of {file, label, confidence}")
    arguments = parser.parse_intermixed_args(argv)
    return exit_status(lambda: _predict(arguments))


def _predict(arguments: argparse.Namespace) -> None:
    RunFolder(arguments.run).read_results()
    calibrator = None if arguments.calibrator is None else open_calibrator(arguments.calibrator)
    files = [file for name in arguments.inputs for file in _find_images(name)]
    ranges = [header.level_range for header in images.measure(files)]
    # JAX loads only now, so that mistakes are answered quickly.
    from mitjax.runs.trained import BATCH_SIZES, open_run

    run, batch_size = open_run(arguments.run, calibrator), BATCH_SIZES[-1]
    rows: list[dict[str, Any]] = []
    with console.progress_bar(total=len(files), unit=" images", leave=False, delay=2) as bar:
        for start in range(0, len(files), batch_size):
            part = slice(start, start + batch_size)
            logits = run.logits(images.read(files, part, run.image_size, decoding=run.decoding))
            rows += _rows(files[part], run.calibrator.decide(logits), run.class_names)
            bar.update(len(logits))
    for warning in (*run.warnings, *levels.range_warnings(ranges, files, run.decoding)):
        console.warn(warning)
    print(json.dumps(rows, indent=2) if arguments.json else _table(rows))


def _find_images(name: str) -> list[Path]:
    path = Path(name)
    try:
        files = list(listing.images_below(path)) if name and path.is_dir() else [path] * path.is_file()
    except OSError as error:
        raise UserError(f"Cannot read {name!r}: {error}. Check its permissions.") from error
    if not files:
        problem = "holds no images" if name and path.exists() else "does not exist"
        raise UserError(f"{name!r} {problem}. Give image files, or folders that hold some.")
    return files


def _rows(files: Sequence[Path], decisions: Decisions, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    for index, (file, p) in enumerate(zip(files, decisions.probabilities, strict=True)):
        row = {"file": str(file), "label": names[p.argmax()], "confidence": float(p.max())}
        if decisions.accepted is not None:
            row["decision"] = "accept" if decisions.accepted[index] else "defer"
        if decisions.sets is not None:
            row["set"] = [names[each] for each in (-p).argsort(kind="stable") if decisions.sets[index, each]]
        yield row


def _table(rows: Sequence[dict[str, Any]]) -> str:
    shown: dict[str, Any] = {
        "label": str,
        "confidence": "{:>10.1%}".format,
        "decision": str,
        "set": lambda names: f"{{{', '.join(names)}}}",
        "file": str,
    }
    columns = [
        [key, *(one_line(show(row[key])) for row in rows)] for key, show in shown.items() if key in rows[0]
    ]
    widths = [max(map(len, column)) for column in columns[:-1]] + [0]
    return printable(
        "\n".join("  ".join(map(str.ljust, cells, widths)) for cells in zip(*columns, strict=True))
    )
