"""Runs the cells of a sweep one after another in this process, or tells how far they are."""

import collections
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mitjax import console
from mitjax.errors import UserError, is_explained
from mitjax.runs.folder import RunFolder
from mitjax.runs.identity import inspect_folder
from mitjax.runs.sweep_grid import Cell
from mitjax.text import percent


class Outcome(NamedTuple):
    """`state` is new, unfinished, finished, blocked (by what its folder holds) or failed."""

    cell: Cell
    state: str
    results: Mapping[str, Any] | None = None
    problem: str | None = None
    is_mistake: bool = False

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


def run_all(cells: Sequence[Cell]) -> list[Outcome]:
    # A dry run needs none of these, which take seconds to import.
    from mitjax.commands import compilation_cache
    from mitjax.runs.experiment import run
    from mitjax.training import cpu_memory, hosts
    from mitjax.training.trainer import Trainers

    cpu_memory.prepare()
    if not hosts.is_alone():
        raise UserError(
            "A sweep trains each run on one host, and JAX has joined several. "
            "Start each host on its own with a --share, as launch/pod_sweep.sh does."
        )
    compilation_cache.use_cache()
    trainers, outcomes = Trainers(), []
    for number, cell in enumerate(cells, 1):
        console.status(f"\n[{number}/{len(cells)}] {cell.name}")
        try:
            outcomes.append(Outcome(cell, "finished", run(cell.config, cell.workdir, trainers=trainers)[1]))
        except Exception as error:
            console.note(f"error: {error}" if is_explained(error) else traceback.format_exc())
            problem = str(error) if is_explained(error) else repr(error)
            outcomes.append(Outcome(cell, "failed", problem=problem, is_mistake=isinstance(error, UserError)))
    return outcomes


def format_outcomes(outcomes: Sequence[Outcome]) -> str:
    if not outcomes:
        return "This share has no runs."
    width = max(len(outcome.cell.name) for outcome in outcomes)
    lines = [f"{'run':<{width}}   state        accuracy   calibrated ECE"]
    for cell, state, results, problem, _ in outcomes:
        accuracy, ece = (percent((results or {}).get(key)) for key in ("accuracy", "calibrated_ece"))
        lines.append(f"{cell.name:<{width}}   {state:<10}   {accuracy:>8}   {ece:>14}")
        lines += [f"    {line}" for line in (problem or "").splitlines()]
    counts = collections.Counter(outcome.state for outcome in outcomes)
    return "\n".join([*lines, "", ", ".join(f"{count} {state}" for state, count in counts.items())])
