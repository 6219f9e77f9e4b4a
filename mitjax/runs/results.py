"""The end of a run: its logits, its diagram, results.json and the closing table."""

import importlib.metadata
import io
import platform

import numpy as np
from ml_collections import ConfigDict

from mitjax.calibration.summary import summarize
from mitjax.runs.folder import LOGITS, RELIABILITY, RESULTS, RunFolder
from mitjax.training.progress import Progress
from mitjax.training.trainer import Trainer
from mitjax.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorflow-datasets", "numpy")


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"mitjax": __version__, "python": platform.python_version(), **libraries}


def write_results(
    folder: RunFolder,
    config: ConfigDict,
    trainer: Trainer,
    progress: Progress,
    val_logits: np.ndarray,
    test_logits: np.ndarray,
) -> None:
    from mitjax.calibration.plots import reliability_png  # Matplotlib would delay the first step.

    dataset = trainer.dataset
    archive = io.BytesIO()
    np.savez(
        archive,
        val_logits=val_logits,
        val_labels=dataset.val.labels,
        test_logits=test_logits,
        test_labels=dataset.test.labels,
        class_names=np.array(dataset.class_names, str),
    )
    folder.write(LOGITS, archive.getvalue())
    summary = summarize(test_logits, dataset.test.labels, val_logits, dataset.val.labels)
    summary["warnings"] += [caveat.text for caveat in dataset.caveats]
    folder.write(RELIABILITY, reliability_png(test_logits, dataset.test.labels, summary["temperature"]))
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
        "versions": versions(),
        "devices": trainer.devices.describe(),
    }
    # Last, since it marks the run as finished.
    folder.write_json(RESULTS, about_the_run | summary)
