"""The figures of each subgroup of the test rows, and which subgroups differ from the others beyond chance."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration.assessment import Assessment, Assessor, covered_rows
from mitjax.calibration.metrics import AFTER, BEFORE
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import Predictions, Rows, TopLabel
from mitjax.errors import UserError

MAX_GROUPS = 500
# The chance that any group is said to differ in anything, if none does.
FALSE_ALARMS = 0.05

_MOST_STRATA, _ROWS_PER_STRATUM = 200, 10
_NEGLIGIBLE = 1e-20


class _Outcome(NamedTuple):
    """Something that happens in some rows. Only rows of one stratum are compared with each other."""

    happens: np.ndarray
    strata: np.ndarray | int = 0
    applies: np.ndarray | bool = True
    is_good: bool = True


def check_groups(groups: np.ndarray) -> None:
    if (count := len(set(groups.tolist()))) > MAX_GROUPS:
        raise UserError(
            f"The column of --by has {count:,} values, and the limit is {MAX_GROUPS}. Give a column of "
            "categories; put numbers such as ages into a few ranges first."
        )


def assess_groups(
    assessor: Assessor, test: TopLabel, whole: Assessment, groups: np.ndarray
) -> dict[str, dict[str, Any]]:
    """For each of the rows' `groups`, the keys of an assessment, and in `differs` what sets it apart."""
    names, members = np.unique(groups, return_inverse=True)
    found = [
        assessor.assess(test.take(np.flatnonzero(members == index))).to_json() | {"differs": differs}
        for index, differs in enumerate(differences(test, whole.stages, assessor.policy, members))
    ]
    return dict(zip(names.tolist(), found, strict=True))


def differences(
    test: TopLabel, stages: Mapping[str, Rows], policy: Policy | None, members: np.ndarray
) -> list[dict[str, dict[str, float]]]:
    """For each group, the outcomes in which it differs. `members` has each row's group, from 0."""
    outcomes = dict(_outcomes(test, stages.get(AFTER, stages[BEFORE]), policy))
    found: list[dict[str, dict[str, float]]] = [{} for _ in range(members.max() + 1)]
    level = FALSE_ALARMS / (len(found) * len(outcomes))
    is_tested = np.isin(np.arange(len(test)), test.representatives())
    for name, outcome in outcomes.items():
        tested = outcome._replace(applies=outcome.applies & is_tested)
        for group, difference in _outliers(tested, members, level):
            found[group][name] = difference
    return found


def _outcomes(test: TopLabel, rows: Rows, policy: Policy | None) -> Iterator[tuple[str, _Outcome]]:
    yield "accuracy", _Outcome(rows.correct)
    # A group may be harder and yet calibrated, so its rows are compared with others of equal confidence.
    yield "calibration", _Outcome(rows.correct, _strata(rows.confidence))
    if rows.labels is not None and rows.log_odds is not None:
        yield "positive_rate", _Outcome(rows.labels == 1, _strata(rows.log_odds), is_good=False)
    if policy and policy.set_rule and isinstance(test, Predictions):
        yield "coverage", _Outcome(covered_rows(policy.set_rule, policy, test)[0])
    if policy and policy.accept_rule:
        is_accepted = policy.accept_rule.accepts(rows.confidence)
        yield "error", _Outcome(~rows.correct, applies=is_accepted, is_good=False)


def _strata(values: np.ndarray) -> np.ndarray:
    """Of about equal size, with equal values together."""
    size = max(_ROWS_PER_STRATUM, len(values) // _MOST_STRATA)
    return np.searchsorted(np.sort(values)[size::size], values)


def _outliers(outcome: _Outcome, members: np.ndarray, level: float) -> Iterator[tuple[int, dict[str, float]]]:
    """From the clearest. One that differs is set aside, or it would make all the others differ too."""
    strata = np.broadcast_to(outcome.strata, len(members))
    rows, events = np.zeros((2, members.max() + 1, strata.max() + 1), int)
    np.add.at(rows, (members, strata), outcome.applies)
    np.add.at(events, (members, strata), outcome.applies & outcome.happens)
    untested = set(np.flatnonzero(rows.any(axis=1)).tolist())
    while untested:
        all_rows, all_events = rows.sum(axis=0), events.sum(axis=0)
        rate = all_events / all_rows.clip(1)
        variance = (rows * (all_rows - rows) / (all_rows - 1).clip(1)) @ (rate * (1 - rate))
        scores = (events.sum(axis=1) - rows @ rate) / np.sqrt(variance + 1e-9)
        # Two groups differ from each other equally, and then the worse one is named.
        clearness = np.abs(scores) + 1e-6 * ((scores < 0) == outcome.is_good)
        untested.remove(group := max(untested, key=clearness.__getitem__))
        if _p_value(rows[group], events[group], all_rows, all_events) < level:
            others, other_events = all_rows - rows[group], all_events - events[group]
            compared = rows[group] * (others > 0)
            yield (
                group,
                {
                    "n": int(compared.sum()),
                    "value": float(events[group][others > 0].sum() / compared.sum()),
                    "others": float(compared @ (other_events / others.clip(1)) / compared.sum()),
                },
            )
            rows[group] = events[group] = 0


def _p_value(rows: np.ndarray, events: np.ndarray, all_rows: np.ndarray, all_events: np.ndarray) -> float:
    """Fisher's exact test over several strata, two-sided: the group's events are a sum of hypergeometrics."""
    from scipy.special import gammaln  # Slow to import.

    chances, fewest = np.ones(1), 0
    for drawn, total, marked in np.column_stack([rows, all_rows, all_events])[rows > 0].tolist():
        k = np.arange(max(0, drawn + marked - total), min(drawn, marked) + 1)
        logs = -gammaln(np.array([k, marked - k, drawn - k, total - marked - drawn + k]) + 1).sum(axis=0)
        weights = np.exp(logs - logs.max())
        chances = np.convolve(chances, weights / weights.sum())
        first, last = np.flatnonzero(chances > _NEGLIGIBLE)[[0, -1]]
        chances, fewest = chances[first : last + 1], fewest + k[0] + first
    counts, seen = fewest + np.arange(len(chances)), events.sum()
    return float(2 * min(chances[counts <= seen].sum(), chances[counts >= seen].sum()))
