"""One model's figures, a comparison or a run's results, as a table and a plain sentence."""

from collections.abc import Iterable, Mapping
from typing import Any

from mitjax.calibration.metrics import compared_metrics
from mitjax.reporting import findings
from mitjax.reporting.blocks import Block, Heading, Items, Paragraph, Table
from mitjax.reporting.findings import Summary, show
from mitjax.text import align, number, one_line, paragraph, percent, printable

_MOST_CLASSES, _LONGEST_NAME = 12, 30


def format_summary(summary: Summary, shows_ranking: bool = False) -> str:
    """The closing tables. Warnings are not in them: they belong on standard error."""
    parts = [
        findings.sizes(summary),
        align(findings.ranking_table(summary)) if shows_ranking and summary["ranking"] else "",
        paragraph(findings.about_the_calibrator(summary)),
        align(findings.metric_table(summary)),
        _temperatures(summary),
        _classes(summary),
        *map(
            paragraph,
            (findings.verdict(summary), findings.about_sets(summary), findings.about_abstention(summary)),
        ),
        *map(paragraph, summary.get("advice", ())),
    ]
    return printable("\n\n".join(filter(None, parts)))


def format_blocks(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        match block:
            case Heading(_, text):
                parts.append(f"== {one_line(text)} ==")
            case Paragraph(text):
                parts.append(paragraph(one_line(text)))
            case Items(lines):
                parts += [paragraph(one_line(line)) for line in lines]
            case Table(rows):
                parts.append(align([list(map(one_line, row)) for row in rows]))
    return printable("\n\n".join(parts))


def _classes(summary: Summary) -> str:
    if not summary.get("classes"):
        return ""
    head, *body = findings.class_table(summary)
    recalls = [each[findings.last_stage(summary) + "recall"] for each in summary["classes"]]
    rest = ""
    if len(body) > _MOST_CLASSES:
        rest = (
            f"\nThese have the lowest recall of {len(body):,} classes. `calibrate --out` and --json give all."
        )
        found = [index for index, recall in enumerate(recalls) if recall is not None]
        body = [body[index] for index in sorted(found, key=recalls.__getitem__)[:5]]
    return align([head, *([one_line(name)[:_LONGEST_NAME], *cells] for name, *cells in body)]) + rest


def _temperatures(summary: Mapping[str, Any]) -> str:
    if summary["optimal_ece"] is None:
        return ""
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
    return align(rows if len(rows) > 2 else [rows[1][::2]])


def format_comparison(result: Mapping[str, Any]) -> str:
    rows = [["", "A", "B", "B - A", "95% interval", "verdict"]]
    for key, metric in compared_metrics().items():
        if (found := result[key]) is None:
            continue
        values = [show(found[side], metric.unit) for side in "ab"]
        difference, low, high = (show(x, metric.unit, "+") for x in (found["difference"], *found["interval"]))
        verdict = found["verdict"] if found["verdict"] == "inconclusive" else f"{found['verdict']} is better"
        rows.append([metric.title, *values, difference, f"{low} to {high}", verdict])
    sizes = f"{result['n_test']:,} test rows, {result['num_bins']} bins"
    sources = printable("\n".join(result["assumed"]))
    return "\n\n".join(
        [
            sources,
            sizes,
            align(rows),
            paragraph(_seed_coverage(result)),
            paragraph(_comparison_conclusion(result)),
        ]
    )


def _seed_coverage(result: Mapping[str, Any]) -> str:
    counts = {"A": len(result["runs_a"]), "B": len(result["runs_b"])}
    if result["covers_seeds"]:
        return (
            f"A is the mean of {counts['A']} seeds and B of {counts['B']}. The intervals cover the choice of "
            "rows and the spread between seeds."
        )
    singles = [side for side, count in counts.items() if count == 1]
    subject = "A and B are single runs" if len(singles) == 2 else f"{singles[0]} is a single run"
    return f"{subject}, so the spread between seeds is not covered. To cover it, give two folders of seeds."


def _comparison_conclusion(result: Mapping[str, Any]) -> str:
    before, after = result["ece"], result["calibrated_ece"]
    if after is None:
        return "Without validation data, these are the figures before temperature scaling only."
    sentence = f"After temperature scaling, {after['verdict']} is better calibrated."
    if after["verdict"] == "inconclusive":
        sentence = "After temperature scaling, the difference in ECE is within the noise."
    if result["ranking_reverses"]:
        first, second = "BA" if before["difference"] < 0 else "AB"
        is_firm = "inconclusive" not in (before["verdict"], after["verdict"])
        pitfall = "This is the paper's pitfall: B's lead came from being less sure. " * result["is_pitfall"]
        caveat = "" if is_firm else "Here noise could explain the reversal. "
        return (
            f"The ranking by ECE reverses after scaling: {first} is ahead before it and {second} after it. "
            f"{pitfall}{caveat}{sentence}"
        )
    return sentence


def format_results(results: Mapping[str, Any]) -> str:
    epochs = f"{results['num_epochs']} epoch{'' if results['num_epochs'] == 1 else 's'}"
    title = (
        f"{results['method']}, {results['backbone']} on {results['dataset']}, seed {results['seed']}: "
        f"{epochs} over {results['n_train']:,} images"
    )
    # Early runs stored no calibrated accuracy, since a temperature cannot change it.
    summary = {"calibrated_accuracy": results["accuracy"], **results}
    return f"{title}\n\n{format_summary(summary)}"
