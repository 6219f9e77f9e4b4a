"""Unpacks zip and tar archives, known by their content."""

import lzma
import shutil
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from mitjax.data import listing

_DAMAGE = (EOFError, KeyError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_ZIP_SIGNATURE = b"PK"
_HAS_UTF8_NAME, _UNICODE_PATH = 0x800, 0x7075


def unpack(archive: Path, folder: Path, sifts: bool = True) -> None:
    """Raises `ValueError` if the archive is damaged, too large for the disk, or reaches out of `folder`.

    If it `sifts`, names must be in Unicode, since nothing says which code page another name is in.
    """
    with archive.open("rb") as file:
        is_zip = file.read(2) == _ZIP_SIGNATURE and not tarfile.is_tarfile(archive)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (_unzip if is_zip else _untar)(archive, folder, sifts)
    except tarfile.FilterError as error:
        raise ValueError(f"a member is no plain file, or points outside its folder ({error})") from error
    except _DAMAGE as error:
        reason = str(error).splitlines()[0].rstrip(":") if str(error) else type(error).__name__
        raise ValueError(f"it is truncated, damaged or not a zip or tar archive ({reason})") from error
    except (NotImplementedError, RuntimeError) as error:
        raise ValueError(
            f"it is encrypted, or packed in a way that Python cannot unpack ({error})"
        ) from error
    shutil.rmtree(folder / "__MACOSX", ignore_errors=True)


def _unzip(archive: Path, folder: Path, sifts: bool) -> None:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            if not member.flag_bits & _HAS_UTF8_NAME:
                # Many tools write UTF-8 names without the flag that says so.
                raw = (sifts and _second_name(member)) or member.orig_filename.encode("cp437")
                name = raw.decode(errors="surrogateescape")
                if sifts:
                    _check_encoding(name)
                member.filename = name if listing.is_text(name) else member.filename
            member.filename = _checked_name(member.filename, member.file_size, folder)
            zipped.extract(member, folder)


def _second_name(member: zipfile.ZipInfo) -> bytes | None:
    """WinRAR and others add the name in UTF-8 as an extra field, which Python reads only from 3.12 on."""
    extra = member.extra
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        if kind == _UNICODE_PATH:
            return extra[9 : 4 + size]  # After a version and a checksum.
        extra = extra[4 + size :]
    return None


def _check_encoding(name: str) -> None:
    if not listing.is_text(name) and not listing.is_clutter(Path(name.replace("\\", "/"))):
        shown = name.encode(errors="surrogateescape").decode(errors="replace")
        raise ValueError(
            f"its names are in an unknown encoding, as in {shown!r}; unpack the archive first, with a "
            "program that shows them rightly, and give the folder"
        )


def _untar(archive: Path, folder: Path, sifts: bool) -> None:
    def safe(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
        if sifts:
            _check_encoding(member.name)
        name = _checked_name(member.name, member.size, folder)
        return tarfile.data_filter(member.replace(name=name, deep=False), path)

    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter=safe)
        # tarfile takes a cut between members for the end, and leaves the compression's checksum unread.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("no end marker")
        while tar.fileobj.read(1 << 20):
            pass


def _checked_name(name: str, size: int, folder: Path) -> str:
    """Refuses a name that Python would silently move into the folder, where it might pass for a class."""
    if PureWindowsPath(name).root or ".." in PureWindowsPath(name).parts:
        raise ValueError(f"its member {name!r} points outside the archive's folder")
    if size > shutil.disk_usage(folder).free:
        raise ValueError(f"its member {name!r} needs {size:,} bytes, more than data.cache_dir has free")
    return name.replace("\\", "/")  # Some Windows tools write backslashes.
