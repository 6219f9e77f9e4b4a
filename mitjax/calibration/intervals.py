"""A 95% interval and a verdict for the difference between two models, from their figures on resampled rows.

A resample only gives each row a new share of the whole. The rows' values are computed once, at a few dozen
temperatures (the knots), so no resample touches the logits.
"""

import bisect
import functools
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from mitjax.calibration import temperature
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.metrics import AFTER, BEFORE, Metric, compared_after_any_calibrator, compared_metrics
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import HUGE, Predictions, Rows, TopLabel

NUM_RESAMPLES = 500
MIN_ROWS = 30

_NUM_KNOTS = 49
# Other calibrators than the temperature are too slow to fit again for every resample.
_NUM_REFITS = 10
# The temperature rests on the validation mistakes. With fewer, plain resamples often hold hardly any.
_MISTAKES_TO_RESAMPLE = 20


class Estimate(NamedTuple):
    value: float
    resampled: np.ndarray  # entry r comes from the same test rows for every model
    floor: float = 0.0  # what the value would be by chance alone, for an ECE


def judge_all(
    a: Sequence[Mapping[str, Estimate]], b: Sequence[Mapping[str, Estimate]], num_rows: int
) -> dict[str, dict[str, Any]]:
    """Judges each metric that every seed of both sides has."""
    return {
        key: judge([seed[key] for seed in a], [seed[key] for seed in b], metric, num_rows)
        for key, metric in compared_after_any_calibrator().items()
        if all(key in seed for seed in (*a, *b))
    }


def judge(a: Sequence[Estimate], b: Sequence[Estimate], metric: Metric, num_rows: int) -> dict[str, Any]:
    """B − A for one metric, each side being the mean over its seeds."""
    mean_a, mean_b = (float(np.mean([seed.value for seed in side])) for side in (a, b))
    difference, reach = mean_b - mean_a, _half_width(a, b, num_rows)
    if metric.counts_rows and reach > 0:
        reach += 0.5 / num_rows  # Half a step, which matters when the models differ in few rows.
    # Chance raises ECE by up to its floor. The interval widens so that no model wins by a lower floor alone.
    floors = [float(np.mean([seed.floor for seed in side])) for side in (a, b)]
    bias = floors[1] - floors[0]
    low, high = difference - reach - max(bias, 0), difference + reach - min(bias, 0)
    verdict = "inconclusive"
    # Differences below float32's precision say how the files were saved, not which model is better.
    if (low > 1e-6 or high < -1e-6) and num_rows >= MIN_ROWS:
        verdict = "B" if difference * metric.better > 0 else "A"
    found = {"a": mean_a, "b": mean_b, "difference": difference, "interval": [low, high], "verdict": verdict}
    return found | ({"noise_floors": floors} if any(floors) else {})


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


def resample(
    test: TopLabel, val: Predictions | None, num_bins: int
) -> tuple[dict[str, Estimate], float | None]:
    """The compared metrics that the input can give, and the temperature."""
    before = test.rows(num_bins)
    estimates = _estimates(compared_metrics(BEFORE), before, itertools.repeat(before), test.kin())
    if val is None or not isinstance(test, Predictions):
        return estimates, None
    fitted = temperature.fit(val.gaps, val.labels)
    after = test.calibrated_rows(functools.partial(temperature.apply, fitted), num_bins)
    refits = _rows_at_refits(test, val, fitted, num_bins)
    return estimates | _estimates(compared_metrics(AFTER), after, refits, test.kin()), fitted


def resample_after(policy: Policy, test: Predictions, val: Predictions, num_bins: int) -> dict[str, Estimate]:
    """The compared metrics after any calibrator, which `val` has fitted."""
    calibrator, random = CALIBRATORS[policy.method], np.random.default_rng(_seed_of(val))

    families = np.split(np.argsort(kin := val.kin(), kind="stable"), np.cumsum(np.bincount(kin))[:-1])

    def refit() -> Rows:
        rows = val.take(
            np.concatenate([families[n] for n in random.integers(len(families), size=len(families))])
        )
        parameters = calibrator.fit(rows.gaps, rows.labels)
        return test.calibrated_rows(functools.partial(calibrator.apply, parameters), num_bins)

    whole = test.calibrated_rows(policy.log_probabilities, num_bins)
    refits = itertools.cycle(refit() for _ in range(_NUM_REFITS))
    found = _estimates(compared_after_any_calibrator(AFTER), whole, refits, test.kin())
    return {key: each._replace(resampled=_widened(each.resampled)) for key, each in found.items()}


