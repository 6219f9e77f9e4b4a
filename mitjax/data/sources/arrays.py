"""Images and labels as NumPy arrays: an `.npz`, which is unpacked first, or a folder of `.npy` files."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mitjax.data import mapped
from mitjax.data.source import Contents, Examples
from mitjax.data.sources.user_data import SPLIT_NAMES, SizeRange, by_split, check_classes
from mitjax.images import opening
from mitjax.images import pixels as images
from mitjax.text import shortlist

_IMAGES = {"images", "image", "imgs", "x", "data"}
_LABELS = {"labels", "label", "y", "targets", "target"}
_CLASS_NAMES = ("class_names", "classes", "label_names")


class NamedSplit(NamedTuple):
    size: int
    image: Callable[[int], np.ndarray]
    classes: list[str] | None


def select(root: Path) -> list[Path]:
    return sorted(file for file in root.glob("*.npy") if not file.name.startswith("."))


def read(files: Sequence[Path], sizes: SizeRange) -> Contents:
    by_name = {file.stem: file for file in files}
    image_keys = by_split(by_name, lambda name: _split_of(name, _IMAGES))
    label_keys = by_split(by_name, lambda name: _split_of(name, _LABELS))
    if not image_keys or image_keys.keys() != label_keys.keys():
        raise ValueError(
            f"it holds the arrays {shortlist(list(by_name))}, and needs train_images and train_labels, "
            "with the same pair for val and test if it has those"
        )
    pixels = {split: _images(by_name[key]) for split, key in image_keys.items()}
    labels = {split: _labels(by_name[key], len(pixels[split])) for split, key in label_keys.items()}
    listed = next((_names(by_name[key]) for key in _CLASS_NAMES if key in by_name), None)
    class_names, numbers = _number_classes(labels, listed)
    check_classes(class_names, numbers["train"])
    size = sizes.choose(np.array(pixels["train"].shape[1:3]))

    def examples(split: str) -> Examples:
        whole = functools.partial(mapped.take, pixels[split])
        return Examples(numbers[split], lambda row: images.to_pixels(whole(row), size), original=whole)

    # An empty val or test is one that is missing.
    return Contents(class_names, {split: examples(split) for split in pixels if len(pixels[split])})


def read_splits(files: Mapping[str, Path], *, needs_labels: bool) -> dict[str, NamedSplit]:
    """For evaluation, which needs no training split, and takes each image's class by name."""
    image_keys, label_keys = (
        by_split(files, functools.partial(_split_of, kind=kind), needs_train=False)
        for kind in (_IMAGES, _LABELS)
    )
    if len(files) == 1 and not needs_labels:
        image_keys = {"test": next(iter(files))}
    if not (splits := [split for split in image_keys if split in label_keys or not needs_labels]):
        wanted = "images and labels" if needs_labels else "images"
        raise ValueError(f"it holds the arrays {shortlist(list(files))}, and needs {wanted}")
    listed = next((_names(files[key]) for key in _CLASS_NAMES if key in files), None)

    def read_split(split: str) -> NamedSplit:
        pixels, classes = _images(files[image_keys[split]]), None
        if split in label_keys and len(pixels) and (needs_labels or listed):
            names, numbers = _number_classes(
                {"train": _labels(files[label_keys[split]], len(pixels))}, listed
            )
            classes = [names[number] for number in numbers["train"]]
        return NamedSplit(len(pixels), functools.partial(mapped.take, pixels), classes)

    found = {split: read_split(split) for split in splits}
    return {split: each for split, each in found.items() if each.size} or found


def _split_of(name: str, kind: set[str]) -> str | None:
    """Takes `train_images`, `x_train` and their like. A bare `images` is the training split."""
    words = set(re.split(r"[_\W]+", name.lower()))
    rest = "".join(words - kind)
    return SPLIT_NAMES.get(rest or "train") if words & kind else None


def _load(file: Path) -> np.ndarray:
    try:
        return np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{file.stem} is damaged, or holds Python objects, which are never unpickled ({error}); "
            "save arrays of numbers or of str"
        ) from error


def _images(file: Path) -> np.ndarray:
    array = _load(file)
    if array.ndim == 4 and not images.is_image_shape(array.shape[1:]) and array.shape[1] in (1, 3, 4):
        array = array.transpose(0, 2, 3, 1)
    if not images.is_image_shape(array.shape[1:]):
        raise ValueError(f"{file.stem} has the shape {array.shape}, not (images, height, width, 3)")
    if array.dtype != np.uint8:
        raise ValueError(f"{file.stem} is {array.dtype}; scale it to 0 to 255, and save it as uint8")
    if array.shape[1] * array.shape[2] > opening.MAX_PIXELS:
        raise ValueError(f"the images of {file.stem} are past the limit of {opening.MAX_PIXELS:,} pixels")
    return array


def _labels(file: Path, count: int) -> np.ndarray:
    """Whole numbers or names, one for each image."""
    labels = np.array(_load(file))
    is_numeric = labels.dtype.kind in "biuf"
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    elif labels.ndim == 2 and is_numeric and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise ValueError(
            f"{file.stem} has the shape {labels.shape}, not one label for each of {count} images"
        )
    if not is_numeric:
        return _text(labels)
    for row in np.flatnonzero(~np.isfinite(labels) | (labels < 0) | (labels != np.floor(labels + 0.0)))[:1]:
        raise ValueError(f"{file.stem}[{row}] is {labels[row]}, not a whole number from 0")
    return labels.astype(np.int64)


def _names(file: Path) -> list[str]:
    names = _text(_load(file).ravel()).tolist()
    if len(set(names)) < len(names):
        raise ValueError(f"{file.stem} holds {shortlist([max(names, key=names.count)])} more than once")
    return names


def _text(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)


def _number_classes(
    labels: dict[str, np.ndarray], listed: list[str] | None
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Without a list of names, the classes are the labels that occur, in order."""
    values = np.unique(np.concatenate([labels["train"], *filter(len, labels.values())])).tolist()
    if listed is not None:
        known: Sequence[object] = range(len(listed)) if labels["train"].dtype.kind == "i" else listed
        if strangers := [value for value in values if value not in known]:
            raise ValueError(f"the label {shortlist(strangers)} is none of its {len(listed)} class names")
        values = list(known)
    number = {str(value): index for index, value in enumerate(values)}
    numbers = {split: np.array([number[str(y)] for y in each], int) for split, each in labels.items()}
    return listed or list(number), numbers
