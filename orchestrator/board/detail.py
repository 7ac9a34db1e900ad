"""One run in depth: curves, rewards, memory and CPU, time per phase, and the log."""

import math
import textwrap
from collections.abc import Callable, Sequence
from datetime import datetime

from rich.text import Text

from orchestrator.board.widgets import bar, boxed, fit, plain, shares, side_by_side, sparkline
from orchestrator.core.formatting import MEGABYTE, duration, number, size
from orchestrator.reports.terminal_charts import line_chart
from orchestrator.store.read.board import Detail

Panel = Callable[[int, int], list[Text]]
_LEAST_PANEL_WIDTH = 38
_LEAST_CHART_HEIGHT = 4
_LEVEL_STYLES = {"error": "red", "warning": "yellow", "output": "dim"}


def _chart(points: Sequence[tuple[float, float]], width: int, height: int) -> list[Text]:
    if height < _LEAST_CHART_HEIGHT:
        return [sparkline([value for _, value in points], width)]
    drawn = line_chart((tuple(points),), width, height, frame=False)
    return [Text.from_ansi(line) for line in drawn.splitlines()] or [Text(" no finite value yet", "dim")]


def _curve(title: str, points: Sequence[tuple[float, float]]) -> Panel:
    if broken := sum(not math.isfinite(value) for _, value in points):
        title += f" · {broken} not finite"
    return lambda width, height: boxed(title, _chart(points, width - 2, height - 2), width, height)


def _score_panels(detail: Detail, headline: str) -> list[Panel]:
    names = sorted(detail.curves, key=lambda name: name != headline)
    panels = [_curve(f"{name} by step · {number(detail.curves[name][-1][1])}", detail.curves[name]) for name in names]
    if detail.rewards:
        panels.insert(1, _curve("reward by episode, newest checkpoint", list(enumerate(detail.rewards))))
    return panels


def _resource_panels(detail: Detail, *, roomy: bool) -> list[Panel]:
    memory, cpu = ([(sample[0], sample[column]) for sample in detail.samples] for column in (1, 2))
    now = (size(memory[-1][1] * MEGABYTE), f"{cpu[-1][1]:.0f}%") if memory else ("-", "-")

    def both(width: int, height: int) -> list[Text]:
        lines = []
        for name, latest, points in (("memory", now[0], memory), ("CPU", now[1], cpu)):
            peak = max((value for _, value in points), default=0)
            most = size(peak * MEGABYTE) if name == "memory" else f"{peak:.0f}%"
            lines += [
                Text.assemble(f"{name} {latest}", (f"  peak {most}", "dim")),
                sparkline([v for _, v in points], width - 2),
            ]
        return boxed("worker", lines, width, height)

    def phases(width: int, height: int) -> list[Text]:
        longest = max((seconds for seconds, _ in detail.phases.values()), default=0) or 1
        lines = [
            Text(" ").join(
                [
                    fit(name, 11),
                    fit(duration(seconds), 6, right=True),
                    fit(size((peak or 0) * MEGABYTE), 6, "dim", right=True),
                    bar(seconds / longest, width - 29, "cyan"),
                ]
            )
            for name, (seconds, peak) in detail.phases.items()
        ]
        return boxed("time and memory by phase", lines, width, height)

    if roomy:
        return [
            _curve(f"worker memory, MB by second · {now[0]}", memory),
            _curve(f"worker CPU, % by second · {now[1]}", cpu),
            phases,
        ]
    return [both, phases]


def _log(detail: Detail, width: int, height: int) -> list[Text]:
    lines = []
    for at, level, message in detail.log:
        clock = datetime.fromisoformat(at).astimezone().strftime("%H:%M:%S ")
        parts = textwrap.wrap(message, max(width - 11, 10), max_lines=1 if level == "output" else 4) or [""]
        lines += [
            Text.assemble((" " * 9 if i else clock, "dim"), plain(part, _LEVEL_STYLES.get(level, "")))
            for i, part in enumerate(parts)
        ]
    return boxed("log", lines[-(height - 2) :] or [Text(" nothing logged", "dim")], width, height)


def _row(panels: list[Panel], width: int, height: int) -> list[Text]:
    return side_by_side([panel(share, height) for panel, share in zip(panels, shares(width, len(panels)), strict=True)])


def detail_lines(detail: Detail, headline: str, width: int, height: int, first_panel: int = 0) -> list[Text]:
    """What does not fit is left out, the log first."""
    if not (scores := _score_panels(detail, headline)):
        return _log(detail, width, height) if height >= 3 else []
    first_panel %= len(scores)
    scores = (scores[first_panel:] + scores[:first_panel])[: max(1, min(4, width // _LEAST_PANEL_WIDTH))]
    if height < 13 or width < 2 * _LEAST_PANEL_WIDTH:
        return _row(scores, width, height) if height >= 3 else []
    roomy = height >= 30 and width >= 3 * _LEAST_PANEL_WIDTH
    resources = height // 4 + 1 if roomy else max(6, min(7, len(detail.phases) + 2))
    log = 0 if height < 16 else max(4, height // 4)
    lines = _row(scores, width, height - resources - log) + _row(
        _resource_panels(detail, roomy=roomy), width, resources
    )
    return lines + (_log(detail, width, log) if log else [])
