"""One model's figures as tables: all that the terminal shows, and parts of reports."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration.metrics import AFTER, BEFORE, METRICS, Unit
from mitjax.calibration.subgroups import FALSE_ALARMS
from mitjax.calibration.temperature import grid_warnings
from mitjax.reporting import lead
from mitjax.reporting.blocks import Block, Items, Paragraph, Table, paragraphs
from mitjax.reporting.lead import Summary, last_stage
from mitjax.text import number, percent

_MOST_CLASSES, _MOST_GROUPS, _LONGEST_NAME = 12, 30, 30
_DIFFERENCES = {
    "accuracy": "its accuracy is {value}, against {others}",
    "calibration": "it is right in {value} of {n:,} rows, against {others} at the same confidence",
    "positive_rate": "{value} of {n:,} rows are positive, against {others} at the same probability",
    "coverage": "its sets hold the true class in {value}, against {others}",
    "error": "{value} of its accepted rows are wrong, against {others}",
}


def compose(
    summary: Summary, name: str, is_saved: bool = False, shows_ranking: bool = False
) -> Iterator[Block]:
    """Warnings are not in it: they belong on standard error."""
    yield from first_lines(summary, name, is_saved)
    if assumed := summary.get("assumed"):
        yield Items(assumed, are_sentences=False)
    yield from _tables(summary, shows_ranking)


def of_run(results: Mapping[str, Any]) -> Iterator[Block]:
    epochs = f"{results['num_epochs']} epoch{'' if results['num_epochs'] == 1 else 's'}"
    title = (
        f"{results['method']}, {results['backbone']} on {results['dataset']}, seed {results['seed']}: "
        f"{epochs} over {results['n_train']:,} images"
    )
    # Early runs stored no calibrated accuracy, since a temperature cannot change it.
    summary = {"calibrated_accuracy": results["accuracy"], **results}
    yield Items([title, f"Judged on {_sizes(summary)}."], are_sentences=False)
    step = "`mitjax predict` classifies new images, and `mitjax calibrate --max-error` sets a threshold."
    yield Items(lead.sentences(summary, step))
    yield from _tables(summary)


def first_lines(summary: Summary, name: str, is_saved: bool) -> list[Paragraph]:
    step = "`mitjax apply` uses the saved calibrator." if is_saved else "keep the calibrator with --save."
    *findings, next_step = lead.sentences(summary, step)
    return paragraphs(f"Judged {name} on {_sizes(summary)}.", *findings, *_about_groups(summary), next_step)


def warnings(summary: Summary) -> list[str]:
    """Without the one on the paper's temperature, which only the JSON has."""
    unshown = grid_warnings(summary.get("paper_temperature"), summary["temperature"])
    return [text for text in summary["warnings"] if text not in unshown]


def show(value: float | None, unit: Unit) -> str:
    return (percent if unit is Unit.RATE else number)(value)


def signed(value: float, unit: Unit, digits: int, is_decisive: bool) -> str:
    """Rates in percent. What a verdict rests on gets more digits, where it would be shown as 0."""
    value *= 100 if unit is Unit.RATE else 1
    while is_decisive and value and not round(value, digits):
        digits += 1
    return f"{value:+z.{digits}f}" if abs(value) < 1e6 else f"{value:+.3e}"


def _sizes(summary: Summary) -> str:
    fitting = f", with {summary['n_val']:,} validation rows" if summary["n_val"] else ""
    return f"{summary['n_test']:,} test rows{fitting}"


def _tables(summary: Summary, shows_ranking: bool = False) -> Iterator[Block]:
    yield metric_table(summary)
    yield Paragraph(about_the_figures(summary))
    if shows_ranking and summary["ranking"]:
        yield ranking_table(summary)
    if summary.get("classes"):
        yield from _worst_classes(summary)
    if groups := summary.get("groups"):
        head, *body = group_table(summary).rows
        yield Table([head, *([name[:_LONGEST_NAME], *cells] for name, *cells in body[:_MOST_GROUPS])])
        if len(groups) > _MOST_GROUPS:
            yield Paragraph(f"These are {_MOST_GROUPS} of {len(groups)} groups. --out and --json give all.")


def metric_table(summary: Summary) -> Table:
    def span(ends: Sequence[float]) -> str:
        return f"{100 * ends[0]:.2f}-{100 * ends[1]:.2f}%"

    rows = [
        ["", "unscaled", "scaled"],
        *(
            [metric.title, *(show(summary[prefix + name], metric.unit) for prefix in (BEFORE, AFTER))]
            for name, metric in METRICS.items()
            # A stored run may be older than a metric.
            if metric.is_shown and any(summary.get(prefix + name) is not None for prefix in (BEFORE, AFTER))
        ),
        ["Noise floor of ECE", percent(summary["unscaled_noise_floor"]), percent(summary["noise_floor"])],
        ["  its 95% range", span(summary["unscaled_noise_range"]), span(summary["noise_range"])],
    ]
    return Table(rows if last_stage(summary) == AFTER else [row[:2] for row in rows])


