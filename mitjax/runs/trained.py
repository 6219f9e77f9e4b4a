"""A stored run's model, as a function from images to calibrated probabilities."""

import contextlib
import functools
import itertools
import os
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL import Image

from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import ZERO_PROBABILITY
from mitjax.config import local_imports
from mitjax.config.defaults import OWN_DATA
from mitjax.config.user_code import Function, importable
from mitjax.data.augmentation import Preprocessing
from mitjax.data.image_list import read_any
from mitjax.data.quality import SHIFTED_FREQUENCIES
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.images.pictures import is_image_shape
from mitjax.models.catalogue import NETWORKS, build_model
from mitjax.predictions.fitted_calibrator import FittedCalibrator, Origin, open_calibrator
from mitjax.predictions.new_scores import ScoreFormat
from mitjax.run_files import CHECKPOINTS, LOGITS, MODEL_CODE, MODEL_IMPORTS
from mitjax.runs.folder import RESTORE
from mitjax.runs.stored import StoredRun
from mitjax.training import step
from mitjax.training.checkpoints import Checkpoints, DamagedCheckpoint
from mitjax.training.evaluation import Classify

# A batch is padded to the next of these sizes, since each size is compiled.
BATCH_SIZES = (1, 8, 64)

Picture = np.ndarray | Image.Image | str | os.PathLike[str]
GivenCalibrator = FittedCalibrator | str | os.PathLike[str] | None

_UNSCALED = "The run had no validation images, so it has no temperature: the confidences are unscaled."


class Run:
    """Call it with uint8 images of any size, or with their paths. It predicts on one device.

    Attributes:
        path: The run's folder.
        results: The content of results.json.
        class_names: The class of each column of the probabilities.
        image_size: The side to which images are resized.
        decoding: How image files become pixels: as they did in training.
        temperature: What divides the logits; None if the run had no validation images.
        calibrator: What turns the logits into probabilities: that temperature, unless another was given.
        warnings: The run's reasons to doubt its confidences.
    """

    def __init__(self, stored: StoredRun, calibrator: FittedCalibrator | None = None) -> None:
        self.stored, self.results = stored, stored.results
        self.path = stored.folder.path if stored.folder.is_remote else Path(stored.folder.path)
        self.class_names, self.image_size = stored.class_names, stored.image_size
        self.decoding = stored.decoding.for_predicting(has_own_images=stored.config.data.name == OWN_DATA)
        self.temperature = stored.temperature
        if not stored.config.model.function and (name := stored.config.model.name) not in NETWORKS:
            raise UserError(f"The run in {stored} is damaged, or newer: this mitjax knows no model {name!r}.")
        if calibrator:
            calibrator.check_model(self.class_names, stored.origin, f"the run {stored}")
            self.calibrator, self.warnings = calibrator, _warnings_with(calibrator, stored)
        else:
            self.calibrator = _own_calibrator(stored)
            self.warnings = stored.warnings + ([] if self.temperature else [_UNSCALED])

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __call__(self, pictures: Picture | Iterable[Picture]) -> np.ndarray:
        """Calibrated probabilities: [images, classes] for a batch or a list, and [classes] for one image."""
        return self._decide(pictures, "probabilities")

    def sets(self, pictures: Picture | Iterable[Picture]) -> np.ndarray:
        """Whether each class is in each image's prediction set. It needs a calibrator with a coverage."""
        self.calibrator.set_rule()
        return self._decide(pictures, "sets")

    def accepts(self, pictures: Picture | Iterable[Picture]) -> np.ndarray:
        """Whether each image is accepted, and not deferred. It needs a calibrator with a maximum error."""
        self.calibrator.accept_rule()
        return self._decide(pictures, "accepted")

    def logits(self, pictures: Picture | Iterable[Picture]) -> np.ndarray:
        """The model's own outputs, before calibration."""
        if isinstance(pictures, jax.Array):
            pictures = np.asarray(pictures)
        is_one_array = isinstance(pictures, np.ndarray) and is_image_shape(pictures.shape)
        if is_one_array or isinstance(pictures, Image.Image | str | bytes | os.PathLike):
            return self.logits([cast(Picture, pictures)])[0]
        logits, remaining = [np.empty((0, len(self.class_names)), np.float32)], iter(pictures)
        while batch := self._pixels(list(itertools.islice(remaining, BATCH_SIZES[-1]))):
            size = next(size for size in BATCH_SIZES if size >= len(batch))
            padded = np.stack(batch + batch[-1:] * (size - len(batch)))
            logits.append(np.asarray(self.batch_logits(padded))[: len(batch)])
        return np.concatenate(logits)

    def _decide(self, pictures: Picture | Iterable[Picture], part: str) -> np.ndarray:
        logits = self.logits(pictures)
        found = getattr(self.calibrator.decide(np.atleast_2d(logits)), part)
        return found if logits.ndim == 2 else found[0]

    def _pixels(self, pictures: list[Any]) -> list[np.ndarray]:
        given = [
            user_path(each) if isinstance(each, str | os.PathLike) else _checked(each) for each in pictures
        ]
        pixels, problems = read_any(given, self.image_size, self.decoding)
        for problem in problems:
            warnings.warn(problem, stacklevel=3)
        return pixels

    @functools.cached_property
    def batch_logits(self) -> Callable[[np.ndarray], jax.Array]:
        """Compiled, for pixels of the run's size."""
        return functools.partial(jax.jit(self.forward()), jax.device_put(self.network[1]))

    def forward(self) -> Classify:
        """From weights and pixels to logits."""
        return step.make_classify(self.network[0], Preprocessing.from_config(self.stored.config.data))

    @functools.cached_property
    def network(self) -> tuple[step.Skeleton, step.Weights]:
        """Loaded on first use, so that a run that is trained only for its results never reads it back."""
        stored = self.stored
        checkpoints = Checkpoints(stored.folder.path / CHECKPOINTS)
        if stored.steps not in checkpoints.steps():
            raise UserError(f"{stored} lacks its final checkpoint, {CHECKPOINTS}/{stored.steps}. {RESTORE}")
        skeleton, template = step.split_model(self.new_network(stored.config, len(self.class_names)))
        try:
            weights, _ = checkpoints.restore(stored.steps, template)
        except DamagedCheckpoint as error:
            raise UserError(f"{error}\n{RESTORE}") from error
        return skeleton, weights

    def new_network(self, config: ConfigDict, num_classes: int) -> nnx.Module:
        """Untrained. A user's model comes from the run's copy of its code, so that the folder can move."""
        folder = self.stored.folder
        function = Function.parse(config.model.function) if config.model.function else None
        if function is None or function.file is None:
            return build_model(config, num_classes)
        if not folder.holds(MODEL_CODE):
            raise UserError(f"{folder} lacks {MODEL_CODE}, its copy of {function.file.name}. {RESTORE}")
        with contextlib.ExitStack() as held:
            scratch = held.enter_context(tempfile.TemporaryDirectory())
            held.enter_context(importable(function.file.parent))
            if folder.holds(MODEL_IMPORTS):
                imports = (folder.path / MODEL_IMPORTS).read_bytes()
                try:
                    held.enter_context(local_imports.as_they_were(imports, function.file.parent))
                except zipfile.BadZipFile as error:
                    raise UserError(f"{MODEL_IMPORTS} in {folder} is damaged. {RESTORE}") from error
            local = Path(scratch, MODEL_CODE) if folder.is_remote else Path(folder.path / MODEL_CODE)
            if folder.is_remote:
                local.write_bytes((folder.path / MODEL_CODE).read_bytes())
            kept = function._replace(home=str(local))
            # The hash of any pretrained weights follows the code's.
            if kept.fingerprint() != str(config.model.fingerprint).partition("+")[0]:
                raise UserError(f"{MODEL_CODE} in {folder} is not the code that was trained. {RESTORE}")
            return build_model(config, num_classes, function=kept)


