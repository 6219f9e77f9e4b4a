"""Two models side by side: what `mitjax compare` prints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.calibration.metrics import Unit, compared_after_any_calibrator
from mitjax.reporting.blocks import Block, Items, Paragraph, Table, paragraphs
from mitjax.reporting.findings import show, signed
from mitjax.text import in_a_sentence, listed, percent


def compose(result: Mapping[str, Any]) -> Iterator[Block]:
    rows = [["", "A", "B", "B - A", "95% interval", "verdict"]]
    for key, metric in compared_after_any_calibrator().items():
        if (found := result.get(key)) is None:
            continue
        is_rate, is_decisive = metric.unit is Unit.RATE, found["verdict"] != "inconclusive"
        difference, low, high = (
            signed(x, metric.unit, 2 if is_rate else 4, is_decisive) + "%" * is_rate
            for x in (found["difference"], *found["interval"])
        )
        values = [show(found[side], metric.unit) for side in "ab"]
        verdict = f"{found['verdict']} is better" if is_decisive else found["verdict"]
        rows.append([metric.title, *values, difference, f"{low} to {high}", verdict])
        if floors := found.get("noise_floors"):
            rows.append(["  its noise floor", *map(percent, floors), "", "", ""])
    a, b = (_side(result[f"runs_{side}"]) for side in "ab")
    yield Paragraph(f"Compared {a} (A) with {b} (B) on {result['n_test']:,} test rows.")
    accuracies = "A's accuracy is {}, and B's is {}.".format(*(percent(result["accuracy"][x]) for x in "ab"))
    yield from paragraphs(f"{accuracies} {_winners(result)} {_conclusion(result)}")
    yield Paragraph("Next: `mitjax calibrate` tells whether the one that you choose can be trusted.")
    yield Table(rows)
    yield Paragraph(f"ECE has {result['num_bins']} bins. {_seed_coverage(result)}")
    yield Items(result["assumed"], are_sentences=False)


def _side(runs: Sequence[str]) -> str:
    return runs[0] if len(runs) == 1 else f"{len(runs)} seeds"


def _winners(result: Mapping[str, Any]) -> str:
    won: dict[str, list[str]] = {}
    for key, metric in compared_after_any_calibrator().items():
        if (found := result.get(key)) and found["verdict"] != "inconclusive":
            won.setdefault(found["verdict"], []).append(in_a_sentence(metric.title))
    sentences = [f"{side} is better in {listed(titles)}." for side, titles in sorted(won.items())]
    return " ".join(sentences) or "Neither is better by more than the noise."


def _after(result: Mapping[str, Any]) -> str:
    a, b = (", ".join(map(repr, dict.fromkeys(result[f"calibrators_{side}"]))) for side in "ab")
    if a == b:
        return "temperature scaling" if a == "'temperature'" else f"the calibrator {a}"
    return f"the calibrators ({a} for A; {b} for B)"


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
    sentence = f"After {_after(result)}, {after['verdict']} is better calibrated."
    if after["verdict"] == "inconclusive":
        sentence = f"After {_after(result)}, the difference in ECE is within the noise."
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
