"""Tells which of a user's folders are splits and which are classes, and refuses where it cannot tell."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from mitjax.data import listing
from mitjax.data.listing import filled_subfolders, has_images
from mitjax.data.source import SPLIT_NAMES, best_split, by_split
from mitjax.text import shortlist

_MAX_WRAPPERS = 8
# The names of folders that only hold things, and so are no classes.
_CONTAINERS = ("images", "image", "imgs", "img", "data", "dataset", "set")
_NO_LABEL = ("unknown", "unlabelled", "unlabeled", "all")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_NAMES)})(?:{'|'.join(_CONTAINERS)})?")
_IF_CLASSES = "If they are classes, move them all into a folder named train"


class Layout(NamedTuple):
    """`splits` gives each split's folder of class folders. Without splits, "train" is the root."""

    root: Path
    splits: dict[str, Path]
    warnings: Sequence[str] = ()


def find(root: Path, *, refuses_doubts: bool) -> Layout:
    """Of a whole data set. Unless it `refuses_doubts`, folders are classes if they are not plainly splits."""
    root = _unwrapped(root)
    folders = listing.subfolders(root)
    bare = list(filter(_has_bare_name, folders))
    named = [each for each in folders if each in bare or _is_named_split(each)]
    if _are_plainly_splits(bare, folders):
        return _with_splits(root, named if refuses_doubts else bare, folders)
    if _are_splits(named, folders) and (len(named) > 1 or refuses_doubts):
        return _with_splits(root, named, folders)
    try:
        warnings = _check_are_classes(folders)
    except ValueError as doubt:
        if refuses_doubts:
            raise
        warnings = [f"This run takes {_listed(folders)} for classes, but {doubt}."]
    return Layout(root, {"train": root}, warnings)


def find_part(root: Path, known: Sequence[str]) -> Layout:
    """Of one split, or of only some classes. The `known` classes tell a class `train` from a split."""
    folder, split = root, None
    for _ in range(_MAX_WRAPPERS):
        folders = filled_subfolders(folder)
        if named := [each for each in folders if _is_labelled_split(each, known)]:
            split = best_split([split_of(each.name) for each in named])
            folder, *rivals = (each for each in named if split_of(each.name) == split)
            # Beside a test split, a stray folder is harmless unless it is a class.
            strays = [each for each in folders if not split_of(each.name)]
            rivals += [each for each in strays if split == "train" or listing.plain_name(each) in known]
            if rivals:
                raise ValueError(f"both {folder.name} and {rivals[0].name} may be meant; give one of them")
        elif (
            len(folders) == 1
            and listing.plain_name(folders[0]) not in known
            and filled_subfolders(folders[0])
        ):
            folder = folders[0]
        else:
            break
    return Layout(root, {split: folder}) if split else Layout(folder, {"train": folder})


def _is_labelled_split(folder: Path, known: Sequence[str]) -> bool:
    if not split_of(folder.name):
        return False
    inner = list(map(listing.plain_name, filled_subfolders(_class_parent(folder, known))))
    return bool(set(inner).intersection(known) if listing.plain_name(folder) in known else inner)


