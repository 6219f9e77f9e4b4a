"""What a run's model starts from, and what of that its folder keeps."""

import copy
from typing import Any

from ml_collections import ConfigDict

from mitjax.config.user_code import Function
from mitjax.runs.folder import CHECKPOINTS, RunFolder
from mitjax.training.checkpoints import Checkpoints

MODEL_CODE = "model_code.py"


def resumed_config(folder: RunFolder | None) -> dict[str, Any] | None:
    """The stored config, if the run has gone far enough to hold weights of its own."""
    if folder is None or not folder.holds_run():
        return None
    has_weights = folder.is_finished() or Checkpoints(folder.path / CHECKPOINTS).steps()
    return folder.read_config() if has_weights else None


def without_pretrained(config: ConfigDict) -> ConfigDict:
    """The config of the same network, for a checkpoint to fill."""
    config = copy.deepcopy(config)
    config.model.pretrained = None
    return config


def keep_model_code(folder: RunFolder, config: ConfigDict) -> None:
    """Copies the file of `model.function` into the run, so that the folder works wherever it goes."""
    if config.model.function and (file := Function.parse(config.model.function).file):
        folder.write(MODEL_CODE, file.read_bytes())
