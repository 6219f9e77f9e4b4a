"""What a reader hands over: a split's arrays as they were saved, and what their names say about them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mitjax.calibration import checks
from mitjax.errors import UserError, unknown

KINDS = LOGITS, PROBABILITIES = "logits", "probabilities"

MAX_SCORES = 500_000_000
MAX_ROWS = 10_000_000
MAX_BYTES = 8 * MAX_SCORES


@dataclasses.dataclass
class Hints:
    """The flags that settle an ambiguous file."""

    kind: str | None = None
    classes: Sequence[str] | None = None
    label_column: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in (None, *KINDS):
            raise unknown("kind", str(self.kind), KINDS)
        if self.classes is not None:
            classes = [str(name).strip() for name in self.classes]
            if isinstance(self.classes, str) or len(set(classes)) < max(len(classes), 2):
                raise UserError("List two or more classes, each once, such as --classes cat,dog.")
            self.classes = classes


@dataclasses.dataclass
class RawSplit:
    scores: np.ndarray  # a column a class, one score for two classes, or the top label's confidence
    labels: np.ndarray | None = None
    predicted: np.ndarray | None = None  # present if the scores are the top label's confidence
    named_kind: str | None = None
    class_names: Sequence[str] | None = None
    locate: checks.Locate = checks.array_row
    # In a table with a column "7", the label 7 means that column. In an array it means the eighth.
    is_table: bool = False
    # The columns of a table that only their names mark as classes, so that one may be something else.
    has_unsure_columns: bool = False


def check_size(rows: int, values: int, num_bytes: int = 0) -> None:
    if rows > MAX_ROWS or values > MAX_SCORES or num_bytes > MAX_BYTES:
        raise UserError(
            f"It is too large. The limit is {MAX_SCORES:,} scores, {MAX_ROWS:,} rows and "
            f"{MAX_BYTES / 1e9:.0f} GB a split. Save a random sample of the rows."
        )
