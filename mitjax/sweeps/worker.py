"""Starts a process that trains cells, and talks to it. `__main__.py` is the other end."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path

from mitjax import console
from mitjax.sweeps.grid import Cell, ConfigFile
from mitjax.sweeps.outcomes import Outcome
from mitjax.sweeps.places import Place, child_environment

_POLL_SECONDS = 0.2


class Worker:
    """It lives on from cell to cell, so that seeds share a compilation. Its lines get the cell's name.

    It is killed when the thread that made it ends, so that thread must also close it.
    """

    def __init__(self, config_file: ConfigFile, place: Place, folder: Path | None = None) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uPm", __package__, str(theirs.fileno()), *map(str, place.cores)],
                env=child_environment(place.variables),
                cwd=folder,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        assert self._process.stdout
        self._output, self._unfinished_line = self._process.stdout, b""
        os.set_blocking(self._output.fileno(), False)
        self._config_file, self._name = config_file, ""

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def fatal_signal(self) -> str | None:
        """The signal that ended the process. One that saved first exits with 128 plus the signal's number."""
        status = self._process.poll() or 0
        number = -status if status < 0 else status - 128
        return signal.strsignal(number) if number in signal.valid_signals() else None

    def train(self, cell: Cell, should_stop: Callable[[], object]) -> Outcome:
        """If the process is stopped or dies first, the cell has failed and the worker is closed."""
        self._name = cell.name
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send((self._config_file, cell))
            while not should_stop():
                ready = wait([self._connection, self._output.fileno()], _POLL_SECONDS)
                self._relay()
                if self._connection in ready:
                    return self._connection.recv()
        self.close()
        name, status = self.fatal_signal, self._process.returncode
        how = f"was ended by a signal ({name})" if name else f"ended with status {status}"
        hint = " Linux does that when memory runs out; if so, lower --parallel." * (status == -signal.SIGKILL)
        return Outcome(cell, "failed", problem=f"Its process {how}.{hint}")

    def close(self) -> None:
        """Waits until the process has saved its run and ended."""
        with contextlib.suppress(OSError):
            self._connection.send(None)  # In case the signal comes just as the run stops listening for it.
        self._process.terminate()
        while self.is_alive:
            wait([self._output.fileno()], _POLL_SECONDS)
            self._relay()
        self._connection.close()
        if not self._output.closed:
            self._relay(ending=b"\n")
            self._output.close()

    def _relay(self, ending: bytes = b"") -> None:
        text = self._unfinished_line + (self._output.read() or b"") + ending
        # A progress bar redraws itself after a carriage return. Each drawing becomes a line.
        *lines, self._unfinished_line = re.split(rb"[\r\n]", text)
        if shown := [f"[{self._name}] {line.decode(errors='replace')}" for line in lines if line.strip()]:
            console.note("\n".join(shown))
