"""Label images with a finished run, with calibrated confidence."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.data import listing
from mitjax.errors import UserError
from mitjax.exit_status import exit_status
from mitjax.images import levels, pixels
from mitjax.outputs import Outputs
from mitjax.predictions.fitted_calibrator import open_calibrator
from mitjax.reporting import answers, renderers
from mitjax.runs.folder import RunFolder
from mitjax.text import printable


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
    output("--out", metavar="OUT.csv", help="write CSV, or JSON to a .json, and print nothing")
    arguments = parser.parse_intermixed_args(argv)
    return exit_status(lambda: _predict(arguments))


def _predict(arguments: argparse.Namespace) -> None:
    RunFolder(arguments.run).read_results()
    if arguments.top is not None and arguments.top < 1:
        raise UserError(f"--top must be 1 or more, and is {arguments.top}. Try --top 3.")
    outputs, out = Outputs([arguments.run, arguments.calibrator, *arguments.inputs]), None
    if arguments.out is not None:
        out = outputs.claim(arguments.out, (".csv", ".json"), is_ours=answers.are_in)
    calibrator = None if arguments.calibrator is None else open_calibrator(arguments.calibrator)
    files = [file for name in arguments.inputs for file in _find_images(name)]
    ranges = [header.level_range for header in pixels.measure(files)]
    # JAX loads only now, so that mistakes are answered quickly.
    from mitjax.runs.trained import BATCH_SIZES, open_run

    run, batch_size = open_run(arguments.run, calibrator), BATCH_SIZES[-1]
    rows: list[answers.Answer] = []
    with console.progress_bar(total=len(files), unit=" images", leave=False, delay=2) as bar:
        for start in range(0, len(files), batch_size):
            part = slice(start, start + batch_size)
            logits = run.logits(pixels.read(files, part, run.image_size, decoding=run.decoding))
            rows += answers.of_images(
                files[part], run.calibrator.decide(logits), run.class_names, arguments.top
            )
            bar.update(len(logits))
    for warning in (*run.warnings, *levels.range_warnings(ranges, files, run.decoding)):
        console.warn(warning)
    if arguments.csv or (out and out.suffix == ".csv"):
        text = renderers.csv(answers.compose(rows))
    elif arguments.json or out:
        text = json.dumps(rows, indent=2) + "\n"
    else:
        text = renderers.terminal(answers.compose(rows)) + "\n"
    if out:
        out.write(text.encode(errors="backslashreplace"))
        console.note(f"Wrote {out}.")
    else:
        print(printable(text), end="")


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
