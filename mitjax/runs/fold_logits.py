"""The validation logits of a run with `data.folds`. Each comes from a model that did without its image."""

import io
import itertools
import time
import zipfile
import zlib
from typing import NamedTuple

import numpy as np

from mitjax import console
from mitjax.data.splits import Dataset
from mitjax.errors import Caveat, UserError
from mitjax.run_files import CHECKPOINTS
from mitjax.runs.folder import RunFolder
from mitjax.text import shortlist
from mitjax.training import hosts
from mitjax.training.checkpoints import Checkpoints
from mitjax.training.loop import Loop
from mitjax.training.process import Hooks
from mitjax.training.trainer import Trainer

FORMAT_VERSION = 1

_FOLDER = f"{CHECKPOINTS}/folds"
_APPROXIMATE = (
    "The validation logits come from the folds' models, and the served model is none of those. "
    "So the confidences, thresholds and sets that are fitted on them keep their promises only approximately."
)


class _Fold(NamedTuple):
    logits: np.ndarray
    seconds: float


class FoldLogits:
    """A fold has checkpoints while it trains, and then keeps only its logits. Only the leader reads them."""

    def __init__(self, folder: RunFolder, dataset: Dataset) -> None:
        self._folder, self._dataset = folder, dataset
        folds = np.empty(0, int) if dataset.folds is None else dataset.folds
        self._rows = {int(fold): np.flatnonzero(folds == fold) for fold in np.unique(folds)}

    def missing(self) -> list[int]:
        return [fold for fold in self._rows if self._read(fold) is None]

    def train(self, fold: int, trainer: Trainer, hooks: Hooks) -> None:
        started, title = time.monotonic(), f"fold {fold + 1} of {len(self._rows)}"
        checkpoints = Checkpoints(self._folder.path / _FOLDER / str(fold))
        of_fold = trainer.without(self._dataset.val.positions_in(self._dataset.train)[self._rows[fold]])
        loop = Loop(of_fold, checkpoints, lambda progress: None, hooks._replace(on_epoch=None), fold=title)
        earlier = loop.progress.seconds
        loop.run()
        logits = loop.evaluate({"val": trainer.examples.val.subset(self._rows[fold])})["val"]
        hosts.on_leader(self._write, fold, _Fold(logits, earlier + time.monotonic() - started))
        hosts.on_leader(checkpoints.remove_all)

    def joined(self) -> tuple[np.ndarray, float]:
        """In the order of the validation images, and with the seconds that all folds took."""
        logits = np.empty((len(self._dataset.val), len(self._dataset.class_names)), np.float32)
        seconds = 0.0
        for fold, rows in self._rows.items():
            if (found := self._read(fold)) is None:
                raise UserError(f"{self._folder} has lost {_name(fold)}. Run the same command again.")
            logits[rows], seconds = found.logits, seconds + found.seconds
        return logits, seconds

    def _write(self, fold: int, found: _Fold) -> None:
        archive = io.BytesIO()
        np.savez(archive, format_version=FORMAT_VERSION, rows=self._rows[fold], **found._asdict())
        if not self._folder.is_remote:
            (self._folder.path / _FOLDER).mkdir(parents=True, exist_ok=True)
        self._folder.write(_name(fold), archive.getvalue())

    def _read(self, fold: int) -> _Fold | None:
        if not (path := self._folder.path / _name(fold)).exists():
            return None
        content = path.read_bytes()
        try:
            with np.load(io.BytesIO(content)) as stored:
                is_newer = stored["format_version"] > FORMAT_VERSION
                if not is_newer and np.array_equal(stored["rows"], self._rows[fold]):
                    return _Fold(stored["logits"], float(stored["seconds"]))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            is_newer = False
        if is_newer:
            raise UserError(f"{_name(fold)} in {self._folder} is of a newer format. Upgrade mitjax.")
        console.warn(f"{_name(fold)} in {self._folder} is damaged, so that fold is trained again.")
        return None


def fold_caveats(dataset: Dataset) -> list[Caveat]:
    if dataset.folds is None:
        return []
    val, caveats = dataset.val, [Caveat(_APPROXIMATE, of_validation=True)]
    sizes = np.bincount(dataset.train.labels, minlength=len(dataset.class_names))
    held = np.zeros((len(sizes), dataset.folds.max() + 1), int)
    np.add.at(held, (val.labels, dataset.folds), 1)
    if lone := list(itertools.compress(dataset.class_names, (held.max(1) == sizes) & (sizes > 0))):
        text = (
            f"All images of the class {shortlist(lone)} lie in one fold, whose model never saw the class. So "
            "they count as mistakes, and look mislabelled. Add images that are no copies, from other groups."
        )
        caveats.append(Caveat(text, affects_predictions=False))
    return caveats


def _name(fold: int) -> str:
    return f"{_FOLDER}/{fold}.npz"
