"""All that a report needs from a run's logits, in a few kilobytes."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from mitjax.calibration import bins, temperature
from mitjax.calibration.assessment import stages_of
from mitjax.calibration.bins import NUM_BINS
from mitjax.calibration.intervals import NUM_RESAMPLES, Estimate, resample
from mitjax.calibration.metrics import FLOORS, measure_all
from mitjax.calibration.predictions import Predictions

# Version 1 has no validation figures.
VERSION = 2
# A validation figure's key is that of the test figure, with this in front.
VAL = "val_"
TEMPERATURES = np.geomspace(0.25, 4, 49)
# Resampled values are stored as whole numbers of this unit away from the value itself.
_UNIT = 1e-6


@dataclasses.dataclass(frozen=True)
class Digest:
    """`reliability` is [before and after scaling, (rows, summed confidence, right answers), bins]."""

    test_labels: str  # their hash
    estimates: dict[str, Estimate]
    reliability: np.ndarray
    ece_by_temperature: np.ndarray
    validation: dict[str, float]

    @classmethod
    def of(cls, test: Predictions, val: Predictions | None) -> Self:
        estimates, fitted = resample(test, val, NUM_BINS)
        confidences = [test.confidence, *([test.confidence_at(fitted)] if fitted else [])]
        reliability = [
            [np.bincount(bins.equal_width_bins(c, NUM_BINS), w, NUM_BINS) for w in (None, c, test.correct)]
            for c in confidences
        ]
        errors = [bins.ece(test.confidence_at(t), test.correct, NUM_BINS) for t in TEMPERATURES]
        labels = hashlib.sha256(test.labels.astype("<i8").tobytes()).hexdigest()[:16]
        validation = _validation_figures(val, fitted) if val and fitted else {}
        return cls(labels, estimates, np.array(reliability, float), np.array(errors), validation)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": VERSION,
            "test_labels": self.test_labels,
            "validation": self.validation,
            "estimates": {
                metric: {
                    "value": value,
                    "floor": floor,
                    "offsets": [round(x) for x in (draws - value) / _UNIT],
                }
                for metric, (value, draws, floor) in self.estimates.items()
            },
            "reliability": self.reliability.round(3).tolist(),
            "ece_by_temperature": self.ece_by_temperature.round(5).tolist(),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        def numbers(values: Any, *shape: int) -> np.ndarray:
            return np.asarray_chkfinite(values, float).reshape(shape)

        estimates = {}
        for metric, each in dict(saved["estimates"]).items():
            value, floor = numbers([each["value"], each["floor"]], 2).tolist()
            estimates[metric] = Estimate(
                value, value + _UNIT * numbers(each["offsets"], NUM_RESAMPLES), floor
            )
        reliability = numbers(saved["reliability"], -1, 3, NUM_BINS)
        errors = numbers(saved["ece_by_temperature"], len(TEMPERATURES))
        validation = {key: numbers(value).item() for key, value in dict(saved.get("validation", {})).items()}
        return cls(str(saved["test_labels"]), estimates, reliability, errors, validation)


def _validation_figures(val: Predictions, fitted: float) -> dict[str, float]:
    found: dict[str, float] = {}
    for stage, rows in stages_of(val, functools.partial(temperature.apply, fitted), NUM_BINS).items():
        found |= {stage + name: value for name, value in measure_all(rows).items() if value is not None}
        found[FLOORS[stage + "ece"]] = rows.noise_floor().mean
    return found
