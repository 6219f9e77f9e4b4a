"""The files that a table's names stand for. A name may lack its suffix, or come from another machine."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from mitjax import console
from mitjax.data import listing
from mitjax.data.sources.layout import split_of
from mitjax.errors import UserError
from mitjax.text import shortlist

_TRIED_NAMES = 50

# A path from either kind of system, as its parts. If it is absolute, the first is "/".
_Parts = tuple[str, ...]
_Index = Mapping[str, list[Path]]


class Finder:
    """Looks in `folder`. If the files are not there, they may be in one below it, or in one of `others`."""

    def __init__(self, folder: Path, others: Sequence[Path]) -> None:
        self._folder, self._others = folder, others
        self._entries = functools.cache(_entries)

    def matches(self, names: Sequence[str], split: str | None) -> list[list[Path]]:
        """The files that each name may mean. All are sought in one place, so none is taken for a namesake."""
        paths = list(map(_parts, names))
        folder, skipped = self._place([path for path in paths if path], split)
        return [self._files(folder, path[skipped:]) for path in paths]

    def warnings(self, listed: Sequence[Path]) -> list[str]:
        """Names the images that lie beside the listed ones."""
        known, folders = set(listed), sorted({file.parent for file in listed})
        unlisted = [
            file.name for folder in folders for file in listing.images_in(folder) if file not in known
        ]
        return [f"Ignoring images that no row in use lists: {shortlist(unlisted, 4)}."] if unlisted else []

    def _place(self, paths: Sequence[_Parts], split: str | None) -> tuple[Path, int]:
        """The folder, and how many parts at the start of each path it stands for."""
        tried = paths[:: len(paths) // _TRIED_NAMES + 1]

        def holds_some(folder: Path, skipped: int = 0) -> bool:
            return any(self._files(folder, path[skipped:]) for path in tried)

        # Absolute paths may be those of the machine on which the table was made.
        shared = os.path.commonprefix([path[:-1] for path in paths])  # noqa: RUF071 (these are parts)
        for skipped in range(len(shared) + 1 if "/" in shared[:1] else 1):
            if holds_some(self._folder, skipped):
                return self._folder, skipped

        # Kaggle puts train.csv beside train/ and test/, whose files may have the same names.
        below = _subfolders(self._folder)
        below += [inner for each in below for inner in _subfolders(each) if inner.name == each.name]
        candidates = {each.resolve(): each for each in (*self._others, *below)}.values()
        tiers = [(split,), (None, "train" if split == "val" else None)] if split else [(None, "train")]
        for splits in tiers:
            found = [each for each in candidates if split_of(each.name) in splits and holds_some(each)]
            if len(found) > 1:
                raise UserError(
                    f"The table's files may be those in any of {shortlist(found)}. Put the folder into the "
                    "table's paths, or train with --config.data.image_folder=FOLDER."
                )
            if found:
                console.status(f"The table's files are read from {found[0]}.")
                return found[0], 0
        return self._folder, 0

    def _files(self, folder: Path, path: _Parts) -> list[Path]:
        for part in path[:-1]:
            if part in ("/", ".."):
                folder = (folder / part).resolve()
            else:
                folder = next(iter(self._look_up(folder, part, Path.is_dir)), folder / part)
        return self._look_up(folder, path[-1], Path.is_file) if path else []

    def _look_up(self, folder: Path, name: str, is_of_kind: Callable[[Path], bool]) -> list[Path]:
        by_name, by_stem, loosely = self._entries(folder)
        for found in (by_name.get(name), by_stem.get(name), loosely.get(name.casefold())):
            if fitting := list(filter(is_of_kind, found or ())):
                return fitting
        return []


def _parts(name: str) -> _Parts:
    path = PureWindowsPath(name.replace("\0", "?"))
    return ("/", *path.parts[1:]) if path.root else path.parts


def _subfolders(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # One that may not be read holds nothing of use.
        return listing.subfolders(folder)
    return []


def _entries(folder: Path) -> tuple[_Index, _Index, _Index]:
    """By name, and by an image's stem. Then as Windows and spreadsheets leave both: any case, 007 as 7."""
    by_name, by_stem, loosely = (collections.defaultdict[str, list[Path]](list) for _ in range(3))
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for path in sorted(folder.iterdir()):
            keys = [name := listing.plain_name(path)]
            by_name[name].append(path)
            if path.suffix and listing.is_image(path):
                keys.append(stem := Path(name).stem)
                by_stem[stem].append(path)
            for key in {*keys, re.sub(r"^0+(?=\d+$)", "", keys[-1])}:
                loosely[key.casefold()].append(path)
    return by_name, by_stem, loosely
