"""Mistakes and doubtful labels in a report: as pictures where there are any, and else as a table."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mitjax.errors import UserError
from mitjax.evaluation.mistakes import Mistakes, Suspect, pictured_suspects
from mitjax.reporting.blocks import Block, Gallery, Heading, Illustration, Paragraph, Table
from mitjax.runs.stored import StoredRun
from mitjax.text import percent


def of_mistakes(mistakes: Mistakes) -> Iterator[Block]:
    if not mistakes.worst:
        yield Paragraph("The model makes no mistake on these rows.")
        return
    yield Paragraph(f"{len(mistakes.worst)} of {mistakes.total:,} mistakes.")
    if mistakes.problem:
        yield Paragraph(f"The pictures cannot be shown. {mistakes.problem}")
    if len(mistakes.pictures):
        captions = (
            f"{name}: {label} taken for {predicted}, {percent(confidence)} sure"
            for name, label, predicted, confidence in mistakes.worst
        )
        yield Gallery(list(map(_photo, captions, mistakes.pictures)))
        return
    head = ["Id" if mistakes.has_ids else "Row, from 0", "true", "predicted", "confidence"]
    body: list[list[Any]] = [[*each[:-1], percent(each.confidence)] for each in mistakes.worst]
    known = [index for index, cell in enumerate(body[0]) if cell is not None]
    yield Table([[row[index] for index in known] for row in [head, *body]])


def of_suspects(run: StoredRun, suspects: Sequence[Suspect]) -> Iterator[Block]:
    try:
        shown = pictured_suspects(run, suspects)
    except UserError as error:
        yield Paragraph(f"The images with doubtful labels cannot be shown. {error}")
        return
    if not shown:
        return
    yield Heading(2, "Labels to check")
    yield Paragraph(
        f"Of {len(suspects):,} held-out images, the model doubts the labels of these {len(shown)} most. Some "
        "may be mislabelled, and others only hard. --suspects lists them all."
    )
    photos = [
        _photo(
            f"{each.file} ({each.split}): labelled {each.label} ({percent(each.probability)}), "
            f"looks like {each.predicted}",
            pixels,
        )
        for each, pixels in shown
    ]
    yield Gallery(photos)


def _photo(caption: str, pixels: np.ndarray) -> Illustration:
    from PIL import Image  # The terminal's report does not wait for it.

    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return Illustration(caption, file.getvalue)
