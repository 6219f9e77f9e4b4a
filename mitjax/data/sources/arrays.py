"""Images and labels as NumPy arrays: an `.npz`, which is unpacked first, or a folder of `.npy` files."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mitjax.data import listing, mapped
from mitjax.data.source import SPLIT_NAMES, Contents, Examples, Found, by_split, check_classes
from mitjax.images.pictures import MAX_PIXELS, is_image_shape
from mitjax.text import shortlist

_IMAGES = {"images", "image", "imgs", "x", "data"}
_LABELS = {"labels", "label", "y", "targets", "target"}
_CLASS_NAMES = ("class_names", "classes", "label_names")


def files_in(root: Path) -> dict[str, Path]:
    """By the array's name. Empty where folders of images lie beside them, since those are then the data."""
    files = {file.stem: file for file in sorted(root.glob("*.npy")) if not file.name.startswith(".")}
    return {} if files and listing.filled_subfolders(root) else files


def find(files: Mapping[str, Path]) -> Found:
    """A whole data set, to train on."""

    def read() -> Contents:
        image_keys, label_keys = (_keys(files, kind, needs_train=True) for kind in (_IMAGES, _LABELS))
        if not image_keys or image_keys.keys() != label_keys.keys():
            raise ValueError(
                f"it holds the arrays {shortlist(list(files))}, and needs train_images and train_labels, "
                "with the same pair for val and test if it has those"
            )
        contents = _read(files, image_keys, label_keys)
        check_classes(contents)
        return contents

    return Found(list(files.values()), read)


def find_part(files: Mapping[str, Path], *, needs_labels: bool) -> Found:
    """Any of the splits, to evaluate on. Without labels there are no classes, and every label is 0."""

    def read() -> Contents:
        image_keys, label_keys = (_keys(files, kind, needs_train=False) for kind in (_IMAGES, _LABELS))
        if needs_labels:
            image_keys = {split: key for split, key in image_keys.items() if split in label_keys}
        elif len(files) == 1:
            image_keys = {"test": next(iter(files))}
        if not image_keys:
            wanted = "images and labels" if needs_labels else "images"
            raise ValueError(f"it holds the arrays {shortlist(list(files))}, and needs {wanted}")
        has_names = any(key in files for key in _CLASS_NAMES) and image_keys.keys() <= label_keys.keys()
        return _read(files, image_keys, label_keys if needs_labels or has_names else None)

    return Found(list(files.values()), read)


def _read(
    files: Mapping[str, Path], image_keys: Mapping[str, str], label_keys: Mapping[str, str] | None
) -> Contents:
    pixels = {split: _images(files[key]) for split, key in image_keys.items()}
    class_names: list[str] = []
    numbers = {split: np.zeros(len(each), int) for split, each in pixels.items()}
    if label_keys:
        labels = {split: _labels(files[label_keys[split]], len(each)) for split, each in pixels.items()}
        listed = next((_names(files[key]) for key in _CLASS_NAMES if key in files), None)
        class_names, numbers = _number_classes(labels, listed)
    # An empty split is one that is missing.
    splits = {
        split: Examples(numbers[split], functools.partial(mapped.take, each))
        for split, each in pixels.items()
        if len(each)
    }
    return Contents(class_names, splits, has_splits=len(pixels) > 1)


def _keys(files: Mapping[str, Path], kind: set[str], needs_train: bool) -> dict[str, str]:
    """Takes `train_images`, `x_train` and their like. A bare `images` is the training split."""

    def split_of(name: str) -> str | None:
        words = set(re.split(r"[_\W]+", name.lower()))
        return SPLIT_NAMES.get("".join(words - kind) or "train") if words & kind else None

    return by_split(files, split_of, needs_train)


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
    if array.ndim == 4 and not is_image_shape(array.shape[1:]) and array.shape[1] in (1, 3, 4):
        array = array.transpose(0, 2, 3, 1)
    if not is_image_shape(array.shape[1:]):
        raise ValueError(f"{file.stem} has the shape {array.shape}, not (images, height, width, 3)")
    if array.dtype != np.uint8:
        raise ValueError(f"{file.stem} is {array.dtype}; scale it to 0 to 255, and save it as uint8")
    if array.shape[1] * array.shape[2] > MAX_PIXELS:
        raise ValueError(f"the images of {file.stem} are past the limit of {MAX_PIXELS:,} pixels")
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
    first = labels.get("train", max(labels.values(), key=len))
    values = np.unique(np.concatenate([first, *filter(len, labels.values())])).tolist()
    if listed is not None:
        known: Sequence[object] = range(len(listed)) if first.dtype.kind == "i" else listed
        if strangers := [value for value in values if value not in known]:
            raise ValueError(f"the label {shortlist(strangers)} is none of its {len(listed)} class names")
        values = list(known)
    number = {str(value): index for index, value in enumerate(values)}
    numbers = {split: np.array([number[str(y)] for y in each], int) for split, each in labels.items()}
    return listed or list(number), numbers
