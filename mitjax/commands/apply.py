"""Turn a model's new scores into calibrated probabilities, sets and decisions. They need no labels."""

import argparse
from collections.abc import Sequence

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.commands.prediction_flags import add_hint_options, hint_keywords
from mitjax.evaluation.saved_predictions import find_one
from mitjax.exit_status import exit_status
from mitjax.outputs import Outputs
from mitjax.predictions import score_files
from mitjax.predictions.fitted_calibrator import open_calibrator
from mitjax.predictions.question import Hints


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("apply", __doc__, "mitjax apply calibrator.json new_scores.csv --out decisions.csv")
    parser.add_argument("calibrator", metavar="CALIBRATOR.json", help="what `mitjax calibrate --save` wrote")
    parser.add_argument("scores", metavar="SCORES", help="a file in any form that `mitjax calibrate` reads")
    parser.add_argument("--out", required=True, metavar="OUT.csv", help="or .npz")
    add_hint_options(parser)
    args = parser.parse_args(argv)
    return exit_status(lambda: _apply(args))


def _apply(args: argparse.Namespace) -> None:
    calibrator = open_calibrator(args.calibrator)
    saved = find_one(args.scores)
    out = Outputs([args.calibrator, *saved.inputs()]).claim(args.out, score_files.DECISION_SUFFIXES)
    calibrator.check_origin(saved.provenance().origin, f"that of {args.scores}")
    scores = calibrator.read(saved.source, Hints(**hint_keywords(args)))
    console.note(scores.assumed)
    for warning in calibrator.warnings:
        console.warn(warning)

    decisions = calibrator.decide(scores.scores)
    score_files.write_decisions(out, decisions, scores.class_names, scores.ids)
    facts = [f"{len(scores.scores):,} rows calibrated by {calibrator.method!r}"]
    if decisions.sets is not None:
        facts.append(f"sets of {decisions.sets.sum(axis=1).mean():.2f} classes on average")
    if decisions.accepted is not None:
        facts.append(f"{decisions.accepted.mean():.1%} accepted")
    console.note(f"Wrote {out}: {', '.join(facts)}.")
