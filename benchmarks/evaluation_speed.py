"""`mitjax evaluate` on 10,000 image files, beside the bare forward pass. `docs/ship.md` has the figures.

python benchmarks/evaluation_speed.py
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import mitjax

CLASSES, SIDE, BATCH = 10, 32, 64


def write_images(folder: Path, count: int) -> np.ndarray:
    pixels = np.random.default_rng(count).integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        (parent := folder / f"class{index % CLASSES}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(parent / f"{index}.png")
    return pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_images(root / "train", 300)
        pixels = write_images(root / "set", options.images)
        keys = {"data.path": root / "train", "data.cache_dir": root / "cache", "num_epochs": 0}
        run = mitjax.train(mitjax.load_config("configs/custom.py:erm", keys), root / "run")
        # The compiled network, on pixels that are already in memory.
        forward, batches = (
            run.batch_logits,
            pixels[: len(pixels) // BATCH * BATCH].reshape(-1, BATCH, SIDE, SIDE, 3),
        )
        forward(batches[0]).block_until_ready()
        command = [sys.executable, "-m", "mitjax", "evaluate", run.path, "--data", f"set={root / 'set'}"]
        jobs = {
            "Bare forward pass": lambda: [forward(batch).block_until_ready() for batch in batches],
            "`mitjax.evaluate`": lambda: mitjax.evaluate(run, {"set": root / "set"}),
            "The command": lambda: subprocess.run(command, check=True, capture_output=True),
        }
        seconds = np.empty((options.rounds, len(jobs)))
        for turn, index in np.ndindex(seconds.shape):  # In turns, so that all meet the same noise.
            start = time.perf_counter()
            list(jobs.values())[index]()
            seconds[turn, index] = time.perf_counter() - start
    print("| | Seconds | Ratio |\n|---|--:|--:|")
    for name, own in zip(jobs, seconds.T, strict=True):
        ratios = own / seconds[:, 0]
        spread = f"{ratios.min():.2f}–{ratios.max():.2f}"
        print(f"| {name} | {np.median(own):.1f} | {np.median(ratios):.2f} ({spread}) |")


if __name__ == "__main__":
    main()
