"""Score finished runs on other images, alone or as an ensemble. The calibrator stays the runs' own."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mitjax import console
from mitjax.commands import outputs
from mitjax.commands.common import make_parser
from mitjax.errors import UserError
from mitjax.evaluation.request import Request, find_runs, named_paths
from mitjax.exit_status import exit_status
from mitjax.files import user_path, write_atomically
from mitjax.predictions.fitted import FittedCalibrator, open_calibrator
from mitjax.reporting import evaluation_report
from mitjax.reporting.terminal import format_blocks

PathLike = str | os.PathLike[str]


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
    request = _request(runs, data, unknown, corruptions, mixup_inference, calibrator)
    return _evaluate(request, *_destinations(request, save, out))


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
    add("--out", metavar="OUT.html", help="a report in one file, with the corruptions' plot")
    add("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args(argv)
    return exit_status(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    data, unknown = map(_split_pairs, (args.data, args.unknown))
    request = _request(args.runs, data, unknown, args.corruptions, args.mixup_inference, args.calibrator)
    destinations = _destinations(request, args.save, args.out)
    # JAX loads only now, so that mistakes are answered quickly.
    from mitjax.training import compilation_cache

    compilation_cache.use_cache()
    result = _evaluate(request, *destinations)
    print(json.dumps(result, indent=2) if args.json else format_blocks(evaluation_report.tables(result)))


def _split_pairs(pairs: Sequence[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, sign, path in (pair.partition("=") for pair in pairs):
        if not sign:
            raise UserError(f"{name!r} is not of the form NAME=PATH. Name the set, and put the runs first.")
        if name in paths:
            raise UserError(f"More than one set is called {name!r}. Give each its own name.")
        paths[name] = path
    return paths


def _request(
    runs: Any, data: Any, unknown: Any, corruptions: bool, partners: int | None, calibrator: Any
) -> Request:
    if not isinstance(calibrator, FittedCalibrator | None):
        calibrator = open_calibrator(calibrator)
    return Request(
        find_runs(runs), named_paths(data), named_paths(unknown), corruptions, partners, calibrator
    )


def _destinations(
    request: Request, save: PathLike | None, out: PathLike | None
) -> tuple[Path | None, Path | None]:
    folder, page = (None if path is None else user_path(path) for path in (save, out))
    inputs, files = list(map(str, request.paths.values())), [page] if page else []
    files += [folder / f"{name}.npz" for name in request.names] if folder else []
    for file in files:
        outputs.check_output(
            file, (".html", ".htm") if file is page else (".npz",), inputs, may_create=file.parent == folder
        )
        for run in request.runs:
            if file.exists() and not run.is_remote and file.resolve().is_relative_to(run.path):
                raise UserError(
                    f"{file} is in the run {run}, and would be overwritten. Choose another place."
                )
    return folder, page


def _evaluate(request: Request, save: Path | None, out: Path | None) -> dict[str, Any]:
    from mitjax.evaluation import job

    result = job.evaluate(request, save)
    for warning in result["warnings"]:
        console.warn(warning)
    if save:
        console.note(f"Wrote the logits of each set to {save}.")
    if out:
        from mitjax.reporting import formats

        write_atomically(out, formats.page(evaluation_report.compose(result)).encode())
        console.note(f"Wrote {out}.")
    return result
