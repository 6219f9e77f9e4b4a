"""What every command shares: the form of its help, and its exit statuses."""

import argparse
import os
import signal
import sys
from collections.abc import Callable

from mitjax.console import note
from mitjax.errors import Interrupted, RunError, UserError, is_disk_full


def make_parser(command: str, description: str, example: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"mitjax {command}",
        description=description,
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def exit_status(work: Callable[[], None]) -> int:
    """Runs a command's work, and turns the failures that we can explain into a message and a status."""
    try:
        work()
        sys.stdout.flush()
    except UserError as error:
        note(f"error: {error}")
        return 2
    except RunError as error:
        note(f"error: {error}")
        return 1
    except Interrupted as stop:
        note(str(stop))
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        note("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not is_disk_full(error):
            raise
        note(f"error: The disk is full ({error}). Free some space, then run the same command again.")
        return 1
    return 0
