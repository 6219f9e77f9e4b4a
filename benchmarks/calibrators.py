"""The calibrators and the prediction sets beside probmetrics and MAPIE: quality, agreement and speed.

    pip install probmetrics numba mapie
    python benchmarks/calibrators.py MODEL.npz ...

Each file holds `val_logits`, `val_labels`, `test_logits` and `test_labels`.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from mapie.classification import SplitConformalClassifier
from probmetrics.calibrators.logistic import SMSCalibrator
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

import mitjax

METHODS = ("none", "temperature", "isotonic", "vector", "matrix", "auto")
COVERAGE = 0.9


class Identity(ClassifierMixin, BaseEstimator):
    """A classifier whose inputs are its probabilities, since MAPIE takes a model and not its outputs."""

    def fit(self, probabilities: np.ndarray, _: None = None) -> "Identity":
        self.classes_, self.n_features_in_ = np.arange(probabilities.shape[1]), probabilities.shape[1]
        return self

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)


def fastest(*jobs: Callable[[], object]) -> list[float]:
    """The least of five turns each, so that neither compilation nor a busy moment counts."""

    def seconds(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    return np.min([[seconds(job) for job in jobs] for _ in range(5)], axis=0).tolist()


def measure(path: Path) -> tuple[str, str]:
    data = np.load(path)
    val, val_labels, test, labels = (data[f"{s}_{a}"] for s in ("val", "test") for a in ("logits", "labels"))
    val_p, test_p = (softmax(logits.astype(np.float64), axis=1) for logits in (val, test))

    def their_matrix() -> SMSCalibrator:
        return SMSCalibrator().fit(val_p, val_labels)

    def their_sets() -> np.ndarray:
        sets = SplitConformalClassifier(Identity().fit(val_p), COVERAGE, "lac")
        return sets.conformalize(val_p, val_labels).predict_set(test_p)[1][..., 0]

    def our_sets() -> np.ndarray:
        return mitjax.fit_calibrator(val, val_labels, "none", coverage=COVERAGE).sets(test)

    fits = [mitjax.fit_calibrator(val, val_labels, method) for method in METHODS]
    outputs = [*(fit(test) for fit in fits), their_matrix().predict_proba(test_p)]
    nlls = [f"{-np.log(each[np.arange(len(labels)), labels]).mean():.4f}" for each in outputs]
    nlls[-2] += f" ({fits[-1].method})"
    times = fastest(
        lambda: mitjax.fit_calibrator(val, val_labels, "matrix"), their_matrix, our_sets, their_sets
    )
    name = f"{path.stem}, {len(val):,} × {val.shape[1]}"
    agreement = f"{(our_sets() == their_sets()).all(axis=1).mean():.2%}"
    return row(name, *nlls), row(name, *(f"{seconds:.3f}" for seconds in times), agreement)


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    warnings.simplefilter("ignore")
    quality, speed = zip(*map(measure, parser.parse_args().files), strict=True)
    for head, rows in (
        (["Test NLL", *METHODS, "probmetrics"], quality),
        (["Seconds", "matrix", "probmetrics", "sets", "MAPIE", "Equal sets"], speed),
    ):
        print(row(*head), row(*["---"] * len(head)), *rows, "", sep="\n")


if __name__ == "__main__":
    main()
