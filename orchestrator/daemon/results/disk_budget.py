"""Keeps the daemon within its room on the disk: it reserves, gives back, and holds work back.

As the disk fills, what can be made again goes in this order:
0. when an evaluation has no room, the firsts that are kept only by default and whose originals are there;
1. below `min_free`, those too, pins whose originals are there, and evaluations that write more than was reserved;
2. once the trainers have no room for two more saves, artifacts and runners-up whose originals will stay;
3. once they have no room for one, also those whose originals the trainer may yet delete.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from orchestrator.checkpoints.bucket_data import bytes_in
from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.checkpoints.copies.space import SAVES_TO_LEAVE_ROOM_FOR
from orchestrator.core.files import drafts, own_files
from orchestrator.core.formatting import counted, size
from orchestrator.core.paths import StateDir, size_of
from orchestrator.daemon.actions import Action
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import JobState, Pending
from orchestrator.protocol.messages import Failure, Result
from orchestrator.statedir.reserve import RESERVE_BYTES, create_reserve, delete_reserve
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import best, checkpoints, files, results, versions

# For an evaluation's rows, its log and its event files.
_ROWS_BYTES = 250_000
# With more to spare, the next look at the disk comes before a job can fill it.
_PLENTY_BYTES = 2_000_000_000
# How much more than its reservation an evaluation may write, and how much more it is given after it was cut short.
_MARGIN = 1.25
_TOO_LARGE = re.compile(r"File too large|File size limit|SIGXFSZ")
_REMAKE = "its artifacts gave way to the trainer; `orchestrator eval CHECKPOINT --artifacts DIR` makes them again"


@dataclass
class _Grant:
    draft: Path
    count: int
    largest_file: int | None
    room_for_data: int


@dataclass(kw_only=True)
class DiskBudget:
    db: Database
    state: StateDir
    planner: Planner
    pins: Pins
    journal: Journal
    actions: list[Action]
    cancel: Callable[[int], None]

    def __post_init__(self) -> None:
        self._space = self.pins.space
        self._grants: dict[Pending, _Grant] = {}
        self._was_short = False

    def _job_of(self, pending: Pending) -> JobState:
        return self.planner.job_of(self.planner.track_of(pending))

    def reserve(self, pending: Pending, draft: Path) -> str | None:
        """Returns why it must wait, if it must."""
        job, space, pinned = self._job_of(pending), self._space, pending.checkpoint.candidate.size
        needed = _ROWS_BYTES + job.wrote + (0 if job.config.loads_models else pinned)
        if space.spare < needed:
            self.pins.free_room_for(needed - space.spare, self.planner.track_of(pending).job, pending.key)
            self.give_back_firsts(needed)
        # Scoring is the only way to be rid of a pin that has no original, so it may borrow a little for that.
        loan = space.min_free // SAVES_TO_LEAVE_ROOM_FOR if job.wrote < pinned else 0
        if (spare := space.spare) < needed and (spare + loan < needed or pending.checkpoint.is_unchanged):
            return f"room on the disk: {space.shortage(needed)}"
        # Only a new worker needs it, so a warm one goes on without.
        data = bytes_in(job.version.listings)
        room_for_data = data if spare >= needed + data else 0
        largest = max(spare - needed - room_for_data, 0) + job.wrote + _ROWS_BYTES if spare < _PLENTY_BYTES else None
        self._grants[pending] = _Grant(draft, needed, largest, room_for_data)
        space.reserve(pending, needed + room_for_data)
        space.working_room = max(needed, space.working_room if job.wrote < space.working_room <= spare else 0)
        return None

    def largest_file(self, pending: Pending) -> int | None:
        return self._grants[pending].largest_file

    def room_for_data(self, pending: Pending) -> int:
        return self._grants[pending].room_for_data

    def has_loaded(self, pending: Pending) -> None:
        """Its data is on the disk now, or was before, and so shows in what is free."""
        self._space.reserve(pending, self._grants[pending].count)

    def _note_written(self, job: JobState, name: str, count: int) -> None:
        # A job whose sizes waver needs no row rewritten each time.
        if not job.wrote / _MARGIN <= count <= job.wrote:
            versions.note_written(self.db, name, job.version.id, count)
            self.planner.note_written(name, count)

    def ran_out(self, pending: Pending, outcome: Result | Failure | None) -> bool:
        """Ends its reservation. Returns whether the disk, and not the job, cut it short."""
        grant = self._grants.pop(pending)
        self._space.release(pending)
        if outcome is None:
            return False
        job, name = self._job_of(pending), self.planner.track_of(pending).job
        written, largest = size_of(grant.draft), grant.largest_file
        reason = outcome.reason if isinstance(outcome, Failure) else ""
        is_full = "No space left" in reason and self._space.free < self._space.min_free
        # A script may overlook a failed write, and leave a file that is cut short.
        was_cut_short = largest is not None and (written >= largest or is_full or bool(_TOO_LARGE.search(reason)))
        if was_cut_short:
            self._note_written(job, name, int(max(written, largest or 0) * _MARGIN))
        elif isinstance(outcome, Result):
            self._note_written(job, name, written + outcome.stored_bytes)
        return was_cut_short

    def beat(self) -> str | None:
        """Returns what is the matter, if anything is."""
        space = self._space
        if (free := space.free) >= (least := space.min_free):
            self._when_there_is_room()
            return None
        self._was_short = True
        self.pins.give_back(lambda: space.free >= least)
        self.give_back_firsts(0)
        self._end_what_writes_too_much()
        self.db.shrink()
        if free < (two_saves := min(2 * space.one_save_each, least)):
            self._give_back_results(two_saves, even_if_it_may_go=False)
        if space.free < (one_save := min(int(_MARGIN * space.one_save_each), least)):
            self._give_back_results(one_save, even_if_it_may_go=True)
        if space.free < max(space.one_save_each, RESERVE_BYTES):
            delete_reserve(self.state)
        if space.free >= least:
            return None
        return f"the disk has less than min_free ({size(least)}) free, so evaluations wait; see `orchestrator prune`"

    def _when_there_is_room(self) -> None:
        if not self.state.reserve.exists() and self._space.spare > RESERVE_BYTES:
            create_reserve(self.state)
        if self._was_short and self._space.spare > self._space.one_save_each:
            self._was_short = False
            self._tell_actions()

    def _tell_actions(self) -> None:
        for track in self.planner.tracks.values():
            for action in self.actions:
                action.files_changed(track)

    def _end_what_writes_too_much(self) -> None:
        grants = {pending: grant for pending, grant in self._grants.items() if not pending.abandoned}
        if not grants or self._space.free >= self._space.min_free:
            return
        written = sum(map(size_of, drafts.drafts_in(self.state.scratch)))
        data = sum(bytes_in(job.version.listings) for job in self.planner.jobs.values())
        excess = written - data - sum(grant.count for grant in self._grants.values())
        if excess > 0:
            pending = max(grants, key=lambda pending: size_of(grants[pending].draft))
            job, name = self._job_of(pending), self.planner.track_of(pending).job
            self._note_written(job, name, max(job.wrote, int((grants[pending].count + excess) * _MARGIN)))
            self.cancel(pending.id)

    def _has_original(self, evaluation_id: int) -> bool:
        """The row may not know: a folder that went while no daemon ran is never scanned again."""
        checkpoint = checkpoints.of_evaluation(self.db, evaluation_id).saved
        return checkpoint is not None and checkpoint.is_unchanged

    def give_back_firsts(self, needed: int) -> bool:
        """Nobody asked for these copies, so they must not hold a score up. Returns whether any went."""
        jobs = [name for name, job in self.planner.jobs.items() if job.config.best is None]
        gone = []
        for even_if_it_may_go, job in product((False, True), jobs):
            if self._space.spare >= needed:
                break
            for evaluation_id in files.firsts_that_can_be_made_again(self.db, job, even_if_it_may_go=even_if_it_may_go):
                if self._space.spare < needed and self._has_original(evaluation_id):
                    own_files.remove(self.state.kept / str(evaluation_id))
                    best.drop_kept_copies(self.db, [evaluation_id])
                    gone.append(evaluation_id)
        if gone:
            self.journal.say(f"gave back  the copies of {counted(len(gone), 'run')}, whose originals are there")
            self._tell_actions()
        return bool(gone)

    def _give_back_results(self, wanted: int, *, even_if_it_may_go: bool) -> None:
        """The files go before their rows, since a row cannot be written without room."""
        count = 0
        for evaluation_id in files.artifacts_that_can_be_made_again(self.db, even_if_it_may_go=even_if_it_may_go):
            if self._space.free < wanted and self._has_original(evaluation_id):
                own_files.remove(self.state.artifacts / str(evaluation_id))
                files.lose_artifacts(self.db, evaluation_id)
                results.add_log(self.db, evaluation_id, "warning", _REMAKE)
                count += 1
        for evaluation_id in files.runners_up_that_can_be_made_again(self.db, even_if_it_may_go=even_if_it_may_go):
            if self._space.free < wanted and self._has_original(evaluation_id):
                own_files.remove(self.state.kept / str(evaluation_id))
                best.drop_kept_copies(self.db, [evaluation_id])
                count += 1
        if count:
            self.journal.say(f"gave back  {counted(count, 'folder')} of artifacts and copies that can be made again")
