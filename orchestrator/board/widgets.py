"""Draws the board's small pieces, at exact widths. Users' text is passed as `Text`, and never read as markup."""

import math
from collections.abc import Sequence

from rich.text import Text

from orchestrator.config.alert_kinds import ALERT_KINDS
from orchestrator.core.formatting import drawable, printable

_LEVELS = "▁▂▃▄▅▆▇█"
_FLAT_LEVEL = 3
STATE_STYLES: dict[str, str] = {
    "running": "green",
    "queued": "cyan",
    "paused": "yellow",
    "held": "bold red",
    "failed": "red",
    "finished": "blue",
    "plateau": "magenta",
    **dict.fromkeys(map(str, ALERT_KINDS), "bold red"),
    "quiet": "bold yellow",
    "behind": "bold yellow",
}
LEVEL_STYLES = {"error": "red", "warning": "yellow", "output": "dim"}


def plain(text: str, style: str = "") -> Text:
    """Returns text in one style, as one line without control characters."""
    return Text(printable(text), style, end="")


def fit(text: Text | str, width: int, style: str = "", *, right: bool = False) -> Text:
    """Pads or cuts text to exactly `width` cells."""
    fitted = plain(text, style) if isinstance(text, str) else text.copy()
    if right:
        fitted.pad_left(max(0, width - fitted.cell_len))
    fitted.truncate(max(width, 0), overflow="ellipsis", pad=True)
    return fitted


def sparkline(values: Sequence[float], width: int) -> Text:
    """Returns a block for each of the last `width` values, as high as the value, or `!` if it is not finite."""
    values = list(map(drawable, values[-width:]))
    finite = [value for value in values if math.isfinite(value)]
    low = min(finite, default=0)
    span = max(finite, default=0) - low
    line = Text(style="cyan")
    for value in values:
        if math.isfinite(value):
            level = round((value - low) / span * (len(_LEVELS) - 1)) if 0 < span < math.inf else _FLAT_LEVEL
            line.append(_LEVELS[level])
        else:
            line.append("!", "bold red")
    return line


def bar(fraction: float, width: int, style: str) -> Text:
    """Returns a bar that is filled to that fraction of its width."""
    filled = round(max(0.0, min(1.0, fraction)) * width)
    return Text.assemble(("━" * filled, style), ("┄" * (width - filled), "dim"))


def boxed(title: str, lines: list[Text], width: int, height: int) -> list[Text]:
    """Returns the lines in a frame with a title, padded or cut so that the frame has that width and height."""
    label = plain(f" {title} ", "bold")
    label.truncate(max(0, width - 4), overflow="ellipsis")
    top = Text.assemble(("╭─", "dim"), label, ("─" * (width - 3 - label.cell_len) + "╮", "dim"))
    inner_height = height - 2
    body = lines[:inner_height] + [Text()] * (inner_height - len(lines))
    middle = [Text.assemble(("│", "dim"), fit(line, width - 2), ("│", "dim")) for line in body]
    return [top, *middle, Text("╰" + "─" * (width - 2) + "╯", "dim")]


def side_by_side(columns: list[list[Text]]) -> list[Text]:
    """Joins blocks of the same height from left to right."""
    return [Text().join(parts) for parts in zip(*columns, strict=True)]


def split_evenly(total: int, count: int) -> list[int]:
    """Splits a total into `count` whole parts that differ by at most one, the larger ones first."""
    part, remainder = divmod(total, count)
    return [part + 1 if index < remainder else part for index in range(count)]
