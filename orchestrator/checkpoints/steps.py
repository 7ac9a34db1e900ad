"""Which step a checkpoint belongs to."""

import re

from orchestrator.checkpoints.candidate import as_step

_SUFFIX = re.compile(r"(\.weights)?\.(h5|hdf5|keras|json)$", re.IGNORECASE)
_DECIMAL = re.compile(r"\d+\.\d+(e[-+]?\d+)?|(?<![\d.])\de-\d+", re.IGNORECASE)


def step_in_name(name: str) -> int | None:
    text = _DECIMAL.sub("#", _SUFFIX.sub("", name))
    for word in ("step", "epoch", "ckpt"):
        if match := re.search(rf"{word}s?[-_=.: ]*(\d+)", text, re.IGNORECASE):
            return as_step(int(match[1]))
    numbers = re.findall(r"\d+(?![^\W_])", text)
    return as_step(int(numbers[-1])) if numbers else None


def resolve_step(rule: str, name: str, stored: int | None) -> tuple[int | None, str]:
    """The step under a job's `step` key, and its source: `stored`, `name`, `regex` or `none`."""
    step, source = stored, "stored"
    if rule == "name":
        step, source = step_in_name(name), "name"
    elif rule == "auto":
        if not stored and (named := step_in_name(name)) not in (None, stored):
            step, source = named, "name"
    elif rule != "stored":
        match = re.search(rule, name)
        step, source = as_step(int(match[1])) if match and (match[1] or "").isdecimal() else None, "regex"
    return step, "none" if step is None else source
