"""Keeps the best checkpoints of each run as copies that outlive the trainer's clean-up.

The copy is made before the transaction that records it, and a displaced one is deleted after. So a
crash can leave a copy without a row, which the next daemon deletes.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from orchestrator.checkpoints.copies.pins import Holder, Pins, Use
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.goals import Goal
from orchestrator.config.metric_names import Mode
from orchestrator.core.files import drafts, own_files, state_files
from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.queues import Fetcher
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import evaluations, leaderboard
from orchestrator.store.read.evaluations import Scores
from orchestrator.store.write import best, checkpoints
from orchestrator.store.write.best import Contender, Place

# A first that gave way is copied again once there is room for it this many times, so that it does not come and go.
_AMPLE = 3


@dataclass(kw_only=True)
class Ranking:
    """One change to a track's kept copies: `record` in the transaction, `publish` after it."""

    db: Database
    state: StateDir
    journal: Journal
    track: Track
    goal: Goal | None
    afterwards: Callable[[Callable[[], None]], None]
    # An evaluation, and the path of its new copy.
    newcomer: tuple[int, str] | None = None
    first: int | None = None
    _displaced: list[int] = field(default_factory=list)

    def record(self) -> None:
        db, goal = self.db, self.goal
        if self.newcomer:
            best.add_kept_copy(db, self.track.id, *self.newcomer, goal)
        if goal is None:
            best.set_ranks(db, self.track.id, None, [])
            return
        top, rest = best.in_order(best.kept_copies(db, self.track.id, goal), goal)
        self.first = top[0].evaluation_id if top else None
        places = [Place(id_, value, self._is_tied(top[0].evaluation_id, id_, goal)) for id_, value, *_ in top]
        best.set_ranks(db, self.track.id, goal.metric, places)
        # Only a better result deletes a copy, and only one that was kept for this very setting.
        self._displaced = [copy.evaluation_id for copy in rest if self.newcomer and copy.is_for_goal]
        best.drop_kept_copies(db, self._displaced)

    def _is_tied(self, first: int, other: int, goal: Goal) -> bool | None:
        name = goal.dataset, goal.metric
        if not evaluations.outcome(self.db, first, *name):
            return None
        from orchestrator.reports.evidence import ScoreStatistics  # NumPy and SciPy, which other jobs do without.

        interval = ScoreStatistics(self.db, self.track.job).difference(first, other, name)
        return interval.tied if interval else None

    def publish(self) -> None:
        state = self.state
        link = state.best_link(self.track.run, self.track.job)
        try:
            if self.first is None:
                # Until a new version has a best of its own, the stable path keeps working.
                if state_files.is_best_link(link) and (self.goal is None or not link.exists()):
                    link.unlink()
            else:
                state_files.link_best(state, self.track.run, self.track.job, self.first)
        except OSError as error:
            self.journal.say(f"warning  cannot update {link}: {error.strerror}")
        for evaluation_id in self._displaced:
            self.afterwards(partial(self._delete, evaluation_id))

    def _delete(self, evaluation_id: int) -> None:
        if not best.has_kept_copy(self.db, evaluation_id):
            own_files.remove(self.state.kept / str(evaluation_id))


