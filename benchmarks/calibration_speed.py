"""Time and memory of `calibrate` and `compare`, and the temperature fit beside its peers. Linux only.

    python benchmarks/calibration_speed.py

netcal is measured if it is installed. It needs PyTorch, so give it an environment of its own.
"""

import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy.special import log_softmax, softmax

AUTO = "calibrate --calibrator auto --coverage 0.9"
# command, rows in each of test and validation, classes, dtype
CASES = [
    ("calibrate", 10_000, 10, "float32"),
    (AUTO, 10_000, 10, "float32"),
    ("calibrate", 100_000, 10, "float32"),
    ("calibrate", 10_000, 100, "float32"),
    ("compare", 10_000, 100, "float32"),
    ("compare", 100_000, 100, "float32"),
    ("calibrate", 5_000, 1_000, "float32"),
    ("calibrate", 50_000, 1_000, "float32"),
    ("calibrate", 50_000, 1_000, "float64"),
    (AUTO, 50_000, 1_000, "float32"),
]


def overconfident(rows: int, classes: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Logits whose best temperature is about 1.7. The labels are the same for every seed."""
    labels, signal = np.arange(rows) % classes, 4.0
    logits = np.random.default_rng(seed).standard_normal((rows, classes), np.float32)
    logits[np.arange(rows), labels] += signal
    return 1.7 * signal * logits, labels


def save(path: Path, rows: int, classes: int, dtype: str, seed: int) -> None:
    arrays = {}
    for offset, split in enumerate(("test", "val")):
        logits, labels = overconfident(rows, classes, 2 * seed + offset)
        arrays |= {f"{split}_logits": logits.astype(dtype), f"{split}_labels": labels}
    np.savez(path, **arrays)


def in_new_process(function: Callable, *arguments):
    """Keeps this process small: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_command(command: str, rows: int, classes: int, dtype: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{seed}.npz") for seed in range(2 if command == "compare" else 1)]
        for seed, file in enumerate(files):
            in_new_process(save, file, rows, classes, dtype, seed)
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "mitjax", *command.split(), *files], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{command} failed.")
        return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def mitjax_fit(logits: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
    import optax  # noqa: F401  No library's import is timed.

    from mitjax import fit_temperature

    return lambda: fit_temperature(logits, labels)


def sklearn_fit(logits: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
    # What CalibratedClassifierCV(method="temperature") runs, without the cost of its wrapping.
    from sklearn.calibration import _TemperatureScaling

    return lambda: 1 / float(_TemperatureScaling().fit(logits, labels).beta_)


def netcal_fit(logits: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
    from netcal.scaling import TemperatureScaling

    # netcal takes probabilities. On float32 ones, version 1.4.0 stays at T = 1.
    probabilities = softmax(logits.astype(np.float64), axis=1)
    return lambda: 1 / np.ravel(TemperatureScaling().fit(probabilities, labels).temperature).item()


def measure_fit(prepare: Callable) -> tuple[float, float, float]:
    """The first call in a new process, so any compilation counts."""
    logits, labels = overconfident(50_000, 1_000, seed=0)
    fit = prepare(logits, labels)
    start = time.perf_counter()
    temperature = fit()
    seconds = time.perf_counter() - start
    log_probabilities = log_softmax(logits.astype(np.float64) / temperature, axis=1)
    return seconds, temperature, -log_probabilities[np.arange(len(labels)), labels].mean()


def main() -> None:
    print("| Command | Rows × classes | Type | Seconds | Peak memory |\n| --- | --- | --- | --- | --- |")
    for command, rows, classes, dtype in CASES:
        seconds, gigabytes = measure_command(command, rows, classes, dtype)
        print(
            f"| `{command}` | {rows:,} × {classes:,} | {dtype} | {seconds:.1f} | {gigabytes:.2f} GB |",
            flush=True,
        )

    print("\n| Fit on 50,000 × 1,000 | Seconds | T | NLL |\n| --- | --- | --- | --- |")
    for name, prepare in {"mitjax": mitjax_fit, "sklearn": sklearn_fit, "netcal": netcal_fit}.items():
        if importlib.util.find_spec(name) is None:
            print(f"| {name} | not installed | | |")
            continue
        seconds, temperature, nll = in_new_process(measure_fit, prepare)
        print(f"| {name} | {seconds:.1f} | {temperature:.6f} | {nll:.10f} |", flush=True)


if __name__ == "__main__":
    main()
