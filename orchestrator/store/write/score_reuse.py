"""Hands a job's tracks on to its next version, where that shares scores with the last.

Such versions are a *family*. A family has one track for each run, under the name of the version that was current
last. So evaluations keep their ids, their copies and their artifacts. What each other version had scored lies in
`_earlier_scores`, and comes back from there when an edit is undone.
"""

from orchestrator.config.parts import Parts
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.fragments import COMPLETION
from orchestrator.store.tables import Cause
from orchestrator.store.write import versions

# The tracks of the new version, the rows that belong to their evaluations, and those of them that are of one score.
_TRACKS = "SELECT id FROM _tracks WHERE job = :job AND version = :version"
_IN_TRACKS = f"evaluation_id IN (SELECT id FROM _evaluations WHERE track_id IN ({_TRACKS}))"
_NAMED = f"{_IN_TRACKS} AND dataset = :dataset AND metric = :metric"
_KEPT_FOR = "json_extract(goal, '$[0]') = :dataset AND json_extract(goal, '$[1]') = :metric"
_PARTIAL_REASON = "it was scored before its job got other metrics or data, and has not been scored since"


@atomic
def reuse_scores(db: Database, job: str, version: str) -> None:
    """Moves the tracks of the version's family to it, with the scores that hold for it.

    It does nothing if no other version of the family has tracks.
    """
    query = """SELECT version, parts FROM _versions WHERE job = ?1 AND parts IS NOT NULL
        AND family = (SELECT family FROM _versions WHERE job = ?1 AND version = ?2)
        ORDER BY version = ?2 DESC, rowid DESC"""
    family = {name: Parts.from_json(text) for name, text in db.rows(query, job, version)}
    holders = db.column("SELECT DISTINCT version FROM _tracks WHERE job = ? AND version != ?", job, version)
    holder = next((name for name in holders if name in family), None)
    if holder is None:
        return
    names = {"job": job, "version": version, "holder": holder}
    # Scores that come back bring their examples along, for the next evaluation to be checked against.
    for member in (holder, *family):
        family[version] = family[version].with_examples_of(family[member])
    versions.note_examples(db, job, version, family[version].examples)
    db.change("UPDATE _tracks SET version = :version WHERE job = :job AND version = :holder", names)
    db.change(f"DELETE FROM _evaluations WHERE track_id IN ({_TRACKS}) AND repeat = {COMPLETION}", names)
    _archive_scores(db, names, family[holder], family[version])
    for earlier, parts in family.items():
        _restore_scores(db, names | {"earlier": earlier}, parts, family[version])
    _rename_records(db, names, family)
    covering = [name for name, parts in family.items() if parts.covers(family[version])]
    _set_states(db, names, covering)
    db.change(f"DELETE FROM _earlier_scores WHERE {_IN_TRACKS} AND version = :version", names)


def _archive_scores(db: Database, names: dict[str, str], old: Parts, new: Parts) -> None:
    """Copies every score to `_earlier_scores` under the old version, and deletes those that the new one lacks.

    Only the scores that are deleted take their outcomes along.
    """
    db.change(
        f"""INSERT INTO _earlier_scores (evaluation_id, version, dataset, metric, value, evaluated_at, is_partial)
        SELECT e.id, :holder, dataset, metric, value, finished_at, is_partial
        FROM _scores s JOIN _evaluations e ON e.id = s.evaluation_id WHERE {_IN_TRACKS} ORDER BY s.rowid""",
        names,
    )
    for dataset, metric in db.change(f"SELECT DISTINCT dataset, metric FROM _scores WHERE {_IN_TRACKS}", names):
        if old.score_in(new, (dataset, metric)) == (dataset, metric):
            continue
        named = names | {"dataset": dataset, "metric": metric}
        db.change(
            f"""UPDATE _earlier_scores AS x SET (examples, count, packed, weights) = (
                SELECT examples, count, packed, weights FROM _outcomes o
                WHERE o.evaluation_id = x.evaluation_id AND o.dataset = x.dataset AND o.metric = x.metric
            ) WHERE {_NAMED} AND version = :holder""",
            named,
        )
        # Another ranking under the same name must not displace the copies that were kept for these scores.
        db.change(f"UPDATE _kept SET goal = 'null' WHERE {_IN_TRACKS} AND {_KEPT_FOR}", named)
        for table in ("_scores", "_outcomes"):
            db.change(f"DELETE FROM {table} WHERE {_NAMED}", named)


