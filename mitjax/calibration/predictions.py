"""One model's checked predictions on one split, and their per-row values before and after calibration.

This is NumPy on the host, in blocks that fit the cache: nothing compiles, no temporary is as large as the
logits, and the figures do not depend on the accelerator.
"""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from mitjax.calibration import bins, checks
from mitjax.calibration.bins import ClassBins
from mitjax.errors import UserError

# A probability of 0 is usually a small one that was rounded. Taken literally it would make NLL infinite.
ZERO_PROBABILITY = 1e-12
# Stands in for larger logits where their sums and squares must stay finite.
HUGE = 1e100

_BLOCK_VALUES, _THREADS = 2**16, 2
# Below this, exp adds nothing to a sum of at least 1, and float32 results turn subnormal, which is slow.
_LOWEST_EXPONENT = -70.0

# Scores -> calibrated log-probabilities.
Calibrate = Callable[[np.ndarray], np.ndarray]


class Rows(NamedTuple):
    """A value for each row, from which metrics are computed. `shares` weighs the rows, and sums to 1."""

    correct: np.ndarray
    confidence: np.ndarray
    num_bins: int
    nll: np.ndarray | None = None
    brier: np.ndarray | None = None
    predicted: np.ndarray | None = None
    by_class: ClassBins | None = None
    shares: np.ndarray | None = None
    labels: np.ndarray | None = None  # with `log_odds`, 1 is the positive class
    log_odds: np.ndarray | None = None  # of the positive one of two classes
    kin: np.ndarray | None = None  # as in `TopLabel`, if any rows are related

    def design_effect(self) -> float:
        if self.kin is None:
            return 1.0
        return bins.design_effect(self.confidence, self.correct, self.num_bins, self.kin)

    def chance_gaps(self) -> list[np.ndarray]:
        """Each account of chance. A few large groups tell too little of their design effect, and need two."""
        accounts = [bins.chance_gaps(self.confidence, self.num_bins, self.design_effect())]
        if self.kin is not None:
            accounts.append(bins.luck_of_kin(self.confidence, self.correct, self.num_bins, self.kin))
        return accounts

    def noise_floor(self) -> bins.NoiseFloor:
        return bins.noise_floor(self.chance_gaps(), len(self.correct))

    def mean(self, values: np.ndarray) -> float:
        if self.shares is None:
            with np.errstate(over="ignore"):
                return float(values.mean())
        # Not BLAS, whose threads cost more than they save here and change the last digits.
        return float(np.einsum("i,i", self.shares, values))


@dataclasses.dataclass(frozen=True)
class TopLabel:
    """The least that a file gives: true labels, whether the first choice was right, and how sure it was.

    Rows that are known to depend on each other share a number in `relatives`.
    """

    labels: np.ndarray
    correct: np.ndarray
    confidence: np.ndarray
    relatives: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: slice | np.ndarray) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    def related_by(self, relatives: np.ndarray | None) -> Self:
        return dataclasses.replace(self, relatives=relatives)

    def kin(self) -> np.ndarray:
        """Numbers the sets of relatives from 0, in the order of their first rows."""
        if self.relatives is None:
            return np.arange(len(self))
        _, firsts, members = np.unique(self.relatives, return_index=True, return_inverse=True)
        return np.unique(firsts[members], return_inverse=True)[1]

    @property
    def num_independent(self) -> int:
        return len(self if self.relatives is None else np.unique(self.relatives))

    def representatives(self) -> np.ndarray:
        """A random row of each set of relatives, in order. The first need not be typical."""
        if self.relatives is None:
            return np.arange(len(self))
        order = np.random.default_rng(0).permutation(len(self))
        return np.sort(order[np.unique(self.relatives[order], return_index=True)[1]])

    def rows(self, num_bins: int) -> Rows:
        return self._rows(self.correct, self.confidence, num_bins)

    def _rows(self, *values: Any) -> Rows:
        return Rows(*values)._replace(kin=self.kin() if self.num_independent < len(self) else None)


