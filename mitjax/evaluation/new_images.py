"""Image files without labels, and a run's decisions on them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mitjax import console
from mitjax.data import listing
from mitjax.data.image_list import ImageList, range_warnings
from mitjax.errors import UserError
from mitjax.predictions.fitted_calibrator import Decisions

if TYPE_CHECKING:  # It loads JAX, and a mistake in the files is answered before that.
    from mitjax.runs.trained import Run

_BATCH_SIZE = 64


class NewImages:
    """The named files, and the images at any depth of the named folders. Every header is checked at once."""

    def __init__(self, names: Sequence[str]) -> None:
        self._files = [file for name in names for file in _images_at(name)]
        self._images = ImageList.of_files(self._files)
        self._ranges = self._images.level_ranges()

    def decisions(self, run: "Run") -> Iterator[tuple[Sequence[Path], Decisions]]:
        """A batch at a time, with its files."""
        files = self._files
        with console.progress_bar(total=len(files), unit=" images", leave=False, delay=2) as bar:
            for start in range(0, len(files), _BATCH_SIZE):
                part = slice(start, start + _BATCH_SIZE)
                logits = run.logits(
                    self._images.pixels(range(len(files))[part], run.image_size, run.decoding)
                )
                yield files[part], run.calibrator.decide(logits)
                bar.update(len(logits))

    def warnings(self, run: "Run") -> list[str]:
        return [*run.warnings, *range_warnings(self._ranges, self._files, run.decoding)]


def _images_at(name: str) -> list[Path]:
    path = Path(name)
    try:
        files = list(listing.images_below(path)) if name and path.is_dir() else [path] * path.is_file()
    except OSError as error:
        raise UserError(f"Cannot read {name!r}: {error}. Check its permissions.") from error
    if not files:
        problem = "holds no images" if name and path.exists() else "does not exist"
        raise UserError(f"{name!r} {problem}. Give image files, or folders that hold some.")
    return files
