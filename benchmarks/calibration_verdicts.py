"""How often `compare` names a winner between equally good models, and how small a difference it finds.

    python benchmarks/calibration_verdicts.py

A simulated model sees its true class through Gaussian noise, most of which all models share, as they share
hard images. Its exact posterior is perfectly calibrated; a recipe then distorts it. Everything is seeded.
"""

import argparse
import dataclasses
from collections import defaultdict

import numpy as np
from tqdm import trange

from mitjax.calibration.intervals import judge, resample
from mitjax.calibration.metrics import compared_metrics
from mitjax.calibration.predictions import from_logits

METRICS = compared_metrics()
CLASSES, SEEDS, SHARED_NOISE = 10, 3, 0.8


@dataclasses.dataclass(frozen=True)
class Recipe:
    signal: float = 3.2  # about 93% accuracy
    sharpness: float = 1.0  # overconfidence that a temperature removes
    unevenness: float = 0.0  # overconfidence that differs by row, which a temperature cannot remove


CALIBRATED = Recipe()
OVERCONFIDENT = Recipe(sharpness=2.0, unevenness=0.7)
# title: (A, B, the metrics on which they are equally good)
EQUALS = {
    "Both calibrated": (CALIBRATED, CALIBRATED, list(METRICS)),
    "Both overconfident": (OVERCONFIDENT, OVERCONFIDENT, list(METRICS)),
    "Both calibrated, 93% and 57% accurate": (CALIBRATED, Recipe(signal=1.7), ["ece", "calibrated_ece"]),
}
# Ever better than OVERCONFIDENT, in every respect.
LADDER = [
    Recipe(3.2 + 0.2 * step, 2.0 - 0.4 * step, 0.7 - 0.55 * step) for step in (0.1, 0.2, 0.35, 0.6, 1.0)
]


class Trial:
    """One draw of test and validation rows, on which models are simulated and judged."""

    def __init__(self, seed: int, rows: int) -> None:
        self.rows, self.random = rows, np.random.default_rng(seed)
        self.labels = self.random.integers(CLASSES, size=rows + rows // 2)
        self.shared = self.random.standard_normal((len(self.labels), CLASSES))
        self.models: dict[tuple, list] = {}

    def verdicts(self, a: Recipe, b: Recipe, metrics: list[str]):
        for seeds in (1, SEEDS):
            sides = self.runs("a", a, seeds), self.runs("b", b, seeds)
            for metric in metrics:
                yield (
                    seeds,
                    metric,
                    judge(*([run[metric] for run in side] for side in sides), METRICS[metric], self.rows),
                )

    def runs(self, side: str, recipe: Recipe, seeds: int) -> list:
        # Single runs are judged as they are, so they must be equally good. Seeds are so only on average.
        if (side, recipe, seeds) not in self.models:
            recipes = [recipe] if seeds == 1 else [self.varied(recipe) for _ in range(seeds)]
            self.models[side, recipe, seeds] = [self.run(recipe) for recipe in recipes]
        return self.models[side, recipe, seeds]

    def varied(self, recipe: Recipe) -> Recipe:
        signal, sharpness, unevenness = 1 + self.random.normal(0, [0.005, 0.03, 0.05])
        return Recipe(recipe.signal * signal, recipe.sharpness**sharpness, recipe.unevenness * unevenness)

    def run(self, recipe: Recipe) -> dict:
        own = self.random.standard_normal(self.shared.shape)
        noise = SHARED_NOISE**0.5 * self.shared + (1 - SHARED_NOISE) ** 0.5 * own
        logits = recipe.signal * (recipe.signal * np.eye(CLASSES)[self.labels] + noise)
        logits *= recipe.sharpness * np.exp(recipe.unevenness * self.random.standard_normal((len(logits), 1)))
        test, val = (from_logits(logits[rows], self.labels[rows]) for rows in np.s_[: self.rows, self.rows :])
        return resample(test, val, num_bins=15)[0]


def smallest_found(rungs: list[list[dict]], metric: str) -> str:
    """The mean difference at which B wins 80% of the time, interpolated between the ladder's rungs."""
    sizes = [0.0, *(abs(np.mean([found["difference"] for found in rung])) for rung in rungs)]
    rates = [0.0, *(np.mean([found["verdict"] == "B" for found in rung]) for rung in rungs)]
    above = next((index for index, rate in enumerate(rates) if rate >= 0.8), None)
    size = (
        sizes[-1]
        if above is None
        else np.interp(0.8, rates[above - 1 : above + 1], sizes[above - 1 : above + 1])
    )
    return ("over " if above is None else "") + (f"{size:.3f}" if "nll" in metric else f"{size:.2%}")


def print_table(title: str, rows: list[list[str]]) -> None:
    for row in ([title, "Seeds", *(metric.title for metric in METRICS.values())], ["---"] * 6, *rows):
        print(f"| {' | '.join(row)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pairs", type=int, default=200, help="of equal models; a quarter as many of unequal"
    )
    parser.add_argument("--rows", type=int, default=10_000, help="test rows; half as many validate")
    args = parser.parse_args()

    found = defaultdict(list)
    for index in trange(args.pairs, mininterval=10):
        trial, pairs = Trial(index, args.rows), dict(EQUALS)
        if index % 4 == 0:
            pairs |= {better: (OVERCONFIDENT, better, list(METRICS)) for better in LADDER}
        for name, pair in pairs.items():
            for seeds, metric, verdict in trial.verdicts(*pair):
                found[name, seeds, metric].append(verdict)

    def winners(verdicts: list[dict]) -> str:
        return f"{np.mean([each['verdict'] != 'inconclusive' for each in verdicts]):.1%}" if verdicts else ""

    print_table(
        "Pairs that got a winner",
        [
            [name, str(seeds), *(winners(found[name, seeds, metric]) for metric in METRICS)]
            for name in EQUALS
            for seeds in (1, SEEDS)
        ],
    )
    print_table(
        "Found 80% of the time",
        [
            ["B − A", str(seeds), *(smallest_found([found[b, seeds, m] for b in LADDER], m) for m in METRICS)]
            for seeds in (1, SEEDS)
        ],
    )


if __name__ == "__main__":
    main()
