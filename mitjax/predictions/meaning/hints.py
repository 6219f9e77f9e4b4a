"""The flags that settle an ambiguous file."""

import csv
import dataclasses
import io
import shlex
from collections.abc import Sequence

from mitjax.errors import UserError, unknown

KINDS = LOGITS, PROBABILITIES = "logits", "probabilities"


@dataclasses.dataclass
class Hints:
    kind: str | None = None
    classes: Sequence[str] | None = None
    label_column: str | None = None
    score_columns: Sequence[str] | None = None
    prediction_column: str | None = None
    positive: str | None = None
    id_column: str | None = None

    @property
    def is_single(self) -> bool:
        return self.positive is not None or self.prediction_column is not None

    def __post_init__(self) -> None:
        if self.kind not in (None, *KINDS):
            raise unknown("kind", str(self.kind), KINDS)
        if self.classes is not None:
            classes = [str(name).strip() for name in self.classes]
            if isinstance(self.classes, str) or len(set(classes)) < max(len(classes), 2):
                raise UserError("List two or more classes, each once, such as --classes cat,dog.")
            self.classes = classes
        if (columns := self.score_columns) is not None:
            self.score_columns = [columns] if isinstance(columns, str) else list(map(str, columns))
            if len(set(self.score_columns)) < max(len(self.score_columns), 1):
                raise UserError("List each column of scores once, such as --score-columns p_cat,p_dog.")
        if self.positive is not None:
            self.positive = str(self.positive)
            if self.prediction_column is not None:
                raise UserError("Pass either --positive or --prediction-column: a score cannot be both.")


def as_flag(keyword: str, value: str | Sequence[str]) -> str:
    """One hint, as a shell takes it."""
    if not isinstance(value, str):
        csv.writer(line := io.StringIO(), lineterminator="").writerow(value)
        value = line.getvalue()
    return f"--{keyword.replace('_', '-')}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
