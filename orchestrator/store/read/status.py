"""Reads what each job is doing from the counts that triggers keep, so the cost does not grow with the results."""

import json
import sqlite3
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from orchestrator.core.errors import short_list
from orchestrator.core.formatting import duration, epoch_seconds, natural_order
from orchestrator.protocol.task import Settled
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, NEWEST_FIRST
from orchestrator.store.read import alerts, unchecked
from orchestrator.store.read.alerts import Alert
from orchestrator.store.read.backlog import Backlog, backlog_of, note_on_lost, note_on_unscored
from orchestrator.store.read.job_summary import JobSummary
from orchestrator.store.read.jobs import job_record

COUNTED = ("queued", "running", "done", "failed", "skipped", "cancelled")
_MOST_WARNINGS = 5


@dataclass
class RunStatus:
    """How far a job's current version has come with one run."""

    track_id: int
    name: str
    counts: dict[str, int]
    waiting_for: str | None
    early_stop: str | None
    is_unwatched: bool = False
    # It has stopped saving, and is known to have ended there.
    has_ended: bool = False


@dataclass
class JobStatus:
    """A job's state, with what it is waiting for and the status of each of its runs."""

    name: str
    state: str
    waiting_for: str | None
    summary: JobSummary = field(default_factory=JobSummary)
    runs: list[RunStatus] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    next_tick_in: float | None = None
    earlier_results: int = 0
    settled: Settled = field(default_factory=Settled)
    backlog: Backlog = field(default_factory=Backlog)
    alerts: list[Alert] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        """The number of evaluations in each state, over all runs."""
        return {state: sum(run.counts[state] for run in self.runs) for state in COUNTED}

    @cached_property
    def gravest_alerts(self) -> dict[str, Alert]:
        """The gravest alert of each run that has one."""
        return {alert.run: alert for alert in reversed(self.alerts)}

    def is_finished(self, run: RunStatus) -> bool:
        """Returns whether the run has reached the job's `max_evaluations`."""
        return run.counts["done"] >= (self.summary.max_evaluations or float("inf"))


def _state_and_wait(job: JobStatus, row: sqlite3.Row, is_alive: bool, is_any_running: bool) -> tuple[str, str | None]:
    """Returns the job's state, and what it is waiting for."""
    counts = job.counts
    if row["paused"]:
        return "paused", f"`orchestrator resume {job.name}`"
    if row["held"]:
        return "held", f"a fix: {row['held']}"
    if job.runs and all(map(job.is_finished, job.runs)) and not counts["queued"]:
        return "finished", None
    if not is_alive:
        has_backlog = counts["queued"] or counts["running"]
        waiting_for = "`orchestrator start`" if has_backlog else row["waiting_for"]
        return "stopped", row["blocked_by"] or waiting_for
    if counts["running"]:
        return "running", None
    if not counts["queued"]:
        return "waiting", row["blocked_by"] or row["waiting_for"]
    if job.next_tick_in is None:
        return "queued", row["blocked_by"] or "a free worker"
    tick = f"the next tick, in {duration(max(1, round(job.next_tick_in)))}"
    waiting_for = f"a free worker or {tick}" if is_any_running else tick
    return "queued", row["blocked_by"] or waiting_for


def _notes_on_lost_copies(db: Reader, job: str) -> list[str]:
    """Returns a note if the job has lost kept copies whose originals are gone too."""
    query = f"""SELECT r.name || '/' || c.name FROM _kept k CROSS JOIN {EVALUATIONS} {CURRENT_VERSION}
        WHERE k.is_lost AND e.id = k.evaluation_id AND t.job = ? AND NOT c.present"""
    names = db.column(query, job)
    if not names:
        return []
    return [f"kept copies are gone, and so are their originals: {short_list(names, 3)}; their scores stay in `results`"]


def _notes_on_scores(db: Reader, job: str) -> list[str]:
    """Returns notes on why earlier scores have left the ranking, and whether those in it are unchecked."""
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
    """Returns the warnings of each run's newest result. None of them casts doubt on its scores."""
    query = "SELECT message FROM _logs WHERE evaluation_id = ? AND level = 'warning' ORDER BY id LIMIT ?"
    messages: list[str] = []
    for run in runs:
        if run.counts["done"]:
            latest = newest(db, run.track_id, "done")[0]
            messages += db.column(query, latest["id"], _MOST_WARNINGS)
    distinct = list(dict.fromkeys(messages))
    return [f"warning: {message}" for message in distinct[:_MOST_WARNINGS]]


