"""Shortens the names of a sweep's runs by what they share, and never by what tells them apart."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile

from rich.cells import cell_len

from orchestrator.core.formatting import printable

_WORD = re.compile(r"[^/_,\s]*[/_,\s]|[^/_,\s]+")
_FOLDER = re.compile(r"[^/]*/|[^/]+")
_HYPHENATED_PART = re.compile(r"[^-]*-|[^-]+")


def _count_shared_start(split: list[list[str]]) -> int:
    """Returns how many parts at the start are the same in every name."""
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*split, strict=False))))


def _without_shared_ends(names: list[str], pattern: re.Pattern[str]) -> list[str]:
    """Splits the names by a pattern, and drops the parts that all share at either end. Each keeps at least one."""
    split = [pattern.findall(name) for name in names]
    droppable = min(map(len, split)) - 1
    at_start = min(_count_shared_start(split), droppable)
    at_end = min(_count_shared_start([parts[::-1] for parts in split]), droppable - at_start)
    shortened = []
    for parts, name in zip(split, names, strict=True):
        middle = "".join(parts[at_start : len(parts) - at_end])
        shortened.append(middle.rstrip("/_, ") or name)
    return shortened


def _without_shared_words(names: list[str]) -> list[str]:
    """Replaces the words that every name has with an ellipsis."""
    split = [_WORD.findall(name) for name in names]
    counts = Counter(word for words in split for word in set(words))
    shared = {word for word, count in counts.items() if count == len(names) and count > 1}
    shortened = []
    for words in split:
        name = "".join("…" if word in shared else word for word in words)
        shortened.append(re.sub("…+", "…", name))
    return shortened


def _cut_in_the_middle(name: str, width: int) -> str:
    """Replaces the middle of a name with an ellipsis if it is wider than `width`."""
    if cell_len(name) <= width:
        return name
    middle = len(name) // 2
    head, tail = name[:middle], name[middle:]
    while (head or tail) and cell_len(head + tail) >= width:
        if len(head) >= len(tail):
            head = head[:-1]
        else:
            tail = tail[1:]
    return f"{head}…{tail}"


def short_names(runs: Iterable[str], width: int) -> dict[str, str]:
    """Returns a name for each run that fits in `width` cells, and is shortened no more than that needs."""
    runs = list(runs)
    names = list(map(printable, runs))
    shorteners: tuple[Callable[[list[str]], list[str]], ...] = (
        partial(_without_shared_ends, pattern=_FOLDER),
        partial(_without_shared_ends, pattern=_WORD),
        partial(_without_shared_ends, pattern=_HYPHENATED_PART),
        _without_shared_words,
    )
    for shorten in shorteners:
        if max(map(cell_len, names), default=0) <= width:
            break
        shorter = shorten(names)
        stay_distinct = len(set(shorter)) == len(set(names))
        if stay_distinct:
            names = shorter
    return {run: _cut_in_the_middle(name, width) for run, name in zip(runs, names, strict=True)}
