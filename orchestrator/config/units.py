"""Parses durations and sizes as people type them."""

import math
import re

_SECONDS = {
    name: scale
    for names, scale in (
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024), ("i", 1024))
}
_TERM = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*"
_LONGEST_TEXT = 40


def _quantity(value: object, units: dict[str, float] | dict[str, int], examples: str) -> float:
    """Parses a number, or a sum of terms with units such as "1h 30m". Raises ValueError for anything else."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return value
    if isinstance(value, str) and len(value) < _LONGEST_TEXT:
        # Three digits after a comma could be thousands, so that comma stays and is refused.
        text = re.sub(r",(?=\d{1,2}(?!\d))", ".", value.strip().lower())
        terms = re.findall(_TERM, text)
        if terms and not re.sub(_TERM, "", text):
            first_amount, first_unit = terms[0]
            if len(terms) == 1 and not first_unit:
                return float(first_amount)
            if all(unit in units for _, unit in terms):
                return sum(float(amount) * units[unit] for amount, unit in terms)
    raise ValueError(f"{value!r} is not {examples}")


def parse_duration(value: object) -> float:
    """Returns the seconds that a number or a text such as "5m" stands for."""
    return float(_quantity(value, _SECONDS, 'a duration; write seconds, or "90s", "5m", "1h"'))


def parse_size(value: object) -> int:
    """Returns the bytes that a number or a text such as "20GB" stands for."""
    return round(_quantity(value, _BYTES, 'a size; write "512MB", "20GB" or "2GiB"'))
