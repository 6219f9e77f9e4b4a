"""A sweep on a Ray cluster. Each cell is a task, which Ray queues, places on free chips and retries."""

import contextlib
import copy
import logging
import signal
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ray

from mitjax import console
from mitjax.config import local_imports
from mitjax.config.user_code import Function
from mitjax.errors import PassingFault, RunError, UserError
from mitjax.files import user_path
from mitjax.runs import folder_lock
from mitjax.runs.folder import RunFolder
from mitjax.sweeps.grid import Cell, ConfigFile
from mitjax.sweeps.outcomes import Outcome, Tally, inspect
from mitjax.sweeps.places import UNITS, Portion, divide_cluster
from mitjax.sweeps.worker import Worker
from mitjax.version import __version__

# Network file systems can take a moment to show a new file.
_PROBE_SECONDS = 10
_RELEASE_SECONDS = 120
_MAX_RETRIES = 10
_POLL_SECONDS = 0.5
_LOSSES = (
    PassingFault,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
)


class Shipment(NamedTuple):
    """Carries the user's code to a node, and checks that the node can take part in the sweep.

    `code` has the config file and the model files by their full paths, each with the files that it imports.
    """

    config_file: ConfigFile
    code: Mapping[Path, Mapping[str, bytes]]
    working_folder: Path
    workdir: str
    probe: str
    version: str

    def addressed(self, cell: Cell) -> Cell:
        """With the full path of its folder."""
        return cell._replace(workdir=f"{self.workdir}/{cell.name}")

    def check_node(self, host: str) -> None:
        if self.version != __version__:
            raise UserError(f"{host} has mitjax {__version__}, not {self.version}. Install the same on all.")
        deadline = time.monotonic() + _PROBE_SECONDS
        while not RunFolder(self.workdir).holds(self.probe):
            if time.monotonic() > deadline:
                raise UserError(
                    f"The node {host} does not see this machine's {self.workdir}. "
                    "Give a --workdir on a shared file system, or in a bucket (gs://...)."
                )
            time.sleep(0.5)

    def unpack(self, cell: Cell, scratch: Path) -> tuple[ConfigFile, Cell, Path]:
        """The config file, the cell and the working folder as they are on this node."""
        config_file = self.config_file._replace(path=self._placed(self.config_file.path, scratch))
        config = copy.deepcopy(cell.config)
        if config.model.function:
            function = Function.parse(config.model.function)
            config.model.function = str(function._replace(home=self._placed(function.home, scratch)))
        folder = self.working_folder if self.working_folder.is_dir() else scratch
        return config_file, cell._replace(config=config), folder

    def _placed(self, name: str, scratch: Path) -> str:
        """A copy, unless the node has the same files: the code may look for others beside them."""
        file = Path(name)
        if file not in self.code or local_imports.are_in(file.parent, self.code[file]):
            return name
        placed = scratch / uuid.uuid4().hex / file.name
        for relative, content in self.code[file].items():
            (placed.parent / relative).parent.mkdir(parents=True, exist_ok=True)
            (placed.parent / relative).write_bytes(content)
        if str(file.parent) not in sys.path:  # For the modules that it imports. A worker inherits this path.
            sys.path.append(str(file.parent))
        return str(placed)


def train(
    config_file: ConfigFile, cells: Sequence[Cell], workdir: str, address: str, per_node: int | None
) -> list[Outcome]:
    tally = Tally(cells)
    with (
        contextlib.redirect_stdout(sys.stderr),  # Ray reports a lost node there, where the summary goes.
        _connected(address),
        tally.until_signal(),
        _packed(config_file, cells, workdir) as shipment,
    ):
        portion = divide_cluster([node["Resources"] for node in ray.nodes() if node["Alive"]], per_node)
        console.status(f"Each run asks Ray for {portion.amount:g} × {UNITS[portion.resource]}.")
        # Ray's annotations leave out that `retry_exceptions` may be a list.
        task = ray.remote(  # type: ignore[call-overload, unused-ignore]
            num_cpus=portion.amount if portion.resource == "CPU" else 0,
            num_gpus=portion.amount if portion.resource == "GPU" else 0,
            resources={"TPU": portion.amount} if portion.resource == "TPU" else {},
            max_retries=_MAX_RETRIES,
            retry_exceptions=[PassingFault],
        )(_train_cell)
        pending = {task.remote(shipment, shipment.addressed(cell), portion): cell for cell in cells}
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


def _train_cell(shipment: Shipment, cell: Cell, portion: Portion) -> Outcome:
    """The task. It trains in a process of its own, whose end frees the chips for the next task."""
    # Ray cancels a task by this handler, which Python leaves out if a script started Ray in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    host = socket.gethostname()
    shipment.check_node(host)
    _wait_until_free(cell)
    place = portion.place(ray.get_runtime_context().get_accelerator_ids().get(portion.resource, []))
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
            remedy = "Give a lower --parallel, or use a smaller batch, model or image size."
            return Outcome(cell, "failed", problem=f"Its node ran out of memory. {remedy}")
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


@contextlib.contextmanager
def _packed(config_file: ConfigFile, cells: Sequence[Cell], workdir: str) -> Iterator[Shipment]:
    """Meanwhile a file lies in `workdir`, by which a node can tell that it sees the same folder."""
    if (own := user_path(config_file.path)).is_file():  # Otherwise it comes with mitjax.
        config_file = config_file._replace(path=str(own.absolute()))
    models = [Function.parse(cell.config.model.function).home for cell in cells if cell.config.model.function]
    files = {Path(name) for name in (config_file.path, *models)}
    code = {
        file: {file.name: file.read_bytes(), **local_imports.imported_by(file)}
        for file in files
        if file.is_absolute() and file.is_file()
    }

    folder, probe = RunFolder(workdir), f".sweep-{uuid.uuid4().hex}"
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write(probe, b"")
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error}). Give another --workdir.") from error
    try:
        yield Shipment(config_file, code, Path.cwd(), str(folder.path), probe, __version__)
    finally:
        (folder.path / probe).unlink(missing_ok=True)


def _wait_until_free(cell: Cell) -> None:
    """A lost node's process may still be saving. If the folder stays locked, the run will refuse it."""
    deadline, has_said_so = time.monotonic() + _RELEASE_SECONDS, False
    while inspect(cell).state == "unfinished" and time.monotonic() < deadline:
        with contextlib.suppress(UserError), folder_lock.exclusive(RunFolder(cell.workdir)):
            return
        if not has_said_so:
            console.status(f"[{cell.name}] Waiting for another process to leave its folder.")
            has_said_so = True
        time.sleep(1)
