"""Formats numbers, times and users' text for display."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal

MEGABYTE = 1_000_000
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_WEB_ADDRESS = re.compile(r"""((?:h\w{2,4}|s3|gs|[a-z+\d]*sql[a-z+\d]*):/+)(?:\S*@)?([\w.-]*)[^\s"']*""", re.IGNORECASE)
_LARGEST_DRAWN = 1e300
# A number may be a decimal or have a negative exponent, but the parts of `1.2.10` are whole numbers.
_NUMBER_IN_A_NAME = re.compile(r"((?<![\d.])\d++(?:\.\d++)?(?:e-\d{1,2}(?!\d))?(?!\.\d)|\d+)")


def timestamp(seconds: float | None = None) -> str:
    """Formats a time, by default the present, as ISO 8601 in UTC with milliseconds."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch_seconds(stamp: str) -> float:
    """Parses a timestamp into seconds since the epoch."""
    return datetime.fromisoformat(stamp).timestamp()


def storable(text: str) -> str:
    """Escapes whatever is not valid UTF-8. File names need not be UTF-8, but SQLite's text must be."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def printable(text: str) -> str:
    """Returns the text as one line, without the escape sequences and control characters that steer a terminal."""
    return _CONTROL.sub(" ", _ESCAPE_SEQUENCE.sub("", storable(text)))


def number(value: float | None) -> str:
    """Formats a score with four significant digits. A missing one is shown as NaN."""
    return "NaN" if value is None or math.isnan(value) else f"{value:.4g}"


def duration(seconds: float) -> str:
    """Formats seconds in the units that suit them, as in "250ms", "3m05s" or "2d4h"."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}s".replace(".0s", "s")
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def size(count: float) -> str:
    """Formats a number of bytes in decimal units, as in "1.5GB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{unit}"
    return f"{count:.0f}B"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 run" or "2 runs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def natural_order(name: str) -> list[str | Decimal]:
    """Returns a key that sorts names by their numbers: `run2` before `run10`, and `lr3e-4` before `lr0.01`."""
    parts = _NUMBER_IN_A_NAME.split(name)
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]


def metric_label(dataset: str, metric: str) -> str:
    """Returns a metric's name with its set's name before it, unless that is the default set."""
    return metric if dataset == "default" else f"{dataset}/{metric}"


def drawable(value: float) -> float:
    """Clamps a finite value, so that a chart can add to and multiply its limits without overflow."""
    if not math.isfinite(value):
        return value
    return max(-_LARGEST_DRAWN, min(value, _LARGEST_DRAWN))


def without_addresses(text: str) -> str:
    """Cuts each web address down to its host: a webhook's secret is its password, its path or its query."""
    return _WEB_ADDRESS.sub(r"\1\2/…", text)


def interval(low: float | None, high: float | None) -> str:
    """Formats an interval as "low to high", or returns "" if there is none."""
    return "" if low is None else f"{number(low)} to {number(high)}"


def shortened(text: str, most: int = 400) -> str:
    """Returns a long text without its middle, since a prompt's question often stands at its end."""
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
