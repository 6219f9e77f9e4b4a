"""Lets a CPU's steps reuse their working memory.

XLA allocates it anew for each step, and glibc hands so large a block back to the system each time. Faulting
its pages in again takes about a sixth of the step. Without glibc 2.33 or later, the memory is not kept.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import jax

# From malloc.h
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"

_USUAL_MMAP_MAX = 65536
_SLACK = 64 << 20


class _HeapInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


def prepare() -> None:
    """Call before JAX touches a device. It runs steps on the main thread.

    glibc caps the heaps of other threads at 64 MiB, so a step's memory could not be kept in one of those.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def kept_between_steps() -> Iterator[Callable[[], None]]:
    """Yields a function to call between steps."""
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
