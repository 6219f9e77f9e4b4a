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
from mitjax.buckets import BucketPath, filesystem
from mitjax.errors import RunError, UserError, is_disk_full
from mitjax.run_files import LOCK
from mitjax.runs.folder import RunFolder

_LEASE_SECONDS = 60.0
_NUM_LOOKS = 30
# The other hosts wait only a minute for this one to exit.
_RELEASE_SECONDS = 10
# Some cluster file systems are mounted without locks.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def exclusive(folder: RunFolder) -> Iterator[None]:
    """Creates the folder and holds it. A run that dies, even by `kill -9`, leaves nothing to clean up."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_leased(folder) if folder.is_remote else _file_lock(folder))
        except OSError as error:
            if is_disk_full(error):
                raise
            raise UserError(f"Cannot write to {folder} ({error}). Give another --workdir.") from error
        yield


def _in_use(folder: RunFolder) -> UserError:
    return UserError(f"{folder} is in use by a live run. Wait for it or stop it, or give another --workdir.")


@contextlib.contextmanager
def _file_lock(folder: RunFolder) -> Iterator[None]:
    folder.path.mkdir(parents=True, exist_ok=True)
    # A soft lock would outlive a killed run, and keep its restart out.
    lock = filelock.FileLock(folder.path / LOCK, blocking=False, fallback_to_soft=False)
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


class _Lease:
    """filelock cannot lock a bucket. A live run keeps rewriting a file there, and a newcomer watches it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path, self._owner = folder, folder.path / LOCK, uuid.uuid4().hex.encode()
        self._renewed_at = 0.0  # By the wall clock, which also runs while the machine sleeps.

    def take(self) -> None:
        if (first_seen := _read(self._path)) is not None:
            console.note(
                f"Checking, for up to {_LEASE_SECONDS:.0f} s, whether a run is still using {self._folder}."
            )
            # Looks are counted, and not seconds: during an outage, a live run cannot rewrite the file either.
            for _ in range(_NUM_LOOKS):
                time.sleep(_LEASE_SECONDS / _NUM_LOOKS)
                if (seen := _read(self._path)) is None:
                    break
                if seen != first_seen:
                    raise _in_use(self._folder)
        self._renewed_at = time.time()
        self._path.write_bytes(self._owner)
        # Of two runs that start together, the later writer stays.
        time.sleep(_LEASE_SECONDS / _NUM_LOOKS)
        if _read(self._path) != self._owner:
            raise _in_use(self._folder)

    def hold(self, released: threading.Event) -> None:
        # Nothing here waits out an outage: the next renewal tries again, and a lease that stays runs out.
        while not released.wait(_LEASE_SECONDS / 6):
            with contextlib.suppress(Exception):
                self.confirm()
                self._renew()
        with contextlib.suppress(Exception):
            self.confirm()
            filesystem().rm_file(str(self._path))

    def confirm(self) -> None:
        """A run waits out an outage for longer than its lease lasts, and may wake to find a successor."""
        if time.time() - self._renewed_at < _LEASE_SECONDS / 3:
            return
        with contextlib.suppress(FileNotFoundError):
            if filesystem().cat_file(str(self._path)).startswith(self._owner):
                return self._renew()
        raise RunError(
            f"Another run took over {self._folder} while this one was cut off from it, so this one stops. "
            "If the other has stopped too, run the same command again to resume."
        )

    def _renew(self) -> None:
        now = time.time()
        filesystem().pipe_file(str(self._path), b"%s %f" % (self._owner, now))
        self._renewed_at = now


@contextlib.contextmanager
def _leased(folder: RunFolder) -> Iterator[None]:
    lease, released = _Lease(folder), threading.Event()
    lease.take()
    thread = threading.Thread(target=lease.hold, args=[released], daemon=True)
    thread.start()
    try:
        with BucketPath(folder.path).guarded(lease.confirm):
            yield
    finally:
        released.set()
        thread.join(_RELEASE_SECONDS)


def _read(path: epath.Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