def ranking_table(summary: Summary) -> Table:
    best = summary["ranking"][0]
    rows = [["Calibrator", "validation NLL", "behind the best", ""]]
    for each in summary["ranking"]:
        gap = (
            ""
            if each is best
            else f"{number(each['nll'] - best['nll'])} +/- {number(each['standard_error'])}"
        )
        rows.append(
            [
                each["calibrator"],
                number(each["nll"]),
                gap,
                "used" * (each["calibrator"] == summary["calibrator"]),
            ]
        )
    return Table(rows)


def class_table(summary: Summary) -> Table:
    """After calibration, if there was one."""
    stage = last_stage(summary)
    columns = {
        "recall": stage + "recall",
        "precision": stage + "precision",
        "true rate": "true_rate",
        "mean probability": stage + "mean_probability",
        "ECE": stage + "ece",
        "floor": stage + "noise_floor",
    }
    rows = [["Class", "rows", *columns]]
    rows += [
        [each["name"], f"{each['n_test']:,}", *(percent(each[key]) for key in columns.values())]
        for each in summary["classes"]
    ]
    for rule, key, title in (
        ("sets", "class_coverage", "coverage"),
        ("abstention", "class_error", "error if accepted"),
    ):
        shares = (summary.get(rule) or {}).get(key, ())
        if any(share is not None for share in shares):
            rows = [[*row, cell] for row, cell in zip(rows, [title, *map(percent, shares)], strict=True)]
    return Table(rows)


def _worst_classes(summary: Summary) -> Iterator[Block]:
    head, *body = class_table(summary).rows
    count, recalls = len(body), [each[last_stage(summary) + "recall"] for each in summary["classes"]]
    if count > _MOST_CLASSES:
        found = [index for index, recall in enumerate(recalls) if recall is not None]
        body = [body[index] for index in sorted(found, key=recalls.__getitem__)[:5]]
    yield Table([head, *([name[:_LONGEST_NAME], *cells] for name, *cells in body)])
    if count > _MOST_CLASSES:
        yield Paragraph(
            f"These have the lowest recall of {count:,} classes. `calibrate --out` and --json give all."
        )


def group_table(summary: Summary) -> Table:
    """After calibration, if there was one. Those that differ come first, and then the largest."""
    stage = last_stage(summary)

    def cells(name: str, group: Summary) -> dict[str, str]:
        found = {"Group": name or "(empty)", "rows": f"{group['n_test']:,}"}
        shares = {"accuracy": group[stage + "accuracy"], "confidence": group[stage + "mean_confidence"]}
        shares |= {"ECE": group[stage + "ece"], "floor": group["noise_floor"]}
        if "coverage" in (sets := group["sets"] or {}):
            shares["coverage"] = sets["coverage"]
        if "accepted" in (rule := group["abstention"] or {}):
            shares |= {"accepted": rule["accepted"], "error": rule["error"]}
        found |= {title: percent(share) for title, share in shares.items()}
        return found | {"differs": "yes" if group["differs"] else "-"}

    order = sorted(summary["groups"].items(), key=lambda each: (not each[1]["differs"], -each[1]["n_test"]))
    rows = [cells(*each) for each in order]
    return Table([list(rows[0]), *(list(row.values()) for row in rows)])


def _about_groups(summary: Summary) -> list[str]:
    if not (groups := summary.get("groups")):
        return []
    differing = {name: group["differs"] for name, group in groups.items() if group["differs"]}
    if len(groups) == 1:
        return ["All rows are in one group, so there is nothing to compare."]
    if not differing:
        return [
            f"None of the {len(groups)} groups differs from the others by more than chance. A small group "
            "could differ unnoticed."
        ]
    lines = []
    for name, differs in sorted(differing.items(), key=lambda each: -groups[each[0]]["n_test"])[:5]:
        parts = (
            _DIFFERENCES[key].format(
                n=each["n"], value=percent(each["value"]), others=percent(each["others"])
            )
            for key, each in differs.items()
        )
        lines.append(f"The group {name or '(empty)'!r} differs from the others: {'; '.join(parts)}.")
    more = f" So do {len(differing) - len(lines)} more." * (len(differing) > len(lines))
    caveat = f" The chance of a false alarm in any of the {len(groups)} groups is at most {FALSE_ALARMS:.0%}."
    return [*lines[:-1], lines[-1] + more + caveat]


def about_the_figures(summary: Summary) -> str:
    text = f"ECE is the average gap between confidence and accuracy, in {summary['num_bins']} bins."
    method, n_fit = summary.get("calibrator", "temperature"), summary.get("n_fit", summary["n_val"])
    if last_stage(summary) == BEFORE:
        return text + bool(n_fit) * (
            f" The calibrator {method!r} was fitted on {n_fit or 0:,} of these rows. There are no others to "
            "test it on, so the figures are unscaled."
        )
    is_plain = (method, n_fit) == ("temperature", summary["n_val"])
    how = f"the temperature {number(summary['temperature'])}" if is_plain else f"the calibrator {method!r}"
    return f"{text} Scaled is after {how}, fitted on {n_fit:,} validation rows."