def _restore_scores(db: Database, names: dict[str, str], old: Parts, new: Parts) -> None:
    """Copies the archived scores and outcomes of one earlier version back, where they hold for the new one."""
    query = f"SELECT dataset, metric FROM _earlier_scores WHERE {_IN_TRACKS} AND version = :earlier GROUP BY 1, 2"
    for dataset, metric in db.change(f"{query} ORDER BY min(rowid)", names):
        target = old.score_in(new, (dataset, metric))
        if target is None:
            continue
        named = names | {"dataset": dataset, "metric": metric, "target": target[0]}
        db.change(
            f"""INSERT OR IGNORE INTO _scores SELECT e.id, :target, metric, value, iif(e.repeat, NULL, e.track_id)
            FROM _earlier_scores JOIN _evaluations e ON e.id = evaluation_id WHERE {_NAMED} AND version = :earlier""",
            named,
        )
        db.change(
            f"""INSERT OR IGNORE INTO _outcomes SELECT evaluation_id, :target, metric, examples, count, packed, weights
            FROM _earlier_scores WHERE {_NAMED} AND version = :earlier AND packed IS NOT NULL""",
            named,
        )


def _rename_records(db: Database, names: dict[str, str], family: dict[str, Parts]) -> None:
    """Gives each record the name that its set has in the new version, or no name if that lacks the set.

    The slices of a metric that has changed are deleted, and are worked out again later where they can be.
    """
    db.change(f"UPDATE _records SET dataset = NULL, sliced_by = '' WHERE {_IN_TRACKS}", names)
    query = f"SELECT version, made_as FROM _records WHERE {_IN_TRACKS} GROUP BY 1, 2 ORDER BY max(id) DESC"
    new = family[names["version"]]
    holder = family[names["holder"]]
    for maker, made_as in db.change(query, names):
        dataset = family[maker].set_in(new, made_as)
        if dataset is None:
            continue
        values = names | {"maker": maker, "made_as": made_as}
        made = f"{_IN_TRACKS} AND version = :maker AND made_as = :made_as"
        has_one = "SELECT 1 FROM _records WHERE evaluation_id = x.evaluation_id AND dataset = :dataset"
        db.change(
            f"UPDATE _records AS x SET dataset = :dataset WHERE {made} AND NOT EXISTS ({has_one})",
            values | {"dataset": dataset},
        )
        sliced = f"FROM _slices WHERE record_id IN (SELECT id FROM _records WHERE {made})"
        for (metric,) in db.change(f"SELECT DISTINCT metric {sliced}", values):
            is_unchanged = family[maker].score_in(new, (made_as, metric)) and holder.has_metric_in(new, metric)
            if not is_unchanged:
                db.change(f"DELETE {sliced} AND metric = :metric", values | {"metric": metric})


def _set_states(db: Database, names: dict[str, str], covering: list[str]) -> None:
    """Sets each evaluation's state by the scores that it has under the new version.

    `covering` names the versions whose whole results have every score that the new one needs.
    """
    values = names | {"covering": f" {' '.join(covering)} ", "partial": _PARTIAL_REASON, "cause": Cause.SUPERSEDED}
    in_tracks = f"track_id IN ({_TRACKS})"
    earlier = "SELECT 1 FROM _earlier_scores x WHERE x.evaluation_id = e.id"
    was_scored = f"{in_tracks} AND EXISTS ({earlier})"
    was_whole = f"EXISTS ({earlier} AND NOT x.is_partial AND instr(:covering, ' ' || x.version || ' '))"
    has_scores = "EXISTS (SELECT 1 FROM _scores WHERE evaluation_id = e.id)"
    for change in (
        f"state = 'queued', phase = NULL WHERE {in_tracks} AND state = 'running'",
        # The edit may be what they needed.
        f"cause = :cause WHERE {in_tracks} AND state = 'failed'",
        f"is_partial = NOT {was_whole} WHERE {was_scored}",
        f"""state = 'done', cause = NULL, reason = iif(is_partial, :partial, NULL),
        finished_at = (SELECT max(evaluated_at) FROM _earlier_scores WHERE evaluation_id = e.id)
        WHERE {was_scored} AND {has_scores}""",
        f"state = 'skipped', cause = :cause, reason = :partial WHERE {was_scored} AND NOT {has_scores}",
    ):
        db.change(f"UPDATE _evaluations AS e SET {change}", values)
