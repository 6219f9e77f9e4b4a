"""Whether the promised coverage and error hold, and at what cost, on a real model's logits.

    python benchmarks/guarantees.py MODEL.npz ...

A file's validation and test rows together stand for the population. Each trial draws validation rows from it,
with replacement, and fits on those. Its coverage and error on the whole population are then known exactly.
"""

import argparse
from pathlib import Path

import numpy as np

from mitjax.calibration.policy import PolicyOptions, fit_policy
from mitjax.calibration.predictions import from_logits


def measure(path: Path, args: argparse.Namespace) -> str:
    data, random = np.load(path), np.random.default_rng(0)
    logits, labels = (np.concatenate([data[f"val_{a}"], data[f"test_{a}"]]) for a in ("logits", "labels"))
    population, trials = from_logits(logits, labels), []
    for _ in range(args.trials):
        val = population.take(random.integers(len(labels), size=args.rows))
        policy = fit_policy(
            val, PolicyOptions(args.calibrator, args.coverage, args.per_class, args.max_error)
        )
        probabilities = np.exp(policy.log_probabilities(logits.astype(np.float64)))
        sets, accepted = policy.set_rule.sets(probabilities), policy.accept_rule.accepts(probabilities.max(1))
        is_covered, wrong = sets[np.arange(len(labels)), labels], probabilities.argmax(axis=1) != labels
        fails = np.sum(wrong & accepted) > args.max_error * accepted.sum()
        by_class = np.bincount(labels, is_covered) / np.bincount(labels)
        trials.append(
            [
                is_covered.mean(),
                sets.sum(axis=1).mean(),
                fails,
                not accepted.any(),
                accepted.mean(),
                *by_class,
            ]
        )
    coverage, size, failures, idle, accepted, *by_class = np.mean(trials, axis=0)
    error = np.std(trials, axis=0)[0] / np.sqrt(args.trials)
    return (
        f"| {path.stem} | {coverage:.2%} ± {100 * error:.2f} | {min(by_class):.2%} | {size:.2f} | "
        f"{failures:.1%} | {idle:.1%} | {accepted:.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--calibrator", default="temperature")
    parser.add_argument("--coverage", type=float, default=0.97)
    parser.add_argument("--per-class", action="store_true")
    parser.add_argument("--max-error", type=float, default=0.03)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=1000)
    args = parser.parse_args()
    print(
        "| Model | Coverage | Of the worst class | Set size | Error bound fails | All deferred | Accepted |"
    )
    print("| --- " * 7 + "|")
    for path in args.files:
        print(measure(path, args), flush=True)


if __name__ == "__main__":
    main()
