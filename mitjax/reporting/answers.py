"""What a run answers for each image: what `mitjax predict` prints."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mitjax.evaluation.new_images import Answer
from mitjax.reporting.blocks import Block, PlainRows, Table

_COLUMNS: dict[str, Callable[[Any], str]] = {
    "label": str,
    "confidence": "{:>10.1%}".format,
    "decision": str,
    "set": lambda names: f"{{{', '.join(names)}}}",
    "top": lambda choices: ", ".join(f"{each['label']} {each['confidence']:.1%}" for each in choices),
    "file": str,
}


def compose(answers: Sequence[Answer]) -> Iterator[Block]:
    head = [key for key in _COLUMNS if key in answers[0]]
    yield Table([head, *([_COLUMNS[key](each[key]) for key in head] for each in answers)], is_text=True)
    yield PlainRows(map(_record, answers))


def are_in(path: Path) -> bool:
    """Whether the file starts as answers do, in CSV or in JSON."""
    with path.open("rb") as file:
        start = file.read(2**13)
    return (
        re.match(rb'file,label,confidence\b|\[\s*\{\s*"file": .*\s*"label": .*\s*"confidence": ', start)
        is not None
    )


def _record(answer: Answer) -> dict[str, object]:
    record = {key: value for key, value in answer.items() if key != "top"}
    for rank, choice in enumerate(answer.get("top", [])[1:], 2):
        record |= {f"{key}_{rank}": value for key, value in choice.items()}
    if "set" in record:
        record["set"] = json.dumps(record["set"], ensure_ascii=False)
    return record
