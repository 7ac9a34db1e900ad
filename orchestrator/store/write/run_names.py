"""Renames runs, and merges a run with what the daemon has recorded of its folder under the new name."""

from pathlib import Path

from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.tables import STATES
from orchestrator.store.write import identity, registration
from orchestrator.store.write.identity import Identity

_OLD = "(SELECT id FROM _runs WHERE name = :old)"
_NEW = "(SELECT id FROM _runs WHERE name = :new)"
# The checkpoints of the new run that the old one has too.
_TWINS = f"""SELECT n.id FROM _checkpoints n JOIN _checkpoints o ON o.name = n.name AND o.digest = n.digest
    WHERE n.run_id = {_NEW} AND o.run_id = {_OLD}"""


@atomic
def _merge_runs(db: Database, old: str, new: str) -> list[int]:
    """Moves what is recorded of the run `new` into the run `old`, and deletes `new`.

    Returns the ids of the evaluations that were doubles, which it deletes.
    """
    names = {"old": old, "new": new}
    doubles = [id_ for (id_,) in db.change(f"SELECT id FROM _evaluations WHERE checkpoint_id IN ({_TWINS})", names)]
    db.change(f"DELETE FROM _evaluations WHERE checkpoint_id IN ({_TWINS})", names)
    db.change(f"DELETE FROM _checkpoints WHERE id IN ({_TWINS})", names)
    _merge_tracks(db, names)
    db.change(f"UPDATE _checkpoints SET run_id = {_OLD} WHERE run_id = {_NEW}", names)
    db.change("DELETE FROM _runs WHERE name = :new", names)
    return doubles


def _merge_tracks(db: Database, names: dict[str, str]) -> None:
    """Moves the rows of each of the new run's tracks to the old run's track of the same job and version."""
    db.change(
        f"""INSERT OR IGNORE INTO _tracks (job, version, run_id)
        SELECT job, version, {_OLD} FROM _tracks WHERE run_id = {_NEW}""",
        names,
    )
    pairs = f"""SELECT n.id, o.id FROM _tracks n JOIN _tracks o USING (job, version)
        WHERE n.run_id = {_NEW} AND o.run_id = {_OLD}"""
    counts = ", ".join(
        f"{state} = (SELECT count(*) FROM _evaluations WHERE track_id = :to AND state = '{state}')" for state in STATES
    )
    for source, target in db.change(pairs, names):
        for change in (
            "UPDATE _evaluations SET track_id = :to, same_as = NULL WHERE track_id = :from",
            "UPDATE _scores SET ranked_in = :to WHERE ranked_in = :from",
            "UPDATE _kept SET track_id = :to WHERE track_id = :from",
            f"UPDATE _tracks SET {counts} WHERE id = :to",
        ):
            db.change(change, {"from": source, "to": target})


def rename_run(db: Database, old: str, new: str, directory: Path) -> list[int]:
    """Gives a run its new name and directory.

    Returns the ids of the evaluations that it had twice, which are deleted.
    """

    def store() -> list[int]:
        doubles = _merge_runs(db, old, new)
        registration.move_run(db, old, new, directory)
        return doubles

    return db.transaction(store, durable=True)


@atomic
def move_project(db: Database, moved: dict[str, tuple[str, Path]], place: Identity) -> None:
    """Stores where the project has been moved to. `moved` has each run's new name and directory, by its old name."""
    for old, (new, directory) in moved.items():
        registration.move_run(db, old, new, directory)
    identity.write(db, place)
