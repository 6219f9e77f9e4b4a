"""A run's folder, on a disk or in a bucket, and the search for runs below a folder."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from mitjax.buckets import bucket_path, is_remote, names_in
from mitjax.errors import UserError
from mitjax.files import user_path, write_atomically
from mitjax.run_files import CONFIG, PARTS, RESULTS

FORMAT_VERSION = 1
RESTORE = "Restore the run's folder from a copy, or train again in a new one."


class RunFolder:
    """A local or `gs://` folder that holds, or will hold, one run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        if not self._name:
            raise UserError("The name of the run's folder is empty. Give a path.")
        self.is_remote = is_remote(self._name)
        self.path = bucket_path(self._name) if self.is_remote else epath.Path(user_path(path).resolve())

    def __str__(self) -> str:
        return self._name

    def inside(self, name: str) -> str:
        """A path that starts as the user typed it."""
        return str(self.path / name if self.is_remote else Path(self._name, name))

    def holds(self, name: str) -> bool:
        try:
            return name in names_in(self.path)
        except OSError as error:
            raise UserError(
                f"Cannot read {self} ({error}). Check your access to it, or give another folder or --workdir."
            ) from error

    def holds_run(self) -> bool:
        return self.holds(CONFIG) or self.is_finished()

    def is_finished(self) -> bool:
        return self.holds(RESULTS)

    def check_free(self) -> None:
        """Refuses a folder that holds no run, but does hold files that a run would overwrite."""
        for name in filter(self.holds, PARTS):
            raise UserError(
                f"{self} holds {name} but no {CONFIG}, so it is not this run's. Give another --workdir."
            )

    def read_config(self) -> dict[str, Any]:
        return self.read_json(CONFIG)

    def read_results(self) -> dict[str, Any]:
        if not self.holds_run():
            raise UserError(f"{self} holds no run. Give the folder that training wrote, with its {RESULTS}.")
        if not self.is_finished():
            raise UserError(f"The run in {self} is unfinished. Run its training command again to finish it.")
        return self.read_json(RESULTS)

    def write(self, name: str, content: bytes) -> None:
        """Writes a file whole or not at all."""
        if self.is_remote:
            (self.path / name).write_bytes(content)
        else:
            write_atomically(Path(self.path, name), content)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(name, versioned_json(content))

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_bytes())
            is_newer = content["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            remedy = (
                "Delete it and train again to rebuild it" if name == RESULTS else "Restore it from a copy"
            )
            raise UserError(
                f"{name} in {self} is missing, damaged or not mitjax's ({type(error).__name__}: {error}). "
                f"{remedy}, or use another folder."
            ) from error
        if is_newer:
            raise UserError(
                f"The run in {self} has format version {content['format_version']}, and this mitjax reads "
                f"up to {FORMAT_VERSION}. Upgrade mitjax."
            )
        return content


def versioned_json(content: Mapping[str, Any], indent: int | None = 2) -> bytes:
    versioned = {"format_version": FORMAT_VERSION, **content}
    return (json.dumps(versioned, indent=indent, allow_nan=False) + "\n").encode()


class Found(NamedTuple):
    """A run, or a file outside any run. `name` leads to it from the root, and is "." for the root itself."""

    name: str
    is_run: bool


def walk(
    root: RunFolder,
    *,
    max_depth: float = math.inf,
    enters_runs: bool = False,
    on_error: Callable[[str, OSError], object] | None = None,
) -> Iterator[Found]:
    """In the order of the names, without hidden ones. A folder that several links lead to comes once.

    A folder that cannot be listed is refused, unless `on_error` takes its name and the error.
    """
    seen: set[str] = set()

    def below(name: str, depth: int) -> Iterator[Found]:
        path = root.path / name
        if (real := os.path.realpath(path)) in seen or depth > max_depth:
            return
        seen.add(real)
        try:
            names = sorted(each for each in names_in(path) if not each.startswith("."))
            is_run = CONFIG in names or RESULTS in names
            if is_run:
                names = [each for each in names if enters_runs and each not in PARTS]
            folders = {each for each in names if (path / each).is_dir()}
        except OSError as error:
            if on_error is None:
                raise UserError(
                    f"Cannot read {root.inside(name)}: {error.strerror or error}. Check the path."
                ) from error
            on_error(name, error)
            return
        if is_run:
            yield Found(name, is_run=True)
        for each in names:
            child = f"{name}/{each}".removeprefix("./")
            if each in folders:
                yield from below(child, depth + 1)
            elif not is_run:
                yield Found(child, is_run=False)

    return below(".", 0)
