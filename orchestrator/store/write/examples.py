"""Writes records of examples, slices, the leaderboard's statistics and test results."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from orchestrator.core import limits
from orchestrator.core.formatting import storable, timestamp
from orchestrator.protocol.records import POSITION, Record, SliceScore
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.read.leaderboard import Standings


@atomic
def add_record(db: Database, evaluation_id: int, version: str, dataset: str, record: Record) -> None:
    """Stores what an evaluation recorded of one dataset's examples."""
    values = {
        "evaluation": evaluation_id,
        "version": version,
        "dataset": dataset,
        "set": record.example_set,
        "about": json.dumps(asdict(record.about)),
        "classes": json.dumps(record.classes),
        "confusion": json.dumps(record.confusion),
    }
    record_id = db.insert(
        """INSERT INTO _records VALUES (NULL, :evaluation, :dataset, :version, :dataset, :set, '', :about, :classes,
        :confusion)""",
        values,
    )
    if record.answers:
        db.change("INSERT INTO _answers VALUES (:id, :packed)", {"id": record_id, "packed": record.answers})
    for name, packed in record.columns.items():
        # An example keeps the position that it had when it was first seen.
        db.change(
            """INSERT INTO _example_columns VALUES (:set, :name, :packed) ON CONFLICT (example_set, name)
            DO UPDATE SET packed = :packed WHERE name != :position AND packed != :packed""",
            {"set": record.example_set, "name": storable(name), "packed": packed, "position": POSITION},
        )
    for place, png in record.pictures.items():
        values = {"set": record.example_set, "place": place, "png": png}
        db.change("INSERT OR IGNORE INTO _pictures VALUES (:set, :place, :png)", values)
    if record.sliced_by:
        set_slices(db, record_id, record.slices, record.sliced_by)


@atomic
def set_slices(db: Database, record_id: int, scores: Iterable[SliceScore], signature: str) -> None:
    """Stores these slices of a record, unless the record has been deleted.

    Its other slices stay, since only a worker could work them out again.
    """
    if db.value("SELECT 1 FROM _records WHERE id = ?", record_id):
        db.change("UPDATE _records SET sliced_by = :by WHERE id = :id", {"id": record_id, "by": signature})
        for score in scores:
            db.change(
                "INSERT OR REPLACE INTO _slices VALUES (:id, :column, :slice, :metric, :value, :examples, :low, :high)",
                {"id": record_id, **score._asdict()},
            )


@atomic
def replace_slices(db: Database, by_record: dict[int, list[SliceScore]], signature: str) -> None:
    """Stores slices that were worked out later, from the records."""
    for record_id, scores in by_record.items():
        set_slices(db, record_id, scores, signature)


@atomic
def set_standings(db: Database, standings: Standings) -> None:
    """Replaces the job's intervals, ties and settings, and stores the ranking if the job has none yet."""
    job = {"job": standings.job}
    if standings.ranking:
        values = job | {"ranking": json.dumps(standings.ranking._asdict())}
        db.change("UPDATE _jobs SET ranking = :ranking WHERE name = :job AND ranking IS NULL", values)
    for table in ("_standings", "_settings", "_setting_runs"):
        db.change(f"DELETE FROM {table} WHERE job = :job", job)
    for row in standings.runs:
        change = """INSERT INTO _standings SELECT id, :job, :low, :high, :tied, :optimism
            FROM _evaluations WHERE id = :evaluation_id"""
        db.change(change, row)
    for row in standings.settings:
        change = """INSERT INTO _settings
            VALUES (:job, :setting, :version, :rank, :runs, :metric, :mean, :std, :low, :high, :tied)"""
        db.change(change, row | {"version": standings.version})
    for setting, runs in standings.members.items():
        change = """INSERT INTO _setting_runs SELECT :job, id, :setting FROM _runs
            WHERE name IN (SELECT value FROM json_each(:runs))"""
        db.change(change, job | {"setting": setting, "runs": json.dumps(runs)})


def add_test(db: Database, evaluation_id: int, average: str, identity: str, data: str, scores: dict[str, Any]) -> None:
    """Stores the scores on test data of an evaluation's checkpoint, or of an average with it, and syncs them."""
    values = {
        "id": evaluation_id,
        "identity": identity + average,
        "data": storable(data),
        "scores": json.dumps(scores),
        "average": average,
    }
    change = """INSERT OR REPLACE INTO _tests SELECT id, :identity, :data, :scores, :at, :average
        FROM _evaluations WHERE id = :id"""
    db.transaction(lambda: db.change(change, values | {"at": timestamp()}), durable=True)


@atomic
def drop_oldest_records(db: Database, most: int = limits.RECORD_BYTES) -> None:
    """Deletes what the oldest evaluations have stored of each example, until the rest fits in `most` bytes.

    That of kept checkpoints and of each run's best stays.
    """
    if (db.value("PRAGMA page_count") - db.value("PRAGMA freelist_count")) * db.value("PRAGMA page_size") <= most:
        return
    query = """SELECT evaluation_id FROM (
            SELECT evaluation_id, is_spared, sum(bytes) OVER (ORDER BY is_spared DESC, evaluation_id DESC) AS total
            FROM (
                SELECT evaluation_id, sum(bytes) AS bytes, evaluation_id IN (
                    SELECT evaluation_id FROM _kept UNION SELECT evaluation_id FROM _standings
                ) AS is_spared FROM (
                    SELECT evaluation_id, length(packed) AS bytes FROM _answers JOIN _records x ON x.id = record_id
                    UNION ALL SELECT evaluation_id, length(packed) + coalesce(length(weights), 0) FROM _outcomes
                    UNION ALL SELECT evaluation_id, length(packed) + coalesce(length(weights), 0) FROM _earlier_scores
                    WHERE packed IS NOT NULL
                ) GROUP BY evaluation_id
            )
        ) WHERE total > ? AND NOT is_spared"""
    oldest = {"ids": json.dumps(db.column(query, most))}
    among_them = "evaluation_id IN (SELECT value FROM json_each(:ids))"
    db.change(f"DELETE FROM _answers WHERE record_id IN (SELECT id FROM _records WHERE {among_them})", oldest)
    db.change(f"DELETE FROM _outcomes WHERE {among_them}", oldest)
    db.change(f"UPDATE _earlier_scores SET packed = NULL, weights = NULL WHERE {among_them}", oldest)


@atomic
def drop_unused_example_sets(db: Database) -> None:
    """Deletes the columns and pictures of the example sets that no record refers to."""
    for table in ("_example_columns", "_pictures"):
        used = "SELECT example_set FROM _records WHERE example_set IS NOT NULL"
        db.change(f"DELETE FROM {table} WHERE example_set NOT IN ({used})", {})
