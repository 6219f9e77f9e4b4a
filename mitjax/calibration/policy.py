"""A policy is all that turns scores into decisions: a calibrator, and rules for sets and for abstaining."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import abstention, calibrators, conformal
from mitjax.calibration.abstention import AcceptRule
from mitjax.calibration.calibrators import CALIBRATORS, Ranking
from mitjax.calibration.classes import names_of, scarce_class_warnings, with_fewer_rows
from mitjax.calibration.conformal import SetRule
from mitjax.calibration.predictions import Predictions
from mitjax.errors import UserError, unknown
from mitjax.text import shortlist

AUTO = "auto"

_FEW_ROWS = 1000
_WORTH_HALF_THE_ROWS = 0.75  # of the temperature's NLL


@dataclasses.dataclass(frozen=True)
class PolicyOptions:
    """What a user asks for. With no method named, it is the temperature."""

    method: str | None = None
    coverage: float | None = None
    per_class: bool = False
    max_error: float | None = None

    def __post_init__(self) -> None:
        if self.method not in (None, AUTO, *CALIBRATORS):
            raise unknown("calibrator", str(self.method), [*CALIBRATORS, AUTO])
        for name, value, example in (
            ("coverage", self.coverage, 0.9),
            ("maximum error", self.max_error, 0.05),
        ):
            if value is not None and not (isinstance(value, numbers.Real) and 0 < value < 1):
                raise UserError(
                    f"The {name} must lie between 0 and 1, and is {value!r}. For {example:.0%}, give "
                    f"{example}."
                )
        if self.per_class and self.coverage is None:
            raise UserError("--per-class says how a coverage is kept. Give one too, such as --coverage 0.9.")


class Policy(NamedTuple):
    """`n_fit` counts the rows that fitted the calibrator. `ranking` is how `auto` chose it."""

    method: str
    parameters: Any
    n_fit: int
    set_rule: SetRule | None = None
    accept_rule: AcceptRule | None = None
    warnings: Sequence[str] = ()
    ranking: Ranking | None = None

    def log_probabilities(self, scores: Any) -> Any:
        return CALIBRATORS[self.method].apply(self.parameters, scores)


def fit_policy(val: Predictions, options: PolicyOptions, class_names: Sequence[str] | None = None) -> Policy:
    names = names_of(class_names, val.num_classes)
    scarce = scarce_class_warnings(val, names)
    if options.coverage is None and options.max_error is None:
        policy = _fit_calibrator(val, options.method)
        return policy._replace(warnings=[*policy.warnings, *scarce])
    if len(val) < 2:
        raise UserError("One validation row cannot both fit a calibrator and set a threshold. Give more.")

    # The other half is kept from the calibrator, to set the thresholds.
    order = np.random.default_rng(0).permutation(len(val))
    fitting, kept = val.take(order[: len(val) // 2]), val.take(order[len(val) // 2 :])
    policy = _fit_calibrator(fitting, options.method)
    if options.max_error is not None and len(val) < _FEW_ROWS:
        policy = _sparing_rows(policy, fitting)
    warnings = [*policy.warnings, *scarce]
    if options.coverage is not None:
        rows = val if options.method == "none" else kept
        true_probabilities = np.exp(-rows.calibrated_nll(policy.log_probabilities))
        set_rule = conformal.fit_sets(
            true_probabilities, rows.labels, val.num_classes, float(options.coverage), bool(options.per_class)
        )
        policy = policy._replace(set_rule=set_rule)
        warnings += _set_warnings(set_rule, rows, len(val), names)
    if options.max_error is not None:
        rows = kept if CALIBRATORS[policy.method].can_overfit else val
        accept_rule = abstention.fit_threshold(
            rows.calibrated_rows(policy.log_probabilities, 1), float(options.max_error)
        )
        policy = policy._replace(accept_rule=accept_rule)
        if accept_rule.threshold is None:
            warnings.append(_no_threshold(policy, accept_rule.max_error, val, is_halved=rows is kept))
    return policy._replace(warnings=warnings)


def fit_warnings(method: str, parameters: Any, val: Predictions) -> list[str]:
    warnings = []
    if masked := np.isinf(val.label_gaps).sum():
        warnings.append(
            f"The true class has a logit of -inf in {masked:,} of the validation rows. The fit by NLL "
            "leaves them out."
        )
    return warnings + CALIBRATORS[method].warnings(parameters, val.gaps, val.labels)


def too_few_rows(val: Predictions) -> str:
    return (
        f"The rows are too few to fit a calibrator well: {len(val):,} rows with {np.sum(~val.correct):,} "
        f"wrong, where it takes at least {calibrators.MIN_ROWS} with {calibrators.MIN_MISTAKES} wrong. Hold "
        "out more validation rows."
    )


def _fit_calibrator(val: Predictions, asked: str | None) -> Policy:
    method, ranked, is_few = asked or "temperature", None, not calibrators.has_enough_rows(val)
    if asked == AUTO and is_few:
        method = "none" if val.correct.all() else "temperature"
    elif asked == AUTO:
        ranked = calibrators.rank(val)
        method = ranked.chosen()
    parameters = CALIBRATORS[method].fit(val.gaps, val.labels)
    warnings = fit_warnings(method, parameters, val)
    if is_few and asked not in (None, "none"):
        warnings.append(
            too_few_rows(val) + f" So auto ranked nothing, and took {method!r}." * (asked == AUTO)
        )
    return Policy(method, parameters, len(val), warnings=warnings, ranking=ranked)


def _sparing_rows(policy: Policy, fitting: Predictions) -> Policy:
    """A calibrator that can overfit halves the rows that test a threshold. `auto`'s must be worth that."""
    if not (policy.ranking and CALIBRATORS[policy.method].can_overfit):
        return policy
    losses = policy.ranking.losses
    ranking = Ranking({name: losses[name] for name in losses if not CALIBRATORS[name].can_overfit})
    if policy.ranking.nll(policy.method) < _WORTH_HALF_THE_ROWS * ranking.nll(ranking.best()):
        return policy
    return _fit_calibrator(fitting, ranking.chosen())._replace(ranking=ranking)


