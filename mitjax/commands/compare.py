"""`mitjax compare`: whether one model really beats another."""

import argparse
import json
from collections.abc import Sequence

from mitjax import console
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.policy import AUTO
from mitjax.commands.common import make_parser
from mitjax.commands.prediction_flags import add_shared_options, hint_keywords
from mitjax.evaluation.saved_predictions import compare_models
from mitjax.exit_status import exit_status
from mitjax.reporting import comparison_report, renderers


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(
        "compare",
        "Tell whether B really differs from A, before and after calibration.",
        "mitjax compare runs/erm runs/mit_a",
    )
    parser.add_argument("a", metavar="A", help="a file of predictions, a run, or a folder of either (seeds)")
    parser.add_argument("b", metavar="B", help="the same, on the same test rows")
    parser.add_argument("--val-a", metavar="FILE", help="A's validation scores, if they are not in its file")
    parser.add_argument("--val-b", metavar="FILE", help="B's validation scores, likewise")
    parser.add_argument(
        "--calibrator", choices=[*CALIBRATORS, AUTO], help="fitted for each model (default: temperature)"
    )
    add_shared_options(parser)
    args = parser.parse_args(argv)
    return exit_status(lambda: _compare(args))


def _compare(args: argparse.Namespace) -> None:
    result = compare_models(
        args.a,
        args.b,
        labels=args.labels,
        val_a=args.val_a,
        val_b=args.val_b,
        val_labels=args.val_labels,
        num_bins=args.bins,
        calibrator=args.calibrator,
        **hint_keywords(args),
    )
    print(
        json.dumps(result, indent=2) if args.json else renderers.terminal(comparison_report.compose(result))
    )
    for warning in result["warnings"]:
        console.warn(warning)
