"""Score finished runs on other images, alone or as an ensemble. The calibrator stays the runs' own."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.errors import UserError
from mitjax.evaluation.task import EvaluationTask, find_runs, named_paths
from mitjax.exit_status import exit_status
from mitjax.files import user_path
from mitjax.outputs import PAGE_SUFFIXES, Output, Outputs
from mitjax.predictions.fitted_calibrator import FittedCalibrator, open_calibrator
from mitjax.reporting import evaluation_report, renderers

PathLike = str | os.PathLike[str]


class _Files(NamedTuple):
    logits: dict[str, Output]
    page: Output | None


def evaluate(
    runs: Any,
    data: Mapping[str, PathLike] | None = None,
    unknown: Mapping[str, PathLike] | None = None,
    *,
    corruptions: bool = False,
    mixup_inference: int | None = None,
    calibrator: FittedCalibrator | PathLike | None = None,
    save: PathLike | None = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """What `mitjax evaluate --json` prints. The keywords are that command's flags.

    `runs` is a run, a folder of seeds, or a list of those. Bad input raises a ValueError.

        result = mitjax.evaluate("runs/pets", data={"night": "photos/night"}, corruptions=True)
        result["sets"]["night"]["calibrated_ece"]
    """
    task = _task(runs, data, unknown, corruptions, mixup_inference, calibrator)
    return _evaluate(task, _claim(task, save, out))


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(
        "evaluate", __doc__, "mitjax evaluate runs/pets --data night=photos/night --corruptions"
    )
    add = parser.add_argument
    add(
        "runs",
        metavar="RUN",
        nargs="+",
        help="several, or a folder of seeds, are an ensemble; a run's own model is run",
    )
    sets: dict[str, Any] = {"metavar": "NAME=PATH", "nargs": "+", "action": "extend", "default": []}
    add("--data", **sets, help="class folders, an archive or an .npz (default: the run's own test split)")
    add("--unknown", **sets, help="images of none of the model's classes")
    add("--corruptions", action="store_true", help="corrupt the first labelled set, at five severities")
    add("--mixup-inference", type=int, metavar="N", help="mix each image with N validation images")
    add(
        "--calibrator",
        metavar="FILE.json",
        help="from `mitjax calibrate --save`, in place of the temperature",
    )
    add("--save", metavar="DIR", help="write NAME.npz for each set, for `calibrate` and `compare`")
    add("--out", metavar="OUT.html", help="a report in one file, with pictures of the mistakes")
    add("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args(argv)
    return exit_status(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    data, unknown = map(_split_pairs, (args.data, args.unknown))
    task = _task(args.runs, data, unknown, args.corruptions, args.mixup_inference, args.calibrator)
    files = _claim(task, args.save, args.out)
    # JAX loads only now, so that mistakes are answered quickly.
    from mitjax.training import process

    process.use_compilation_cache()
    result = _evaluate(task, files)
    print(json.dumps(result, indent=2) if args.json else renderers.terminal(evaluation_report.tables(result)))


def _split_pairs(pairs: Sequence[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, sign, path in (pair.partition("=") for pair in pairs):
        if not sign:
            raise UserError(f"{name!r} is not of the form NAME=PATH. Name the set, and put the runs first.")
        if name in paths:
            raise UserError(f"More than one set is called {name!r}. Give each its own name.")
        paths[name] = path
    return paths


def _task(
    runs: Any, data: Any, unknown: Any, corruptions: bool, partners: int | None, calibrator: Any
) -> EvaluationTask:
    if not isinstance(calibrator, FittedCalibrator | None):
        calibrator = open_calibrator(calibrator)
    return EvaluationTask(
        find_runs(runs), named_paths(data), named_paths(unknown), corruptions, partners, calibrator
    )


def _claim(task: EvaluationTask, save: PathLike | None, out: PathLike | None) -> _Files:
    outputs, page = Outputs([*task.paths.values(), *map(str, task.runs)]), None
    if out is not None:
        is_beside_logits = save is not None and user_path(out).parent == user_path(save)
        page = outputs.claim(out, PAGE_SUFFIXES, may_create_folder=is_beside_logits)
    return _Files({} if save is None else task.claim_logits(outputs, save), page)


def _evaluate(task: EvaluationTask, files: _Files) -> dict[str, Any]:
    from mitjax.evaluation import other_sets

    result, mistakes = other_sets.evaluate(task, files.logits, with_mistakes=files.page is not None)
    for warning in result["warnings"]:
        console.warn(warning)
    if files.logits:
        console.note(f"Wrote the logits of each set to {files.logits[task.names[0]].path.parent}.")
    if files.page:
        files.page.write(renderers.html(evaluation_report.compose(result, mistakes)).encode())
        console.note(f"Wrote {files.page}.")
    return result
