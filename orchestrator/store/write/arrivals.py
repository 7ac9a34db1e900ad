"""Stores what a scan has found, with a row for each track that wants it."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.checkpoints.steps import Step
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.read import evaluations
from orchestrator.store.tables import Cause
from orchestrator.store.write import checkpoints, queue, registration
from orchestrator.store.write.checkpoints import CheckpointRecord

_GONE_BEFORE_THIS_VERSION = "it was gone before this version of the job could evaluate it"


class Claim(NamedTuple):
    """A track that wants a checkpoint, with the step that its job reads from it."""

    track_id: int
    step: Step


class Unread(NamedTuple):
    """A checkpoint that was damaged, or gone too soon. Its `digest` only tells one such state from another."""

    run: str
    name: str
    digest: str
    stored_step: int | None
    scan: int
    modified: float


def _admit(db: Database, claim: Claim, record: CheckpointRecord, *, has_changed: bool = False) -> int | None:
    """Queues the checkpoint in the claim's track if it needs an evaluation there, and returns that row's id or None."""
    known = queue.row_state(db, claim.track_id, record.id)
    if known is None:
        return queue.add(db, claim.track_id, record, claim.step)
    if known.state == "done":
        if not known.is_partial:
            return None
        return queue.add_completion(db, claim.track_id, record, claim.step)
    if known.cause in (Cause.GONE, Cause.GONE_EARLIER, Cause.SUPERSEDED) or (has_changed and known.state == "failed"):
        queue.reopen(db, [known.id])
        return known.id
    return None


@atomic
def admit_known(db: Database, wanted: list[tuple[Claim, CheckpointRecord]]) -> list[int | None]:
    """Queues checkpoints that are stored already, and returns the rows that it has queued."""
    return [_admit(db, claim, record) for claim, record in wanted]


@atomic
def admit_departed(db: Database, claim: Claim, record: CheckpointRecord) -> None:
    """Gives a checkpoint that is gone, and that only earlier versions saw, a row that says so."""
    if queue.row_state(db, claim.track_id, record.id) is None:
        added = queue.add(db, claim.track_id, record, claim.step)
        queue.close(db, [added], "skipped", _GONE_BEFORE_THIS_VERSION, Cause.GONE_EARLIER)


@atomic
def add_arrival(
    db: Database, checkpoint: SavedCheckpoint, scan: int, claims: list[Claim], *, is_present: bool
) -> tuple[list[int | None], CheckpointRecord | None]:
    """Stores a complete checkpoint. Returns the rows that it has queued, and its earlier record if it is not new."""
    record, earlier = checkpoints.record_whole(db, checkpoint, scan, is_present=is_present)
    # The content is the same, but a companion such as a graph has come or changed.
    has_changed = bool(earlier and earlier.saved and earlier.saved.candidate.size != checkpoint.candidate.size)
    return [_admit(db, claim, record, has_changed=has_changed) for claim in claims], earlier


@atomic
def add_unread(
    db: Database, unread: Unread, claims: list[Claim], state: str, reason: str
) -> tuple[dict[int, int], list[int]]:
    """Stores a checkpoint that could not be read, and adds a closed row in that state for each claim.

    Returns the ids of the new rows by track, and the ids of the rows that were there already.
    """
    record = checkpoints.record_unread(
        db,
        unread.run,
        unread.name,
        unread.digest,
        stored_step=unread.stored_step,
        scan=unread.scan,
        modified=unread.modified,
    )
    added = {}
    known = []
    for claim in claims:
        if row := queue.row_state(db, claim.track_id, record.id):
            known.append(row.id)
        else:
            added[claim.track_id] = queue.add(db, claim.track_id, record, claim.step)
    queue.close(db, added.values(), state, reason)
    return added, known


@atomic
def add_hyperparameters(
    db: Database, run: str, file: str, found: Hyperparameters, modified: float, track_ids: Iterable[int]
) -> list[int]:
    """Stores a new state of a run's file. Queues what has failed in those tracks again, and returns those rows."""
    values = {
        "run": registration.ensure_run(db, run),
        "file": file,
        "since": modified,
        "document": found.to_json(),
        "shown": json.dumps(found.shown()),
    }
    db.change("INSERT INTO _hyperparameters VALUES (NULL, :run, :file, :since, :document, :shown)", values)
    ids: list[int] = []
    for track_id in track_ids:
        failed = evaluations.of_track(db, track_id, "failed")
        ids += [evaluation.id for evaluation in failed if evaluation.is_present]
    queue.reopen(db, ids, Cause.REQUESTED)
    return ids
