"""Copies rows out of mapped files, so that the memory of the process does not grow with a large one."""

import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mitjax.errors import RunError

_MAX_RESIDENT_BYTES = 256 << 20
_CHUNK_BYTES = 8 << 20
_SPOOLED_AT_ONCE = 64
_ALIGNMENT = 64  # XLA then takes the array without another copy.


def take(pixels: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    owner: Any = pixels
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_large = isinstance(owner, mmap.mmap) and len(owner) > _MAX_RESIDENT_BYTES
    is_whole = pixels.base is owner and pixels.flags.c_contiguous
    if is_large and is_whole and isinstance(pixels, np.memmap) and pixels.filename:
        return _read(pixels, np.asarray(rows), Path(pixels.filename))
    copy = np.array(np.asarray(pixels)[rows], copy=None if np.ndim(rows) else True)
    if is_large and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)  # The system's file cache keeps the pages while it has room.
    return copy


def chunks(pixels: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Those rows, a few megabytes at a time."""
    count = max(1, _CHUNK_BYTES // pixels[0].nbytes)
    return (take(pixels, rows[start : start + count]) for start in range(0, len(rows), count))


def spool(read: Callable[[np.ndarray], np.ndarray], count: int, path: Path) -> np.ndarray:
    """Writes the images that `read` gives by position to a new file, and maps that."""
    # Plain writes: on a full disk, writing through a memory map kills the process.
    with path.open("wb") as file:
        for positions in np.array_split(np.arange(count), -(-count // _SPOOLED_AT_ONCE)):
            file.write((pixels := read(positions)).tobytes())
    return np.memmap(path, pixels.dtype, "r", shape=(count, *pixels.shape[1:]))


def _read(pixels: np.memmap, rows: np.ndarray, path: Path) -> np.ndarray:
    """Quicker than faulting the pages in and releasing them again."""
    size = pixels.strides[0]
    room = np.empty(rows.size * size + _ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % _ALIGNMENT :][: rows.size * size]
    target, first_copies = copy.data, dict[int, memoryview]()
    with path.open("rb", buffering=0) as file:
        for position, row in enumerate(rows.ravel().tolist()):
            part = target[position * size : (position + 1) * size]
            if (first := first_copies.setdefault(row, part)) is not part:
                part[:] = first
            elif os.preadv(file.fileno(), [part], pixels.offset + row * size) != size:
                raise RunError(f"{path} was cut short while in use. Run the same command again.")
    return copy.view(pixels.dtype).reshape(*rows.shape, *pixels.shape[1:])
