"""Keeps the daemon within its room on the disk: it reserves room, frees room, and holds work back.

As the disk fills, what can be made again is deleted or ended in this order:
0. when an evaluation has no room, the best copies that are kept only by default and whose originals are there;
1. below `min_free`, those too, pins whose originals are there, and evaluations that write more than was reserved;
2. once the trainers have no room for two more saves, artifacts and runners-up whose originals will stay;
3. once they have no room for one, also those whose originals the trainer may yet delete, and the one evaluation that
   may borrow from `min_free`.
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

# This much is reserved for an evaluation's rows, its log and its event files.
_ROWS_BYTES = 250_000
# With more to spare, the next look at the disk comes before a job can fill it.
_PLENTY_BYTES = 2_000_000_000
# How much more than its reservation an evaluation may write, and how much more it is given after it was cut short.
_MARGIN = 1.25
_TOO_LARGE = re.compile(r"File too large|File size limit|SIGXFSZ")
_REMAKE = "its artifacts gave way to the trainer; `orchestrator eval CHECKPOINT --artifacts DIR` makes them again"


@dataclass
class _Grant:
    """The room, in bytes, that a running evaluation has been given."""

    draft: Path
    reserved: int
    largest_file: int | None
    room_for_data: int
    # Some of it is reserved for the trainers.
    is_borrowed: bool


@dataclass(kw_only=True)
class DiskBudget:
    """Reserves room for each evaluation, and deletes what can be made again when the disk runs short."""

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
        # The evaluations whose pins took borrowed room, and so do their kept copies.
        self._scored_on_loan: set[int] = set()

    def _job_of(self, pending: Pending) -> JobState:
        return self.planner.job_of(self.planner.track_of(pending))

    def need_of(self, pending: Pending) -> int:
        """Returns the bytes that the evaluation takes besides its pin."""
        job = self._job_of(pending)
        private_copy_size = 0 if job.config.loads_models else pending.checkpoint.candidate.size
        return _ROWS_BYTES + job.wrote + private_copy_size

    def reserve(self, pending: Pending, draft: Path) -> str | None:
        """Reserves room for the evaluation, and frees some if it must. Returns why it has to wait, or else None."""
        job = self._job_of(pending)
        space = self._space
        needed = self.need_of(pending)
        if space.spare < needed:
            self.pins.free_room_for(needed - space.spare, self.planner.track_of(pending).job, pending.key)
            self.delete_default_copies(needed)
        spare = space.spare
        is_borrowed = spare < needed
        loan = self._loan_for(pending) if is_borrowed else 0
        if spare + loan < needed:
            return f"room on the disk: {space.shortage(needed)}"
        # Only a new worker downloads the data, so a warm one goes on without room for it.
        data_size = bytes_in(job.version.listings)
        room_for_data = data_size if spare >= needed + data_size else 0
        largest_file = None
        if spare < _PLENTY_BYTES:
            available = spare + loan if is_borrowed else spare
            largest_file = max(available - needed - room_for_data, 0) + job.wrote + _ROWS_BYTES
        self._grants[pending] = _Grant(draft, needed, largest_file, room_for_data, is_borrowed)
        space.reserve(pending, needed + room_for_data)
        if job.wrote < space.working_room <= spare:
            space.working_room = max(needed, space.working_room)
        else:
            space.working_room = needed
        return None

    def _loan_for(self, pending: Pending) -> int:
        """Returns the bytes of the trainers' reserve that the evaluation may take while it runs."""
        loan = 0 if any(grant.is_borrowed for grant in self._grants.values()) else self._space.loan
        # Scoring is the only way to be rid of a pin that has no original, so there is always a little for that.
        frees_room = self._job_of(pending).wrote < pending.checkpoint.candidate.size
        if frees_room and not pending.checkpoint.is_unchanged:
            return max(loan, self._space.min_free // SAVES_TO_LEAVE_ROOM_FOR)
        return loan

    def _call_in_the_loan(self) -> None:
        """Cancels the evaluation that has borrowed, if it can be run again later. Its copies are then deleted."""
        for pending, grant in self._grants.items():
            has_borrowed = grant.is_borrowed or self.pins.is_borrowed(pending.key)
            if has_borrowed and pending.checkpoint.is_unchanged:
                self.cancel(pending.id)

    def largest_file(self, pending: Pending) -> int | None:
        """Returns the limit on the size of a file that the evaluation writes, or None if there is plenty of room."""
        return self._grants[pending].largest_file

    def room_for_data(self, pending: Pending) -> int:
        """Returns the bytes that are reserved for the evaluation's data from a bucket."""
        return self._grants[pending].room_for_data

    def release_room_for_data(self, pending: Pending) -> None:
        """Releases the room that was reserved for the data, which is on the disk and shows in the free space."""
        self._space.reserve(pending, self._grants[pending].reserved)

    def _note_written(self, job: JobState, name: str, count: int) -> None:
        """Stores how many bytes one of the job's evaluations takes."""
        # A job whose sizes waver needs no row rewritten each time.
        if not job.wrote / _MARGIN <= count <= job.wrote:
            versions.note_written(self.db, name, job.version.id, count)
            self.planner.note_written(name, count)

    def end_reservation(self, pending: Pending, outcome: Result | Failure | None) -> bool:
        """Ends the evaluation's reservation. Returns whether the disk, and not the job, cut it short."""
        grant = self._grants.pop(pending)
        self._space.release(pending)
        if self.pins.is_borrowed(pending.key):
            self._scored_on_loan.add(pending.id)
        if outcome is None:
            return False
        job = self._job_of(pending)
        name = self.planner.track_of(pending).job
        written = size_of(grant.draft)
        largest = grant.largest_file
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
        """Frees room if the disk has less than `min_free`. Returns the problem if that was not enough."""
        space = self._space
        free = space.free
        min_free = space.min_free
        if free >= min_free:
            self._recover_from_shortage()
            return None
        self._was_short = True
        self.pins.evict_until(lambda: space.free >= min_free)
        self.delete_default_copies(0)
        self._cancel_largest_writer()
        if space.free < space.floor:
            self._call_in_the_loan()
        self.db.shrink()
        two_saves = min(2 * space.one_save_each, min_free)
        if free < two_saves:
            self._delete_results(two_saves, even_if_trainer_may_delete=False)
        one_save = min(int(_MARGIN * space.one_save_each), min_free)
        if space.free < one_save:
            self._delete_results(one_save, even_if_trainer_may_delete=True)
        if space.free < max(space.one_save_each, RESERVE_BYTES):
            delete_reserve(self.state)
        if space.free >= min_free:
            return None
        effect = "evaluations wait" if space.free < space.floor else "evaluations run one at a time, if they fit"
        return f"the disk has less than min_free ({size(min_free)}) free, so {effect}; see `orchestrator prune`"

    def _recover_from_shortage(self) -> None:
        """Makes the reserve again, and after a shortage lets the actions make their files again."""
        self._scored_on_loan.clear()
        if not self.state.reserve.exists() and self._space.spare > RESERVE_BYTES:
            create_reserve(self.state)
        if self._was_short and self._space.spare > self._space.one_save_each:
            self._was_short = False
            self._tell_actions()

    def _tell_actions(self) -> None:
        for track in self.planner.tracks.values():
            for action in self.actions:
                action.files_changed(track)

    def _cancel_largest_writer(self) -> None:
        """Cancels the evaluation that has written most, if the running ones together exceed their reservations.

        Its job reserves more the next time.
        """
        grants = {pending: grant for pending, grant in self._grants.items() if not pending.abandoned}
        if not grants or self._space.free >= self._space.min_free:
            return
        written = sum(map(size_of, drafts.drafts_in(self.state.scratch)))
        data = sum(bytes_in(job.version.listings) for job in self.planner.jobs.values())
        excess = written - data - sum(grant.reserved for grant in self._grants.values())
        if excess > 0:
            pending = max(grants, key=lambda pending: size_of(grants[pending].draft))
            job = self._job_of(pending)
            name = self.planner.track_of(pending).job
            needed = int((grants[pending].reserved + excess) * _MARGIN)
            self._note_written(job, name, max(job.wrote, needed))
            self.cancel(pending.id)

    def _has_original(self, evaluation_id: int) -> bool:
        """Returns whether the trainer's files of the evaluation's checkpoint are there and unchanged.

        The row may not know, since a folder that was deleted while no daemon ran is never scanned again.
        """
        checkpoint = checkpoints.of_evaluation(self.db, evaluation_id).saved
        return checkpoint is not None and checkpoint.is_unchanged

    def delete_default_copies(self, needed: int) -> bool:
        """Deletes best copies of jobs without `best`, until `needed` bytes are spare. Returns whether it deleted any.

        Nobody asked for these copies, so they must not hold a score up. Other jobs' copies that took borrowed room are
        deleted too, once not even a loan gives those bytes. Only copies whose originals are there are deleted.
        """
        space = self._space
        jobs = sorted(self.planner.jobs.items(), key=lambda item: item[1].config.best is not None)
        deleted = []
        for even_if_trainer_may_delete, (name, job) in product((False, True), jobs):
            is_asked_for = job.config.best is not None
            wanted = needed - space.loan if is_asked_for else needed
            if space.spare >= wanted or (is_asked_for and not self._scored_on_loan):
                continue
            for evaluation_id in files.firsts_that_can_be_made_again(
                self.db, name, even_if_trainer_may_delete=even_if_trainer_may_delete
            ):
                may_go = not is_asked_for or evaluation_id in self._scored_on_loan
                if may_go and space.spare < wanted and self._has_original(evaluation_id):
                    own_files.remove(self.state.kept / str(evaluation_id))
                    best.drop_kept_copies(self.db, [evaluation_id])
                    deleted.append(evaluation_id)
        if deleted:
            self.journal.say(f"gave back  the copies of {counted(len(deleted), 'run')}, whose originals are there")
            self._tell_actions()
        return bool(deleted)

    def _delete_results(self, wanted: int, *, even_if_trainer_may_delete: bool) -> None:
        """Deletes artifacts and then runners-up whose originals are there, until `wanted` bytes are free.

        The files are deleted before their rows, since a row cannot be written without room.
        """
        count = 0
        for evaluation_id in files.artifacts_that_can_be_made_again(
            self.db, even_if_trainer_may_delete=even_if_trainer_may_delete
        ):
            if self._space.free < wanted and self._has_original(evaluation_id):
                own_files.remove(self.state.artifacts / str(evaluation_id))
                files.lose_artifacts(self.db, evaluation_id)
                results.add_log(self.db, evaluation_id, "warning", _REMAKE)
                count += 1
        for evaluation_id in files.runners_up_that_can_be_made_again(
            self.db, even_if_trainer_may_delete=even_if_trainer_may_delete
        ):
            if self._space.free < wanted and self._has_original(evaluation_id):
                own_files.remove(self.state.kept / str(evaluation_id))
                best.drop_kept_copies(self.db, [evaluation_id])
                count += 1
        if count:
            self.journal.say(f"gave back  {counted(count, 'folder')} of artifacts and copies that can be made again")
