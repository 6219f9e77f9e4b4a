"""Finds the images in a user's folders, and passes over what systems and programs leave beside them."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mitjax.images import pictures

# A file with one of these is meant as an image, and is reported if it cannot be read.
_SUFFIXES = frozenset(
    f".{suffix}"
    for group in (
        "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm avif jp2",
        "heic heif jxl dng cr2 cr3 nef arw dcm",
    )
    for suffix in group.split()
)
_CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})


def plain_name(path: Path) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", path.name)


def subfolders(folder: Path) -> list[Path]:
    return _visible(folder, are_folders=True)


def filled_subfolders(folder: Path) -> list[Path]:
    return list(filter(has_images, subfolders(folder)))


def has_images(folder: Path) -> bool:
    return any(images_below(folder))


def images_in(folder: Path) -> list[Path]:
    return [path for path in _visible(folder, are_folders=False) if is_image(path)]


def images_below(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """At any depth, in the same order on every system. Follows links, but not in circles."""
    if (real := folder.resolve()) not in _above:
        yield from images_in(folder)
        for subfolder in subfolders(folder):
            yield from images_below(subfolder, _above | {real})


def _visible(folder: Path, *, are_folders: bool) -> list[Path]:
    # Most entries tell their kind without a call to the disk. `Path` copes with a circular link.
    with os.scandir(folder) as entries:
        names = [
            each.name
            for each in entries
            if (Path(each).is_dir() if each.is_symlink() else each.is_dir()) == are_folders
        ]
    paths = (folder / name for name in names if not name.startswith(".") and name not in _CLUTTER)
    return sorted(paths, key=lambda path: (plain_name(path), path.name))


def is_image(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return path.is_file() or not path.exists()  # A broken link is reported; a pipe would never end.
    if not path.is_file():
        return False
    # Downloads often come without a suffix.
    try:
        with pictures.leniently(), pictures.opened(path):
            return True
    except Exception:  # Pillow reports what is no image with many types.
        return False
