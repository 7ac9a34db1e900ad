"""Decides when each run is scanned, and does all copying, away from the daemon's thread."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.copies.fetching import Fetched, fetch
from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.checkpoints.runs import (
    Run,
    Runs,
    find_runs,
    is_watched,
    nearest_existing,
    unmatched,
    unreadable_matches,
)
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.checkpoints.sources import stores
from orchestrator.checkpoints.watch.bucket_runs import BucketRuns
from orchestrator.checkpoints.watch.events import Scanned
from orchestrator.checkpoints.watch.file_events import FileEvents
from orchestrator.checkpoints.watch.watcher import RunWatcher
from orchestrator.config.schema import Config
from orchestrator.core.errors import describe
from orchestrator.core.paths import is_url

_ONCE_INCOMPLETE_SECONDS = 5.0
_CHANGING_SECONDS = 60.0
# Quiet runs share this budget of `stat` calls. A new file still shows at once, in its directory's time.
_QUIET_FILES_PER_SECOND = 100
_LONGEST_QUIET_SECONDS = 120.0
# A folder's event comes before its files do.
_SECOND_LOOK_SECONDS = 0.3
_LEAST_PAUSE_SECONDS = 0.02
_LISTING_SECONDS_PER_FILE = 1e-4
# A worker's report waits behind all unread messages. The pause is short, since a trainer does not wait for us.
_MOST_UNREAD = 4
_LONGEST_PAUSE_FOR_READING = 0.05


@dataclass(frozen=True)
class Discovered:
    runs: Runs
    unmatched: dict[str, str]
    # By job.
    notes: dict[str, list[str]]
    problem: str | None = None
    # False while some bucket has yet to answer.
    is_whole: bool = True
    # Why a bucket cannot be searched.
    unlisted: tuple[str, ...] = ()


@dataclass
class StoredCheckpoints:
    """What the database has of a run's present checkpoints."""

    candidates: dict[str, Candidate] = field(default_factory=dict)
    unrecognised: set[str] = field(default_factory=set)


class _Lanes(NamedTuple):
    live: ThreadPoolExecutor
    backlog: ThreadPoolExecutor
    due: ThreadPoolExecutor


@dataclass
class _Watched:
    watcher: RunWatcher
    due_at: float = -math.inf
    scanned_at: float = -math.inf
    busy: bool = False
    woken: bool = False
    # Its directory and its subfolders, and how they last looked.
    places: Sequence[Path] = ()
    look: Sequence[tuple[int, int] | None] = ()
    configured: object = None


def _is_still_its(directory: Path, config: Config, job: str) -> bool:
    return not sources.traits_of(directory).is_remote or is_watched(directory, config.jobs[job], config.base)


