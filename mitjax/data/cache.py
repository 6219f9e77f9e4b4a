"""The cache of prepared data: finds a source's files, and keeps one store for each distinct content."""

import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from mitjax import console
from mitjax.buckets import is_remote
from mitjax.data import archives, bucket_copy, download, memo, store
from mitjax.data.image_list import UnreadableImages
from mitjax.data.source import Found, Source
from mitjax.data.splits import Collection
from mitjax.data.store import Store, View
from mitjax.errors import UserError, is_disk_full
from mitjax.files import user_path
from mitjax.images.decoding import NEWEST, Decoding

_UNPACKED = "incomplete"


def prepare(
    source: Source, path: str | None, cache_dir: str | None, view: View, decoding: Decoding = NEWEST
) -> Collection:
    """Returns the data at `path`, or the official data without one. Safe to call from many processes."""
    root = cache_root(cache_dir) / source.name
    with _locked(root):
        origin = _origin(source, path, root)
        with _explained(source, origin):
            while True:
                stored, is_new = _store_of(source, origin, root, decoding)
                try:
                    return stored.open(view)
                except UnreadableImages:
                    # In a new store the images are at fault. In an old one, its records may be.
                    if is_new:
                        shutil.rmtree(stored.folder)
                        raise
                    memo.discard(stored.folder)


def _store_of(source: Source, origin: Path, root: Path, decoding: Decoding) -> tuple[Store, bool]:
    """Also says whether it had to be made. Files that were seen before are not opened again."""
    found = _find(source, place) if (place := source.place(origin)) else None
    seen = root / "seen" / f"v{store.FORMAT_VERSION}-decoding{decoding.version}"
    marks = [seen / (_status_key(found.files) + found.facts if found else _status_key([origin]))]
    stored, warnings = _marked(marks[0], root, source, origin)
    if not stored and not found:  # A fresh copy of a known archive need not be unpacked.
        marks.append(seen / download.file_digest(origin))
        stored, warnings = _marked(marks[1], root, source, origin)
    if is_new := not stored:
        with _scratch(root) as unpacked:
            if not found:
                console.note(f"Unpacking {origin}")
                archives.unpack(origin, unpacked, decoding.sifts_files)
                found = _find(source, unpacked)
                warnings = found.warnings
            stored, is_new = store.find_or_write(found.read(), root, source, origin, decoding)
    else:
        for warning in warnings:
            console.warn(warning)
    assert stored
    seen.mkdir(parents=True, exist_ok=True)
    for mark in marks:
        mark.write_text(json.dumps([stored.folder.name, warnings]))
    return stored, is_new


def _find(source: Source, place: Path) -> Found:
    found = source.find(place)
    for warning in found.warnings:
        console.warn(warning)
    return found


def _marked(mark: Path, root: Path, source: Source, origin: Path) -> tuple[Store | None, Sequence[str]]:
    """The mark of an archive also keeps the warnings about its content, so that every run hears them."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        name, warnings = json.loads(mark.read_bytes())
        return store.load(root / name, source, origin), warnings
    return None, ()


@contextlib.contextmanager
def _scratch(root: Path) -> Iterator[Path]:
    shutil.rmtree(root / _UNPACKED, ignore_errors=True)  # What a killed process left can be large.
    try:
        yield root / _UNPACKED
    finally:
        shutil.rmtree(root / _UNPACKED, ignore_errors=True)


def cache_root(cache_dir: str | None) -> Path:
    # TFDS's own rule for its folder, without the seconds that importing it takes.
    chosen = cache_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in chosen:
        raise UserError(
            f"Prepared data is mapped from a disk, not {chosen}. Set data.cache_dir to a local folder."
        )
    return user_path(chosen).absolute() / "mitjax"


def _origin(source: Source, path: str | None, root: Path) -> Path:
    if path is not None and is_remote(path):
        return bucket_copy.local_copy(path, root / "buckets", source.loose_files)
    if path is not None:
        origin = user_path(path)
        if not path or not origin.exists():
            remedy = (
                f"Give an archive or folder of {source.name}, "
                "or leave data.path out to use the official data."
            )
            is_official = source.downloads or source.bundled
            raise UserError(f"data.path {path!r} does not exist. {remedy if is_official else source.remedy}")
        return origin
    if source.bundled:
        package, name = source.bundled
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin, f"{package} is a dependency"
        return Path(spec.origin).parent / name
    files = [download.fetch(each, root / "downloads") for each in source.downloads]
    return files[0] if len(files) == 1 else root / "downloads"


def _status_key(files: Sequence[Path]) -> str:
    """Opens no file. Any write changes a file's ctime, even if its size and its mtime stay as they were."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(file.absolute()) + b"\0")
        if file.is_file():
            status = file.stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode())
    return digest.hexdigest()[:24]


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    lock = filelock.FileLock(root / ".lock")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except filelock.Timeout:
        console.note(f"Waiting for another process that is preparing data in {root}")
        lock.acquire()
    except OSError as error:
        raise UserError(
            f"Cannot write to {root} ({error.strerror}). Set data.cache_dir to another folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _explained(source: Source, origin: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError) as error:
        if is_disk_full(error):
            raise
        official = " and ".join(each.url for each in source.downloads)
        hint = f" The official data is at {official}." if official else ""
        raise UserError(f"Cannot read {origin} as {source.name}: {error}.\n{source.remedy}{hint}") from error
