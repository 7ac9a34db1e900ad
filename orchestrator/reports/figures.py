"""Draws figures with matplotlib, without a display."""

import io
import json
import math
import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.analysis.bands import BandPoint
from orchestrator.core.formatting import drawable, printable

Series = dict[str, list[tuple[float, float]]]
Bands = dict[str, list[BandPoint]]
_LEGEND_ROWS = 24
_MOST_IN_LEGEND = 2 * _LEGEND_ROWS
_INCHES_PER_CHARACTER = 0.065
# Once the colours are used up, the lines take the next of these styles, and these marks.
_LINE_STYLES = ("-", "--", ":", "-.", (0, (6, 2, 1, 2, 1, 2)))
_MARKS = "os^Dv"
# The best runs of a sweep get these colours, and the rest are grey.
COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf")
GREY = "#c3c8d0"
_MOST_CATEGORIES = 12
_BLOWN_UP = 100
_LARGEST_ON_A_LOG_SCALE = 1e100
_MOST_NON_FINITE_MARKS = 200
# A `$` in a run's name is not mathematics, and text in an SVG stays text.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def _axes(output: io.BytesIO, kind: str, title: str, size: tuple[float, float]) -> Iterator[Any]:
    """Yields the axes of a new figure, and saves the figure to `output` in the format `kind` when the block ends."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.subplots()
        axes.set_title(printable(title), loc="left", fontweight="bold")
        axes.set_xlabel("step")
        axes.grid(alpha=0.25)
        yield axes
        figure.savefig(output, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)


def _non_finite_steps(points: list[tuple[float, float]]) -> list[float]:
    """Returns the steps at which a curve is marked as NaN or infinite."""
    steps = [step for step, value in points if not math.isfinite(value)]
    return steps[:_MOST_NON_FINITE_MARKS]


def _choose_scale(axes: Any, series: Series) -> None:
    """Switches to a log scale where a run that has blown up would flatten all other curves."""
    values = [value for points in series.values() for _, value in points if math.isfinite(value)]
    if values and min(values) > 0 and _BLOWN_UP * statistics.median(values) < max(values) < _LARGEST_ON_A_LOG_SCALE:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_minor_formatter(lambda *_: "")


def _draw_band(axes: Any, band: list[BandPoint], colour: Any) -> None:
    """Shades the range of a setting's runs, and marks the steps at which some of them have no score."""
    steps = [point.step for point in band]
    lows = [drawable(point.low) for point in band]
    highs = [drawable(point.high) for point in band]
    axes.fill_between(steps, lows, highs, color=colour, alpha=0.16, linewidth=0)
    most_runs = max(point.runs for point in band)
    partial = [point for point in band if 0 < point.runs < most_runs]
    if partial:
        means = [drawable(point.mean) for point in partial]
        axes.plot([point.step for point in partial], means, "o", color=colour, markerfacecolor="white", zorder=99)
        axes.set_title("○ lacks some runs", loc="right", fontsize=8)


