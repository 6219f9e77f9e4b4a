"""The flags that `calibrate` and `compare` share."""

import argparse
import csv
import dataclasses
from typing import Any

from mitjax.predictions.kinds import KINDS
from mitjax.predictions.question import Hints


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", metavar="FILE", help="the test labels, if the scores come without them")
    parser.add_argument("--val-labels", metavar="FILE", help="the validation labels, likewise")
    add_hint_options(parser)
    parser.add_argument("--bins", type=int, default=15, metavar="N", help="bins of confidence (default: 15)")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")


def add_hint_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for a file that can be read in several ways").add_argument
    add("--kind", choices=KINDS, help="what the scores are (default: by their names and values)")
    add("--classes", metavar="A,B,...", type=_list, help="the label of each column of scores, in order")
    add("--label-column", metavar="NAME", help="the column or array that holds the true labels")
    add(
        "--score-columns", metavar="A,B,...", type=_list, help="those that hold scores, in the classes' order"
    )
    add("--prediction-column", metavar="NAME", help="the predicted class, whose confidence the one score is")
    add("--positive", metavar="CLASS", help="the class whose score a single column holds")
    add("--id-column", metavar="NAME", help="joins the labels to the scores, and is carried into outputs")


def hint_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(Hints)}


def _list(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True))
