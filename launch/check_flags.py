"""Exits with status 2 if mitjax.main would refuse these flags or their config. It trains nothing."""

import sys

from mitjax.commands.config_flags import parse_with_config
from mitjax.commands.train import _parser
from mitjax.config.loader import load_config
from mitjax.exit_status import exit_status
from mitjax.runs.final_config import checked


def _check() -> None:
    arguments = parse_with_config(_parser(), sys.argv[1:])
    checked(load_config(arguments.config, arguments.overrides))


if __name__ == "__main__":
    sys.exit(exit_status(_check))
