"""One model's figures as tables and plain sentences: all that the terminal shows, and parts of reports."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration.metrics import AFTER, BEFORE, METRICS, Unit
from mitjax.reporting.blocks import Block, Items, Paragraph, Table, paragraphs
from mitjax.text import number, percent

Summary = Mapping[str, Any]

# A class is singled out if its ECE is this many times what chance gives.
_CLEARLY_OFF = 3
_MOST_CLASSES, _LONGEST_NAME = 12, 30
_BROKEN = (
    " They miss the promise by more than chance, so the test rows are probably unlike the validation rows."
)


def compose(summary: Summary, shows_ranking: bool = False) -> Iterator[Block]:
    """The closing tables. Warnings are not in them: they belong on standard error."""
    yield Paragraph(sizes(summary))
    if shows_ranking and summary["ranking"]:
        yield ranking_table(summary)
    yield from paragraphs(about_the_calibrator(summary))
    yield metric_table(summary)
    yield from _temperatures(summary)
    if summary.get("classes"):
        yield from _worst_classes(summary)
    yield from conclusions(summary)


def of_run(results: Mapping[str, Any]) -> Iterator[Block]:
    epochs = f"{results['num_epochs']} epoch{'' if results['num_epochs'] == 1 else 's'}"
    title = (
        f"{results['method']}, {results['backbone']} on {results['dataset']}, seed {results['seed']}: "
        f"{epochs} over {results['n_train']:,} images"
    )
    yield Items([title], are_sentences=False)
    # Early runs stored no calibrated accuracy, since a temperature cannot change it.
    yield from compose({"calibrated_accuracy": results["accuracy"], **results})


def conclusions(summary: Summary) -> list[Paragraph]:
    return paragraphs(
        verdict(summary), about_sets(summary), about_abstention(summary), *summary.get("advice", ())
    )


def show(value: float | None, unit: Unit, sign: str = "") -> str:
    return (percent if unit is Unit.RATE else number)(value, sign)


def last_stage(summary: Summary) -> str:
    return BEFORE if summary["calibrated_ece"] is None else AFTER


def sizes(summary: Summary) -> str:
    return (
        f"{summary['n_test']:,} test rows, {summary['n_val'] or 0:,} validation rows, {summary['num_bins']} "
        "bins"
    )


def metric_table(summary: Summary) -> Table:
    def span(ends: Sequence[float]) -> str:
        return f"{100 * ends[0]:.2f}-{100 * ends[1]:.2f}%"

    rows = [
        ["", "unscaled", "scaled"],
        *(
            [metric.title, *(show(summary[prefix + name], metric.unit) for prefix in (BEFORE, AFTER))]
            for name, metric in METRICS.items()
            if name in summary  # A stored run may be older than a metric.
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
    if coverages := (summary.get("sets") or {}).get("class_coverage"):
        rows = [[*row, cell] for row, cell in zip(rows, ["coverage", *map(percent, coverages)], strict=True)]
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


def _temperatures(summary: Summary) -> Iterator[Block]:
    if summary["optimal_ece"] is None:
        return
    rows = [["", "T", "test ECE"]]
    if summary["temperature"] is not None:
        is_used = summary.get("calibrator", "temperature") == "temperature" and summary.get("n_fit") in (
            None,
            summary["n_val"],
        )
        rows += [
            [
                "Temperature by NLL" + " (used above)" * is_used,
                number(summary["temperature"]),
                percent(summary["calibrated_ece"]) if is_used else "",
            ],
            [
                "Temperature by ECE (the paper's)",
                f"{summary['paper_temperature']:.2f}",
                percent(summary["paper_calibrated_ece"]),
            ],
        ]
    rows.append(["Optimal ECE (an oracle, not a result)", "", percent(summary["optimal_ece"])])
    yield Table(rows if len(rows) > 2 else [rows[1][::2]])


def verdict(summary: Summary) -> str:
    if summary["verdict"] is None:
        return "There is no verdict, since the model is untrained."
    ece, chance = summary["ece"], summary["unscaled_noise_range"][1]
    evidence = f"its ECE is {percent(ece)}, and chance alone gives up to {percent(chance)}"
    if summary["verdict"] == "indistinguishable":
        sentence = f"The model is indistinguishable from calibrated at this sample size: {evidence}."
    else:
        errs_both_ways = abs(summary["mean_confidence"] - summary["accuracy"]) < ece / 2
        nuance = " on balance, though it errs both ways" if errs_both_ways else ""
        sentence = f"The model is {summary['verdict']}{nuance}: {evidence}."
    if last_stage(summary) == AFTER:
        side = "above" if summary["calibrated_ece"] > summary["noise_range"][1] + 1e-9 else "within"
        sentence += f" After scaling, ECE is {percent(summary['calibrated_ece'])}, {side} what chance gives."
    return sentence + _about_classes(summary)


def _about_classes(summary: Summary) -> str:
    """Of two classes, the positive one. Of more, the one furthest off, if chance cannot explain it."""
    if not summary.get("classes"):
        return ""
    stage = last_stage(summary)
    ece, floor = stage + "ece", stage + "noise_floor"
    chosen = summary["positive_class"] or max(
        summary["classes"], key=lambda each: each[ece] - _CLEARLY_OFF * each[floor]
    )
    # One row more allows for a class with so few rows that its floor is nearly 0.
    is_off = chosen[ece] > _CLEARLY_OFF * (chosen[floor] + 1 / summary["n_test"])
    if not (is_off or summary["positive_class"]):
        return ""
    subject = "The positive class" if summary["positive_class"] else "The class furthest off"
    sentence = (
        f" {subject}, {chosen['name']!r}, is true in {percent(chosen['true_rate'])} of the rows, and its "
        f"{'scaled ' * (stage == AFTER)}probability averages {percent(chosen[stage + 'mean_probability'])}."
    )
    return sentence + is_off * (
        f" That probability is not calibrated: its ECE is {percent(chosen[ece])}, where chance gives about "
        f"{percent(chosen[floor])}."
    )


def about_the_calibrator(summary: Summary) -> str:
    if not (method := summary.get("calibrator")):
        return ""
    if last_stage(summary) == BEFORE:
        return (
            f"The calibrator {method!r} was fitted on {summary['n_fit']:,} of these rows. There are no "
            "others to test it on, so the figures are unscaled."
        )
    rest = " The others set the thresholds." * (summary["n_fit"] < summary["n_val"])
    return (
        f"The scaled figures are those of the calibrator {method!r}, fitted on {summary['n_fit']:,} "
        f"validation rows.{rest}"
    )


def about_sets(summary: Summary) -> str:
    if not (sets := summary.get("sets")):
        return ""
    scope = "each class's rows" if sets["per_class"] else "the rows"
    sentence = f"Prediction sets are made to hold the true class in {100 * sets['target']:g}% of {scope}."
    if "coverage" not in sets:
        return sentence
    empty, single = (percent(count / summary["n_test"]) for count in sets["size_counts"][:2])
    return (
        f"{sentence} On the test rows they do in {percent(sets['coverage'])}, with {sets['mean_size']:.2f} "
        f"classes on average. {single} of the sets hold one class, and {empty} are empty."
    ) + _BROKEN * (not sets["holds"])


def about_abstention(summary: Summary) -> str:
    if not (rule := summary.get("abstention")):
        return ""
    bound = f"at most {100 * rule['max_error']:g}%"
    if rule["threshold"] is None:
        return f"No threshold guarantees an error of {bound}, so every row is deferred."
    sentence = (
        f"Accept a row if its scaled confidence is at least {_threshold(rule['threshold'])}, and defer the "
        f"rest. With {rule['confidence']:.0%} confidence, {bound} of the accepted rows are then wrong."
    )
    if "accepted" in rule:
        errors = "" if rule["error"] is None else f", and {percent(rule['error'])} of those are wrong"
        sentence += f" It accepts {percent(rule['accepted'])} of the test rows{errors}."
        sentence += _BROKEN * (not rule["holds"])
    return sentence


def _threshold(value: float) -> str:
    """With enough digits to tell it from 1."""
    return f"{value:.{max(4, 2 - math.floor(math.log10(max(1 - value, 1e-14))))}f}"
