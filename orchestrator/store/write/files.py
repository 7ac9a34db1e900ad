"""Reads and writes the rows that name files in the state directory: kept copies and artifacts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS

if TYPE_CHECKING:
    from orchestrator.store.connection.writer import Database

_IS_CURRENT = "EXISTS (SELECT 1 FROM _jobs j WHERE j.name = t.job AND j.version = t.version AND j.position NOT NULL)"
# The checkpoint `c` is still in its run. Unless the parameter (`even_if_trainer_may_delete`) is true, it must also
# be likely to stay there: a trainer that has deleted or overwritten one checkpoint will do so again.
_HAS_ORIGINAL = """c.present AND (? OR c.run_id NOT IN (
    SELECT DISTINCT run_id FROM _checkpoints WHERE NOT present AND found IS NOT NULL))"""


@dataclass(frozen=True)
class KeptFolder:
    """A kept copy of a checkpoint, which lies under the id of an evaluation."""

    evaluation_id: int
    track_id: int
    checkpoint: SavedCheckpoint
    rank: int | None
    is_current: bool
    is_lost: bool


def kept_folders(db: Reader, checkpoint_id: int | None = None) -> list[KeptFolder]:
    """Returns the kept copies of that checkpoint, or of all checkpoints."""
    query = f"""SELECT e.id, t.id, c.found, k.rank, {_IS_CURRENT}, k.is_lost
        FROM {EVALUATIONS} JOIN _kept k ON k.evaluation_id = e.id"""
    rows = db.rows(query) if checkpoint_id is None else db.rows(f"{query} WHERE e.checkpoint_id = ?", checkpoint_id)
    return [
        KeptFolder(evaluation_id, track_id, SavedCheckpoint.from_json(text), rank, is_current, is_lost)
        for evaluation_id, track_id, text, rank, is_current, is_lost in rows
    ]


def checkpoint_and_copies(db: Reader, evaluation_id: int) -> tuple[SavedCheckpoint, list[int]]:
    """Returns an evaluation's checkpoint, and the evaluations under whose ids a copy of that is kept."""
    checkpoint_id, found = db.rows(f"SELECT c.id, c.found FROM {EVALUATIONS} WHERE e.id = ?", evaluation_id)[0]
    query = "SELECT e.id FROM _evaluations e JOIN _kept k ON k.evaluation_id = e.id WHERE e.checkpoint_id = ?"
    return SavedCheckpoint.from_json(found), db.column(query, checkpoint_id)


def artifact_paths(db: Reader) -> dict[str, bool]:
    """Returns each artifact's path from the state directory, with whether it is known to be lost."""
    return db.pairs("SELECT path, is_lost FROM _artifacts")


def artifacts_at_hand(db: Reader) -> dict[str, str]:
    """Returns the path of each artifact that is not lost, with the time at which its evaluation finished."""
    return db.pairs(
        """SELECT a.path, e.finished_at FROM _artifacts a JOIN _evaluations e ON e.id = a.evaluation_id
        WHERE NOT a.is_lost AND e.finished_at NOT NULL"""
    )


def with_artifacts(db: Reader) -> list[int]:
    """Returns the ids of the evaluations that have artifacts."""
    return db.column("SELECT DISTINCT evaluation_id FROM _artifacts")


def of_run(db: Reader, run: str) -> list[int]:
    """Returns the ids of all the run's evaluations."""
    return db.column(f"SELECT e.id FROM {EVALUATIONS} WHERE r.name = ?", run)


def artifacts_that_can_be_made_again(db: Reader, *, even_if_trainer_may_delete: bool) -> list[int]:
    """Returns the ids of current evaluations that have artifacts and whose checkpoints remain, the oldest first."""
    return db.column(
        f"""SELECT DISTINCT e.id FROM {EVALUATIONS} JOIN _artifacts a ON a.evaluation_id = e.id
        WHERE NOT a.is_lost AND {_IS_CURRENT} AND {_HAS_ORIGINAL} ORDER BY e.id""",
        even_if_trainer_may_delete,
    )


def runners_up_that_can_be_made_again(db: Reader, *, even_if_trainer_may_delete: bool) -> list[int]:
    """Returns the evaluation ids of the kept copies below first place whose originals remain, the worst first."""
    return db.column(
        f"""SELECT e.id FROM {EVALUATIONS} JOIN _kept k ON k.evaluation_id = e.id
        WHERE NOT k.is_lost AND k.rank IS NOT 1 AND {_HAS_ORIGINAL} ORDER BY k.rank DESC NULLS FIRST""",
        even_if_trainer_may_delete,
    )


def firsts_that_can_be_made_again(db: Reader, job: str, *, even_if_trainer_may_delete: bool) -> list[int]:
    """Returns the evaluation id of each run's best kept copy whose original remains, the worst first.

    The job's winner is among them only if its original will stay.
    """
    query = f"""SELECT e.id, {_HAS_ORIGINAL}, {_HAS_ORIGINAL} FROM {EVALUATIONS} {CURRENT_VERSION}
        JOIN _kept k ON k.evaluation_id = e.id WHERE t.job = ? AND k.rank = 1
        ORDER BY iif(json_extract(k.goal, '$[2]') = 'max', k.value, -k.value), e.id DESC"""
    rows = db.rows(query, even_if_trainer_may_delete, False, job)
    ids = []
    for evaluation_id, has_original, original_will_stay in rows:
        is_winner = evaluation_id == rows[-1][0]
        if original_will_stay or (has_original and not is_winner):
            ids.append(evaluation_id)
    return ids


def set_copy_lost(db: "Database", evaluation_id: int, is_lost: bool) -> None:
    """Marks a kept copy as lost or as found again. Either way, it loses its rank."""
    change = "UPDATE _kept SET is_lost = :is_lost, rank = NULL WHERE evaluation_id = :id"
    db.change(change, {"id": evaluation_id, "is_lost": is_lost})


def set_artifacts_lost(db: "Database", paths: Iterable[tuple[str, bool]]) -> None:
    """Marks the artifact at each path as lost or as found again.

    Their rows stay, since the files may only be out of reach for a while.
    """
    change = "UPDATE _artifacts SET is_lost = :is_lost WHERE evaluation_id = :id AND path = :path"
    # A path has the form `artifacts/EVALUATION_ID/...`.
    rows = [{"id": int(path.split("/")[1]), "path": path, "is_lost": is_lost} for path, is_lost in paths]
    if rows:
        db.transaction(lambda: [db.change(change, row) for row in rows])


def lose_artifacts(db: "Database", evaluation_id: int) -> None:
    """Marks all the evaluation's artifacts as lost."""
    db.change("UPDATE _artifacts SET is_lost = 1 WHERE evaluation_id = :id", {"id": evaluation_id})