def load_run(workdir: str | os.PathLike[str], calibrator: GivenCalibrator = None) -> Run:
    """Loads a finished run, as a callable from uint8 images to calibrated probabilities.

    It needs only the run's folder. If the run has a `model.function`, this runs that code.
    `calibrator` is a fitted one, or the path of a saved one, to use in place of the run's temperature.
    Another run's calibrator, or an unfinished, damaged or newer run, raises a ValueError.
    """
    run = open_run(workdir, calibrator)
    for warning in run.warnings:
        warnings.warn(warning, stacklevel=2)
    return run


def open_run(workdir: str | os.PathLike[str], calibrator: GivenCalibrator = None) -> Run:
    stored = StoredRun.open(workdir)
    if not isinstance(calibrator, FittedCalibrator | None):
        calibrator = open_calibrator(calibrator)
    run = Run(stored, calibrator)
    _ = run.batch_logits  # A damaged checkpoint is reported now, and not at the first image.
    return run


def _own_calibrator(stored: StoredRun) -> FittedCalibrator:
    policy, names = Policy("none", {}, 0), stored.class_names
    if stored.temperature:
        policy = Policy("temperature", stored.temperature, stored.results.get("n_val") or 0)
    return FittedCalibrator(
        policy, ScoreFormat("logits", len(names), names, ZERO_PROBABILITY), Origin(stored.origin)
    )


def _warnings_with(calibrator: FittedCalibrator, stored: StoredRun) -> list[str]:
    shifted = [text for text in stored.warnings if text.startswith(SHIFTED_FREQUENCIES)]
    ended = [] if calibrator.method in ("none", "temperature") else shifted
    # The warnings about the run's own temperature are stored as plain text, and all name its rows.
    of_rows = [text for text in stored.warnings if "validation" in text and text not in shifted]
    if (of_rows := of_rows + stored.validation_warnings) and _has_other_rows(calibrator, stored):
        ended = ended + of_rows
    return list(
        dict.fromkeys([*(text for text in stored.warnings if text not in ended), *calibrator.warnings])
    )


def _has_other_rows(calibrator: FittedCalibrator, stored: StoredRun) -> bool:
    """Whether it is known to have been fitted on other rows than the run's validation rows."""
    if calibrator.origin.rows is None or not stored.folder.holds(LOGITS):
        return False
    val = stored.splits["val"].predictions_if_any()
    return val is None or not calibrator.was_fitted_on(val)


def _checked(picture: Any) -> np.ndarray | Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    array = np.asarray(picture)
    if array.dtype != np.uint8 or not is_image_shape(array.shape):
        raise UserError(
            f"An image is {array.dtype} of the shape {array.shape}. Give uint8 pixels from 0 to 255, not "
            "normalised, as (height, width, 3); grey and RGBA also work."
        )
    return array
