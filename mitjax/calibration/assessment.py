"""Every calibration figure of one model on one set of rows, whether training or a command asks for them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mitjax.calibration import abstention, bins, checks, classes, metrics, temperature
from mitjax.calibration.abstention import AcceptRule
from mitjax.calibration.conformal import SetRule
from mitjax.calibration.metrics import AFTER, BEFORE, METRICS
from mitjax.calibration.policy import Policy, PolicyOptions, fit_policy
from mitjax.calibration.predictions import Calibrate, Predictions, Rows, TopLabel, from_logits
from mitjax.errors import Caveat, UserError

# A promise counts as broken if test rows this bad would come by chance less often than this.
_UNLIKELY = 0.01
# Rows are too few to call a model calibrated if they could hide an ECE this large.
_LARGE_ECE = 0.05


class SetFigures(NamedTuple):
    coverage: float
    holds: bool
    mean_size: float
    size_counts: list[int]
    class_coverage: list[float | None]
    worst_class: dict[str, Any] | None


class AbstentionFigures(NamedTuple):
    accepted: float
    error: float | None
    holds: bool
    class_error: list[float | None]
    worst_class: dict[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Assessment:
    """None stands for what the input cannot give. `docs/statistics.md` defines the figures.

    Attributes:
        stages: The test rows `BEFORE` calibration and, if there was one, `AFTER` it. `metrics` and
            `noise_floors` have the same keys, and so has `worst_gaps`.
        are_promises_tested: If not, `sets` and `abstention` are of the rows that fitted the policy. Those
            flatter it, so only their worst classes are reported.
    """

    n_val: int
    n_independent: int
    stages: dict[str, Rows]
    metrics: dict[str, dict[str, float | None]]
    noise_floors: dict[str, bins.NoiseFloor]
    worst_gaps: dict[str, list[dict[str, Any]]]
    verdict: str | None
    caveats: list[Caveat]
    policy: Policy | None = None
    temperature: float | None = None
    paper_temperature: float | None = None
    paper_calibrated_ece: float | None = None
    optimal_ece: float | None = None
    classes: list[dict[str, Any]] | None = None
    positive_class: dict[str, Any] | None = None
    sets: SetFigures | None = None
    abstention: AbstentionFigures | None = None
    are_promises_tested: bool = True

    def figures_json(self) -> dict[str, Any]:
        """As in `results.json`, where the policy is always a temperature."""
        rows, unscaled = self.stages[BEFORE], self.noise_floors[BEFORE]
        floor = self.noise_floors.get(AFTER, unscaled)
        return {
            "n_val": self.n_val,
            "n_test": len(rows.correct),
            "n_independent": self.n_independent,
            "num_bins": int(rows.num_bins),
            **self.metrics[BEFORE],
            "temperature": self.temperature,
            **{AFTER + name: self.metrics.get(AFTER, {}).get(name) for name in METRICS},
            "paper_temperature": self.paper_temperature,
            "paper_calibrated_ece": self.paper_calibrated_ece,
            "optimal_ece": self.optimal_ece,
            "unscaled_noise_floor": unscaled.mean,
            "unscaled_noise_range": [unscaled.low, unscaled.high],
            "noise_floor": floor.mean,
            "noise_range": [floor.low, floor.high],
            "verdict": self.verdict,
            "too_few_rows": are_too_few(self.n_independent, unscaled.high),
            **{stage + "worst_gaps": self.worst_gaps.get(stage) for stage in (BEFORE, AFTER)},
            "warnings": [each.text for each in self.caveats],
            "figure_warnings": [each.text for each in self.caveats if not each.affects_predictions],
            "positive_class": self.positive_class,
            "classes": self.classes,
        }

    def to_json(self) -> dict[str, Any]:
        """The figures, the policy's promises, and how those were kept."""
        policy = self.policy
        sets: dict[str, Any] | None = None
        accepting: dict[str, Any] | None = None
        if policy and (rule := policy.set_rule):
            sets = {"target": rule.coverage, "per_class": rule.per_class}
            sets |= self._outcome(self.sets)
        if policy and policy.accept_rule:
            accepting = policy.accept_rule._asdict() | {"confidence": abstention.CONFIDENCE}
            accepting |= self._outcome(self.abstention)
        return self.figures_json() | {
            "calibrator": policy and policy.method,
            "n_fit": policy and policy.n_fit,
            "sets": sets,
            "abstention": accepting,
        }

    def _outcome(self, figures: SetFigures | AbstentionFigures | None) -> dict[str, Any]:
        if figures is None:
            return {}
        return figures._asdict() if self.are_promises_tested else {"worst_class": figures.worst_class}


