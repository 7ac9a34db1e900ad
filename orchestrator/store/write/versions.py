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


def _change(db: Database, job: str, version: str, **values: Any) -> None:
    db.execute(update(versions).filter_by(job=job, version=version), values)


def _relative(db: Database, job: str, parts: Parts) -> Any:
    """The version in use, or else the newest, that shares scores with these parts."""
    query = """SELECT v.* FROM _versions v JOIN _jobs j ON j.name = v.job
        WHERE v.job = ? AND parts IS NOT NULL AND successor IS NULL ORDER BY v.version = j.version DESC, v.rowid DESC"""
    return next((row for row in db.rows(query, job) if Parts.from_json(row["parts"]).shares_scores_with(parts)), None)


@atomic
def register(db: Database, job: str, version: str, keys: dict[str, Any], parts: Parts | None) -> None:
    """Before it becomes the job's current one."""
    if _row(db, job, version):
        if parts:
            add_parts(db, job, version, parts)
        return
    plain = json.loads(json.dumps(keys, default=str))
    values = {"job": job, "version": version, "config": json.dumps(secrets.hide(plain)), "family": version}
    if parts and (relative := _relative(db, job, parts)):
        parts = parts.with_examples_of(Parts.from_json(relative["parts"]))
        values["family"] = relative["family"]
    db.execute(insert(versions), values | {"created_at": timestamp(), "parts": parts and parts.to_json()})


def add_parts(db: Database, job: str, version: str, parts: Parts) -> None:
    """For a version of the first release, which stored none."""
    db.execute(update(versions).filter_by(job=job, version=version, parts=None), {"parts": parts.to_json()})


def current_without_parts(db: Database) -> list[tuple[str, str, dict[str, Any]]]:
    """Each one's job, its name and its keys."""
    query = """SELECT v.job, v.version, config FROM _versions v
        JOIN _jobs j ON j.name = v.job AND j.version = v.version WHERE parts IS NULL"""
    return [(job, version, json.loads(keys)) for job, version, keys in db.rows(query)]


def settle(db: Database, job: str, version: str, settled: Settled) -> None:
    _change(db, job, version, settled=settled.to_json())


def note_examples(db: Database, job: str, version: str, examples: dict[str, str]) -> None:
    if text := _row(db, job, version)["parts"]:
        _change(db, job, version, parts=replace(Parts.from_json(text), examples=examples).to_json())


def note_written(db: Database, job: str, version: str, count: int) -> None:
    _change(db, job, version, wrote=count)


def forget_written(db: Database, job: str) -> None:
    db.execute(update(versions).filter_by(job=job), {"wrote": 0})


def _next_name(version: str) -> str:
    digest, _, number = version.partition(".")
    return f"{digest}.{int(number or 1) + 1}"


def give_up_family(db: Database, job: str, version: str, *, failed_its_recheck: bool) -> None:
    """Its scores cannot stand beside new ones. Each of its configs stands for a successor from now on."""

    def change() -> None:
        query = "SELECT version FROM _versions WHERE job = ? AND family = ? AND successor IS NULL"
        for member in db.column(query, job, _row(db, job, version)["family"]):
            _change(db, job, member, successor=_next_name(member), failed_its_recheck=failed_its_recheck)

    db.transaction(change, durable=True)


def follow_examples(db: Database, job: str, version: str, examples: dict[str, str]) -> None:
    """Gives the version a successor for these examples. Sets whose examples stayed keep their scores."""
    row, name = dict(_row(db, job, version)), _next_name(version)
    old = Parts.from_json(row["parts"])
    new = replace(old, examples=examples)
    values = row | {"version": name, "parts": new.to_json(), "settled": None, "created_at": timestamp()}
    if not old.shares_scores_with(new):
        values["family"] = name

    def change() -> None:
        db.execute(insert(versions), values)
        _change(db, job, version, successor=name, had_other_examples=True)

    db.transaction(change, durable=True)
