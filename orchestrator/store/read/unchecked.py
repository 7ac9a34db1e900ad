"""Tells whether a job has scores of an earlier release that this one has not checked yet."""

from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION

JOB_TRACKS = f"SELECT t.id FROM _tracks t {CURRENT_VERSION} WHERE t.job = :job"
UNCHECKED = f"track_id IN ({JOB_TRACKS}) AND is_unchecked = 1"
UNCHECKED_NOTE = (
    "its older scores are unchecked: an earlier release gave them, and this one may score differently. "
    "A start checks them if one of their checkpoints survives and can be scored"
)


def has_unchecked_scores(db: Reader, job: str) -> bool:
    query = f"SELECT 1 FROM _evaluations WHERE {UNCHECKED} AND +state = 'done' LIMIT 1"
    return bool(db.value(query.replace(":job", "?"), job))
