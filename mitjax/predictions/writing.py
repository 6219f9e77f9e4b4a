"""Temporary: goes when its users have switched."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from mitjax.files import atomically
from mitjax.outputs import Output
from mitjax.predictions.score_files import PROBABILITY_SUFFIXES, _write_npz, write_probabilities  # noqa: F401

_ORIGIN = "mitjax_fingerprint"
Rows = tuple[np.ndarray, np.ndarray | None, Sequence[str] | None]


def save_probabilities(path: Path, *parts: Any) -> None:
    write_probabilities(Output(path, path), *parts)


def save_logits(path: Path, classes: Sequence[str], splits: Mapping[str, Rows], origin: str) -> None:
    with atomically(path) as partial, partial.open("wb") as file:
        write_logits(file, classes, splits, origin)


def write_logits(
    file: IO[bytes], classes: Sequence[str], splits: Mapping[str, Rows], origin: str | None = None
) -> None:
    """The form of a run's logits.npz. `origin` is the fingerprint of the model that gave them."""
    arrays: dict[str, Any] = {_ORIGIN: origin}
    for split, (logits, labels, ids) in splits.items():
        arrays |= {f"{split}_logits": logits, f"{split}_labels": labels, f"{split}_ids": ids}
    _write_npz(file, classes, None, **arrays)


def origin_of_logits(path: Path) -> str | None:
    """What `save_logits` was given, if it wrote that file."""
    if not zipfile.is_zipfile(path):
        return None
    with np.load(path) as arrays:
        return str(arrays[_ORIGIN]) if _ORIGIN in arrays else None