@dataclasses.dataclass(frozen=True)
class Assessor:
    """What the validation rows decide. It is fitted once, and then assesses any number of test sets.

    Attributes:
        policy: Fitted on `val`, or on other rows than the test rows.
        positive: Of two classes, the one that counts as positive.
    """

    val: Predictions | None
    policy: Policy | None
    class_names: Sequence[str] | None = None
    num_bins: int = bins.NUM_BINS
    positive: int = 1

    @classmethod
    def of(
        cls, val: Predictions | None, class_names: Sequence[str], policy: Policy | None = None
    ) -> "Assessor":
        """Fits a temperature, unless a policy is given or there are no validation rows."""
        if val and policy is None:
            policy = fit_policy(val, PolicyOptions(), class_names)
        return cls(val, policy, class_names)

    def assess(self, test: TopLabel) -> Assessment:
        check_splits(test, self.val)
        stages = stages_of(test, self.policy and self.policy.log_probabilities, self.num_bins, self.positive)
        floors = {stage: rows.noise_floor() for stage, rows in stages.items()}
        assessment = Assessment(
            n_val=len(self.val or ()),
            n_independent=test.num_independent,
            stages=stages,
            metrics={stage: metrics.measure_all(rows) for stage, rows in stages.items()},
            noise_floors=floors,
            worst_gaps={stage: classes.worst_gaps(rows, self.class_names) for stage, rows in stages.items()},
            verdict=_verdict(stages[BEFORE], floors[BEFORE]),
            caveats=[Caveat(text) for text in self.policy.warnings] if self.policy else [],
            policy=self.policy,
        )
        return self._with_every_class(assessment, test) if isinstance(test, Predictions) else assessment

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        """After calibration, for rows that have no labels."""
        rows = from_logits(logits, np.zeros(len(logits), int))
        if self.policy is None:
            return rows.confidence
        return rows.calibrated_rows(self.policy.log_probabilities, 1).confidence

    def _with_every_class(self, assessment: Assessment, test: Predictions) -> Assessment:
        """Adds the figures that need more than the top label's confidence."""
        stages, (fitted, on_grid) = assessment.stages, self._temperatures
        names = classes.names_of(self.class_names, test.num_classes)
        by_class = classes.class_figures(test, self.val, stages, names)
        caveats = [Caveat(text) for text in classes.unpredicted_class_warnings(by_class)]
        about_figures = temperature.grid_warnings(on_grid, fitted) + masked_label_warnings(test)
        caveats += [Caveat(text, affects_predictions=False) for text in about_figures]
        ece_at = {value: self._ece_at(test, value) for value in (fitted, on_grid) if value}
        lowest_on_grid = temperature.lowest_ece_on_grid(test, self.num_bins)[1]
        policy = self.policy
        return dataclasses.replace(
            assessment,
            caveats=assessment.caveats + caveats,
            temperature=fitted,
            paper_temperature=on_grid,
            paper_calibrated_ece=ece_at[on_grid] if on_grid else None,
            optimal_ece=min(metrics.ece(stages[BEFORE]), lowest_on_grid, *ece_at.values()),
            classes=by_class,
            positive_class=classes.positive_class(by_class, stages, self.positive),
            sets=_set_figures(policy.set_rule, policy, test, names) if policy and policy.set_rule else None,
            abstention=(
                _abstention_figures(policy.accept_rule, stages[AFTER], test, names)
                if policy and policy.accept_rule
                else None
            ),
        )

    @functools.cached_property
    def _temperatures(self) -> tuple[float | None, float | None]:
        """Ours and the paper's. Both are of all validation rows, whatever else was fitted."""
        val, policy = self.val, self.policy
        if val is None or policy is None:
            return None, None
        is_fitted = (policy.method, policy.n_fit) == ("temperature", len(val))
        ours = policy.parameters if is_fitted else temperature.fit(val.gaps, val.labels)
        return ours, temperature.lowest_ece_on_grid(val, self.num_bins)[0]

    def _ece_at(self, test: Predictions, value: float) -> float:
        return metrics.ece(test.calibrated_rows(functools.partial(temperature.apply, value), self.num_bins))


def stages_of(
    test: TopLabel, calibrate: Calibrate | None, num_bins: int, positive: int = 1
) -> dict[str, Rows]:
    """The rows `BEFORE` calibration and, if they can be calibrated, `AFTER` it."""
    stages = {BEFORE: test.rows(num_bins)._replace(labels=test.labels)}
    if not isinstance(test, Predictions):
        return stages
    if calibrate:
        stages[AFTER] = test.calibrated_rows(calibrate, num_bins)._replace(labels=test.labels)
    if test.num_classes == 2:
        # Rows are ranked by their odds, since probabilities near 1 would round to ties.
        scores = test.gaps.astype(np.float64)
        for stage, rows in stages.items():
            with np.errstate(over="ignore"):
                logs = calibrate(scores) if calibrate and stage == AFTER else scores
            stages[stage] = rows._replace(
                labels=1 * (test.labels == positive), log_odds=logs[:, positive] - logs[:, 1 - positive]
            )
    return stages


