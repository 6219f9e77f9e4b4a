"""What a run's `logits.npz`, or a file from `evaluate --save`, says about where its scores came from."""

import contextlib
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mitjax.predictions.file_types import FileOrArrays, as_path, is_path

_OF_RUN, _OF_EVALUATION, _WARNINGS = "mitjax_run", "mitjax_fingerprint", "mitjax_warnings"


class Provenance(NamedTuple):
    """Empty for any other file.

    Attributes:
        origin: The fingerprint of the run or the ensemble.
        warnings: What is known against the validation rows.
        is_evaluation: Whether the test rows are a set that was evaluated. The validation rows are the run's.
    """

    origin: str | None = None
    warnings: Sequence[str] = ()
    is_evaluation: bool = False

    def to_arrays(self) -> dict[str, Any]:
        key = _OF_EVALUATION if self.is_evaluation else _OF_RUN
        return {key: self.origin, _WARNINGS: np.array(self.warnings, str) if self.warnings else None}


def provenance_of(source: FileOrArrays) -> Provenance:
    if isinstance(source, Mapping):
        origin = source.get(_OF_EVALUATION, source.get(_OF_RUN))
        warnings = [str(text) for text in np.ravel(source.get(_WARNINGS, []))]
        return Provenance(None if origin is None else str(origin), warnings, _OF_EVALUATION in source)
    # Reading the scores will say what is wrong with such a file.
    with contextlib.suppress(OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        if is_path(source) and _is_file(path := as_path(source)):
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                return provenance_of(arrays)
    return Provenance()


def _is_file(path: Any) -> bool:
    """A pipe can be read only once. Those of a bucket are all files."""
    return path.is_file() if hasattr(path, "is_file") else True
