"""What a frozen DINOv2 with five folds costs, in forward passes over the photos.

    python benchmarks/frozen_run.py PHOTOS [--size 224] [--accuracy]

The whole run is timed, from reading the weights to writing the results. Another seed runs before it, to
prepare the data and compile. --accuracy also trains with random crops, which run the body at every step.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import mitjax
from mitjax import console
from mitjax.runs.experiment import run_experiment
from mitjax.runs.trained import Run
from mitjax.training import process
from mitjax.training.trainer import TrainerCache

FORWARD_BATCHES = (4, 16)


def timed(work: Callable[[], Any]) -> tuple[float, float, Any]:
    """Seconds on the clock and of the CPUs, and the result."""
    clock, cpu = time.perf_counter(), time.process_time()
    result = work()
    return time.perf_counter() - clock, time.process_time() - cpu, result


def forward_seconds(run: Run, batch_size: int) -> tuple[float, float]:
    """With the pixels in memory."""
    dataset = run.stored.dataset
    pixels = np.concatenate([split.images(slice(None)) for split in (dataset.train, dataset.test)])
    batches = pixels[: len(pixels) // batch_size * batch_size].reshape(-1, batch_size, *pixels.shape[1:])
    jax.block_until_ready(run.batch_logits(batches[0]))
    clock, cpu, _ = timed(lambda: jax.block_until_ready([run.batch_logits(batch) for batch in batches]))
    scale = len(pixels) / (batch_size * len(batches))
    return clock * scale, cpu * scale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", help="anything that data.path takes")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--accuracy", action="store_true")
    args = parser.parse_args()
    process.step_on_main_thread()
    hooks, trainers = process.take_over(), TrainerCache()
    console.hide_progress()
    keys = {"data.path": args.photos, "data.image_size": args.size, "data.folds": 5}
    keys |= {"model.pretrained": "facebook/dinov2-small", "model.freeze": True}

    with tempfile.TemporaryDirectory() as scratch:

        def train(name: str, changes: dict[str, Any]) -> Run:
            config = mitjax.load_config("configs/custom.py:erm", keys | changes)
            return run_experiment(config, f"{scratch}/{name}", hooks, make_trainer=trainers.build)

        train("first", {"seed": 1})
        clock, cpu, run = timed(lambda: train("timed", {}))
        least_clock, least_cpu = np.min([forward_seconds(run, size) for size in FORWARD_BATCHES], 0)
        print(f"One forward pass: {least_clock:.1f} s, and {least_cpu:.1f} s of CPU")
        print(f"The whole run:    {clock:.1f} s, and {cpu:.1f} s of CPU")
        print(f"Ratio:            {clock / least_clock:.2f}, and {cpu / least_cpu:.2f} by CPU")
        if args.accuracy:
            cropped = train(
                "cropped", {"data.folds": 0, "data.val_size": 0, "data.crop_padding": args.size // 8}
            )
            accuracies = run.results["accuracy"], cropped.results["accuracy"]
            print("Test accuracy:    {:.1%}, and {:.1%} with crops".format(*accuracies))


if __name__ == "__main__":
    main()
