"""Deals with waiting checkpoints that have no pin: it records those that are gone, and pins those that tell most."""

from dataclasses import dataclass

from orchestrator.checkpoints.copies import coverage
from orchestrator.checkpoints.copies.coverage import Survivor
from orchestrator.checkpoints.copies.fetching import Fetched, describe_loss
from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.checkpoints.watch.events import Listed, Scanned
from orchestrator.daemon.results.failures import Failures
from orchestrator.daemon.scheduling.curve import Point, by_order
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.queues import Fetcher
from orchestrator.daemon.scheduling.state import Pending, Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.tables import Cause
from orchestrator.store.write import queue


@dataclass
class _Cover:
    """Which of a track's checkpoints will survive the trainer's clean-up, and which will not."""

    survivors: list[Survivor]
    # These are oldest first, each with its place in the run.
    at_risk: list[tuple[Pending, float]]


@dataclass(kw_only=True)
class Losses:
    """Skips the queued checkpoints that are gone, and moves pins so that the survivors cover each run evenly."""

    db: Database
    planner: Planner
    pins: Pins
    failures: Failures
    fetch: Fetcher

    def __post_init__(self) -> None:
        # The runs in which an original or a pin has gone since their queues were last looked at.
        self._to_check: set[str] = set()
        # The names in each run that its last scan has left undecided, and that may yet come back.
        self._undecided: dict[str, frozenset[str]] = {}
        # Until a run has lost a checkpoint, its originals may all last, and deleting an only copy would be a waste.
        self._losing: set[str] = set()
        # The pin that is being made in the place of others.
        self._asked_for: str | None = None

    def listed(self, event: Listed) -> None:
        if event.changed or event.vanished or event.run not in self._undecided:
            self._to_check.add(event.run)

    def scanned(self, event: Scanned) -> None:
        self._undecided[event.run] = event.undecided_names
        self._skip_the_gone()
        self._move_a_pin(event.run)

    def fetched(self, event: Fetched) -> None:
        if event.gone:
            self._losing.add(event.checkpoint.run)
        self._skip_the_gone()
        if event.checkpoint.key == self._asked_for:
            self._asked_for = None
            if self.pins.take(event.checkpoint.key):
                self._move_a_pin(event.checkpoint.run)

    def _tracks_of(self, run: str) -> list[Track]:
        """Returns the run's tracks in which something waits."""
        tracks = (job.tracks.get(run) for job in self.planner.jobs.values())
        return [track for track in tracks if track and track.queue]

    def _skip_the_gone(self) -> None:
        """Closes the queued evaluations that have neither an original nor a pin."""
        self._to_check |= self.pins.pop_runs_with_evictions()
        for run in self._to_check - self.planner.arriving:
            undecided = self._undecided.get(run, frozenset())
            if not undecided:
                self._to_check.discard(run)
            for track in self._tracks_of(run):
                # With `every`, a loss makes the next checkpoint wanted, which may be gone too.
                while gone := self._gone_in(track, undecided):
                    self._losing.add(run)
                    self.failures.close_queued(gone, "skipped", describe_loss("deleted or overwritten"), Cause.GONE)

    def _gone_in(self, track: Track, undecided: frozenset[str]) -> list[Pending]:
        """Returns the queued evaluations that are lost. Those that the job's keys would skip anyway are no loss."""
        wanted = self.planner.likely_to_run(track)
        unpinned = [pending for pending in wanted if not self.pins.has(pending.key) and not pending.fetching]
        absent = queue.without_originals(self.db, track.id) if unpinned else set()
        return [each for each in unpinned if each.id in absent and each.checkpoint.name not in undecided]

    def _cover_of(self, track: Track) -> _Cover:
        scored = track.curve.around(track.queue[0].order, track.queue[-1].order)
        running = [Point(each.order, each.step) for each in self.planner.running_in(track)]
        checkpoints: list[Point | Pending] = [*scored, *running, *self.planner.likely_to_run(track)]
        checkpoints.sort(key=by_order)
        places = coverage.places_in_run([(each.step, each.order.modified) for each in checkpoints])
        cover = _Cover([], [])
        for each, place in zip(checkpoints, places, strict=True):
            if isinstance(each, Point):
                cover.survivors.append(Survivor(place, None))
            elif self.pins.has(each.key):
                may_go = self.pins.is_only_queued(each.key) and not self.planner.is_staged(each.key)
                cover.survivors.append(Survivor(place, each.key if may_go else None))
            elif not each.fetching:
                cover.at_risk.append((each, place))
        return cover

    def _move_a_pin(self, run: str) -> None:
        """Pins one more of a losing run's checkpoints, if it tells more than the pins that must make room for it."""
        tracks = self._tracks_of(run)
        if run not in self._losing or self._asked_for or not tracks:
            return
        track = max(tracks, key=lambda track: len(track.queue))
        cover = self._cover_of(track)
        if not cover.at_risk:
            return
        others = (other for other in self.planner.job_of(track).tracks.values() if other.queue and other is not track)
        other_runs = [self._cover_of(other).survivors for other in others]
        surviving = sorted(survivor.place for survivor in cover.survivors)
        # The gap that is left by the first pin to go is the least that a newcomer must be worth.
        _, least_gap = next(coverage.least_telling_first([cover.survivors, *other_runs]), (None, 0.0))
        for pending, place in cover.at_risk:
            worth = coverage.worth_of(place, surviving)
            lacking = self.pins.bytes_lacking(pending.checkpoint.candidate.size)
            if lacking > 0 and worth <= least_gap:
                continue
            if self._make_room(lacking, worth, [[*cover.survivors, Survivor(place, None)], *other_runs]):
                self._asked_for = pending.key
                self.fetch(pending.checkpoint, False)
                self._skip_the_gone()
                return

    def _make_room(self, lacking: int, worth: float, runs: list[list[Survivor]]) -> bool:
        """Deletes pins that are worth less than `worth`, if that frees the bytes. Returns whether there is room."""
        chosen = []
        for key, gap in coverage.least_telling_first(runs):
            if lacking <= 0 or gap >= worth:
                break
            chosen.append(key)
            lacking -= self.pins.size_of(key)
        if lacking <= 0:
            self.pins.evict(chosen)
        return lacking <= 0
