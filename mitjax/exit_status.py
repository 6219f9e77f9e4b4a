"""How a process of ours ends: with a message and a status that launchers can act on."""

import os
import signal
import sys
from collections.abc import Callable

from mitjax.console import note
from mitjax.errors import Interrupted, PassingFault, RunError, UserError, is_disk_full, is_out_of_memory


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
        return os.EX_TEMPFAIL if isinstance(error, PassingFault) else 1
    except Interrupted as stop:
        note(str(stop))
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        note("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE  # The reader has left, as `head` does.
    except Exception as error:
        if is_disk_full(error):
            note(f"error: The disk is full ({error}). Free some space, then run the same command again.")
        elif is_out_of_memory(error):
            note(f"error: Out of memory ({error}). Use a smaller batch, model, image size or input.")
        else:
            raise
        return 1
    finally:
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Python would try it again at exit, and replace the command's status with its own."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
