"""One model's figures, a comparison or a run's results, as a table and a plain sentence."""

from collections.abc import Mapping, Sequence
from typing import Any

from mitjax.calibration.metrics import AFTER, BEFORE, METRICS, Unit, compared_metrics
from mitjax.text import align, number, paragraph, percent, printable


def format_summary(summary: Mapping[str, Any]) -> str:
    """The closing table. Warnings are not in it: they belong on standard error."""
    is_scaled = summary["temperature"] is not None
    rows = [
        ["", "unscaled", "scaled"],
        *(
            [metric.title, *(show(summary[prefix + name], metric.unit) for prefix in (BEFORE, AFTER))]
            for name, metric in METRICS.items()
            if name in summary  # A stored run may be older than a metric.
        ),
        ["Noise floor of ECE", percent(summary["unscaled_noise_floor"]), percent(summary["noise_floor"])],
        ["  its 95% range", _span(summary["unscaled_noise_range"]), _span(summary["noise_range"])],
    ]
    table = align(rows if is_scaled else [row[:2] for row in rows])
    sizes = f"{summary['n_test']:,} test rows, {summary['n_val'] or 0:,} validation rows"
    parts = [f"{sizes}, {summary['num_bins']} bins", table, _temperatures(summary), _conclusion(summary)]
    return "\n\n".join(part for part in parts if part)


def show(value: float | None, unit: Unit, sign: str = "") -> str:
    return (percent if unit is Unit.RATE else number)(value, sign)


def _span(ends: Sequence[float]) -> str:
    return f"{100 * ends[0]:.2f}-{100 * ends[1]:.2f}%"


def _temperatures(summary: Mapping[str, Any]) -> str:
    if summary["optimal_ece"] is None:
        return ""
    rows = [["", "T", "test ECE"]]
    if summary["temperature"] is not None:
        rows += [
            [
                "Temperature by NLL (used above)",
                number(summary["temperature"]),
                percent(summary["calibrated_ece"]),
            ],
            [
                "Temperature by ECE (the paper's)",
                f"{summary['paper_temperature']:.2f}",
                percent(summary["paper_calibrated_ece"]),
            ],
        ]
    rows.append(["Optimal ECE (an oracle, not a result)", "", percent(summary["optimal_ece"])])
    return align(rows if len(rows) > 2 else [rows[1][::2]])


def _conclusion(summary: Mapping[str, Any]) -> str:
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
    if summary["temperature"] is not None:
        side = "above" if summary["calibrated_ece"] > summary["noise_range"][1] + 1e-9 else "within"
        sentence += f" After scaling, ECE is {percent(summary['calibrated_ece'])}, {side} what chance gives."
    return paragraph(sentence)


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
