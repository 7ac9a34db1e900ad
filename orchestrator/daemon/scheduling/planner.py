"""Decides what to evaluate next. It has no clock, files or database of its own, so it is tested without them."""

import math
from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Protocol

from orchestrator.checkpoints.copies.pins import PinHolder, Use
from orchestrator.checkpoints.runs import Runs
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.jobs import Job
from orchestrator.config.ranking import Ranking, by_first_metric
from orchestrator.config.versions import Version
from orchestrator.daemon.scheduling import policy, turns
from orchestrator.daemon.scheduling.curve import Curve, Point, merit_of
from orchestrator.daemon.scheduling.policy import Skip
from orchestrator.daemon.scheduling.retries import Fate, Verdict
from orchestrator.daemon.scheduling.state import Aim, JobState, Pending, Track
from orchestrator.protocol.messages import Failure, Fault, Result
from orchestrator.protocol.task import Settled
from orchestrator.store.read.jobs import JobRecord

# Quick jobs take strict turns; one that is slower than this gets its share in time, not in turns.
_LEAST_CHARGE_SECONDS = 0.25
# With more jobs than can stay loaded, short turns would load one at every evaluation.
_LONG_TURN_EVALUATIONS = 20
_LONG_TURN_SECONDS = 300.0
# How long an evaluation stands aside, for want of room or to let another be tried.
_ASIDE_SECONDS = 2.0
# A scan brings a backlog oldest first, so its newest is worth waiting for, but not for longer than this.
_GATHERING_SECONDS = 5.0
# More could not arrive in that time.
_MOST_TO_GATHER = 1000

# Reads the points of a track's stored results, with their merits under that ranking.
StoredPoints = Callable[[Track, Ranking | None], Iterable[Point]]


class Holds(Protocol):
    """The part of `Pins` that the planner needs."""

    def hold(self, key: str, holder: PinHolder) -> None: ...

    def let_go(self, key: str, holder: PinHolder) -> None: ...


@dataclass(frozen=True)
class Start:
    """The decision to start an evaluation, whose checkpoint is pinned."""

    pending: Pending


@dataclass(frozen=True)
class Fetch:
    """The decision to pin an evaluation's checkpoint, since its turn has come."""

    pending: Pending


