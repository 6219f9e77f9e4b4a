"""What every command shares: results on standard output, all else on standard error, and exit statuses."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from mitjax.errors import Interrupted, RunError, UserError, is_disk_full

_shows_progress = True
_warned: set[str] | None = None


class _Stderr:
    """Standard error, which may have gone: Ctrl-C also ends a `tee`, and the run must still save."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_STDERR: Any = _Stderr()


def note(message: str) -> None:
    tqdm.write(message, file=_STDERR)


def status(message: str) -> None:
    """A note on progress, which only one host of many shows."""
    if _shows_progress:
        note(message)


def hide_progress() -> None:
    global _shows_progress
    _shows_progress = False


def warn(message: str) -> None:
    if _warned is not None:
        if message in _warned:
            return
        _warned.add(message)
    note(f"warning: {message}")


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    global _warned
    _warned = set()
    try:
        yield
    finally:
        _warned = None


def progress_bar(**options: Any) -> tqdm:
    """A bar that redraws rarely when standard error is a log file."""
    interval = 0.2 if sys.stderr.isatty() else 15.0
    return tqdm(
        file=_STDERR,
        disable=not _shows_progress,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )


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
