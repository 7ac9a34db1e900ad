"""Each evaluation's place on its run's line of training, and which of them scored the same weights."""

import math
from collections.abc import Mapping

from orchestrator.analysis.history import History, Save, series_of
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.read import evaluations
from orchestrator.store.read.evaluations import Scores

ABANDONED = -1
# The same weights in another format may give scores that differ in their last digits.
_TOLERANCE = 1e-6


def saves(db: Database, track_id: int) -> list[Save]:
    query = """SELECT e.id, c.name, e.step, e.step_source = 'stored', c.modified, c.scan,
        coalesce(twin.digest, c.digest), c.found IS NOT NULL, c.present, c.rewritten
        FROM _evaluations e JOIN _checkpoints c ON c.id = e.checkpoint_id
        LEFT JOIN _evaluations first ON first.id = e.same_as
        LEFT JOIN _checkpoints twin ON twin.id = first.checkpoint_id
        WHERE e.track_id = ? AND e.repeat = 0"""
    return [Save(*row) for row in db.rows(query, track_id)]


@atomic
def place(db: Database, track_id: int, history: History) -> int:
    """Returns how many moved. Positions are the line's own ids, so a run that only went forward needs no change."""
    ids = [save.id for save in history.line]
    wanted = dict(zip(ids, sorted(ids), strict=True)) | {save.id: ABANDONED for save in history.abandoned}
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
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(math.isclose(ours[name], theirs[name], rel_tol=_TOLERANCE) for name in shared)


def first_with_same_weights(db: Database, evaluation_id: int, scores: Scores, weights: str | None) -> int | None:
    """The track's first other evaluation of these weights. `weights` is the worker's digest of them, if it has one."""
    select = """SELECT e.id, coalesce(e.same_as, e.id) AS first, e.track_id, e.step, e.weights, c.name, c.digest,
        c.run_id FROM _checkpoints c JOIN _evaluations e ON e.checkpoint_id = c.id"""
    ours = db.rows(f"{select} WHERE e.id = ?", evaluation_id)[0]
    others = "+e.track_id = ?1 AND +e.state = 'done' AND e.repeat = 0 AND coalesce(e.same_as, e.id) != ?2"
    # Weights that have turned NaN stay the same from step to step, and each of those steps is still a bad one.
    is_sound = all(map(math.isfinite, scores.values()))
    same_moment = "(e.step IS ?3 OR e.step IS NULL OR ?3 IS NULL)"
    known = ours["track_id"], evaluation_id, ours["step"]
    query = f"{select} WHERE c.run_id = ?4 AND c.digest = ?5 AND {others} AND (?6 OR {same_moment}) LIMIT 1"
    for row in db.rows(query, *known, ours["run_id"], ours["digest"], is_sound):
        return row["first"]
    if not scores or not is_sound:
        return None
    (dataset, metric), value = next(iter(scores.items()))
    margin = abs(value) * _TOLERANCE
    # Without both digests, equal scores show it only for another kind of name at the same step, as for `last`.
    query = f"""{select} JOIN _scores s ON s.evaluation_id = e.id
        WHERE s.ranked_in = ?1 AND s.dataset = ?4 AND s.metric = ?5 AND s.value BETWEEN ?6 AND ?7 AND {others}
        AND coalesce(e.weights = ?8, {same_moment} AND coalesce(e.step, ?3) IS NOT NULL) ORDER BY e.id DESC"""
    for row in db.rows(query, *known, dataset, metric, value - margin, value + margin, weights):
        is_proven = weights is not None and row["weights"] == weights
        if (is_proven or series_of(row["name"]) != series_of(ours["name"])) and _are_alike(
            scores, evaluations.scores(db, row["id"])
        ):
            return row["first"]
    return None
