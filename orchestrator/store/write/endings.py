"""Stores how an evaluation ended. Each ending is one transaction."""

from dataclasses import dataclass, replace

from orchestrator.protocol.messages import Report, Result
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.tables import Cause
from orchestrator.store.write import best, examples, identity, lineage, queue, results, versions
from orchestrator.store.write.best import RankChange, Ranks


@dataclass(frozen=True, kw_only=True)
class Finished:
    """An evaluation that has produced a result, with all that is to be stored of it."""

    # The row that gets the result. It differs from the report's where another row made the attempt.
    evaluation_id: int
    job: str
    version: str
    # This is None for a repeat, whose scores rank nothing.
    track_id: int | None
    report: Report
    result: Result
    finished_at: str
    # The evaluation that the same weights go by, if they have been scored before.
    same_as: int | None
    rank_change: RankChange | None


def commit_result(db: Database, finished: Finished) -> Ranks | None:
    """Stores the scores, the examples, the `done` state and the ranks at once, and syncs them to the disk."""
    evaluation_id = finished.evaluation_id
    result = finished.result

    def store() -> Ranks | None:
        results.clear_partial_result(db, evaluation_id, finished.report.evaluation_id)
        results.add_result(
            db,
            replace(finished.report, evaluation_id=evaluation_id),
            result,
            ranked_in=finished.track_id,
            finished_at=finished.finished_at,
        )
        if finished.same_as:
            lineage.note_same_weights(db, evaluation_id, finished.same_as)
        for dataset, record in result.records.items():
            examples.add_record(db, evaluation_id, finished.version, dataset, record)
        if result.settled:
            versions.settle(db, finished.job, finished.version, result.settled)
        if result.examples and finished.track_id is not None:
            versions.note_examples(db, finished.job, finished.version, result.examples)
        ranks = best.change_ranks(db, finished.rank_change) if finished.rank_change else None
        identity.count_change(db)
        return ranks

    return db.transaction(store, durable=True)


@atomic
def fail(db: Database, report: Report, reason: str) -> None:
    """Closes an evaluation that will not be tried again."""
    results.add_usage(db, report)
    results.add_log(db, report.evaluation_id, "error", reason)
    queue.close(db, [report.evaluation_id], "failed", reason)


@atomic
def put_back_for_a_retry(db: Database, report: Report, reason: str, attempts: int) -> None:
    """Queues an evaluation again after an attempt that counts."""
    results.add_usage(db, report)
    results.add_log(db, report.evaluation_id, "error", reason)
    queue.put_back(db, report.evaluation_id, reason, attempts)


@atomic
def put_back_while_held(db: Database, report: Report, reason: str, attempts: int) -> None:
    """Queues an evaluation again that has just shown why its job cannot run."""
    results.add_progress(db, report)
    results.add_log(db, report.evaluation_id, "error", reason)
    queue.put_back(db, report.evaluation_id, reason, attempts)


@atomic
def close_waiting(
    db: Database, ids: list[int], state: str, reason: str, cause: Cause | None, to_delete: list[int]
) -> None:
    """Closes rows that have not run, and deletes those in `to_delete`, which have nothing to tell."""
    queue.close(db, ids, state, reason, cause)
    queue.drop(db, to_delete)
