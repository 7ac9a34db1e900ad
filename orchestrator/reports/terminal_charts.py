"""Draws line charts in characters, with plotext."""

import math
from functools import lru_cache

from orchestrator.core.formatting import drawable, number

Series = tuple[tuple[float, float], ...]
COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red", "white")
_MARKERS = "•+xo*#@%&=~^abcdefghijklmnpqrstuvwyz"


def _ticks(values: list[float], count: int, *, whole: bool) -> list[float]:
    """Returns up to `count` evenly spaced ticks that span the values."""
    low, high = min(values), max(values)
    spaced = [low + (high - low) * index / (count - 1) for index in range(count)]
    return sorted({round(tick) if whole else tick for tick in spaced})


def symbol(index: int, *, colour: bool) -> str:
    """Returns the character that stands for a series in a legend. Those that colour cannot tell apart get their own."""
    if colour and index < len(COLOURS):
        return "━"
    return _MARKERS[(index // len(COLOURS) if colour else index) % len(_MARKERS)]


def _drawn(points: Series, *, log_scale: bool) -> list[tuple[float, float]]:
    """Returns the points that can be drawn, in order."""
    finite = sorted((x, drawable(y)) for x, y in points if math.isfinite(y))
    return [(x, math.log10(y)) for x, y in finite if y > 0] if log_scale else finite


@lru_cache(maxsize=32)
def line_chart(
    series: tuple[Series, ...],
    width: int,
    height: int,
    *,
    colour: bool = True,
    frame: bool = True,
    log_scale: bool = False,
    edges: tuple[tuple[Series, Series], ...] = (),
) -> str:
    """Returns a chart of the series as text with ANSI colours.

    Points that are not finite are left out, and so are those that a log scale has no place for. `edges` may give
    each series the lower and the upper edge of a band, which are dotted.
    """
    import plotext

    finite = [_drawn(points, log_scale=log_scale) for points in series]
    if not any(finite):
        return ""
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.theme("colorless")
    figure.plot_size(width, height)
    figure.axes(frame)
    dotted = []
    for index, pair in enumerate(edges):
        dot = plotext.marker("·", plotext.pixel(foreground=COLOURS[index % len(COLOURS)])) if colour else "·"
        for points in filter(None, (_drawn(edge, log_scale=log_scale) for edge in pair)):
            figure.draw(figure.signal([x for x, _ in points], [y for _, y in points], marker=dot).lines())
            dotted.append(points)
    for index, points in enumerate(finite):
        if not points:
            continue
        if colour:
            shape = "braille" if index < len(COLOURS) else symbol(index, colour=True)
            marker = plotext.marker(shape, plotext.pixel(foreground=COLOURS[index % len(COLOURS)]))
        elif len(series) == 1:
            marker = "braille"
        else:
            marker = symbol(index, colour=False)
        xs = [x for x, _ in points]
        ys = [y for _, y in points]
        figure.draw(figure.signal(xs, ys, marker=marker).lines())
    all_xs = [x for points in finite for x, _ in points]
    all_ys = [y for points in finite + dotted for _, y in points]
    x_tick_count = max(2, min(7, width // 16))
    y_tick_count = max(2, min(6, height // 3))
    are_whole = max(all_xs) - min(all_xs) >= 1
    x_ticks = _ticks(all_xs, x_tick_count, whole=are_whole)
    y_ticks = _ticks(all_ys, y_tick_count, whole=False)
    figure.ruler("x").ticks(x_ticks, [str(tick) if are_whole else number(tick) for tick in x_ticks])
    figure.ruler("y").ticks(y_ticks, [number(10**tick if log_scale else tick) for tick in y_ticks])
    return figure.build().string(colorless=not colour)
