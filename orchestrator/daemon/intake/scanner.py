"""Decides when each run is scanned, and does all copying, away from the daemon's thread."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from glob import has_magic
from itertools import chain
from os.path import dirname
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
# While the folders that hold the runs look the same, a search for runs is repeated only this often.
_WHOLE_SEARCH_SECONDS = 20.0
# A folder that has changed this lately may change again within the same tick of its clock.
_CLOCK_TICK_NS = 3 * 10**9
_LISTING_SECONDS_PER_FILE = 1e-4
# A worker's report waits behind all unread messages. The pause is short, since a trainer does not wait for us.
_MOST_UNREAD = 4
_LONGEST_PAUSE_FOR_READING = 0.05


@dataclass(frozen=True)
class Discovered:
    """What a search for runs has found."""

    runs: Runs
    # By job: what it waits for, if it has no run.
    unmatched: dict[str, str]
    # By job: the places that it watches and that cannot be read.
    notes: dict[str, list[str]]
    problem: str | None = None
    # This is False while some bucket has yet to answer.
    is_whole: bool = True
    # Why a bucket cannot be searched.
    unlisted: tuple[str, ...] = ()


@dataclass
class StoredCheckpoints:
    """What the database has of a run's present checkpoints."""

    candidates: dict[str, Candidate] = field(default_factory=dict)
    unrecognised: set[str] = field(default_factory=set)


class _Lanes(NamedTuple):
    """Thread pools for the scans of live runs, for backlogs, and for the copies whose turn has come."""

    live: ThreadPoolExecutor
    backlog: ThreadPoolExecutor
    due: ThreadPoolExecutor


@dataclass
class _WatchedRun:
    """A run's watcher, and what decides when it scans next."""

    watcher: RunWatcher
    due_at: float = -math.inf
    scanned_at: float = -math.inf
    busy: bool = False
    woken: bool = False
    # Its directory and its subfolders, and how they last looked.
    places: Sequence[Path] = ()
    look: Sequence[tuple[int, int] | None] = ()
    # The generation of the config that its watcher was last given.
    configured: object = None


def _still_belongs_to(directory: Path, config: Config, job: str) -> bool:
    """Returns whether a run that the search has not found stays the job's. In a bucket, the job must still watch it."""
    return not sources.traits_of(directory).is_remote or is_watched(directory, config.jobs[job], config.base)


