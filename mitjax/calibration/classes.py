"""Figures and warnings for each class. Top-label ECE alone can hide a rare class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mitjax.calibration.bins import equal_width_bins, squares_by_kin
from mitjax.calibration.predictions import Predictions, Rows
from mitjax.text import shortlist

_SCARCE_ROWS = 5
# A gap counts if it is this large, and chance would give one so clear in any of the cells this rarely.
_LARGE_GAP, _UNLIKELY = 0.05, 0.01
_WIDE_BINS = 5


def names_of(class_names: Sequence[str] | None, num_classes: int) -> list[str]:
    return [str(name) for name in class_names or range(num_classes)]


def class_figures(
    test: Predictions, val: Predictions | None, stages: Mapping[str, Rows], names: Sequence[str]
) -> list[dict[str, Any]]:
    """A dict for each class. `stages` holds the test rows before and after calibration."""

    def count(classes: Any) -> np.ndarray:
        return np.bincount(classes, minlength=len(names))

    n_test = count(test.labels)
    columns: dict[str, Any] = {
        "name": names,
        "n_val": [0] * len(names) if val is None else count(val.labels).tolist(),
        "n_test": n_test.tolist(),
        "true_rate": (n_test / len(test)).tolist(),
    }
    for prefix, rows in stages.items():
        assert rows.by_class is not None
        right = count(test.labels[rows.correct])
        columns |= {
            f"{prefix}recall": shares(right, n_test),
            f"{prefix}precision": shares(right, count(rows.predicted)),
            f"{prefix}mean_probability": (rows.by_class.claimed.sum(axis=1) / len(test)).tolist(),
            f"{prefix}ece": rows.by_class.errors().tolist(),
            f"{prefix}noise_floor": rows.by_class.floors(rows.design_effect()).tolist(),
        }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def positive_class(
    classes: Sequence[Mapping[str, Any]], stages: Mapping[str, Rows], index: int
) -> dict[str, Any] | None:
    """Of two classes, that one's figures, and the occupied bins of its reliability curve."""
    if len(classes) != 2:
        return None
    curves = {
        f"{prefix}reliability": [
            {"n": round(count), "mean_probability": claimed / count, "true_rate": hits / count}
            for count, claimed, hits in np.array(rows.by_class)[:, index].T.tolist()
            if count
        ]
        for prefix, rows in stages.items()
    }
    return {**classes[index], **curves}


def worst_class(misses: np.ndarray, counts: np.ndarray, names: Sequence[str]) -> dict[str, Any] | None:
    """The class in the largest share of whose rows a promise fails. Of equal ones, that with most rows."""
    if not counts.any():
        return None
    index = max(np.flatnonzero(counts).tolist(), key=lambda each: (misses[each] / counts[each], counts[each]))
    return {"name": names[index], "n": int(counts[index]), "misses": int(misses[index])}


def worst_gaps(rows: Rows, class_names: Sequence[str] | None) -> list[dict[str, Any]]:
    """Where the model is most clearly too sure, and most clearly too unsure, if it is so beyond chance.

    The rows are put in cells by their confidence: once all together, and once for each predicted class.
    """
    from scipy.special import bdtr  # Slow to import.

    bins = equal_width_bins(rows.confidence, _WIDE_BINS)
    sortings = [bins] if rows.predicted is None else [bins, bins + _WIDE_BINS * (rows.predicted + 1)]
    cells, members, n = np.unique(sortings, return_inverse=True, return_counts=True)
    claimed, right = (
        np.bincount(members.ravel(), np.tile(values, len(sortings)))
        for values in (rows.confidence, rows.correct)
    )
    confidence, accuracy, found = np.minimum(claimed / n, 1), right / n, []
    worth = _independent_rows(rows, members.reshape(len(sortings), -1), n)
    for gaps, chances in (
        (confidence - accuracy, bdtr(np.ceil(right * worth / n), worth, confidence)),
        (accuracy - confidence, bdtr(np.ceil((n - right) * worth / n), worth, 1 - confidence)),
    ):
        is_clear = (gaps >= _LARGE_GAP) & (chances < _UNLIKELY / (2 * len(cells)))
        if is_clear.any():
            cell = np.argsort(is_clear * gaps**2 * n, kind="stable")[-1]  # Of equals, one with a class.
            predicted = cells[cell] // _WIDE_BINS - 1
            name = None if predicted < 0 else str(class_names[predicted] if class_names else predicted)
            found.append(
                {
                    "predicted": name,
                    "n": int(n[cell]),
                    "confidence": float(confidence[cell]),
                    "accuracy": float(accuracy[cell]),
                }
            )
    return found


def shares(parts: np.ndarray, wholes: np.ndarray) -> list[float | None]:
    return [
        part / whole if whole else None for part, whole in zip(parts.tolist(), wholes.tolist(), strict=True)
    ]


def unpredicted_class_warnings(classes: Sequence[Mapping[str, Any]]) -> list[str]:
    present = [each for each in classes if each["n_test"]]
    before = [each["name"] for each in present if each["precision"] is None]
    after = [
        each["name"]
        for each in present
        if each["precision"] is not None and each.get("calibrated_precision", 0) is None
    ]
    return [
        f"{when} never predicted, though the test rows hold {'it' if len(names) == 1 else 'them'}: "
        f"{shortlist(names)}. Accuracy and top-label ECE hide this; see the figures by class."
        for names, when in (
            (before, _some(before).capitalize()),
            (after, f"After calibration, {_some(after)}"),
        )
        if names
    ]


def scarce_class_warnings(val: Predictions, names: Sequence[str]) -> list[str]:
    scarce = with_fewer_rows(_SCARCE_ROWS, val, names)
    return [
        f"{_some(scarce).capitalize()} in fewer than {_SCARCE_ROWS} validation rows: {shortlist(scarce)}. "
        "The calibration says little about such a class. Hold out more of its rows."
    ] * bool(scarce)


def with_fewer_rows(least: int, rows: Predictions, names: Sequence[str]) -> list[str]:
    counts = np.bincount(rows.labels, minlength=len(names))
    return [name for name, count in zip(names, counts, strict=True) if count < least]


def _some(names: Sequence[str]) -> str:
    return "one class is" if len(names) == 1 else f"{len(names):,} classes are"


def _independent_rows(rows: Rows, cells: np.ndarray, n: np.ndarray) -> np.ndarray:
    """How many tell as much as each cell's `n` rows. `cells` is [sortings, rows].

    A gap counts as shared by relatives here, so that one of a few groups alone is never clear.
    """
    if rows.kin is None:
        return n
    surprises, kin = (np.tile(each, len(cells)) for each in (rows.correct - rows.confidence, rows.kin))
    apart, together = np.bincount(cells.ravel(), surprises**2), squares_by_kin(cells.ravel(), surprises, kin)
    return np.ceil(n * np.divide(apart, together, out=np.ones(len(n)), where=together > apart)).astype(int)
