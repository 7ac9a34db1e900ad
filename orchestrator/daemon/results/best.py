"""Keeps the best checkpoints of each run as copies that outlive the trainer's clean-up.

The copy is made before the transaction that records it, and a displaced one is deleted after. So a
crash can leave a copy without a row, which the next daemon deletes.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from orchestrator.checkpoints.copies.pins import PinHolder, Pins, Use
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.goals import Goal
from orchestrator.config.ranking import by_first_metric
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
from orchestrator.store.write.best import Contender, RankChange, Ranks

# A best copy that was deleted for room is made again once it fits this many times, so that it does not come and go.
_AMPLE = 3


@dataclass(kw_only=True)
class BestCopies(Action):
    """Makes and deletes the kept copies, and keeps each track's best link on the first of them."""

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
        # By track: the size of a checkpoint that it would keep, if there were room.
        self._without_room: dict[int, int] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def _keeps_by_default(self, track: Track) -> bool:
        """Returns whether the track's job has no `best`, so that its copy is kept only by default."""
        return self.planner.job_of(track).config.best is None

    def _has_ample_room(self, size: int) -> bool:
        written = max((job.wrote for job in self.planner.jobs.values()), default=0)
        return self.pins.space.spare >= _AMPLE * size + written

    def _goal(self, track: Track, scores: Scores | None = None) -> Goal | None:
        """Returns the goal by which the track's copies are ranked, if there is one.

        Without `best`, each run's first on the leaderboard is kept. If the job has no ranking yet, `scores` gives it
        one.
        """
        if not self._keeps_by_default(track):
            return self.planner.job_of(track).config.goal
        ranking = leaderboard.ranking_of(self.db, track.job) or by_first_metric(scores or ())
        return Goal(*ranking, keep=1) if ranking else None

    def _is_tied(self, job: str, goal: Goal | None, first: int, other: int) -> bool | None:
        """Returns whether two evaluations are statistically tied, or None if that cannot be told."""
        if goal is None or not evaluations.outcome(self.db, first, goal.dataset, goal.metric):
            return None
        # This imports NumPy and SciPy, which a daemon with other jobs does without.
        from orchestrator.reports.score_statistics import ScoreStatistics

        interval = ScoreStatistics(self.db, job).difference(first, other, (goal.dataset, goal.metric))
        return interval.tied if interval else None

    def _rank_change(self, track: Track, goal: Goal | None, newcomer: tuple[int, str] | None = None) -> RankChange:
        """Describes a new ranking of the track for the store. `newcomer` is an evaluation's id and its copy's path."""
        return RankChange(track.id, goal, partial(self._is_tied, track.job, goal), newcomer)

    def publish(self, track: Track, goal: Goal | None, ranks: Ranks) -> None:
        """Makes the files follow ranks that have been stored: it moves the link and deletes displaced copies."""
        link = self.state.best_link(track.run, track.job)
        try:
            if ranks.first is not None:
                state_files.link_best(self.state, track.run, track.job, ranks.first)
            # Until a new version has a best of its own, the stable path keeps working.
            elif state_files.is_best_link(link) and (goal is None or not link.exists()):
                link.unlink()
        except OSError as error:
            self.journal.say(f"warning  cannot update {link}: {error.strerror}")
        for evaluation_id in ranks.displaced:
            self.afterwards(partial(self._delete, evaluation_id))

    def _delete(self, evaluation_id: int) -> None:
        if not best.has_kept_copy(self.db, evaluation_id):
            own_files.remove(self.state.kept / str(evaluation_id))

    def _apply(self, track: Track, change: RankChange) -> None:
        self.publish(track, change.goal, best.change_ranks(self.db, change))

    def enrolled(self, track: Track) -> None:
        """Ranks the track anew, and asks for the copies that it lacks, as after `best` has been edited."""
        goal = self._goal(track)
        self._apply(track, self._rank_change(track, goal))
        if goal is None:
            return
        for contender in best.missing_copies(self.db, track.id, goal):
            checkpoint = checkpoints.of_evaluation(self.db, contender.evaluation_id).saved
            assert checkpoint is not None
            size = checkpoint.candidate.size
            # Nothing is borrowed from the trainers' reserve just to keep a copy.
            is_asked_for = not self._keeps_by_default(track) and (
                size <= self.pins.space.spare or self.pins.has(checkpoint.key)
            )
            if not is_asked_for and not self._has_ample_room(size):
                self._without_room[track.id] = size
                continue
            self._waiting[checkpoint.key].append((track.id, contender))
            self.pins.hold(checkpoint.key, PinHolder(Use.KEEP, contender.evaluation_id))
            self.fetch(checkpoint, True)

    files_changed = enrolled

    def beat(self) -> None:
        """Asks again for a copy that lacked room. It takes one at a time, so that each sees the room that is left."""
        if self._without_room and not self._waiting:
            track_id = min(self._without_room, key=self._without_room.__getitem__)
            if self._has_ample_room(self._without_room[track_id]):
                del self._without_room[track_id]
                if track := self.planner.tracks.get(track_id):
                    self.enrolled(track)

    def copy_is_ready(self, checkpoint: SavedCheckpoint) -> None:
        """Offers a checkpoint whose fetch has ended to each track that waited to keep it."""
        for track_id, contender in self._waiting.pop(checkpoint.key, ()):
            if (track := self.planner.tracks.get(track_id)) and self.pins.take(checkpoint.key):
                scores = evaluations.scores(self.db, contender.evaluation_id)
                if change := self.offer(track, contender, scores, checkpoint):
                    self._apply(track, change)
            self.pins.let_go(checkpoint.key, PinHolder(Use.KEEP, contender.evaluation_id))

    def stop_waiting(self) -> None:
        """Gives up the copies that are still to be made, and releases their pins."""
        while self._waiting:
            key, waiters = self._waiting.popitem()
            for _, contender in waiters:
                self.pins.let_go(key, PinHolder(Use.KEEP, contender.evaluation_id))

    def offer(
        self, track: Track, contender: Contender, scores: Scores, checkpoint: SavedCheckpoint
    ) -> RankChange | None:
        """Copies the pinned checkpoint if it belongs among the best. Returns the change of ranks to store, if any."""
        if (goal := self._goal(track, scores)) is None:
            return None
        evaluation_id = contender.evaluation_id
        if (value := scores.get((goal.dataset, goal.metric))) is None:
            if not self._keeps_by_default(track):
                missing = f"`best` follows {goal.metric!r}, which is not among this evaluation's metrics"
                self.journal.warn(evaluation_id, missing)
            return None
        if best.has_kept_copy(self.db, evaluation_id):
            return self._rank_change(track, goal)
        contender = contender._replace(value=value)
        others = best.kept_copies(self.db, track.id, goal)
        if not math.isfinite(value):
            return None
        placed, _ = best.rank_contenders([*others, contender], goal)
        if contender not in placed:
            return None
        try:
            path = self._copy(evaluation_id, checkpoint)
            return self._rank_change(track, goal, (evaluation_id, path))
        except OSError as error:
            self.journal.warn(evaluation_id, f"cannot keep a copy of {checkpoint.name}: {error}")
            return None

    def _copy(self, evaluation_id: int, checkpoint: SavedCheckpoint) -> str:
        """Makes a kept copy from the pin, and returns its path within the state directory.

        The copy is synced to the disk, since the one that it displaces is deleted next.
        """
        folder = self.state.kept / str(evaluation_id)
        draft = drafts.draft_in(self.state.kept)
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
