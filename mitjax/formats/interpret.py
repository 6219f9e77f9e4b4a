"""From a split as it was saved to checked predictions."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mitjax.calibration import checks
from mitjax.calibration.predictions import ZERO_PROBABILITY, TopLabel, from_logits, from_probabilities
from mitjax.errors import UserError
from mitjax.formats import kinds
from mitjax.formats.classes import canonical, match_classes
from mitjax.formats.raw import LOGITS, PROBABILITIES, Hints, RawSplit
from mitjax.text import shortlist


class Reading(NamedTuple):
    predictions: TopLabel
    class_names: Sequence[str] | None
    kind: str
    description: str  # what was assumed, in words


def interpret(raw: RawSplit, labels: np.ndarray, hints: Hints, warnings: list[str]) -> Reading:
    scores = checks.as_numbers(raw.scores, "scores")
    if scores.ndim == 3 and scores.shape[1] == 1:  # batches of one, stacked
        scores = scores[:, 0]
    raw = dataclasses.replace(raw, scores=scores[:, None] if scores.ndim == 1 else scores)
    labels = checks.align_labels(labels, raw.scores.shape)
    if raw.scores.shape[1] > 1:
        checks.check_finite(raw.scores, raw.locate)
    elif (row := checks.first(np.isnan(raw.scores[:, 0]))) is not None:
        raise UserError(f"The score in {raw.locate(row)} is NaN. Remove that row, or compute it again.")
    if raw.predicted is not None:
        if raw.scores.shape[1] != 1 or labels.ndim != 1 or raw.predicted.size != len(labels):
            raise UserError("Give one true label, one predicted label and one confidence a row.")
        both = np.char.lower([canonical(labels).tolist(), canonical(raw.predicted.ravel()).tolist()])
        if not _is_binary_score(raw, both):
            return _top_label(raw, both, hints)

    raw, labels = match_classes(raw, labels, hints.classes, warnings)
    kind, reason = _kind(raw, hints, warnings)
    shape = f"{raw.scores.shape[1]} classes"
    if raw.scores.shape[1] == 1:
        raw.scores, shape = _two_columns(raw.scores[:, 0], kind), "the second of two classes"
    build = from_logits if kind == LOGITS else from_probabilities
    predictions = build(raw.scores, labels, raw.class_names, raw.locate)
    label_scores = raw.scores[np.arange(len(labels)), predictions.labels]
    if kind == PROBABILITIES and (zeros := np.count_nonzero(label_scores <= 0)):
        warnings.append(
            f"The true class has probability 0 in {zeros:,} rows. Zeros count as {ZERO_PROBABILITY:g} or "
            "less, and NLL and the temperature depend on that choice. Save logits, or more digits."
        )
    return Reading(predictions, raw.class_names, kind, f"{kind} of {shape}, {reason}")


def _kind(raw: RawSplit, hints: Hints, warnings: list[str]) -> tuple[str, str]:
    if (hints.kind or raw.named_kind) != LOGITS and (fractions := kinds.from_percent(raw.scores)) is not None:
        raw.scores = fractions
        return PROBABILITIES, "in percent, since their rows sum to 100"
    return kinds.settle_kind(raw, hints.kind, warnings)


def _two_columns(scores: np.ndarray, kind: str) -> np.ndarray:
    scores = scores.astype(np.float64)
    if kind == PROBABILITIES:
        return np.column_stack([1 - scores, scores])
    # Unlike [0, z], this form survives z = +inf.
    return np.column_stack([np.minimum(-scores, 0), np.minimum(scores, 0)])


def _is_binary_score(raw: RawSplit, true_and_predicted: np.ndarray) -> bool:
    """Whether the prediction is one of two classes by a threshold on the score, as in `y_pred, y_prob`."""
    scores, classes = raw.scores[:, 0], np.unique(true_and_predicted)
    # The top one of two classes has at least 0.5. A few rows may show two classes of many, though.
    if len(classes) != 2 or scores.min() >= 0.5 or (raw.named_kind is None and len(scores) < 20):
        return False
    in_order = true_and_predicted[1, np.argsort(scores)]
    return bool(np.count_nonzero(in_order[1:] != in_order[:-1]) <= 1)


def _top_label(raw: RawSplit, true_and_predicted: np.ndarray, hints: Hints) -> Reading:
    if LOGITS in (hints.kind, raw.named_kind):
        raise UserError(
            "The top label's logit alone gives no confidence. Save its probability, or all logits."
        )
    confidence, description = raw.scores[:, 0].astype(np.float64), "probabilities of the top label"
    if np.median(confidence) > 1.01 and confidence.max() <= 100:
        confidence, description = confidence / 100, f"{description}, in percent"
    if (row := checks.first(~kinds.probability_rows(confidence[:, None]))) is not None:
        raise UserError(f"The confidence in {raw.locate(row)} is {confidence[row]:g}. Give one from 0 to 1.")

    is_index = np.char.isdecimal(true_and_predicted) & (np.char.str_len(true_and_predicted) < 10)
    are_indices = is_index.mean(axis=1).max() > 0.9
    faulty = ~is_index if are_indices else np.isin(true_and_predicted, ["", "nan", "na", "n/a"])
    if (row := checks.first(faulty[0] | faulty[1])) is not None:
        raise UserError(
            f"The true and the predicted label in {raw.locate(row)} are "
            f"{shortlist(true_and_predicted[:, row].tolist())}. "
            "Give both as class indices, or both as names."
        )
    class_names, indices = np.unique(true_and_predicted, return_inverse=True)
    true, predicted = true_and_predicted.astype(np.int64) if are_indices else indices.reshape(2, -1)
    predictions = TopLabel(true, true == predicted, confidence.clip(0, 1))
    return Reading(predictions, None if are_indices else class_names.tolist(), PROBABILITIES, description)
