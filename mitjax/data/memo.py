"""What the cache keeps of finished work. Damage to it is noticed, and the work is then done again."""

import contextlib
import hashlib
import io
import json
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mitjax import console
from mitjax.files import atomically


def write(file: Path, values: Mapping[str, Any]) -> None:
    """Keeps arrays and JSON values in a zip archive, which has a checksum for each."""
    with atomically(file) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                np.save(content := io.BytesIO(), value)
                archive.writestr(name, content.getvalue())
            else:
                archive.writestr(name, json.dumps(value))


def read(file: Path, name: str) -> Any:
    """Reports damage with any of many types."""
    with zipfile.ZipFile(file) as archive:
        content = archive.read(name)
    return (
        np.load(io.BytesIO(content))
        if content.startswith(np.lib.format.MAGIC_PREFIX)
        else json.loads(content)
    )


def is_intact(file: Path) -> bool:
    """Checks all of it, without holding any of it in memory."""
    with zipfile.ZipFile(file) as archive:
        return archive.testzip() is None


def remembered(folder: Path, key: bytes, compute: Callable[[], Any]) -> Any:
    """The result of a pass over a store. `key` is all that it depends on, besides the data in `folder`."""
    file = folder / f"memo-{hashlib.sha256(key).hexdigest()[:24]}.zip"
    with contextlib.suppress(Exception):
        return read(file, "result")
    result = compute()
    with contextlib.suppress(OSError):  # The folder may be another user's.
        write(file, {"result": result})
    return result


@contextlib.contextmanager
def made_anew(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` if the block succeeds."""
    if folder.exists():
        discard(folder)
    with atomically(folder) as partial:
        partial.mkdir()
        yield partial


def discard(folder: Path) -> None:
    console.warn(f"The prepared data in {folder} is damaged, so it is made again.")
    shutil.rmtree(folder)
