"""Reads what is stored of jobs, their versions and their runs."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.config.parts import Parts
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.paths import shown
from orchestrator.protocol.task import Settled
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION


@dataclass(frozen=True)
class JobRecord:
    """What is stored of a job and its current version."""

    paused: bool
    settled: Settled
    # What the scores that it took over from an earlier version were based on, until it has settled the task itself.
    inherited: Settled = field(default_factory=Settled)
    # This says for each set which examples its scores are of.
    examples: dict[str, str] = field(default_factory=dict)
    # The bytes that an evaluation takes, as far as the last ones showed.
    wrote: int = 0


@dataclass(frozen=True)
class TrackRecord:
    """A track is one version of one job on one run."""

    id: int
    job: str
    run: str
    done: int
    version: str


def job_names(db: Reader, *, with_removed: bool = False) -> list[str]:
    return db.column("SELECT name FROM _jobs WHERE ? OR position IS NOT NULL ORDER BY position", with_removed)


def run_names(db: Reader) -> list[str]:
    return db.column("SELECT name FROM _runs ORDER BY name")


def jobs_of_run(db: Reader, run: str) -> list[str]:
    return db.column("SELECT DISTINCT job FROM _tracks t JOIN _runs r ON r.id = t.run_id WHERE r.name = ?", run)


def current_tracks(db: Reader, *, job: str | None = None, track_id: int | None = None) -> list[TrackRecord]:
    """Returns that job's tracks, or the track with that id, if they belong to the current version."""
    column = "t.job" if track_id is None else "t.id"
    value = job if track_id is None else track_id
    query = f"""SELECT t.id, t.job, r.name, t.done, t.version
        FROM _tracks t JOIN _runs r ON r.id = t.run_id {CURRENT_VERSION}"""
    return [TrackRecord(*row) for row in db.rows(f"{query} WHERE {column} = ?", value)]


def version_in_use(db: Reader, job: str) -> str | None:
    """Returns the version that is stored as the job's current one, or None for an unknown job."""
    return db.value("SELECT version FROM _jobs WHERE name = ?", job)


def resolve_version(db: Reader, job: str, version: str) -> str:
    """Returns the version that a config's hash stands for: its last successor, or itself if it has none."""
    successor = db.value("SELECT successor FROM _versions WHERE job = ? AND version = ?", job, version)
    return resolve_version(db, job, successor) if successor else version


def job_record(db: Reader, job: str) -> JobRecord:
    """Returns the job's record, which is empty for an unknown job.

    Until the current version has a score, its columns are those that the job last used.
    """
    query = """SELECT v.*, j.paused FROM _versions v JOIN _jobs j ON j.name = v.job
        WHERE j.name = ? ORDER BY v.version = j.version DESC, v.rowid DESC"""
    rows = db.rows(query, job)
    if not rows:
        return JobRecord(False, Settled())
    current = rows[0]
    all_settled = [Settled.from_json(row["settled"]) for row in rows]
    settled = all_settled[0]
    inherited = Settled()
    if not settled.descriptions:
        columns = next((other.columns for other in all_settled if other.columns), [])
        settled = replace(settled, columns=columns)
        for row, other in zip(rows, all_settled, strict=True):
            if row["family"] == current["family"] and other.descriptions:
                inherited = other
                break
    examples = Parts.from_json(current["parts"]).examples if current["parts"] else {}
    return JobRecord(bool(current["paused"]), settled, inherited, examples, current["wrote"])


def keys_of(db: Reader, job: str, version: str) -> dict[str, Any]:
    """Returns the config keys that are stored with that version of the job."""
    return json.loads(db.value("SELECT config FROM _versions WHERE job = ? AND version = ?", job, version))


def settled_of(db: Reader, job: str, version: str) -> Settled:
    """Returns what workers have found out about the task of that version of the job."""
    return Settled.from_json(db.value("SELECT settled FROM _versions WHERE job = ? AND version = ?", job, version))


def require_run(db: Reader, run: str) -> str:
    """Returns the run's name as it is stored, or raises OrchestratorError if there is no such run."""
    run = shown(run)
    names = run_names(db)
    if run not in names:
        raise OrchestratorError(f"there is no run {run!r}; the runs are {short_list(names, 20)}")
    return run


def could_be_one_run(db: Reader, old: str, new: str) -> bool:
    """Returns whether the new name has no checkpoints, or shares one with the old."""
    of_run = "SELECT c.name, c.digest FROM _checkpoints c JOIN _runs r ON r.id = c.run_id WHERE r.name = ?"
    return not db.value(of_run, new) or bool(db.value(f"{of_run} INTERSECT {of_run}", old, new))


def first_kept(db: Reader, job: str, run: str) -> int | None:
    """Returns the id of the evaluation whose kept copy ranks first for that job and run, or None."""
    return db.value("SELECT evaluation_id FROM best WHERE job = ? AND run = ? AND rank = 1", job, run)
