"""Stores each evaluation's place on its run's line of training, and finds those that scored the same weights."""

import math
import sqlite3
from collections.abc import Mapping

from orchestrator.analysis.history import History, Save, series_of
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.read import evaluations
from orchestrator.store.read.evaluations import Scores

ABANDONED = -1
# The same weights in another format may give scores that differ in their last digits.
_TOLERANCE = 1e-6

# The searches for the same weights share these pieces. ?1 is the track, ?2 the evaluation, and ?3 its step.
_SELECT = """SELECT e.id, coalesce(e.same_as, e.id) AS first, e.track_id, e.step, e.weights, c.name, c.digest,
        c.run_id FROM _checkpoints c JOIN _evaluations e ON e.checkpoint_id = c.id"""
_OTHERS = "+e.track_id = ?1 AND +e.state = 'done' AND e.repeat = 0 AND coalesce(e.same_as, e.id) != ?2"
_SAME_MOMENT = "(e.step IS ?3 OR e.step IS NULL OR ?3 IS NULL)"


def saves(db: Database, track_id: int) -> list[Save]:
    """Returns the track's checkpoints in the form that `history.trace` takes."""
    query = """SELECT e.id, c.name, e.step, e.step_source = 'stored', c.modified, c.scan,
        coalesce(twin.digest, c.digest), c.found IS NOT NULL, c.present, c.rewritten
        FROM _evaluations e JOIN _checkpoints c ON c.id = e.checkpoint_id
        LEFT JOIN _evaluations first ON first.id = e.same_as
        LEFT JOIN _checkpoints twin ON twin.id = first.checkpoint_id
        WHERE e.track_id = ? AND e.repeat = 0"""
    return [Save(*row) for row in db.rows(query, track_id)]


@atomic
def place(db: Database, track_id: int, history: History) -> int:
    """Stores each evaluation's position on the line of training, and returns how many have moved.

    The positions are the line's own ids in rising order, so a run that only went forward needs no change.
    """
    ids = [save.id for save in history.line]
    wanted = dict(zip(ids, sorted(ids), strict=True))
    wanted |= {save.id: ABANDONED for save in history.abandoned}
    query = "SELECT id, position, checkpoint_id FROM _evaluations WHERE track_id = ? AND repeat = 0"
    moved = [
        {"track": track_id, "checkpoint": checkpoint_id, "position": wanted[id_]}
        for id_, position, checkpoint_id in db.rows(query, track_id)
        if position != wanted[id_]
    ]
    for values in moved:
        db.change(
            "UPDATE _evaluations SET position = :position WHERE checkpoint_id = :checkpoint AND track_id = :track",
            values,
        )
    return len(moved)


def _are_alike(ours: Scores, theirs: Mapping[tuple[str, str], float]) -> bool:
    """Returns whether two evaluations have scores in common, and agree on all of those."""
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(math.isclose(ours[name], theirs[name], rel_tol=_TOLERANCE) for name in shared)


def first_with_same_weights(db: Database, evaluation_id: int, scores: Scores, weights: str | None) -> int | None:
    """Returns the id of the track's first other evaluation of the same weights, or None.

    `weights` is the worker's digest of them, if it has one.
    """
    evaluation = db.rows(f"{_SELECT} WHERE e.id = ?", evaluation_id)[0]
    is_finite = all(map(math.isfinite, scores.values()))
    # Weights that have turned NaN stay the same from step to step, and each of those steps is still a bad one.
    first = _first_with_same_digest(db, evaluation, at_any_step=is_finite)
    if first is not None:
        return first
    if not scores or not is_finite:
        return None
    return _first_with_same_scores(db, evaluation, scores, weights)


def have_same_files(db: Database, first: int, second: int) -> bool:
    """Returns whether two evaluations' checkpoints have the same digest."""
    query = """SELECT count(DISTINCT c.digest) FROM _evaluations e JOIN _checkpoints c ON c.id = e.checkpoint_id
        WHERE e.id IN (?, ?)"""
    return db.value(query, first, second) == 1


def note_same_weights(db: Database, evaluation_id: int, first: int) -> None:
    """Joins an evaluation to those of the same weights. They all go by the earliest, whichever was scored first."""
    if first < evaluation_id:
        db.change("UPDATE _evaluations SET same_as = :first WHERE id = :id", {"id": evaluation_id, "first": first})
        return
    query = """UPDATE _evaluations SET same_as = :id WHERE (id = :first OR same_as = :first) AND id != :id
        AND state = 'done' AND track_id = (SELECT track_id FROM _evaluations WHERE id = :id)"""
    db.change(query, {"id": evaluation_id, "first": first})


def _first_with_same_digest(db: Database, evaluation: sqlite3.Row, *, at_any_step: bool) -> int | None:
    """Searches for an evaluation whose checkpoint has the same digest as this one's."""
    query = f"{_SELECT} WHERE c.run_id = ?4 AND c.digest = ?5 AND {_OTHERS} AND (?6 OR {_SAME_MOMENT}) LIMIT 1"
    shared_parameters = (evaluation["track_id"], evaluation["id"], evaluation["step"])
    rows = db.rows(query, *shared_parameters, evaluation["run_id"], evaluation["digest"], at_any_step)
    return rows[0]["first"] if rows else None


def _first_with_same_scores(db: Database, evaluation: sqlite3.Row, scores: Scores, weights: str | None) -> int | None:
    """Searches for an evaluation of the same weights in other files, among those whose scores agree with these."""
    (dataset, metric), value = next(iter(scores.items()))
    margin = abs(value) * _TOLERANCE
    # Without both digests, equal scores show it only for another kind of name at the same step, as for `last`.
    query = f"""{_SELECT} JOIN _scores s ON s.evaluation_id = e.id
        WHERE s.ranked_in = ?1 AND s.dataset = ?4 AND s.metric = ?5 AND s.value BETWEEN ?6 AND ?7 AND {_OTHERS}
        AND coalesce(e.weights = ?8, {_SAME_MOMENT} AND coalesce(e.step, ?3) IS NOT NULL) ORDER BY e.id DESC"""
    shared_parameters = (evaluation["track_id"], evaluation["id"], evaluation["step"])
    for row in db.rows(query, *shared_parameters, dataset, metric, value - margin, value + margin, weights):
        is_proven = weights is not None and row["weights"] == weights
        is_candidate = is_proven or series_of(row["name"]) != series_of(evaluation["name"])
        if is_candidate and _are_alike(scores, evaluations.scores(db, row["id"])):
            return row["first"]
    return None
