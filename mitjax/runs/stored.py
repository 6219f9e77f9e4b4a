"""A finished run as it is stored: its files, its splits and its origin. Nothing here needs JAX."""

import contextlib
import copy
import dataclasses
import datetime
import functools
import hashlib
import io
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict

from mitjax import console
from mitjax.buckets import names_in
from mitjax.calibration.temperature import grid_warnings
from mitjax.config.defaults import FIXED_KEYS, IMAGENET, OWN_DATA, flatten, is_option, with_defaults
from mitjax.data.image_list import ImageList
from mitjax.data.lineage import Lineage
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.images.decoding import Decoding
from mitjax.run_files import CONFIG, EVALUATIONS, LINEAGE, LOGITS, RESULTS
from mitjax.runs.folder import RESTORE, RunFolder
from mitjax.runs.identity import identity
from mitjax.runs.logits import SplitLogits, read_logits

EVALUATION_VERSION = 1

_PICTURE_SIDE = 160
_FACTS = ("dataset", "backbone", "method", "n_train", "data_fingerprint")
# The releases did not set these warnings apart.
_ABOUT_VALIDATION = re.compile(r"The validation set of |[\d,]+ of the [\d,]+ validation images are identical")


class StoredRun:
    """Only results.json must be there, as in a copy that `report --keep` made. The rest is read on first use.

    Whatever is missing or damaged raises a `UserError`.
    """

    def __init__(
        self, folder: RunFolder, results: dict[str, Any], description: dict[str, Any] | None = None
    ) -> None:
        self.folder, self.results, self._description = folder, results, description

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        folder = RunFolder(path)
        return cls(folder, folder.read_results())

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def origin(self) -> str:
        """Tells one trained model from another, wherever its folder has been moved."""
        figures = [self.results.get(key) for key in ("data_fingerprint", "steps", "seed", "accuracy", "nll")]
        return hashlib.sha256(json.dumps(figures).encode()).hexdigest()[:16]

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """The content of config.json."""
        return self._description or self.folder.read_config()

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Empty if the folder holds no config."""
        return identity(self.description) if self.folder.holds(CONFIG) else {}

    def recipe(self) -> dict[str, Any]:
        """All that the seeds of one model share."""
        settings = {key: value for key, value in self.identity.items() if key != "seed"}
        return {key: self.results.get(key) for key in _FACTS} | settings

    @functools.cached_property
    def config(self) -> ConfigDict:
        description = self.description
        with _noticing_damage(self.folder):
            return as_config(description)

    @property
    def data_path(self) -> str | None:
        """Where the user's images lay, if the run had any and its config says so."""
        return flatten(self.description).get("data.path") if self.folder.holds(CONFIG) else None

    @property
    def class_names(self) -> list[str]:
        description = self.description
        with _noticing_damage(self.folder):
            return [str(name) for name in description["data_summary"]["class_names"]]

    @property
    def image_size(self) -> int:
        description = self.description
        with _noticing_damage(self.folder):
            return int(description["data_summary"]["image_shape"][0])

    @property
    def decoding(self) -> Decoding:
        return stored_decoding(self.folder, self.description)

    @property
    def steps(self) -> int:
        with _noticing_damage(self.folder):
            return int(self.results["steps"])

    @property
    def temperature(self) -> float | None:
        with _noticing_damage(self.folder):
            temperature = self.results["temperature"]
            if temperature is not None and not 0 < temperature < math.inf:
                raise ValueError(f"the temperature is {temperature}")
            return temperature

    @property
    def warnings(self) -> list[str]:
        """Those that concern its predictions, and not only its figures."""
        temperature = self.temperature
        with _noticing_damage(self.folder):
            # The first release did not set these apart. The one about the paper's grid can be worked out.
            about_grid = grid_warnings(self.results.get("paper_temperature"), temperature)
            about_figures = self.results.get("figure_warnings", about_grid)
            return [text for text in self.results["warnings"] if text not in about_figures]

    @property
    def validation_warnings(self) -> list[str]:
        """Those of `warnings` that are about its validation rows, and so end with a fit on other rows."""
        listed = self.results.get("validation_warnings") or []
        return [text for text in self.warnings if text in listed or _ABOUT_VALIDATION.match(text)]

    @functools.cached_property
    def splits(self) -> dict[str, SplitLogits]:
        """The held-out rows, as "val" and "test"."""
        try:
            with (self.folder.path / LOGITS).open("rb") as file:
                return read_logits(file, ("val", "test"))
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{LOGITS} in {self} is missing or damaged ({error}). {RESTORE}") from error

    @functools.cached_property
    def lineage(self) -> Lineage | None:
        """None for a run that a release began."""
        return stored_lineage(self.folder)

    def signatures(self, split: str) -> np.ndarray:
        """Of "val" or "test", in the order of the logits. Without a `lineage`, this needs the data."""
        return self.lineage.signatures(split) if self.lineage else self.dataset.held_out[split].signatures()

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The data on which it was trained, which may have been moved or changed since."""
        return self.dataset_at(self.config.data.path)

    def dataset_at(self, path: str | None) -> Dataset:
        from mitjax.data.datasets import History, load_dataset  # Slow to import.

        data = copy.deepcopy(self.config.data)
        data.path = path
        dataset = load_dataset(
            data, history=History(self.decoding, is_released(self.description), self.lineage)
        )
        if dataset.fingerprint != self.results.get("data_fingerprint"):
            raise UserError("The data has changed since the run was trained.")
        return dataset

    def pictures(self, split: str, rows: np.ndarray) -> list[np.ndarray]:
        """Of "val" or "test", for one's own images only. Those without a file come at the run's size."""
        if self.identity.get("data.name") not in (OWN_DATA, IMAGENET):
            return []
        if (ids := self.splits[split].ids) and self.data_path:
            root = Path(self.data_path)
            root = Path(self.config.data.image_folder or (root.parent if root.is_file() else root))
            files = [root / ids[row] for row in rows]
            if all(file.is_relative_to(root) and ".." not in file.parts and file.is_file() for file in files):
                decoding = dataclasses.replace(self.decoding, centre_crop=None)
                return list(ImageList.of_files(files).pixels(range(len(files)), _PICTURE_SIDE, decoding))
        return list(self.dataset.held_out[split].images(rows))

    def add_evaluation(self, result: Mapping[str, Any]) -> None:
        """Each evaluation is a new file, and none is ever changed."""
        # A run's folder gets shared, and where it once lay is no part of it.
        content = {key: value for key, value in result.items() if key != "runs"}
        content |= {"format_version": EVALUATION_VERSION, "run": self.origin}
        name = f"{EVALUATIONS}/{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}.json"
        content["created"] = datetime.datetime.now(datetime.UTC).isoformat()
        try:
            self._add(name, json.dumps(content, allow_nan=False).encode())
        except Exception as error:  # A bucket's refusals are not all OSErrors.
            console.warn(f"The figures are not kept in {self}, so `report` will not show them ({error}).")

    def add_set(self, rows: str, images: Lineage) -> None:
        """Keeps the images of saved logits. `rows` is the fingerprint that a calibrator has of those."""
        with contextlib.suppress(Exception):  # Whoever misses it warns.
            self._add(f"{EVALUATIONS}/{rows}.npz", images.to_bytes())

    def saved_set(self, rows: str) -> Lineage | None:
        name = f"{EVALUATIONS}/{rows}.npz"
        return _read_lineage(self.folder, name) if name in self.evaluation_names(".npz") else None

    def _add(self, name: str, content: bytes) -> None:
        (self.folder.path / EVALUATIONS).mkdir(exist_ok=True)
        if name not in self.evaluation_names(Path(name).suffix):
            self.folder.write(name, content)

    def evaluation_names(self, suffix: str = ".json") -> list[str]:
        """From the run's folder."""
        try:
            found = names_in(self.folder.path / EVALUATIONS)
        except NotADirectoryError:
            return []
        except OSError as error:
            raise UserError(
                f"Cannot list {EVALUATIONS} in {self} ({error}). Check its permissions."
            ) from error
        return sorted(f"{EVALUATIONS}/{name}" for name in found if name.endswith(suffix) and name[0] != ".")

    def read_evaluation(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder.path / name).read_bytes())
            is_newer, origin = content["format_version"] > EVALUATION_VERSION, content.get("run")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{name} is damaged ({error!r}). Delete it, and evaluate again.") from error
        if is_newer:
            raise UserError(f"{name} has format version {content['format_version']}. Upgrade mitjax.")
        if origin != self.origin:
            raise UserError(f"{name} is of another model than the folder's. Delete it, and evaluate again.")
        return content


