"""Trains ERM, and prints its error on the plain training images after each epoch of the last third.

It reads no test figure. The run is an ordinary one, which a sweep with the same folder takes over.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mitjax
from mitjax.data.augmentation import Preprocessing
from mitjax.data.datasets import load_dataset
from mitjax.models.catalogue import build_model
from mitjax.run_files import CHECKPOINTS
from mitjax.runs.folder import RunFolder
from mitjax.runs.stored import as_config
from mitjax.training import step
from mitjax.training.checkpoints import Checkpoints

_BATCH = 250


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    options = parser.parse_args()
    config = mitjax.load_config(f"{Path(__file__).with_name('cifar10_long.py')}:erm")
    config.model.width, config.num_epochs = options.width, options.epochs
    data = load_dataset(config.data)
    config.checkpoint_every_steps = steps_per_epoch = len(data.train) // config.batch_size
    classify = None

    def measure(_: Any = None) -> None:
        nonlocal classify
        checkpoints = Checkpoints(RunFolder(options.workdir).path / CHECKPOINTS)
        newest = max(checkpoints.steps(), default=0)
        if 3 * (epoch := newest // steps_per_epoch) < 2 * options.epochs:
            return
        final = as_config(RunFolder(options.workdir).read_config())
        skeleton, template = step.split_model(build_model(final, len(data.class_names)))
        classify = classify or jax.jit(step.make_classify(skeleton, Preprocessing.from_config(final.data)))
        weights, _ = checkpoints.restore(newest, template)
        batches = (data.train.images(slice(at, at + _BATCH)) for at in range(0, len(data.train), _BATCH))
        labels = np.concatenate([np.argmax(classify(weights, images), 1) for images in batches])
        print(
            json.dumps({"epoch": epoch, "training_error": np.mean(labels != data.train.labels)}), flush=True
        )

    # The callback comes before its epoch is saved, so it measures the epoch before.
    run = mitjax.train(config, options.workdir, on_epoch=measure)
    measure()
    val = run.stored.splits["val"]
    print(json.dumps({"val_accuracy": np.mean(val.logits.argmax(1) == val.labels)}))


if __name__ == "__main__":
    main()