def _run_status(track: sqlite3.Row, is_alive: bool) -> RunStatus:
    counts = {state: track[state] for state in COUNTED}
    if not is_alive:
        # What a dead daemon left running will be queued again.
        counts["queued"] += counts["running"]
        counts["running"] = 0
    early_stop = track["early_stop"] and json.loads(track["early_stop"])["reason"]
    flags = track["is_unwatched"], track["has_ended"]
    return RunStatus(track["id"], track["name"], counts, track["waiting_for"], early_stop, *flags)


def _is_behind(job: JobStatus) -> bool:
    """Returns whether more waits than the work at hand, which is what a tick will release or one for each run."""
    if job.state == "queued" and job.next_tick_in is not None:
        return False
    return job.backlog.unscored > (len(job.runs) if job.state in ("running", "queued") else 0)


def _job_status(db: Reader, row: sqlite3.Row, is_alive: bool, is_any_running: bool) -> JobStatus:
    summary = JobSummary.from_json(row["summary"])
    notes = json.loads(row["notes"] or "[]")
    job = JobStatus(row["name"], state="", waiting_for=None, summary=summary, notes=notes)
    query = (
        "SELECT t.*, r.name, r.waiting_for FROM _tracks t JOIN _runs r ON r.id = t.run_id WHERE job = ? ORDER BY r.name"
    )
    for track in db.rows(query, job.name):
        if track["version"] == row["version"]:
            job.runs.append(_run_status(track, is_alive))
        else:
            job.earlier_results += track["done"]
    job.settled = job_record(db, job.name).settled
    job.notes += _notes_on_lost_copies(db, job.name)
    job.notes += _notes_on_scores(db, job.name)
    job.alerts = alerts.standing(db, job.name)
    # The warnings of a run that has turned NaN would only repeat its alert.
    not_finite = {alert.run for alert in job.alerts if alert.kind == "not_finite"}
    job.notes += _warnings(db, [run for run in job.runs if run.name not in not_finite])
    job.runs.sort(key=lambda run: natural_order(run.name))
    if is_alive and row["next_tick_at"]:
        job.next_tick_in = max(0.0, epoch_seconds(row["next_tick_at"]) - time.time())
    job.state, job.waiting_for = _state_and_wait(job, row, is_alive, is_any_running)
    job.backlog = backlog_of(db, job.name)
    job.notes[:0] = note_on_lost(job.backlog)
    if _is_behind(job):
        job.notes[:0] = note_on_unscored(db, job.name, job.backlog, is_alive=is_alive)
    return job


def read_jobs(db: Reader, *, is_alive: bool) -> list[JobStatus]:
    """Returns the status of each job, in the config's order. `is_alive` says whether a daemon is running."""
    is_any_running = bool(db.value("SELECT 1 FROM _tracks WHERE running LIMIT 1"))
    rows = db.rows("SELECT * FROM _jobs WHERE position IS NOT NULL ORDER BY position")
    return [_job_status(db, row, is_alive, is_any_running) for row in rows]


def newest(db: Reader, track_id: int, state: str, count: int = 1) -> list[sqlite3.Row]:
    """Returns the rows of the track's newest evaluations in that state, with each checkpoint's name and time."""
    return db.rows(
        f"""SELECT e.*, c.name AS checkpoint, max(c.modified, coalesce(c.rewritten, 0)) AS saved_at
        FROM _evaluations e JOIN _checkpoints c ON c.id = e.checkpoint_id
        WHERE e.track_id = ? AND e.state = ? ORDER BY {NEWEST_FIRST} LIMIT ?""",
        track_id,
        state,
        count,
    )


class LastReason(NamedTuple):
    """Why a run's newest evaluation in some state is in that state."""

    id: int
    run: str
    checkpoint: str
    reason: str


def last_reasons(db: Reader, job: JobStatus, state: str, most: int = 3) -> list[LastReason]:
    """Returns the reason of each run's newest evaluation in that state, for the runs where that was most recent."""
    rows = [(run, newest(db, run.track_id, state)[0]) for run in job.runs if run.counts[state]]
    rows.sort(key=lambda pair: pair[1]["finished_at"] or "", reverse=True)
    return [LastReason(row["id"], run.name, row["checkpoint"], row["reason"]) for run, row in rows[:most]]
