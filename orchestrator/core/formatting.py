"""Numbers, times and users' text, made fit to show."""

import math
import re
from datetime import UTC, datetime

MEGABYTE = 1_000_000
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_WEB_ADDRESS = re.compile(r"""((?:h\w{2,4}|s3|gs|[a-z+\d]*sql[a-z+\d]*):/+)(?:\S*@)?([\w.-]*)[^\s"']*""", re.IGNORECASE)
_LARGEST_DRAWN = 1e300


def timestamp(seconds: float | None = None) -> str:
    """ISO 8601 in UTC with milliseconds; now by default."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch_seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def storable(text: str) -> str:
    """File names need not be UTF-8, but SQLite text must be."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return _CONTROL.sub(" ", _ESCAPE_SEQUENCE.sub("", storable(text)))


def number(value: float | None) -> str:
    return "NaN" if value is None or math.isnan(value) else f"{value:.4g}"


def duration(seconds: float) -> str:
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
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{unit}"
    return f"{count:.0f}B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def metric_label(dataset: str, metric: str) -> str:
    return metric if dataset == "default" else f"{dataset}/{metric}"


def drawable(value: float) -> float:
    """Charts add to and multiply their limits, which must not overflow."""
    return max(-_LARGEST_DRAWN, min(value, _LARGEST_DRAWN)) if math.isfinite(value) else value


def without_addresses(text: str) -> str:
    """Cuts each web address down to its host: a webhook's secret is its password, its path or its query."""
    return _WEB_ADDRESS.sub(r"\1\2/…", text)


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None else f"{number(low)} to {number(high)}"
