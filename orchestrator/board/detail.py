"""Draws one run in depth: its curves, rewards, memory and CPU, time per phase, and log."""

import math
import textwrap
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

from rich.text import Text

from orchestrator.board.widgets import LEVEL_STYLES, bar, boxed, fit, plain, side_by_side, sparkline, split_evenly
from orchestrator.core.formatting import MEGABYTE, duration, number, size
from orchestrator.reports.terminal_charts import line_chart
from orchestrator.store.read.board import Detail

# A panel draws itself at a given width and height.
Panel = Callable[[int, int], list[Text]]
_LEAST_PANEL_WIDTH = 38
_LEAST_CHART_HEIGHT = 4


def _chart(points: Sequence[tuple[float, float]], width: int, height: int, *, log_scale: bool) -> list[Text]:
    """Returns a line chart of the points, or a sparkline if there is too little height for one."""
    if height < _LEAST_CHART_HEIGHT:
        return [sparkline([value for _, value in points], width)]
    drawn = line_chart((tuple(points),), width, height, frame=False, log_scale=log_scale)
    nothing = " no value above 0" if log_scale else " no finite value yet"
    return [Text.from_ansi(line) for line in drawn.splitlines()] or [Text(nothing, "dim")]


def _curve_panel(title: str, points: Sequence[tuple[float, float]], *, log_scale: bool = False) -> Panel:
    if log_scale:
        title = f"log y · {title}"
    if non_finite := sum(not math.isfinite(value) for _, value in points):
        title += f" · {non_finite} not finite"
    return lambda width, height: boxed(title, _chart(points, width - 2, height - 2, log_scale=log_scale), width, height)


def _score_panels(detail: Detail, headline: str, *, log_scale: bool) -> list[Panel]:
    """Returns a panel for each curve: the headline, any rewards, the trainer's loss, and then the others."""
    ours = []
    for name in sorted(detail.curves, key=lambda name: name != headline):
        points = detail.curves[name]
        _, latest = points[-1]
        ours.append(_curve_panel(f"{name} by step · {number(latest)}", points, log_scale=log_scale))
    rewards = []
    if detail.rewards:
        rewards.append(_curve_panel("reward by episode, newest checkpoint", list(enumerate(detail.rewards))))
    logged = []
    for label, unit, points in detail.logged:
        _, latest = points[-1]
        logged.append(_curve_panel(f"trainer's {label} by {unit} · {number(latest)}", points, log_scale=log_scale))
    return [*ours[:1], *rewards, *logged[:1], *ours[1:], *logged[1:]]


def _format_memory(megabytes: float) -> str:
    return size(megabytes * MEGABYTE)


def _format_cpu(percent: float) -> str:
    return f"{percent:.0f}%"


def _phases_box(detail: Detail, width: int, height: int) -> list[Text]:
    """Draws the time and the peak memory of each phase of an evaluation."""
    longest = max((seconds for seconds, _ in detail.phases.values()), default=0) or 1
    lines = []
    for name, (seconds, peak) in detail.phases.items():
        cells = [
            fit(name, 11),
            fit(duration(seconds), 6, right=True),
            fit(_format_memory(peak or 0), 6, "dim", right=True),
            bar(seconds / longest, width - 29, "cyan"),
        ]
        lines.append(Text(" ").join(cells))
    return boxed("time and memory by phase", lines, width, height)


def _resource_panels(detail: Detail, *, roomy: bool) -> list[Panel]:
    """Returns the panels for memory, CPU and the phases. Unless there is room, memory and CPU share one."""
    memory = [(second, megabytes) for second, megabytes, _ in detail.samples]
    cpu = [(second, percent) for second, _, percent in detail.samples]
    latest_memory = _format_memory(memory[-1][1]) if memory else "-"
    latest_cpu = _format_cpu(cpu[-1][1]) if cpu else "-"

    def memory_and_cpu(width: int, height: int) -> list[Text]:
        lines = []
        for heading, points, format_peak in (
            (f"memory {latest_memory}", memory, _format_memory),
            (f"CPU {latest_cpu}", cpu, _format_cpu),
        ):
            values = [value for _, value in points]
            peak = format_peak(max(values, default=0))
            lines.append(Text.assemble(heading, (f"  peak {peak}", "dim")))
            lines.append(sparkline(values, width - 2))
        return boxed("worker", lines, width, height)

    phases = partial(_phases_box, detail)
    if roomy:
        return [
            _curve_panel(f"worker memory, MB by second · {latest_memory}", memory),
            _curve_panel(f"worker CPU, % by second · {latest_cpu}", cpu),
            phases,
        ]
    return [memory_and_cpu, phases]


def _log_box(detail: Detail, width: int, height: int) -> list[Text]:
    """Draws as many of the last log lines as fit."""
    lines = []
    for at, level, message in detail.log:
        clock = datetime.fromisoformat(at).astimezone().strftime("%H:%M:%S ")
        most_lines = 1 if level == "output" else 4
        parts = textwrap.wrap(message, max(width - 11, 10), max_lines=most_lines) or [""]
        for index, part in enumerate(parts):
            margin = clock if index == 0 else " " * len(clock)
            lines.append(Text.assemble((margin, "dim"), plain(part, LEVEL_STYLES.get(level, ""))))
    last_lines = lines[-(height - 2) :] or [Text(" nothing logged", "dim")]
    return boxed("log", last_lines, width, height)


def _panel_row(panels: list[Panel], width: int, height: int) -> list[Text]:
    """Draws panels side by side, in equal parts of the width."""
    widths = split_evenly(width, len(panels))
    return side_by_side([panel(panel_width, height) for panel, panel_width in zip(panels, widths, strict=True)])


def detail_lines(
    detail: Detail, headline: str, width: int, height: int, first_panel: int = 0, *, log_scale: bool = False
) -> list[Text]:
    """Draws a run's scores, then its resources, then its log. What does not fit is left out, the log first.

    The row of scores starts at `first_panel`, and wraps around.
    """
    scores = _score_panels(detail, headline, log_scale=log_scale)
    if height < 3:
        return []
    if not scores:
        return _log_box(detail, width, height)
    first_panel %= len(scores)
    most_panels = max(1, min(4, width // _LEAST_PANEL_WIDTH))
    scores = (scores[first_panel:] + scores[:first_panel])[:most_panels]
    if height < 13 or width < 2 * _LEAST_PANEL_WIDTH:
        return _panel_row(scores, width, height)
    roomy = height >= 30 and width >= 3 * _LEAST_PANEL_WIDTH
    resources_height = height // 4 + 1 if roomy else max(6, min(7, len(detail.phases) + 2))
    log_height = 0 if height < 16 else max(4, height // 4)
    lines = _panel_row(scores, width, height - resources_height - log_height)
    lines += _panel_row(_resource_panels(detail, roomy=roomy), width, resources_height)
    if log_height:
        lines += _log_box(detail, width, log_height)
    return lines