def _set_warnings(rule: SetRule, rows: Predictions, n_val: int, names: Sequence[str]) -> list[str]:
    needed = conformal.rows_needed(rule.coverage)
    goal = f"A coverage of {100 * rule.coverage:g}% takes {needed:,} rows"
    in_all = needed * round(n_val / len(rows))
    if not rule.per_class:
        return [
            f"{goal} to set its threshold, and there are {len(rows):,}. So every set holds every class. "
            f"Give at least {in_all:,} validation rows, or ask for less."
        ] * (len(rows) < needed)
    short = with_fewer_rows(needed, rows, names)
    return [
        f"{goal} of each class to set its threshold. These have fewer, and so are in every set: "
        f"{shortlist(short)}. Give well over {in_all:,} validation rows of each, or ask for less."
    ] * bool(short)


def _no_threshold(policy: Policy, max_error: float, val: Predictions, is_halved: bool) -> str:
    needed = abstention.rows_needed(val.calibrated_rows(policy.log_probabilities, 1), max_error)
    remedy = "Even the most confident rows err more often than that. Allow a larger error."
    if needed is not None:
        needed *= 1 + is_halved
        amount = f"about {needed:,}" if needed > len(val) else "a few more"
        remedy = f"This model needs {amount} and has {len(val):,}. Give more, or allow a larger error."
        remedy += " A temperature needs half as many rows as this calibrator." * is_halved
    return (
        f"No threshold keeps the error to {100 * max_error:g}% with {abstention.CONFIDENCE:.0%} confidence, "
        "so every row is deferred. With no mistake at all it would take "
        f"{abstention.accepted_rows_needed(max_error):,} accepted rows. {remedy}"
    )