def _widened(draws: np.ndarray) -> np.ndarray:
    """So few refits give their own spread only roughly. It is stretched as Student's t asks."""
    by_refit = draws.reshape(-1, _NUM_REFITS)
    stretch = stdtrit(_NUM_REFITS - 1, 0.975) / stdtrit(NUM_RESAMPLES - 1, 0.975)
    return (by_refit + (stretch - 1) * (by_refit.mean(axis=0) - draws.mean())).ravel()


def _seed_of(val: Predictions) -> int:
    """Models with the same validation labels get the same resamples; others get independent ones."""
    return 1 + zlib.crc32(val.labels.tobytes())


def _estimates(
    metrics: Mapping[str, Metric], whole: Rows, for_each_resample: Iterable[Rows], kin: np.ndarray
) -> dict[str, Estimate]:
    with np.errstate(over="ignore", invalid="ignore"):
        draws = [
            [metric.measure(rows._replace(shares=shares)) for metric in metrics.values()]
            for rows, shares in zip(for_each_resample, _row_shares(kin, seed=0), strict=False)
        ]
    return {
        key: Estimate(value, resampled, metric.floor(whole))
        for (key, metric), resampled in zip(metrics.items(), np.array(draws, float).T, strict=True)
        if (value := metric.measure(whole)) is not None and (np.abs(resampled) < HUGE).all()
    }


def _rows_at_refits(test: Predictions, val: Predictions, fitted: float, num_bins: int) -> Iterator[Rows]:
    """The test rows at each refitted temperature, interpolated between the two nearest knots."""
    knots = log_temperature_knots(val, fitted)
    at_knot = functools.cache(lambda knot: np.log(test.confidence_at(math.exp(knots[knot]))))
    for refit in refitted_log_temperatures(val, knots):
        position = np.interp(refit, knots, np.arange(_NUM_KNOTS))
        below = min(int(position), _NUM_KNOTS - 2)
        log_confidence = at_knot(below) + (position - below) * (at_knot(below + 1) - at_knot(below))
        nll = -log_confidence - test.label_gaps / math.exp(refit)
        yield Rows(test.correct, np.exp(log_confidence), num_bins, nll)


def refitted_log_temperatures(val: Predictions, knots: np.ndarray) -> np.ndarray:
    """For each resample of the validation rows, the log T at which NLL's slope crosses 0."""
    row_slopes = functools.cache(lambda knot: val.nll_slopes(math.exp(knot)))

    def root(shares: np.ndarray) -> float:
        slope = functools.cache(lambda knot: np.einsum("i,i", shares, row_slopes(knot)))
        above = bisect.bisect_left(knots, 0.0, key=slope)
        around = knots[max(above - 1, 0) : above + 1]
        return np.interp(0, [slope(knot) for knot in around], around)

    has_enough = np.count_nonzero(~val.correct) >= _MISTAKES_TO_RESAMPLE
    return np.array(
        [root(shares) for shares in (_row_shares if has_enough else _smooth_shares)(val.kin(), _seed_of(val))]
    )


def log_temperature_knots(val: Predictions, fitted: float) -> np.ndarray:
    """The values of log T at which rows are computed: close together near the fit, where most refits land."""
    reach = np.arcsinh(np.log(np.divide(temperature.bounds(val.gaps, val.labels), fitted)) / 0.02)
    return math.log(fitted) + 0.02 * np.sinh(np.linspace(reach[0], reach[1], _NUM_KNOTS))


def _row_shares(kin: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Relatives are drawn together."""
    random, count = np.random.default_rng(seed), kin.max() + 1
    for _ in range(NUM_RESAMPLES):
        weights = np.bincount(random.integers(count, size=count), minlength=count)
        weights = weights[kin] if count < len(kin) else weights
        yield weights / weights.sum()


def _smooth_shares(kin: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Rubin's Bayesian bootstrap. It drops no row, so no refit loses every mistake and runs to its bound."""
    random = np.random.default_rng(seed)
    for _ in range(NUM_RESAMPLES):
        weights = random.dirichlet(np.ones(kin.max() + 1))[kin]
        yield weights / weights.sum()
