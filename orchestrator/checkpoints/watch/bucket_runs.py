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
    """What is known of the folders that one pattern matches."""

    # The folders as they were last seen. A listing that fails takes none away.
    folders: list[Path] = field(default_factory=list)
    problem: str | None = None
    has_answer: bool = False
    changed_at: float = field(default_factory=time.monotonic)
    due_at: float = 0.0


class BucketRuns:
    """Keeps a search for each pattern, and calls `on_change` when the answer of one changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._searches: dict[str, Search] = {}

    def search(self, pattern: str, least_pause: float) -> Search:
        """Returns what is known of a pattern, without waiting. It starts another listing if one is due."""
        if not glob.has_magic(pattern):
            from orchestrator.checkpoints.sources.bucket_globs import note_spelling

            with suppress(OSError):  # The run's own scan says what is wrong.
                note_spelling(pattern)
            return Search([absolute(pattern)], has_answer=True)
        search = self._searches.setdefault(pattern, Search())
        if time.monotonic() >= search.due_at:
            search.due_at = float("inf")
            threading.Thread(target=self._update, args=[pattern, search, least_pause], daemon=True).start()
        return search

    def _update(self, pattern: str, search: Search, least_pause: float) -> None:
        """Lists the pattern's folders, stores the answer in `search`, and schedules the next listing."""
        from orchestrator.checkpoints.sources.bucket_globs import matching_folders

        problem = None
        try:
            folders = matching_folders(pattern)
        except OSError as error:
            folders = search.folders
            problem = f"{pattern} cannot be listed ({error})"
        now = time.monotonic()
        is_news = not search.has_answer or folders != search.folders or problem != search.problem
        search.folders = folders
        search.problem = problem
        search.has_answer = True
        if is_news:
            search.changed_at = now
        search.due_at = now + _SEARCHES.pause_after(now - search.changed_at, least_pause)
        if is_news:
            self._on_change()
