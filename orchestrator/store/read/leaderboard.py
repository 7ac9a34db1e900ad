"""Reads each run's best checkpoint, and the scores that it was picked from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.config.ranking import Ranking, by_first_metric
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION
from orchestrator.store.read.jobs import job_names


class Leader(NamedTuple):
    """The best checkpoint of one run."""

    evaluation_id: int
    run: str
    step: int | None
    checkpoint: str
    value: float


class Rival(NamedTuple):
    """One of the scores that a job's best checkpoints were picked from."""

    evaluation_id: int
    run: str
    value: float


@dataclass
class Standings:
    """What has been worked out of a job's ranking, for the views. Each row is a dictionary by column."""

    job: str
    version: str | None
    ranking: Ranking | None
    runs: list[dict[str, Any]] = field(default_factory=list)
    settings: list[dict[str, Any]] = field(default_factory=list)
    # The runs of each setting.
    members: dict[str, list[str]] = field(default_factory=dict)


def ranking_of(db: Reader, job: str) -> Ranking | None:
    """Returns what the job is ranked by: its `best`, or else its first metric if that has a known direction."""
    stored = json.loads(db.value("SELECT ranking FROM _jobs WHERE name = ?", job) or "null")
    if stored:
        return Ranking(stored["dataset"], stored["metric"], stored["mode"])
    # Only a result tells what a job's own code records.
    name = first_score_name(db, job)
    return by_first_metric([name]) if name else None


def first_score_name(db: Reader, job: str) -> tuple[str, str] | None:
    """Returns the set and the metric of the first score in one of the job's results, or None if it has none."""
    query = f"""SELECT dataset, metric FROM _scores WHERE evaluation_id = (
        SELECT e.id FROM _tracks t {CURRENT_VERSION} JOIN _evaluations e ON e.track_id = t.id AND e.state = 'done'
        WHERE t.job = ? LIMIT 1) ORDER BY rowid LIMIT 1"""
    return next(((dataset, metric) for dataset, metric in db.rows(query, job)), None)


def require_ranking(db: Reader, job: str) -> Ranking:
    """Returns what the job is ranked by, or raises OrchestratorError if that is not known."""
    if ranking := ranking_of(db, job):
        return ranking
    raise OrchestratorError(
        f"the job {job!r} has no score yet, or it is not known which way its first metric is better; "
        'add best = { metric = "…", mode = "max" } to it, and run `orchestrator start --once`'
    )


def ranked_jobs(db: Reader, job: str | None) -> list[str]:
    """Returns the name of that job, or of all that can be ranked. Raises OrchestratorError if there is none."""
    names = job_names(db)
    if job is not None and job not in names:
        raise OrchestratorError(f"there is no job {job!r}; the jobs are {short_list(names, 20)}")
    wanted = [job] if job else names
    ranked = [name for name in wanted if ranking_of(db, name)]
    if not ranked:
        # This raises the error that says what is missing.
        require_ranking(db, wanted[0] if wanted else "")
    return ranked


def _leaders(db: Reader, column: str, value: object, ranking: Ranking) -> Iterator[Leader]:
    """Returns the best checkpoint of each current track that has that value in that column."""
    ranked = "s.ranked_in = t.id AND s.dataset = ?2 AND s.metric = ?3"
    extreme = "max" if ranking.mode == "max" else "min"
    top = f"SELECT {extreme}(value) FROM _scores s WHERE {ranked} AND value > -9e999 AND value < 9e999"
    query = f"""SELECT e.id, r.name, e.step, c.name, x.value FROM _tracks t {CURRENT_VERSION}
        CROSS JOIN _scores x ON x.rowid = (
            SELECT s.rowid FROM _scores s JOIN _evaluations e ON e.id = s.evaluation_id
            JOIN _checkpoints c ON c.id = e.checkpoint_id WHERE {ranked} AND s.value = ({top})
            ORDER BY coalesce(e.same_as, e.id), e.step IS NULL, c.name NOT GLOB '*[0-9]*', e.id LIMIT 1
        ) CROSS JOIN _evaluations e ON e.id = x.evaluation_id
        JOIN _runs r ON r.id = t.run_id JOIN _checkpoints c ON c.id = e.checkpoint_id WHERE t.{column} = ?1"""
    return map(Leader._make, db.rows(query, value, ranking.dataset, ranking.metric))


def leader_of(db: Reader, track_id: int, ranking: Ranking) -> Leader | None:
    return next(_leaders(db, "id", track_id, ranking), None)


def leaders(db: Reader, job: str, ranking: Ranking) -> list[Leader]:
    """Returns each run's best checkpoint, the best first, in the order of the view `leaderboard`."""
    unsorted = _leaders(db, "job", job, ranking)
    return sorted(unsorted, key=lambda leader: (-ranking.merit(leader.value), leader.evaluation_id))


def rivals(db: Reader, job: str, ranking: Ranking) -> list[Rival]:
    """Returns each of the job's finite scores of distinct weights, the best first."""
    direction = "DESC" if ranking.mode == "max" else ""
    query = f"""SELECT e.id, r.name, s.value FROM _tracks t {CURRENT_VERSION} JOIN _runs r ON r.id = t.run_id
        CROSS JOIN _scores s ON s.ranked_in = t.id CROSS JOIN _evaluations e ON e.id = s.evaluation_id
        WHERE t.job = ? AND s.dataset = ? AND s.metric = ? AND abs(s.value) < 9e999 AND e.same_as IS NULL
        ORDER BY s.value {direction}, e.id"""
    return list(map(Rival._make, db.rows(query, job, ranking.dataset, ranking.metric)))


def has_examples(db: Reader, job: str, ranking: Ranking) -> bool:
    """Returns whether any run's best checkpoint has something stored of each example."""
    query = "SELECT 1 FROM _outcomes WHERE evaluation_id = ?1 UNION ALL SELECT 1 FROM _records WHERE evaluation_id = ?1"
    return any(db.value(query, leader.evaluation_id) for leader in leaders(db, job, ranking))


def tests_of(db: Reader, job: str, identity: str) -> dict[tuple[int, str], dict[str, Any]]:
    """Returns the scores that `--test` stored for the data with that identity.

    Each is under an evaluation's id, and the name of the average that was tested, which is empty for a checkpoint.
    """
    query = """SELECT e.id, x.average, x.scores FROM _tests x JOIN _evaluations e ON e.id = x.evaluation_id
        JOIN _tracks t ON t.id = e.track_id WHERE t.job = ? AND x.identity = ? || x.average"""
    return {(id_, average): json.loads(text) for id_, average, text in db.rows(query, job, identity)}
