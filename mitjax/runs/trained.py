"""A finished run: its results, and its model as a function from images to calibrated probabilities."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from mitjax.calibration.grid import grid_warnings
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import ZERO_PROBABILITY
from mitjax.config.defaults import FIXED_KEYS, OWN_DATA, flatten, is_option, with_defaults
from mitjax.data.augmentation import Preprocessing
from mitjax.data.quality import SHIFTED_FREQUENCIES
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.images import pixels as images
from mitjax.images.decoding import Decoding
from mitjax.models.catalogue import NETWORKS
from mitjax.predictions.calibrator_file import Inputs
from mitjax.predictions.fitted import FittedCalibrator, open_calibrator
from mitjax.runs.folder import CHECKPOINTS, CONFIG, RESTORE, RESULTS, RunFolder, results_fingerprint
from mitjax.runs.model_code import rebuild_model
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

    def __init__(self, folder: RunFolder, results: dict[str, Any], stored: Mapping[str, Any]) -> None:
        self.path, self.results = folder.path if folder.is_remote else Path(folder.path), results
        self._folder = folder
        try:
            self._config, self._steps = as_config(stored), int(results["steps"])
            self.class_names = [str(name) for name in stored["data_summary"]["class_names"]]
            self.image_size = int(stored["data_summary"]["image_shape"][0])
            decoding = Decoding.from_json(stored["data_summary"].get("decoding"))
            self.decoding = decoding.for_predicting(has_own_images=self._config.data.name == OWN_DATA)
            self.temperature = _temperature(results)
            self.warnings = _warnings_for_predictions(results)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"{CONFIG} or {RESULTS} in {folder} is damaged ({type(error).__name__}: {error})\n{RESTORE}"
            ) from error
        policy = Policy("temperature", self.temperature, results.get("n_val") or 0)
        policy = policy if self.temperature else Policy("none", {}, 0)
        inputs = Inputs(
            "logits", len(self.class_names), self.class_names, ZERO_PROBABILITY, results_fingerprint(results)
        )
        self.calibrator = FittedCalibrator(policy, inputs)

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
        is_one_array = isinstance(pictures, np.ndarray) and images.is_image_shape(pictures.shape)
        if is_one_array or isinstance(pictures, Image.Image | str | bytes | os.PathLike):
            return self.logits([cast(Picture, pictures)])[0]
        logits, remaining = [np.empty((0, len(self.class_names)), np.float32)], iter(pictures)
        while batch := self._pixels(list(itertools.islice(remaining, BATCH_SIZES[-1]))):
            size = next(size for size in BATCH_SIZES if size >= len(batch))
            padded = np.stack(batch + batch[-1:] * (size - len(batch)))
            logits.append(np.asarray(self._classify(padded))[: len(batch)])
        return np.concatenate(logits)

    def _decide(self, pictures: Picture | Iterable[Picture], part: str) -> np.ndarray:
        logits = self.logits(pictures)
        found = getattr(self.calibrator.decide(np.atleast_2d(logits)), part)
        return found if logits.ndim == 2 else found[0]

    def _use(self, calibrator: FittedCalibrator) -> None:
        own = self.calibrator.inputs
        self.calibrator = calibrator.for_classes(self.class_names, f"the run {self._folder}")
        self.warnings = [text for text in self.warnings if text != _UNSCALED] + calibrator.warnings
        if calibrator.method not in ("none", "temperature"):
            self.warnings = [text for text in self.warnings if not text.startswith(SHIFTED_FREQUENCIES)]
        self.warnings = list(dict.fromkeys(self.warnings))
        if calibrator.inputs.run not in (None, own.run):
            self.warnings.append(
                "The calibrator was fitted on another run or on an ensemble, so its confidences and "
                "guarantees do not hold for this one. Fit one with `mitjax calibrate RUN --save`."
            )

    def _pixels(self, pictures: list[Any]) -> list[np.ndarray]:
        given = [
            user_path(each) if isinstance(each, str | os.PathLike) else _checked(each) for each in pictures
        ]
        pixels, problems = images.read_any(given, self.image_size, self.decoding)
        for problem in problems:
            warnings.warn(problem, stacklevel=3)
        return pixels

    @functools.cached_property
    def _classify(self) -> Callable[[np.ndarray], jax.Array]:
        return functools.partial(jax.jit(self._forward()), jax.device_put(self._network[1]))

    def _forward(self) -> Classify:
        return step.make_classify(self._network[0], Preprocessing.from_config(self._config.data))

    @functools.cached_property
    def _network(self) -> tuple[step.Skeleton, step.Weights]:
        """Loaded on first use, so that a run that is trained only for its results never reads it back."""
        checkpoints = Checkpoints(self._folder.path / CHECKPOINTS)
        if self._steps not in checkpoints.steps():
            raise UserError(
                f"{self._folder} lacks its final checkpoint, {CHECKPOINTS}/{self._steps}. {RESTORE}"
            )
        skeleton, template = step.split_model(
            rebuild_model(self._folder, self._config, len(self.class_names))
        )
        try:
            weights, _ = checkpoints.restore(self._steps, template)
        except DamagedCheckpoint as error:
            raise UserError(f"{error}\n{RESTORE}") from error
        return skeleton, weights


def load_run(workdir: str | os.PathLike[str], calibrator: GivenCalibrator = None) -> Run:
    """Loads a finished run, as a callable from uint8 images to calibrated probabilities.

    It needs only the run's folder. If the run has a `model.function`, this runs that code.
    `calibrator` is a fitted one, or the path of a saved one, to use in place of the run's temperature.
    An unfinished, damaged or newer run raises a ValueError.
    """
    run = open_run(workdir, calibrator)
    for warning in run.warnings:
        warnings.warn(warning, stacklevel=2)
    return run


def open_run(workdir: str | os.PathLike[str], calibrator: GivenCalibrator = None) -> Run:
    folder = RunFolder(workdir)
    run = Run(folder, folder.read_results(), folder.read_config())
    if calibrator is not None:
        run._use(calibrator if isinstance(calibrator, FittedCalibrator) else open_calibrator(calibrator))
    _ = run._classify  # A damaged checkpoint is reported now, and not at the first image.
    return run


def as_config(stored: Mapping[str, Any]) -> ConfigDict:
    config = with_defaults({k: v for k, v in flatten(stored).items() if k in FIXED_KEYS or is_option(k)})
    if not config.model.function and config.model.name not in NETWORKS:
        raise ValueError(f"this mitjax knows no model {config.model.name!r}")
    if config.data.mean is None or config.data.std is None:
        raise ValueError("it gives no normalisation")
    return config


def _temperature(results: Mapping[str, Any]) -> float | None:
    temperature = results["temperature"]
    if temperature is not None and not 0 < temperature < math.inf:
        raise ValueError(f"the temperature is {temperature}")
    return temperature


def _warnings_for_predictions(results: Mapping[str, Any]) -> list[str]:
    # Early runs did not set these apart. The one about the paper's grid can be worked out again.
    about_figures = results.get("figure_warnings", grid_warnings(results))
    found = [text for text in results["warnings"] if text not in about_figures]
    if results["temperature"] is None:
        found.append(_UNSCALED)
    return found


def _checked(picture: Any) -> np.ndarray | Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    array = np.asarray(picture)
    if array.dtype != np.uint8 or not images.is_image_shape(array.shape):
        raise UserError(
            f"An image is {array.dtype} of the shape {array.shape}. Give uint8 pixels from 0 to 255, not "
            "normalised, as (height, width, 3); grey and RGBA also work."
        )
    return array
