"""The runs that are evaluated together: their stored logits, their data and their networks."""

import dataclasses
import functools
import hashlib
import json
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from mitjax.data.splits import Dataset, Split
from mitjax.errors import UserError
from mitjax.images import pixels as images
from mitjax.runs.decodings import data_of_finished
from mitjax.runs.folder import LOGITS, RESTORE, RunFolder, results_fingerprint
from mitjax.runs.trained import Run
from mitjax.text import shortlist
from mitjax.training.devices import Devices
from mitjax.training.evaluation import Predictor, map_classify

_CPU_BATCH, _ACCELERATOR_BATCH = 64, 256
# Copies of one picture differ by less than this share of what neighbouring pictures do.
_ALIKE, _COMPARED_IMAGES = 0.3, 200


class StoredSplit(NamedTuple):
    logits: np.ndarray
    labels: np.ndarray
    ids: list[str] | None


@dataclasses.dataclass(frozen=True)
class Member:
    folder: RunFolder
    run: Run
    config: ConfigDict
    val: StoredSplit
    test: StoredSplit

    @classmethod
    def open(cls, folder: RunFolder) -> "Member":
        run = Run(folder, folder.read_results(), folder.read_config())
        try:
            with (folder.path / LOGITS).open("rb") as file, np.load(file) as arrays:
                val, test = (
                    StoredSplit(
                        arrays[f"{split}_logits"],
                        arrays[f"{split}_labels"],
                        arrays[f"{split}_ids"].tolist() if f"{split}_ids" in arrays else None,
                    )
                    for split in ("val", "test")
                )
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise UserError(f"{LOGITS} in {folder} is missing or damaged ({error}). {RESTORE}") from error
        return cls(folder, run, run._config, val, test)

    def shares_rows(self, other: "Member", split: str) -> bool:
        """Labels alone cannot tell: class folders give the same labels for any draw of the rows."""
        ours, theirs = getattr(self, split), getattr(other, split)
        if not np.array_equal(ours.labels, theirs.labels):
            return False
        if not len(ours.labels) or self._draw() == other._draw():
            return True
        # Fingerprints are of all the pixels, so at another size only the pictures themselves can tell.
        a, b = (_thumbnails(each.dataset.held_out[split]) for each in (self, other))
        return bool(np.abs(a - b).mean() <= _ALIKE * np.abs(a - np.roll(b, 1, axis=0)).mean())

    def _draw(self) -> tuple[str, int]:
        return self.run.results["data_fingerprint"], self.config.data.split_seed

    @functools.cached_property
    def dataset(self) -> Dataset:
        try:
            return data_of_finished(self.config, self.folder)
        except UserError as error:
            raise UserError(
                f"This needs the data on which {self.folder} was trained. {error}\nPut it back, and run "
                "this from where training ran. A single run needs none for --data, without --mixup-inference."
            ) from error


def _thumbnails(split: Split) -> np.ndarray:
    some = split.uncropped().images(np.unique(np.linspace(0, len(split) - 1, _COMPARED_IMAGES, dtype=int)))
    return np.array([images.to_pixels(each, 4) for each in some], float)


def fingerprint(members: Sequence[Member], partners: int | None) -> str:
    """Tells whose logits these are. For one run's plain logits, it is that run's."""
    each = sorted(results_fingerprint(member.run.results) for member in members)
    is_plain = len(each) == 1 and not partners
    return each[0] if is_plain else hashlib.sha256(f"{each} {partners}".encode()).hexdigest()[:16]


def check_ensemble(members: Sequence[Member], splits: Sequence[str]) -> None:
    first = members[0]
    for other in members[1:]:
        if other.run.class_names != first.run.class_names:
            raise UserError(
                f"An ensemble's runs must share their classes. {first.folder} has "
                f"{shortlist(first.run.class_names)}, and {other.folder} has "
                f"{shortlist(other.run.class_names)}."
            )
        for split in splits:
            if not first.shares_rows(other, split):
                title = {"val": "validation"}.get(split, split)
                raise UserError(
                    f"An ensemble's runs must share their {title} rows, and {first.folder} and "
                    f"{other.folder} do not. Train them on the same data, with the same data.split_seed and "
                    "sizes of splits."
                )


def predictors(members: Sequence[Member], most_images: int) -> list[Predictor]:
    """On all local devices. Members with the same network share one compilation."""
    devices, compiled, found = Devices(jax.local_devices()), {}, []
    per_device = _CPU_BATCH if devices.describe()["platform"] == "cpu" else _ACCELERATOR_BATCH
    for member in members:
        run, config = member.run, member.config
        # A user's model may keep constants that come from the seed.
        seed = config.model.function and config.seed
        inputs = run.image_size, config.data.mean, config.data.std
        key = json.dumps([config.model.to_dict(), inputs, config.dtype, seed])
        _, weights = run._network
        if key not in compiled:
            compiled[key] = map_classify(run._forward(), devices)
        bound = functools.partial(compiled[key], devices.replicate(weights))
        found.append(
            Predictor(bound, devices, min(per_device * len(devices), most_images), len(run.class_names))
        )
    return found
