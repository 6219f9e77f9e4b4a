"""Paths as users type them, and writes that happen whole or not at all. `outputs` guards a user's files."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mitjax.errors import UserError

_SCRATCH_PREFIX, _SCRATCH_SUFFIX = ".mitjax-", ".partial"
_IN_USE = "in-use"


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


def user_cache() -> Path:
    """Raises a RuntimeError if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mitjax"


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a hidden name at which to write a file or a folder. It becomes `path` if the block succeeds.

    A file that it replaces passes on its permissions. Of writers that overlap, the last to finish stays.
    """
    _remove_abandoned(path.parent)
    with _scratch(path.parent) as scratch:
        yield (partial := scratch / "content")
        for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if path.is_file():
            _copy_permissions(path, partial)
        partial.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with atomically(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A private folder, with a file that stays locked for as long as its writer lives."""
    scratch = Path(tempfile.mkdtemp(_SCRATCH_SUFFIX, _SCRATCH_PREFIX, parent))
    try:
        with (unlocked := scratch / "unlocked").open("wb") as mark:
            with contextlib.suppress(
                OSError
            ):  # Without locks it gets no mark, and no other writer removes it.
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                unlocked.rename(scratch / _IN_USE)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Clears what killed writers left in this folder."""
    for scratch in parent.glob(f"{_SCRATCH_PREFIX}*{_SCRATCH_SUFFIX}"):
        with contextlib.suppress(OSError):
            with (scratch / _IN_USE).open("r+b") as mark:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(scratch)


def _copy_permissions(old: Path, new: Path) -> None:
    # Only root may give a file away, and some disks know no owners or modes.
    with contextlib.suppress(OSError):
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(old, new)
