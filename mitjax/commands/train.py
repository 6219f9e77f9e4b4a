"""Train a classifier, fit its temperature and report. The same command again resumes."""

import argparse
import dataclasses
import json
import os
from collections.abc import Sequence

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.commands.config_flags import parse_with_config
from mitjax.exit_status import exit_status


def _parser() -> argparse.ArgumentParser:
    example = "python -m mitjax.main --config=configs/digits.py:mit_a --config.seed=1"
    parser = make_parser("train", __doc__, example)
    parser.add_argument(
        "--workdir", metavar="DIR", help="the run's folder, local or gs:// (default: under runs/)"
    )
    parser.add_argument("--json", action="store_true", help="print results.json in place of the table")
    many = parser.add_argument_group("many hosts")
    many.add_argument(
        "--distributed",
        choices=("auto", "on", "off"),
        default="auto",
        help="join other hosts; auto does so on a TPU and under srun (default: auto)",
    )
    many.add_argument("--coordinator", metavar="HOST:PORT", help="host 0's address, to join hosts by hand")
    many.add_argument("--num-hosts", type=int, metavar="N", help="with --coordinator")
    many.add_argument("--host-id", type=int, metavar="I", help="with --coordinator: this host, from 0")
    many.add_argument(
        "--connect-timeout",
        type=int,
        default=300,
        metavar="SECONDS",
        help="time for hosts to meet (default: 300)",
    )
    return parser


def _train(argv: Sequence[str] | None) -> None:
    arguments = parse_with_config(_parser(), argv)
    # Imports wait until they are needed, so that --help and mistakes are answered quickly.
    from mitjax.config.loader import load_config
    from mitjax.training import clusters, hosts, process

    process.step_on_main_thread()
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(clusters.Connection)}
    with clusters.joined(clusters.Connection(**flags)):
        config = hosts.together(load_config, arguments.config, arguments.overrides)

        from mitjax.reporting import findings, renderers
        from mitjax.runs.experiment import run_experiment

        run = run_experiment(config, arguments.workdir, process.take_over())
    if hosts.is_leader():
        for warning in findings.warnings(run.results):
            console.warn(warning)
        figures = renderers.terminal(findings.of_run(run.results))
        table = f"{figures}\n\nSaved in {arguments.workdir or os.path.relpath(run.path)}"
        print(json.dumps(run.results, indent=2) if arguments.json else table)


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _train(argv))
