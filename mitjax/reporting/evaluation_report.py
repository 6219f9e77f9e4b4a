"""One evaluation, as tables and plain sentences: for the terminal, and with a plot for `evaluate --out`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration.metrics import AFTER, Metric, compared_metrics
from mitjax.reporting import findings
from mitjax.reporting.blocks import Block, Heading, Illustration, Items, Paragraph, Table
from mitjax.reporting.findings import Summary, show
from mitjax.text import number, percent

EvaluationResult = Mapping[str, Any]


def compose(result: EvaluationResult) -> Iterator[Block]:
    yield Heading(1, f"Evaluation of {', '.join(result['runs'])}")
    if result["warnings"]:
        yield from (Heading(2, "Warnings"), Items(result["warnings"]))
    yield from tables(result)


def tables(result: EvaluationResult) -> Iterator[Block]:
    sets = uncorrupted_sets(result)
    yield Paragraph(_about_the_model(result))
    yield _figures("Set", sets, with_sizes=True)
    yield Items([f"{name}: {findings.verdict(summary)}" for name, summary in sets.items()])
    yield from _promises(sets)
    if result["unknown"]:
        yield from _unknown(result["unknown"], next(iter(sets)))
    if result["corruptions"]:
        yield from _corruptions(result)


def uncorrupted_sets(result: EvaluationResult) -> dict[str, Summary]:
    by_kind = result["corruptions"]["sets"] if result["corruptions"] else {}
    corrupted = {name for names in by_kind.values() for name in names}
    return {name: summary for name, summary in result["sets"].items() if name not in corrupted}


def _about_the_model(result: EvaluationResult) -> str:
    count, first = len(result["runs"]), next(iter(result["sets"].values()))
    model = f"The mean probabilities of {count} runs" if count > 1 else "One run"
    if partners := result["mixup_inference"]:
        model += f", by mixup inference with {partners} partner{'s' * (partners > 1)} for each image"
    if result["has_saved_calibrator"]:
        return f"{model}, with the saved calibrator {result['calibrator']!r}."
    if not result["calibrator"]:
        return f"{model}, not calibrated."
    temperature = number(first["temperature"])
    return f"{model}, with the temperature {temperature} from {first['n_val']:,} validation rows."


def _metrics(summary: Summary) -> dict[str, Metric]:
    metrics = compared_metrics()
    # A calibrator with a bias can change the first choice, and it is the calibrated model that is served.
    if summary[AFTER + "accuracy"] not in (None, summary["accuracy"]):
        metrics[AFTER + "accuracy"] = metrics["accuracy"]._replace(title="Calibrated accuracy")
    return {key: metric for key, metric in metrics.items() if summary[key] is not None}


def _figures(title: str, rows: Mapping[str, Summary], with_sizes: bool = False) -> Table:
    metrics = {key: metric for summary in rows.values() for key, metric in _metrics(summary).items()}
    head = [title, *["Images"] * with_sizes, *(each.title for each in metrics.values()), "Noise floor"]
    body = [
        [
            name,
            *([f"{summary['n_test']:,}"] if with_sizes else []),
            *(show(summary[key], metric.unit) for key, metric in metrics.items()),
            percent(summary["noise_floor"]),
        ]
        for name, summary in rows.items()
    ]
    return Table([head, *body])


def _promises(sets: Mapping[str, Summary]) -> Iterator[Block]:
    first, columns = next(iter(sets.values())), {"Set": list(sets)}
    if rule := first["sets"]:
        found = [summary["sets"] for summary in sets.values()]
        scope = " of each class" * rule["per_class"]
        columns[f"Coverage (promised {100 * rule['target']:g}%{scope})"] = [
            _kept(each, "coverage") for each in found
        ]
        columns["Set size"] = [f"{each['mean_size']:.2f}" for each in found]
    if rule := first["abstention"]:
        found = [summary["abstention"] for summary in sets.values()]
        columns["Accepted"] = [percent(each["accepted"]) for each in found]
        columns[f"Error (promised {100 * rule['max_error']:g}%)"] = [_kept(each, "error") for each in found]
    if len(columns) > 1:
        yield Heading(2, "The calibrator's promises")
        yield Paragraph(
            "They are made for images like the validation images. One is broken if it misses by more than "
            "chance."
        )
        yield Table([list(columns), *map(list, zip(*columns.values(), strict=True))])


def _kept(rule: Mapping[str, Any], key: str) -> str:
    if rule[key] is None:
        return "none accepted"
    is_met = rule[key] >= rule["target"] if key == "coverage" else rule[key] <= rule["max_error"]
    verdict = "holds" if is_met else "within chance"
    return f"{percent(rule[key])} {verdict if rule['holds'] else 'BROKEN'}"


def _unknown(unknown: Mapping[str, Summary], known: str) -> Iterator[Block]:
    yield Heading(2, "Images of no known class")
    yield Paragraph(
        f"AUROC is the chance that an image of {known!r} gets a higher confidence than an unknown one; "
        "50% is guessing. FPR95 is the share of unknown images that pass a threshold which 95% of known ones "
        "pass."
    )
    has_rule = next(iter(unknown.values()))["accepted"] is not None
    head = ["Set", "Images", "AUROC", "+/-", "FPR95", "Mean confidence", *["Accepted"] * has_rule]
    keys = ["auroc", "auroc_standard_error", "fpr95", "mean_confidence", *["accepted"] * has_rule]
    yield Table(
        [
            head,
            *(
                [name, f"{each['n']:,}", *(percent(each[key]) for key in keys)]
                for name, each in unknown.items()
            ),
        ]
    )


def _corruptions(result: EvaluationResult) -> Iterator[Block]:
    about, sets = result["corruptions"], result["sets"]
    clean = sets[about["set"]]
    by_kind = {kind: [sets[name] for name in names] for kind, names in about["sets"].items()}
    yield Heading(2, f"Corruptions of {about['set']!r}")
    yield Paragraph(
        f"The means of {len(by_kind)} corruptions. They are mitjax's own, and not those of CIFAR-10-C."
    )
    yield _figures(
        "Severity", {"none": clean} | {str(each["severity"]): each for each in about["by_severity"]}
    )
    stage = findings.last_stage(clean)

    def plot() -> bytes:
        from mitjax.calibration.plots import render  # Matplotlib is slow to import.
        from mitjax.reporting.figures import by_corruption

        return render(by_corruption(clean, by_kind, about["by_severity"], stage), "png")

    yield Illustration("Accuracy and ECE against severity", plot)
    scaled = "Calibrated " * (stage == AFTER)
    yield _by_severity(
        "Accuracy", {kind: [percent(s[stage + "accuracy"]) for s in each] for kind, each in by_kind.items()}
    )
    yield _by_severity(
        f"{scaled}ECE", {kind: [percent(s[stage + "ece"]) for s in each] for kind, each in by_kind.items()}
    )
    for title, rule, key in (
        ("Coverage", "sets", "coverage"),
        ("Error when accepted", "abstention", "error"),
    ):
        if clean[rule]:
            yield _by_severity(
                title, {kind: [_kept(s[rule], key) for s in each] for kind, each in by_kind.items()}
            )


def _by_severity(title: str, cells: Mapping[str, Sequence[str]]) -> Table:
    severities = map(str, range(1, len(next(iter(cells.values()))) + 1))
    return Table([[f"{title}, by severity", *severities], *([kind, *row] for kind, row in cells.items())])