def split_of(name: str) -> str | None:
    """The one split that a word of the name stands for, as in `seg_train`, `TestSet` or `valid2017`."""
    words = [word.lower() for word in (name, *_WORD.findall(name))]
    splits = {SPLIT_NAMES[match[1]] for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    return splits.pop() if len(splits) == 1 else None


def _name_several_splits(names: Iterable[str]) -> bool:
    """Whether the names stand for training and for another split."""
    return {"train"} < {split for name in names if (split := split_of(name))}


def _unwrapped(root: Path) -> Path:
    """An archive usually wraps all it holds in one folder."""
    root = root.absolute()
    for _ in range(_MAX_WRAPPERS):
        folders = listing.subfolders(root)
        if len(folders) != 1 or not (inner := listing.subfolders(folders[0])):
            break
        # A lone `train` is a split, unless it holds the splits.
        if _has_bare_name(folders[0]) and not _are_splits_of_classes(inner):
            break
        root = folders[0]
    return root


def _are_plainly_splits(bare: list[Path], folders: list[Path]) -> bool:
    """`train` may also be a class of vehicles. It is a split where it holds folders in place of images."""
    if bare == folders:
        return len(bare) > 1 or any(map(listing.subfolders, bare))
    return any(listing.subfolders(each) and not listing.images_in(each) for each in bare)


def _are_splits(named: list[Path], folders: list[Path]) -> bool:
    """`bullet train` and `test tube` are classes. Splits hold classes, or differ only in the split's word."""
    if any(_is_training_split(each, folders) for each in named):
        return True
    if len(folders) > len(named) == 2 and all(map(_has_bare_name, named)):
        return False  # As in bus, test and train.
    return any(
        _name_several_splits(each.name for each in named if _other_words(each) == words)
        for words in map(_other_words, named)
    )


def _is_training_split(folder: Path, folders: list[Path]) -> bool:
    """`steam_train/{old,new}` is a class where others have folders of their own, as `car/{suv,van}` has."""
    if split_of(folder.name) != "train" or len(classes := _nested_names(folder)) < 2:
        return False
    return not _other_words(folder) or not any(
        len(names) > 1 and names.isdisjoint(classes) for names in map(_nested_names, folders)
    )


def _other_words(folder: Path) -> list[str]:
    words = map(str.lower, _WORD.findall(folder.name))
    return [word for word in words if word not in _CONTAINERS and not _SPLIT_WORD.fullmatch(word)]


def _with_splits(root: Path, named: list[Path], folders: list[Path]) -> Layout:
    training = [each for each in named if split_of(each.name) == "train"]
    train = _class_parent(_one_for_each_split(training or named)["train"])
    if _are_splits_of_classes(inner := listing.subfolders(train)):
        raise ValueError(
            f"{train.name} holds the further splits {_listed(inner)}; put the splits side by side"
        )
    classes = [listing.plain_name(each) for each in listing.subfolders(train)]
    parents = {each: train if each in training else _class_parent(each, classes) for each in named}
    unlabelled = [each for each in named if each not in training and not filled_subfolders(parents[each])]
    chosen = _one_for_each_split([each for each in named if each not in unlabelled])

    known = [*chosen.values(), *unlabelled]
    strangers = [each for each in folders if each not in known and has_images(each)]
    if strangers and len(known) == 1:
        raise ValueError(
            f"{known[0].name} looks like a split, and {_listed(strangers)} beside it like a class. "
            f"Name the splits train, val and test, and move anything else away. {_IF_CLASSES}"
        )
    reasons = {
        "it is unlabelled, with no folder for each class": unlabelled,
        "beside train, only val and test are read": strangers,
    }
    warnings = [f"Ignoring {_listed(ignored)}: {reason}." for reason, ignored in reasons.items() if ignored]
    return Layout(root, {split: parents[folder] for split, folder in chosen.items()}, warnings)


def _one_for_each_split(folders: list[Path]) -> dict[str, Path]:
    """A bare name wins, so that `train_extra` does not compete with `train`."""
    taken = {split_of(each.name) for each in folders if _has_bare_name(each)}
    rivals = {each.name: each for each in folders if _has_bare_name(each) or split_of(each.name) not in taken}
    return {split: rivals[name] for split, name in by_split(rivals, split_of).items()}


def _check_are_classes(folders: list[Path]) -> list[str]:
    """Refuses folders that may be splits under other names. Warns of those that merely could be."""
    for folder in folders:
        if _are_splits_of_classes(inner := list(filter(_is_named_split, listing.subfolders(folder)))):
            raise ValueError(
                f"its folder {folder.name} holds the splits {_listed(inner)}, and so is no class; "
                "point data.path at that folder"
            )
    nested = {folder: _nested_names(folder) for folder in folders}
    # Splits show by holding the same folders: those of the classes. In cat/train and dog/train they do not.
    groups = {folder: names for folder, names in nested.items() if not all(map(split_of, names))}
    counts = collections.Counter(name for names in groups.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1}
    alike = [folder for folder, names in groups.items() if names & shared]
    if len(shared) > 1 or (shared in groups.values() and any(len(groups[each]) > 1 for each in alike)):
        raise ValueError(
            f"its folders {_listed(alike)} hold the same folders ({shortlist(sorted(shared), 4)}), so they "
            f"may be splits or classes. If they are splits, name them train, val and test. {_IF_CLASSES}"
        )
    if merged := [folder for folder, names in nested.items() if len(names) > 1]:
        if tests := [each for each in folders if split_of(each.name) == "test" and not _other_words(each)]:
            raise ValueError(
                f"{tests[0].name} looks like a split, and {_listed(merged)} like one that holds classes. "
                f"If they are splits, name them train, val and test. {_IF_CLASSES}"
            )
        return [
            f"Reading each of {_listed(merged)} as one class, with all of its folders "
            f"({shortlist(sorted(nested[merged[0]]), 4)}). Splits are read only as SPLIT/CLASS/IMAGE, where "
            "SPLIT is train, val or test."
        ]
    doubtful = folders if all(map(_is_named_split, folders)) else filter(_has_bare_name, folders)
    if _name_several_splits(each.name for each in doubtful):
        return [f"Reading {_listed(folders)} as classes, since none holds a folder for each class."]
    return []


def _class_parent(folder: Path, classes: Sequence[str] = ()) -> Path:
    """Looks through doubled folders, such as `train/train` or `train/images`, but not through a class."""
    split = split_of(folder.name)
    for _ in range(_MAX_WRAPPERS):
        inner = filled_subfolders(folder)
        if len(inner) != 1 or (name := listing.plain_name(inner[0])) in classes:
            break
        is_double = inner[0].name == folder.name or (split is not None and split_of(name) == split)
        if not is_double and name.lower() not in (*_CONTAINERS, *_NO_LABEL):
            break
        folder = inner[0]
    return folder


def _nested_names(folder: Path) -> set[str]:
    """The names of its folders with images, or none if most of its images lie beside those folders."""
    parent = _class_parent(folder)
    inner = filled_subfolders(parent)
    loose = len(listing.images_in(parent)) if inner else 0
    if loose and 2 * loose >= len(list(listing.images_below(parent))):
        return set()
    return {listing.plain_name(each).lower() for each in inner}


def _are_splits_of_classes(folders: list[Path]) -> bool:
    return _name_several_splits(each.name for each in folders) and all(
        _is_named_split(each) and (split_of(each.name) != "train" or len(_nested_names(each)) > 1)
        for each in filter(has_images, folders)
    )


def _has_bare_name(folder: Path) -> bool:
    return folder.name.lower() in SPLIT_NAMES


def _is_named_split(folder: Path) -> bool:
    return split_of(folder.name) is not None and has_images(folder)


def _listed(folders: list[Path]) -> str:
    return shortlist([folder.name for folder in folders], 4)
