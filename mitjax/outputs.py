"""The one way to write a user's file. `docs/config.md` states which files may be replaced."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from mitjax import run_files
from mitjax.buckets import BucketPath, is_remote
from mitjax.errors import UserError
from mitjax.files import atomically, user_path

PAGE_SUFFIXES = (".html", ".htm")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

Name = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Output:
    """A file that may be written. `path` is as the user gave it, and `target` is where its links lead."""

    path: Path
    target: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file changes only if the block succeeds."""
        self.target.parent.mkdir(parents=True, exist_ok=True)
        with atomically(self.target) as partial, partial.open("wb") as file:
            yield file

    def write(self, content: bytes) -> None:
        if isinstance(self.target, BucketPath):
            self.target.write_bytes(content)
        else:
            with self.open() as file:
                file.write(content)


class Outputs:
    """The files that one command writes. It claims them all before its work starts.

    `inputs` are the files and the runs that it reads, and the folders that it searches.
    """

    def __init__(self, inputs: Iterable[Name | None] = ()) -> None:
        self._inputs = [name for name in inputs if name and not is_remote(name)]
        self._files: set[Path] = set()
        self._folders: set[Path] = set()

    def claim(
        self,
        name: Name,
        suffixes: Sequence[str] | None = None,
        *,
        is_ours: Callable[[Path], bool] = lambda path: False,
        may_create_folder: bool = False,
        for_run: Name | None = None,
    ) -> Output:
        """Refuses a file that could not or must not be written.

        Args:
            suffixes: Those that fit, for a file that the user named. Leave them out for any other file.
            is_ours: Whether an existing file is an earlier output of this kind. Only then is it replaced if
                the user did not name it, or if it lies in a folder of inputs. An error counts as no.
            for_run: The folder of a run that the command itself writes, and whose parts it may claim.
        """
        try:
            if isinstance(name, BucketPath):
                if name.exists() and not _holds(is_ours, name):
                    raise _not_ours(name)
                return Output(name, name)
            if is_remote(name) or not os.fspath(name):
                raise UserError(f"Cannot write to {os.fspath(name)!r}. Give the name of a local file.")
            output = Output(path := user_path(name), Path(os.path.realpath(path)))
            _check_not_in_run(path, for_run)
            if suffixes is not None:
                _check_suffix(output, suffixes)
            if os.path.lexists(output.target):
                self._check_replaceable(path, is_ours, is_named=suffixes is not None)
            _check_folder(output, may_create_folder)
        except OSError as error:
            raise UserError(
                f"Cannot write {name}: {error.strerror or error}. Choose another name."
            ) from error
        # Some disks ignore letter case.
        file = Path(str(output.target).casefold())
        if file in self._folders or self._files & {file, *file.parents}:
            raise UserError(f"Two outputs would both be written to {path}. Give each its own name.")
        self._files.add(file)
        self._folders.update(file.parents)
        return output

    def _check_replaceable(self, path: Path, is_ours: Callable[[Path], bool], is_named: bool) -> None:
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a device, a pipe or a circle of links"
            raise UserError(f"{path} is {kind}. Give a file's name.")
        was_ours = _holds(is_ours, path)
        # No command reads a page, so one that lies among the data is not data.
        may_be_data = not was_ours and path.suffix.lower() not in PAGE_SUFFIXES
        for source in map(user_path, self._inputs):
            files = _files_below(source) if may_be_data and source.is_dir() else [source]
            if any(file.exists() and file.samefile(path) for file in files):
                raise UserError(
                    f"{path} is one of the inputs, and would be overwritten. Choose another name."
                )
        if not (is_named or was_ours):
            raise _not_ours(path)


def _not_ours(path: Name) -> UserError:
    return UserError(
        f"{path} belongs to something else, and would be overwritten. Move it, or choose another place."
    )


def _holds(test: Callable[[Path], bool], path: Path) -> bool:
    try:
        return test(path)
    except Exception:  # A stranger's file can fail to be read in any way.
        return False


def _check_not_in_run(path: Path, allowed: Name | None) -> None:
    for alias in _aliases(path):
        run = run_files.run_that_owns(alias)
        if run and not (allowed and os.path.realpath(run) == os.path.realpath(allowed)):
            raise UserError(f"{path} belongs to a run, and would be overwritten. Choose another name.")


def _aliases(path: Path) -> set[Path]:
    """Each name on the way to the file, since a run's part may itself be a link."""
    # Unlike `resolve`, `abspath` keeps the names of the linked folders.
    aliases, followed = set(), set()
    while (real := Path(os.path.realpath(path.parent), path.name)) not in followed:
        aliases |= {Path(os.path.abspath(path)), real}  # noqa: PTH100
        followed.add(real)
        if real.is_symlink():
            path = real.parent / real.readlink()
    return aliases


def _check_suffix(output: Output, suffixes: Sequence[str]) -> None:
    if output.suffix not in suffixes:
        raise UserError(
            f"The name {output} does not say which format to write. End it in {', '.join(suffixes)}."
        )
    if output.target.suffix.lower() not in suffixes:
        raise UserError(f"{output} is a link to {output.target}, another kind of file. Choose another name.")


def _check_folder(output: Output, may_create: bool) -> None:
    nearest = next(each for each in output.target.parents if os.path.lexists(each))
    is_usable = nearest.is_dir() and os.access(nearest, os.W_OK)
    if may_create and not is_usable:
        raise UserError(
            f"Cannot write into {output.path.parent}: {nearest} is a file, or read-only. Choose another."
        )
    if not may_create and not (is_usable and nearest == output.target.parent):
        folder = output.target.parent if output.path.is_symlink() else output.path.parent
        raise UserError(f"The folder {folder} is missing or read-only. Create it, or choose another.")


def _files_below(folder: Path) -> Iterator[Path]:
    """Follows links, but not in circles. Of a run, only its parts count."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if parent == str(folder) and run_files.is_run(folder):
            for entries in (folders, names):
                entries[:] = [name for name in entries if name in run_files.PARTS]
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
        else:
            seen.add(real)
            yield from (Path(parent, name) for name in names)
