"""Image files without labels, and a model's answers for them. The serving script is made from this too."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mitjax import console
from mitjax.data import listing
from mitjax.data.image_list import ImageList, range_warnings
from mitjax.errors import UserError
from mitjax.images.decoding import Decoding
from mitjax.predictions.fitted_calibrator import Decisions

if TYPE_CHECKING:  # It loads JAX, and a mistake in the files is answered before that.
    from mitjax.runs.trained import Run

Answer = dict[str, Any]

_BATCH_SIZE = 64


class ImageFiles:
    """The named files, and the images at any depth of the named folders. Every header is checked at once."""

    def __init__(self, names: Sequence[str]) -> None:
        self._files: list[Path] = []
        self._ignored: list[str] = []
        for name in names:
            files, ignored = _images_at(name)
            self._files += files
            self._ignored += [f"In {name!r}: {warning}" for warning in ignored]
        self._images = ImageList.of_files(self._files)
        self._ranges = self._images.level_ranges()

    def __len__(self) -> int:
        return len(self._files)

    def batches(self, size: int, decoding: Decoding) -> Iterator[tuple[Sequence[Path], np.ndarray]]:
        """Some files at a time, with their pixels."""
        for start in range(0, len(self), _BATCH_SIZE):
            part = slice(start, start + _BATCH_SIZE)
            yield self._files[part], self._images.pixels(range(len(self))[part], size, decoding)

    def file_warnings(self, decoding: Decoding) -> list[str]:
        return [*self._ignored, *range_warnings(self._ranges, self._files, decoding)]


class NewImages(ImageFiles):
    def decisions(self, run: "Run") -> Iterator[tuple[Sequence[Path], Decisions]]:
        """A batch at a time, with its files."""
        with console.progress_bar(total=len(self), unit=" images", leave=False, delay=2) as bar:
            for files, pixels in self.batches(run.image_size, run.decoding):
                yield files, run.calibrator.decide(run.logits(pixels))
                bar.update(len(files))

    def warnings(self, run: "Run") -> list[str]:
        return [*run.warnings, *self.file_warnings(run.decoding)]


def answers_for(
    files: Sequence[Path], decisions: Decisions, names: Sequence[str], top: int | None = None
) -> Iterator[Answer]:
    """The objects of `predict --json`."""
    for index, (file, p) in enumerate(zip(files, decisions.probabilities, strict=True)):
        answer = {"file": str(file), "label": names[p.argmax()], "confidence": float(p.max())}
        ranked = (-p).argsort(kind="stable")
        if top:
            answer["top"] = [{"label": names[each], "confidence": float(p[each])} for each in ranked[:top]]
        if decisions.accepted is not None:
            answer["decision"] = "accept" if decisions.accepted[index] else "defer"
        if decisions.sets is not None:
            answer["set"] = [names[each] for each in ranked if decisions.sets[index, each]]
        yield answer


def _images_at(name: str) -> tuple[list[Path], list[str]]:
    """Also returns the warnings about what was passed over."""
    path = Path(name)
    try:
        is_folder = bool(name) and path.is_dir()
        files = list(listing.images_below(path)) if is_folder else [path] * path.is_file()
        ignored = listing.passed_over(path) if is_folder else []
    except OSError as error:
        raise UserError(f"Cannot read {name!r}: {error}. Check its permissions.") from error
    if not files:
        problem = "holds no images" if name and path.exists() else "does not exist"
        raise UserError(
            f"{listing.lack(f'{name!r} {problem}', ignored)}. Give image files, or folders that hold some."
        )
    return files, ignored
