"""The flags that `calibrate` and `compare` share."""

import argparse
import csv

from mitjax.formats.raw import KINDS


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", metavar="FILE", help="the test labels, if the scores come without them")
    parser.add_argument("--val-labels", metavar="FILE", help="the validation labels, likewise")
    parser.add_argument(
        "--kind", choices=KINDS, help="what the scores are (default: by their names and values)"
    )
    parser.add_argument(
        "--classes",
        metavar="A,B,...",
        type=lambda text: next(csv.reader([text], skipinitialspace=True)),
        help="the label of each column of scores, in order",
    )
    parser.add_argument(
        "--label-column", metavar="NAME", help="the column of a table that holds the true labels"
    )
    parser.add_argument("--bins", type=int, default=15, metavar="N", help="bins of confidence (default: 15)")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
