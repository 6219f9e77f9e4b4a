"""Six plots for each backbone of a section, and the metrics against each varied key. A line is a method."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mitjax.calibration.bins import joined_for_drawing
from mitjax.calibration.metrics import FLOORS, Unit, compared_metrics
from mitjax.calibration.plots import PANEL_WIDTH, render
from mitjax.reporting.digest import TEMPERATURES, VAL
from mitjax.reporting.sections import PLOTS, Panel, Seeds, natural, show_setting
from mitjax.reporting.variants import Search
from mitjax.text import one_line

# The seeds of each method, with the style of its line.
_Lines = list[tuple[Seeds, dict[str, Any]]]
# The style of each label's line.
_Legend = dict[str, dict[str, Any]]

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#000000", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PATTERNS = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))
_WIDE, _NARROW = 120, 44  # in characters, across a whole figure and a lone plot
# A key, its name in a title, and the value that goes without saying.
_FACTS = (
    ("num_epochs", "epochs", None),
    ("n_train", "training images", None),
    ("data.image_size", "pixels", None),
    ("model.width", "width", 64),
    ("model.stem", "stem", "cifar"),
    ("model.freeze", "frozen", False),
)


def draw(
    panels: Sequence[Panel],
    searches: Sequence[Search],
    labels: Sequence[str],
    shows_test: bool,
    image_format: str,
) -> bytes:
    """All plots in one figure. `labels` are the report's `line_labels`."""
    varied = [(search, key) for search in searches for key in search.varied_keys]
    heights = [4.4] * len(varied) + [7.8] * len(panels)
    with _plain_text():
        figure = Figure(figsize=(12, sum(heights)), layout="constrained")
        areas = iter(figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat)
        for (search, key), area in zip(varied, areas, strict=False):
            for axis, metric in zip(
                area.subplots(1, len(compared_metrics())), compared_metrics(), strict=True
            ):
                legend = _against_key(axis, search, key, metric, labels, shows_test)
            area.suptitle(_label(search.title, _WIDE), fontweight="bold")
            _add_legend(area, legend, _WIDE)
        for panel, area in zip(panels, areas, strict=True):
            for axis, plot in zip(area.subplots(2, 3).flat, PLOTS, strict=True):
                legend = _of_panel(axis, panel, plot, labels)
            area.suptitle(_title(panel), fontweight="bold")
            _add_legend(area, legend, _WIDE)
        return render(figure, image_format)


def draw_plot(panel: Panel, plot: str, labels: Sequence[str]) -> bytes:
    return _alone(lambda axis: _of_panel(axis, panel, plot, labels))


def draw_against_key(search: Search, key: str, metric: str, labels: Sequence[str], shows_test: bool) -> bytes:
    return _alone(lambda axis: _against_key(axis, search, key, metric, labels, shows_test))


def _alone(draw: Callable[[Axes], _Legend]) -> bytes:
    with _plain_text():
        figure = Figure(layout="constrained")
        legend_rows = _add_legend(figure, draw(figure.subplots()), _NARROW)
        figure.set_size_inches(PANEL_WIDTH, 3.7 + 0.22 * legend_rows)
        return render(figure, "png")


