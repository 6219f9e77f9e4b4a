"""Collects the outcomes of cells that end in any order, until all have ended or a signal comes."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence

from mitjax import console
from mitjax.errors import Interrupted
from mitjax.sweeps.grid import Cell
from mitjax.sweeps.sweep import Outcome
from mitjax.training import process
from mitjax.training.signals import StopRequest


class Tally:
    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells, self._lock = cells, threading.Lock()
        self._outcomes: dict[str, Outcome] = {}
        self._stop = StopRequest(process.take_over().stop_signals)

    @contextlib.contextmanager
    def until_signal(self) -> Iterator[None]:
        """Within it, a signal only sets `should_stop`. `Interrupted` is raised at its end."""
        with self._stop:
            yield
        if number := self._stop.signal_number:
            finished = sum(outcome.state == "finished" for outcome in self._outcomes.values())
            raise Interrupted(
                f"Stopped by {signal.Signals(number).name}, with {finished} of {len(self._cells)} runs "
                "finished. Run the same command again to resume.",
                number,
            )

    def should_stop(self) -> bool:
        return bool(self._stop.signal_number)

    def add(self, outcome: Outcome) -> None:
        with self._lock:
            self._outcomes[outcome.cell.name] = outcome
            if not self.should_stop():
                count = f"{len(self._outcomes)} of {len(self._cells)} runs have ended"
                console.status(f"[{outcome.cell.name}] {outcome.state.capitalize()}; {count}.")

    def outcomes(self) -> list[Outcome]:
        """In the grid's order, and with its own cells: a node's may have other paths."""
        return [self._outcomes[cell.name]._replace(cell=cell) for cell in self._cells]
