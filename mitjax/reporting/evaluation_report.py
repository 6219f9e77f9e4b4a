"""One evaluation, as tables and plain sentences: for the terminal, and with a plot for `evaluate --out`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration.metrics import AFTER, FLOORS, Metric, compared_after_any_calibrator
from mitjax.evaluation.mistakes import Mistakes
from mitjax.reporting import findings, galleries, lead
from mitjax.reporting.blocks import Block, Heading, Illustration, Items, Paragraph, Table
from mitjax.reporting.findings import show
from mitjax.reporting.lead import Summary
from mitjax.text import listed, number, percent

EvaluationResult = Mapping[str, Any]


def compose(result: EvaluationResult, mistakes: Mapping[str, Mistakes]) -> Iterator[Block]:
    sets = uncorrupted_sets(result)
    name, summary = min(sets.items(), key=lambda each: each[1][lead.last_stage(each[1]) + "accuracy"])
    stage = lead.last_stage(summary)
    where = f"On {name}, the hardest of {len(sets)} sets" if len(sets) > 1 else f"On the set {name}"
    yield Heading(
        1, f"{where}: {summary[stage + 'accuracy']:.1%} accurate; {lead.trust(summary, stage).value}"
    )
    yield from _first_lines(result)
    if result["warnings"]:
        yield from (Heading(2, "Warnings"), Items(result["warnings"]))
    yield Heading(2, "The figures")
    yield from _labelled(sets)
    for name, summary in sets.items():
        yield from (Heading(2, f"{name}, by class"), findings.class_table(summary))
        yield Heading(2, f"The most confident mistakes on {name}")
        yield from galleries.of_mistakes(mistakes[name])
    yield from _unknown_and_corrupted(result)


def tables(result: EvaluationResult) -> Iterator[Block]:
    yield from _first_lines(result)
    yield from _labelled(uncorrupted_sets(result))
    yield from _unknown_and_corrupted(result)


def _first_lines(result: EvaluationResult) -> Iterator[Block]:
    sets = uncorrupted_sets(result)
    yield Paragraph(_about_the_model(result))
    for name, summary in sets.items():
        yield Paragraph(
            f"{name}, {summary['n_test']:,} images. {lead.about_accuracy(summary)} {lead.verdict(summary)}"
        )
    yield Paragraph(f"Next: {_next_step(sets)}")


def _next_step(sets: Mapping[str, Summary]) -> str:
    states = {name: lead.trust(summary, lead.last_stage(summary)) for name, summary in sets.items()}
    if broken := [name for name, summary in sets.items() if lead.breaks_a_promise(summary)]:
        return f"a promise is broken on {listed(broken)}. Train and calibrate with images like those."
    if off := [name for name, state in states.items() if state.is_off]:
        return f"do not rely on its confidence for {listed(off)}, or train and calibrate with such images."
    if few := [name for name, state in states.items() if state is lead.Trust.UNKNOWN]:
        return f"label more images for {listed(few)}."
    return "nothing needs mending for these labelled sets. `mitjax export` writes the model for serving."


def _labelled(sets: Mapping[str, Summary]) -> Iterator[Block]:
    yield _figures("Set", sets, with_sizes=True)
    yield from _promises(sets)


def _unknown_and_corrupted(result: EvaluationResult) -> Iterator[Block]:
    if result["unknown"]:
        yield from _unknown(result["unknown"], next(iter(result["sets"])))
    if result["corruptions"]:
        yield from _corruptions(result)


def uncorrupted_sets(result: EvaluationResult) -> dict[str, Summary]:
    by_kind = result["corruptions"]["sets"] if result["corruptions"] else {}
    corrupted = {name for names in by_kind.values() for name in names}
    return {name: summary for name, summary in result["sets"].items() if name not in corrupted}


def _about_the_model(result: EvaluationResult) -> str:
    count, first = len(result["runs"]), next(iter(result["sets"].values()))
    model = f"the mean probabilities of {count} runs," if count > 1 else "the run"
    model = f"Judged {model} {listed(result['runs'])}"
    if partners := result["mixup_inference"]:
        model += f", by mixup inference with {partners} partner{'s' * (partners > 1)} for each image"
    if result["has_saved_calibrator"]:
        return f"{model}, with the saved calibrator {result['calibrator']!r}."
    if not result["calibrator"]:
        return f"{model}, not calibrated."
    temperature = number(first["temperature"])
    return f"{model}, with the temperature {temperature} from {first['n_val']:,} validation rows."


def _metrics(summary: Summary) -> dict[str, Metric]:
    metrics = compared_after_any_calibrator()
    if summary[AFTER + "accuracy"] == summary["accuracy"]:
        del metrics[AFTER + "accuracy"]
    return {key: metric for key, metric in metrics.items() if summary[key] is not None}


def _figures(title: str, rows: Mapping[str, Summary], with_sizes: bool = False) -> Table:
    metrics = {key: metric for summary in rows.values() for key, metric in _metrics(summary).items()}
    head = [title, *["Images"] * with_sizes]
    head += [metric.title + " (floor)" * (key in FLOORS) for key, metric in metrics.items()]
    body = [
        [
            name,
            *([f"{summary['n_test']:,}"] if with_sizes else []),
            *(
                _with_floor(summary, key) if key in FLOORS else show(summary[key], metric.unit)
                for key, metric in metrics.items()
            ),
        ]
        for name, summary in rows.items()
    ]
    return Table([head, *body])


def _with_floor(summary: Summary, key: str) -> str:
    return f"{percent(summary[key])} ({percent(summary[FLOORS[key]])})"


def _promises(sets: Mapping[str, Summary]) -> Iterator[Block]:
    first, columns = next(iter(sets.values())), {"Set": list(sets)}
    if rule := first["sets"]:
        found = [summary["sets"] for summary in sets.values()]
        scope = " of each class" * rule["per_class"]
        columns[f"Coverage (promised {100 * rule['target']:g}%{scope})"] = [
            _kept(each, "coverage") for each in found
        ]
        columns["Worst class's coverage"] = [_worst(each, lambda share: 1 - share) for each in found]
        columns["Set size"] = [f"{each['mean_size']:.2f}" for each in found]
    if rule := first["abstention"]:
        found = [summary["abstention"] for summary in sets.values()]
        columns["Accepted"] = [percent(each["accepted"]) for each in found]
        columns[f"Error (promised {100 * rule['max_error']:g}%)"] = [_kept(each, "error") for each in found]
        columns["Worst class's error"] = [_worst(each, lambda share: share) for each in found]
    if len(columns) > 1:
        yield Heading(2, "The calibrator's promises")
        yield Paragraph(
            "They are made for images like the validation images. One is broken if it misses by more than "
            "chance. A class may fare worse than the average, unless the sets were made with --per-class."
        )
        yield Table([list(columns), *map(list, zip(*columns.values(), strict=True))])


def _worst(rule: Mapping[str, Any], figure: Callable[[float], float]) -> str:
    """`figure` comes from the share of the class's rows in which the promise fails."""
    worst = rule["worst_class"]
    return f"{percent(figure(worst['misses'] / worst['n']))} {worst['name']!r}" if worst else "-"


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
        "Images", {"clean": clean} | {f"severity {each['severity']}": each for each in about["by_severity"]}
    )
    stage = lead.last_stage(clean)
    ece = f"{'Calibrated ' * (stage == AFTER)}ECE"

    def plot(key: str, title: str) -> bytes:
        from mitjax.calibration.plots import render  # Matplotlib is slow to import.
        from mitjax.reporting.figures import by_corruption

        return render(by_corruption(clean, by_kind, about["by_severity"], key, title), "png")

    for key, title in (("accuracy", "Accuracy"), ("ece", ece)):
        yield Illustration(f"{title} against severity", functools.partial(plot, stage + key, title))
    yield from _by_severity(
        "Accuracy", {kind: [percent(s[stage + "accuracy"]) for s in each] for kind, each in by_kind.items()}
    )
    yield from _by_severity(
        f"{ece} (floor)",
        {kind: [_with_floor(s, stage + "ece") for s in each] for kind, each in by_kind.items()},
    )
    for title, rule, key in (
        ("Coverage", "sets", "coverage"),
        ("Error when accepted", "abstention", "error"),
    ):
        if clean[rule]:
            yield from _by_severity(
                title, {kind: [_kept(s[rule], key) for s in each] for kind, each in by_kind.items()}
            )


def _by_severity(title: str, cells: Mapping[str, Sequence[str]]) -> Iterator[Block]:
    severities = [f"severity {index + 1}" for index in range(len(next(iter(cells.values()))))]
    yield Paragraph(f"{title}:")
    yield Table([["", *severities], *([kind, *row] for kind, row in cells.items())])
