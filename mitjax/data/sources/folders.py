"""A folder for each class, with or without folders for the splits above them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mitjax.data import listing
from mitjax.data.source import Contents, Examples, Found, check_classes
from mitjax.data.sources import layout
from mitjax.images.decoding import Decoding
from mitjax.text import shortlist

# For each split, each class's folder with its images.
_Tree = Mapping[str, Mapping[Path, Sequence[Path]]]


def find(root: Path, decoding: Decoding) -> Found:
    """A whole data set, to train on."""
    found = layout.find(root, refuses_doubts=decoding.refuses_doubts)
    tree, ignored = _list(found, decoding.sifts_files), listing.passed_over(root, decoding.sifts_files)
    for split, folder in found.splits.items():
        if not any(tree[split].values()):
            where = "it" if folder == found.root else f"its folder {folder.relative_to(found.root)}"
            raise listing.lack(f"{where} holds no class folders with images, so there are no labels", ignored)
    if empty := [folder.name for folder, files in tree["train"].items() if not files]:
        raise listing.lack(
            f"training has no image of the class {shortlist(empty)}; add some, or remove it", ignored
        )
    if decoding.sifts_files and (
        garbled := [each.name for each in tree["train"] if not listing.is_text(each.name)]
    ):
        raise ValueError(f"the name of the class {shortlist(garbled)} is in an unknown encoding; rename it")

    def read() -> Contents:
        contents = _contents(found, tree)
        check_classes(contents)
        return contents

    return Found([found.root, *_files(tree)], read, [*_warnings(found), *ignored])


def find_part(root: Path, known: Sequence[str]) -> Found:
    """The split on which to evaluate a model with the `known` classes. It may lack some of them."""
    found = layout.find_part(root, known)
    tree, ignored = _list(found, sifts=True), listing.passed_over(root)
    if not (files := _files(tree)):
        unlabelled = "its images lie in no class's folder, so there are no labels"
        raise listing.lack(unlabelled if listing.has_images(root) else "it holds no images", ignored)
    return Found(files, lambda: _contents(found, tree), [*_warnings(found), *ignored])


def _list(found: layout.Layout, sifts: bool) -> _Tree:
    return {
        split: {each: list(listing.images_below(each, sifts)) for each in listing.subfolders(folder, sifts)}
        for split, folder in found.splits.items()
    }


def _files(tree: _Tree) -> list[Path]:
    return [file for classes in tree.values() for files in classes.values() for file in files]


def _warnings(found: layout.Layout) -> list[str]:
    root, strays = found.root, []
    for folder in found.splits.values():
        holders = [each for each in (folder, *folder.parents) if each == folder or root in each.parents]
        strays += [file.relative_to(root) for each in holders for file in listing.images_in(each)]
    ignored = [f"Ignoring images that lie in no class's folder: {shortlist(strays)}."] if strays else []
    return [*found.warnings, *ignored]


def _contents(found: layout.Layout, tree: _Tree) -> Contents:
    filled = (folder for classes in tree.values() for folder, files in classes.items() if files)
    class_names = sorted(set(map(listing.plain_name, filled)))

    def examples(classes: Mapping[Path, Sequence[Path]]) -> Examples:
        numbers = np.searchsorted(class_names, list(map(listing.plain_name, classes)))
        files = [file for each in classes.values() for file in each]
        labels = np.repeat(numbers, list(map(len, classes.values())))
        return Examples(
            labels, files.__getitem__, [file.relative_to(found.root).as_posix() for file in files]
        )

    splits = {split: examples(classes) for split, classes in tree.items() if any(classes.values())}
    return Contents(class_names, splits, has_splits=found.root not in found.splits.values())