class Planner:
    """Holds the jobs, tracks and queues, and chooses the next step.

    Its attributes are for reading. Its methods are the only way to change them, or the records in them.
    """

    def __init__(self, pins: Holds, stored_points: StoredPoints, *, retry_held_jobs: bool = True) -> None:
        self.jobs: dict[str, JobState] = {}
        self.runs: Runs = {}
        self.tracks: dict[int, Track] = {}
        self.running: dict[int, Pending] = {}
        # Runs whose scan has more to bring, so their newest checkpoint is not known yet.
        self.arriving: set[str] = set()
        # For those of them that have brought something: until when their backlogs wait for the rest.
        self._gathering_until: dict[str, float] = {}
        # The evaluations that have failed since this daemon started.
        self.failures: set[int] = set()
        self._pins = pins
        self._stored_points = stored_points
        self._retry_held_jobs = retry_held_jobs
        # The evaluations whose checkpoints are copied because their turn has come.
        self._staged: set[Pending] = set()
        # While the queues are rebuilt, this has what was in them, so that each evaluation keeps its history.
        self._earlier: dict[int, Pending] = {}
        # The evaluations whose results have come, and are not stored yet.
        self._unstored: set[Pending] = set()
        self._service_now = 0.0

    def job_of(self, track: Track) -> JobState:
        return self.jobs[track.job]

    def track_of(self, pending: Pending) -> Track:
        return self.tracks[pending.track_id]

    def queued(self, job: str | None = None) -> list[Pending]:
        """Returns the queued evaluations of one job, or by default of all jobs."""
        return [queued for track in self.tracks.values() if job in (None, track.job) for queued in track.queue]

    @property
    def is_busy(self) -> bool:
        return bool(self.running) or any(track.queue for track in self.tracks.values())

    # Jobs and runs.

    def configure(self, configs: Mapping[str, Job], versions: Mapping[str, Version]) -> None:
        """Replaces the jobs, and clears the holds and back-offs of edited ones. The queues must be rebuilt next."""
        earlier = self.jobs
        self.jobs = {}
        for name, config in configs.items():
            job = self.jobs[name] = earlier.get(name) or JobState(config, versions[name])
            if (job.config, job.version.id) != (config, versions[name].id):
                job.held = None
                job.held_until = -math.inf
                job.holds = 0
                for pending in self.queued(name):
                    pending.crashes = 0
                    pending.not_before = -math.inf
            job.config = config
            job.version = versions[name]

    def note_edit(self, name: str, now: float) -> None:
        self.jobs[name].edited_at = now

    def load_job(self, name: str, record: JobRecord, ranking: Ranking | None) -> None:
        """Takes over what the database has stored of the job."""
        job = self.jobs[name]
        job.ranking = ranking
        job.paused = record.paused
        job.settled = record.settled
        job.inherited = record.inherited
        job.examples = record.examples
        job.wrote = record.wrote
        job.no_room_until = -math.inf

    def set_being_rechecked(self, name: str, is_so: bool) -> None:
        self.jobs[name].is_being_rechecked = is_so

    def note_written(self, name: str, count: int) -> None:
        """Notes how many bytes one of the job's evaluations takes on the disk."""
        self.jobs[name].wrote = count

    def wait_for_room(self, name: str, why: str, now: float) -> None:
        """Sets the job aside for a moment, because the disk has no room for it."""
        self.jobs[name].lacks_room = why
        self.jobs[name].no_room_until = now + _ASIDE_SECONDS

    def release(self, name: str, until: float) -> None:
        """Lets the job's checkpoints run that were seen up to that time, as at a tick."""
        self.jobs[name].released_until = until

    def try_now(self, name: str) -> None:
        """Ends a held job's wait for its next trial."""
        self.jobs[name].held_until = -math.inf

    def set_runs(self, runs: Runs) -> None:
        self.runs = runs
        self.arriving &= runs.keys()

    def scan_began(self, run: str) -> None:
        self.arriving.add(run)

    def scan_brought_one(self, run: str, began_at: float, scan_size: int) -> None:
        """Notes that a scan has brought a checkpoint, and may bring newer ones."""
        if 1 < scan_size <= _MOST_TO_GATHER:
            self._gathering_until[run] = began_at + _GATHERING_SECONDS

    def scan_ended(self, run: str) -> None:
        self.arriving.discard(run)
        self._gathering_until.pop(run, None)

    # Tracks and their queues.

    @contextmanager
    def rebuilding(self, *, keep_enrolment: bool) -> Iterator[set[int]]:
        """Empties the tracks for the caller to add again, and yields the ids of what was queued."""
        tracks = self.tracks
        self._earlier = {pending.id: pending for pending in self.queued()}
        self.stop_repeating()
        self.tracks = {}
        for job in self.jobs.values():
            job.tracks = {}
        yield set(self._earlier)
        for pending in self._earlier.values():
            self._pins.let_go(pending.key, PinHolder(Use.QUEUED, pending.id, tracks[pending.track_id].job))
        self._earlier = {}
        for track in self.tracks.values():
            if old := tracks.get(track.id):
                track.last_turns = old.last_turns
                track.enrolled = old.enrolled and keep_enrolment

    def add_track(self, track: Track, newest_done: Pending | None = None) -> None:
        self.tracks[track.id] = self.job_of(track).tracks[track.run] = track
        track.curve = Curve(partial(self._read_points, track))
        if newest_done:
            track.newest = Point(newest_done.order, newest_done.step)
            self._repeat_from(track, newest_done.key)

    def _read_points(self, track: Track) -> Iterable[Point]:
        return self._stored_points(track, self.job_of(track).ranking) if track.done else ()

    def enrol(self, track: Track) -> None:
        """Notes that the track has a row for each checkpoint of its run."""
        track.enrolled = True

    def enqueue(self, pending: Pending) -> None:
        """Puts the evaluation in its place in its track's queue, and holds its pin."""
        if known := self._earlier.get(pending.id):
            known.step = pending.step
            known.order = pending.order
            known.requested = pending.requested
            pending = known
        insort(self.track_of(pending).queue, pending, key=lambda queued: queued.order)
        self._pins.hold(pending.key, PinHolder(Use.QUEUED, pending.id, self.track_of(pending).job))

    def remove(self, pending: Pending) -> None:
        """Takes the evaluation out of its queue, and releases the queue's hold on its pin."""
        self.track_of(pending).queue.remove(pending)
        self._staged.discard(pending)
        self._pins.let_go(pending.key, PinHolder(Use.QUEUED, pending.id, self.track_of(pending).job))

    def seen_again(self, checkpoint: SavedCheckpoint, tracks: list[Track]) -> None:
        """Updates the queued evaluations of a checkpoint whose files were touched, so that those files are copied."""
        key = checkpoint.key
        for track in tracks:
            for pending in track.queue:
                if pending.key == key:
                    pending.checkpoint = checkpoint

    def note_failures(self, evaluation_ids: Iterable[int]) -> None:
        self.failures.update(evaluation_ids)

    # Repeats.

    def _repeat_from(self, track: Track, key: str | None) -> None:
        """Holds that pin for the track's repeats, if its job repeats, and releases the one before."""
        earlier = track.repeat_key
        holder = PinHolder(Use.REPEAT, track.id)
        track.repeat_key = key if key and self.job_of(track).config.repeat else None
        if track.repeat_key:
            self._pins.hold(track.repeat_key, holder)
        if earlier:
            self._pins.let_go(earlier, holder)

    def stop_repeating(self) -> None:
        """Releases every pin that is held for repeats."""
        for track in self.tracks.values():
            self._repeat_from(track, None)

    def tracks_to_repeat(self, name: str) -> list[Track]:
        """Returns the job's idle tracks that may score their newest checkpoint again."""
        job = self.jobs[name]
        if not job.config.repeat or job.paused or job.held:
            return []
        return [
            track
            for track in job.tracks.values()
            if track.enrolled and not track.queue and not self.running_in(track) and not self.is_finished(track)
        ]

    def has_bounded_repeats_to_come(self, is_pinned: Callable[[str], bool]) -> bool:
        """Returns whether some track will go on repeating until it reaches its `max_evaluations`."""
        bounded = (track for track in self._active_tracks() if self.job_of(track).config.max_evaluations)
        repeating = (track for track in bounded if track.repeat_key and is_pinned(track.repeat_key))
        return any(not track.failed_last and not self.is_finished(track) for track in repeating)

    # From the queue to a worker, and back.

    def _active_tracks(self) -> Iterator[Track]:
        """Yields the tracks of the jobs that are neither paused nor held."""
        for job in self.jobs.values():
            if not job.paused and not job.held:
                yield from job.tracks.values()

    def runnable_jobs(self, run: str | None) -> set[str]:
        """Returns the jobs that are neither paused nor held. For a known run, it returns only those that watch it.

        Other threads call this.
        """
        able = {name for name, job in list(self.jobs.items()) if not job.paused and not job.held}
        watched = self.runs.get(run) if run else None
        return able.intersection(watched.jobs) if watched else able

    def is_staged(self, key: str) -> bool:
        """Returns whether the checkpoint is copied because its turn has come."""
        return any(pending.key == key for pending in self._staged)

    def is_due_soon(self, key: str) -> bool:
        """Returns whether the checkpoint is about to be evaluated by a job that can run."""
        if self.is_staged(key):
            return True
        for job in self.jobs.values():
            if not job.paused and not job.held:
                choice = next(self._choices(job, math.inf), None)
                if isinstance(choice, Pending) and choice.key == key:
                    return True
        return False

    def stage(self, pending: Pending) -> None:
        """Notes that the evaluation's checkpoint is being copied for its turn."""
        pending.fetching = True
        self._staged.add(pending)

    def fetch_ended(self, key: str, no_room: str | None, now: float) -> list[Pending]:
        """Notes that a copy has ended, and returns the evaluations that wait for that checkpoint."""
        waiting = [pending for pending in self.queued() if pending.key == key]
        for pending in waiting:
            pending.fetching = False
            pending.lacks_room = self.track_of(pending).lacks_room = no_room
            if no_room:
                pending.not_before = now + _ASIDE_SECONDS
        return waiting

    def start(self, pending: Pending) -> None:
        """Moves the evaluation from its queue to the running ones, and charges its job for a turn."""
        self._pins.hold(pending.key, PinHolder(Use.RUNNING, pending.id))
        self.remove(pending)
        self.running[pending.id] = pending
        pending.attempts += 1
        track = self.track_of(pending)
        job = self.job_of(track)
        job.lacks_room = None
        track.lacks_room = None
        turns.take_turn(job, track, pending.aim)
        # A job that was idle has saved up nothing.
        self._service_now = max(self._service_now, job.service)
        job.service = self._service_now + _LEAST_CHARGE_SECONDS

    def give_long_turn(self, pending: Pending) -> None:
        """Lets the evaluation's job run several in a row, so that having loaded it again is worth while."""
        if track := self.tracks.get(pending.track_id):
            job = self.job_of(track)
            job.turn_evaluations = _LONG_TURN_EVALUATIONS
            job.turn_seconds = _LONG_TURN_SECONDS

    def abandon(self, pending: Pending) -> None:
        """Marks a running evaluation so that its outcome is ignored."""
        pending.abandoned = True

    def finish(self, pending: Pending, result: Result | None, seconds: float) -> None:
        """Notes that an evaluation has ended, with or without a result.

        Its pin is held until `let_go`, since a copy of it may yet be kept.
        """
        del self.running[pending.id]
        # Its end may make room for others.
        for other in self.jobs.values():
            other.lacks_room = None
            other.no_room_until = -math.inf
        if pending.abandoned:
            return
        track = self.track_of(pending)
        job = self.job_of(track)
        job.service += max(0.0, seconds - _LEAST_CHARGE_SECONDS)
        job.turn_seconds -= seconds
        goes_on = result is not None and job.turn_seconds > 0 and any(each.queue for each in job.tracks.values())
        job.turn_evaluations = max(0, job.turn_evaluations - 1) if goes_on else 0
        track.failed_last = result is None
        if result is not None:
            self._unstored.add(pending)
            self._note_result(job, track, pending, result)

    def note_stored(self, pending: Pending) -> None:
        self._unstored.discard(pending)

    def _note_result(self, job: JobState, track: Track, pending: Pending, result: Result) -> None:
        """Ends any hold on the job, and updates the job and the track with what the result shows."""
        job.held = None
        job.holds = 0
        job.successes += 1
        if pending.is_recheck:
            return
        if result.settled:
            job.settled = result.settled
            job.inherited = Settled()
        if not pending.repeat:
            job.examples = result.examples
        if pending.completes:
            return
        track.done += 1
        point = Point(pending.order, pending.step)
        if not pending.repeat:
            job.ranking = job.ranking or by_first_metric(result.scores)
            value = result.scores.get((job.ranking.dataset, job.ranking.metric)) if job.ranking else None
            track.curve.add(point._replace(merit=merit_of(value, job.ranking)))
        if track.newest is None or point.order > track.newest.order:
            track.newest = point
            self._repeat_from(track, pending.key)

    def let_go(self, pending: Pending) -> None:
        """Releases the pin of an evaluation whose outcome is stored, and its track's curve if nothing waits."""
        self.note_stored(pending)
        self._pins.let_go(pending.key, PinHolder(Use.RUNNING, pending.id))
        track = self.tracks.get(pending.track_id)
        if track and not track.queue:
            track.curve.forget()
        # Its pin's room may now serve those that had none.
        for other in self.tracks.values():
            if other.lacks_room:
                other.lacks_room = None
                for waiting in (queued for queued in other.queue if queued.lacks_room):
                    waiting.lacks_room = None
                    waiting.not_before = -math.inf

    def apply_verdict(self, pending: Pending, failure: Failure, verdict: Verdict, now: float) -> None:
        """Counts a finished evaluation's failure, and queues it again unless it has failed for good."""
        job = self.job_of(self.track_of(pending))
        if not verdict.counts_as_attempt:
            pending.attempts -= 1
        if failure.fault is Fault.STALE:
            pending.stale_tries += 1
        if verdict.fate is Fate.RETRY:
            pending.crashes += 1
        if failure.fault is Fault.JOB and not failure.in_setup:
            pending.blamed_job_at = job.successes
            if verdict.fate is Fate.REQUEUE:
                job.holds += 1
        if verdict.fate is Fate.FAIL:
            job.held = None
            return
        pending.not_before = now + verdict.delay
        if verdict.fate is Fate.HOLD:
            job.held = failure.reason
            job.holds += 1
            job.held_until = pending.not_before if self._retry_held_jobs else math.inf
            # If this checkpoint may be to blame, the next trial goes to another.
            pending.not_before = -math.inf if failure.in_setup else pending.not_before + _ASIDE_SECONDS
        self.enqueue(pending)

    # What to do next.

    def running_in(self, track: Track) -> list[Pending]:
        """Returns the track's running evaluations, without those that were abandoned."""
        return [pending for pending in self.running.values() if pending.track_id == track.id and not pending.abandoned]

    def open_in(self, track: Track) -> list[Pending]:
        """Returns the track's evaluations that are queued or running, or whose results are not stored yet."""
        unstored = (pending for pending in self._unstored if pending.track_id == track.id)
        return [*track.queue, *self.running_in(track), *unstored]

    def is_finished(self, track: Track) -> bool:
        """Returns whether the track has reached its job's `max_evaluations`."""
        return policy.scores_left(self.job_of(track).config, track) <= 0

    def next_step(
        self, now: float, capacity: int, is_pinned: Callable[[str], bool], *, may_fetch: bool = True
    ) -> Start | Fetch | Skip | None:
        """Returns what to do next, or None if nothing can be done yet.

        A job that has a long turn comes first, and then the one that has had the least time.
        """
        if len(self.running) >= capacity:
            return None
        # Copies made past the budget are bounded by what the workers can take next.
        self._staged = {pending for pending in self._staged if self._is_next_in_line(pending, now)}
        for job in sorted(self.jobs.values(), key=lambda job: (not self._has_long_turn(job), job.service)):
            if not self._may_run(job, now):
                continue
            for choice in self._choices(job, now):
                if isinstance(choice, Skip):
                    return choice
                if choice.fetching:
                    continue
                if is_pinned(choice.key):
                    return Start(choice)
                staged_alike = sum(other.is_remote == choice.is_remote for other in self._staged - {choice})
                if may_fetch and staged_alike < capacity:
                    return Fetch(choice)
        return None

    def _choices(self, job: JobState, now: float) -> Iterator[Pending | Skip]:
        """Yields one choice from each of the job's tracks, the most wanted first. A track may first have to skip."""
        tracks = [track for track in job.tracks.values() if track.queue]
        if not tracks:
            return
        gathering = {track for track in tracks if now < self._gathering_until.get(track.run, -math.inf)}
        passed = set(gathering)
        # A first look at each run comes before any backlog.
        awaits_a_first_score = any(not track.done for track in gathering)
        for aim, track in turns.turns_on_offer(job, tracks):
            if len(passed) == len(tracks) or (awaits_a_first_score and aim not in (Aim.NEWEST, Aim.OLDEST)):
                return
            if track in passed:
                continue
            eligible = self._eligible(track, now)
            if isinstance(eligible, Skip):
                yield eligible
            elif not eligible:
                passed.add(track)
            elif choice := self._choose(aim, track, eligible):
                passed.add(track)
                yield choice

    def _choose(self, aim: Aim, track: Track, eligible: list[Pending]) -> Pending | None:
        """Returns the track's evaluation for that aim. One whose checkpoint is copied for its turn stays the choice."""
        for pending in self._staged:
            if pending in eligible:
                return pending
        choice = turns.choose(aim, track, eligible, self.running_in(track))
        if choice:
            choice.aim = aim
        return choice

    def _is_running(self, job: JobState) -> bool:
        return any(self.running_in(track) for track in job.tracks.values())

    def _has_long_turn(self, job: JobState) -> bool:
        """Returns whether the job runs next out of turn. That holds only for the worker that has it loaded."""
        return job.turn_evaluations > 0 and not self._is_running(job)

    def _is_next_in_line(self, pending: Pending, now: float) -> bool:
        """Returns whether a staged evaluation is still the one that its track would start next."""
        track = self.tracks.get(pending.track_id)
        if track is None or pending not in track.queue or not self._may_run(self.jobs[track.job], now):
            return False
        if pending.fetching:
            return True
        eligible = self._eligible(track, now)
        return not isinstance(eligible, Skip) and pending in eligible

    def _may_run(self, job: JobState, now: float) -> bool:
        # A held job gets one trial at a time.
        on_trial = job.held and self._is_running(job)
        return not job.paused and now >= max(job.held_until, job.no_room_until) and not on_trial

    def _eligible(self, track: Track, now: float) -> list[Pending] | Skip:
        """Returns the track's evaluations that may start now, or those that its job's policy skips first."""
        eligible = policy.eligible(
            self.job_of(track),
            track,
            self.running_in(track),
            now,
            is_arriving=track.run in self.arriving,
            is_downloading=any(pending.is_remote and pending.track_id == track.id for pending in self._staged),
        )
        if isinstance(eligible, Skip):
            return eligible
        # An attempt that was abandoned may still run under the same id.
        return [pending for pending in eligible if pending.id not in self.running]

    def worth_a_download(self, pendings: list[Pending]) -> list[Pending]:
        """Returns the evaluations whose checkpoints are worth copying before their turn.

        Those on a disk always are. Those in a bucket are, unless they are likely to be skipped.
        """
        tracks = {pending.track_id for pending in pendings if pending.is_remote}
        likely = {each.id for track_id in tracks for each in self.likely_to_run(self.tracks[track_id])}
        return [pending for pending in pendings if not pending.is_remote or pending.id in likely]

    def likely_to_run(self, track: Track) -> list[Pending]:
        """Returns the track's queued evaluations that its job's policy will probably not skip, oldest first."""
        return policy.likely_to_run(self.job_of(track).config, track, self.running_in(track))

    def has_work(self) -> bool:
        """Returns whether anything runs, or would in time without someone's help. Endless repeats do not count."""

        def counts(pending: Pending) -> bool:
            track = self.tracks.get(pending.track_id)
            if track and self.job_of(track).is_being_rechecked:
                return pending.is_recheck
            return not pending.repeat or (track is not None and bool(self.job_of(track).config.max_evaluations))

        def hopeful(track: Track) -> list[Pending]:
            # Those that are to be skipped wait for those that are picked, and so lack room too.
            return self.likely_to_run(track) if track.lacks_room else track.queue

        tracks = (track for track in self._active_tracks() if not self.job_of(track).lacks_room)
        waiting = (pending for track in tracks for pending in hopeful(track) if not pending.lacks_room)
        being_copied = (pending for pending in self._staged if pending.fetching and not pending.lacks_room)
        return any(map(counts, chain(self.running.values(), being_copied, waiting)))
