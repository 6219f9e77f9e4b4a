"""Finds the images in a user's folders, and names what it passes over.

Runs of the first two decodings knew fewer formats and system folders. Without `sifts`, a folder is listed as
it was for them, so that they find their data again.
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from mitjax.images import pictures
from mitjax.text import shortlist


def _suffixes(*groups: str) -> frozenset[str]:
    return frozenset(f".{suffix}" for group in groups for suffix in group.split())


# A file with one of these is meant as an image, and stops the work if it cannot be read.
_FIRST_SUFFIXES = _suffixes(
    "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm avif jp2",
    "heic heif jxl dng cr2 cr3 nef arw dcm",
)
_SUFFIXES = _FIRST_SUFFIXES | _suffixes(
    "jif pjpeg mpo apng j2k jpf jpx hif heics heifs jxr wdp hdp tga exr dicom",
    "3fr crw dcr erf fff gpr iiq k25 kdc mef mos mrw nrw orf pef raf raw rw2 rwl sr2 srf srw x3f",
)
# How such a file starts, whatever its name: JPEG, PNG, TIFF, WebP, the HEIF family, JPEG XL, raw and DICOM.
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(?:hei|hev|mif|msf|avi[fs]|crx)"
    rb"|\xff\x0a|....JXL |FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|FOVb|.{128}DICM",
    re.DOTALL,
)
# Notes, annotations and what programs keep for themselves. Nobody takes these for images.
_NOTE_SUFFIXES = _suffixes(
    "txt md rst csv tsv parquet json jsonl xml yaml yml toml cfg ini log html htm py ipynb sh",
    "db xmp aae pp3 dop md5 sha1 sha256 identifier",
)
_NOTE_NAMES = re.compile(r"readme|licen[cs]e|copying|icon\r", re.IGNORECASE)
_FIRST_SYSTEM_FOLDERS = re.compile(r"__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found")
# By name, since `#1`, `$5`, `@home`, `recycle` and `trash` may well be classes.
_SYSTEM_FOLDERS = re.compile(
    r"__MACOSX|__pycache__|lost\+found|LOST\.DIR|FOUND\.\d{3}|(?-i:RECYCLER)|[#@$]recycle([. _]?bin)?"
    r"|Recycle[. ]Bin|System Volume Information|DfsrPrivate|Config\.Msi|WindowsImageBackup"
    r"|Network (Trash Folder|Recycle Bin( \d+)?)|Temporary Items|The(VolumeSettings|FindByContent)Folder"
    r"|[#@~](Recently-)?snapsh(ots?|table)|@GMT-.*|@(eaDir|tmp|share(bin|snap)|Syno.*|Transcode|_*thumb)"
    r"|\$(Extend|RmMetadata)|_gsdata_|_vti_cnf|SyncArchive|__history",
    re.IGNORECASE,
)


def plain_name(path: Path) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", path.name)


def is_text(name: str) -> bool:
    """Python keeps the bytes of a name that is not UTF-8 as lone surrogates."""
    return re.search("[\udc80-\udcff]", name) is None


def subfolders(folder: Path, sifts: bool = True) -> list[Path]:
    return _visible(folder, sifts, are_folders=True)


def filled_subfolders(folder: Path) -> list[Path]:
    return list(filter(has_images, subfolders(folder)))


def has_images(folder: Path) -> bool:
    return any(images_below(folder))


def images_in(folder: Path, sifts: bool = True) -> list[Path]:
    return [path for path in _visible(folder, sifts, are_folders=False) if is_image(path, sifts)]


def images_below(folder: Path, sifts: bool = True) -> Iterator[Path]:
    """At any depth, in the same order on every system."""
    for each in _folders_from(folder, sifts):
        yield from images_in(each, sifts)


def is_image(path: Path, sifts: bool = True) -> bool:
    """Whether it is meant as one. It may still be damaged, or of a format that cannot be read."""
    if path.suffix.lower() in (_SUFFIXES if sifts else _FIRST_SUFFIXES):
        return path.is_file() or not path.exists()  # A broken link is reported; a pipe would never end.
    if not path.is_file() or (sifts and path.suffix.lower() == ".thm"):  # That is a video's thumbnail.
        return False
    # Downloads often come without a suffix.
    try:
        with path.open("rb") as file:
            if sifts and _IMAGE_START.match(file.read(132)):
                return True
        with pictures.leniently(), pictures.opened(path):
            return True
    except Exception:  # Pillow reports what is no image with many types.
        return False


def is_clutter(name: Path) -> bool:
    """Whether a file of this relative path is surely not data."""
    is_note = name.suffix.lower() in _NOTE_SUFFIXES or _NOTE_NAMES.fullmatch(name.name) is not None
    return is_note or any(_is_hidden(part, sifts=True) for part in name.parts)


def passed_over(root: Path, sifts: bool = True) -> list[str]:
    """Warnings that name all below `root` that may be data, and that `images_below` leaves out."""
    others, hidden = list[Path](), list[Path]()
    for folder in _folders_from(root, sifts):
        for name in sorted(os.listdir(folder)):  # noqa: PTH208 (most names need no Path)
            if _is_hidden(name, sifts):
                hidden += filter(_hides_images, [folder / name])
            elif name[name.rfind(".") :].lower() not in _FIRST_SUFFIXES:
                path = folder / name
                if not (path.is_dir() or is_clutter(Path(name)) or is_image(path, sifts)):
                    others.append(path)
    kinds = {
        "files that are no images, such as videos, archives, empty files or broken links": others,
        "images that are hidden, or lie in a system's own folder": hidden,
    }
    return [
        f"Ignoring {kind}: {shortlist([path.relative_to(root).as_posix() for path in paths])}."
        for kind, paths in kinds.items()
        if paths
    ]


def lack(problem: str, ignored: Sequence[str]) -> ValueError:
    """The error for missing images. What was `passed_over` may be what the user took for them."""
    return ValueError(".\n".join(text.removesuffix(".") for text in (problem, *ignored)))


def _hides_images(path: Path) -> bool:
    """By names alone. macOS keeps a file's metadata in `._NAME`. `.NAME.icloud` stands for one in iCloud."""
    names = (name for _, _, files in os.walk(path) for name in files) if path.is_dir() else [path.name]
    return any(
        Path(name.removesuffix(".icloud")).suffix.lower() in _SUFFIXES and not name.startswith("._")
        for name in names
    )


def _folders_from(folder: Path, sifts: bool, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """It and all below it. Follows links, but not in circles."""
    if (real := folder.resolve()) not in above:
        yield folder
        for subfolder in subfolders(folder, sifts):
            yield from _folders_from(subfolder, sifts, above | {real})


def _visible(folder: Path, sifts: bool, *, are_folders: bool) -> list[Path]:
    # Most entries tell their kind without a call to the disk. `Path` copes with a circular link.
    with os.scandir(folder) as entries:
        names = [
            each.name
            for each in entries
            if (Path(each).is_dir() if each.is_symlink() else each.is_dir()) == are_folders
        ]
    paths = (folder / name for name in names if not _is_hidden(name, sifts))
    return sorted(paths, key=lambda path: (plain_name(path), path.name))


def _is_hidden(name: str, sifts: bool) -> bool:
    system_folders = _SYSTEM_FOLDERS if sifts else _FIRST_SYSTEM_FOLDERS
    return name.startswith(".") or system_folders.fullmatch(name) is not None
