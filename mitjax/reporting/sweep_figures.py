"""Six plots for each backbone of a section, with a line for each method."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mitjax.calibration.plots import render
from mitjax.reporting.digest import TEMPERATURES
from mitjax.reporting.sections import Panel, Seeds
from mitjax.text import one_line

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#000000", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PATTERNS = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))
_LEAST_ROWS_PER_BIN = 10
_LEGEND_WIDTH = 120  # in characters
# A key, its name in a title, and the value that goes without saying.
_FACTS = (
    ("num_epochs", "epochs", None),
    ("n_train", "training images", None),
    ("data.image_size", "pixels", None),
    ("model.width", "width", 64),
    ("model.stem", "stem", "cifar"),
    ("model.freeze", "frozen", False),
)


def draw(panels: Sequence[Panel], image_format: str) -> bytes:
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(12, 7.8 * len(panels)), layout="constrained")
        for area, panel in zip(figure.subfigures(len(panels), squeeze=False).flat, panels, strict=True):
            _draw_panel(area, panel)
        return render(figure, image_format)


def _draw_panel(area: SubFigure, panel: Panel) -> None:
    column = panel.section.column(panel.backbone)
    (before, after, by_temperature), (accuracy, nll, trade_off) = axes = area.subplots(2, 3)
    styles, keys = itertools.cycle(itertools.product(_PATTERNS, _COLOURS)), []
    for seeds, ((dashes, marker), colour) in zip(column.values(), styles, strict=False):
        line: dict[str, Any] = {"color": colour, "linestyle": dashes, "linewidth": 1.3}
        dots: dict[str, Any] = line | {"marker": marker, "markersize": 3.5}
        keys.append(Line2D([], [], **dots))
        for index, axis in enumerate((before, after)):
            _draw_reliability(axis, seeds, index, dots)
        if seeds.digests:
            by_temperature.plot(
                TEMPERATURES, np.mean([d.ece_by_temperature for d in seeds.digests], 0), **line
            )
        for axis, key in ((accuracy, "val_accuracy"), (nll, "val_nll")):
            _draw_curve(axis, seeds, key, line)
        if errors := seeds.values("calibrated_ece"):
            trade_off.plot(errors, seeds.values("accuracy"), marker, color=colour, alpha=0.4, markersize=4)
            trade_off.plot(
                seeds.mean("calibrated_ece"), seeds.mean("accuracy"), marker, color=colour, markersize=9
            )

    for axis, title in ((before, "Reliability before scaling"), (after, "Reliability after scaling")):
        axis.plot([0, 1], [0, 1], color="0.7", linewidth=3, zorder=0)
        axis.set(title=title, xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    by_temperature.set(
        title="ECE against temperature", xlabel="Temperature", ylabel="ECE", xscale="log", ylim=0
    )
    by_temperature.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    by_temperature.minorticks_off()
    accuracy.set(title="Validation accuracy", xlabel="Epoch")
    nll.set(title="Validation NLL, unscaled", xlabel="Epoch")
    _crop_first_epochs(nll)
    if floors := [floor for seeds in column.values() for floor in seeds.values("noise_floor")]:
        trade_off.axvspan(0, float(np.mean(floors)), color="0.9", zorder=0)
    trade_off.set(
        title="Seeds and their means", xlabel="Calibrated ECE (grey: noise floor)", ylabel="Accuracy", xlim=0
    )
    for axis in (before, after, trade_off):
        axis.xaxis.set_major_formatter(PercentFormatter(1))
    for axis in (before, after, by_temperature, accuracy, trade_off):
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    # Labels such as 0.25% are wider than Matplotlib allows for.
    trade_off.locator_params("x", nbins=5)
    for axis in (accuracy, nll):
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    area.suptitle(_title(panel), fontweight="bold")
    # A leading underscore would hide a label.
    labels = [f" {_label(method, _LEGEND_WIDTH)}" for method in column]
    columns = min(5, max(1, _LEGEND_WIDTH // max(map(len, labels))))
    area.legend(keys, labels, loc="outside lower center", ncols=columns, frameon=False)


def _title(panel: Panel) -> str:
    """Names the size of the runs too, so that a small trial cannot pass for the paper's experiment."""
    recipe = panel.section.recipe
    facts = [
        f"{words}: {recipe[key]}" for key, words, usual in _FACTS if recipe.get(key) not in (None, usual)
    ]
    lines = f"{panel.backbone} on {panel.section.title}", ", ".join(facts)
    return "\n".join(_label(line, _LEGEND_WIDTH) for line in lines).strip()


def _draw_reliability(axis: Axes, seeds: Seeds, index: int, style: dict[str, Any]) -> None:
    """Pools the seeds, and leaves out bins that are nearly empty."""
    if found := [digest.reliability[index] for digest in seeds.digests if len(digest.reliability) > index]:
        rows, confidence, right = np.sum(found, axis=0)
        shown = rows >= min(_LEAST_ROWS_PER_BIN, max(rows.max(), 1))
        axis.plot(confidence[shown] / rows[shown], right[shown] / rows[shown], **style)


def _draw_curve(axis: Axes, seeds: Seeds, key: str, style: dict[str, Any]) -> None:
    """The mean over seeds, within a band from the lowest to the highest."""
    if length := max(len(run.epochs) for run in seeds.runs):
        values = np.array(
            [[e[key] for e in run.epochs] for run in seeds.runs if len(run.epochs) == length], float
        )
        was_validated = np.isfinite(values).all(0)
        epochs, values = np.arange(1, length + 1)[was_validated], values[:, was_validated]
        axis.plot(epochs, values.mean(0), marker="o" if len(epochs) == 1 else "", **style)
        axis.fill_between(epochs, values.min(0), values.max(0), color=style["color"], alpha=0.12, linewidth=0)


def _crop_first_epochs(axis: Axes) -> None:
    """Fits the axis to all but the first twentieth of each curve, which would flatten the rest."""
    curves = [np.asarray(line.get_ydata(), float) for line in axis.lines]
    later = [value for curve in curves for value in curve[len(curve) // 20 :] if np.isfinite(value)]
    if later and (margin := 0.1 * (max(later) - min(later))):
        axis.set_ylim(min(later) - margin, max(later) + margin)


def _label(text: str, longest: int) -> str:
    text = one_line(text)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
