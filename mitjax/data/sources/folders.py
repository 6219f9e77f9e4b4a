"""A folder for each class, with or without folders for the splits above them."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mitjax import console
from mitjax.data import images, listing
from mitjax.data.source import Contents, Examples
from mitjax.data.sources.user_data import SPLIT_NAMES, SizeRange, by_split, check_classes
from mitjax.text import shortlist

_IMAGES_AT_ONCE = 64
_MAX_WRAPPERS = 8


def select(root: Path) -> list[Path]:
    """The folder where the layout starts, then every image of every class."""
    root = _unwrapped(root)
    splits = _split_folders(root)
    if others := [folder.name for folder in _strangers(root, splits)]:
        console.warn(f"Ignoring {shortlist(others)}: beside train, only val and test are read.")
    files = []
    for split, folder in splits.items():
        classes = {each: list(listing.images_below(each)) for each in listing.subfolders(folder)}
        if not any(classes.values()):
            where = "it" if folder == root else f"its folder {folder.name}"
            raise ValueError(f"{where} holds no class folders with images, so there are no labels")
        if split == "train" and (empty := [each.name for each, found in classes.items() if not found]):
            raise ValueError(f"training has no image of the class {shortlist(empty)}; add some, or remove it")
        if strays := [file.relative_to(root) for file in listing.images_in(folder)]:
            console.warn(f"Ignoring images that lie in no class's folder: {shortlist(strays)}.")
        files += [file for found in classes.values() for file in found]
    return [root, *files]


def read(selected: Sequence[Path], sizes: SizeRange) -> Contents:
    root, *files = selected
    folders = _split_folders(root)
    depth = len(folders["train"].parts)
    classes = [listing.plain_name(Path(file.parts[depth])) for file in files]
    class_names = sorted(set(classes))
    labels = np.searchsorted(class_names, classes)
    rows = {
        split: np.flatnonzero([file.parts[depth - 1 : depth] == folder.parts[-1:] for file in files])
        for split, folder in folders.items()
    }
    check_classes(class_names, labels[rows["train"]])
    size = sizes.choose(images.measure(files, root)[rows["train"]])

    @functools.lru_cache(1)
    def chunk(number: int) -> list[np.ndarray]:
        return images.read(files, slice(number * _IMAGES_AT_ONCE, (number + 1) * _IMAGES_AT_ONCE), size, root)

    def examples(rows: np.ndarray) -> Examples:
        return Examples(
            labels[rows],
            lambda index: chunk(rows[index] // _IMAGES_AT_ONCE)[rows[index] % _IMAGES_AT_ONCE],
            [files[row].relative_to(root).as_posix() for row in rows],
        )

    return Contents(class_names, {split: examples(rows[split]) for split in rows})


def _unwrapped(root: Path) -> Path:
    """An archive usually wraps all it holds in one folder."""
    root = root.absolute()
    for _ in range(_MAX_WRAPPERS):
        inner = listing.subfolders(root)
        if len(inner) != 1 or inner[0].name.lower() in SPLIT_NAMES or not listing.subfolders(inner[0]):
            break
        root = inner[0]
    return root


def _split_folders(root: Path) -> dict[str, Path]:
    """`train` may also be a class of vehicles. It is a split where it holds folders in place of images."""
    folders = listing.subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    is_split = any(
        listing.subfolders(each) and (named == folders or not listing.images_in(each)) for each in named
    )
    if not is_split:
        if len(named) > 1 and named == folders:
            raise ValueError(f"its folder {named[0].name} holds no class folders, so there are no labels")
        return {"train": root}
    names = by_split((folder.name for folder in named), lambda name: SPLIT_NAMES[name.lower()])
    splits = {split: root / name for split, name in names.items()}
    if len(splits) == 1 and (others := [folder.name for folder in _strangers(root, splits)]):
        raise ValueError(
            f"{names['train']} looks like a split, and {shortlist(others)} beside it like a class; "
            "name the splits train, val and test, or give that class another name"
        )
    return splits


def _strangers(root: Path, splits: dict[str, Path]) -> list[Path]:
    """The folders with images that lie beside those of the splits."""
    if root in splits.values():
        return []
    others = (folder for folder in listing.subfolders(root) if folder not in splits.values())
    return [folder for folder in others if any(listing.images_below(folder))]
