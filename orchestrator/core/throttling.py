"""Reads how long a server has asked us to wait."""

import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime


def retry_after(header: str | None) -> float | None:
    """Returns the seconds that a `Retry-After` header stands for. It holds either those or a date."""
    with suppress(ValueError):
        seconds = float(header or "")
        return max(0.0, seconds) if math.isfinite(seconds) else None
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header or "").timestamp() - time.time())
    return None