@contextlib.contextmanager
def _plain_text() -> Iterator[None]:
    with (
        matplotlib.rc_context(
            {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _styles(shown: Iterable[str], labels: Sequence[str]) -> _Legend:
    choices = itertools.cycle(itertools.product(_PATTERNS, _COLOURS))
    styles = {
        label: {"color": colour, "linestyle": dashes, "linewidth": 1.3, "marker": marker, "markersize": 3.5}
        for label, ((dashes, marker), colour) in zip(labels, choices, strict=False)
    }
    return {label: styles[label] for label in shown}


def _restyled(style: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return style | changes


def _add_legend(area: FigureBase, styles: _Legend, width: int) -> int:
    """Returns the number of its rows."""
    # A leading underscore would hide a label.
    labels = [f" {_label(label, width - 6)}" for label in styles]
    columns = min(5, max(1, width // (6 + max(map(len, labels)))))
    keys = [Line2D([], [], **style) for style in styles.values()]
    area.legend(keys, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1)
    return -(-len(labels) // columns)


def _of_panel(axis: Axes, panel: Panel, plot: str, labels: Sequence[str]) -> _Legend:
    """Draws one of the `PLOTS`, and returns its legend."""
    column = panel.section.column(panel.backbone)
    styles = _styles(column, labels)
    lines = list(zip(column.values(), styles.values(), strict=True))
    axis.set_title(plot)
    axis.yaxis.set_major_formatter(PercentFormatter(1))
    match PLOTS.index(plot):
        case 0 | 1 as stage:
            _reliability(axis, lines, stage)
        case 2:
            _by_temperature(axis, lines)
        case 3:
            _curves(axis, lines, "val_accuracy")
        case 4:
            _curves(axis, lines, "val_nll")
            axis.yaxis.set_major_formatter("{x:g}")
            _crop_first_epochs(axis)
        case _:
            _trade_off(axis, lines)
    return styles


def _against_key(
    axis: Axes, search: Search, key: str, metric: str, labels: Sequence[str], shows_test: bool
) -> _Legend:
    """A method that has no such key, as ERM has no α, is a level line. Returns the legend."""
    lines = search.lines(key)
    with_key = [each for each in search.variants if key in each.settings or each.value(key) is not None]
    places = _places(axis, key, {each.value(key) for each in with_key})
    styles = _styles(lines, labels)
    for variants, style in zip(lines.values(), styles.values(), strict=True):
        for prefix, line in ((VAL, style), ("", _restyled(style, alpha=0.3)))[: 1 + shows_test]:
            found = [each for each in variants if each.seeds.values(prefix + metric)]
            if found and found[0].value(key) not in places:
                axis.axhline(found[0].seeds.mean(prefix + metric) or 0, **_restyled(line, marker=""))
            elif found:
                points = sorted(
                    (places[each.value(key)], each.seeds.values(prefix + metric)) for each in found
                )
                x, values = zip(*points, strict=True)
                axis.plot(x, list(map(np.mean, values)), **line)
                if prefix:
                    axis.vlines(
                        x, list(map(min, values)), list(map(max, values)), style["color"], linewidth=0.7
                    )
    about = compared_metrics()[metric]
    axis.set(
        title=about.title,
        xlabel=_label(key, _NARROW),
        ylabel="Validation" + ", and test in pale" * shows_test,
    )
    if metric in FLOORS:
        _shade_floor(axis.axhspan, [each.seeds for each in search.variants], VAL + FLOORS[metric])
        axis.set(title=f"{about.title} (grey: floor)", ylim=0)
    if about.unit is Unit.RATE:
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    return styles


def _places(axis: Axes, key: str, values: set[Any]) -> dict[Any, float]:
    """Sets the horizontal axis up for these values of the key, and returns where each lies."""
    if all(type(value) in (int, float) for value in values):
        places = {value: float(value) for value in sorted(values)}
        if 0 < 8 * min(values) <= max(values):
            axis.set_xscale("log")
    else:
        places = {value: i for i, value in enumerate(sorted(values, key=lambda value: natural(str(value))))}
    labels = [_label(show_setting(key, value), 12) for value in places]
    axis.set_xticks(list(places.values()), labels, rotation=45 * (sum(map(len, labels)) > 18))
    axis.minorticks_off()
    return places


def _shade_floor(span: Callable[..., Any], cells: Iterable[Seeds], key: str) -> None:
    if floors := [floor for seeds in cells for floor in seeds.values(key)]:
        span(0, float(np.mean(floors)), color="0.9", zorder=0)


def _title(panel: Panel) -> str:
    """Names the size of the runs too, so that a small trial cannot pass for the paper's experiment."""
    recipe = panel.section.recipe
    facts = [
        f"{words}: {recipe[key]}" for key, words, usual in _FACTS if recipe.get(key) not in (None, usual)
    ]
    lines = f"{panel.backbone} on {panel.section.title}", ", ".join(facts)
    return "\n".join(_label(line, _WIDE) for line in lines).strip()


def _reliability(axis: Axes, lines: _Lines, stage: int) -> None:
    """Pools the seeds, and joins bins that have few rows."""
    for seeds, style in lines:
        if found := [each.reliability[stage] for each in seeds.digests if len(each.reliability) > stage]:
            bins = np.mean(found, axis=0)
            rows, confidence, right = np.add.reduceat(bins, joined_for_drawing(bins[0]), axis=1)
            axis.plot(confidence / rows, right / rows, **style)
    axis.plot([0, 1], [0, 1], color="0.7", linewidth=3, zorder=0)
    axis.set(xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    axis.xaxis.set_major_formatter(PercentFormatter(1))


def _by_temperature(axis: Axes, lines: _Lines) -> None:
    for seeds, style in lines:
        if seeds.digests:
            errors = np.mean([each.ece_by_temperature for each in seeds.digests], 0)
            axis.plot(TEMPERATURES, errors, **_restyled(style, marker=""))
    _shade_floor(axis.axhspan, [seeds for seeds, _ in lines], "noise_floor")
    axis.set(xlabel="Temperature", ylabel="ECE (grey: noise floor)", xscale="log", ylim=0)
    axis.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    axis.minorticks_off()


def _curves(axis: Axes, lines: _Lines, key: str) -> None:
    """The mean over seeds, within a band from the lowest to the highest."""
    for seeds, style in lines:
        if length := max(len(run.epochs) for run in seeds.runs):
            values = np.array(
                [[e[key] for e in run.epochs] for run in seeds.runs if len(run.epochs) == length], float
            )
            was_validated = np.isfinite(values).all(0)
            epochs, values = np.arange(1, length + 1)[was_validated], values[:, was_validated]
            axis.plot(epochs, values.mean(0), **_restyled(style, marker="o" if len(epochs) == 1 else ""))
            axis.fill_between(
                epochs, values.min(0), values.max(0), color=style["color"], alpha=0.12, linewidth=0
            )
    axis.set_xlabel("Epoch")
    axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _trade_off(axis: Axes, lines: _Lines) -> None:
    for seeds, style in lines:
        if errors := seeds.values("calibrated_ece"):
            dots, accuracies = _restyled(style, linestyle=""), seeds.values("accuracy")
            axis.plot(errors, accuracies, **_restyled(dots, alpha=0.4, markersize=4))
            axis.plot(np.mean(errors), np.mean(accuracies), **_restyled(dots, markersize=9))
    _shade_floor(axis.axvspan, [seeds for seeds, _ in lines], "noise_floor")
    axis.set(xlabel="Calibrated ECE (grey: noise floor)", ylabel="Accuracy", xlim=0)
    axis.xaxis.set_major_formatter(PercentFormatter(1))
    # Labels such as 0.25% are wider than Matplotlib allows for.
    axis.locator_params("x", nbins=5)


def _crop_first_epochs(axis: Axes) -> None:
    """Fits the axis to all but the first twentieth of each curve, which would flatten the rest."""
    curves = [np.asarray(line.get_ydata(), float) for line in axis.lines]
    later = [value for curve in curves for value in curve[len(curve) // 20 :] if np.isfinite(value)]
    if later and (margin := 0.1 * (max(later) - min(later))):
        axis.set_ylim(min(later) - margin, max(later) + margin)


def _label(text: str, longest: int) -> str:
    text = one_line(text)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
