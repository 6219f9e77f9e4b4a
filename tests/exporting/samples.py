"""Finished runs with chosen weights, made without training."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np

from mitjax.config.user_code import Function
from mitjax.models import torch_layout
from mitjax.models.catalogue import build_model
from mitjax.runs.stored import as_config
from mitjax.training import step
from mitjax.training.checkpoint_format import PROGRESS, Progress
from mitjax.training.checkpoints import Checkpoints

NAMES = ["cat", 'dog, "big"', "vért", "=1+1", "5"]
MEAN, STD, TEMPERATURE = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3], 1.7


def unpack_release(folder):
    with tarfile.open(Path(__file__).parents[1] / "release/e5e57c1.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def make_run(folder, tensors=None, code=None, dtype="float32", size=16, **model):
    """A released run, with another network in it. `code` defines `build`."""
    unpack_release(release := folder.with_name("release"))
    shutil.copytree(release / "finished", folder, ignore=shutil.ignore_patterns("checkpoints", "*.npz"))
    stored, results = (json.loads((folder / name).read_text()) for name in ("config.json", "results.json"))
    if code:
        (file := folder / "model_code.py").write_text(code)
        model = {"function": f"{file}:build", "fingerprint": Function(str(file), "build").fingerprint()}
    stored["dtype"] = dtype
    stored["model"] |= model
    stored["data"] |= {"mean": MEAN, "std": STD, "image_size": size}
    stored["data_summary"] |= {"class_names": NAMES, "image_shape": [size, size, 3]}
    (folder / "config.json").write_text(json.dumps(stored))
    (folder / "results.json").write_text(json.dumps(results | {"temperature": TEMPERATURE}))

    network = build_model(as_config(stored), len(NAMES))
    torch_layout.assign(network, tensors or {})
    record = release / f"finished/checkpoints/{results['steps']}" / PROGRESS
    progress = Progress(**json.loads(record.read_text())["progress"])
    state = step.TrainState(*step.split_model(network)[1], (), np.int32(progress.step), np.uint32(0))
    Checkpoints(folder / "checkpoints").save(state, progress)
    return folder
