"""Starts evaluations, once their pins are ready and the disk has room for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.checkpoints.copies.fetching import Fetched
from orchestrator.checkpoints.copies.pins import ARRIVAL, Pins
from orchestrator.checkpoints.saved import describe_copy
from orchestrator.core.files import drafts
from orchestrator.core.formatting import timestamp
from orchestrator.core.paths import StateDir
from orchestrator.daemon.results.best import BestCopies
from orchestrator.daemon.results.disk_budget import DiskBudget
from orchestrator.daemon.results.failures import Failures
from orchestrator.daemon.scheduling.planner import Fetch, Planner, Start
from orchestrator.daemon.scheduling.policy import Skip
from orchestrator.daemon.scheduling.queues import Fetcher
from orchestrator.daemon.scheduling.state import Pending, Track
from orchestrator.protocol.messages import Request
from orchestrator.protocol.task import Settled
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import hyperparameters
from orchestrator.store.tables import Cause
from orchestrator.store.write import results
from orchestrator.store.write.results import Started


def _private_copy_beside(draft: Path) -> Path:
    """Returns where a job that opens the checkpoint itself gets its own copy of it."""
    return draft.with_suffix(".checkpoint")


@dataclass(kw_only=True)
class Dispatcher:
    """Carries out the planner's steps: it starts evaluations, asks for pins and stores skips."""

    db: Database
    state: StateDir
    base: Path
    planner: Planner
    pins: Pins
    disk_budget: DiskBudget
    failures: Failures
    best_copies: BestCopies
    fetch: Fetcher
    submit: Callable[[Request], None]
    capacity: Callable[[], int]
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._drafts: dict[int, Path] = {}

    def fill(self) -> None:
        """Starts evaluations until the executor is full, and marks their rows as running."""
        self.mark_running(self.start_what_fits())

    def start_what_fits(self) -> list[Started]:
        """Hands evaluations to the executor until it is full. Their rows change only with `mark_running`."""
        started = []
        while step := self._next_step():
            if isinstance(step, Start):
                started_at = timestamp()
                if self.pins.take(step.pending.key) and self._start(step.pending):
                    started.append(Started(step.pending.id, started_at, step.pending.attempts > 1))
            elif isinstance(step, Fetch):
                self.planner.stage(step.pending)
                self.pins.space.room_to_evaluate = self.disk_budget.need_of(step.pending)
                self.fetch(step.pending.checkpoint, True)
            else:
                self.failures.close_queued(step.pendings, "skipped", step.reason, Cause.POLICY)
        return started

    def _next_step(self) -> Start | Fetch | Skip | None:
        may_fetch = not self.pins.is_loan_in_use
        return self.planner.next_step(self.clock(), self.capacity(), self.pins.is_ready, may_fetch=may_fetch)

    def _start(self, pending: Pending) -> bool:
        """Reserves room for the evaluation and submits it. Returns False if it must wait for room."""
        track = self.planner.track_of(pending)
        # Each attempt has a folder of its own, since a lost worker may still be writing to the last.
        draft = drafts.draft_in(self.state.scratch)
        if no_room := self.disk_budget.reserve(pending, draft):
            self.planner.wait_for_room(track.job, no_room, self.clock())
            return False
        self.planner.start(pending)
        self._drafts[pending.id] = draft
        self.submit(self._build_request(pending, track, draft))
        return True

    def _build_request(self, pending: Pending, track: Track, draft: Path) -> Request:
        job = self.planner.job_of(track)
        checkpoint = pending.checkpoint
        settings = None
        if job.config.builder:
            # One that is tried again on request gets the newest hyperparameters, since those may be the fix.
            wants_newest = pending.requested and not pending.completes
            written_at = None if wants_newest else checkpoint.candidate.modified
            settings = hyperparameters.of_run(self.db, track.run, job.config.hyperparameters, written_at)
        return Request(
            evaluation_id=pending.id,
            job_name=track.job,
            job=job.config,
            version=job.version,
            base=self.base,
            run=track.run,
            checkpoint=describe_copy(self.pins.files(pending.key), checkpoint.candidate, checkpoint.metadata, settings),
            step=pending.step,
            seed=job.config.seed + pending.repeat * job.config.seeds_per_evaluation,
            artifacts=draft,
            scratch=self.state.scratch,
            # What an earlier release took the outputs to mean is among what is checked.
            earlier=Settled(columns=job.settled.columns) if pending.is_recheck else job.settled,
            # A repeat has another seed, and ranks nothing.
            examples={} if pending.repeat else job.examples,
            private_copy=None if job.config.loads_models else _private_copy_beside(draft),
            largest_file=self.disk_budget.largest_file(pending),
            room_for_data=self.disk_budget.room_for_data(pending),
        )

    def mark_running(self, started: list[Started]) -> None:
        if started:
            results.mark_running(self.db, started)

    @contextmanager
    def draft_of(self, pending: Pending) -> Iterator[Path]:
        """Yields the folder into which an evaluation that has ended wrote, and then deletes what is left of it."""
        draft = self._drafts.pop(pending.id)
        drafts.discard(_private_copy_beside(draft))
        yield draft
        drafts.discard(draft)

    def fetched(self, event: Fetched) -> None:
        """Takes in the end of a copy, and releases the hold that a new pin starts with."""
        if event.forced:
            self._end_wait_for_copy(event)
        if event.new_pin:
            self.pins.let_go(event.new_pin, ARRIVAL)

    def _end_wait_for_copy(self, event: Fetched) -> None:
        """Lets whatever waited for the copy go on, or closes its evaluations if the checkpoint is damaged or gone."""
        key = event.checkpoint.key
        no_room = event.no_room
        blocks_a_score = no_room and any(pending.key == key for pending in self.planner.queued())
        needed = event.checkpoint.candidate.size + self.pins.space.room_to_evaluate
        if blocks_a_score and self.disk_budget.delete_default_copies(needed):
            no_room = None
        waiting = self.planner.fetch_ended(key, no_room, self.clock())
        if event.damaged:
            self.failures.close_queued(waiting, "failed", f"it is damaged: {event.damaged}", None)
        elif event.gone:
            self.failures.close_queued(waiting, "skipped", event.gone, Cause.GONE)
        self.best_copies.copy_is_ready(event.checkpoint)
