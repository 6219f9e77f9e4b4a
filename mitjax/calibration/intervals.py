"""A 95% interval and a verdict for the difference between two models."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from mitjax.calibration.metrics import Metric, compared_metrics
from mitjax.calibration.resampling import Estimate

MIN_ROWS = 30


def judge_all(
    a: Sequence[Mapping[str, Estimate]], b: Sequence[Mapping[str, Estimate]], num_rows: int
) -> dict[str, dict[str, Any]]:
    """Judges each metric that every seed of both sides has."""
    return {
        key: judge([seed[key] for seed in a], [seed[key] for seed in b], metric, num_rows)
        for key, metric in compared_metrics().items()
        if all(key in seed for seed in (*a, *b))
    }


def judge(a: Sequence[Estimate], b: Sequence[Estimate], metric: Metric, num_rows: int) -> dict[str, Any]:
    """B − A for one metric, each side being the mean over its seeds."""
    mean_a, mean_b = (float(np.mean([seed.value for seed in side])) for side in (a, b))
    difference, reach = mean_b - mean_a, _half_width(a, b, num_rows)
    if metric.counts_rows and reach > 0:
        reach += 0.5 / num_rows  # Half a step, which matters when the models differ in few rows.
    # Chance raises ECE by up to its floor. The interval widens so that no model wins by a lower floor alone.
    bias = float(np.mean([seed.floor for seed in b]) - np.mean([seed.floor for seed in a]))
    low, high = difference - reach - max(bias, 0), difference + reach - min(bias, 0)
    verdict = "inconclusive"
    # Differences below float32's precision say how the files were saved, not which model is better.
    if (low > 1e-6 or high < -1e-6) and num_rows >= MIN_ROWS:
        verdict = "B" if difference * metric.better > 0 else "A"
    return {"a": mean_a, "b": mean_b, "difference": difference, "interval": [low, high], "verdict": verdict}


def _half_width(a: Sequence[Estimate], b: Sequence[Estimate], num_rows: int) -> float:
    """Covers the choice of rows and, for a side with several seeds, the choice of seeds.

    Seeds differ partly because each meets the finite rows in its own way, and resampling has counted that
    part already. It is taken out of the rows' variance before the seeds' is added.
    """
    draws_a, draws_b = (np.array([seed.resampled for seed in side]) for side in (a, b))
    row_variance = np.var(draws_b.mean(axis=0) - draws_a.mean(axis=0), ddof=1)
    # That is itself an estimate from a few hundred resamples, so take the high end of its own 95% range.
    row_variance *= 1 + 1.96 * math.sqrt(2 / draws_a.shape[1])
    rows_alone = stdtrit(max(num_rows - 1, 1), 0.975) * math.sqrt(row_variance)

    shared_variance, seed_variance, uncertainty = row_variance, 0.0, 0.0
    for side, draws in ((a, draws_a), (b, draws_b)):
        if (count := len(side)) > 1:
            spread = float(np.var([seed.value for seed in side], ddof=1)) / count
            seed_variance += spread
            uncertainty += spread**2 / (count - 1)
            shared_variance -= (
                np.var(draws - draws.mean(axis=1, keepdims=True), axis=0, ddof=1).mean() / count
            )
    if uncertainty == 0:
        return float(rows_alone)
    variance = max(shared_variance, 0) + seed_variance
    degrees_of_freedom = variance**2 / uncertainty  # Welch and Satterthwaite's
    return float(max(rows_alone, stdtrit(degrees_of_freedom, 0.975) * math.sqrt(variance)))