def curves_figure(title: str, series: Series, kind: str, unit: str = "step", bands: Bands | None = None) -> bytes:
    """Returns a chart of the series by step or by epoch, with a legend beside it, in the format `kind`."""
    output = io.BytesIO()
    labels = [printable(label) for label in series][:_MOST_IN_LEGEND]
    columns = math.ceil(len(labels) / _LEGEND_ROWS)
    legend_inches = columns * (0.8 + _INCHES_PER_CHARACTER * max(map(len, labels)))
    colours = matplotlib.color_sequences["tab10"]
    with _axes(output, kind, title, (7 + legend_inches, 4.5)) as axes:
        axes.set_xlabel(unit)
        _choose_scale(axes, series)
        lines = []
        for index, (label, points) in enumerate(series.items()):
            style, colour = divmod(index, len(colours))
            if bands:
                _draw_band(axes, bands[label], colours[colour])
            lines += axes.plot(
                [step for step, _ in points],
                [drawable(value) for _, value in points],
                color=colours[colour],
                linestyle=_LINE_STYLES[style % len(_LINE_STYLES)],
                marker=_MARKS[style % len(_MARKS)] if len(points) < 60 else None,
                markersize=3,
                linewidth=1.4,
            )
            for step in _non_finite_steps(points):
                axes.plot([step], [0.02], "x", color=lines[-1].get_color(), transform=axes.get_xaxis_transform())
                axes.set_xlabel(f"{unit} (× marks NaN or infinity)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=7))
        legend_title = f"{_MOST_IN_LEGEND} of {len(lines)}" if len(lines) > _MOST_IN_LEGEND else None
        axes.figure.legend(
            lines[:_MOST_IN_LEGEND],
            labels,
            loc="outside right upper",
            ncols=columns,
            handlelength=3.5,
            labelspacing=0.4,
            title=legend_title,
            frameon=False,
            fontsize=8,
        )
    return output.getvalue()


def sweep_figure(
    title: str,
    series: Series,
    colours: dict[str, str],
    size: tuple[float, float],
    unit: str = "step",
    bands: Bands | None = None,
) -> bytes:
    """Returns an SVG chart of runs or of settings, by step or by epoch. Those that are not in `colours` are grey.

    The first in `colours` lies on top. There is no legend, since the page has one for all its figures.
    """
    output = io.BytesIO()
    layers = {name: 2 + len(colours) - place for place, name in enumerate(colours)}
    with _axes(output, "svg", title, size) as axes:
        axes.set_xlabel(unit)
        _choose_scale(axes, series)
        for name, points in series.items():
            colour = colours.get(name, GREY)
            if bands and name in colours:
                _draw_band(axes, bands[name], colour)
            has_marks = len(points) == 1 or (name in colours and len(points) < 40)
            axes.plot(
                [step for step, _ in points],
                [drawable(value) for _, value in points],
                marker="o" if has_marks else None,
                linewidth=1.4 if name in colours else 0.6,
                color=colour,
                zorder=layers.get(name, 1),
                markersize=2.5,
            )
            if steps := _non_finite_steps(points):
                axes.plot(steps, [0.02] * len(steps), "x", color=colour, transform=axes.get_xaxis_transform())
                axes.set_xlabel(f"{unit} (× marks NaN or infinity)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=7))
    return output.getvalue()


def format_value(value: Any) -> str:
    """Returns a value as short text, for a tick or a table's cell."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 or not math.isfinite(value) else f"{value:.6g}"
    if isinstance(value, str):
        return printable(value)
    return printable(json.dumps(value, ensure_ascii=False))


def _is_drawable_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


def _label_categories(axes: Any, labels: list[str]) -> None:
    """Gives each label a place on the x axis, and writes it there unless there are too many."""
    shown = [label if len(label) <= 14 else f"{label[:6]}…{label[-7:]}" for label in labels]
    if len(labels) <= _MOST_CATEGORIES:
        axes.set_xticks(range(len(labels)), shown)
    else:
        axes.set_xticks([])
    axes.tick_params("x", labelrotation=30 if sum(map(len, shown)) > 30 else 0)
    axes.set_xlim(-0.5, len(labels) - 0.5)


def hyperparameter_figure(name: str, metric: str, points: list[tuple], size: tuple[float, float]) -> bytes:
    """Returns an SVG chart of the runs' scores against one hyperparameter.

    Each point is a value of the hyperparameter, a score, the two ends of its interval, and a colour.
    """
    output = io.BytesIO()
    values = [point[0] for point in points]
    are_numbers = all(map(_is_drawable_number, values))
    ordered = sorted(values) if are_numbers else sorted(values, key=format_value)
    labels = list(dict.fromkeys(map(format_value, ordered)))
    has_numeric_axis = are_numbers and len(labels) > _MOST_CATEGORIES // 2
    with _axes(output, "svg", name, size) as axes:
        for rank, (value, score, low, high, colour) in reversed(list(enumerate(points))):
            if has_numeric_axis:
                place = value
            else:
                # Runs with the same value stand side by side.
                offset = ((rank * 0.618) % 1 - 0.5) * 0.3
                place = labels.index(format_value(value)) + offset
            ends = [math.nan if end is None else drawable(end) for end in (low, high)]
            axes.plot([place, place], ends, color=colour or GREY, linewidth=0.8)
            axes.plot([place], [drawable(score)], "o", color=colour or GREY, markersize=4.5)
        if not has_numeric_axis:
            _label_categories(axes, labels)
        elif min(values) > 0 and max(values) > 30 * min(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
            axes.xaxis.set_minor_formatter(lambda *_: "")
        axes.set_xlabel("")
        axes.set_ylabel(printable(metric))
    return output.getvalue()


def rewards_figure(title: str, rewards: dict[str, list[float]], size: tuple[float, float]) -> bytes:
    """Returns an SVG box plot, with a box for the rewards of each checkpoint."""
    output = io.BytesIO()
    with _axes(output, "svg", title, size) as axes:
        boxes = [list(map(drawable, each)) for each in rewards.values()]
        axes.boxplot(boxes, tick_labels=list(map(printable, rewards)), flierprops={"markersize": 3})
        axes.tick_params("x", labelrotation=45 if len(rewards) > 8 else 0)
        axes.set_ylabel("reward")
    return output.getvalue()
