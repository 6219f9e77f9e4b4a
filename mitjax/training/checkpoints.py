"""A run's checkpoints, on a disk or in a bucket. Each opens on any number of devices."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mitjax import buckets, console
from mitjax.errors import RunError, UserError
from mitjax.training import checkpoint_format
from mitjax.training.checkpoint_format import NUM_KEPT, PROGRESS, Progress, State
from mitjax.training.step import TrainState


class DamagedCheckpoint(UserError):
    pass


class Checkpoints:
    """A folder with the two newest checkpoints, each named for its step. One host uses it at a time."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)
        self._store = Bucket(self._folder) if buckets.is_remote(folder) else Disk(self._folder)
        self._damaged: set[int] = set()

    def steps(self) -> list[int]:
        return sorted(
            int(name) for name in self._names() if name.isdecimal() and PROGRESS in self._names(name)
        )

    def save(self, state: TrainState, progress: Progress) -> None:
        self._remove_unusable(before=progress.step)
        with self._store.writing(progress.step) as root:
            checkpoint_format.write(root, state, progress)

    def restore_newest(self, template: TrainState) -> tuple[TrainState, Progress] | None:
        """The newest checkpoint that is intact, or None if there never was one."""
        for step in reversed(self.steps()):
            try:
                return self.restore(step, template)
            except DamagedCheckpoint as error:
                console.warn(f"{error} Falling back to the one before it.")
                self._damaged.add(step)
        if self._damaged:
            raise UserError(
                f"No checkpoint in {self._folder} is intact. "
                "Restore that folder from a copy, or delete it to train from the start."
            )
        return None

    def restore(self, step: int, template: State) -> tuple[State, Progress]:
        """Reads a whole state, or only the weights, into the structure of `template`."""
        with self._store.reading(step) as root:
            try:
                return checkpoint_format.read(root / str(step), template)
            except checkpoint_format.NewerFormat:
                raise UserError(
                    f"The checkpoints in {self._folder} are of a newer format. Upgrade mitjax."
                ) from None
            except PermissionError as error:
                raise UserError(f"Cannot read {self._folder}/{step}. Give yourself permission to.") from error
            except Exception as error:
                raise DamagedCheckpoint(
                    f"The checkpoint {self._folder}/{step} is damaged ({checkpoint_format.reason(error)})."
                ) from error

    def remove_all(self) -> None:
        for name in filter(checkpoint_format.FOLDER_NAME.fullmatch, self._names()):
            self._store.remove(name)

    def _remove_unusable(self, before: int) -> None:
        """Removes what is damaged or unfinished, which would otherwise push a good checkpoint out."""
        usable = set(self.steps()) - self._damaged
        if ahead := [step for step in usable if step >= before]:
            raise RunError(
                f"{self._folder} holds a checkpoint of step {max(ahead):,} that was not there when this run "
                "started. Nothing was overwritten. Run the same command again to resume from it."
            )
        for name in self._names():
            if checkpoint_format.FOLDER_NAME.fullmatch(name) and name not in map(str, usable):
                self._store.remove(name)
        self._damaged.clear()

    def _names(self, below: str = "") -> list[str]:
        try:
            return buckets.names_in(f"{self._folder}/{below}")
        except OSError as error:
            raise RunError(
                f"Could not list {self._folder}/{below} ({error}). No checkpoint was touched. "
                "Check your access to it, and try again."
            ) from error


class Disk:
    """Like `Bucket`, it shows orbax a local folder with a plain name."""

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
        self._folder = buckets.bucket_path(folder)

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        with _scratch() as scratch:
            try:
                for path in (self._folder / str(step)).objects():
                    copy = scratch.joinpath(*path.relative_to(self._folder).parts)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(path.read_bytes())
            except OSError as error:  # A failed transfer says nothing about what is stored.
                raise RunError(f"Could not download {self._folder}/{step} ({error}). Try again.") from error
            yield scratch

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        with _scratch() as scratch:
            yield scratch
            for file in sorted(filter(Path.is_file, scratch.rglob("*")), key=lambda x: x.name == PROGRESS):
                (self._folder / file.relative_to(scratch)).write_bytes(file.read_bytes())
        steps = sorted(filter(str.isdecimal, buckets.names_in(self._folder)), key=int)
        for name in steps[:-NUM_KEPT]:
            self.remove(name)

    def remove(self, name: str) -> None:
        # The marker goes first, so that a removal that is cut short leaves nothing that counts.
        for path in sorted((self._folder / name).objects(), key=lambda x: x.name != PROGRESS):
            path.unlink()


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """orbax reads `[`, `*` and `?` in a path as a pattern, and then saves checkpoints that it cannot open."""
    usual = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(
        prefix="mitjax-", dir=usual if glob.escape(usual) == usual else "/tmp"
    ) as name:
        yield Path(name)
