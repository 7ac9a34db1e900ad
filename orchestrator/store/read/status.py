"""What each job is doing, from the counts that triggers keep. The cost does not grow with the results."""

import json
import re
import sqlite3
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.core.errors import short_list
from orchestrator.core.formatting import duration, epoch_seconds
from orchestrator.protocol.task import Settled
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, NEWEST_FIRST
from orchestrator.store.read import unchecked
from orchestrator.store.read.job_summary import JobSummary
from orchestrator.store.read.jobs import job_record

COUNTED = ("queued", "running", "done", "failed", "skipped", "cancelled")
_MOST_WARNINGS = 5


@dataclass
class RunStatus:
    track_id: int
    name: str
    counts: dict[str, int]
    waiting_for: str | None
    early_stop: str | None
    is_unwatched: bool = False


@dataclass
class JobStatus:
    name: str
    state: str
    waiting_for: str | None
    summary: JobSummary = field(default_factory=JobSummary)
    runs: list[RunStatus] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    next_tick_in: float | None = None
    earlier_results: int = 0
    settled: Settled = field(default_factory=Settled)

    @property
    def counts(self) -> dict[str, int]:
        return {state: sum(run.counts[state] for run in self.runs) for state in COUNTED}

    def is_finished(self, run: RunStatus) -> bool:
        return run.counts["done"] >= (self.summary.max_evaluations or float("inf"))


def _describe(job: JobStatus, row: sqlite3.Row, is_alive: bool, is_any_running: bool) -> tuple[str, str | None]:
    counts = job.counts
    if row["paused"]:
        return "paused", f"`orchestrator resume {job.name}`"
    if row["held"]:
        return "held", f"a fix: {row['held']}"
    if job.runs and all(map(job.is_finished, job.runs)) and not counts["queued"]:
        return "finished", None
    if not is_alive:
        has_backlog = counts["queued"] or counts["running"]
        return "stopped", row["blocked_by"] or ("`orchestrator start`" if has_backlog else row["waiting_for"])
    if counts["running"]:
        return "running", None
    if not counts["queued"]:
        return "waiting", row["blocked_by"] or row["waiting_for"]
    if job.next_tick_in is None:
        return "queued", row["blocked_by"] or "a free worker"
    tick = f"the next tick, in {duration(max(1, round(job.next_tick_in)))}"
    return "queued", row["blocked_by"] or (f"a free worker or {tick}" if is_any_running else tick)


def _lost_copies(db: Reader, job: str) -> list[str]:
    query = f"""SELECT r.name || '/' || c.name FROM _kept k CROSS JOIN {EVALUATIONS} {CURRENT_VERSION}
        WHERE k.is_lost AND e.id = k.evaluation_id AND t.job = ? AND NOT c.present"""
    if not (names := db.column(query, job)):
        return []
    return [f"kept copies are gone, and so are their originals: {short_list(names, 3)}; their scores stay in `results`"]


def _notes_on_scores(db: Reader, job: str) -> list[str]:
    """Says why earlier scores have left the ranking, and whether those in it are unchecked."""
    query = """SELECT new.created_at, old.had_other_examples, old.failed_its_recheck FROM _jobs j
        JOIN _versions new ON new.job = j.name AND new.version = j.version
        JOIN _versions old ON old.job = j.name AND old.successor = new.version WHERE j.name = ?"""
    notes = [unchecked.UNCHECKED_NOTE] if unchecked.has_unchecked_scores(db, job) else []
    for created_at, had_other_examples, failed_its_recheck in db.rows(query, job):
        since = f"{created_at[:19]}Z"
        if had_other_examples:
            notes.append(
                f"its data function has given other examples since {since}; "
                "the scores of the earlier ones are in `all_results`"
            )
        if failed_its_recheck:
            notes.append(
                f"an earlier release scored it differently, so the checkpoints that survived on {since} "
                "are scored again; the older scores are in `all_results`"
            )
    return notes


def _warnings(db: Reader, runs: list[RunStatus]) -> list[str]:
    """Returns those of each run's newest result. None of them casts doubt on its scores."""
    query = "SELECT message FROM _logs WHERE evaluation_id = ? AND level = 'warning' ORDER BY id LIMIT ?"
    found: list[str] = []
    for run in (run for run in runs if run.counts["done"]):
        found += db.column(query, newest(db, run.track_id, "done")[0]["id"], _MOST_WARNINGS)
    return [f"warning: {message}" for message in dict.fromkeys(found)][:_MOST_WARNINGS]


def read_jobs(db: Reader, *, is_alive: bool) -> list[JobStatus]:
    jobs, is_any_running = [], bool(db.value("SELECT 1 FROM _tracks WHERE running LIMIT 1"))
    for row in db.rows("SELECT * FROM _jobs WHERE position IS NOT NULL ORDER BY position"):
        job = JobStatus(
            row["name"], "", None, JobSummary.from_json(row["summary"]), notes=json.loads(row["notes"] or "[]")
        )
        query = (
            "SELECT t.*, r.name, r.waiting_for FROM _tracks t JOIN _runs r ON "
            "r.id = t.run_id WHERE job = ? ORDER BY r.name"
        )
        for track in db.rows(query, job.name):
            if track["version"] != row["version"]:
                job.earlier_results += track["done"]
                continue
            counts = {state: track[state] for state in COUNTED}
            if not is_alive:  # What a dead daemon left running will be queued again.
                counts |= {"queued": counts["queued"] + counts["running"], "running": 0}
            stop = track["early_stop"] and json.loads(track["early_stop"])["reason"]
            job.runs.append(
                RunStatus(track["id"], track["name"], counts, track["waiting_for"], stop, track["is_unwatched"])
            )
        job.settled = job_record(db, job.name).settled
        job.notes += _lost_copies(db, job.name) + _notes_on_scores(db, job.name) + _warnings(db, job.runs)
        job.runs.sort(
            key=lambda run: [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", run.name)]
        )
        if is_alive and row["next_tick_at"]:
            job.next_tick_in = max(0.0, epoch_seconds(row["next_tick_at"]) - time.time())
        job.state, job.waiting_for = _describe(job, row, is_alive, is_any_running)
        jobs.append(job)
    return jobs


def newest(db: Reader, track_id: int, state: str, count: int = 1) -> list[sqlite3.Row]:
    return db.rows(
        f"""SELECT e.*, c.name AS checkpoint FROM _evaluations e JOIN _checkpoints c ON c.id = e.checkpoint_id
        WHERE e.track_id = ? AND e.state = ? ORDER BY {NEWEST_FIRST} LIMIT ?""",
        track_id,
        state,
        count,
    )


class LastReason(NamedTuple):
    id: int
    run: str
    checkpoint: str
    reason: str


def last_reasons(db: Reader, job: JobStatus, state: str, most: int = 3) -> list[LastReason]:
    """The newest of each run, for the runs where that was most recent."""
    rows = [(run, newest(db, run.track_id, state)[0]) for run in job.runs if run.counts[state]]
    rows.sort(key=lambda pair: pair[1]["finished_at"] or "", reverse=True)
    return [LastReason(row["id"], run.name, row["checkpoint"], row["reason"]) for run, row in rows[:most]]
