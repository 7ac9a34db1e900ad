"""Looks for runs in buckets, on threads of its own, since a server may not answer."""

import glob
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.core.paths import absolute

# The pause between two listings is this share of the time for which nothing has changed.
_SHARE_OF_THE_QUIET = 0.1
_LONGEST_PAUSE_FOR_A_RUN = 60.0
_LONGEST_PAUSE_FOR_NEW_RUNS = 30.0


def pause_after(quiet_seconds: float, least: float, most: float = _LONGEST_PAUSE_FOR_A_RUN) -> float:
    """Each listing costs money."""
    return max(least, min(quiet_seconds * _SHARE_OF_THE_QUIET, most))


@dataclass
class Search:
    # As last seen. A listing that fails takes none away.
    folders: list[Path] = field(default_factory=list)
    problem: str | None = None
    has_answer: bool = False
    changed_at: float = field(default_factory=time.monotonic)
    due_at: float = 0.0


class BucketRuns:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change, self._searches = on_change, dict[str, Search]()

    def search(self, pattern: str, least_pause: float) -> Search:
        """What is known now. It starts another look if one is due."""
        if not glob.has_magic(pattern):
            from orchestrator.checkpoints.sources.bucket_globs import note_spelling

            with suppress(OSError):  # The run's own scan says what is wrong.
                note_spelling(pattern)
            return Search([absolute(pattern)], has_answer=True)
        search = self._searches.setdefault(pattern, Search())
        if time.monotonic() >= search.due_at:
            search.due_at = float("inf")
            threading.Thread(target=self._look, args=[pattern, search, least_pause], daemon=True).start()
        return search

    def _look(self, pattern: str, search: Search, least_pause: float) -> None:
        from orchestrator.checkpoints.sources.bucket_globs import matching_folders

        try:
            folders, problem = matching_folders(pattern), None
        except OSError as error:
            folders, problem = search.folders, f"{pattern} cannot be listed ({error})"
        now, is_news = time.monotonic(), (folders, problem, True) != (search.folders, search.problem, search.has_answer)
        search.folders, search.problem, search.has_answer = folders, problem, True
        search.changed_at = now if is_news else search.changed_at
        search.due_at = now + pause_after(now - search.changed_at, least_pause, _LONGEST_PAUSE_FOR_NEW_RUNS)
        if is_news:
            self._on_change()