def num_independent(figures: Mapping[str, Any]) -> int:
    """The releases took all rows as independent."""
    return figures.get("n_independent", figures["n_test"])


def are_too_few(num_rows: int, ece_by_chance: float) -> bool:
    """Even of rows that are all sure and right, the next three in so many could be wrong."""
    return max(ece_by_chance, 3 / num_rows) > _LARGE_ECE


def covered_rows(rule: SetRule, policy: Policy, test: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row's set holds its true class, and the sets' sizes."""
    sizes, is_covered = np.empty(len(test), np.intp), np.empty(len(test), bool)
    for rows, _, logs in test.calibrated_blocks(policy.log_probabilities):
        sets = rule.sets(np.exp(logs))
        sizes[rows], is_covered[rows] = sets.sum(axis=1), sets[np.arange(len(sets)), test.labels[rows]]
    return is_covered, sizes


def check_splits(test: TopLabel, val: Predictions | None) -> None:
    if val is None:
        return
    if not isinstance(test, Predictions):
        raise UserError(
            "A temperature needs every class's score, and the test rows hold only the top label's. "
            "Leave out the validation data, or save all logits."
        )
    if val.num_classes != test.num_classes:
        raise UserError(
            f"The validation rows have {val.num_classes} classes and the test rows {test.num_classes}. "
            "Give predictions of one model."
        )


def masked_label_warnings(test: Predictions) -> list[str]:
    masked = np.isinf(test.label_gaps)
    if (row := checks.first(masked)) is None:
        return []
    return [
        f"The true class has a logit of -inf in {masked.sum():,} of the test rows, first in "
        f"{checks.array_row(row)}. NLL is therefore infinite, and is left out."
    ]


def _verdict(rows: Rows, floor: bins.NoiseFloor) -> str:
    # The allowance is for rounding: with few rows, ECE can equal the end of the range exactly.
    if metrics.ece(rows) <= floor.high + 1e-9:
        return "indistinguishable"
    return "overconfident" if metrics.mean_confidence(rows) > metrics.accuracy(rows) else "underconfident"


def _set_figures(rule: SetRule, policy: Policy, test: Predictions, names: Sequence[str]) -> SetFigures:
    is_covered, sizes = covered_rows(rule, policy, test)
    covered, counts = (
        np.bincount(each, minlength=len(names)) for each in (test.labels[is_covered], test.labels)
    )
    tested = test.representatives()
    return SetFigures(
        coverage=float(is_covered.mean()),
        holds=_coverage_holds(rule, policy.n_fit, is_covered[tested], test.labels[tested]),
        mean_size=float(sizes.mean()),
        size_counts=np.bincount(sizes, minlength=2).tolist(),
        class_coverage=classes.shares(covered, counts),
        worst_class=classes.worst_class(counts - covered, counts, names),
    )


def _coverage_holds(rule: SetRule, n_fit: int, is_covered: np.ndarray, labels: np.ndarray) -> bool:
    """The covered count is beta-binomial, since the threshold too came from a sample, of `n_fit` rows."""
    from scipy.stats import betabinom

    groups = np.unique(labels, return_inverse=True)[1] if rule.per_class else np.zeros_like(labels)
    rows, covered = np.bincount(groups), np.bincount(groups, is_covered)
    behind = n_fit * rows / len(labels) + 1
    chances = betabinom.cdf(covered, rows, behind * rule.coverage, behind * (1 - rule.coverage))
    return bool(chances.min() > _UNLIKELY / len(rows))


def _abstention_figures(
    rule: AcceptRule, calibrated: Rows, test: Predictions, names: Sequence[str]
) -> AbstentionFigures:
    from scipy.stats import binom  # Slow to import.

    is_accepted = rule.accepts(calibrated.confidence)
    is_wrong, tested = is_accepted & ~calibrated.correct, test.representatives()
    misses, counts = (
        np.bincount(test.labels[rows], minlength=len(names)) for rows in (is_wrong, is_accepted)
    )
    return AbstentionFigures(
        accepted=float(is_accepted.mean()),
        error=float(misses.sum() / counts.sum()) if counts.any() else None,
        holds=bool(
            binom.sf(is_wrong[tested].sum() - 1, is_accepted[tested].sum(), rule.max_error) > _UNLIKELY
        ),
        class_error=classes.shares(misses, counts),
        worst_class=classes.worst_class(misses, counts, names),
    )
