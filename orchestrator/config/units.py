"""Durations and sizes as people type them."""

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
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return value
    if isinstance(value, str) and len(value) < _LONGEST_TEXT:
        # Three digits after a comma could be thousands, so that comma stays and is refused.
        text = re.sub(r",(?=\d{1,2}(?!\d))", ".", value.strip().lower())
        terms = re.findall(_TERM, text)
        if terms and not re.sub(_TERM, "", text):
            if len(terms) == 1 and not terms[0][1]:
                return float(terms[0][0])
            if all(unit in units for _, unit in terms):
                return sum(float(amount) * units[unit] for amount, unit in terms)
    raise ValueError(f"{value!r} is not {examples}")


def parse_duration(value: object) -> float:
    return float(_quantity(value, _SECONDS, 'a duration; write seconds, or "90s", "5m", "1h"'))


def parse_size(value: object) -> int:
    return round(_quantity(value, _BYTES, 'a size; write "512MB", "20GB" or "2GiB"'))
