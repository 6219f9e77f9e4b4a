"""What a user asks to have evaluated. It is checked before JAX is imported or an image is read."""

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mitjax.errors import UserError
from mitjax.evaluation.saved_predictions import runs_in
from mitjax.files import user_path
from mitjax.outputs import Output, Outputs
from mitjax.predictions.file_types import is_path
from mitjax.predictions.fitted_calibrator import FittedCalibrator
from mitjax.predictions.provenance import provenance_of
from mitjax.runs.folder import RunFolder
from mitjax.runs.stored import StoredRun

OWN_TEST_SET = "test"
MAX_PARTNERS = 1000

# A name becomes that of a file, on any system.
_NAME = re.compile(r'[^.\s/\\:*?"<>|][^/\\:*?"<>|]{0,49}')


@dataclasses.dataclass(frozen=True)
class EvaluationTask:
    """With no `data`, the labelled set is the run's own test split."""

    runs: Sequence[StoredRun]
    data: Mapping[str, Path]
    unknown: Mapping[str, Path]
    corruptions: bool
    mixup_inference: int | None
    calibrator: FittedCalibrator | None

    def __post_init__(self) -> None:
        count = self.mixup_inference
        is_whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
        if count is not None and not (is_whole and 1 <= count <= MAX_PARTNERS):
            raise UserError(f"Mixup inference takes 1 to {MAX_PARTNERS:,} partners, not {count!r}. Try 8.")
        folded = [name.casefold() for name in self.names]
        for name in self.names:
            if folded.count(name.casefold()) > 1:
                raise UserError(f"More than one set would be called {name!r}. Give each its own name.")

    @property
    def paths(self) -> dict[str, Path]:
        return {**self.data, **self.unknown}

    @property
    def labelled(self) -> list[str]:
        return list(self.data) or [OWN_TEST_SET]

    @property
    def corrupted(self) -> dict[str, tuple[str, int]]:
        """The name of each corrupted copy of the first labelled set, with its corruption and severity."""
        if not self.corruptions:
            return {}
        from mitjax.evaluation.corruptions import CORRUPTIONS, SEVERITIES  # SciPy is slow to import.

        first = self.labelled[0]
        return {f"{first}-{kind}-{level}": (kind, level) for kind in CORRUPTIONS for level in SEVERITIES}

    @property
    def names(self) -> list[str]:
        return [*self.labelled, *self.unknown, *self.corrupted]

    def claim_logits(self, outputs: Outputs, folder: str | os.PathLike[str]) -> dict[str, Output]:
        """A file in that folder for each set."""
        return {
            name: outputs.claim(
                os.path.join(folder, f"{name}.npz"),  # noqa: PTH118 (a Path would turn gs:// into a local name)
                is_ours=lambda path: provenance_of(path).is_evaluation,
                may_create_folder=True,
            )
            for name in self.names
        }


def find_runs(given: Any) -> list[StoredRun]:
    """From a run, a folder of seeds, or a list of those. A run is its folder's path or a `Run`."""
    found: list[StoredRun] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        path = each if isinstance(each, str | os.PathLike) else getattr(each, "path", None)
        if path is None:
            raise UserError(f"A run is a folder's path, or what mitjax.train returns, and not {each!r}.")
        found += runs_in(RunFolder(path))
    if not found:
        raise UserError("There is no run to evaluate. Give the folder that training wrote.")
    for index, run in enumerate(found):
        if run.folder.path in (other.folder.path for other in found[:index]):
            raise UserError(f"The run {run} is given twice. Give each member of an ensemble once.")
    return found


def named_paths(sets: Mapping[str, str | os.PathLike[str]] | None) -> dict[str, Path]:
    if not isinstance(sets, Mapping | None) or not all(map(is_path, (sets or {}).values())):
        raise UserError('Give sets as a dict from names to paths, such as {"night": "photos/night"}.')
    for name, path in (sets or {}).items():
        if not (isinstance(name, str) and name.isprintable() and _NAME.fullmatch(name)):
            raise UserError(
                f"A set's name is also that of a file, which {name!r} cannot be. Use up to 50 letters, "
                "digits, hyphens and underscores."
            )
        if not os.fspath(path) or not user_path(path).exists():
            raise UserError(
                f"{os.fspath(path)!r}, the path of the set {name!r}, does not exist. Give a local folder, "
                "archive or .npz."
            )
    return {name: user_path(path) for name, path in (sets or {}).items()}
