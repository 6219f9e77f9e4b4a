"""How often `calibrate --by` says that a group differs: when none does, and when one does."""

import argparse

import numpy as np

from mitjax.calibration import subgroups
from mitjax.calibration.assessment import stages_of
from mitjax.calibration.policy import Policy, PolicyOptions, fit_policy
from mitjax.calibration.predictions import Predictions, from_logits

SIZES = {
    "2 groups of 1,000 rows": [1000] * 2,
    "10 groups of 200 rows": [200] * 10,
    "100 groups of 1 to 500 rows": [max(1, int(500 / rank**1.3)) for rank in range(1, 101)],
}


def draw(random: np.random.Generator, signal: np.ndarray, sharpness: np.ndarray | float) -> Predictions:
    """Two classes. A row with a sharpness of 1 is calibrated, whatever its signal."""
    labels = random.integers(2, size=len(signal))
    logits = signal[:, None] * np.eye(2)[labels] + random.standard_normal((len(signal), 2))
    return from_logits((sharpness * signal)[:, None] * logits, labels)


def trial(random: np.random.Generator, policy: Policy, sizes: list[int]) -> list[bool]:
    members = np.repeat(range(len(sizes)), sizes)
    usual = np.full(len(members), 1.5)

    def differences(signal: np.ndarray, sharpness: np.ndarray | float) -> list[dict]:
        test = draw(random, signal, sharpness)
        return subgroups.differences(test, stages_of(test, policy.log_probabilities, 15), policy, members)

    unequal = differences(random.uniform(0.7, 2.5, len(sizes))[members], 1.0)
    return [
        any(differences(usual, 2.0)),
        any({"calibration", "positive_rate"} & each.keys() for each in unequal),
        "accuracy" in differences(np.where(members == 0, 0.95, usual), 1.0)[0],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials, random = parser.parse_args().trials, np.random.default_rng(0)
    policy = fit_policy(draw(random, np.full(2000, 1.5), 1.0), PolicyOptions(None, 0.9, False, 0.1))
    print(
        "| Groups | All alike | Unequally hard, but all calibrated | The first is 75% right, the rest 86% |"
    )
    for name, sizes in SIZES.items():
        shares = np.mean([trial(random, policy, sizes) for _ in range(trials)], axis=0)
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
