"""Notes, warnings and progress bars. They go to standard error, since standard output is for results."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

# What a stream raises when it is broken, closed or None.
_GONE = (OSError, ValueError, AttributeError)

_shows_progress = True
_warned: set[str] | None = None


class _Stderr:
    """Standard error, which may have gone: Ctrl-C also ends a `tee`, and the run must still save."""

    def write(self, text: str) -> None:
        with contextlib.suppress(*_GONE):
            sys.stderr.write(text)

    def flush(self) -> None:
        with contextlib.suppress(*_GONE):
            sys.stderr.flush()

    def isatty(self) -> bool:
        with contextlib.suppress(*_GONE):
            return sys.stderr.isatty()
        return False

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
    interval = 0.2 if _STDERR.isatty() else 15.0
    return tqdm(
        file=_STDERR,
        disable=not _shows_progress,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )
