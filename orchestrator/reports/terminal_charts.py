"""Draws line charts in characters, with plotext."""

import math
from functools import lru_cache

from orchestrator.core.formatting import drawable, number

Series = tuple[tuple[float, float], ...]
COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red", "white")
_MARKERS = "•+xo*#@"


def _ticks(values: list[float], count: int, *, whole: bool) -> tuple[list[float], list[str]]:
    """Returns up to `count` evenly spaced ticks that span the values, and their labels."""
    low, high = min(values), max(values)
    spaced = [low + (high - low) * index / (count - 1) for index in range(count)]
    ticks = sorted({round(tick) if whole else tick for tick in spaced})
    return ticks, [str(tick) if whole else number(tick) for tick in ticks]


def symbol(index: int, *, colour: bool) -> str:
    """Returns the character that stands for a series in a legend. Without colour, each series has its own."""
    return "━" if colour else _MARKERS[index % len(_MARKERS)]


@lru_cache(maxsize=32)
def line_chart(series: tuple[Series, ...], width: int, height: int, *, colour: bool = True, frame: bool = True) -> str:
    """Returns a chart of the series as text with ANSI colours. Points that are not finite are left out."""
    import plotext

    finite = [sorted((x, drawable(y)) for x, y in points if math.isfinite(y)) for points in series]
    if not any(finite):
        return ""
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.theme("colorless")
    figure.plot_size(width, height)
    figure.axes(frame)
    for index, points in enumerate(finite):
        if not points:
            continue
        if colour:
            marker = plotext.marker("braille", plotext.pixel(foreground=COLOURS[index % len(COLOURS)]))
        elif len(series) == 1:
            marker = "braille"
        else:
            marker = symbol(index, colour=False)
        xs = [x for x, _ in points]
        ys = [y for _, y in points]
        figure.draw(figure.signal(xs, ys, marker=marker).lines())
    all_xs = [x for points in finite for x, _ in points]
    all_ys = [y for points in finite for _, y in points]
    x_tick_count = max(2, min(7, width // 16))
    y_tick_count = max(2, min(6, height // 3))
    figure.ruler("x").ticks(*_ticks(all_xs, x_tick_count, whole=max(all_xs) - min(all_xs) >= 1))
    figure.ruler("y").ticks(*_ticks(all_ys, y_tick_count, whole=False))
    return figure.build().string(colorless=not colour)
