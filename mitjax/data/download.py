"""Downloads that resume where they broke off, and are kept only if their checksum is right."""

import hashlib
import io
import time
from pathlib import Path
from typing import Any, NamedTuple

from mitjax import console
from mitjax.errors import PassingFault, UserError, is_disk_full
from mitjax.retrying import patiently, says_try_later

_TIMEOUT_SECONDS = 30
# A broken connection loses the chunk that was under way, and CIFAR's server is slow.
_CHUNK_BYTES = 1 << 15
# If no connection to the server can be made by then, this machine is taken to be offline.
_FIRST_CONTACT_SECONDS = 15
_OTHER_WAY = "fetch the data another way and pass --config.data.path=ARCHIVE_OR_FOLDER."


class Download(NamedTuple):
    url: str
    algorithm: str
    checksum: str

    @property
    def filename(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def fetch(download: Download, folder: Path) -> Path:
    """Returns the downloaded file in `folder`, fetching it unless an intact copy is there."""
    target, partial = folder / download.filename, folder / f"{download.filename}.part"
    if target.exists() and file_digest(target, download.algorithm) == download.checksum:
        return target
    folder.mkdir(parents=True, exist_ok=True)
    was_begun = partial.exists()
    console.note(f"{'Resuming the download of' if was_begun else 'Downloading'} {download.url}")
    _transfer(download.url, partial)
    if (found := file_digest(partial, download.algorithm)) == download.checksum:
        return partial.replace(target)
    partial.unlink()
    if was_begun:  # What an earlier process left may have been the damaged part.
        return fetch(download, folder)
    raise _failure(download.url, f"its {download.algorithm} checksum is {found}, not {download.checksum}")


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _transfer(url: str, partial: Path) -> None:
    """Completes `partial`. The patience starts anew with every attempt that brings more bytes."""
    import requests
    import urllib3

    offline_at = time.monotonic() + _FIRST_CONTACT_SECONDS
    broke_off = (requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError)

    def attempt() -> bool:
        """Whether the file is complete."""
        before = _size(partial)
        try:
            _copy_rest(url, partial, bar)
        except broke_off:
            if _size(partial) == before:
                raise
            return False
        return True

    def is_passing(error: BaseException) -> bool:
        if error.args and isinstance(error.args[0], urllib3.exceptions.MaxRetryError):  # No connection.
            return partial.exists() or time.monotonic() < offline_at
        return isinstance(error, broke_off) or says_try_later(error)

    try:
        with console.progress_bar(initial=_size(partial), unit="B", unit_scale=True) as bar:
            while not patiently(attempt, is_passing, f"download {url}"):
                pass
    except PassingFault as error:
        raise PassingFault(f"{error} Or {_OTHER_WAY}") from error
    except OSError as error:
        if is_disk_full(error):
            raise
        raise _failure(url, str(error)) from error


def _copy_rest(url: str, partial: Path, bar: Any) -> None:
    """smart_open asks for the range and checks the server's answer. It does not retry."""
    import smart_open

    options = {"timeout": _TIMEOUT_SECONDS, "buffer_size": _CHUNK_BYTES}
    source: Any = smart_open.open(url, "rb", compression="disable", transport_params=options)
    with source:
        try:
            start = source.seek(_size(partial))
        except io.UnsupportedOperation:  # The server sends only whole files.
            start = source.seek(0) if source.seekable() else 0
        bar.total = source.content_length if source.content_length > 0 else None
        # The file is never cut back, so that only bytes beyond all earlier ones count as progress.
        partial.touch()
        with partial.open("r+b") as file:
            file.seek(start)
            while chunk := source.read(_CHUNK_BYTES):
                file.write(chunk)
                bar.update(file.tell() - bar.n)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _failure(url: str, reason: str) -> UserError:
    return UserError(f"Could not download {url}: {reason}.\nTry again, or {_OTHER_WAY}")
