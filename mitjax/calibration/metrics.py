"""The metrics by name. Summaries, comparisons and reports all read this table: to add one, add a row."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mitjax.calibration import bins
from mitjax.calibration.predictions import Rows

# A metric's key before calibration is its name. After it, the key has this prefix.
BEFORE, AFTER = "", "calibrated_"

_KNOWN_ACCEPTED_PERCENT = 95


class Unit(enum.Enum):
    RATE = "a fraction in files, and a percentage in tables"
    NUMBER = "shown as it is"


class Better(enum.IntEnum):
    HIGHER, LOWER, NEITHER = 1, -1, 0


class Metric(NamedTuple):
    """A figure that sums up a model's rows.

    Attributes:
        measure: Gives None if the rows lack what it needs. If compared, it must respect their `shares`.
        compared: Whether `compare` and `report` judge it `BEFORE` calibration, `AFTER` it, or both.
        floor: What a perfectly calibrated model would score on these rows by chance, if that is not 0.
        counts_rows: Whether it moves in steps of one row.
        is_shown: Whether the table of one model has it. The JSON always does.
    """

    title: str
    measure: Callable[[Rows], float | None]
    unit: Unit
    better: Better
    compared: tuple[str, ...] = (AFTER,)
    floor: Callable[[Rows], float] = lambda rows: 0.0
    counts_rows: bool = False
    is_shown: bool = True


def accuracy(rows: Rows) -> float:
    return rows.mean(rows.correct)


def balanced_accuracy(rows: Rows) -> float | None:
    """The mean recall of the classes that the rows hold."""
    if rows.labels is None:
        return None
    _, members, counts = np.unique(rows.labels, return_inverse=True, return_counts=True)
    return float(np.mean(np.bincount(members, rows.correct) / counts))


def roc_auc(rows: Rows) -> float | None:
    scores = _positives_and_negatives(rows)
    return None if scores is None else float(_share_below(*scores).mean())


def average_precision(rows: Rows) -> float | None:
    """The precision at each positive row's own score, averaged. Equal scores are taken together."""
    if (scores := _positives_and_negatives(rows)) is None:
        return None
    true, false = (len(each) - each.searchsorted(scores[0]) for each in scores)
    return float(np.mean(true / (true + false)))


def _positives_and_negatives(rows: Rows) -> list[np.ndarray] | None:
    """Their sorted scores, if there are two classes and the rows hold both."""
    if rows.log_odds is None:
        return None
    scores = [np.sort(rows.log_odds[rows.labels == label]) for label in (1, 0)]
    return scores if all(map(len, scores)) else None


def mean_confidence(rows: Rows) -> float:
    return rows.mean(rows.confidence)


def nll(rows: Rows) -> float | None:
    return mean if rows.nll is not None and math.isfinite(mean := rows.mean(rows.nll)) else None


def brier(rows: Rows) -> float | None:
    return None if rows.brier is None else max(rows.mean(rows.brier), 0.0)


def equal_mass_ece(rows: Rows) -> float:
    return bins.equal_mass_ece(rows.confidence, rows.correct, rows.num_bins, rows.shares)


def ece(rows: Rows) -> float:
    return bins.ece(rows.confidence, rows.correct, rows.num_bins, rows.shares)


def ece_floor(rows: Rows) -> float:
    """In closed form: each bin's gap is nearly normal, and this sums their mean absolute values."""
    confidence = rows.confidence
    variances = np.bincount(bins.equal_width_bins(confidence, rows.num_bins), confidence * (1 - confidence))
    return float(np.sqrt(2 / np.pi * rows.design_effect() * variances).sum() / len(confidence))


def classwise_ece(rows: Rows) -> float | None:
    return None if rows.by_class is None else float(rows.by_class.errors().mean())


def classwise_floor(rows: Rows) -> float | None:
    return None if rows.by_class is None else float(rows.by_class.floors(rows.design_effect()).mean())


def mistakes_by_rank(rows: Rows) -> np.ndarray:
    """Entry k: the mistakes among the k + 1 most confident rows. Equally confident rows share theirs."""
    _, members, counts = np.unique(-rows.confidence, return_inverse=True, return_counts=True)
    return np.repeat(np.bincount(members, ~rows.correct) / counts, counts).cumsum()


