"""Reads what is stored of each example, each class and each slice."""

import json
from typing import Any, NamedTuple

from orchestrator.protocol.records import RecordHeader
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, NEWEST_FIRST, ON_THE_LINE


class StoredRecord(NamedTuple):
    """What is stored of one evaluation's examples of one dataset. The answers are still packed."""

    id: int
    about: RecordHeader
    example_set: str | None
    answers: bytes | None


class ClassScore(NamedTuple):
    """An evaluation's scores for one class."""

    name: Any
    examples: float
    precision: float
    recall: float
    f1: float


class Confusion(NamedTuple):
    """One cell of a confusion matrix."""

    label: Any
    predicted: Any
    examples: float


class Slice(NamedTuple):
    """One metric's score, with its interval, on the examples that share a column's value."""

    name: str
    metric: str
    value: float | None
    examples: int
    low: float | None
    high: float | None


def record_of(db: Reader, evaluation_id: int, dataset: str, *, with_answers: bool = True) -> StoredRecord | None:
    """Returns the evaluation's record of that dataset, or None if it has none."""
    query = """SELECT id, about, example_set, iif(?, (SELECT packed FROM _answers WHERE record_id = id), NULL)
        FROM _records WHERE evaluation_id = ? AND dataset = ?"""
    rows = db.rows(query, with_answers, evaluation_id, dataset)
    if not rows:
        return None
    record_id, about, example_set, answers = rows[0]
    return StoredRecord(record_id, RecordHeader(**json.loads(about)), example_set, answers)


def datasets_of(db: Reader, evaluation_id: int) -> list[str]:
    """Returns the datasets of which the evaluation has a record."""
    query = "SELECT dataset FROM _records WHERE evaluation_id = ? AND dataset IS NOT NULL ORDER BY id"
    return db.column(query, evaluation_id)


def column(db: Reader, example_set: str, name: str) -> bytes | None:
    """Returns a column of an example set, still packed, or None if it is not stored."""
    return db.value("SELECT packed FROM _example_columns WHERE example_set = ? AND name = ?", example_set, name)


def picture(db: Reader, example_set: str, place: int) -> bytes | None:
    """Returns the PNG of the example at that place in the set, or None if it is not stored."""
    return db.value("SELECT png FROM _pictures WHERE example_set = ? AND place = ?", example_set, place)


def classes(db: Reader, evaluation_id: int, dataset: str) -> list[ClassScore]:
    query = "SELECT class, examples, precision, recall, f1 FROM classes WHERE evaluation_id = ? AND dataset = ?"
    return list(map(ClassScore._make, db.rows(query, evaluation_id, dataset)))


def confusion(db: Reader, evaluation_id: int, dataset: str) -> list[Confusion]:
    query = "SELECT label, predicted, examples FROM confusion WHERE evaluation_id = ? AND dataset = ?"
    return list(map(Confusion._make, db.rows(query, evaluation_id, dataset)))


def slices(db: Reader, evaluation_id: int, dataset: str) -> list[Slice]:
    query = "SELECT slice, metric, value, examples, low, high FROM slices WHERE evaluation_id = ? AND dataset = ?"
    return list(map(Slice._make, db.rows(query, evaluation_id, dataset)))


def with_outdated_slices(db: Reader, job: str, signature: str) -> list[tuple[int, str]]:
    """Returns the evaluation ids and datasets whose slices were worked out for other keys, the newest first."""
    query = f"""SELECT e.id, x.dataset FROM _tracks t {CURRENT_VERSION} JOIN _evaluations e ON e.track_id = t.id
        JOIN _records x ON x.evaluation_id = e.id
        WHERE t.job = ? AND x.dataset IS NOT NULL AND x.sliced_by != ? ORDER BY e.id DESC"""
    return [(id_, dataset) for id_, dataset in db.rows(query, job, signature)]


def late_in_the_run_of(db: Reader, evaluation_id: int, most: int) -> list[int]:
    """Returns the ids of the last evaluations on the line of training of this one's run, the newest first.

    It returns at most `most`, and none from the first half of the line.
    """
    query = f"""SELECT e.id FROM _evaluations e WHERE e.track_id = (SELECT track_id FROM _evaluations WHERE id = ?)
        AND e.state = 'done' AND e.repeat = 0 AND e.same_as IS NULL AND {ON_THE_LINE} ORDER BY {NEWEST_FIRST} LIMIT ?"""
    ids = db.column(query, evaluation_id, 2 * most)
    return ids[: (len(ids) + 1) // 2]


def episodes(db: Reader, evaluation_id: int) -> list[dict[str, Any]]:
    query = (
        "SELECT episode, seed, reward, length, terminated, truncated FROM _episodes WHERE evaluation_id = ? ORDER BY 1"
    )
    return list(map(dict, db.rows(query, evaluation_id)))
