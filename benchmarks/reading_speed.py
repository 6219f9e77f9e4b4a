"""How long a large CSV file takes to read, beside pandas, and how long one past the limits takes to refuse.

python benchmarks/reading_speed.py
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from mitjax.errors import UserError
from mitjax.predictions.reader import load
from mitjax.predictions.sheet import MAX_ROWS, MAX_SCORES

ROWS, CLASSES, REPEATS = 1_000_000, 10, 5


def tables() -> dict[str, pd.DataFrame]:
    random = np.random.default_rng(0)
    logits, labels = random.standard_normal((ROWS, CLASSES), np.float32), random.integers(CLASSES, size=ROWS)
    logits[np.arange(ROWS), labels] += 2
    names, ids = np.array(list("abcdefghij")), [f"{row}.png" for row in range(ROWS)]
    numbered = pd.DataFrame(logits).add_prefix("logit_").assign(label=labels)
    named = pd.DataFrame(softmax(logits.astype(np.float64), axis=1), columns=names)
    return {
        "Logits, float32": numbered,
        "Logits, four decimals": numbered.round(4),
        "Named probabilities, float64, with ids": named.assign(id=ids, label=names[labels]),
    }


def seconds(read: Callable[[Path], object], path: Path) -> float:
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def refuse(path: Path) -> None:
    try:
        load(path)
    except UserError as error:
        if "too large" in str(error):
            return
    raise SystemExit("The file was not refused for its size.")


def write_repeated(path: Path, classes: int, rows: int) -> None:
    with path.open("w") as file:
        file.write("".join(f"logit_{index}," for index in range(classes)) + "label\n")
        for _ in range(rows // 1000 + 1):
            file.write(("0.5," * classes + "1\n") * 1000)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.csv")
        print(f"| {ROWS:,} × {CLASSES} | MB | mitjax | pandas | Ratio |\n|---|---|---|---|---|")
        for name, table in tables().items():
            table.to_csv(path, index=False)
            # In turns, so that a busy moment slows both.
            times = [(seconds(load, path), seconds(pd.read_csv, path)) for _ in range(REPEATS)]
            (ours, theirs), size = np.min(times, axis=0), path.stat().st_size / 1e6
            print(f"| {name} | {size:.0f} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |")

        print("\n| Past the limit on | MB | Refused in |\n|---|---|---|")
        for name, classes, rows in (("rows", CLASSES, MAX_ROWS), ("scores", 1000, MAX_SCORES // 1000)):
            write_repeated(path, classes, rows)
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {seconds(refuse, path):.1f} s |")


if __name__ == "__main__":
    main()
