"""What a run keeps of its images: its splits, and the signatures of all that it or an ancestor saw."""

import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from mitjax.data import copies
from mitjax.data.splits import COLUMNS, Collection, Dataset
from mitjax.errors import Caveat

FORMAT_VERSION = 1
_SPLITS = ("train", "val", "test")
_NOTHING, _NO_KEYS = np.empty(0, copies.SIGNATURE), copies.group_keys([])


class Acquaintance(NamedTuple):
    """For each of some images: what a run used it, a copy or its group for, and its copies' number."""

    trained: np.ndarray
    validated: np.ndarray
    tested: np.ndarray
    originals: np.ndarray


@dataclasses.dataclass(frozen=True)
class Lineage:
    """`arrays` has each split's columns and signatures, and those of what the ancestors trained on."""

    manifest: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, dataset: Dataset, parent: "Lineage | None") -> "Lineage":
        splits = {name: getattr(dataset, name) for name in _SPLITS}
        arrays = {f"{name}_signatures": split.signatures() for name, split in splits.items()}
        for name, split in splits.items():
            columns = {f"{name}_{column}": getattr(split, column) for column in COLUMNS}
            arrays |= {key: values for key, values in columns.items() if values is not None}
        earlier = parent.trained() if parent else _NOTHING
        arrays["ancestors_signatures"] = earlier[
            ~np.isin(earlier["digest"], arrays["train_signatures"]["digest"])
        ]
        if parent:
            arrays["ancestors_group_keys"] = parent.group_keys("train", "ancestors")
        manifest = {
            "format_version": FORMAT_VERSION,
            "source_fingerprint": dataset.source_fingerprint,
            "fingerprint": dataset.fingerprint,
            "asked_val_size": dataset.asked_val_size,
            "is_built_in": dataset.train.originals is None,
            "has_gap": bool(parent and parent.has_gap),
            "origins": {name: split.origin for name, split in splits.items()},
            "caveats": [caveat._asdict() for caveat in dataset.caveats],
        }
        return cls(manifest, arrays)

    @classmethod
    def of_set(cls, signatures: np.ndarray, originals: np.ndarray, group_keys: np.ndarray) -> "Lineage":
        """Of images on which a calibrator may be fitted."""
        arrays = {"val_signatures": signatures, "val_originals": originals, "val_group_keys": group_keys}
        return cls({"format_version": FORMAT_VERSION, "is_built_in": False}, arrays)

    @classmethod
    def unknown(cls) -> "Lineage":
        """Of a run whose images cannot be known."""
        return cls({"is_built_in": False, "has_gap": True}, {})

    @classmethod
    def read(cls, file: IO[bytes]) -> "Lineage":
        with np.load(file) as stored:
            arrays = dict(stored)
        manifest = json.loads(str(arrays.pop("manifest")))
        if manifest["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has the format version {manifest['format_version']}, of a newer mitjax")
        return cls(manifest, arrays)

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {"manifest": json.dumps(self.manifest), **self.arrays}
        np.savez(content := io.BytesIO(), **arrays)
        return content.getvalue()

    def signatures(self, *splits: str) -> np.ndarray:
        return np.concatenate([self.arrays.get(f"{name}_signatures", _NOTHING) for name in splits])

    def group_keys(self, *splits: str) -> np.ndarray:
        return np.unique(np.concatenate([self.arrays.get(f"{name}_group_keys", _NO_KEYS) for name in splits]))

    @property
    def has_groups(self) -> bool:
        return bool(len(self.group_keys("train", "ancestors")))

    @property
    def has_gap(self) -> bool:
        """Whether it lacks the images of a run in its line."""
        return self.manifest.get("has_gap", False)

    def trained(self) -> np.ndarray:
        return self.signatures("train", "ancestors")

    def restore(self, data: Collection, val_size: int | None) -> Dataset | None:
        """The run's own splits, which are never drawn twice. None for other images or another size."""
        sizes = self.manifest["asked_val_size"], len(self.arrays["val_rows"])
        if data.fingerprint != self.manifest["source_fingerprint"] or val_size not in sizes:
            return None
        whole, parts = data.splits(), []
        for name in _SPLITS:
            columns: dict[str, Any] = {column: self.arrays.get(f"{name}_{column}") for column in COLUMNS}
            part = whole[self.manifest["origins"][name]].subset(columns["rows"])
            parts.append(dataclasses.replace(part, **columns))
        caveats = [Caveat(**each) for each in self.manifest["caveats"]]
        train, val, test = parts
        return data.as_dataset(train, val, test, self.manifest["fingerprint"], caveats)

    def recognise(self, images: np.ndarray, group_keys: np.ndarray = _NO_KEYS) -> Acquaintance:
        """From their signatures, and their groups if they have any. `trained` covers the ancestors too."""
        known: Sequence[np.ndarray] = self.trained(), self.signatures("val"), self.signatures("test")
        found = copies.find_likenesses(np.concatenate([images, *known]))
        numbers = found.joined(~np.isin(found.crowds, self._look_alikes(found.crowds[len(images) :])))
        originals, *theirs = np.split(numbers, np.cumsum([len(each) for each in (images, *known[:-1])]))
        trained, validated, tested = (np.isin(originals, each) for each in theirs)
        if len(group_keys):
            for uses, splits in ((trained, ["train", "ancestors"]), (validated, ["val"]), (tested, ["test"])):
                uses |= np.isin(group_keys, self.group_keys(*splits))
        if self.manifest["is_built_in"]:
            # A benchmark's own held-out images stay what they are, whatever they resemble.
            same = [np.isin(copies.thumbnail_keys(images), copies.thumbnail_keys(each)) for each in known]
            is_held_out = same[1] | same[2]
            trained, validated = (
                np.where(is_held_out, *each) for each in ((same[0], trained), (same[1], validated))
            )
        return Acquaintance(trained, validated, tested, originals)

    def _look_alikes(self, crowds: np.ndarray) -> np.ndarray:
        """Those of its images' crowds in which the run saw several pictures."""
        start = len(self.signatures("train"))
        crowds = np.delete(crowds, slice(start, start + len(self.signatures("ancestors"))))
        own = [self.arrays.get(f"{name}_originals", self.signatures(name)["digest"]) for name in _SPLITS]
        pictures = np.concatenate([each.astype(np.int64) for each in own])
        return crowds[pictures != pictures[copies.with_firsts(crowds)[1]]]
