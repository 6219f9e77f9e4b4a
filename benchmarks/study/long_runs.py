"""The tables and the figure that answer the five questions about the long runs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from parts import LONG, LONG_METHODS, MAIN_METHODS, NUM_SEEDS, PARTNERS, QUARTER
from scipy import stats
from tables import CLEAN, Estimates, Seeds, beside_the_paper, compared, estimates, read

from mitjax.calibration.intervals import NUM_RESAMPLES, Estimate
from mitjax.calibration.plots import PANEL_WIDTH
from mitjax.methods.presets import PAPER_PRESETS
from mitjax.reporting import paper
from mitjax.reporting.blocks import Table

_NUM_ROWS = 50_000
# Our key, its title, and the paper's figure that it is set against.
_ORDERED = (
    ("accuracy", "Accuracy", "accuracy"),
    ("paper_calibrated_ece", "Calibrated ECE, by the paper's rule", "calibrated_ece"),
    ("calibrated_ece", "Calibrated ECE, with our temperature", "calibrated_ece"),
)


def _complete(kept: Path, file: str, methods: Iterable[str]) -> Seeds:
    """A method counts once it has all its seeds."""
    return {m: runs for m, runs in read(kept / LONG, f"*/{file}", methods).items() if len(runs) == NUM_SEEDS}


def summaries(kept: Path) -> dict[str, Table]:
    methods = (*LONG_METHODS, *(method + QUARTER for method in MAIN_METHODS))
    scaled = estimates(_complete(kept, "digest.json", methods))
    after_auto = estimates(_complete(kept, "auto.json", methods), "digest")
    return {
        "long": beside_the_paper(_complete(kept, "results.json", LONG_METHODS), "cifar10"),
        "headline": beside_the_paper(_complete(kept, "results.json", MAIN_METHODS), "cifar10"),
        "against erm": compared(scaled, CLEAN, _NUM_ROWS, [("erm", method) for method in LONG_METHODS[1:]]),
        "forms of mit": compared(
            scaled, CLEAN, _NUM_ROWS, [("mit_a", "mit_a_no_margin"), ("mit_a", "mit_l")]
        ),
        "order": _order(_complete(kept, "results.json", PAPER_PRESETS), scaled),
        "length": _length(scaled, after_auto),
        "inference": _inference(kept, scaled),
    }


def _length(scaled: Estimates, after_auto: Estimates) -> Table:
    """Each method's ECE less ERM's, and whether that grows with the length."""

    def cells(sides: Estimates, method: str) -> list[str]:
        pairs = [(f"erm{length}", method + length) for length in (QUARTER, "")]
        gaps = {b: list(map(_less, sides[b], sides[a])) for a, b in pairs if a in sides and b in sides}
        tables = [compared(sides, ["calibrated_ece"], _NUM_ROWS, [pair]) for pair in pairs]
        tables.append(compared(gaps, ["calibrated_ece"], _NUM_ROWS, [(method + QUARTER, method)]))
        return [table.rows[1][1] if table.rows[1:] else "" for table in tables]

    rows = [
        [f"{method}, {title}", *cells(sides, method)]
        for method in MAIN_METHODS[1:]
        for title, sides in (("temperature", scaled), ("auto", after_auto))
    ]
    head = ["ECE less ERM's", "A quarter of the length", "The whole length", "Growth"]
    return Table([head, *(row for row in rows if any(row[1:]))])


def _less(one: Mapping[str, Estimate], other: Mapping[str, Estimate]) -> dict[str, Estimate]:
    return {key: Estimate(*map(np.subtract, one[key], other[key])) for key in one}


def _inference(kept: Path, scaled: Estimates) -> Table:
    mixup, ensemble = "mixup_1.0", "its ensemble"
    ensembles = estimates(read(kept / LONG, "ensemble.json", MAIN_METHODS), "digest")
    sides = {**scaled, **{ensemble if m == mixup else f"{m}'s ensemble": e for m, e in ensembles.items()}}
    sides |= {"seed 0": scaled[mixup][:1]} if mixup in scaled else {}
    pairs = [(mixup, ensemble)]
    for count in PARTNERS:
        for found in estimates(read(kept / LONG, f"*/partners{count}.json", [mixup]), "digest").values():
            sides[name := f"{count} partners"] = found
            plain = mixup if len(found) == NUM_SEEDS else "seed 0"
            pairs += [(plain, name), (ensemble, name)]
    return compared(sides, CLEAN, _NUM_ROWS, [*pairs, ("erm's ensemble", f"{PARTNERS[0]} partners")])


def _reported(key: str) -> list[float]:
    return [float(paper.result("cifar10", "resnet18", False, method)[key]) for method in PAPER_PRESETS]


def _order(results: Seeds, scaled: Estimates) -> Table:
    """Spearman's correlation. Its interval resamples our test images and seeds, and not the paper's."""
    rng, rows = np.random.default_rng(0), []
    for key, title, name in _ORDERED if len(results) == len(PAPER_PRESETS) else ():
        seeds = np.array([[run[key] for run in runs] for runs in results.values()])
        values, theirs = seeds.mean(1), _reported(name)
        # Only our temperature is resampled, so its ECE lends its spread to that of the paper's rule.
        measured = [[seed[name] for seed in scaled[method]] for method in results]
        by_rows = np.array([[each.resampled - each.value for each in runs] for runs in measured]).mean(1)
        # Resampling so few seeds would understate their variance.
        offsets = (seeds - values[:, None]) * np.sqrt(NUM_SEEDS / (NUM_SEEDS - 1))
        by_seeds = np.array([rng.choice(each, (NUM_RESAMPLES, NUM_SEEDS)).mean(1) for each in offsets])
        again = values[:, None] + by_rows + by_seeds
        correlations = [stats.spearmanr(again[:, n], theirs)[0] for n in range(NUM_RESAMPLES)]
        low, high = np.quantile(correlations, [0.025, 0.975])
        rows.append([title, f"{stats.spearmanr(values, theirs)[0]:.2f} ({low:.2f} to {high:.2f})"])
    return Table([["Order of the eleven", "Correlation with the paper's"], *rows])


def ours_against_theirs(kept: Path) -> Figure | None:
    """None until all of the paper's methods have been trained."""
    results = _complete(kept, "results.json", PAPER_PRESETS)
    if len(results) < len(PAPER_PRESETS):
        return None
    figure = Figure(figsize=(len(_ORDERED) * PANEL_WIDTH + 2, PANEL_WIDTH), layout="constrained")
    for axis, (key, title, name) in zip(figure.subplots(1, len(_ORDERED)), _ORDERED, strict=True):
        for (method, runs), theirs, marker in zip(
            results.items(), _reported(name), "*ooossssDDD", strict=True
        ):
            ours = 100 * np.array([run[key] for run in runs])
            reach = stats.t.ppf(0.975, NUM_SEEDS - 1) * stats.sem(ours)
            color = "black" if method == "erm" else None
            axis.errorbar(theirs, ours.mean(), reach, fmt=marker, color=color, label=method)
        axis.set(title=title, xlabel="The paper's, %", ylabel="Ours, %, with the 95% interval over seeds")
        axis.set_ylim(bottom=max(0, axis.get_ylim()[0]))
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(*axis.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
