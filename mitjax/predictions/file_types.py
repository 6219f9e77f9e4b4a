"""Opens arrays and files as sheets. A file is known by its content, not by its name."""

import contextlib
import functools
import math
import os
import pathlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, cast

import ml_dtypes
import numpy as np
from etils import epath
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from mitjax.buckets import bucket_path
from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.predictions.sheet import Column, Headings, Pickled, Sheet, check_size

FileOrArrays = str | os.PathLike[str] | Mapping[str, Any] | ArrayLike

_PICKLE = (
    "It holds a pickle, which can run code and is never loaded. Save plain arrays instead: "
    'np.savez("predictions.npz", logits=logits, labels=labels). NumPy pickles dicts, ragged rows and text '
    "from pandas; use .astype(str) for that. In PyTorch, call .cpu().numpy() on each tensor first."
)
_REFUSED = {
    (b"\x1f\x8b", b"\xfd7zXZ", b"BZh9"): "It is compressed. Unpack it first.",
    (b"\x89HDF",): "It is an HDF5 file. Save it as .npz.",
    (b"\xd0\xcf\x11\xe0",): "It is an Excel workbook. Save it as CSV.",
    (b"{", b"[[", b"[{"): "It is JSON. Save it as CSV or .npz.",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(dp0", b"(lp0", b"cnumpy", b"}q", b"]q"): _PICKLE,
}
_DAMAGED = "It is truncated or damaged ({}). Save or copy it again."
_DAMAGE = (ValueError, EOFError, TypeError, SyntaxError, RuntimeError, tokenize.TokenError, zlib.error)


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_frame(source: object) -> bool:
    """A data frame whose columns have names. One with numbered columns is an array."""
    return any(isinstance(name, str) for name in getattr(source, "columns", ()))


def as_path(source: FileOrArrays) -> pathlib.Path | epath.Path:
    name = str(source)
    if name.startswith("gs://"):
        return bucket_path(name)
    if "://" in name or "\0" in name or not name:
        raise UserError(f"{name!r} is neither a local path nor a gs:// one. Give the path of a saved file.")
    return user_path(name)


def open_sheet(source: FileOrArrays, headings: Headings, files: contextlib.ExitStack) -> Sheet:
    """The file stays open until `files` closes."""
    source = source._asdict() if hasattr(source, "_asdict") else source  # as Trainer.predict returns
    if isinstance(source, Mapping):
        return Sheet([Column(str(name), functools.partial(_plain, each)) for name, each in source.items()])
    if is_frame(source):
        from mitjax.predictions import tables

        with _noticing_damage("Its columns cannot be read ({}). Give each one name and one type."):
            return tables.read_frame(source)
    if not is_path(source):
        return Sheet([Column("", lambda: _plain(source))], has_names=False)
    file = files.enter_context(cast(IO[bytes], as_path(source).open("rb")))
    if not file.seekable():
        raise UserError("It is a pipe, which cannot be read twice. Save it to a file first.")
    magic = file.read(8)
    file.seek(0)
    for starts, refusal in _REFUSED.items():
        if magic.startswith(starts):
            raise UserError(refusal)
    if magic.startswith(b"\x93NUM"):
        return open_sheet(_read_npy(file), headings, files)
    if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_npz(file)
    from mitjax.predictions import tables  # Only tables need their libraries.

    with _noticing_damage():
        return tables.read_parquet(file) if magic.startswith(b"PAR1") else tables.read_text(file, headings)


def _read_npy(file: IO[bytes]) -> np.ndarray:
    """The array, once its header has shown that it is of plain values and within the limit."""
    with _noticing_damage():
        is_first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise Pickled(_PICKLE)
        check_size(shape[0] if shape else 1, math.prod(shape), math.prod(shape) * dtype.itemsize)
        file.seek(0)
        return _plain(np.load(file, allow_pickle=False))


def _read_npz(file: IO[bytes]) -> Sheet:
    def read(member: str) -> np.ndarray:
        with _noticing_damage(), archive.open(member) as stream:
            return _read_npy(stream)

    with _noticing_damage():
        archive = zipfile.ZipFile(file)
    if any(member.endswith(".pkl") for member in archive.namelist()):
        raise UserError(_PICKLE)
    if not (members := [member for member in archive.namelist() if member.endswith(".npy")]):
        raise UserError("It is a spreadsheet or an archive without NumPy arrays. Save a CSV or .npz file.")
    return Sheet([Column(each.removesuffix(".npy"), functools.partial(read, each)) for each in members])


def _plain(values: Any) -> np.ndarray:
    array = checks.as_array(values, "arrays")
    # NumPy saves bfloat16 as two bytes without a type.
    array = array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array
    array = checks.as_numbers(array, "values") if array.dtype.kind == "V" else array
    return array[:, 0] if array.ndim == 3 and array.shape[1] == 1 else array  # batches of one, stacked


@contextlib.contextmanager
def _noticing_damage(message: str = _DAMAGED) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile) as error:
        raise UserError(message.format(str(error)[:200])) from error
