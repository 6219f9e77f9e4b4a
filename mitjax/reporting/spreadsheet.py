"""A report as one CSV table, with a row for each cell and for each run that is left out."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from mitjax.calibration.comparison import METRICS
from mitjax.reporting import paper
from mitjax.reporting.document import TABLES, VERDICTS, against_the_paper, devices
from mitjax.reporting.grouping import Section
from mitjax.reporting.runs import Note
from mitjax.text import one_line

_NAMES = ("section", "dataset", "backbone", "method", "status", "seeds")


def to_csv(sections: Sequence[Section], notes: Sequence[Note], baseline: str) -> str:
    rows = [
        _row(section, method, backbone, baseline)
        for section in sections
        for backbone in section.backbones
        for method in section.column(backbone)
    ]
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
    for key, (_, name_in_paper) in TABLES.items():
        row |= {
            key: _percent(seeds.mean(key)),
            f"{key}_sd": _percent(seeds.spread(key)),
            f"{key}_rank": section.rank(method, backbone, key),
            f"{key}_average_gain": _percent(section.average_gain(method, baseline, key)),
        }
        for suffix, reported in (("", seeds.in_paper), ("_average_gain", reported_gains)):
            if name_in_paper and (not suffix or name_in_paper in ("accuracy", "calibrated_ece")):
                value = reported.get(name_in_paper)
                row[f"reported_{name_in_paper}{suffix}"] = float(value) if value else None
    row |= {"noise_floor": _percent(seeds.mean("noise_floor")), "train_seconds": seeds.mean("train_seconds")}
    row |= {"devices": devices(seeds), "against": baseline}
    verdicts = section.verdicts(method, baseline, backbone)
    for metric in METRICS:
        found, scale = verdicts.get(metric), 1 if metric == "calibrated_nll" else 100
        values = [scale * v for v in (found["difference"], *found["interval"])] if found else [None] * 3
        row |= zip((f"{metric}_{part}" for part in ("difference", "low", "high")), values, strict=True)
        row[f"{metric}_verdict"] = found and VERDICTS[found["verdict"]]
    return row | {"note": against_the_paper(section)}


def _percent(rate: float | None) -> float | None:
    return None if rate is None else 100 * rate


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return round(value, 6) if isinstance(value, float) else value
    # A spreadsheet would run these as formulas.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + one_line(value)
