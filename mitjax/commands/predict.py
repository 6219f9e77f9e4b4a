"""Label images with a finished run, with calibrated confidence."""

import argparse
import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mitjax import console
from mitjax.commands import outputs
from mitjax.commands.common import make_parser
from mitjax.data import listing
from mitjax.errors import UserError
from mitjax.evaluation import judging
from mitjax.exit_status import exit_status
from mitjax.files import user_path, write_atomically
from mitjax.images import levels
from mitjax.images import pixels as images
from mitjax.predictions.fitted import Decisions, open_calibrator
from mitjax.predictions.writing import as_cell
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
    parser.add_argument("--top", type=int, metavar="K", help="give the K likeliest classes of each image")
    output = parser.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print a list of {file, label, confidence}")
    output("--csv", action="store_true", help="print CSV")
    output(
        "--out", type=user_path, metavar="OUT.csv", help="write CSV, or JSON to a .json, and print nothing"
    )
    arguments = parser.parse_intermixed_args(argv)
    return exit_status(lambda: _predict(arguments))


def _predict(arguments: argparse.Namespace) -> None:
    folder, out = RunFolder(arguments.run), arguments.out
    folder.read_results()
    if arguments.top is not None and arguments.top < 1:
        raise UserError(f"--top must be 1 or more, and is {arguments.top}. Try --top 3.")
    if out:
        outputs.check_output(
            out, (".csv", ".json"), [*judging.files_of(arguments.run), *filter(None, [arguments.calibrator])]
        )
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
            rows += _rows(files[part], run.calibrator.decide(logits), run.class_names, arguments.top)
            bar.update(len(logits))
    for warning in (*run.warnings, *levels.range_warnings(ranges, files, run.decoding)):
        console.warn(warning)
    if out:
        text = _csv(rows) if out.suffix.lower() == ".csv" else json.dumps(rows, indent=2) + "\n"
        write_atomically(out, text.encode(errors="backslashreplace"))
        console.note(f"Wrote {out}.")
    elif arguments.csv:
        print(printable(_csv(rows)), end="")
    else:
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


def _rows(
    files: Sequence[Path], decisions: Decisions, names: Sequence[str], top: int | None
) -> Iterator[dict[str, Any]]:
    for index, (file, p) in enumerate(zip(files, decisions.probabilities, strict=True)):
        row = {"file": str(file), "label": names[p.argmax()], "confidence": float(p.max())}
        ranked = (-p).argsort(kind="stable")
        if top:
            row["top"] = [{"label": names[each], "confidence": float(p[each])} for each in ranked[:top]]
        if decisions.accepted is not None:
            row["decision"] = "accept" if decisions.accepted[index] else "defer"
        if decisions.sets is not None:
            row["set"] = [names[each] for each in ranked if decisions.sets[index, each]]
        yield row


def _csv(rows: Sequence[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> dict[str, Any]:
        flat = {key: value for key, value in row.items() if key != "top"}
        for rank, choice in enumerate(row.get("top", [])[1:], 2):
            flat |= {f"{key}_{rank}": value for key, value in choice.items()}
        if "set" in flat:
            flat["set"] = json.dumps(flat["set"], ensure_ascii=False)
        return {
            key: as_cell(one_line(value)) if isinstance(value, str) else value for key, value in flat.items()
        }

    writer = csv.DictWriter(text := io.StringIO(), list(cells(rows[0])), lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(cells, rows))
    return text.getvalue()


def _table(rows: Sequence[dict[str, Any]]) -> str:
    shown: dict[str, Any] = {
        "label": str,
        "confidence": "{:>10.1%}".format,
        "decision": str,
        "set": lambda names: f"{{{', '.join(names)}}}",
        "top": lambda choices: ", ".join(f"{each['label']} {each['confidence']:.1%}" for each in choices),
        "file": str,
    }
    columns = [
        [key, *(one_line(show(row[key])) for row in rows)] for key, show in shown.items() if key in rows[0]
    ]
    widths = [max(map(len, column)) for column in columns[:-1]] + [0]
    return printable(
        "\n".join("  ".join(map(str.ljust, cells, widths)) for cells in zip(*columns, strict=True))
    )
