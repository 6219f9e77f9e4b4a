"""A set of images on which a finished model is evaluated. It is read where it lies, and nothing is cached."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mitjax.data import archives, catalogue, listing
from mitjax.data.image_list import ImageList, range_warnings
from mitjax.data.source import Found, Images, Source, best_split
from mitjax.data.sources import arrays, folders, table
from mitjax.errors import UserError, is_disk_full
from mitjax.images.decoding import Decoding
from mitjax.text import shortlist

_SAMPLED_IMAGES = 16
_FAULTS = (OSError, ValueError, EOFError)


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Images of no size yet, since the members of an ensemble may each want their own.

    Attributes:
        classes: Each image's class, by name. None for images of no known class.
        ids: Each image's file, if it has one.
        split: Which split was taken, if the path holds splits.
        groups: Each image's value of the run's `data.group_column`, if its table has that column.
    """

    originals: ImageList
    classes: Sequence[str] | None
    ids: Sequence[str] | None = None
    split: str | None = None
    warnings: Sequence[str] = ()
    groups: Sequence[str] = ()

    @property
    def size(self) -> int:
        return len(self.originals)

    def at(self, size: int, decoding: Decoding) -> Images:
        return _Decoded(self.originals, size, decoding)

    def labels(self, class_names: Sequence[str]) -> np.ndarray:
        index = {name: number for number, name in enumerate(class_names)}
        return np.array([index[name] for name in self.classes or ()], np.int64)

    def fingerprint(self, size: int, decoding: Decoding) -> str:
        """Tells sets of one name apart, from their classes and a few images."""
        sample = self.at(size, decoding).images(np.linspace(0, self.size - 1, _SAMPLED_IMAGES, dtype=int))
        return hashlib.sha256(ascii((self.size, self.classes)).encode() + sample.tobytes()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class _Decoded:
    originals: ImageList
    size: int
    decoding: Decoding

    def __len__(self) -> int:
        return len(self.originals)

    def images(self, positions: np.ndarray) -> np.ndarray:
        rows, places = np.unique(positions, return_inverse=True)
        return self.originals.pixels(rows, self.size, self.decoding)[places.reshape(positions.shape)]


def open_set(
    path: Path,
    class_names: Sequence[str],
    decoding: Decoding,
    scratch: Path,
    *,
    is_labelled: bool,
    data: Mapping[str, Any] | None = None,
) -> ImageSet:
    """Takes all that `data.path` takes, and parts of it. An archive is unpacked into the new `scratch`.

    `data` is that section of the run's config, which may name a table's columns.
    """
    wanted = class_names if is_labelled else None
    try:
        if table.is_table(path):
            readings = _table_readings(path, table.TableKeys.of(data or {}), wanted)
        else:
            readings = _readings(path.absolute(), class_names, decoding, scratch, is_labelled)
        found = _first_to_fit(readings, path, wanted)
    except UserError:
        raise
    except _FAULTS as error:
        if is_disk_full(error):
            raise
        form = "a folder of images for each class" if is_labelled else "images"
        raise UserError(
            f"Cannot read {path}: {error}.\nGive a folder or archive with {form}, a table, or an .npz."
        ) from error

    warnings = list(found.warnings)
    if found.ids:
        warnings += range_warnings(found.originals.level_ranges(), found.ids, decoding)
    if not is_labelled and (known := sorted(set(found.classes or ()).intersection(class_names))):
        warnings.append(
            f"Its images count as unknown, though some have a class of the model: {shortlist(known)}."
        )
    return dataclasses.replace(found, classes=found.classes if is_labelled else None, warnings=warnings)


def _table_readings(
    path: Path, keys: table.TableKeys, known: Sequence[str] | None
) -> Iterator[Callable[[], ImageSet]]:
    yield lambda: _best_split(table.find_part(path, keys, known), root=None)


def _readings(
    path: Path, known: Sequence[str], decoding: Decoding, scratch: Path, is_labelled: bool
) -> Iterator[Callable[[], ImageSet]]:
    """The ways to read it, the likeliest first."""
    root = path
    if path.is_file():
        if path.suffix.lower() == ".npy":
            yield lambda: _best_split(arrays.find_part({"images": path}, needs_labels=is_labelled), root)
            return
        if not is_labelled and listing.is_image(path):
            yield lambda: _loose_images([path], path.parent)
            return
        if any(path.name in source.loose_files for source in catalogue.SOURCES.values()):
            root = path.parent
        else:
            archives.unpack(path, root := scratch)

    for source in catalogue.SOURCES.values():
        with contextlib.suppress(ValueError):  # A built-in data set is known by the names of its files.
            yield functools.partial(_best_split, source.find(root), root, source)
    if is_labelled:
        with contextlib.suppress(*_FAULTS):  # What training cannot read may still be a part of a data set.
            whole = _best_split(catalogue.own_files(decoding).find(root), root)
            if set(whole.classes or ()) <= set(known):
                yield lambda: whole
    if (files := arrays.files_in(root)) and (is_labelled or not listing.images_in(root)):
        yield lambda: _best_split(arrays.find_part(files, needs_labels=is_labelled), root)
    elif is_labelled:
        yield lambda: _best_split(folders.find_part(root, known), root)
    else:
        yield lambda: _loose_images(list(listing.images_below(root)), root, listing.passed_over(root))


def _first_to_fit(
    readings: Iterator[Callable[[], ImageSet]], path: Path, known: Sequence[str] | None
) -> ImageSet:
    """The first reading that gives images, all of `known` classes. If none does, the first says why."""
    faults: list[Exception] = []
    for read in readings:
        try:
            found = read()
            if known is not None and (strangers := sorted(set(found.classes or ()) - set(known))):
                raise UserError(
                    f"{path} has the class {shortlist(strangers)}, which the model lacks. Classes are "
                    f"matched by name, and the model's are {shortlist(known)}. Rename or remove it, or give "
                    "its images with --unknown. An .npz names its classes in `class_names`."
                )
            return found
        except _FAULTS as fault:
            faults.append(fault)
    raise faults[0]


def _best_split(found: Found, root: Path | None, built_in: Source | None = None) -> ImageSet:
    """The ids are paths from the `root`, or else the source's own names."""
    contents = found.read()
    if not contents.splits:
        raise ValueError("it holds no images")
    examples = contents.splits[split := best_split(contents.splits)]
    images, ids, classes = examples.listed(split), None, None
    if contents.class_names:
        contents._replace(splits={split: examples}).check_labels()
        classes = [contents.class_names[label] for label in examples.labels]
    if built_in:
        images = ImageList(images.names, lambda row: built_in.own_decoder(examples.original(row)))
    elif root is None:
        ids = examples.files
    elif examples.files:
        files = [each for each in map(examples.original, range(len(images))) if isinstance(each, Path)]
        images = ImageList(ids := [file.relative_to(root).as_posix() for file in files], examples.original)
    return ImageSet(
        images, classes, ids, split if contents.has_splits else None, found.warnings, examples.groups
    )


def _loose_images(files: Sequence[Path], root: Path, warnings: Sequence[str] = ()) -> ImageSet:
    """Its `classes` are just the names of its folders, any of which may be one of the model's."""
    if not files:
        raise listing.lack("it holds no images", warnings)
    ids = [file.relative_to(root).as_posix() for file in files]
    holders = {folder for file in files for folder in file.parents if folder.is_relative_to(root)}
    classes = sorted(map(listing.plain_name, holders))
    return ImageSet(ImageList(ids, files.__getitem__), classes, ids, warnings=warnings)
