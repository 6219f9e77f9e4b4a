"""Writes CIFAR-10 with its splits exchanged: 10,000 images to train and validate on, 50,000 to test on."""

import argparse
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_RECORD_BYTES = 1 + 3 * 32 * 32


def join(files: Iterable[Path], out: Path) -> None:
    """In the order of their bytes, so that every copy of CIFAR-10 gives the same splits."""
    records = np.concatenate([np.fromfile(file, f"V{_RECORD_BYTES}") for file in files])
    np.sort(records).tofile(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path, help="the unpacked folder cifar-10-batches-bin")
    parser.add_argument("out", type=Path, help="a new folder, for data.path")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    join([options.cifar / "test_batch.bin"], options.out / "data_batch_1.bin")
    join([options.cifar / f"data_batch_{n}.bin" for n in range(1, 6)], options.out / "test_batch.bin")
    shutil.copy(options.cifar / "batches.meta.txt", options.out)


if __name__ == "__main__":
    main()
