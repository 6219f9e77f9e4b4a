"""What a run writes beside its checkpoints: its logs and, at its end, its logits, diagram and results."""

import dataclasses
import functools
import importlib.metadata
import io
import json
import platform
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from mitjax.calibration.assessment import Assessor
from mitjax.data.splits import Dataset
from mitjax.errors import Caveat
from mitjax.predictions.provenance import Provenance
from mitjax.run_files import EPOCH_LOG, EVENTS, LOGITS, RELIABILITY, RESULTS
from mitjax.runs.folder import RunFolder
from mitjax.runs.logits import SplitLogits, write_logits
from mitjax.runs.stored import StoredRun
from mitjax.training.checkpoint_format import Progress
from mitjax.training.devices import Devices
from mitjax.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorflow-datasets", "numpy")
_UNTRAINED = (
    "num_epochs is 0, so the model's last layer is random, with pretrained weights too. Its labels and "
    "confidences mean nothing. Train for at least one epoch."
)


def write_logs(folder: RunFolder, progress: Progress) -> None:
    """metrics.jsonl and the TensorBoard events. Both are written whole, from the history of the epochs."""
    lines = [json.dumps(epoch) + "\n" for epoch in progress.history]
    folder.write(EPOCH_LOG, "".join(lines).encode())
    # In place: a running TensorBoard holds the file open, and would not notice a replacement.
    (folder.path / EVENTS).write_bytes(b"".join(map(_events, lines)))


@functools.lru_cache(maxsize=65536)
def _events(line: str) -> bytes:
    """One epoch's records. The writer gets a scratch folder, since it chooses its own file's name."""
    from tensorboardX import SummaryWriter  # It imports PyTorch where that is installed, which takes seconds.

    epoch = json.loads(line)
    tags = {"train_loss": "train/loss", "learning_rate": "train/learning_rate"}
    tags |= {key: key.replace("_", "/", 1) for key in epoch if key.startswith("val_")}
    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for key, tag in tags.items():
                if epoch[key] is not None:
                    writer.add_scalar(tag, epoch[key], epoch["step"], walltime=epoch["time"])
        return next(Path(scratch).iterdir()).read_bytes()


def write_results(
    folder: RunFolder,
    config: ConfigDict,
    dataset: Dataset,
    devices: Devices,
    progress: Progress,
    logits: Mapping[str, np.ndarray],
) -> None:
    from mitjax.calibration.plots import reliability_figure, render  # Matplotlib would delay the first step.

    splits = {
        name: SplitLogits(logits[name], split.labels, split.file_names() or None, split.relatives)
        for name, split in dataset.held_out.items()
    }
    assessor = Assessor.of(splits["val"].predictions_if_any(), dataset.class_names)
    assessment = assessor.assess(splits["test"].predictions())
    # A user's own model may come trained, and a kept head is. Any other starts with a random head.
    if not (progress.step or config.model.function or config.model.keep_head):
        assessment = dataclasses.replace(assessment, verdict=None, caveats=[Caveat(_UNTRAINED)])
    assessment = dataclasses.replace(assessment, caveats=[*assessment.caveats, *dataset.caveats])
    folder.write(RELIABILITY, render(reliability_figure(assessment.stages, assessment.policy), "png"))
    about_the_run = {
        "dataset": config.data.name,
        "backbone": config.model.name,
        "method": config.method.name,
        "seed": config.seed,
        "n_train": len(dataset.train),
        "num_epochs": config.num_epochs,
        "steps": progress.step,
        "train_seconds": round(progress.seconds, 1),
        "dtype": config.dtype,
        "data_fingerprint": dataset.fingerprint,
        "versions": library_versions(),
        "devices": devices.describe(),
    }
    doubts = [each.text for each in dataset.caveats if each.of_validation]
    results = about_the_run | assessment.figures_json() | {"validation_warnings": doubts}
    stored = StoredRun(folder, results)
    provenance = Provenance(stored.origin, stored.validation_warnings)
    write_logits(archive := io.BytesIO(), dataset.class_names, splits, provenance)
    folder.write(LOGITS, archive.getvalue())
    folder.write_json(RESULTS, results)  # Last, since it marks the run as finished.


def library_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"mitjax": __version__, "python": platform.python_version(), **libraries}
