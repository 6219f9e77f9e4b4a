"""Carries the user's code to another machine, and checks that the machine can take part in the sweep."""

import contextlib
import copy
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mitjax import console
from mitjax.config.user_code import Function
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.runs import locking
from mitjax.runs.folder import RunFolder
from mitjax.sweeps.grid import Cell
from mitjax.sweeps.sweep import inspect
from mitjax.sweeps.worker import ConfigFile
from mitjax.version import __version__

# Network file systems can take a moment to show a new file.
_PROBE_SECONDS = 10
_RELEASE_SECONDS = 120


class Shipment(NamedTuple):
    """`code` has the content of the config file and the model files, by their full paths."""

    config_file: ConfigFile
    code: Mapping[Path, bytes]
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
        """A copy, unless the node has the same file: its code may look for other files beside it."""
        file = Path(name)
        if file not in self.code or (file.is_file() and file.read_bytes() == self.code[file]):
            return name
        placed = scratch / uuid.uuid4().hex / file.name
        placed.parent.mkdir()
        placed.write_bytes(self.code[file])
        if str(file.parent) not in sys.path:  # For the modules that it imports. A worker inherits this path.
            sys.path.append(str(file.parent))
        return str(placed)


@contextlib.contextmanager
def packed(config_file: ConfigFile, cells: Sequence[Cell], workdir: str) -> Iterator[Shipment]:
    """Meanwhile a file lies in `workdir`, by which a node can tell that it sees the same folder."""
    if (own := user_path(config_file.path)).is_file():  # Otherwise it comes with mitjax.
        config_file = config_file._replace(path=str(own.absolute()))
    models = [Function.parse(cell.config.model.function).home for cell in cells if cell.config.model.function]
    files = {Path(name) for name in (config_file.path, *models)}
    code = {file: file.read_bytes() for file in files if file.is_absolute() and file.is_file()}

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


def wait_until_free(cell: Cell) -> None:
    """A lost node's process may still be saving. If the folder stays locked, the run will refuse it."""
    deadline, has_said_so = time.monotonic() + _RELEASE_SECONDS, False
    while inspect(cell).state == "unfinished" and time.monotonic() < deadline:
        with contextlib.suppress(UserError), locking.exclusive(RunFolder(cell.workdir)):
            return
        if not has_said_so:
            console.status(f"[{cell.name}] Waiting for another process to leave its folder.")
            has_said_so = True
        time.sleep(1)
