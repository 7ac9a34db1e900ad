"""Decides when each run's logs are read, reads them on a thread of its own, and stores what is new."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.copies.space import Space
from orchestrator.checkpoints.logs.base import Bookmark
from orchestrator.checkpoints.logs.finding import LogPlaces
from orchestrator.checkpoints.logs.reading import RunNews, read_news
from orchestrator.checkpoints.runs import Runs
from orchestrator.checkpoints.watch.events import Scanned
from orchestrator.config.schema import Config
from orchestrator.core import limits
from orchestrator.core.errors import describe
from orchestrator.daemon.actions.background import Background
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import trainer_logs

_GATHER_SECONDS = 0.02
# A run's logs are read after each of its scans, but no more often than this.
_LEAST_PAUSE_SECONDS = 1.0
# Logs grow between scans too, so they are followed for this long after they were last seen to.
_FOLLOW_SECONDS = 60.0
_FOLLOW_PAUSE_SECONDS = 3.0
_PATIENCE_SECONDS = 1.0
_MOST_NOTES = 3


@dataclass(frozen=True)
class LogsRead:
    """Brings what is new in a run's logs, which the daemon's thread stores."""

    run: str
    news: RunNews


@dataclass(frozen=True, eq=False)
class _Request:
    run: str
    places: LogPlaces
    bookmarks: dict[str, Bookmark]
    rejected: set[str]


@dataclass
class _FollowedRun:
    """When a run's logs are read next."""

    checkpoint_folders: tuple[str, ...] = ()
    due_at: float = math.inf
    read_at: float = -math.inf
    grew_at: float = -math.inf
    is_being_read: bool = False
    rejected: set[str] = field(default_factory=set)


class TrainerLogs:
    """Follows the runs' logs. A run's next piece is read only once its last is stored, so the inbox stays short."""

    def __init__(
        self, db: Database, planner: Planner, space: Space, post: Callable[[LogsRead], None], *, once: bool
    ) -> None:
        self._db = db
        self._planner = planner
        self._space = space
        self._post = post
        self._once = once
        self._runs: dict[str, _FollowedRun] = {}
        # The folders that hold no run's logs but their own, and the runs that they were worked out from.
        self._foreign: frozenset[Path] = frozenset()
        self._known_runs: Runs | None = None
        self._is_closed = False
        # A bucket that hangs must not keep the logs on disks waiting.
        self._threads = {is_remote: Background[_Request](self._read, _GATHER_SECONDS) for is_remote in (False, True)}

    def _read(self, requests: set[_Request]) -> None:
        for request in requests:
            if self._is_closed:
                return
            try:
                news = read_news(request.places, request.bookmarks, request.rejected)
            except Exception as error:
                news = RunNews(problems={"": describe(error)})
            self._post(LogsRead(request.run, news))

    def scanned(self, event: Scanned, config: Config) -> None:
        run = self._runs.setdefault(event.run, _FollowedRun())
        run.checkpoint_folders = event.checkpoint_folders
        run.due_at = min(run.due_at, run.read_at + (0 if self._once else _LEAST_PAUSE_SECONDS))
        self._begin_if_due(event.run, config)

    def beat(self, config: Config) -> None:
        for name in self._runs.keys() - self._planner.runs.keys():
            del self._runs[name]
        for name in self._runs:
            self._begin_if_due(name, config)

    def _places_of(self, name: str, config: Config) -> LogPlaces | None:
        """Returns where to look for the run's logs, or None if none of its jobs wants them read."""
        runs = self._planner.runs
        directory, job_names = runs[name]
        keys = [config.jobs[job].trainer_logs for job in job_names if job in config.jobs]
        if all(key is False for key in keys):
            return None
        patterns = tuple(dict.fromkeys(pattern for key in keys for pattern in key or ()))
        others = (run for run in runs.values() if run.directory != directory)
        sibling = next((run.directory for run in others if set(run.jobs) & set(job_names)), None)
        if runs is not self._known_runs:
            self._known_runs = runs
            self._foreign = frozenset([config.state.root, *(run.directory for run in runs.values())])
        return LogPlaces(directory, self._runs[name].checkpoint_folders, self._foreign, patterns, config.base, sibling)

    def _begin_if_due(self, name: str, config: Config) -> None:
        run = self._runs[name]
        if run.is_being_read or time.monotonic() < run.due_at or name not in self._planner.runs:
            return
        run.due_at = math.inf
        if places := self._places_of(name, config):
            run.is_being_read = True
            request = _Request(name, places, trainer_logs.bookmarks(self._db, name), run.rejected)
            self._threads[sources.traits_of(places.directory).is_remote].add(request)

    def store(self, event: LogsRead, config: Config) -> list[str]:
        """Stores what was read, goes on reading if there is more, and returns the notes on the run's logs."""
        news = event.news
        notes = [
            f"{event.run}/{source} cannot be read as a log: {problem}" for source, problem in news.problems.items()
        ]
        has_room = not news.logs or self._space.spare > 0
        if not has_room:
            notes.insert(0, f"the logs of {event.run} are read once the disk has room for them")
        elif news.logs:
            trainer_logs.add_news(self._db, event.run, news.logs, news.replaced)
        if trainer_logs.has_most_curves(self._db, event.run):
            notes.append(f"only the first {limits.LOGGED_CURVES_PER_RUN} names in the logs of {event.run} are stored")
        if run := self._runs.get(event.run):
            run.is_being_read = False
            run.rejected = news.rejected
            run.read_at = time.monotonic()
            if news.logs:
                run.grew_at = run.read_at
            if news.has_more and has_room:
                run.due_at = -math.inf
            elif run.read_at - run.grew_at < _FOLLOW_SECONDS and not self._once:
                run.due_at = min(run.due_at, run.read_at + _FOLLOW_PAUSE_SECONDS)
            self._begin_if_due(event.run, config)
        return notes[:_MOST_NOTES]

    @property
    def is_reading(self) -> bool:
        return any(run.is_being_read for run in self._runs.values())

    def close(self) -> None:
        """Stops reading. The next start goes on from the bookmarks."""
        self._is_closed = True
        for thread in self._threads.values():
            thread.close(_PATIENCE_SECONDS)