def aurc(rows: Rows) -> float:
    """The error among accepted rows, averaged over every number of rows that could be accepted."""
    return float(np.mean(mistakes_by_rank(rows) / np.arange(1, len(rows.correct) + 1)))


def augrc(rows: Rows) -> float:
    """Likewise for the share of all rows that are accepted and wrong (Traub et al., 2024)."""
    return float(np.trapezoid([0, *mistakes_by_rank(rows)]) / len(rows.correct) ** 2)


METRICS = {
    "accuracy": Metric("Accuracy", accuracy, Unit.RATE, Better.HIGHER, (BEFORE,), counts_rows=True),
    "balanced_accuracy": Metric("Balanced accuracy", balanced_accuracy, Unit.RATE, Better.HIGHER, ()),
    "roc_auc": Metric("ROC AUC", roc_auc, Unit.RATE, Better.HIGHER, ()),
    "average_precision": Metric("Average precision", average_precision, Unit.RATE, Better.HIGHER, ()),
    "mean_confidence": Metric("Mean confidence", mean_confidence, Unit.RATE, Better.NEITHER, ()),
    "nll": Metric("NLL", nll, Unit.NUMBER, Better.LOWER),
    "brier": Metric("Brier", brier, Unit.NUMBER, Better.LOWER, ()),
    "aurc": Metric("AURC", aurc, Unit.RATE, Better.LOWER, (), is_shown=False),
    "augrc": Metric("AUGRC", augrc, Unit.RATE, Better.LOWER, (), is_shown=False),
    "classwise_ece": Metric("Class-wise ECE", classwise_ece, Unit.RATE, Better.LOWER, ()),
    "classwise_noise_floor": Metric("  its noise floor", classwise_floor, Unit.RATE, Better.NEITHER, ()),
    "equal_mass_ece": Metric("Equal-mass ECE", equal_mass_ece, Unit.RATE, Better.LOWER, (), is_shown=False),
    "ece": Metric("ECE", ece, Unit.RATE, Better.LOWER, (BEFORE, AFTER), ece_floor),
}


# The key of each ECE in a summary, and that of its noise floor.
FLOORS = {"ece": "unscaled_noise_floor", "calibrated_ece": "noise_floor"}


def measure_all(rows: Rows) -> dict[str, float | None]:
    return {name: metric.measure(rows) for name, metric in METRICS.items()}


def compared_metrics(*prefixes: str) -> dict[str, Metric]:
    """The metrics that get a verdict, by their keys and with rates first. `prefixes` narrows the choice."""
    rates_first = sorted(METRICS.items(), key=lambda entry: entry[1].unit is not Unit.RATE)
    return {
        prefix + name: metric._replace(title=f"Calibrated {metric.title}") if prefix == AFTER else metric
        for prefix in prefixes or (BEFORE, AFTER)
        for name, metric in rates_first
        if prefix in metric.compared
    }


def compared_after_any_calibrator(*prefixes: str) -> dict[str, Metric]:
    """Unlike a temperature, other calibrators can change the first choice."""
    accuracy = {AFTER + "accuracy": METRICS["accuracy"]._replace(title="Calibrated accuracy")}
    return compared_metrics(*prefixes) | accuracy


def separation(known: np.ndarray, unknown: np.ndarray) -> dict[str, float]:
    """How well confidence tells images of the known classes, which are the positives, from those of none.

    Gives AUROC with DeLong's standard error, and the share of unknown images accepted with 95% of known ones.
    """
    known, unknown = np.sort(known), np.sort(unknown)
    wins, losses = _share_below(known, unknown), _share_below(unknown, known)
    threshold = known[len(known) * (100 - _KNOWN_ACCEPTED_PERCENT) // 100]
    variance = sum(each.var() / max(len(each) - 1, 1) for each in (wins, losses))
    return {
        "auroc": float(wins.mean()),
        "auroc_standard_error": float(np.sqrt(variance)),
        "fpr95": float(np.mean(unknown >= threshold)),
    }


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    return (others.searchsorted(values, "left") + others.searchsorted(values, "right")) / (2 * len(others))