class Scanner:
    def __init__(
        self,
        config: Config,
        pins: Pins,
        known: dict[str, StoredCheckpoints],
        post: Callable[[Any], None],
        *,
        once: bool,
        unread: Callable[[], int],
    ) -> None:
        """`unread` tells how many of the messages that were posted still wait."""
        self._unread = unread
        self._config, self._pins, self._known, self._post, self._once = config, pins, known, post, once
        self._changed = threading.Condition()
        self._runs: dict[str, _Watched] = {}
        self._fetching: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._discovered = Discovered({}, {}, {})
        self._discover_at = -math.inf
        self._generation, self._new_jobs, self._closed = object(), True, False
        self._events = FileEvents(self._wake)
        self._bucket_runs = BucketRuns(self._look_for_runs)
        # A backlog of large files must not keep a live run's next checkpoint waiting, nor a bucket a local run.
        self._lanes = {
            is_remote: _Lanes(
                ThreadPoolExecutor(4, "live"), ThreadPoolExecutor(2, "backlog"), ThreadPoolExecutor(2, "due")
            )
            for is_remote in (False, True)
        }
        stores.giving_up.clear()
        self._thread = threading.Thread(target=self._schedule, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def configure(self, config: Config) -> None:
        """Also has every run look again at what it passed over."""
        with self._changed:
            self._config, self._generation, self._new_jobs = config, object(), True
            self._discover_at = -math.inf
            self._changed.notify()

    def forget(self, run: str) -> None:
        with self._changed:
            self._known.pop(run, None)
            self._drop(run)
            self._discover_at = -math.inf
            self._changed.notify()

    def _look_for_runs(self) -> None:
        with self._changed:
            self._discover_at = -math.inf
            self._changed.notify()

    def _lanes_for(self, directory: Path) -> _Lanes:
        return self._lanes[sources.traits_of(directory).is_remote]

    def _drop(self, name: str) -> None:
        if (run := self._runs.pop(name, None)) and not run.busy:
            run.watcher.close()

    def _wake(self, directories: set[Path]) -> None:
        with self._changed:
            for run in self._runs.values():
                if not directories.isdisjoint(run.places):
                    run.woken, run.due_at = True, -math.inf
            awaits_a_subfolder = any(
                run.woken and len(run.places) > 1 and None in run.look for run in self._runs.values()
            )
            if awaits_a_subfolder or directories - {place for run in self._runs.values() for place in run.places}:
                self._discover_at = min(self._discover_at, time.monotonic() + _LEAST_PAUSE_SECONDS)
            self._changed.notify()

    def _schedule(self) -> None:
        while not self._closed:
            if time.monotonic() >= self._discover_at:
                self._discover_at = math.inf if self._once else time.monotonic() + self._config.settings.scan_interval
                try:
                    self._discover()
                except Exception as error:
                    self._discovered = replace(self._discovered, problem=f"cannot look for runs: {describe(error)}")
                    self._post(self._discovered)
            with self._changed:
                now, next_at = time.monotonic(), self._discover_at
                for run in self._runs.values():
                    # A trainer that logs into a huge directory must not keep us listing it.
                    pause = max(_LEAST_PAUSE_SECONDS, run.watcher.entries * _LISTING_SECONDS_PER_FILE)
                    start_at = math.inf if run.busy else max(run.due_at, run.scanned_at + pause)
                    if start_at <= now and not self._closed:
                        self._begin(run)
                    else:
                        next_at = min(next_at, start_at)
                if not self._closed:
                    self._changed.wait(min(next_at - now, 60))

    def _discover(self) -> None:
        with self._changed:
            config, generation, at_start, self._new_jobs = (self._config, self._generation, self._new_jobs, False)
        was_partial = not self._discovered.is_whole
        urls = {pattern for job in config.jobs.values() for pattern in job.watch if is_url(pattern)}
        least_pause = math.inf if self._once else config.settings.scan_interval
        searches = {pattern: replace(self._bucket_runs.search(pattern, least_pause)) for pattern in urls}
        is_whole = all(search.has_answer for search in searches.values())
        runs = find_runs(config, lambda pattern: searches[pattern].folders)
        matched = {job for _, jobs in runs.values() for job in jobs}
        waiting = {job: unmatched(config, job) for job in config.jobs.keys() - matched if is_whole}
        # A directory that has gone stays a run of its jobs: its files must be seen to have gone.
        for name, (directory, jobs) in self._discovered.runs.items():
            if (
                name not in runs
                and not os.path.exists(directory)
                and (jobs := tuple(j for j in jobs if j in config.jobs and _is_still_its(directory, config, j)))
            ):
                runs[name] = Run(directory, jobs)
        notes = {job: unreadable_matches(config, job) for job in config.jobs}
        unlisted = {pattern: search.problem for pattern, search in searches.items() if search.problem}
        for name, job in config.jobs.items():
            notes[name] += [unlisted[pattern] for pattern in job.watch if pattern in unlisted]
        if (
            discovered := Discovered(runs, waiting, notes, None, is_whole, tuple(unlisted.values()))
        ) != self._discovered or at_start:
            self._discovered = discovered
            self._post(discovered)
        looks = {}
        places = {
            name: [directory, *(directory / folder for job in jobs for folder in config.jobs[job].subfolders)]
            for name, (directory, jobs) in runs.items()
        }
        parents = (
            nearest_existing(pattern, config.base)
            for job in config.jobs.values()
            for pattern in job.watch
            if pattern not in urls
        )
        for directory in (*(place for own in places.values() for place in own), *parents):
            with suppress(OSError):
                status = directory.stat()
                looks[directory] = status.st_ino, status.st_mtime_ns
        if not self._once:
            self._events.follow({directory: look[0] for directory, look in looks.items()})
        with self._changed:
            for name in self._runs.keys() - runs.keys():
                self._drop(name)
            self._runs = {
                name: self._runs.get(name) or self._new_run(name, runs[name][0], at_start or was_partial)
                for name in runs
            }
            for name, run in self._runs.items():
                run.places = places[name]
                if run.look != (look := [looks.get(place) for place in run.places]) or run.configured is not generation:
                    run.look, run.due_at = look, -math.inf

    def _new_run(self, name: str, directory: Path, at_start: bool) -> _Watched:
        known = self._known.pop(name, StoredCheckpoints())
        watcher = RunWatcher(
            run=name,
            directory=directory,
            pins=self._pins,
            emit=self._post,
            state_root=self._config.state.root,
            known=known.candidates,
            unrecognised=known.unrecognised,
            at_start=at_start,
        )
        return _Watched(watcher)

    def _begin(self, run: _Watched) -> None:
        config, watcher = self._config, run.watcher
        jobs = [config.jobs[job] for job in self._discovered.runs.get(watcher.run, (0, ()))[1] if job in config.jobs]
        if run.configured is not self._generation or jobs != watcher.jobs:
            run.configured = self._generation
            timeout = config.settings.incomplete_timeout
            watcher.reconsider(jobs, min(timeout, _ONCE_INCOMPLETE_SECONDS) if self._once else timeout)
        run.due_at = time.monotonic() + _SECOND_LOOK_SECONDS if run.woken else math.inf
        run.busy, run.woken = True, False
        self._lanes_for(watcher.directory).live.submit(self._advance, run, watcher.scan(), is_new=True)

    def _let_the_daemon_read(self) -> None:
        until = time.monotonic() + _LONGEST_PAUSE_FOR_READING
        while self._unread() > _MOST_UNREAD and time.monotonic() < until:
            time.sleep(_LONGEST_PAUSE_FOR_READING / 25)

    def _advance(self, run: _Watched, scan: Iterator[bool], *, is_new: bool = False) -> None:
        """One copy at a time, then to the back of the line, so that runs take turns."""
        self._let_the_daemon_read()
        try:
            live = next(scan, None)
            # A live run's first copy does not wait for every other run to be listed.
            live = next(scan, None) if live and is_new else live
        except Exception as error:
            live, run.watcher.is_unreadable = None, True
            self._post(Scanned(run.watcher.run, f"a scan that works ({describe(error)})", is_unreadable=True))
        with self._changed:
            if self._closed:
                return
            if live is not None:
                lanes = self._lanes_for(run.watcher.directory)
                (lanes.live if live else lanes.backlog).submit(self._advance, run, scan)
                return
            if self._runs.get(run.watcher.run) is not run:
                run.watcher.close()
            run.busy, run.scanned_at = False, time.monotonic()
            run.due_at = min(run.due_at, self._next_scan(run))
            self._changed.notify()

    def _next_scan(self, run: _Watched) -> float:
        due_at, interval = run.watcher.due_at, self._config.settings.scan_interval
        if self._once and due_at is None:
            return math.inf
        if (traits := sources.traits_of(run.watcher.directory)).longest_pause:
            interval = traits.pause_after(
                run.scanned_at - (run.watcher.last_change or run.watcher.quiet_since), interval
            )
        elif run.scanned_at - (run.watcher.last_change or -math.inf) > _CHANGING_SECONDS:
            # Runs that have not been scanned yet are taken to be like this one.
            files = sum(run.watcher.entries if o.watcher.first_scan else o.watcher.entries for o in self._runs.values())
            interval = max(interval, min(files / _QUIET_FILES_PER_SECOND, _LONGEST_QUIET_SECONDS))
        return min(run.scanned_at + interval, math.inf if due_at is None else due_at)

    def fetch(self, checkpoint: SavedCheckpoint, forced: bool) -> None:
        if not self._closed:
            lanes = self._lanes_for(checkpoint.directory)
            (lanes.due if forced else lanes.backlog).submit(lambda: self._post(self._fetch(checkpoint, forced)))

    def _fetch(self, checkpoint: SavedCheckpoint, forced: bool) -> Fetched:
        directory = self._discovered.runs.get(checkpoint.run, (checkpoint.directory,))[0]
        with self._changed:
            turn = self._fetching.setdefault(checkpoint.key, threading.Lock())
        # Its turn may come while it is being copied in the background.
        with turn:
            return fetch(self._pins, replace(checkpoint, directory=directory), forced=forced)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()
        self._events.close()
        stores.giving_up.set()
        for pool in (pool for lanes in self._lanes.values() for pool in lanes):
            pool.shutdown(cancel_futures=True)
