"""Reliability diagrams before and after scaling."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from mitjax.calibration import bins, metrics
from mitjax.calibration.policy import Policy
from mitjax.calibration.predictions import Rows

_INK, _BAND = "#1f5fa8", "#cfd4da"
_MOST_LABELLED_BINS = 20


def reliability_figure(stages: Mapping[str, Rows], policy: Policy | None) -> Figure:
    """A diagram of the rows before calibration and, if `stages` has them, of those after the policy's."""
    panels = {"Before scaling": stages[metrics.BEFORE]}
    if policy and metrics.AFTER in stages:
        how = f"T = {policy.parameters:.3g}" if policy.method == "temperature" else policy.method
        panels[f"After scaling, {how}"] = stages[metrics.AFTER]
    # A bare Figure needs no screen and leaves pyplot's global state alone.
    figure = Figure(figsize=(0.4 + 5 * len(panels), 6.2), layout="constrained")
    axes = figure.subplots(2, len(panels), sharex=True, sharey="row", height_ratios=[3.4, 1], squeeze=False)
    for (upper, lower), (title, rows) in zip(axes.T, panels.items(), strict=True):
        upper.set_title(f"{title}: ECE {metrics.ece(rows):.2%}")
        _draw_accuracy(upper, rows.confidence, rows.correct, rows.num_bins)
        _draw_counts(lower, rows.confidence, rows.num_bins)
    axes[0, 0].set_ylabel("Accuracy")
    axes[1, 0].set_ylabel("Examples")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure


def render(figure: Figure, image_format: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=110)
    return image.getvalue()


def _draw_accuracy(axis: Axes, confidence: np.ndarray, correct: np.ndarray, num_bins: int) -> None:
    occupied, members, counts = np.unique(
        bins.equal_width_bins(confidence, num_bins), return_inverse=True, return_counts=True
    )
    claimed, achieved = (np.bincount(members, values) / counts for values in (confidence, correct))
    low, high = claimed + np.quantile(bins.chance_gaps(confidence, num_bins), [0.025, 0.975], axis=0) / counts
    band = axis.bar(occupied / num_bins, high - low, 1 / num_bins, low, align="edge", color=_BAND)
    band.set_label("Chance (95%)")
    axis.plot([0, 1], [0, 1], color="0.35", linestyle="--", linewidth=1, label="Calibrated")
    axis.plot(
        claimed, achieved, "o-", color=_INK, markersize=5, linewidth=1, clip_on=False, label="The model"
    )
    axis.set(xlim=(0, 1), ylim=(0, 1.02))
    axis.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_counts(axis: Axes, confidence: np.ndarray, num_bins: int) -> None:
    occupied, counts = np.unique(bins.equal_width_bins(confidence, num_bins), return_counts=True)
    bars = axis.bar((occupied + 0.5) / num_bins, counts, 0.9 / num_bins, color=_INK, log=True)
    if num_bins <= _MOST_LABELLED_BINS:
        axis.bar_label(bars, fmt="{:.0f}", fontsize=7, padding=1)
    axis.set(xlabel="Confidence", ylim=(0.5, 8 * len(confidence)))
    axis.xaxis.set_major_formatter(PercentFormatter(1))
    axis.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axis.yaxis.set_minor_formatter(NullFormatter())
