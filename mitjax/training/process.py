"""The process that trains: its signals, its cache of compiled steps, and its heap.

A command owns its process and takes all three over. `mitjax.train` leaves them to the program.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax

from mitjax import console
from mitjax.files import user_cache

_CACHE_BYTES = 2 << 30
_LEAST_CACHED_SECONDS = 0.1

# From malloc.h
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_USUAL_MMAP_MAX = 65536
_SLACK = 64 << 20


class Hooks(NamedTuple):
    """What the program that owns the process adds to the loop.

    Attributes:
        stop_signals: The signals on which the loop saves and raises `Interrupted`.
        on_epoch: Gets each epoch's line of the log.
        tune_memory: A context that is entered after the first step. What it yields is called after each.
    """

    stop_signals: Sequence[int] = ()
    on_epoch: Callable[[dict[str, Any]], object] | None = None
    tune_memory: Callable[[], contextlib.AbstractContextManager[Callable[[], None]]] = lambda: (
        contextlib.nullcontext(lambda: None)
    )


def take_over() -> Hooks:
    """Call after `step_on_main_thread` and after joining other hosts, but before anything compiles."""
    use_compilation_cache()
    return Hooks(stop_signals(), tune_memory=keep_cpu_memory)


def stop_signals() -> list[int]:
    # Slurm can send SIGUSR1 ahead of a job's time limit. Under nohup a hang-up is ignored, and must stay so.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *hang_up]


class StopRequest:
    """Within its `with` block, `signal_number` is that of the first signal received, or 0.

    Python lets only the main thread handle signals, so in any other this does nothing.
    """

    def __init__(self, signals: Iterable[int]) -> None:
        self.signal_number, self._signals = 0, signals
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._receive) for number in self._signals}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _: object) -> None:
        self.signal_number = self.signal_number or number


def use_compilation_cache() -> None:
    """Call before anything compiles. JAX's own settings, such as JAX_COMPILATION_CACHE_DIR, come first."""
    settings = jax.config.values
    is_chosen = (
        settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]
    )
    # Only host 0 writes the cache, so many hosts gain only from a folder that they are known to share.
    if is_chosen or jax.process_count() > 1:
        return
    try:
        folder = user_cache() / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        about = folder.stat()
    except (OSError, RuntimeError):
        return  # A home that is missing or read-only costs only time.
    if about.st_uid != os.getuid() or about.st_mode & 0o022:
        console.warn(f"Others can write to {folder}, so the programs in it are not used. Delete the folder.")
    elif os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder.absolute()))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_CACHED_SECONDS)


class _HeapInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


def step_on_main_thread() -> None:
    """Call before JAX touches a device.

    glibc caps the heaps of other threads at 64 MiB, so `keep_cpu_memory` could not work in one of those.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def keep_cpu_memory() -> Iterator[Callable[[], None]]:
    """Lets a CPU's steps reuse their working memory, from glibc 2.33 on. Call what it yields between steps.

    XLA allocates the memory anew for each step, and glibc hands so large a block back to the system each
    time. Faulting its pages in again takes about a sixth of the step.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2") or jax.default_backend() != "cpu":
        yield lambda: None
        return
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.mallinfo2.restype = _HeapInfo
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Room for small blocks. One that landed above the step's block would stop the heap from shrinking.
    gap, fence = (libc.malloc(_SLACK) for _ in range(2))
    libc.free(gap)
    known_holes = 0

    def release_stranded() -> None:
        """Returns the heap's holes to the system. Otherwise, a step whose block moves holds both places."""
        nonlocal known_holes
        heap = libc.mallinfo2()
        if abs((holes := heap.fordblks - heap.keepcost) - known_holes) > _SLACK:
            libc.malloc_trim(0)
            known_holes = holes

    try:
        yield release_stranded
    finally:
        libc.free(fence)
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _SLACK)
        libc.malloc_trim(0)
