"""Two models side by side: what `mitjax compare` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from mitjax.calibration.metrics import compared_metrics
from mitjax.reporting.blocks import Block, Items, Paragraph, Table, paragraphs
from mitjax.reporting.findings import show


def compose(result: Mapping[str, Any]) -> Iterator[Block]:
    rows = [["", "A", "B", "B - A", "95% interval", "verdict"]]
    for key, metric in compared_metrics().items():
        if (found := result[key]) is None:
            continue
        values = [show(found[side], metric.unit) for side in "ab"]
        difference, low, high = (show(x, metric.unit, "+") for x in (found["difference"], *found["interval"]))
        verdict = found["verdict"] if found["verdict"] == "inconclusive" else f"{found['verdict']} is better"
        rows.append([metric.title, *values, difference, f"{low} to {high}", verdict])
    yield Items(result["assumed"], are_sentences=False)
    yield Paragraph(f"{result['n_test']:,} test rows, {result['num_bins']} bins")
    yield Table(rows)
    yield from paragraphs(_seed_coverage(result), _conclusion(result))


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


def _conclusion(result: Mapping[str, Any]) -> str:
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
