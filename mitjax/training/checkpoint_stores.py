"""Where checkpoints lie: on a disk, or in a bucket. orbax always sees a local folder with a plain name."""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mitjax import buckets
from mitjax.errors import RunError

# A checkpoint counts from the moment that this file is in it.
PROGRESS = "progress.json"
NUM_KEPT = 2


class Disk:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        with _scratch() as scratch:
            (scratch / "link").symlink_to(self._folder.absolute())
            yield scratch / "link"

    def writing(self, step: int) -> contextlib.AbstractContextManager[Path]:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self.reading(step)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._folder / name)


class Bucket:
    """Copies one checkpoint at a time. orbax would reach the bucket through two more clients of its own."""

    def __init__(self, folder: str) -> None:
        self._folder, self._files = folder.removeprefix("gs://"), buckets.filesystem()

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        with _scratch() as scratch:
            try:
                for name in self._objects(str(step)):
                    copy = scratch / name.removeprefix(f"{self._folder}/")
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(self._files.cat_file(name))
            except Exception as error:  # A failed transfer says nothing about what is stored.
                raise RunError(
                    f"Could not download gs://{self._folder}/{step} ({error}). Try again."
                ) from error
            yield scratch

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        with _scratch() as scratch:
            yield scratch
            for file in sorted(filter(Path.is_file, scratch.rglob("*")), key=lambda x: x.name == PROGRESS):
                self._files.pipe_file(f"{self._folder}/{file.relative_to(scratch)}", file.read_bytes())
        steps = sorted(filter(str.isdecimal, buckets.names_in(f"gs://{self._folder}")), key=int)
        for name in steps[:-NUM_KEPT]:
            self.remove(name)

    def remove(self, name: str) -> None:
        # One by one, since `rm` would read brackets in the path as a pattern.
        for each in self._objects(name):
            self._files.rm_file(each)

    def _objects(self, name: str) -> list[str]:
        return [each for each in self._files.find(f"{self._folder}/{name}") if not each.endswith("/")]


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """orbax reads `[`, `*` and `?` in a path as a pattern, and then saves checkpoints that it cannot open."""
    usual = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(
        prefix="mitjax-", dir=usual if glob.escape(usual) == usual else "/tmp"
    ) as name:
        yield Path(name)
