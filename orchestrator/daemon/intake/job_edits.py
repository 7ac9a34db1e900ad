"""Tells the database which jobs there are, and what a change to their keys means for their rows."""

from contextlib import suppress
from functools import partial

from orchestrator.checkpoints.runs import is_watched
from orchestrator.checkpoints.steps import NAMING_RULES, resolve_step
from orchestrator.config.jobs import Job
from orchestrator.config.loading import parse_job
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version, Versioner
from orchestrator.core.errors import UsageError
from orchestrator.core.paths import absolute
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import jobs
from orchestrator.store.read.job_summary import JobSummary, summary_of
from orchestrator.store.write import versions
from orchestrator.store.write.job_edits import JobEdit, apply_edits

_POLICY = ("select", "every", "max_evaluations", "step")
# These make no new version, but may be what a failed evaluation needed.
_MAY_MEND = ("id", "slices", "group", "hyperparameters", "keras_backend")


def _summary(job: Job) -> JobSummary:
    keys = job.model_dump(include={"kind", "repeat", "summaries", "setting", *_POLICY, *_MAY_MEND})
    return JobSummary(**keys, metrics=job.metric_names, measures=job.measures, naming=NAMING_RULES)


def _edit_of(db: Database, config: Config, name: str, version: Version) -> JobEdit:
    """Compares a job with what is stored of it, and returns what the store must change."""
    job = config.jobs[name]
    stored = summary_of(db, name)
    summary = _summary(job)

    def has_changed(*keys: str) -> bool:
        return stored != JobSummary() and any(getattr(stored, key) != getattr(summary, key) for key in keys)

    return JobEdit(
        name=name,
        version=version,
        keys=job.model_dump(exclude_defaults=True, exclude={"on"}),
        summary=summary,
        ranking=job.ranking,
        is_watched=lambda run: is_watched(absolute(run, config.base), job, config.base),
        reconsiders_skipped=has_changed(*_POLICY),
        reconsiders_failed=has_changed(*_MAY_MEND),
        new_steps=partial(resolve_step, job.step) if has_changed("step", "naming") else None,
    )


def register_jobs(db: Database, config: Config, in_use: dict[str, Version]) -> set[str]:
    """Stores the config's jobs. Returns the names of those that have another version or another policy."""
    edits = [_edit_of(db, config, name, in_use[name]) for name in config.jobs]
    edited = {edit.name for edit in edits if edit.reconsiders_skipped}
    edited |= {edit.name for edit in edits if jobs.version_in_use(db, edit.name) not in (None, edit.version.id)}
    apply_edits(db, edits)
    return edited


def add_missing_parts(db: Database, config: Config, versioner: Versioner) -> None:
    """Stores the parts of each current version that lacks them, as those of the first release do.

    They can be worked out from the version's keys, as long as its files are the same.
    """
    for name, version_id, keys in versions.current_without_parts(db):
        with suppress(UsageError):
            if keys.get("kind", "dataset") == "dataset":
                computed = versioner.version(parse_job(keys, name), config)
                if computed.parts and computed.id == version_id:
                    versions.add_parts(db, name, version_id, computed.parts)
