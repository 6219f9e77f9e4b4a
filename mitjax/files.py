"""Paths as users type them, and writes that happen whole or not at all."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from mitjax.errors import UserError


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does, and refuses a path that cannot even be looked for."""
    # Path.expanduser raises where a shell would keep the name.
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    try:
        path.exists()
    except OSError as error:
        raise UserError(
            f"Cannot look at {text} ({error.strerror}). Check its name and permissions."
        ) from error
    return path


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a hidden name at which to write a file or a folder. It becomes `path` if the block succeeds."""
    # Always the same name, so that the next attempt clears what a killed process left.
    partial = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    _remove(partial)
    try:
        yield partial
        for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


def write_atomically(path: Path, content: bytes) -> None:
    with atomically(path) as partial:
        partial.write_bytes(content)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
