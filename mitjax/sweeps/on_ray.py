"""Hands each cell to Ray as a task that asks for its chips. Ray queues, places and retries the tasks."""

import contextlib
import logging
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import ray

from mitjax import console
from mitjax.errors import PassingFault, RunError, UserError
from mitjax.sweeps import places
from mitjax.sweeps.grid import Cell
from mitjax.sweeps.ray_request import UNITS, Request, choose_request
from mitjax.sweeps.shipping import Shipment, packed, wait_until_free
from mitjax.sweeps.sweep import Outcome
from mitjax.sweeps.tally import Tally
from mitjax.sweeps.worker import ConfigFile, Worker

_MAX_RETRIES = 10
_POLL_SECONDS = 0.5
_LOSSES = (
    PassingFault,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
)


def run_all(
    config_file: ConfigFile, cells: Sequence[Cell], workdir: str, address: str, per_node: int | None
) -> list[Outcome]:
    tally = Tally(cells)
    with (
        contextlib.redirect_stdout(sys.stderr),  # Ray reports a lost node there, where the summary goes.
        _connected(address),
        tally.until_signal(),
        packed(config_file, cells, workdir) as shipment,
    ):
        request = choose_request([node["Resources"] for node in ray.nodes() if node["Alive"]], per_node)
        console.status(f"Each run asks Ray for {request.amount:g} × {UNITS[request.resource]}.")
        # Ray's annotations leave out that `retry_exceptions` may be a list.
        task = ray.remote(  # type: ignore[call-overload, unused-ignore]
            num_cpus=request.amount if request.resource == "CPU" else 0,
            num_gpus=request.amount if request.resource == "GPU" else 0,
            resources={"TPU": request.amount} if request.resource == "TPU" else {},
            max_retries=_MAX_RETRIES,
            retry_exceptions=[PassingFault],
        )(train)
        pending = {task.remote(shipment, shipment.addressed(cell), request): cell for cell in cells}
        try:
            while pending and not tally.should_stop():
                for ended in ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                    tally.add(_outcome(ended, pending.pop(ended)))
        finally:
            # The last first, or a waiting cell would start on the chips that a stopped one leaves.
            for each in reversed(pending):
                ray.cancel(each)
            ray.wait(list(pending), num_returns=len(pending))
    return tally.outcomes()


def train(shipment: Shipment, cell: Cell, request: Request) -> Outcome:
    """The task. It trains in a process of its own, whose end frees the chips for the next task."""
    # Ray cancels a task by this handler, which Python leaves out if a script started Ray in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    host = socket.gethostname()
    shipment.check_node(host)
    wait_until_free(cell)
    place = _place(request)
    console.status(f"[{cell.name}] Starting on {host}, {place.title}")
    with tempfile.TemporaryDirectory() as scratch:
        config_file, cell, folder = shipment.unpack(cell, Path(scratch))
        # Ray cancels a task with a KeyboardInterrupt. Closing the worker then saves the run.
        with contextlib.closing(Worker(config_file, place, folder)) as worker:
            outcome = worker.train(cell, should_stop=lambda: False)
            was_cut_off = outcome.error_type is PassingFault or worker.fatal_signal
    if was_cut_off:
        raise PassingFault(f"On {host}: {outcome.problem}")
    return outcome._replace(problem=outcome.problem and f"On {host}: {outcome.problem}")


def _place(request: Request) -> places.Place:
    chips = ray.get_runtime_context().get_accelerator_ids().get(request.resource, [])
    if request.resource == "TPU":
        # Ray sets these too, but a task that has all of a host's chips would still wait for the other hosts.
        return places.Place(f"TPU chip {','.join(chips)}", places.tpu_variables(chips))
    if request.resource == "GPU":
        sharers = max(1, round(1 / request.amount))
        return places.Place(f"GPU {','.join(chips)}", places.gpu_memory_variables(sharers))
    return places.Place("CPU", {})


def _outcome(task: ray.ObjectRef, cell: Cell) -> Outcome:
    try:
        return ray.get(task)
    except ray.exceptions.RayError as error:
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if isinstance(cause, UserError):  # The node is unfit, and would fail every cell that waits.
            raise cause from None
        if isinstance(cause, _LOSSES):
            return Outcome(cell, "unfinished", None, str(cause), PassingFault)
        if isinstance(cause, ray.exceptions.OutOfMemoryError):
            return Outcome(cell, "failed", problem="Its node ran out of memory. Give a lower --parallel.")
        console.note(str(error))
        raise RunError(
            "A node cannot run the sweep. Install the same mitjax on every node, and start Ray from that "
            "environment."
        ) from error


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ImportError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {error}\n"
            "Start one with `ray start --head`, and run the sweep on one of its nodes."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()
