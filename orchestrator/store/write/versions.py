"""Writes job versions: their families, what workers have found of them, and their successors."""

import json
from dataclasses import replace
from typing import Any

from sqlalchemy import insert, update

from orchestrator.config.parts import Parts
from orchestrator.core import secrets
from orchestrator.core.formatting import timestamp
from orchestrator.protocol.task import Settled
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.tables import versions


def _row(db: Database, job: str, version: str) -> Any:
    return next(iter(db.rows("SELECT * FROM _versions WHERE job = ? AND version = ?", job, version)), None)


def _update(db: Database, job: str, version: str, **values: Any) -> None:
    db.execute(update(versions).filter_by(job=job, version=version), values)


def _find_relative(db: Database, job: str, parts: Parts) -> Any:
    """Returns the row of a version that shares scores with these parts, or None.

    It prefers the version in use, and then the newest.
    """
    query = """SELECT v.* FROM _versions v JOIN _jobs j ON j.name = v.job
        WHERE v.job = ? AND parts IS NOT NULL AND successor IS NULL ORDER BY v.version = j.version DESC, v.rowid DESC"""
    for row in db.rows(query, job):
        if Parts.from_json(row["parts"]).shares_scores_with(parts):
            return row
    return None


@atomic
def register(db: Database, job: str, version: str, keys: dict[str, Any], parts: Parts | None) -> None:
    """Stores a version if it is new, in the family of one that shares its scores.

    It must be called before the version becomes the job's current one.
    """
    if _row(db, job, version):
        if parts:
            add_parts(db, job, version, parts)
        return
    plain = json.loads(json.dumps(keys, default=str))
    values = {"job": job, "version": version, "config": json.dumps(secrets.hide(plain)), "family": version}
    if parts and (relative := _find_relative(db, job, parts)):
        parts = parts.with_examples_of(Parts.from_json(relative["parts"]))
        values["family"] = relative["family"]
    stored_parts = parts.to_json() if parts else None
    db.execute(insert(versions), values | {"created_at": timestamp(), "parts": stored_parts})


def add_parts(db: Database, job: str, version: str, parts: Parts) -> None:
    """Stores a version's parts if it has none, as is so for the versions of the first release."""
    db.execute(update(versions).filter_by(job=job, version=version, parts=None), {"parts": parts.to_json()})


def current_without_parts(db: Database) -> list[tuple[str, str, dict[str, Any]]]:
    """Returns the job, the name and the keys of each current version that has no stored parts."""
    query = """SELECT v.job, v.version, config FROM _versions v
        JOIN _jobs j ON j.name = v.job AND j.version = v.version WHERE parts IS NULL"""
    return [(job, version, json.loads(keys)) for job, version, keys in db.rows(query)]


def settle(db: Database, job: str, version: str, settled: Settled) -> None:
    """Stores what a worker has found out about the version's task."""
    _update(db, job, version, settled=settled.to_json())


def note_examples(db: Database, job: str, version: str, examples: dict[str, str]) -> None:
    """Stores in the version's parts, if it has any, which examples each set's scores are of."""
    if text := _row(db, job, version)["parts"]:
        parts = replace(Parts.from_json(text), examples=examples)
        _update(db, job, version, parts=parts.to_json())


def note_written(db: Database, job: str, version: str, count: int) -> None:
    """Stores how many bytes an evaluation of this version writes."""
    _update(db, job, version, wrote=count)


def forget_written(db: Database, job: str) -> None:
    """Clears what `note_written` has stored, for all the job's versions."""
    db.execute(update(versions).filter_by(job=job), {"wrote": 0})


def _next_name(version: str) -> str:
    """Returns the name of a version's successor: `abc.2` follows `abc`, and `abc.3` follows that."""
    digest, _, number = version.partition(".")
    return f"{digest}.{int(number or 1) + 1}"


def give_up_family(db: Database, job: str, version: str, *, failed_its_recheck: bool) -> None:
    """Gives each version of this one's family a successor, since their scores cannot stand beside new ones.

    From then on, each of the family's configs stands for its successor.
    """

    def change() -> None:
        query = "SELECT version FROM _versions WHERE job = ? AND family = ? AND successor IS NULL"
        family = _row(db, job, version)["family"]
        for member in db.column(query, job, family):
            _update(db, job, member, successor=_next_name(member), failed_its_recheck=failed_its_recheck)

    db.transaction(change, durable=True)


def follow_examples(db: Database, job: str, version: str, examples: dict[str, str]) -> None:
    """Gives the version a successor for these examples. Sets whose examples stayed keep their scores."""
    row = dict(_row(db, job, version))
    name = _next_name(version)
    old = Parts.from_json(row["parts"])
    new = replace(old, examples=examples)
    values = row | {"version": name, "parts": new.to_json(), "settled": None, "created_at": timestamp()}
    if not old.shares_scores_with(new):
        values["family"] = name

    def change() -> None:
        db.execute(insert(versions), values)
        _update(db, job, version, successor=name, had_other_examples=True)

    db.transaction(change, durable=True)
