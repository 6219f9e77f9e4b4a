"""Keeps two live runs out of one folder."""

import contextlib
import errno
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from mitjax import console
from mitjax.buckets import filesystem
from mitjax.errors import UserError, is_disk_full
from mitjax.runs.folder import RunFolder

_LOCK = ".lock"
_LEASE_SECONDS = 60.0
# Some cluster file systems are mounted without locks.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def exclusive(folder: RunFolder) -> Iterator[None]:
    """Creates the folder and holds it. A run that dies, even by `kill -9`, leaves nothing to clean up."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_lease(folder) if folder.is_remote else _file_lock(folder))
        except Exception as error:  # A bucket's refusals are not all OSErrors.
            if isinstance(error, UserError) or is_disk_full(error):
                raise
            raise UserError(f"Cannot write to {folder} ({error}). Give another --workdir.") from error
        yield


def _in_use(folder: RunFolder) -> UserError:
    return UserError(f"{folder} is in use by a live run. Wait for it or stop it, or give another --workdir.")


@contextlib.contextmanager
def _file_lock(folder: RunFolder) -> Iterator[None]:
    folder.path.mkdir(parents=True, exist_ok=True)
    # A soft lock would outlive a killed run, and keep its restart out.
    lock = filelock.FileLock(folder.path / _LOCK, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        console.warn(f"{folder} cannot be locked ({error.strerror}). Start no second run in it.")
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(folder: RunFolder) -> Iterator[None]:
    """filelock cannot lock a bucket. A live run keeps rewriting a file there, and a newcomer watches it."""
    path, owner, released = folder.path / _LOCK, uuid.uuid4().hex, threading.Event()
    if (first_seen := _read(path)) is not None:
        console.note(f"Checking, for up to {_LEASE_SECONDS:.0f} s, whether a run is still using {folder}.")
        deadline = time.monotonic() + _LEASE_SECONDS
        while time.monotonic() < deadline and (seen := _read(path)) is not None:
            if seen != first_seen:
                raise _in_use(folder)
            time.sleep(_LEASE_SECONDS / 30)
    path.write_text(owner)
    # Of two runs that start together, the later writer stays.
    time.sleep(_LEASE_SECONDS / 30)
    if _read(path) != owner:
        raise _in_use(folder)

    def renew() -> None:
        while not released.wait(_LEASE_SECONDS / 6):
            with contextlib.suppress(Exception):  # The next renewal tries again.
                path.write_text(f"{owner} {time.time()}")

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with contextlib.suppress(OSError):
            filesystem().rm_file(str(path))  # `unlink` would read brackets as a pattern.


def _read(path: epath.Path) -> str | None:
    try:
        return path.read_text()
    except FileNotFoundError:
        return None
