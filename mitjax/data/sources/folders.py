"""A folder for each class, with or without folders for the splits above them."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mitjax import console
from mitjax.data import listing
from mitjax.data.source import Contents, Examples
from mitjax.data.sources import layout
from mitjax.data.sources.user_data import SizeRange, check_classes
from mitjax.images import levels, survey
from mitjax.images import pixels as images
from mitjax.images.decoding import FIRST_VERSION
from mitjax.text import shortlist

_IMAGES_AT_ONCE = 64


def select(root: Path, decoding_version: int) -> list[Path]:
    """The folder where the layout starts, then every image of every class."""
    root, splits, warnings = layout.find(root, as_at_first=decoding_version == FIRST_VERSION)
    files, strays = [], []
    for split, folder in splits.items():
        classes = {each: list(listing.images_below(each)) for each in listing.subfolders(folder)}
        if not any(classes.values()):
            where = "it" if folder == root else f"its folder {folder.relative_to(root)}"
            raise ValueError(f"{where} holds no class folders with images, so there are no labels")
        if split == "train" and (empty := [each.name for each, found in classes.items() if not found]):
            raise ValueError(f"training has no image of the class {shortlist(empty)}; add some, or remove it")
        holders = [each for each in (folder, *folder.parents) if each == folder or root in each.parents]
        strays += [file.relative_to(root) for each in holders for file in listing.images_in(each)]
        files += [file for found in classes.values() for file in found]
    for warning in warnings:
        console.warn(warning)
    if strays:
        console.warn(f"Ignoring images that lie in no class's folder: {shortlist(strays)}.")
    return [root, *files]


def read(selected: Sequence[Path], sizes: SizeRange, decoding_version: int) -> Contents:
    root, *files = selected
    folders = layout.find(root, as_at_first=decoding_version == FIRST_VERSION).splits
    rows, classes = {}, [""] * len(files)
    for split, folder in folders.items():
        depth = len(folder.parts)
        rows[split] = np.flatnonzero([file.parts[:depth] == folder.parts for file in files])
        for row in rows[split]:
            classes[row] = listing.plain_name(Path(files[row].parts[depth]))
    class_names = sorted(set(classes))
    labels = np.searchsorted(class_names, classes)
    check_classes(class_names, labels[rows["train"]])

    names = [file.relative_to(root).as_posix() for file in files]
    headers = images.measure(files, root)
    size = sizes.choose(np.array([headers[row].size for row in rows["train"]]))
    decoding = survey.choose_decoding(headers, decoding_version)

    @functools.lru_cache(1)
    def chunk(number: int) -> list[np.ndarray]:
        part = slice(number * _IMAGES_AT_ONCE, (number + 1) * _IMAGES_AT_ONCE)
        return images.read(files, part, size, root, decoding)

    def examples(rows: np.ndarray) -> Examples:
        return Examples(
            labels[rows],
            lambda index: chunk(rows[index] // _IMAGES_AT_ONCE)[rows[index] % _IMAGES_AT_ONCE],
            [names[row] for row in rows],
            lambda index: files[rows[index]],
        )

    return Contents(
        class_names,
        {split: examples(rows[split]) for split in rows},
        decoding,
        levels.range_warnings([each.level_range for each in headers], names, decoding),
        is_as_at_first=survey.decodes_as_at_first(headers, size, decoding),
    )
