"""Streaming's disk, memory, starts and rate, beside bare Pillow, on JPEGs of about 500 × 375. Needs Linux.

python benchmarks/streaming.py [--images 20000]
"""

import argparse
import concurrent.futures
import functools
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import mitjax
from mitjax.data.batches import Batches
from mitjax.data.datasets import load_dataset
from mitjax.data.splits import Split
from mitjax.data.stream import THREADS
from mitjax.methods.pairing import random_partners

SIZE, BATCH_SIZE, CLASSES, DISTINCT_PHOTOS, TIMED_IMAGES, REPEATS = 224, 64, 10, 500, 2048, 5


def encode_photos() -> list[bytes]:
    """Random parts of scikit-learn's two photos, with the noise that brings them near ImageNet's 110 kB."""
    rng, photos, files = np.random.default_rng(0), load_sample_images().images, []
    noise = rng.normal(0, 6, (*photos[0].shape[:2], 1))
    noisy = [Image.fromarray((photo + noise).clip(0, 255).astype(np.uint8)) for photo in photos]
    for number in range(DISTINCT_PHOTOS):
        width, height, left, top = rng.integers((480, 355, 0, 0), (521, 396, 120, 32)).tolist()
        part = noisy[number % 2].crop((left, top, left + width, top + height))
        part.save(file := io.BytesIO(), "JPEG", quality=95)
        files.append(file.getvalue())
    return files


def write_photos(folder: Path, photos: list[bytes], count: int) -> list[Path]:
    """The photos repeat, to save time. A number after the JPEG's end makes each file differ."""
    files = [folder / str(number % CLASSES) / f"{number}.jpg" for number in range(count)]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(photos[number % len(photos)] + str(number).encode())
    return files


def load(folder: Path) -> Split:
    data = mitjax.load_config("configs/imagenet.py").data
    data.path, data.cache_dir = str(folder / "photos"), str(folder / "cache")
    return load_dataset(data).train


def stream(train: Split, count: int) -> int:
    steps = count // BATCH_SIZE
    batches = Batches(train, random_partners, BATCH_SIZE, seed=0).read_from(0, steps, lambda rows: rows)
    return sum(len(a.images) for a, _ in batches)


def start(folder: Path, epochs: int) -> None:
    """In a process of its own, so that the peak memory is that of this start."""
    opened = set()
    sys.addaudithook(lambda event, args: event == "open" and ".jpg" in str(args[0]) and opened.add(args[0]))
    began, train = time.perf_counter(), load(folder)
    seconds = time.perf_counter() - began
    stream(train, epochs * len(train))
    # Not getrusage, whose peak carries over from the parent process.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
    print(f"ready in {seconds:.1f} s, {len(opened):,} files opened, peak memory {peak} MiB")


def bare(files: list[Path], finish: Callable[[Image.Image], object]) -> int:
    def decode(part: list[Path]) -> None:
        for file in part:
            with Image.open(file) as picture:
                finish(picture)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(decode, [files[first::THREADS] for first in range(THREADS)]))
    return len(files)


def compare_rates(folder: Path, files: list[Path]) -> None:
    finishes = {
        "Pillow, decoding alone": lambda picture: picture.load(),
        "Pillow, decoding to an RGB array": lambda picture: np.asarray(picture.convert("RGB")),
        f"Pillow, the same at {SIZE} pixels": lambda picture: np.asarray(
            picture.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        ),
    }
    ways = {"Streaming": functools.partial(stream, load(folder), len(files))}
    ways |= {name: functools.partial(bare, files, finish) for name, finish in finishes.items()}
    rates: dict[str, list[np.ndarray]] = {name: [] for name in ways}
    for _ in range(REPEATS):  # In turns, so that a slow spell of the machine hits all alike.
        for name, way in ways.items():
            began = clocks()
            rates[name].append(way() / (clocks() - began))
    medians = {name: np.median(each, axis=0) for name, each in rates.items()}
    print(f"Images a second on {THREADS} threads, and streaming's share of that (median of {REPEATS}):")
    for name, (by_wall, by_cpu) in medians.items():
        of_wall, of_cpu = medians["Streaming"] / (by_wall, by_cpu)
        print(f"  {name:34} wall time {by_wall:5,.0f} {of_wall:5.0%}   CPU time {by_cpu:5,.0f} {of_cpu:5.0%}")


def clocks() -> np.ndarray:
    """Wall time, and the CPU time of all threads, which other jobs on the machine disturb less."""
    return np.array([time.perf_counter(), time.process_time()])


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000, help="1,000 or more")
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        return start(Path(options.start[0]), int(options.start[1]))
    photos = encode_photos()
    for count in (options.images // 4, options.images):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            files = write_photos(folder / "photos", photos, count)
            size = bytes_in(folder / "photos")
            print(f"{count:,} files of {size / 1e6:,.0f} MB")
            for epochs, title in enumerate(("First start", "Second start, and an epoch")):
                command = [sys.executable, __file__, "--start", scratch, str(epochs)]
                child = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
                print(f"  {title}: {child.stdout.strip()}")
            print(f"  The cache is {bytes_in(folder / 'cache') / size:.3f} times the files", flush=True)
            if count == options.images:
                compare_rates(folder, files[: min(TIMED_IMAGES, count // 2)])


if __name__ == "__main__":
    main()
