"""What a source of images is: it finds files in a folder, and lists the labelled images that they hold."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from mitjax.data.download import Download
from mitjax.data.image_list import ImageList
from mitjax.images.pictures import Original
from mitjax.text import shortlist

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Images(Protocol):
    """Anything that gives pixels from 0 to 255 by position, such as a `Split`. It needs no labels."""

    def __len__(self) -> int: ...

    def images(self, positions: np.ndarray) -> np.ndarray: ...


class Examples(NamedTuple):
    """One split. If each image has a file, `files` are their paths from the data's root.

    `groups` is empty, or names each image's group, such as its patient. A name holds across the splits.
    """

    labels: np.ndarray
    original: Callable[[int], Original]
    files: Sequence[str] = ()
    groups: Sequence[str] = ()

    def listed(self, split: str) -> ImageList:
        return ImageList(
            self.files or [f"{split} image {row}" for row in range(len(self.labels))], self.original
        )


class Contents(NamedTuple):
    """The classes of a source, and those of the splits "train", "val" and "test" that it has.

    Unless it `has_splits` of its own, all of its images count as "train".
    """

    class_names: Sequence[str]
    splits: Mapping[str, Examples]
    has_splits: bool = True

    def listed(self) -> ImageList:
        """All images, one split after the other."""
        return ImageList.joined([examples.listed(split) for split, examples in self.splits.items()])

    def check_labels(self) -> None:
        num_classes = len(self.class_names)
        for split, (labels, *_) in self.splits.items():
            if len(labels) == 0:
                raise ValueError(f"its {split} split holds no images")
            for row in np.flatnonzero((labels < 0) | (labels >= num_classes))[:1]:
                raise ValueError(
                    f"image {row} of its {split} split has the label {labels[row]}, "
                    f"outside 0 to {num_classes - 1}"
                )


class Found(NamedTuple):
    """The files that matter in a folder, still unopened, and warnings about what was passed over.

    `facts` is a digest of whatever decides the contents besides those files, such as a table's labels.
    """

    files: Sequence[Path]
    read: Callable[[], Contents]
    warnings: Sequence[str] = ()
    facts: str = ""


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set. Its functions raise `ValueError` or `OSError` with the reason why files cannot be read.

    Attributes:
        name: Names its TFDS builder and its folder in the cache.
        find: Looks for it at its `place`.
        val_size: The number of validation images in its recipe.
        downloads: Its official files.
        loose_files: Names of its files that are no archives. One stands for the folder that holds it.
        bundled: In place of downloads, an installed package and the file within it.
        own_decoder: Turns its image files into arrays, if a run that does not stream has its own way to.
        has_records: Whether its folder is a prepared TFDS data set, which is read where it lies.
        is_table: Whether it is a file that lists the images.
        remedy: What to tell a user whose files cannot be read.
    """

    name: str
    find: Callable[[Path], Found]
    val_size: int
    downloads: Sequence[Download] = ()
    loose_files: Sequence[str] = ()
    bundled: tuple[str, str] | None = None
    own_decoder: Callable[[Original], Original] = lambda image: image
    has_records: bool = False
    is_table: bool = False
    remedy: str = "Point data.path at an intact archive or folder of it."

    def place(self, path: Path) -> Path | None:
        """What to give to `find`. None for an archive, which must be unpacked first."""
        if self.is_table or path.is_dir():
            return path
        return path.parent if path.name in self.loose_files else None


def by_split(
    names: Iterable[str], split_of: Callable[[str], str | None], needs_train: bool = True
) -> dict[str, str]:
    """{"train": the name that stands for it, ...}, for the splits that are there."""
    found: dict[str, str] = {}
    for name in names:
        if (split := split_of(name)) and found.setdefault(split, name) != name:
            raise ValueError(f"both {found[split]} and {name} stand for its {split} split; keep one")
    if found and needs_train and "train" not in found:
        raise ValueError(f"it holds {' and '.join(found.values())}, but nothing to train on")
    return found


def best_split(splits: Container[str | None]) -> str:
    """The one on which to evaluate."""
    return next(split for split in ("test", "val", "train") if split in splits)


def check_classes(contents: Contents) -> None:
    """A user's own data must give training some of every class."""
    class_names, train = contents.class_names, contents.splits.get("train")
    if lacking := sorted(set(range(len(class_names))) - set(train.labels.tolist() if train else ())):
        raise ValueError(
            f"training has no image of the class {shortlist([class_names[label] for label in lacking])}; "
            "add some, or remove the class everywhere"
        )
    if len(class_names) < 2:
        raise ValueError(
            f"it has only the class {shortlist(class_names)}, and a classifier needs two or more"
        )
