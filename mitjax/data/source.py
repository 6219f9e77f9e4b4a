"""What a source of images is."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from mitjax.images.decoding import NEWEST, NEWEST_VERSION, Decoding

# An image file, its content, or uint8 pixels.
Original = Path | bytes | np.ndarray


class Images(Protocol):
    """Anything that gives pixels from 0 to 255 by position, such as a `Split`. It needs no labels."""

    def __len__(self) -> int: ...

    def images(self, positions: np.ndarray) -> np.ndarray: ...


class Examples(NamedTuple):
    """One split. `image(i)` gives uint8 RGB pixels, of one shape for all i. Files have `names`.

    Where that decodes or resizes, `original(i)` gives the image as it came.
    """

    labels: np.ndarray
    image: Callable[[int], np.ndarray]
    names: Sequence[str] = ()
    original: Callable[[int], Original] | None = None

    def whole(self, row: int) -> Original:
        return (self.original or self.image)(row)


class Contents(NamedTuple):
    """The classes of a source, and its splits: "train", and "val" and "test" where it has them.

    Attributes:
        decoding: How its files become pixels, and so how a model of it should be shown new ones.
        warnings: What its user should hear at every start.
        is_as_at_first: Whether the first decoding gives the very same data, so that both can share a cache.
    """

    class_names: Sequence[str]
    splits: Mapping[str, Examples]
    decoding: Decoding = NEWEST
    warnings: Sequence[str] = ()
    is_as_at_first: bool = True


class Download(NamedTuple):
    url: str
    algorithm: str
    checksum: str

    @property
    def filename(self) -> str:
        return self.url.rsplit("/", 1)[-1]


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set. Its functions raise `ValueError` or `OSError` with the reason why files cannot be read.

    Attributes:
        name: Names its TFDS builder and its folder in the cache.
        read: Reads it from the files that `select` chose.
        val_size: The number of validation images in its recipe.
        select: Picks the files that matter out of a folder, or says what is missing.
        downloads: Its official files.
        loose_files: Names of its files that are no archives. One stands for the folder that holds it.
        bundled: In place of downloads, an installed package and the file within it.
        variant: Whatever else `read` depends on, such as a size. Each variant is prepared on its own.
        decoding_version: That of the decoding by which `read` turns image files into pixels.
        has_records: Whether its folder is a prepared TFDS data set, which can be streamed where it lies.
        remedy: What to tell a user whose files cannot be read.
    """

    name: str
    read: Callable[[Sequence[Path]], Contents]
    val_size: int
    select: Callable[[Path], Sequence[Path]]
    downloads: Sequence[Download] = ()
    loose_files: Sequence[str] = ()
    bundled: tuple[str, str] | None = None
    variant: str = ""
    decoding_version: int = NEWEST_VERSION
    has_records: bool = False
    remedy: str = "Point data.path at an intact archive or folder of it."


def image_names(split: str, count: int, file_names: Sequence[str] = ()) -> Sequence[str]:
    return file_names or [f"{split} image {row}" for row in range(count)]


def find_folder(root: Path, markers: Sequence[str], title: str) -> Path:
    """The one folder that holds a file named in `markers`: `root`, or one of the nearest below it."""
    for depth in range(4):
        paths = (path for marker in markers for path in root.glob("*/" * depth + marker))
        folders = sorted({path.parent for path in paths if path.is_file()})
        if len(folders) > 1:
            names = ", ".join(str(folder.relative_to(root)) for folder in folders)
            raise ValueError(f"it holds more than one copy of {title}: {names}")
        if folders:
            return folders[0]
    raise ValueError(f"it holds no {markers[0]}, so it is not {title}")