def _look_at(directories: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """Returns the inode and the modification time of each directory that exists."""
    looks = {}
    for directory in directories:
        with suppress(OSError):
            status = directory.stat()
            looks[directory] = status.st_ino, status.st_mtime_ns
    return looks


class Scanner:
    """Searches for runs, schedules their scans and copies checkpoints. It posts what it finds to the daemon."""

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
        # This tells how many of the messages that were posted still wait.
        self._unread = unread
        self._config = config
        self._pins = pins
        self._known = known
        self._post = post
        self._once = once
        self._changed = threading.Condition()
        self._runs: dict[str, _WatchedRun] = {}
        self._fetching: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._discovered = Discovered({}, {}, {})
        self._discover_at = -math.inf
        self._searched_at = -math.inf
        # How the runs' folders and those above them looked at the last search, or None if that would miss a new run.
        self._looks: dict[Path, tuple[int, int]] | None = None
        self._generation = object()
        self._new_jobs = True
        self._closed = False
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
        """Takes an edited config, and has every run look again at what it passed over."""
        with self._changed:
            self._config = config
            self._generation = object()
            self._new_jobs = True
            self._discover_at = -math.inf
            self._changed.notify()

    def forget(self, run: str) -> None:
        """Drops what is known of a run, so that it counts as new if it is found again."""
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
        """Makes the runs in these directories due at once, after file events. Other directories call for a search."""
        with self._changed:
            runs = self._runs.values()
            for run in runs:
                if not directories.isdisjoint(run.places):
                    run.woken = True
                    run.due_at = -math.inf
            awaits_a_subfolder = any(run.woken and len(run.places) > 1 and None in run.look for run in runs)
            if awaits_a_subfolder or directories - {place for run in runs for place in run.places}:
                self._discover_at = min(self._discover_at, time.monotonic() + _LEAST_PAUSE_SECONDS)
            self._changed.notify()

    def _schedule(self) -> None:
        """Searches for runs and begins scans as they fall due, until the scanner is closed."""
        while not self._closed:
            if time.monotonic() >= self._discover_at:
                self._discover_at = math.inf if self._once else time.monotonic() + self._config.settings.scan_interval
                try:
                    self._discover()
                except Exception as error:
                    self._discovered = replace(self._discovered, problem=f"cannot look for runs: {describe(error)}")
                    self._post(self._discovered)
            with self._changed:
                now = time.monotonic()
                next_at = self._discover_at
                for run in self._runs.values():
                    # A trainer that logs into a huge directory must not keep us listing it.
                    pause = max(_LEAST_PAUSE_SECONDS, run.watcher.entries * _LISTING_SECONDS_PER_FILE)
                    start_at = math.inf if run.busy else max(run.due_at, run.scanned_at + pause)
                    if start_at <= now and not self._closed:
                        self._begin_scan(run)
                    else:
                        next_at = min(next_at, start_at)
                if not self._closed:
                    self._changed.wait(min(next_at - now, 60))

    def _discover(self) -> None:
        """Searches for runs, posts the outcome if it has changed, and watches the runs that it found."""
        with self._changed:
            config = self._config
            generation = self._generation
            at_start = self._new_jobs
            self._new_jobs = False
        if not at_start and self._looks_the_same():
            return
        self._searched_at = time.monotonic()
        was_partial = not self._discovered.is_whole
        discovered = self._search(config)
        if discovered != self._discovered or at_start:
            self._discovered = discovered
            self._post(discovered)
        self._watch(discovered.runs, config, generation, at_start=at_start or was_partial)

    def _looks_the_same(self) -> bool:
        """Returns whether a search would find what the last one did."""
        looks = self._looks
        if looks is None or time.monotonic() - self._searched_at > _WHOLE_SEARCH_SECONDS:
            return False
        return self._runs.keys() == self._discovered.runs.keys() and _look_at(looks) == looks

    def _search(self, config: Config) -> Discovered:
        """Finds the config's runs, on disks and in what the buckets have answered so far."""
        urls = {pattern for job in config.jobs.values() for pattern in job.watch if is_url(pattern)}
        least_pause = math.inf if self._once else config.settings.scan_interval
        # These are copies, since another thread updates the searches.
        searches = {url: replace(self._bucket_runs.search(url, least_pause)) for url in urls}
        is_whole = all(search.has_answer for search in searches.values())
        runs = find_runs(config, lambda pattern: searches[pattern].folders)
        matched = {job for run in runs.values() for job in run.jobs}
        waiting = {}
        if is_whole:
            waiting = {job: unmatched(config, job) for job in config.jobs.keys() - matched}
        runs |= self._vanished_runs(config, runs)
        notes = {job: unreadable_matches(config, job) for job in config.jobs}
        unlisted = {pattern: search.problem for pattern, search in searches.items() if search.problem}
        for name, job in config.jobs.items():
            notes[name] += [unlisted[pattern] for pattern in job.watch if pattern in unlisted]
        return Discovered(runs, waiting, notes, is_whole=is_whole, unlisted=tuple(unlisted.values()))

    def _vanished_runs(self, config: Config, found: Runs) -> Runs:
        """Returns the earlier runs whose directories are gone. They stay runs, so that scans see their files go."""
        vanished = {}
        for name, (directory, jobs) in self._discovered.runs.items():
            if name in found or os.path.exists(directory):
                continue
            remaining = tuple(job for job in jobs if job in config.jobs and _still_belongs_to(directory, config, job))
            if remaining:
                vanished[name] = Run(directory, remaining)
        return vanished

    def _watch(self, runs: Runs, config: Config, generation: object, *, at_start: bool) -> None:
        """Watches exactly these runs, and makes those due whose directories or config have changed."""
        places = {}
        for name, (directory, jobs) in runs.items():
            subfolders = [directory / folder for job in jobs for folder in config.jobs[job].subfolders]
            places[name] = [directory, *subfolders]
        patterns = [pattern for job in config.jobs.values() for pattern in job.watch if not is_url(pattern)]
        # New runs will appear in these.
        parents = [nearest_existing(pattern, config.base) for pattern in patterns]
        looks = _look_at(chain(*places.values(), parents))
        all_patterns = [pattern for job in config.jobs.values() for pattern in job.watch]
        are_shallow = all(
            not is_url(each) and not has_magic(dirname(each)) and "**" not in each for each in all_patterns
        )
        are_at_rest = all(modified < time.time_ns() - _CLOCK_TICK_NS for _, modified in looks.values())
        are_all_there = all(place in looks for place in chain(*places.values()))
        self._looks = looks if are_shallow and are_at_rest and are_all_there else None
        if not self._once:
            self._events.follow({directory: inode for directory, (inode, _) in looks.items()})
        with self._changed:
            for name in self._runs.keys() - runs.keys():
                self._drop(name)
            self._runs = {
                name: self._runs.get(name) or self._new_run(name, runs[name].directory, at_start) for name in runs
            }
            for name, run in self._runs.items():
                run.places = places[name]
                look = [looks.get(place) for place in run.places]
                if run.look != look or run.configured is not generation:
                    run.look = look
                    run.due_at = -math.inf

    def _new_run(self, name: str, directory: Path, at_start: bool) -> _WatchedRun:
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
        return _WatchedRun(watcher)

    def _begin_scan(self, run: _WatchedRun) -> None:
        """Begins a scan of the run, after giving its watcher any change in its jobs. The caller holds the lock."""
        config = self._config
        watcher = run.watcher
        discovered = self._discovered.runs.get(watcher.run)
        names = discovered.jobs if discovered else ()
        jobs = [config.jobs[name] for name in names if name in config.jobs]
        if run.configured is not self._generation or jobs != watcher.jobs:
            run.configured = self._generation
            timeout = config.settings.incomplete_timeout
            if self._once:
                timeout = min(timeout, _ONCE_INCOMPLETE_SECONDS)
            watcher.reconsider(jobs, timeout)
        run.due_at = time.monotonic() + _SECOND_LOOK_SECONDS if run.woken else math.inf
        run.busy = True
        run.woken = False
        self._lanes_for(watcher.directory).live.submit(self._advance_scan, run, watcher.scan(), is_new=True)

    def _let_the_daemon_read(self) -> None:
        """Pauses for a moment while the daemon's inbox has many unread messages."""
        until = time.monotonic() + _LONGEST_PAUSE_FOR_READING
        while self._unread() > _MOST_UNREAD and time.monotonic() < until:
            time.sleep(_LONGEST_PAUSE_FOR_READING / 25)

    def _advance_scan(self, run: _WatchedRun, scan: Iterator[bool], *, is_new: bool = False) -> None:
        """Runs a scan up to its next copy, and then sends it to the back of a lane, so that runs take turns."""
        self._let_the_daemon_read()
        try:
            is_live = next(scan, None)
            # A live run's first copy does not wait for every other run to be listed.
            if is_live and is_new:
                is_live = next(scan, None)
        except Exception as error:
            is_live = None
            run.watcher.is_unreadable = True
            self._post(Scanned(run.watcher.run, f"a scan that works ({describe(error)})", is_unreadable=True))
        with self._changed:
            if self._closed:
                return
            if is_live is not None:
                lanes = self._lanes_for(run.watcher.directory)
                lane = lanes.live if is_live else lanes.backlog
                lane.submit(self._advance_scan, run, scan)
                return
            if self._runs.get(run.watcher.run) is not run:
                run.watcher.close()
            run.busy = False
            run.scanned_at = time.monotonic()
            run.due_at = min(run.due_at, self._next_scan_at(run))
            self._changed.notify()

    def _next_scan_at(self, run: _WatchedRun) -> float:
        """Returns when the run is scanned next. One that has been quiet for long is scanned less often."""
        watcher = run.watcher
        due_at = watcher.due_at
        interval = self._config.settings.scan_interval
        if self._once and due_at is None:
            return math.inf
        traits = sources.traits_of(watcher.directory)
        if traits.longest_pause:
            quiet_seconds = run.scanned_at - (watcher.last_change or watcher.quiet_since)
            interval = traits.pause_after(quiet_seconds, interval)
        elif run.scanned_at - (watcher.last_change or -math.inf) > _CHANGING_SECONDS:
            # Runs that have not been scanned yet are taken to be like this one.
            watchers = (other.watcher for other in self._runs.values())
            files = sum(watcher.entries if other.first_scan else other.entries for other in watchers)
            interval = max(interval, min(files / _QUIET_FILES_PER_SECOND, _LONGEST_QUIET_SECONDS))
        next_at = run.scanned_at + interval
        return next_at if due_at is None else min(next_at, due_at)

    def fetch(self, checkpoint: SavedCheckpoint, forced: bool) -> None:
        """Pins the checkpoint in the background, and then posts a `Fetched`. A forced copy may pass the budget."""
        if not self._closed:
            lanes = self._lanes_for(checkpoint.directory)
            lane = lanes.due if forced else lanes.backlog
            lane.submit(lambda: self._post(self._fetch(checkpoint, forced)))

    def _fetch(self, checkpoint: SavedCheckpoint, forced: bool) -> Fetched:
        run = self._discovered.runs.get(checkpoint.run)
        directory = run.directory if run else checkpoint.directory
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
        for lanes in self._lanes.values():
            for pool in lanes:
                pool.shutdown(cancel_futures=True)
