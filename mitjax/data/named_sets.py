"""A set of images on which a finished model is evaluated. It is read where it lies, and nothing is cached."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from mitjax.data import archives, listing
from mitjax.data.catalogue import SOURCES
from mitjax.data.source import Images
from mitjax.data.sources import arrays, layout
from mitjax.errors import UserError, is_disk_full
from mitjax.images import levels
from mitjax.images import pixels as images
from mitjax.images.decoding import Decoding
from mitjax.text import shortlist

T = TypeVar("T")

_BEST_SPLITS = ("test", "val", "train")
_MAX_WRAPPERS = 8
_SAMPLED_IMAGES = 16

# (rows, size, decoding) -> their pixels
Read = Callable[[np.ndarray, int, Decoding], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Images of no size yet, since the members of an ensemble may each want their own.

    Attributes:
        classes: Each image's class, by name. None for images of no known class.
        ids: Each image's file, if it has one.
        split: Which split was taken, if the path holds splits.
    """

    size: int
    read: Read
    classes: Sequence[str] | None
    ids: Sequence[str] | None = None
    split: str | None = None
    warnings: Sequence[str] = ()

    def at(self, size: int, decoding: Decoding) -> Images:
        return _Decoded(self, size, decoding)

    def labels(self, class_names: Sequence[str]) -> np.ndarray:
        index = {name: number for number, name in enumerate(class_names)}
        return np.array([index[name] for name in self.classes or ()], np.int64)

    def fingerprint(self, size: int, decoding: Decoding) -> str:
        """Tells sets of one name apart, from their classes and a few images."""
        sample = self.read(np.linspace(0, self.size - 1, _SAMPLED_IMAGES, dtype=int), size, decoding)
        return hashlib.sha256(ascii((self.size, self.classes)).encode() + np.stack(sample).data).hexdigest()[
            :16
        ]


@dataclasses.dataclass(frozen=True)
class _Decoded:
    source: ImageSet
    size: int
    decoding: Decoding

    def __len__(self) -> int:
        return self.source.size

    def images(self, positions: np.ndarray) -> np.ndarray:
        rows, places = np.unique(positions, return_inverse=True)
        return np.stack(self.source.read(rows, self.size, self.decoding))[places.reshape(positions.shape)]


def open_set(
    path: Path, class_names: Sequence[str], decoding: Decoding, scratch: Path, *, is_labelled: bool
) -> ImageSet:
    """Takes what `data.path` takes. An archive is unpacked into the new folder `scratch`."""
    try:
        found = _open(path.absolute(), class_names, decoding, scratch, is_labelled)
        if not found.size:
            raise ValueError("it holds no images")
    except UserError:
        raise
    except (OSError, ValueError, EOFError) as error:
        if is_disk_full(error):
            raise
        form = "a folder of images for each class" if is_labelled else "images"
        raise UserError(
            f"Cannot read {path}: {error}.\nGive a folder or archive with {form}, or an .npz."
        ) from error

    if not is_labelled:
        known = sorted(set(found.classes or ()).intersection(class_names))
        warnings = [
            f"Its images count as unknown, though some have a class of the model: {shortlist(known)}."
        ]
        return dataclasses.replace(found, classes=None, warnings=[*found.warnings, *warnings[: len(known)]])
    if strangers := sorted(set(found.classes or ()) - set(class_names)):
        raise UserError(
            f"{path} has the class {shortlist(strangers)}, which the model lacks. Classes are matched by "
            f"name, and the model's are {shortlist(class_names)}. Rename or remove it, or give its images "
            "with --unknown. An .npz names its classes in `class_names`."
        )
    return found


def _open(path: Path, known: Sequence[str], decoding: Decoding, scratch: Path, is_labelled: bool) -> ImageSet:
    root = path
    if path.suffix.lower() == ".npy" and path.is_file():
        return _from_arrays({"images": path}, is_labelled)
    if path.is_file() and not is_labelled and listing.is_image(path):
        return _from_files([path], path.parent, [], decoding)
    if any(path.name in source.loose_files for source in SOURCES.values()) and path.is_file():
        root = path.parent
    elif path.is_file():
        archives.unpack(path, root := scratch)
    if official := _official(root):
        return official
    if (files := arrays.select(root)) and not any(listing.images_below(root)):
        return _from_arrays({file.stem: file for file in files}, is_labelled)
    if is_labelled:
        return _from_class_folders(root, known, decoding)
    files = list(listing.images_below(root))
    folders = {
        listing.plain_name(folder) for file in files for folder in file.parents if folder.is_relative_to(root)
    }
    return _from_files(files, root, sorted(folders), decoding)


