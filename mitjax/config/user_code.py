"""Runs the Python that a user names: config files, and functions that build models."""

import contextlib
import functools
import hashlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mitjax.config import live_code, local_imports
from mitjax.errors import UserError
from mitjax.files import user_path


class Function(NamedTuple):
    """`FILE.py:NAME` or `PACKAGE.MODULE:NAME`."""

    home: str
    name: str

    def __str__(self) -> str:
        return f"{self.home}:{self.name}"

    @classmethod
    def parse(cls, text: str) -> "Function":
        home, _, name = text.rpartition(":")
        if not home or not name.isidentifier():
            raise UserError(f"model.function is {text!r}. Write FILE.py:NAME or PACKAGE.MODULE:NAME.")
        return cls(home, name)

    @property
    def file(self) -> Path | None:
        return Path(self.home) if self.home.endswith(".py") else None

    def located(self, folders: Sequence[Path]) -> "Function":
        """With the full path of its file, if one of `folders` holds it."""
        relative = user_path(self.file or Path(f"{self.home}.py"))
        found = next((folder / relative for folder in folders if (folder / relative).is_file()), None)
        return self._replace(home=str(found.absolute())) if found else self

    def fingerprint(self) -> str:
        """A file counts by its content, and a module by its name."""
        home = self.file.read_bytes() if self.file else self.home.encode()
        return hashlib.sha256(home + f":{self.name}".encode()).hexdigest()[:32]

    def imports_fingerprint(self) -> str | None:
        """Of the user's code that `fingerprint` leaves out, if there is any."""
        if self.file:
            return local_imports.fingerprint(local_imports.imported_by(self.file))
        self.load()
        return live_code.of_member(self.home, self.name)

    def load(self) -> Callable[..., Any]:
        if self.file and not self.file.is_file():
            raise UserError(f"The file of model.function, {self.home}, does not exist. Correct its path.")
        with running(self.home):
            if self.file:
                imports = tuple(local_imports.imported_by(self.file).items())
                names = _run(self.home, self.fingerprint(), imports)
            else:
                names = vars(importlib.import_module(self.home))
        if not callable(names.get(self.name)):
            raise UserError(f"{self.home} defines no function {self.name}. Correct model.function.")
        return names[self.name]


@functools.lru_cache(maxsize=1)
def _run(file: str, fingerprint: str, imports: tuple[tuple[str, bytes], ...]) -> dict[str, Any]:
    """Once for each content: a class that was defined again would make the seeds of a sweep compile again."""
    local_imports.forget(dict(imports))
    return runpy.run_path(file)


@contextlib.contextmanager
def importable(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextlib.contextmanager
def running(file: Path | str) -> Iterator[None]:
    """Lets the file's code import the modules beside it, as a script can, and explains its failures."""
    try:
        with importable(Path(file).absolute().parent):
            yield
    except UserError:
        raise
    except Exception as error:  # The file is the user's own program, and can fail in any way.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        where = f"{file}, line {lines[-1]}," if lines else file
        raise UserError(f"{where} failed with {type(error).__name__}: {error}\nCorrect that file.") from error
