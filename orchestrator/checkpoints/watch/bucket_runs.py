"""Looks for runs in buckets, on threads of its own, since a server may not answer."""

import glob
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.checkpoints import sources
from orchestrator.core.paths import absolute

# New runs are looked for more often than a quiet run is scanned.
_SEARCHES = replace(sources.BUCKET, longest_pause=30.0)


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
        search.due_at = now + _SEARCHES.pause_after(now - search.changed_at, least_pause)
        if is_news:
            self._on_change()
