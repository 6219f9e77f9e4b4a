"""Turn a model's new scores into calibrated probabilities, sets and decisions. They need no labels."""

import argparse
from collections.abc import Sequence

from mitjax import console
from mitjax.commands import outputs
from mitjax.commands.common import make_parser
from mitjax.commands.prediction_flags import add_hint_options, hint_keywords
from mitjax.evaluation import judging
from mitjax.exit_status import exit_status
from mitjax.files import user_path
from mitjax.predictions import writing
from mitjax.predictions.fitted import open_calibrator
from mitjax.predictions.load import Hints


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("apply", __doc__, "mitjax apply calibrator.json new_scores.csv --out decisions.csv")
    parser.add_argument("calibrator", metavar="CALIBRATOR.json", help="what `mitjax calibrate --save` wrote")
    parser.add_argument("scores", metavar="SCORES", help="a file in any form that `mitjax calibrate` reads")
    parser.add_argument("--out", type=user_path, required=True, metavar="OUT.csv", help="or .npz")
    add_hint_options(parser)
    args = parser.parse_args(argv)
    return exit_status(lambda: _apply(args))


def _apply(args: argparse.Namespace) -> None:
    calibrator = open_calibrator(args.calibrator)
    outputs.check_output(
        args.out, writing.DECISION_SUFFIXES, [args.calibrator, *judging.files_of(args.scores)]
    )
    scores = calibrator.read(judging.single_source(args.scores), Hints(**hint_keywords(args)))
    console.note(scores.assumed)
    for warning in calibrator.warnings:
        console.warn(warning)

    decisions = calibrator.decide(scores.scores)
    writing.save_decisions(args.out, decisions, scores.class_names, scores.ids)
    facts = [f"{len(scores.scores):,} rows calibrated by {calibrator.method!r}"]
    if decisions.sets is not None:
        facts.append(f"sets of {decisions.sets.sum(axis=1).mean():.2f} classes on average")
    if decisions.accepted is not None:
        facts.append(f"{decisions.accepted.mean():.1%} accepted")
    console.note(f"Wrote {args.out}: {', '.join(facts)}.")
