"""Failures that are explained in a few lines, without a traceback."""

import difflib
import errno
import os
from collections.abc import Iterable
from typing import NamedTuple


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the remedy; commands exit with status 2."""


class RunError(RuntimeError):
    """Valid work that could not go on, such as a diverged loss. Commands exit with status 1."""


class PassingFault(RunError):
    """An outage that outlasted the retries. Commands exit with status 75, on which the launchers resume."""


class Interrupted(KeyboardInterrupt):
    """Work that stopped for a signal, after saving. Commands exit with 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class Caveat(NamedTuple):
    """A warning that is stored with results. If it `affects_predictions`, `predict` repeats it.

    One `of_validation` speaks against the validation rows, and goes into each calibrator fitted on them.
    """

    text: str
    affects_predictions: bool = True
    of_validation: bool = False


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    choices = list(choices)
    # A bare `alpha` is nearer to `method.alpha` than its spelling says.
    nearest = [choice for choice in choices if choice.endswith(f".{name}")]
    nearest = nearest or difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name!r}.{hint}\nChoose from: {', '.join(choices)}.")


def is_explained(error: Exception) -> bool:
    """Whether its message says enough without a traceback."""
    return isinstance(error, UserError | RunError) or is_disk_full(error) or is_out_of_memory(error)


def is_out_of_memory(error: Exception) -> bool:
    """On the host, or on a device, for which XLA has only this word."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def is_disk_full(error: BaseException | None) -> bool:
    """Also looks at messages and causes, since native libraries wrap the system's error in their own."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    while error is not None:
        if getattr(error, "errno", None) in codes or any(os.strerror(code) in str(error) for code in codes):
            return True
        error = error.__cause__
    return False
