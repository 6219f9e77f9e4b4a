"""How a policy was chosen, and how its sets and its abstention do on test rows."""

from typing import Any

import numpy as np

from mitjax.calibration import abstention, ranking
from mitjax.calibration.classes import shares
from mitjax.calibration.conformal import SetRule
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import Predictions, Rows

# Another calibrator is worth a mention if it lowers NLL by this share, and by this many standard errors.
_CLEAR_SHARE, _CLEAR_ERRORS = 0.02, 2.0
# A promise counts as broken if test rows this bad would come by chance less often than this.
_UNLIKELY = 0.01


def describe_policy(policy: Policy | None) -> dict[str, Any]:
    """The keys that need no test rows."""
    if policy is None:
        return dict.fromkeys(("calibrator", "n_fit", "sets", "abstention"))
    sets, accept = policy.set_rule, policy.accept_rule
    return {
        "calibrator": policy.method,
        "n_fit": policy.n_fit,
        "sets": sets and {"target": sets.coverage, "per_class": sets.per_class},
        "abstention": accept and accept._asdict() | {"confidence": abstention.CONFIDENCE},
    }


def measure_policy(policy: Policy, test: Predictions, calibrated: Rows) -> dict[str, Any]:
    figures = describe_policy(policy)
    if policy.set_rule:
        sizes, is_covered = np.empty(len(test), np.intp), np.empty(len(test), bool)
        for rows, _, logs in test.calibrated_blocks(policy.log_probabilities):
            sets = policy.set_rule.sets(np.exp(logs))
            sizes[rows], is_covered[rows] = sets.sum(axis=1), sets[np.arange(len(sets)), test.labels[rows]]
        by_class = (np.bincount(test.labels, weights, test.num_classes) for weights in (is_covered, None))
        figures["sets"] |= {
            "coverage": float(is_covered.mean()),
            "holds": _coverage_holds(policy.set_rule, policy.n_fit, is_covered, test.labels),
            "mean_size": float(sizes.mean()),
            "size_counts": np.bincount(sizes, minlength=2).tolist(),
            "class_coverage": shares(*by_class),
        }
    if policy.accept_rule:
        from scipy.stats import binom  # Slow to import.

        is_accepted = policy.accept_rule.accepts(calibrated.confidence)
        wrong = np.sum(is_accepted & ~calibrated.correct)
        figures["abstention"] |= {
            "accepted": float(is_accepted.mean()),
            "error": float(wrong / is_accepted.sum()) if is_accepted.any() else None,
            "holds": bool(binom.sf(wrong - 1, is_accepted.sum(), policy.accept_rule.max_error) > _UNLIKELY),
        }
    return figures


def _coverage_holds(rule: SetRule, n_fit: int, is_covered: np.ndarray, labels: np.ndarray) -> bool:
    """The covered count is beta-binomial, since the threshold too came from a sample, of `n_fit` rows."""
    from scipy.stats import betabinom

    groups = np.unique(labels, return_inverse=True)[1] if rule.per_class else np.zeros_like(labels)
    rows, covered = np.bincount(groups), np.bincount(groups, is_covered)
    behind = n_fit * rows / len(labels) + 1
    chances = betabinom.cdf(covered, rows, behind * rule.coverage, behind * (1 - rule.coverage))
    return bool(chances.min() > _UNLIKELY / len(rows))


def describe_ranking(ranked: ranking.Ranking) -> list[dict[str, Any]]:
    """From the best. The standard error is that of the gap to the best."""
    return [
        {"calibrator": name, "nll": ranked.nll(name), "standard_error": ranked.gap(name, ranked.best())[1]}
        for name in sorted(ranked.losses, key=ranked.nll)
    ]


def better_calibrator_advice(ranked: ranking.Ranking) -> list[str]:
    better = ranked.chosen()
    gain, error = ranked.gap("temperature", better)
    if gain <= max(_CLEAR_SHARE * ranked.nll("temperature"), _CLEAR_ERRORS * error):
        return []
    return [
        f"The calibrator {better!r} would clearly do better than a temperature: in cross-validation on the "
        f"validation rows, its NLL is {ranked.nll(better):.4f} against {ranked.nll('temperature'):.4f}. Try "
        "--calibrator auto."
    ]
