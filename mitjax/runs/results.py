"""The end of a run: its logits, its diagram and results.json."""

import io
from collections.abc import Mapping

import numpy as np

from mitjax.calibration.summary import assess_logits
from mitjax.predictions.writing import write_logits
from mitjax.runs.experiment import Experiment, library_versions
from mitjax.runs.folder import LOGITS, RELIABILITY, RESULTS
from mitjax.training import hosts
from mitjax.training.devices import Devices
from mitjax.training.progress import Progress

_UNTRAINED = (
    "num_epochs is 0, so the model's last layer is random, with pretrained weights too. Its labels and "
    "confidences mean nothing. Train for at least one epoch."
)


def write_results(
    experiment: Experiment, devices: Devices, progress: Progress, logits: Mapping[str, np.ndarray]
) -> None:
    hosts.on_leader(_write, experiment, devices, progress, logits)


def _write(
    experiment: Experiment, devices: Devices, progress: Progress, logits: Mapping[str, np.ndarray]
) -> None:
    from mitjax.calibration.plots import reliability_figure, render  # Matplotlib would delay the first step.

    config, dataset, folder = experiment.config, experiment.dataset, experiment.folder
    splits = {
        name: (logits[name], split.labels, split.file_names() or None)
        for name, split in dataset.held_out.items()
    }
    write_logits(archive := io.BytesIO(), dataset.class_names, splits)
    folder.write(LOGITS, archive.getvalue())

    summary, stages, policy = assess_logits(
        logits["test"],
        dataset.test.labels,
        logits["val"],
        dataset.val.labels,
        class_names=dataset.class_names,
    )
    # A user's own model may come trained, and a kept head is. Any other starts with a random head.
    if not (progress.step or config.model.function or config.model.keep_head):
        summary |= {"verdict": None, "warnings": [_UNTRAINED], "figure_warnings": []}
    summary["warnings"] += [caveat.text for caveat in dataset.caveats]
    summary["figure_warnings"] += [each.text for each in dataset.caveats if not each.affects_predictions]
    folder.write(RELIABILITY, render(reliability_figure(stages, policy), "png"))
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
    # Last, since it marks the run as finished.
    folder.write_json(RESULTS, about_the_run | summary)