@dataclass(kw_only=True)
class BestCopies(Action):
    db: Database
    state: StateDir
    planner: Planner
    pins: Pins
    journal: Journal
    fetch: Fetcher
    afterwards: Callable[[Callable[[], None]], None]

    def __post_init__(self) -> None:
        # By pin: the tracks and evaluations that wait for it to become a kept copy.
        self._waiting: dict[str, list[tuple[int, Contender]]] = defaultdict(list)
        # By track: the size of the first that it would keep by default, if there were room.
        self._without_room: dict[int, int] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def _is_by_default(self, track: Track) -> bool:
        return self.planner.job_of(track).config.best is None

    def _has_ample_room(self, size: int) -> bool:
        written = max((job.wrote for job in self.planner.jobs.values()), default=0)
        return self.pins.space.spare >= _AMPLE * size + written

    def _goal(self, track: Track, scores: Scores | None = None) -> Goal | None:
        """Without `best`, each run's first on the leaderboard is kept. `scores` may be the job's very first."""
        if not self._is_by_default(track):
            return self.planner.job_of(track).config.goal
        ranking = leaderboard.ranking_of(self.db, track.job) or leaderboard.by_first_metric(scores or ())
        return Goal(ranking.dataset, ranking.metric, cast(Mode, ranking.mode), keep=1) if ranking else None

    def _ranking(self, track: Track, goal: Goal | None, newcomer: tuple[int, str] | None = None) -> Ranking:
        return Ranking(
            db=self.db,
            state=self.state,
            journal=self.journal,
            track=track,
            goal=goal,
            newcomer=newcomer,
            afterwards=self.afterwards,
        )

    def _apply(self, ranking: Ranking) -> None:
        self.db.transaction(ranking.record)
        ranking.publish()

    def enrolled(self, track: Track) -> None:
        """Results from before `best` was set as it is may belong among the best."""
        self._apply(ranking := self._ranking(track, self._goal(track)))
        for contender in best.missing_copies(self.db, track.id, ranking.goal) if ranking.goal else ():
            checkpoint = checkpoints.of_evaluation(self.db, contender.evaluation_id).saved
            assert checkpoint is not None
            if self._is_by_default(track) and not self._has_ample_room(checkpoint.candidate.size):
                self._without_room[track.id] = checkpoint.candidate.size
                continue
            self._waiting[checkpoint.key].append((track.id, contender))
            self.pins.hold(checkpoint.key, Holder(Use.KEEP, contender.evaluation_id))
            self.fetch(checkpoint, True)

    files_changed = enrolled

    def beat(self) -> None:
        """One copy at a time, so that each sees the room that the last has left."""
        if self._without_room and not self._waiting:
            track_id = min(self._without_room, key=self._without_room.__getitem__)
            if self._has_ample_room(self._without_room[track_id]):
                del self._without_room[track_id]
                if track := self.planner.tracks.get(track_id):
                    self.enrolled(track)

    def copy_is_ready(self, checkpoint: SavedCheckpoint) -> None:
        for track_id, contender in self._waiting.pop(checkpoint.key, ()):
            if (track := self.planner.tracks.get(track_id)) and self.pins.take(checkpoint.key):
                scores = evaluations.scores(self.db, contender.evaluation_id)
                if ranking := self.offer(track, contender, scores, checkpoint):
                    self._apply(ranking)
            self.pins.let_go(checkpoint.key, Holder(Use.KEEP, contender.evaluation_id))

    def stop_waiting(self) -> None:
        while self._waiting:
            key, waiters = self._waiting.popitem()
            for _, contender in waiters:
                self.pins.let_go(key, Holder(Use.KEEP, contender.evaluation_id))

    def offer(self, track: Track, contender: Contender, scores: Scores, checkpoint: SavedCheckpoint) -> Ranking | None:
        """Copies the pinned checkpoint if it belongs among the best."""
        if (goal := self._goal(track, scores)) is None:
            return None
        evaluation_id = contender.evaluation_id
        if (value := scores.get((goal.dataset, goal.metric))) is None:
            if not self._is_by_default(track):
                missing = f"`best` follows {goal.metric!r}, which is not among this evaluation's metrics"
                self.journal.warn(evaluation_id, missing)
            return None
        if best.has_kept_copy(self.db, evaluation_id):
            return self._ranking(track, goal)
        contender, others = contender._replace(value=value), best.kept_copies(self.db, track.id, goal)
        if not math.isfinite(value) or contender not in best.in_order([*others, contender], goal)[0]:
            return None
        try:
            return self._ranking(track, goal, (evaluation_id, self._copy(evaluation_id, checkpoint)))
        except OSError as error:
            self.journal.warn(evaluation_id, f"cannot keep a copy of {checkpoint.name}: {error}")
            return None

    def _copy(self, evaluation_id: int, checkpoint: SavedCheckpoint) -> str:
        """Returns its path from the state directory. It is synced, since the copy that it displaces goes next."""
        folder, draft = self.state.kept / str(evaluation_id), drafts.draft_in(self.state.kept)
        try:
            own_files.link(self.pins.files(checkpoint.key), draft)
            for alias, target in checkpoint.metadata.format.stable_names(checkpoint.candidate, "best").items():
                if not (draft / alias).exists():
                    (draft / alias).symlink_to(target)
            own_files.record(draft)
            own_files.move(draft, folder, partial(state_files.put_aside, self.state))
        finally:
            drafts.discard(draft)
        own_files.sync(folder)
        return str(folder.relative_to(self.state.root) / checkpoint.name)
