"""The flags that settle an ambiguous file, the question that a sheet poses, and a reading that answers it."""

import contextlib
import csv
import dataclasses
import functools
import io
import shlex
from collections import Counter
from collections.abc import Sequence

from mitjax.errors import UserError, unknown
from mitjax.predictions import columns, names
from mitjax.predictions.kinds import KINDS
from mitjax.predictions.sheet import Column, Pickled, Sheet
from mitjax.text import shortlist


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


@dataclasses.dataclass(frozen=True)
class Question:
    sheet: Sheet
    hints: Hints
    # What other rows of the same model have shown. It settles what the sheet leaves open.
    known_classes: Sequence[str] = ()
    known_kind: str | None = None
    known_positive: str | None = None  # the class of their score, if they had only one
    label: Column | None = None

    @functools.cached_property
    def seen(self) -> Counter[str]:
        """The number of rows of each label."""
        return columns.classes_in(self.label)

    @functools.cached_property
    def saved_classes(self) -> list[str]:
        with contextlib.suppress(Pickled):  # Only labels that are names need them, and get an error.
            return self.sheet.class_names.texts().tolist() if self.sheet.class_names else []
        return []

    @property
    def listed_classes(self) -> list[str]:
        """The classes in their order, if anything gives it."""
        return list(self.hints.classes or self.saved_classes or self.known_classes)

    @functools.cached_property
    def classes(self) -> names.Classes:
        return names.Classes([*(self.hints.classes or self.known_classes), *self.seen])

    @functools.cached_property
    def free(self) -> list[Column]:
        """The columns that are neither an index nor the label."""
        return [column for column in columns.unindexed(self.sheet) if column is not self.label]

    def name(self, column: Column) -> names.ParsedName:
        if self.sheet.is_table and self.sheet.has_names:
            return names.parse(column.name, self.classes)
        return names.parse(names.key(column.name, "_") if self.sheet.has_names else "")

    def names_a_class(self, column: Column) -> bool:
        return self.name(column).rest in self.classes


@dataclasses.dataclass(frozen=True)
class Reading:
    scores: list[Column]
    label: Column | None
    kind: str
    reason: str = dataclasses.field(default="", compare=False)  # for the kind
    prediction: Column | None = None  # If set, the one score is the predicted class's.
    positive: str | None = None  # If set, the one score is this class's.
    classes: Sequence[str] = ()
    by_position: bool = False  # whether the labels count the classes from 0, or name them
    scale: int = dataclasses.field(default=1, compare=False)  # 100 for a lone score in percent
    doubts: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # why it is never used unasked
    warnings: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def label_values(self) -> Sequence[str]:
        """The label that stands for each class."""
        return names.numbers(len(self.classes)) if self.by_position else self.classes

    def doubted(self, doubt: str, when: bool = True) -> "Reading":
        return dataclasses.replace(self, doubts=(*self.doubts, doubt)) if doubt and when else self

    def warned(self, warning: str) -> "Reading":
        return dataclasses.replace(self, warnings=(*self.warnings, warning)) if warning else self

    def __str__(self) -> str:
        whose = f"{len(self.classes)} classes" if self.positive is None else f"the class {self.positive!r}"
        kind = "percentages" if self.scale == 100 and self.positive is not None else self.kind
        meaning = f"{kind} of {whose if self.prediction is None else 'the top label'}"
        found = {
            "scores": _names(*self.scores),
            "predictions": _names(self.prediction),
            "labels": _names(self.label),
        }
        places = "; ".join(f"{role} in {shortlist(each, 4)}" for role, each in found.items() if each)
        return f"{meaning} ({places})" if places else meaning


def _names(*group: Column | None) -> list[str]:
    return [column.name for column in group if column is not None and column.name]
