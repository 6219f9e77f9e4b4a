"""Downloads that are kept only if their checksum is right."""

import hashlib
import http.client
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from mitjax import console
from mitjax.data.source import Download
from mitjax.errors import UserError
from mitjax.files import atomically

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 20


def fetch(download: Download, folder: Path) -> Path:
    """Returns the downloaded file in `folder`, fetching it unless an intact copy is there."""
    target = folder / download.filename
    if target.exists() and file_digest(target, download.algorithm) == download.checksum:
        return target
    folder.mkdir(parents=True, exist_ok=True)
    with atomically(target) as partial:
        with partial.open("wb") as file:
            file.writelines(_chunks(download))
        found = file_digest(partial, download.algorithm)
        if found != download.checksum:
            raise _failure(download, f"its {download.algorithm} checksum is {found}, not {download.checksum}")
    return target


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _chunks(download: Download) -> Iterator[bytes]:
    console.note(f"Downloading {download.url}")
    try:
        with (
            urllib.request.urlopen(download.url, timeout=_TIMEOUT_SECONDS) as response,
            console.progress_bar(total=response.length, unit="B", unit_scale=True) as bar,
        ):
            while chunk := response.read(_CHUNK_BYTES):
                bar.update(len(chunk))
                yield chunk
            if response.length:
                raise ConnectionError(f"the connection closed {response.length:,} bytes early")
    except (OSError, http.client.HTTPException) as error:
        raise _failure(download, str(error)) from error


def _failure(download: Download, reason: str) -> UserError:
    return UserError(
        f"Could not download {download.url}: {reason}.\n"
        "Try again, or fetch the data another way and pass --config.data.path=ARCHIVE_OR_FOLDER."
    )