@dataclasses.dataclass(frozen=True)
class Predictions(TopLabel):
    """Predictions with a score for every class."""

    gaps: np.ndarray  # [rows, classes] float32: each logit minus the highest in its row
    label_gaps: np.ndarray  # [rows] float64: the same for the true class; -inf where that is masked

    @property
    def num_classes(self) -> int:
        return self.gaps.shape[1]

    def rows(self, num_bins: int) -> Rows:
        """Before calibration. Rounded probabilities count as given, without being normalised."""
        squares, by_class = np.empty(len(self)), ClassBins.empty(self.num_classes, num_bins)
        for rows, exponents in _exponents(self.gaps, 1.0, np.float64):
            probabilities = np.exp(exponents, out=exponents)
            probabilities *= self.confidence[rows, None]
            squares[rows] = np.einsum("ij,ij->i", probabilities, probabilities)
            by_class.add(probabilities, self.labels[rows])
        nll = np.abs(self.label_gaps + np.log(self.confidence))
        brier = squares - 2 * np.exp(-nll) + 1
        predicted = self.gaps.argmax(axis=1)
        return self._rows(self.correct, self.confidence, num_bins, nll, brier, predicted, by_class)

    def calibrated_blocks(self, calibrate: Calibrate) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For each block of rows: which they are, their scores, and their calibrated log-probabilities."""
        for rows in blocks(self.gaps):
            scores, labels = self.gaps[rows].astype(np.float64), self.labels[rows]
            scores[np.arange(len(labels)), labels] = self.label_gaps[rows]
            with np.errstate(over="ignore"):
                logs = calibrate(scores)
            yield rows, scores, logs

    def calibrated_rows(self, calibrate: Calibrate, num_bins: int) -> Rows:
        predicted, (confidence, nll, squares) = np.empty(len(self), np.intp), np.empty((3, len(self)))
        by_class = ClassBins.empty(self.num_classes, num_bins)
        for rows, scores, logs in self.calibrated_blocks(calibrate):
            probabilities, highest = np.exp(np.maximum(logs, _LOWEST_EXPONENT)), logs.max(axis=1)
            # A calibrator that only ties the first choice with another has not changed it.
            first = scores.argmax(axis=1)
            predicted[rows] = np.where(_pick(logs, first) < highest, logs.argmax(axis=1), first)
            confidence[rows], nll[rows] = np.exp(highest), np.abs(_pick(logs, self.labels[rows]))
            squares[rows] = np.einsum("ij,ij->i", probabilities, probabilities)
            by_class.add(probabilities, self.labels[rows])
        brier = squares - 2 * np.exp(-nll) + 1
        return self._rows(predicted == self.labels, confidence, num_bins, nll, brier, predicted, by_class)

    def calibrated_nll(self, calibrate: Calibrate) -> np.ndarray:
        parts = self.calibrated_blocks(calibrate)
        return np.concatenate([np.abs(_pick(logs, self.labels[rows])) for rows, _, logs in parts])

    def calibrated_probabilities(self, calibrate: Calibrate) -> np.ndarray:
        return np.concatenate(
            [np.exp(logs, dtype=np.float32) for *_, logs in self.calibrated_blocks(calibrate)]
        )

    def confidence_at(self, temperature: float) -> np.ndarray:
        """The top-label confidence alone, to float32's precision."""
        return _confidence(self.gaps, temperature, np.float32)

    def nll_slopes(self, temperature: float) -> np.ndarray:
        """Each row's d NLL / d log T, or 0 where the true class is masked and no T can help."""
        expected = np.empty(len(self))
        for rows, exponents in _exponents(self.gaps, temperature, np.float32):
            weights = np.exp(exponents)
            expected[rows] = np.einsum("ij,ij->i", weights, exponents) / np.einsum("ij->i", weights)
        slopes = np.maximum(self.label_gaps, -HUGE) / temperature - expected
        return np.where(np.isfinite(self.label_gaps), slopes, 0)


@dataclasses.dataclass(frozen=True)
class ModelPredictions:
    """One model's test and validation rows. `kind` and `assumed` say how they were read."""

    name: str
    test: TopLabel
    val: Predictions | None
    class_names: Sequence[str] | None
    kind: str
    assumed: list[str]
    warnings: list[str]
    ids: np.ndarray | None = None  # of the test rows, as strings
    lone_class: str | None = None  # whose score it is, if two classes have only one
    positive: int = 1  # of two classes
    groups: np.ndarray | None = None  # of the test rows, as strings
    # Of the rows that would fit a calibrator, which are the validation rows if there are any:
    scale: int = 1  # 100 for a lone score in percent
    score_columns: Sequence[str] | None = None
    fit_ids: np.ndarray | None = None
    fit_doubts: Sequence[str] = ()  # what is known against them; a calibrator keeps it
    origin: str | None = None  # the run or ensemble that gave the scores

    def in_order_of(self, other: "ModelPredictions") -> "ModelPredictions":
        """With the test rows in the other's order, if both have the same ids, each once."""
        if self.ids is None or other.ids is None:
            return self
        row_of = {name: row for row, name in enumerate(self.ids.tolist())}
        if len(row_of) < len(self.ids) or sorted(row_of) != sorted(other.ids.tolist()):
            return self
        rows = np.array([row_of[name] for name in other.ids.tolist()])
        return dataclasses.replace(self, test=self.test.take(rows), ids=other.ids)


def log_softmax(logits: Any) -> Any:
    """In NumPy for NumPy's arrays and in JAX for JAX's, so that a calibrator is written once for both."""
    xp = logits.__array_namespace__()
    gaps = logits - logits.max(axis=-1, keepdims=True)
    return gaps - xp.log(xp.exp(xp.maximum(gaps, _LOWEST_EXPONENT)).sum(axis=-1, keepdims=True))


