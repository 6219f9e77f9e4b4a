"""Predictions in `.npy` and `.npz` files, or in a mapping of arrays."""

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from mitjax.calibration import checks
from mitjax.errors import UserError
from mitjax.formats import names
from mitjax.formats.raw import LOGITS, Hints, RawSplit, check_size
from mitjax.text import shortlist

PICKLE_REFUSAL = (
    "It holds a pickle, which can run code and is never loaded. Save plain arrays instead: "
    'np.savez("predictions.npz", logits=logits, labels=labels).'
)

_DAMAGE = (ValueError, EOFError, TypeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class _Pickled(UserError):
    pass


def read_npy(file: IO[bytes]) -> np.ndarray:
    """The array, once its header has shown that it is of plain values and within the limit."""
    try:
        version = npy.read_magic(file)
        shape, _, dtype = (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            raise _Pickled(f"{PICKLE_REFUSAL} NumPy pickles dicts, ragged rows and text from pandas.")
        check_size(shape[0] if shape else 1, math.prod(shape), math.prod(shape) * dtype.itemsize)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
    except UserError:
        raise
    except _DAMAGE as error:
        raise _damaged(error) from error


class Archive(Mapping[str, np.ndarray]):
    """An `.npz` file that reads only the arrays that are asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except (*_DAMAGE, NotImplementedError) as error:
            raise _damaged(error) from error
        members = self._zip.namelist()
        if any(member.endswith(".pkl") for member in members):
            raise UserError(f"{PICKLE_REFUSAL} In PyTorch, call .cpu().numpy() on each tensor first.")
        self._members = {member.removesuffix(".npy"): member for member in members if member.endswith(".npy")}
        if not self._members:
            raise UserError(
                "It is a spreadsheet or an archive without NumPy arrays. Save a CSV or .npz file."
            )

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            with self._zip.open(self._members[name]) as file:
                return read_npy(file)
        except (zipfile.BadZipFile, UnicodeError, RuntimeError) as error:
            raise _damaged(error) from error

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def read_splits(arrays: Mapping[str, Any], hints: Hints) -> dict[str, RawSplit]:
    """The splits under `"test"`, `"val"` and, for names without either, `""`."""
    splits = {}
    for split, members in _by_split(arrays).items():
        if raw := _read_split(arrays, members, hints):
            splits[split] = raw
        elif split and names.LABELS.intersection(members):
            raise UserError(
                f"It has {split} labels but no `{split}_logits` or `{split}_probabilities`. Add them."
            )
    if not splits and len(arrays) == 1 and names.key(only := next(iter(arrays))) not in names.LABELS:
        splits[""] = RawSplit(checks.as_numbers(arrays[only], "scores"))
    if not splits:
        raise UserError(
            f"Its arrays are {shortlist(list(arrays))}. Name them `logits` or `probabilities`, and "
            "`labels`, with or without `val_` and `test_` in front."
        )
    class_names = _class_names(arrays)
    for raw in splits.values():
        raw.class_names = class_names
    return splits


def read_labels(arrays: Mapping[str, Any], split: str) -> np.ndarray:
    groups = _by_split(arrays)
    for members in (groups.get(split, {}), groups.get("", {})):
        if (labels := _labels(arrays, members)) is not None:
            return labels
    if len(arrays) == 1:
        return checks.as_array(arrays[next(iter(arrays))], "labels")
    raise UserError(f"Its arrays are {shortlist(list(arrays))}. Name the labels `labels`.")


def _by_split(arrays: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """{split: {what the array is: its name}}"""
    groups: dict[str, dict[str, str]] = {}
    for name in arrays:
        words = re.split(r"[\W_]+", name.casefold())
        split = next((names.SPLITS[word] for word in words if word in names.SPLITS), "")
        role = "".join(word for word in words if word not in names.SPLITS)
        if (other := groups.setdefault(split, {}).setdefault(role, name)) != name:
            raise UserError(f"The arrays {other!r} and {name!r} have the same role. Keep one of them.")
    return groups


def _read_split(arrays: Mapping[str, Any], members: dict[str, str], hints: Hints) -> RawSplit | None:
    def read(role: str) -> np.ndarray:
        return checks.as_numbers(arrays[members[role]], f"values of {members[role]!r}")

    scores = [role for role in members if role in names.SCORES]
    predicted = [role for role in members if role in names.PREDICTED]
    if scores:
        # Logits have lost nothing to rounding, so they come first unless the other kind was asked for.
        for kinds in ({hints.kind or LOGITS}, {names.SCORES[role] for role in scores} - {None}):
            scores = [role for role in scores if names.SCORES[role] in kinds] or scores
        if len(scores) > 1:
            rivals = shortlist([members[role] for role in scores])
            raise UserError(f"Each of {rivals} could be the scores. Keep one of them.")
        return RawSplit(read(scores[0]), _labels(arrays, members), named_kind=names.SCORES[scores[0]])
    if predicted and (confidences := [role for role in members if role in names.CONFIDENCES]):
        choices = checks.as_array(arrays[members[predicted[0]]], "predicted labels")
        return RawSplit(read(confidences[0]), _labels(arrays, members), choices)
    return RawSplit(read(predicted[0]), _labels(arrays, members)) if predicted else None


def _labels(arrays: Mapping[str, Any], members: dict[str, str]) -> np.ndarray | None:
    for known in (names.TRUE_LABELS, {"labels"}, names.PLAIN_LABELS):
        found = [name for role, name in members.items() if role in known]
        if len(found) > 1:
            raise UserError(f"Each of {shortlist(found)} could be the labels. Keep one of them.")
        if found:
            return checks.as_array(arrays[found[0]], "labels")
    return None


def _class_names(arrays: Mapping[str, Any]) -> list[str] | None:
    for name in arrays:
        if names.key(name) in ("classnames", "classes"):
            try:
                return [names.clean(text) for text in checks.as_text(np.ravel(arrays[name]))]
            except _Pickled:
                return None  # Only labels that are names need them, and those then ask for --classes.
    return None


def _damaged(error: Exception) -> UserError:
    return UserError(f"It is truncated or damaged ({str(error)[:200]}). Save or copy it again.")
