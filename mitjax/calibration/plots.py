"""Reliability diagrams before and after scaling."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from mitjax.calibration import bins, metrics
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import Rows

# In inches. At this width, a plot's text can be read on a phone.
PANEL_WIDTH = 4.2

_INK, _BAND = "#1f5fa8", "#cfd4da"
_MOST_LABELLED_BINS = 20


def reliability_figure(stages: Mapping[str, Rows], policy: Policy | None) -> Figure:
    """A diagram for each of the stages: before calibration, and after the policy's."""
    # A bare Figure needs no screen and leaves pyplot's global state alone.
    figure = Figure(figsize=(PANEL_WIDTH * len(stages), 5), layout="constrained")
    axes = figure.subplots(2, len(stages), sharex=True, sharey="row", height_ratios=[3.4, 1], squeeze=False)
    for (upper, lower), (stage, rows) in zip(axes.T, stages.items(), strict=True):
        title = "Before scaling"
        if policy and stage == metrics.AFTER:
            how = f"T = {policy.parameters:.3g}" if policy.method == "temperature" else policy.method
            title = f"After scaling, {how}"
        gaps = rows.chance_gaps()
        floor = bins.noise_floor(gaps, len(rows.correct)).mean
        upper.set_title(f"{title}\nECE {metrics.ece(rows):.2%}, noise floor {floor:.2%}", fontsize=11)
        _draw_bins(upper, lower, rows, gaps)
    axes[0, 0].set_ylabel("Accuracy")
    axes[1, 0].set_ylabel("Rows")
    add_legend(figure, axes[0, 0])
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure


def add_legend(figure: Figure, axis: Axes, columns: int = 3) -> None:
    entries = axis.get_legend_handles_labels()
    figure.legend(
        *entries, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1, handlelength=1.4
    )


def render(figure: Figure, image_format: str) -> bytes:
    image = io.BytesIO()
    # A lone panel is shown at the whole width of a phone, whose pixels are fine.
    figure.savefig(image, format=image_format, dpi=180 if figure.get_figwidth() <= PANEL_WIDTH else 110)
    return image.getvalue()


def _draw_bins(upper: Axes, lower: Axes, rows: Rows, chance_gaps: Sequence[np.ndarray]) -> None:
    """Bins with few rows are joined, since their accuracy would be mostly noise."""
    occupied, members = bins.occupied_bins(rows.confidence, rows.num_bins)
    starts = bins.joined_for_drawing(np.bincount(members))
    counts, claimed, right = (
        np.add.reduceat(np.bincount(members, values), starts)
        for values in (None, rows.confidence, rows.correct)
    )
    left = occupied[starts] / rows.num_bins
    width = (np.maximum.reduceat(occupied, starts) + 1) / rows.num_bins - left
    low, high = np.clip((claimed + bins.chance_band(chance_gaps, starts)) / counts, 0, 1)
    upper.bar(left, high - low, width, low, align="edge", color=_BAND).set_label("Chance (95%)")
    upper.plot([0, 1], [0, 1], color="0.35", linestyle="--", linewidth=1, label="Calibrated")
    points = claimed / counts, right / counts
    upper.plot(*points, "o-", color=_INK, markersize=5, linewidth=1, clip_on=False, label="The model")
    upper.set(xlim=(0, 1), ylim=(0, 1.02))
    upper.yaxis.set_major_formatter(PercentFormatter(1))

    bars = lower.bar(left + width / 2, counts, width - 0.1 / rows.num_bins, color=_INK, log=True)
    if rows.num_bins <= _MOST_LABELLED_BINS:
        lower.bar_label(bars, fmt="{:.0f}", fontsize=6.5, padding=1)
    lower.set(xlabel="Confidence", ylim=(0.5, 12 * len(members)))
    lower.xaxis.set_major_formatter(PercentFormatter(1))
    lower.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    lower.yaxis.set_minor_formatter(NullFormatter())
