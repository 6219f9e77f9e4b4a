"""Trains the cells of a sweep: one after another, several at once on this machine, or on Ray."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from mitjax import console
from mitjax.errors import UserError
from mitjax.sweeps.grid import Cell, ConfigFile, Grid
from mitjax.sweeps.outcomes import Outcome, Tally, inspect, run_cell
from mitjax.sweeps.places import Place, divide_machine
from mitjax.sweeps.worker import Worker
from mitjax.training import clusters, hosts, process
from mitjax.training.trainer import TrainerCache

# Ray reads these when it is imported. The user's own values come first.
_RAY_SETTINGS = {
    "RAY_DEDUP_LOGS": "0",  # It would hide lines that differ only in their numbers.
    "RAY_COLOR_PREFIX": "0",  # It would colour a log file too.
    "RAY_NUM_REDIS_GET_RETRIES": "1",  # It would try a wrong address for many minutes.
    "RAY_task_oom_retries": "2",  # It would retry for ever what its memory monitor kills.
}


def preview(grid: Grid) -> list[Outcome]:
    """How far each cell is. Nothing is trained or written."""
    return [inspect(cell) for cell in _cells_without_chips(grid)]


def train(grid: Grid, parallel: int | None, ray_address: str | None) -> list[Outcome]:
    if not ray_address and parallel in (None, 1):
        return _train_here(grid)
    if not (cells := _cells_without_chips(grid)):
        return []
    if not ray_address:
        return _train_in_workers(grid.config_file, cells, parallel or 1)
    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    from mitjax.sweeps import ray_cluster

    return ray_cluster.train(grid.config_file, cells, grid.workdir, ray_address, parallel)


def _cells_without_chips(grid: Grid) -> list[Cell]:
    jax.config.update("jax_platforms", "cpu")  # The chips are for other processes, even if a config computes.
    return grid.cells()


def _train_here(grid: Grid) -> list[Outcome]:
    process.step_on_main_thread()
    clusters.require_given_gpus()
    cells, hooks = grid.cells(), process.take_over()
    if not hosts.is_alone():
        raise UserError(
            "A sweep trains each run on one host, and JAX has joined several. "
            "Start each host on its own with a --share, as launch/pod_sweep.sh does."
        )
    trainers, outcomes = TrainerCache(), []
    for number, cell in enumerate(cells, 1):
        console.status(f"\n[{number}/{len(cells)}] {cell.name}")
        outcomes.append(run_cell(cell, hooks, trainers))
    return outcomes


def _train_in_workers(config_file: ConfigFile, cells: Sequence[Cell], count: int) -> list[Outcome]:
    places = divide_machine(min(count, len(cells)))
    waiting, lock, tally = list(cells), threading.Lock(), Tally(cells)
    begun: set[str] = set()

    def take(last: Cell | None) -> Cell | None:
        """Another seed of the `last` model needs no compilation. Next best is a model that nobody has."""
        with lock:
            if not waiting or tally.should_stop():
                return None
            ranks = [(cell.model != (last and last.model), cell.model in begun) for cell in waiting]
            cell = waiting.pop(ranks.index(min(ranks)))
            begun.add(cell.model)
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
