"""The plots of one model and of one evaluation. They hold no text of the user's, which a font might lack."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.special import expit

from mitjax.calibration.bins import joined_for_drawing, occupied_bins
from mitjax.calibration.metrics import AFTER, BEFORE, mistakes_by_rank
from mitjax.calibration.plots import PANEL_WIDTH, add_legend
from mitjax.calibration.predictions import Rows
from mitjax.reporting.lead import Summary, wilson_interval

_BLUE, _ORANGE = "#1f5fa8", "#d55e00"
_STYLES: dict[str, dict[str, Any]] = {
    BEFORE: {"label": "Unscaled", "color": "0.55"},
    AFTER: {"label": "Scaled", "color": _BLUE},
}
_MOST_BARS = 100


def positive_reliability(stages: Mapping[str, Rows]) -> Figure:
    figure, axis = _figure("Probability of the positive class", "Share of rows that are positive", height=4.4)
    axis.plot([0, 1], [0, 1], color="0.35", linestyle="--", linewidth=1, label="Calibrated")
    for prefix, rows in stages.items():
        probability, style = expit(rows.log_odds), _STYLES[prefix]
        _, bins = occupied_bins(probability, rows.num_bins)
        points = np.digitize(bins, joined_for_drawing(np.bincount(bins))) - 1
        n = np.bincount(points)
        claimed, true = (np.bincount(points, values) / n for values in (probability, rows.labels))
        # As for the accuracy's interval, related rows count once.
        independent = n if rows.kin is None else np.bincount(np.unique([points, rows.kin], axis=1)[0])
        axis.vlines(claimed, *wilson_interval(true, independent), color=style["color"], alpha=0.35)
        axis.plot(claimed, true, "o-", markersize=4, linewidth=1, clip_on=False, **style)
    axis.set(xlim=(0, 1), ylim=(0, 1))
    add_legend(figure, axis)
    return figure


def risk_coverage(stages: Mapping[str, Rows], abstention: Mapping[str, Any] | None) -> Figure:
    figure, axis = _figure("Share accepted, from the most confident", "Error among the accepted rows")
    for prefix, rows in stages.items():
        mistakes = mistakes_by_rank(rows)
        accepted = np.unique(np.linspace(0.01, 1, 400) * len(mistakes) // 1).astype(int).clip(1)
        axis.plot(accepted / len(mistakes), mistakes[accepted - 1] / accepted, **_STYLES[prefix])
    if abstention:
        axis.axhline(
            abstention["max_error"], color=_ORANGE, linestyle="--", linewidth=1, label="Allowed error"
        )
        if abstention.get("accepted"):
            point = abstention["accepted"], abstention["error"]
            axis.plot(*point, "o", color=_ORANGE, clip_on=False, label="The threshold")
    axis.set(xlim=(0, 1), ylim=(0, max(axis.get_ylim()[1], 0.01)))
    add_legend(figure, axis, columns=2)
    return figure


def set_sizes(counts: Sequence[int]) -> Figure:
    figure, axis = _figure("Classes in the set", "Share of rows", height=3.2)
    width = -(-len(counts) // _MOST_BARS)
    edges = np.arange(0, len(counts) + width, width) - 0.5
    axis.hist(
        range(len(counts)), edges.tolist(), weights=np.divide(counts, sum(counts)), rwidth=0.9, color=_BLUE
    )
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def confusion(true: np.ndarray, predicted: np.ndarray, counts: np.ndarray, num_classes: int) -> Figure:
    """A dot for each occupied cell: an image would have more cells than pixels, and lose some."""
    figure = Figure(figsize=(PANEL_WIDTH, 4.8), layout="constrained")
    axis, order = figure.subplots(), np.argsort(counts)
    area, scale = max(230 / num_classes, 1) ** 2, LogNorm(1, max(counts.max(), 10))
    dots = axis.scatter(
        predicted[order],
        true[order],
        area,
        counts[order],
        marker="s",
        cmap="viridis_r",
        norm=scale,
        linewidths=0,
    )
    limits = -0.5, num_classes - 0.5
    axis.set(xlim=limits, ylim=limits[::-1], aspect=1)
    axis.set(xlabel="Predicted class, by its place in the table", ylabel="True class")
    figure.colorbar(dots, label="Rows", location="bottom", shrink=0.6, format="{x:,.0f}")
    return figure


def _figure(across: str, up: str, height: float = 4) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(PANEL_WIDTH, height), layout="constrained")
    axis = figure.subplots()
    axis.set(xlabel=across, ylabel=up)
    axis.xaxis.set_major_formatter(PercentFormatter(1))
    axis.yaxis.set_major_formatter(PercentFormatter(1))
    axis.spines[["top", "right"]].set_visible(False)
    return figure, axis


def by_corruption(
    clean: Summary, by_kind: Mapping[str, Sequence[Summary]], means: Sequence[Summary], key: str, title: str
) -> Figure:
    figure, axis = _figure("Severity", title, height=5)
    for index, (kind, summaries) in enumerate(by_kind.items()):
        style: dict[str, Any] = {
            "color": matplotlib.colormaps["tab10"](index % 10),
            "marker": "os^"[index % 3],
        }
        values = [each[key] for each in (clean, *summaries)]
        axis.plot(values, linewidth=1, markersize=3.5, alpha=0.8, label=kind, **style)
    axis.plot([each[key] for each in (clean, *means)], color="black", linewidth=3, label="mean")
    axis.set_xticks(range(len(means) + 1), ["none", *(str(each["severity"]) for each in means)])
    if key.endswith("ece"):
        floors = [each["noise_floor"] for each in (clean, *means)]
        axis.fill_between(range(len(floors)), floors, color="0.9", zorder=0, label="noise floor")
    axis.set_ylim(0)
    add_legend(figure, axis, columns=2)
    return figure
