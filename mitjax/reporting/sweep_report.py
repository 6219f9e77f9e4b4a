"""The report on a folder of runs: the paper's tables and plots, and the same figures as records for CSV."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration.metrics import Metric, Unit, compared_metrics
from mitjax.reporting import paper
from mitjax.reporting.blocks import Block, Heading, Illustration, Items, Paragraph, PlainRows, Table
from mitjax.reporting.runs import Note, evaluated_metrics, tabulated_metrics
from mitjax.reporting.sections import Panel, Section, Seeds, show_setting

_VERDICTS = {"A": "worse", "B": "better", "inconclusive": "inconclusive"}
_PLOTS = "Reliability diagrams, ECE against temperature, learning curves, and accuracy against calibrated ECE"
_SIZES = {"n_train": "training", "n_val": "validation", "n_test": "test"}
_NAMES = ("section", "dataset", "backbone", "method", "status", "seeds")


def compose(sections: Sequence[Section], notes: Sequence[Note], baseline: str) -> Iterator[Block]:
    yield Heading(1, "Accuracy and calibration")
    yield Paragraph(
        "Test results, with rates in percent: the mean ± the standard deviation over seeds, and the rank in "
        "brackets. Calibrated figures use the temperature of lowest NLL, unless the title names another. "
        f"A change is a method's mean less that of {baseline}, averaged over the backbones that have both. "
        "Ranks and changes ignore noise, and the verdicts do not. The paper is Wang et al., CVPR 2023, and "
        "its changes are over all of its own backbones."
    )
    for section in sections:
        yield Heading(2, section.title)
        yield Paragraph(f"{_sizes(section)} {_against_the_paper(section)}".strip())
        for key, metric in tabulated_metrics().items():
            yield from (Heading(3, metric.title), _metric_table(section, key, metric, baseline))
        for backbone in section.backbones:
            yield from (Heading(3, f"Noise and cost, {backbone}"), _cost_table(section, backbone, baseline))
            yield Heading(3, f"Verdicts against {baseline}, {backbone}")
            yield from _verdicts(section, backbone, baseline)
            yield Illustration(_PLOTS, functools.partial(draw, [Panel(section, backbone)], "png"))
            for name, methods in section.evaluations(backbone).items():
                yield from (Heading(3, f"Evaluated on {name}, {backbone}"), _evaluation_table(methods))
    if notes:
        yield Heading(2, "Runs that are unfinished or not fully counted")
        yield Items([f"{note.run}: {note.status}. {note.text}" for note in notes])
    yield PlainRows(map(_rounded, _records(sections, notes, baseline)), _NAMES)


def draw(panels: Sequence[Panel], image_format: str) -> bytes:
    from mitjax.reporting import sweep_figures  # Matplotlib is slow to import.

    return sweep_figures.draw(panels, image_format)


def _against_the_paper(section: Section) -> str:
    differences = paper.differences(section.dataset, section.is_pretrained, section.recipe)
    if differences is None:
        return "The paper has no such runs."
    if not differences:
        return "This is the paper's recipe."
    listed = [
        f"{key} {show_setting(key, section.recipe[key])} (paper: {show_setting(key, value)})"
        for key, value in differences.items()
        if key in section.recipe
    ]
    listed += ["other keys unknown"] * (len(listed) < len(differences))
    return f"These runs differ from the paper's recipe, so its values are only a guide: {'; '.join(listed)}."


def _sizes(section: Section) -> str:
    recipe = section.recipe
    sizes = ", ".join(f"{recipe[key]} {title}" for key, title in _SIZES.items() if key in recipe)
    settings = (f"{key} {recipe[key]}" for key in ("num_epochs", "model.width", "dtype") if key in recipe)
    return f"{'; '.join([f'Images: {sizes}', *settings])}."


def _metric_table(section: Section, key: str, metric: Metric, baseline: str) -> Table:
    name_in_paper, methods = paper.NAMES.get(key, ""), section.methods
    columns = [["Method", *methods]]
    for backbone in section.backbones:
        found = section.column(backbone)
        ours = {
            m: _mean_and_spread(seeds, key, metric.unit, section.rank(m, backbone, key, metric.better))
            for m, seeds in found.items()
        }
        columns.append([backbone, *(ours.get(method, "") for method in methods)])
        theirs = {method: seeds.in_paper.get(name_in_paper, "") for method, seeds in found.items()}
        columns.append(["paper", *(theirs.get(method, "") for method in methods)])
    changes = (_change(section.average_change(method, baseline, key), metric) for method in methods)
    columns.append([f"Change from {baseline}", *changes])
    if baseline == "erm":
        reported = (paper.average_gain(section.dataset, method).get(name_in_paper, "") for method in methods)
        columns.append(["paper's change", *reported])
    return _without_empty(columns)


def _change(change: float | None, metric: Metric) -> str:
    if change is None:
        return ""
    shown = _figure(change, metric.unit, "+")
    return f"{shown} ({'better' if change * metric.better > 0 else 'worse'})" if float(shown) else shown


def _mean_and_spread(seeds: Seeds, key: str, unit: Unit, rank: int | None) -> str:
    if (mean := seeds.mean(key)) is None:
        return ""
    spread = seeds.spread(key)
    shown = f"{_figure(mean, unit)}{'' if spread is None else f' ± {_figure(spread, unit)}'}"
    return shown if rank is None else f"{shown} ({rank})"


def _figure(value: float, unit: Unit, sign: str = "") -> str:
    return f"{100 * value:{sign}z.2f}" if unit is Unit.RATE else f"{value:{sign}z.3f}"


def _cost_table(section: Section, backbone: str, baseline: str) -> Table:
    column = section.column(backbone)
    reference = column[baseline].mean("train_seconds") if baseline in column else None
    rows = [["Method", "Seeds", "Noise floor of ECE", "Training time, s", f"Time ÷ {baseline}", "Devices"]]
    for method, seeds in column.items():
        floor, seconds = seeds.mean("noise_floor"), seeds.mean("train_seconds")
        rows.append(
            [
                method,
                str(len(seeds.runs)),
                "" if floor is None else f"{100 * floor:.2f}",
                "" if seconds is None else f"{seconds:.0f}",
                f"{seconds / reference:.2f}" if seconds and reference else "",
                _devices(seeds),
            ]
        )
    return _without_empty(list(zip(*rows, strict=True)))


def _evaluation_table(methods: Mapping[str, Seeds]) -> Table:
    columns = [["Method", *methods], ["Seeds", *(str(len(seeds.runs)) for seeds in methods.values())]]
    for key, metric in evaluated_metrics().items():
        columns.append(
            [metric.title, *(_mean_and_spread(seeds, key, metric.unit, None) for seeds in methods.values())]
        )
    return _without_empty(columns)


def _devices(seeds: Seeds) -> str:
    used = [run.results.get("devices") for run in seeds.runs]
    return "; ".join(sorted({f"{d.get('count')} × {d.get('kind')}" for d in used if isinstance(d, dict)}))


def _verdicts(section: Section, backbone: str, baseline: str) -> Iterator[Block]:
    column = section.column(backbone)
    found = {method: section.verdicts(method, baseline, backbone) for method in column if method != baseline}
    if not any(found.values()):
        yield Paragraph(
            f"None: they need runs of {baseline} and of another method, with logits of one test set."
        )
        return
    metrics = compared_metrics()
    rows = [
        [name, *(_verdict(each.get(key), m.unit) for key, m in metrics.items())]
        for name, each in found.items()
    ]
    yield _without_empty(
        list(zip(["Method", *(metric.title for metric in metrics.values())], *rows, strict=True))
    )
    singles = [method for method, seeds in column.items() if len(seeds.digests) == 1]
    caveat = (
        f" They cannot cover the seeds of a method with one run: {', '.join(singles)}." if singles else ""
    )
    yield Paragraph(
        "Differences with 95% intervals over rows and seeds, at the temperature of lowest NLL, and with no "
        f"allowance for making several comparisons.{caveat}"
    )


def _verdict(found: dict[str, Any] | None, unit: Unit) -> str:
    if found is None:
        return ""
    values = found["difference"], *found["interval"]
    difference, low, high = (_figure(value, unit, "+") for value in values)
    return f"{difference} ({low} to {high}) {_VERDICTS[found['verdict']]}"


def _without_empty(columns: Sequence[Sequence[str]]) -> Table:
    kept = [column for index, column in enumerate(columns) if index == 0 or any(column[1:])]
    return Table([list(row) for row in zip(*kept, strict=True)])


def _records(sections: Sequence[Section], notes: Sequence[Note], baseline: str) -> Iterator[dict[str, Any]]:
    """One for each cell, each evaluation and each run that is left out."""
    for section in sections:
        for backbone in section.backbones:
            yield from (_record(section, method, backbone, baseline) for method in section.column(backbone))
    for section in sections:
        yield from _evaluation_records(section)
    for note in notes:
        if not note.is_counted:
            yield {"status": note.status, "run": note.run, "note": note.text}


def _record(section: Section, method: str, backbone: str, baseline: str) -> dict[str, Any]:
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
    row |= {"devices": _devices(seeds), "against": baseline}
    verdicts = section.verdicts(method, baseline, backbone)
    for key, metric in compared_metrics().items():
        found = verdicts.get(key)
        values = (found["difference"], *found["interval"]) if found else (None,) * 3
        for part, value in zip(("difference", "low", "high"), values, strict=True):
            row[f"{key}_{part}"] = _scaled(value, metric.unit)
        row[f"{key}_verdict"] = found and _VERDICTS[found["verdict"]]
    return row | {"note": _against_the_paper(section)}


def _evaluation_records(section: Section) -> Iterator[dict[str, Any]]:
    for backbone in section.backbones:
        for name, methods in section.evaluations(backbone).items():
            for method, seeds in methods.items():
                names = section.title, section.dataset, backbone, method, "evaluation", len(seeds.runs)
                row: dict[str, Any] = dict(zip(_NAMES, names, strict=True)) | {"set": name}
                for key, metric in evaluated_metrics().items():
                    row |= {
                        key: _scaled(seeds.mean(key), metric.unit),
                        f"{key}_sd": _scaled(seeds.spread(key), metric.unit),
                    }
                yield row


def _scaled(value: float | None, unit: Unit) -> float | None:
    return 100 * value if value is not None and unit is Unit.RATE else value


def _number(text: str | None) -> float | None:
    return float(text) if text else None


def _rounded(record: dict[str, Any]) -> dict[str, Any]:
    return {key: round(value, 6) if isinstance(value, float) else value for key, value in record.items()}
