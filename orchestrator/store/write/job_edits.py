"""Stores the config's jobs, and what an edit of them means for the rows that they have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.checkpoints.steps import Step
from orchestrator.config.ranking import Ranking
from orchestrator.config.versions import Version
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.read import jobs
from orchestrator.store.read.job_summary import JobSummary
from orchestrator.store.write import queue, registration, score_reuse, versions


@dataclass(frozen=True, kw_only=True)
class JobEdit:
    """One job as the edited config has it."""

    name: str
    version: Version
    keys: dict[str, Any]
    summary: JobSummary
    ranking: Ranking | None
    is_watched: Callable[[str], bool]
    # Whether the checkpoints that it skipped, and those that failed, get another chance.
    reconsiders_skipped: bool
    reconsiders_failed: bool
    # This is set where the rule for steps has changed. It gets a checkpoint's name and its stored step.
    new_steps: Callable[[str, int | None], Step] | None


@atomic
def apply_edits(db: Database, edits: list[JobEdit]) -> None:
    """Makes these the jobs, in this order. Any other job is retired, and keeps its results."""
    for position, edit in enumerate(edits):
        name = edit.name
        version = edit.version
        if edit.reconsiders_skipped:
            queue.reconsider_skipped(db, name)
        if edit.reconsiders_failed:
            queue.reconsider_failed(db, name)
        if edit.new_steps:
            queue.renumber(db, name, edit.new_steps)
        versions.register(db, name, version.id, edit.keys, version.parts)
        registration.register_job(db, name, version.id, position, edit.summary, edit.ranking)
        score_reuse.reuse_scores(db, name, version.id)
        unwatched = [track.id for track in jobs.current_tracks(db, job=name) if not edit.is_watched(track.run)]
        registration.set_unwatched(db, name, unwatched)
    registration.retire_other_jobs(db, [edit.name for edit in edits])
    queue.cancel_outdated(db)
