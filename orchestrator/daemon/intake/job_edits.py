"""Tells the database which jobs there are, and what a change to their keys means for their rows."""

from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from orchestrator.checkpoints.runs import is_watched
from orchestrator.checkpoints.steps import NAMING_RULES, resolve_step
from orchestrator.config.jobs import Job
from orchestrator.config.loading import parse_job
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version, Versioner
from orchestrator.core.errors import UsageError
from orchestrator.core.paths import absolute
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.read import jobs
from orchestrator.store.write import queue, registration, score_reuse, versions

_POLICY = ("select", "every", "max_evaluations", "step")
# These make no new version, but may be what a failed evaluation needed.
_MAY_MEND = ("id", "slices", "group", "hyperparameters")


def _summary(job: Job) -> dict[str, Any]:
    """What readers need to know of a job, since they do not read the config."""
    summary = job.model_dump(include={"kind", "watch", "interval", "repeat", "summaries", "hyperparameters", *_POLICY})
    summary |= job.description_keys | {"measures": job.measures, "ranking": job.ranking and asdict(job.ranking)}
    return summary | {"goal": job.goal and asdict(job.goal), "metrics": job.metric_names, "naming": NAMING_RULES}


@atomic
def register_jobs(db: Database, config: Config, in_use: dict[str, Version]) -> set[str]:
    """Returns the jobs that have got another version or another policy."""
    edited = set()
    for position, (name, job) in enumerate(config.jobs.items()):
        old, new = jobs.summary(db, name), _summary(job)
        if old and any(old.get(key) != new[key] for key in _POLICY):
            queue.reconsider_skipped(db, name)
            edited.add(name)
        if old and any((old.get(key) or None) != (new.get(key) or None) for key in _MAY_MEND):
            queue.reconsider_failed(db, name)
        if old and any(old.get(key) != new[key] for key in ("step", "naming")):
            queue.renumber(db, name, partial(resolve_step, job.step))
        version = in_use[name]
        if old and jobs.version_in_use(db, name) != version.id:
            edited.add(name)
        versions.register(db, name, version.id, job.model_dump(exclude_defaults=True, exclude={"on"}), version.parts)
        registration.register_job(db, name, version.id, position, new)
        score_reuse.reuse_scores(db, name, version.id)
        tracks = jobs.current_tracks(db, job=name)
        unwatched = [each.id for each in tracks if not is_watched(absolute(each.run, config.base), job, config.base)]
        registration.set_unwatched(db, name, unwatched)
    registration.retire_other_jobs(db, config.jobs)
    queue.cancel_outdated(db)
    return edited


def add_missing_parts(db: Database, config: Config, versioner: Versioner) -> None:
    """The first release stored none. They can be worked out from its keys, as long as its files are the same."""
    for name, version, keys in versions.current_without_parts(db):
        with suppress(UsageError):
            if keys.get("kind", "dataset") == "dataset":
                now = versioner.version(parse_job(keys, name), config)
                if now.parts and now.id == version:
                    versions.add_parts(db, name, version, now.parts)
