"""Trains several cells at once on this machine."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

from mitjax import console
from mitjax.errors import UserError
from mitjax.sweeps.grid import Cell
from mitjax.sweeps.places import Place, divide_machine
from mitjax.sweeps.sweep import Outcome
from mitjax.sweeps.tally import Tally
from mitjax.sweeps.worker import ConfigFile, Worker


def run_all(config_file: ConfigFile, cells: Sequence[Cell], count: int) -> list[Outcome]:
    places = divide_machine(min(count, len(cells)))
    waiting, lock, tally = list(cells), threading.Lock(), Tally(cells)
    begun: set[PurePath] = set()

    def take(last: Cell | None) -> Cell | None:
        """Another seed of the `last` model needs no compilation. Next best is a model that nobody has."""
        with lock:
            if not waiting or tally.should_stop():
                return None
            ranks = [(_model(cell) != (last and _model(last)), _model(cell) in begun) for cell in waiting]
            cell = waiting.pop(ranks.index(min(ranks)))
            begun.add(_model(cell))
            return cell

    def keep_busy(place: Place) -> None:
        worker, cell = Worker(config_file, place), None
        try:
            while cell := take(cell):
                if not worker.is_alive:
                    worker.close()
                    worker = Worker(config_file, place)
                console.status(f"[{cell.name}] Starting on {place.title}")
                tally.add(outcome := worker.train(cell, tally.should_stop))
                # After a fault on a GPU, all that the process does there fails too.
                if outcome.state == "failed" and outcome.error_type is not UserError:
                    worker.close()
        finally:
            worker.close()

    with tally.until_signal(), ThreadPoolExecutor(len(places)) as threads:
        list(threads.map(keep_busy, places))
    return tally.outcomes()


def _model(cell: Cell) -> PurePath:
    return PurePath(cell.name).parent
