"""How a cell of a sweep stands or has ended, and how the whole sweep has."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mitjax import console
from mitjax.errors import Interrupted, PassingFault, RunError, UserError, is_explained
from mitjax.runs.experiment import run_experiment
from mitjax.runs.folder import RunFolder
from mitjax.runs.identity import inspect_folder
from mitjax.sweeps.grid import Cell
from mitjax.training.process import Hooks, StopRequest, stop_signals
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


def raise_for_failures(outcomes: Sequence[Outcome]) -> None:
    types = [outcome.error_type for outcome in outcomes if outcome.state != "finished"]
    # The next start would finish these, so a launcher should make it, whatever else has failed.
    if cut_off := types.count(PassingFault):
        raise PassingFault(f"{cut_off} of {len(outcomes)} runs were cut off. Run the sweep again to resume.")
    if types:
        raise (RunError if RunError in types else UserError)(
            f"{len(types)} of {len(outcomes)} runs failed. Mend the cause, and run the sweep again."
        )


class Tally:
    """Collects the outcomes of cells that end in any order, until all have ended or a signal comes."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells, self._lock = cells, threading.Lock()
        self._outcomes: dict[str, Outcome] = {}
        self._stop = StopRequest(stop_signals())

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
