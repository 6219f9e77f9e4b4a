"""Runs the cells of a sweep one after another in this process, or tells how far they are."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mitjax import console
from mitjax.errors import PassingFault, RunError, UserError, is_explained
from mitjax.runs.folder import RunFolder
from mitjax.runs.identity import inspect_folder
from mitjax.runs.running import run_experiment
from mitjax.sweeps.grid import Cell
from mitjax.training import hosts
from mitjax.training.loop import Hooks
from mitjax.training.trainer import TrainerCache


class Outcome(NamedTuple):
    """`state` is new, unfinished, finished, blocked (by what its folder holds) or failed.

    `error_type` decides the exit status, if the cell was to be trained and did not finish.
    """

    cell: Cell
    state: str
    results: Mapping[str, Any] | None = None
    problem: str | None = None
    error_type: type[Exception] = RunError

    def to_json(self) -> dict[str, Any]:
        return {
            "run": self.cell.workdir,
            "state": self.state,
            "problem": self.problem,
            "results": self.results,
        }


def inspect(cell: Cell) -> Outcome:
    """Reads no data and writes nothing."""
    folder = RunFolder(cell.workdir)
    try:
        if inspect_folder(folder, cell.config.to_dict(), is_complete=False):
            return Outcome(cell, "finished", folder.read_results())
        return Outcome(cell, "unfinished" if folder.holds_run() else "new")
    except UserError as error:
        return Outcome(cell, "blocked", problem=str(error))


def run_all(cells: Sequence[Cell], hooks: Hooks) -> list[Outcome]:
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


def run_cell(cell: Cell, hooks: Hooks, trainers: TrainerCache) -> Outcome:
    try:
        run = run_experiment(cell.config, cell.workdir, hooks, make_trainer=trainers.build)
    except Exception as error:
        return report_failure(cell, error)
    return Outcome(cell, "finished", run.results)


def report_failure(cell: Cell, error: Exception) -> Outcome:
    """Call while `error` is being handled."""
    console.note(f"error: {error}" if is_explained(error) else traceback.format_exc())
    problem = str(error) if is_explained(error) else repr(error)
    if isinstance(error, PassingFault):
        return Outcome(cell, "unfinished", None, problem, PassingFault)
    return Outcome(cell, "failed", None, problem, UserError if isinstance(error, UserError) else RunError)
