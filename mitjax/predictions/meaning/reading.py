"""What the decision is asked, and what it answers."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence

from mitjax.predictions.cells.opening import Pickled
from mitjax.predictions.cells.sheet import Column, Sheet
from mitjax.predictions.meaning import columns, names
from mitjax.predictions.meaning.hints import Hints
from mitjax.text import shortlist


@dataclasses.dataclass(frozen=True)
class Question:
    sheet: Sheet
    hints: Hints
    # What other rows of the same model have shown. It settles what the sheet leaves open.
    known_classes: Sequence[str] = ()
    known_kind: str | None = None
    known_positive: str | None = None  # the class of their score, if they had only one
    label: Column | None = None
    needs_label: bool = True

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

    def name(self, column: Column) -> names.Name:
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
        meaning = f"{self.kind} of {whose if self.prediction is None else 'the top label'}"
        found = {
            "scores": _names(*self.scores),
            "predictions": _names(self.prediction),
            "labels": _names(self.label),
        }
        places = "; ".join(f"{role} in {shortlist(each, 4)}" for role, each in found.items() if each)
        return f"{meaning} ({places})" if places else meaning


def _names(*group: Column | None) -> list[str]:
    return [column.name for column in group if column is not None and column.name]
