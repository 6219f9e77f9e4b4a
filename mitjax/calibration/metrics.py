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
    """

    title: str
    measure: Callable[[Rows], float | None]
    unit: Unit
    better: Better
    compared: tuple[str, ...] = (AFTER,)
    floor: Callable[[Rows], float] = lambda rows: 0.0
    counts_rows: bool = False


def accuracy(rows: Rows) -> float:
    return rows.mean(rows.correct)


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
    return float(np.sqrt(2 / np.pi * variances).sum() / len(confidence))


def classwise_ece(rows: Rows) -> float | None:
    return None if rows.by_class is None else float(rows.by_class.errors().mean())


def classwise_floor(rows: Rows) -> float | None:
    return None if rows.by_class is None else float(rows.by_class.floors().mean())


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
    "mean_confidence": Metric("Mean confidence", mean_confidence, Unit.RATE, Better.NEITHER, ()),
    "nll": Metric("NLL", nll, Unit.NUMBER, Better.LOWER),
    "brier": Metric("Brier", brier, Unit.NUMBER, Better.LOWER, ()),
    "aurc": Metric("AURC", aurc, Unit.RATE, Better.LOWER, ()),
    "augrc": Metric("AUGRC", augrc, Unit.RATE, Better.LOWER, ()),
    "classwise_ece": Metric("Class-wise ECE", classwise_ece, Unit.RATE, Better.LOWER, ()),
    "classwise_noise_floor": Metric("  its noise floor", classwise_floor, Unit.RATE, Better.NEITHER, ()),
    "equal_mass_ece": Metric("Equal-mass ECE", equal_mass_ece, Unit.RATE, Better.LOWER, ()),
    "ece": Metric("ECE", ece, Unit.RATE, Better.LOWER, (BEFORE, AFTER), ece_floor),
}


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
