"""Accuracy and ECE against the severity of corruptions."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mitjax.calibration.metrics import AFTER

Figures = Mapping[str, Any]


def by_corruption(
    clean: Figures, by_kind: Mapping[str, Sequence[Figures]], means: Sequence[Figures], stage: str
) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    titles = {"accuracy": "Accuracy", "ece": "Calibrated ECE" if stage == AFTER else "ECE"}
    for axis, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for index, (kind, summaries) in enumerate(by_kind.items()):
            style = {"color": matplotlib.colormaps["tab10"](index % 10), "marker": "os^"[index % 3]}
            values = [each[stage + key] for each in (clean, *summaries)]
            axis.plot(values, linewidth=1, markersize=3.5, alpha=0.8, label=kind, **style)
        axis.plot([each[stage + key] for each in (clean, *means)], color="black", linewidth=3, label="mean")
        axis.set(title=title, xlabel="Severity", ylim=0)
        axis.set_xticks(range(len(means) + 1), ["none", *(str(each["severity"]) for each in means)])
        axis.yaxis.set_major_formatter(PercentFormatter(1))
        axis.spines[["top", "right"]].set_visible(False)
    floors = [each["noise_floor"] for each in (clean, *means)]
    axis.fill_between(range(len(floors)), floors, color="0.9", zorder=0, label="noise floor")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
