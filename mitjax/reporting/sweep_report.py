"""The report on a folder of runs: the paper's tables and plots, and the same figures as records for CSV."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration.assessment import are_too_few, num_independent
from mitjax.calibration.metrics import FLOORS, Metric, Unit, compared_metrics
from mitjax.reporting import paper, variants
from mitjax.reporting.blocks import (
    Block,
    Heading,
    Illustration,
    Items,
    Paragraph,
    PlainRows,
    Table,
    paragraphs,
)
from mitjax.reporting.digest import VAL
from mitjax.reporting.findings import signed
from mitjax.reporting.runs import Note, evaluated_metrics, tabulated_metrics
from mitjax.reporting.sections import PLOTS, Panel, Section, Seeds, method_order, show_setting
from mitjax.reporting.variants import Search
from mitjax.text import in_a_sentence, listed

_VERDICTS = {"A": "worse", "B": "better", "inconclusive": "inconclusive"}
_SIZES = {"n_train": "training", "n_val": "validation", "n_test": "test"}
_NAMES = ("section", "dataset", "backbone", "method", "status", "seeds")
# The paper's two other ECEs are after scaling too.
_FLOORS = FLOORS | dict.fromkeys(("paper_calibrated_ece", "optimal_ece"), "noise_floor")


def compose(
    sections: Sequence[Section],
    searches: Sequence[Search],
    notes: Sequence[Note],
    baseline: str,
    select: str | None,
) -> Iterator[Block]:
    """With `select`, the sections hold only the chosen variants, and the searches all of them."""
    has_choice = any(search.varied_keys for search in searches)
    labels = variants.line_labels(sections, searches)
    yield from _first_lines(sections, has_choice, select)
    if has_choice:
        yield from _validation(searches, labels, select)
    for section in sections:
        yield Heading(2, section.title)
        for backbone in section.backbones:
            yield Heading(3, f"Test figures, {backbone}")
            yield from paragraphs(_in_words(section, backbone, baseline))
            yield _overview(Panel(section, backbone), select)
            yield Heading(3, f"Verdicts against {baseline}, {backbone}")
            yield from _verdicts(section, backbone, baseline)
            yield from (
                Illustration(plot, functools.partial(_draw_plot, Panel(section, backbone), plot, labels))
                for plot in PLOTS
            )
            yield from (Heading(3, f"Cost, {backbone}"), _cost_table(section, backbone, baseline))
            for name, methods in section.evaluations(backbone).items():
                yield from (Heading(3, f"Evaluated on {name}, {backbone}"), _evaluation_table(methods))
        yield Heading(3, "Beside the paper")
        yield Paragraph(f"{_sizes(section)} {_against_the_paper(section)}".strip())
        yield Paragraph(
            f"Ranks are in brackets. A change is a method's mean less that of {baseline}, averaged over the "
            "backbones that have both. It is called better or worse only if each backbone's verdict says so. "
            "The paper is Wang et al., CVPR 2023, and its changes are over all of its own backbones."
        )
        for key, metric in tabulated_metrics().items():
            yield from (Heading(3, metric.title), _metric_table(section, key, metric, baseline))
    if not has_choice:
        yield from _validation(searches, labels, select)
    if notes:
        yield Heading(2, "Runs that are unfinished or not fully counted")
        yield Items([f"{note.run}: {note.status}. {note.text}" for note in notes])
    yield PlainRows(map(_rounded, _records(sections, notes, baseline)), _NAMES)


def _draw_plot(panel: Panel, plot: str, labels: Sequence[str]) -> bytes:
    from mitjax.reporting import sweep_figures  # Matplotlib is slow to import.

    return sweep_figures.draw_plot(panel, plot, labels)


def _draw_against_key(
    search: Search, key: str, metric: str, labels: Sequence[str], shows_test: bool
) -> bytes:
    from mitjax.reporting import sweep_figures

    return sweep_figures.draw_against_key(search, key, metric, labels, shows_test)


def _first_lines(sections: Sequence[Section], has_choice: bool, select: str | None) -> Iterator[Block]:
    cells = [seeds for section in sections for seeds in section.cells.values()]
    if not (runs := [run.results for seeds in cells for run in seeds.runs]):
        yield Heading(1, "No run has finished")
        return
    methods = sorted({run["method"] for run in runs}, key=method_order)
    datasets = list(dict.fromkeys(run["dataset"] for run in runs))
    yield Heading(
        1, f"{listed(methods) if len(methods) <= 3 else f'{len(methods)} methods'} on {listed(datasets)}"
    )
    low, high = (f"{end(seeds.mean('accuracy') or 0 for seeds in cells):.2%}" for end in (min, max))
    text = f"Judged {len(runs)} run{'s' * (len(runs) > 1)}."
    text += f" Test accuracy is {low}." if low == high else f" Test accuracy ranges from {low} to {high}."
    if scaled := [run for run in runs if run.get("calibrated_ece") is not None and "noise_range" in run]:
        rest = [run for run in scaled if run["calibrated_ece"] <= run["noise_range"][1] + 1e-9]
        few = sum(are_too_few(num_independent(run), run["noise_range"][1]) for run in rest)
        counts = {
            "calibrated within chance": len(rest) - few,
            "miscalibrated": len(scaled) - len(rest),
            "tested on too few rows to judge calibration": few,
        }
        told = [f"{count} {'are' if count > 1 else 'is'} {words}" for words, count in counts.items() if count]
        text += f" After scaling, {listed(told)}."
    step = "read the verdicts before the ranks, which ignore noise."
    if has_choice and not select:
        step = "choose among the variants on validation rows, as with --select calibrated_nll."
    elif any(len(seeds.runs) == 1 for seeds in cells):
        step = "train several seeds of each method, so that the verdicts cover their spread."
    yield from paragraphs(text, f"Next: {step}")
    yield Paragraph(
        "Rates are in percent, as the mean ± the standard deviation over seeds. ECE is the average gap "
        "between confidence and accuracy, and its floor is what chance alone gives. Calibrated figures are "
        "after the temperature of lowest validation NLL, unless a title names another."
    )


def _validation(searches: Sequence[Search], labels: Sequence[str], select: str | None) -> Iterator[Block]:
    metrics = {VAL + key: metric for key, metric in compared_metrics().items()}
    if select:
        key, metric = variants.criterion(select)
        metrics[key] = metric
    for search in searches:
        found = search.variants
        columns = [
            ["Method", *(each.label() for each in found)],
            *_figure_columns([each.seeds for each in found], metrics),
        ]
        has_figures = any(cell for column in columns[2:] for cell in column[1:])
        if not (has_figures or search.varied_keys):
            continue
        yield Heading(2, f"Validation figures, {search.title}")
        if select and search.varied_keys:
            chosen = [variants.best(method, select) for method in search.methods]
            columns.append(["Chosen", *("yes" * any(each is other for other in chosen) for each in found)])
            yield Paragraph(
                f"For each method, the variant with the best mean {select} on the validation rows is chosen. "
                "Only those have test figures below."
            )
        yield _without_empty(columns) if has_figures else Paragraph("These runs have none.")
        for varied in search.varied_keys:
            for key, metric in compared_metrics().items():
                draw = functools.partial(_draw_against_key, search, varied, key, labels, not select)
                yield Illustration(f"{metric.title} against {varied}", draw)


def _figure_columns(rows: Sequence[Seeds], metrics: Mapping[str, Metric]) -> list[list[str]]:
    """The number of seeds, and then a column for each metric."""
    columns = [["Seeds", *(str(len(seeds.runs)) for seeds in rows)]]
    for key, metric in metrics.items():
        floor = FLOORS.get(key.removeprefix(VAL), "")
        floor = floor and VAL * key.startswith(VAL) + floor
        cells = [_mean_and_spread(seeds, key, metric.unit, _floor(seeds, floor)) for seeds in rows]
        columns.append([metric.title + " (floor)" * bool(floor), *cells])
    return columns


def _floor(seeds: Seeds, key: str) -> str:
    return "" if (floor := seeds.mean(key)) is None else _figure(floor, Unit.RATE)


def _overview(panel: Panel, select: str | None) -> Table:
    """Methods by metrics, as a paper would have it."""
    section, backbone = panel
    column = section.column(backbone)
    metrics = {key: m for key, m in compared_metrics().items() if any(s.values(key) for s in column.values())}
    _, *figures = _figure_columns(list(column.values()), metrics)
    best = {
        (i, j)
        for i, method in enumerate(column, 1)
        for j, (key, metric) in enumerate(metrics.items(), 1)
        if len(column) > 1 and section.rank(method, backbone, key, metric.better) == 1
    }
    counts = sorted({len(seeds.runs) for seeds in column.values()})
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    caption = f"Test results of {backbone} on {section.title}, with rates in percent: "
    caption += "one seed each." if seeds == "1" else f"the mean ± the standard deviation over {seeds} seeds."
    caption += " The floor is the ECE that chance alone gives." + " The best means are bold." * bool(best)
    if select:
        title = in_a_sentence(variants.criterion(select)[1].title)
        caption += f" Each method's variant was chosen by {title} on the validation rows."
    return Table(list(map(list, zip(["Method", *column], *figures, strict=True))), caption=caption, best=best)


def _in_words(section: Section, backbone: str, baseline: str) -> str:
    found = {method: section.verdicts(method, baseline, backbone) for method in section.column(backbone)}
    sentences = []
    for method, verdicts in found.items():
        titles = {
            side: [
                in_a_sentence(m.title)
                for key, m in compared_metrics().items()
                if verdicts.get(key, {}).get("verdict") == side
            ]
            for side in "BA"
        }
        if parts := [f"{_VERDICTS[side]} in {listed(each)}" for side, each in titles.items() if each]:
            sentences.append(f"{method} is {', and '.join(parts)}")
    if sentences:
        return f"Against {baseline}, {'; '.join(sentences)}. Any other verdict is inconclusive."
    return f"No method differs from {baseline} by more than the noise." if any(found.values()) else ""


def _against_the_paper(section: Section) -> str:
    differences = paper.differences(section.dataset, section.is_pretrained, section.recipe)
    if differences is None:
        return "The paper has no such runs."
    if not differences:
        return "This is the paper's recipe."
    departures = [
        f"{key} {show_setting(key, section.recipe[key])} (paper: {show_setting(key, value)})"
        for key, value in differences.items()
        if key in section.recipe
    ]
    departures += ["other keys varied or unknown"] * (len(departures) < len(differences))
    return (
        f"These runs differ from the paper's recipe, so its values are only a guide: {'; '.join(departures)}."
    )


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
        floors = {m: _floor(seeds, _FLOORS.get(key, "")) for m, seeds in found.items() if ours[m]}
        columns.append(["floor", *(floors.get(method, "") for method in methods)])
        theirs = {method: seeds.in_paper.get(name_in_paper, "") for method, seeds in found.items()}
        columns.append(["paper", *(theirs.get(method, "") for method in methods)])
    changes = (_change(section, method, baseline, key, metric) for method in methods)
    columns.append([f"Change from {baseline}", *changes])
    if baseline == "erm":
        reported = (paper.average_gain(section.dataset, method).get(name_in_paper, "") for method in methods)
        columns.append(["paper's change", *reported])
    return _without_empty(columns)


def _change(section: Section, method: str, baseline: str, key: str, metric: Metric) -> str:
    if (change := section.average_change(method, baseline, key)) is None:
        return ""
    # The verdict may rest on fewer seeds than the change, if a run has lost its logits.
    verdict = "B" if change * metric.better > 0 else "A"
    if not change or section.verdicts_of_backbones(method, baseline, key) != {verdict}:
        return _signed(change, metric.unit, "inconclusive")
    return f"{_signed(change, metric.unit, verdict)} ({_VERDICTS[verdict]})"


def _mean_and_spread(seeds: Seeds, key: str, unit: Unit, in_brackets: object) -> str:
    if (mean := seeds.mean(key)) is None:
        return ""
    spread = seeds.spread(key)
    shown = f"{_figure(mean, unit)}{'' if spread is None else f' ± {_figure(spread, unit)}'}"
    return f"{shown} ({in_brackets})" if in_brackets else shown


def _figure(value: float, unit: Unit) -> str:
    return f"{100 * value:z.2f}" if unit is Unit.RATE else f"{value:z.3f}"


def _signed(value: float, unit: Unit, verdict: str) -> str:
    return signed(value, unit, 2 if unit is Unit.RATE else 3, is_decisive=verdict != "inconclusive")


def _cost_table(section: Section, backbone: str, baseline: str) -> Table:
    column = section.column(backbone)
    reference = column[row].mean("train_seconds") if (row := section.baseline(baseline, backbone)) else None
    rows = [["Method", "Seeds", "Training time, s", f"Time ÷ {baseline}", "Devices"]]
    for method, seeds in column.items():
        seconds = seeds.mean("train_seconds")
        rows.append(
            [
                method,
                str(len(seeds.runs)),
                "" if seconds is None else f"{seconds:.0f}",
                f"{seconds / reference:.2f}" if seconds and reference else "",
                _devices(seeds),
            ]
        )
    return _without_empty(list(zip(*rows, strict=True)))


def _evaluation_table(methods: Mapping[str, Seeds]) -> Table:
    return _without_empty(
        [["Method", *methods], *_figure_columns(list(methods.values()), evaluated_metrics())]
    )


def _devices(seeds: Seeds) -> str:
    used = [run.results.get("devices") for run in seeds.runs]
    return "; ".join(sorted({f"{d.get('count')} × {d.get('kind')}" for d in used if isinstance(d, dict)}))


def _verdicts(section: Section, backbone: str, baseline: str) -> Iterator[Block]:
    column = section.column(backbone)
    found = {
        method: section.verdicts(method, baseline, backbone)
        for method in column
        if method != section.baseline(baseline, backbone)
    }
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
    difference, low, high = (_signed(value, unit, found["verdict"]) for value in values)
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
    for key, metric in compared_metrics().items():
        row[VAL + key] = _scaled(seeds.mean(VAL + key), metric.unit)
        row[f"{VAL}{key}_sd"] = _scaled(seeds.spread(VAL + key), metric.unit)
    row |= _floors(seeds, "") | _floors(seeds, VAL)
    row["noise_floor"] = row["calibrated_ece_floor"]  # Programs already read it by this name.
    row |= {"train_seconds": seeds.mean("train_seconds"), "devices": _devices(seeds), "against": baseline}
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
                yield row | _floors(seeds, "")


def _floors(seeds: Seeds, prefix: str) -> dict[str, float | None]:
    return {
        f"{prefix}{key}_floor": _scaled(seeds.mean(prefix + floor), Unit.RATE)
        for key, floor in FLOORS.items()
    }


def _scaled(value: float | None, unit: Unit) -> float | None:
    return 100 * value if value is not None and unit is Unit.RATE else value


def _number(text: str | None) -> float | None:
    return float(text) if text else None


def _rounded(record: dict[str, Any]) -> dict[str, Any]:
    return {key: round(value, 6) if isinstance(value, float) else value for key, value in record.items()}
