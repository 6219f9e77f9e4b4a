"""Label images with a finished run, with calibrated confidence."""

import argparse
import json
from collections.abc import Sequence

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.errors import UserError
from mitjax.evaluation.new_images import NewImages, answers_for
from mitjax.exit_status import exit_status
from mitjax.outputs import Outputs
from mitjax.predictions.fitted_calibrator import open_calibrator
from mitjax.reporting import answers, renderers
from mitjax.runs.stored import StoredRun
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
    stored = StoredRun.open(arguments.run)
    if arguments.top is not None and arguments.top < 1:
        raise UserError(f"--top must be 1 or more, and is {arguments.top}. Try --top 3.")
    outputs, out = Outputs([arguments.run, arguments.calibrator, *arguments.inputs]), None
    if arguments.out is not None:
        out = outputs.claim(arguments.out, (".csv", ".json"), is_ours=answers.are_in)
    calibrator = None if arguments.calibrator is None else open_calibrator(arguments.calibrator)
    if calibrator:
        calibrator.check_model(stored.class_names, stored.origin, f"the run {stored}")
    images = NewImages(arguments.inputs)
    # JAX loads only now, so that mistakes are answered quickly.
    from mitjax.runs.trained import open_run

    run = open_run(arguments.run, calibrator)
    rows: list[answers.Answer] = []
    for files, decisions in images.decisions(run):
        rows += answers_for(files, decisions, run.class_names, arguments.top)
    for warning in images.warnings(run):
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
