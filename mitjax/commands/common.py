"""What every command shares: the form of its help, and standard streams that are open."""

import argparse
import os
import sys


def make_parser(command: str, description: str, example: str) -> argparse.ArgumentParser:
    replace_closed_streams()
    return argparse.ArgumentParser(
        prog=f"mitjax {command}",
        description=description,
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def replace_closed_streams() -> None:
    """Otherwise the next file to be opened would take a closed stream's number, and receive its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", errors="replace", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="replace", closefd=False)