def _official(root: Path) -> ImageSet | None:
    """The test split of a built-in data set, which is known by the names of its files."""
    for source in SOURCES.values():
        files = None
        with contextlib.suppress(ValueError):
            files = source.select(root)
        if files:
            contents = source.read(files)
            labels, image, *_ = contents.splits[split := _best(contents.splits)]
            classes = [contents.class_names[label] for label in labels]
            return ImageSet(len(labels), _resizing(image), classes, split=split)
    return None


def _from_arrays(files: Mapping[str, Path], is_labelled: bool) -> ImageSet:
    splits = arrays.read_splits(files, needs_labels=is_labelled)
    count, image, classes = splits[split := _best(splits)]
    return ImageSet(count, _resizing(image), classes, split=split if len(splits) > 1 else None)


def _from_class_folders(root: Path, known: Sequence[str], decoding: Decoding) -> ImageSet:
    parent, split = _class_parent(root, known)
    by_class = {folder: list(listing.images_below(folder)) for folder in listing.subfolders(parent)}
    files = [file for found in by_class.values() for file in found]
    strays = [file.name for file in listing.images_in(parent)]
    if strays and not files:
        raise ValueError("its images lie in no class's folder, so there are no labels")
    classes = [listing.plain_name(folder) for folder, found in by_class.items() for _ in found]
    found = _from_files(files, root, classes, decoding)
    warnings = [f"Ignoring images that lie in no class's folder: {shortlist(strays)}."] * bool(strays)
    return dataclasses.replace(found, split=split, warnings=[*warnings, *found.warnings])


def _class_parent(folder: Path, known: Sequence[str]) -> tuple[Path, str | None]:
    """Looks through wrappers and splits. The model's classes tell a class `train` from a split."""

    split = None
    for _ in range(_MAX_WRAPPERS):
        folders = layout.filled_subfolders(folder)
        if named := [each for each in folders if _is_labelled_split(each, known)]:
            split = _best({layout.split_of(each.name): each for each in named})
            folder, *rivals = (each for each in named if layout.split_of(each.name) == split)
            # Beside a test split, a stray folder is harmless unless it is a class.
            strays = [each for each in folders if not layout.split_of(each.name)]
            rivals += [each for each in strays if split == "train" or listing.plain_name(each) in known]
            if rivals:
                raise ValueError(f"both {folder.name} and {rivals[0].name} may be meant; give one of them")
        elif len(folders) == 1 and _is_wrapper(folders[0], known):
            folder = folders[0]
        else:
            break
    return folder, split


def _is_labelled_split(folder: Path, known: Sequence[str]) -> bool:
    if not layout.split_of(folder.name):
        return False
    inner = list(map(listing.plain_name, layout.filled_subfolders(layout.class_parent(folder, known))))
    return bool(set(inner).intersection(known) if listing.plain_name(folder) in known else inner)


def _is_wrapper(folder: Path, known: Sequence[str]) -> bool:
    return listing.plain_name(folder) not in known and bool(layout.filled_subfolders(folder))


def _from_files(files: list[Path], root: Path, classes: Sequence[str], decoding: Decoding) -> ImageSet:
    names = [file.relative_to(root).as_posix() for file in files]
    ranges = [header.level_range for header in images.measure(files, root)]

    def read(rows: np.ndarray, size: int, decoding: Decoding) -> list[np.ndarray]:
        return images.read([files[row] for row in rows], slice(None), size, root, decoding)

    return ImageSet(len(files), read, classes, names, warnings=levels.range_warnings(ranges, names, decoding))


def _resizing(image: Callable[[int], np.ndarray]) -> Read:
    return lambda rows, size, decoding: [
        images.to_pixels(image(row), size, decoding) for row in rows.tolist()
    ]


def _best(splits: Mapping[T, object]) -> str:
    return next(split for split in _BEST_SPLITS if split in splits)
