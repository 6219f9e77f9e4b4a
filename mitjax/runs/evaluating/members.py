"""The runs that are evaluated together: their stored logits, their data and their networks."""

import dataclasses
import functools
import json
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.runs.decodings import data_of_finished
from mitjax.runs.folder import LOGITS, RESTORE, RunFolder
from mitjax.runs.trained import Run
from mitjax.text import shortlist
from mitjax.training.devices import Devices
from mitjax.training.evaluation import Predictor, map_classify

_CPU_BATCH, _ACCELERATOR_BATCH = 64, 256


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
        a, b = (each.config.data for each in (self, other))
        if self.run.image_size == other.run.image_size and self.run.decoding == other.run.decoding:
            is_same_data = self.run.results["data_fingerprint"] == other.run.results["data_fingerprint"]
        else:  # The fingerprint is of the pixels, and so cannot match.
            is_same_data = all(a[key] == b[key] for key in ("name", "path", "tfds_name"))
        is_same_draw = ours.ids == theirs.ids if ours.ids and theirs.ids else a.split_seed == b.split_seed
        return is_same_data and is_same_draw

    @functools.cached_property
    def dataset(self) -> Dataset:
        try:
            return data_of_finished(self.config, self.folder)
        except UserError as error:
            raise UserError(
                f"This needs the data on which {self.folder} was trained. {error}\nPut it back, and run "
                "this from where training ran. Or give other images with --data, without --mixup-inference."
            ) from error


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
        key = json.dumps([config.model.to_dict(), config.data.mean, config.data.std, config.dtype, seed])
        classify, weights = run._network
        if key not in compiled:
            compiled[key] = map_classify(classify, devices)
        bound = functools.partial(compiled[key], devices.replicate(weights))
        found.append(
            Predictor(bound, devices, min(per_device * len(devices), most_images), len(run.class_names))
        )
    return found
