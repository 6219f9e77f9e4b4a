"""A finished run as a function from images to calibrated probabilities."""

import math
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL import Image
from scipy import special

from mitjax.config.defaults import default_config, flatten
from mitjax.config.user_code import Function, importable
from mitjax.config.validation import validate
from mitjax.data import images
from mitjax.data.augmentation import Preprocessing
from mitjax.errors import UserError
from mitjax.models import user_models
from mitjax.models.building import build_model
from mitjax.runs.folder import CHECKPOINTS, CONFIG, RESULTS, RunFolder
from mitjax.runs.start import MODEL_CODE, without_pretrained
from mitjax.training import step
from mitjax.training.checkpoints import Checkpoints, DamagedCheckpoint
from mitjax.training.optimizer import make_optimizer, make_schedule

BATCH_SIZE = 64
_RESTORE = "Restore the run's folder from a copy, or train again in a new one."

Picture = np.ndarray | Image.Image


class Classifier:
    """Call it with uint8 images of any size. It runs on one device.

    Attributes:
        class_names: The class of each column of the probabilities.
        image_size: The side to which images are resized.
        temperature: What divides the logits; None if the run had no validation images.
        warnings: The run's reasons to doubt that temperature.
    """

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        folder = RunFolder(workdir)
        results, stored = folder.read_results(), folder.read_config()
        try:
            config = _as_config(stored)
            self.class_names = [str(name) for name in stored["data_summary"]["class_names"]]
            self.image_size = int(stored["data_summary"]["image_shape"][0])
            self.temperature = _temperature(results)
            self.warnings = _doubts(results)
            steps = int(results["steps"])
            preprocessing = Preprocessing.from_config(config.data)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"{CONFIG} or {RESULTS} in {folder} is damaged ({type(error).__name__}: {error})\n{_RESTORE}"
            ) from error
        checkpoints = Checkpoints(folder.path / CHECKPOINTS)
        if steps not in checkpoints.steps():
            raise UserError(f"{folder} lacks its final checkpoint, {CHECKPOINTS}/{steps}. {_RESTORE}")

        optimizer = make_optimizer(make_schedule(config, steps), config.momentum, config.weight_decay)
        model = _rebuild(folder, config, len(self.class_names))
        skeleton, template = step.initial_state(model, optimizer, config.seed)
        try:
            state, _ = checkpoints.restore(steps, template)
        except DamagedCheckpoint as error:
            raise UserError(f"{error}\n{_RESTORE}") from error
        self._state = jax.device_put(state._replace(optimizer=()))
        self._classify = jax.jit(step.make_classify(skeleton, preprocessing))

    def __call__(self, pictures: Picture | Iterable[Picture]) -> np.ndarray:
        """Gives [images, classes] for a batch or a list, and [classes] for a single image."""
        if isinstance(pictures, str | bytes | os.PathLike):
            raise UserError("Give pixels, not a file's name: open it with PIL.Image.open.")
        if isinstance(pictures, jax.Array):
            pictures = np.asarray(pictures)
        if isinstance(pictures, Image.Image) or (
            isinstance(pictures, np.ndarray) and images.is_image_shape(pictures.shape)
        ):
            return self([pictures])[0]
        logits, batch = [np.empty((0, len(self.class_names)))], []
        for picture in pictures:
            batch.append(images.to_pixels(_checked(picture), self.image_size))
            if len(batch) == BATCH_SIZE:
                logits.append(self._logits(batch))
                batch = []
        logits += [self._logits(batch)] if batch else []
        return special.softmax(np.concatenate(logits) / (self.temperature or 1.0), axis=1)

    def _logits(self, batch: list[np.ndarray]) -> np.ndarray:
        # Padded to one of three sizes, since each size is compiled.
        size = next(size for size in (1, 8, BATCH_SIZE) if size >= len(batch))
        padded = np.stack(batch + batch[-1:] * (size - len(batch)))
        return np.asarray(self._classify(self._state, padded))[: len(batch)]


def load_run(workdir: str | os.PathLike[str]) -> Classifier:
    """Loads a finished run, as a callable from uint8 images to calibrated probabilities.

    It needs only the run's folder. If the run has a `model.function`, this runs that code.
    An unfinished, damaged or newer run raises a ValueError.
    """
    classifier = Classifier(workdir)
    for warning in classifier.warnings:
        warnings.warn(warning, stacklevel=2)
    return classifier


def _as_config(stored: Mapping[str, Any]) -> ConfigDict:
    config, values = default_config(), flatten(stored)
    config.update_from_flattened_dict({key: values[key] for key in flatten(config) if key in values})
    validate(config)
    if config.data.mean is None or config.data.std is None:
        raise ValueError("it gives no normalisation")
    return config


def _temperature(results: Mapping[str, Any]) -> float | None:
    temperature = results["temperature"]
    if temperature is not None and not 0 < temperature < math.inf:
        raise ValueError(f"the temperature is {temperature}")
    return temperature


def _doubts(results: Mapping[str, Any]) -> list[str]:
    if results["temperature"] is None:
        return ["The run had no validation images, so it has no temperature: the confidences are unscaled."]
    # Predictions do not use the temperature of the paper's grid.
    return [text for text in results["warnings"] if "validation" in text and "paper's" not in text]


def _rebuild(folder: RunFolder, config: ConfigDict, num_classes: int) -> nnx.Module:
    if not config.model.function:
        return build_model(without_pretrained(config), num_classes)
    function = Function.parse(config.model.function)
    if function.file is None:
        return user_models.build(function, config, num_classes)
    if not (folder.path / MODEL_CODE).exists():
        raise UserError(f"{folder} lacks {MODEL_CODE}, its copy of {function.file.name}. {_RESTORE}")
    # The modules that lay beside the original are found for as long as they stay there.
    with tempfile.TemporaryDirectory() as scratch, importable(function.file.parent):
        local = Path(scratch, MODEL_CODE) if folder.is_remote else Path(folder.path / MODEL_CODE)
        if folder.is_remote:
            local.write_bytes((folder.path / MODEL_CODE).read_bytes())
        kept = function._replace(home=str(local))
        if kept.fingerprint() != config.model.fingerprint:
            raise UserError(f"{MODEL_CODE} in {folder} is not the code that was trained. {_RESTORE}")
        return user_models.build(kept, config, num_classes)


def _checked(picture: Any) -> Picture:
    if isinstance(picture, Image.Image):
        return picture
    array = np.asarray(picture)
    if array.dtype != np.uint8 or not images.is_image_shape(array.shape):
        raise UserError(
            f"An image is {array.dtype} of the shape {array.shape}. Give uint8 pixels from 0 to 255, not "
            "normalised, as (height, width, 3); grey and RGBA also work."
        )
    return array