def as_config(description: Mapping[str, Any]) -> ConfigDict:
    config = with_defaults({k: v for k, v in flatten(description).items() if k in FIXED_KEYS or is_option(k)})
    if config.data.mean is None or config.data.std is None:
        raise ValueError("it gives no normalisation")
    return config


def is_released(description: Mapping[str, Any]) -> bool:
    """Whether a release began the run. None of them knew this key."""
    return "data.folds" not in flatten(description)


def stored_lineage(folder: RunFolder) -> Lineage | None:
    return _read_lineage(folder, LINEAGE) if folder.holds(LINEAGE) else None


def _read_lineage(folder: RunFolder, name: str) -> Lineage:
    try:
        return Lineage.read(io.BytesIO((folder.path / name).read_bytes()))
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{name} in {folder} cannot be read ({error}). {RESTORE}") from error


def stored_decoding(folder: RunFolder, description: Mapping[str, Any]) -> Decoding:
    """How the images became pixels when the run began. It need not be finished."""
    with _noticing_damage(folder):
        return Decoding.from_json(description["data_summary"].get("decoding"))


@contextlib.contextmanager
def _noticing_damage(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(
            f"{CONFIG} or {RESULTS} in {folder} is damaged ({type(error).__name__}: {error})\n{RESTORE}"
        ) from error
