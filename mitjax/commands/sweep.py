"""Train a grid of methods, backbones and seeds. The same command again resumes it."""

import argparse
import collections
import importlib.util
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mitjax.commands.common import make_parser
from mitjax.commands.config_flags import parse_with_config
from mitjax.errors import UserError
from mitjax.exit_status import exit_status
from mitjax.text import percent, printable

if TYPE_CHECKING:
    from mitjax.sweeps.outcomes import Outcome

_SHOWN = ("accuracy", "calibrated_ece", "noise_floor")


def _parser() -> argparse.ArgumentParser:
    example = "mitjax sweep --config=configs/digits.py --methods=erm,mit_a --seeds=0,1,2 --workdir=runs/grid"
    parser = make_parser("sweep", __doc__, example)
    parser.add_argument("--workdir", metavar="DIR", help="the folder of all runs, local or gs://")
    parser.add_argument(
        "--methods",
        metavar="A,B",
        help="presets; `paper` is its eleven, `all` every one (default: the config's)",
    )
    parser.add_argument("--backbones", metavar="A,B", help="values of model.name (default: the config's)")
    parser.add_argument("--seeds", metavar="0,1,2", help="(default: the config's)")
    parser.add_argument(
        "--vary",
        metavar="KEY=V1,V2",
        nargs="+",
        action="extend",
        default=[],
        help="also sweep these config keys; put a value that holds commas in brackets",
    )
    parser.add_argument("--share", metavar="I/N", default="0/1", help="run only share I of N, counted from 0")
    parser.add_argument(
        "--parallel",
        type=int,
        metavar="N",
        help="train N runs at once, dividing the machine's chips or cores among them",
    )
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="train on this Ray cluster, such as `auto` or HOST:6379; each run gets one chip or core, "
        "unless --parallel divides the nodes",
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their state; train nothing")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    return parser


def _sweep(argv: Sequence[str] | None) -> None:
    arguments = parse_with_config(_parser(), argv)
    if not arguments.workdir:
        raise UserError("A sweep needs a folder for its runs. Give one, such as --workdir=runs/grid.")
    if arguments.parallel is not None and arguments.parallel < 1:
        raise UserError(f"--parallel={arguments.parallel} would train nothing. Give 1 or more.")
    if arguments.ray == "":
        raise UserError("--ray needs the address of a cluster. On one of its nodes, give --ray=auto.")
    if arguments.ray and not importlib.util.find_spec("ray"):
        raise UserError("--ray needs Ray. Run this in the checkout, on every node: pip install '.[ray]'")
    # Imports wait until they are needed, so that --help and mistakes are answered quickly.
    from mitjax.sweeps import sweep
    from mitjax.sweeps.grid import Grid, parse_axes
    from mitjax.sweeps.outcomes import raise_for_failures

    axes = parse_axes(arguments.backbones, arguments.methods, arguments.vary, arguments.seeds)
    grid = Grid(arguments.config, arguments.overrides, axes, arguments.workdir, arguments.share)
    if arguments.dry_run:
        outcomes = sweep.preview(grid)
    else:
        outcomes = sweep.train(grid, arguments.parallel, arguments.ray)
    if arguments.json:
        print(json.dumps([outcome.to_json() for outcome in outcomes], indent=2))
    else:
        print(printable(_table(outcomes)))
    if not arguments.dry_run:
        raise_for_failures(outcomes)


def _table(outcomes: Sequence["Outcome"]) -> str:
    if not outcomes:
        return "This share has no runs."
    width = max(len(outcome.cell.name) for outcome in outcomes)
    lines = [f"{'run':<{width}}   state        accuracy   calibrated ECE   noise floor"]
    for cell, state, results, problem, _ in outcomes:
        accuracy, ece, floor = (percent((results or {}).get(key)) for key in _SHOWN)
        lines.append(f"{cell.name:<{width}}   {state:<10}   {accuracy:>8}   {ece:>14}   {floor:>11}")
        lines += [f"    {line}" for line in (problem or "").splitlines()]
    counts = collections.Counter(outcome.state for outcome in outcomes)
    return "\n".join([*lines, "", ", ".join(f"{count} {state}" for state, count in counts.items())])


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _sweep(argv))