def among_present(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without the classes that no row has. A fit on all would learn that those never occur."""
    present, labels = np.unique(labels, return_inverse=True)
    is_used = np.isfinite(highest := scores[:, present].max(axis=1))
    return scores[np.ix_(is_used, present)] - highest[is_used, None], labels[is_used]


def just_below(probability: Any) -> Any:
    """As a threshold, this still admits that probability when another machine rounds it differently."""
    return probability - 1e-5 * np.minimum(probability, 1 - probability) - 1e-12 * probability


def from_logits(
    logits: ArrayLike,
    labels: ArrayLike,
    class_names: Sequence[str] | None = None,
    locate: checks.Locate = checks.array_row,
) -> Predictions:
    logits, labels = _checked(logits, labels, class_names, locate)

    def convert(logits: np.ndarray, labels: np.ndarray) -> Predictions:
        predicted = logits.argmax(axis=1)
        highest = _pick(logits, predicted)
        with np.errstate(over="ignore"):
            gaps = np.subtract(logits, highest[:, None], out=np.empty(logits.shape, np.float32))
            label_gaps = _pick(logits, labels) - highest
        # A gap too wide for float32 must not pass for a masked true class.
        too_wide = np.flatnonzero(np.isfinite(label_gaps) & (label_gaps < np.finfo(np.float32).min))
        gaps[too_wide, labels[too_wide]] = np.finfo(np.float32).min
        return Predictions(labels, predicted == labels, _confidence(gaps, 1.0, np.float64), gaps, label_gaps)

    return _by_blocks(convert, logits, labels)


def from_probabilities(
    probabilities: ArrayLike,
    labels: ArrayLike,
    class_names: Sequence[str] | None = None,
    locate: checks.Locate = checks.array_row,
) -> Predictions:
    probabilities, labels = _checked(probabilities, labels, class_names, locate)
    lowest = float(probabilities.min())
    if lowest <= 0:
        if (row := checks.first(probabilities.max(axis=1) <= 0)) is not None:
            raise UserError(f"The probabilities in {locate(row)} are all 0. Save them with more digits.")
        lowest = min(_lowest_positive(probabilities[rows]) for rows in blocks(probabilities))
    # The floor never rises above a real value, so the classes keep their order.
    floor = min(ZERO_PROBABILITY, lowest)

    def convert(probabilities: np.ndarray, labels: np.ndarray) -> Predictions:
        predicted = probabilities.argmax(axis=1)
        highest = _pick(probabilities, predicted)
        gaps = np.log(np.maximum(probabilities, floor, dtype=np.float64) / highest[:, None])
        return Predictions(labels, predicted == labels, np.minimum(highest, 1), gaps, _pick(gaps, labels))

    return _by_blocks(convert, probabilities, labels)


def _by_blocks(
    convert: Callable[[np.ndarray, np.ndarray], Predictions], scores: np.ndarray, labels: np.ndarray
) -> Predictions:
    n = len(labels)
    whole = Predictions(
        labels, np.empty(n, bool), np.empty(n), np.empty(scores.shape, np.float32), np.empty(n)
    )

    def fill(rows: slice) -> None:
        for name, values in vars(convert(scores[rows], labels[rows])).items():
            if name not in ("labels", "relatives"):
                getattr(whole, name)[rows] = values

    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(fill, blocks(scores, 4 * _BLOCK_VALUES)))
    return whole


def _checked(
    scores: ArrayLike, labels: ArrayLike, class_names: Sequence[str] | None, locate: checks.Locate
) -> tuple[np.ndarray, np.ndarray]:
    scores = checks.as_numbers(scores, "scores")
    labels = checks.align_labels(labels, scores.shape)
    checks.check_shapes(scores.shape, labels.shape[:1])
    checks.check_finite(scores, locate)
    return scores, checks.as_labels(labels, scores.shape[1], class_names, locate)


def _pick(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return scores.take(np.arange(0, scores.size, scores.shape[1]) + classes).astype(np.float64, copy=False)


def _lowest_positive(values: np.ndarray) -> float:
    return float(values[values > 0].min())


def blocks(matrix: np.ndarray, values: int = _BLOCK_VALUES) -> Iterator[slice]:
    step = max(1, values // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _exponents(gaps: np.ndarray, temperature: float, dtype: type) -> Iterator[tuple[slice, np.ndarray]]:
    for rows in blocks(gaps):
        with np.errstate(over="ignore"):
            exponents = np.multiply(gaps[rows], 1 / temperature, dtype=dtype)
        yield rows, np.maximum(exponents, _LOWEST_EXPONENT, out=exponents)


def _confidence(gaps: np.ndarray, temperature: float, dtype: type) -> np.ndarray:
    sums = np.empty(len(gaps))
    for rows, exponents in _exponents(gaps, temperature, dtype):
        sums[rows] = np.einsum("ij->i", np.exp(exponents, out=exponents))
    return 1 / sums
