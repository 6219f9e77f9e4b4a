"""The flags of the commands that take a config."""

import argparse
import sys
from collections.abc import Sequence

from mitjax.config.defaults import FIXED_KEYS, is_option
from mitjax.config.loader import split_overrides
from mitjax.errors import UserError, unknown


def parse_with_config(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Adds `--config` to the parser and parses. `--config.KEY=VALUE` flags end up in `overrides`."""
    parser.add_argument(
        "--config",
        metavar="FILE.py:PRESET",
        help="a config file and a method, such as configs/cifar10.py:mit_a; "
        "--config.KEY=VALUE overrides any of its keys",
    )
    overrides, others = split_overrides(sys.argv[1:] if argv is None else argv)
    arguments, strays = parser.parse_known_args(others)
    for stray in strays:
        name = stray.partition("=")[0]
        key = name.lstrip("-").removeprefix("config.")
        if key in FIXED_KEYS or is_option(key):
            raise UserError(f"{name} is no flag. Write --config.{key}=VALUE.")
        raise unknown(
            "argument", name, [*(f"--{flag.replace('_', '-')}" for flag in vars(arguments)), "--config.KEY"]
        )
    if arguments.config is None:
        raise UserError("No config was given. Try --config=configs/digits.py:mit_a, or see --help.")
    arguments.overrides = overrides
    return arguments
