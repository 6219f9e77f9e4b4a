"""Unpacks zip and tar archives, known by their content."""

import contextlib
import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

_DAMAGE = (EOFError, KeyError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_ZIP_SIGNATURE = b"PK"
_HAS_UTF8_NAME = 0x800


def unpack(archive: Path, folder: Path) -> None:
    """Raises `ValueError` if the archive is damaged, too large for the disk, or reaches out of `folder`."""
    with archive.open("rb") as file:
        is_zip = file.read(2) == _ZIP_SIGNATURE and not tarfile.is_tarfile(archive)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (_unzip if is_zip else _untar)(archive, folder)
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


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            # Many tools write UTF-8 names without the flag that says so.
            if not member.flag_bits & _HAS_UTF8_NAME:
                with contextlib.suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = _checked_name(member.filename, member.file_size, folder)
            zipped.extract(member, folder)


def _untar(archive: Path, folder: Path) -> None:
    def safe(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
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
