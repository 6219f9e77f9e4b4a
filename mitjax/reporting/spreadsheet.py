"""A report as one CSV table, with a row for each cell, each evaluation and each run that is left out."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from mitjax.calibration.metrics import Unit, compared_metrics
from mitjax.reporting import paper
from mitjax.reporting.document import VERDICTS, against_the_paper, devices
from mitjax.reporting.evaluations import shown_metrics
from mitjax.reporting.grouping import Section
from mitjax.reporting.runs import Note, tabulated_metrics
from mitjax.text import one_line

_NAMES = ("section", "dataset", "backbone", "method", "status", "seeds")


def to_csv(sections: Sequence[Section], notes: Sequence[Note], baseline: str) -> str:
    rows = [
        _row(section, method, backbone, baseline)
        for section in sections
        for backbone in section.backbones
        for method in section.column(backbone)
    ]
    rows += [row for section in sections for row in _evaluation_rows(section)]
    rows += [
        {"status": note.status, "run": note.run, "note": note.text} for note in notes if not note.is_counted
    ]
    text = io.StringIO()
    columns = dict.fromkeys([*_NAMES, *(key for row in rows for key in row)])
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _row(section: Section, method: str, backbone: str, baseline: str) -> dict[str, Any]:
    seeds = section.cells[method, backbone]
    names = section.title, section.dataset, backbone, method, "finished", len(seeds.runs)
    row: dict[str, Any] = dict(zip(_NAMES, names, strict=True))
    reported_gains = paper.average_gain(section.dataset, method) if baseline == "erm" else {}
    for key, metric in tabulated_metrics().items():
        change = _scaled(section.average_change(method, baseline, key), metric.unit)
        row |= {
            key: _scaled(seeds.mean(key), metric.unit),
            f"{key}_sd": _scaled(seeds.spread(key), metric.unit),
            f"{key}_rank": section.rank(method, backbone, key, metric.better),
            f"{key}_average_change": change,
            f"{key}_average_gain": change,  # The paper's word for it, which programs already read.
        }
        if name := paper.NAMES.get(key):
            row[f"reported_{name}"] = _number(seeds.in_paper.get(name))
        if name in paper.WITH_GAINS:
            row[f"reported_{name}_average_gain"] = _number(reported_gains.get(name))
    row |= {
        "noise_floor": _scaled(seeds.mean("noise_floor"), Unit.RATE),
        "train_seconds": seeds.mean("train_seconds"),
    }
    row |= {"devices": devices(seeds), "against": baseline}
    verdicts = section.verdicts(method, baseline, backbone)
    for key, metric in compared_metrics().items():
        found = verdicts.get(key)
        values = (found["difference"], *found["interval"]) if found else (None,) * 3
        for part, value in zip(("difference", "low", "high"), values, strict=True):
            row[f"{key}_{part}"] = _scaled(value, metric.unit)
        row[f"{key}_verdict"] = found and VERDICTS[found["verdict"]]
    return row | {"note": against_the_paper(section)}


def _evaluation_rows(section: Section) -> Iterator[dict[str, Any]]:
    for backbone in section.backbones:
        for name, methods in section.evaluations(backbone).items():
            for method, seeds in methods.items():
                names = section.title, section.dataset, backbone, method, "evaluation", len(seeds.runs)
                row: dict[str, Any] = dict(zip(_NAMES, names, strict=True)) | {"set": name}
                for key, metric in shown_metrics().items():
                    row |= {
                        key: _scaled(seeds.mean(key), metric.unit),
                        f"{key}_sd": _scaled(seeds.spread(key), metric.unit),
                    }
                yield row


def _scaled(value: float | None, unit: Unit) -> float | None:
    return 100 * value if value is not None and unit is Unit.RATE else value


def _number(text: str | None) -> float | None:
    return float(text) if text else None


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return round(value, 6) if isinstance(value, float) else value
    # A spreadsheet would run these as formulas.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + one_line(value)
