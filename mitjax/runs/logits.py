"""The form of a run's `logits.npz`, which the files of `evaluate --save` share."""

from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from mitjax.calibration.predictions import Predictions, from_logits
from mitjax.predictions.provenance import Provenance


class SplitLogits(NamedTuple):
    """`ids` name the images' files. A picture's copies and a group's images share a number in `relatives`."""

    logits: np.ndarray
    labels: np.ndarray
    ids: Sequence[str] | None
    relatives: np.ndarray | None = None

    def predictions(self) -> Predictions:
        return from_logits(self.logits, self.labels).related_by(self.relatives)

    def predictions_if_any(self) -> Predictions | None:
        """A run may have no validation images."""
        return self.predictions() if len(self.labels) else None


def write_logits(
    file: IO[bytes], class_names: Sequence[str], splits: Mapping[str, tuple], provenance: Provenance
) -> None:
    """Each split is as in `SplitLogits`, but may lack its labels."""
    arrays: dict[str, Any] = provenance.to_arrays()
    for split, parts in splits.items():
        arrays |= {f"{split}_{name}": part for name, part in zip(SplitLogits._fields, parts, strict=True)}
    arrays["class_names"] = np.array(class_names, str)
    np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def read_logits(file: IO[bytes], splits: Sequence[str]) -> dict[str, SplitLogits]:
    with np.load(file) as arrays:
        return {
            split: SplitLogits(
                arrays[f"{split}_logits"],
                arrays[f"{split}_labels"],
                arrays[f"{split}_ids"].tolist() if f"{split}_ids" in arrays else None,
                arrays.get(f"{split}_relatives"),
            )
            for split in splits
        }
