"""Reads evaluations, and what they recorded."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.protocol.messages import Outcomes
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, OLDEST_FIRST, ON_THE_LINE
from orchestrator.store.read import leaderboard

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp")
# By dataset and metric.
Scores = dict[tuple[str, str], float]


@dataclass(frozen=True)
class Evaluation:
    id: int
    job: str
    version: str
    run: str
    checkpoint: str
    step: int | None
    repeat: int
    state: str
    reason: str | None
    finished_at: str | None
    # Whether its checkpoint still lies whole in the run's directory.
    is_present: bool
    learning_rate: float | None
    is_abandoned: bool
    # An earlier evaluation of its track scored the same weights.
    is_alias: bool

    @property
    def title(self) -> str:
        step = "" if self.step is None else f", step {self.step}"
        return f"{self.run}/{self.checkpoint} (id {self.id}, job {self.job}{step})"

    def summary(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("id", "run", "job", "step", "checkpoint")}


class PhaseCost(NamedTuple):
    phase: str
    seconds: float
    peak_rss_mb: float | None


def select_evaluations(db: Reader, clauses: str, *parameters: object) -> list[Evaluation]:
    """For the other modules of the store."""
    columns = "e.id, t.job, t.version, r.name, c.name, e.step, e.repeat, e.state, e.reason, e.finished_at"
    columns += f", c.present, c.learning_rate, NOT ({ON_THE_LINE}), e.same_as NOT NULL"
    query = f"SELECT {columns} FROM {EVALUATIONS} {clauses}"
    return [Evaluation(*row) for row in db.rows(query, *parameters)]


def by_id(db: Reader, evaluation_id: int) -> Evaluation:
    return select_evaluations(db, "WHERE e.id = ?", evaluation_id)[0]


def in_current_version(db: Reader, evaluation_id: int) -> Evaluation | None:
    return next(iter(select_evaluations(db, f"{CURRENT_VERSION} WHERE e.id = ?", evaluation_id)), None)


def of_job(db: Reader, job: str, state: str) -> list[Evaluation]:
    """Of its current version."""
    return select_evaluations(db, f"{CURRENT_VERSION} WHERE t.job = ? AND e.state = ?", job, state)


def of_track(db: Reader, track_id: int, state: str) -> list[Evaluation]:
    """Oldest first."""
    return select_evaluations(db, f"WHERE t.id = ? AND e.state = ? ORDER BY {OLDEST_FIRST}", track_id, state)


def names_one(text: str) -> bool:
    """Whether it has the form of a name for an evaluation."""
    _, at, which = text.rpartition("@")
    return (which.isdecimal() and len(which) < 19) or which == "best" or (bool(at) and which == "latest")


def _best(db: Reader, run: str | None, job: str | None) -> list[Evaluation]:
    found = []
    for name in leaderboard.ranked_jobs(db, job):
        firsts = leaderboard.leaders(db, name, leaderboard.require_ranking(db, name))
        found += [by_id(db, each.evaluation_id) for each in firsts if run in (None, each.run)][:1]
    return found


def _latest(db: Reader, run: str, job: str | None) -> list[Evaluation]:
    query = "SELECT DISTINCT evaluation_id FROM latest WHERE run = ? AND job = coalesce(?, job)"
    return [by_id(db, evaluation_id) for evaluation_id in db.column(query, run, job)]


def require_done(evaluation: Evaluation) -> None:
    if evaluation.state != "done":
        raise OrchestratorError(f"evaluation {evaluation.id} is {evaluation.state}, so it has no scores")


def find(db: Reader, text: str, job: str | None = None) -> Evaluation:
    """By its id, or among current versions as RUN@STEP, RUN@best, RUN@latest or `best`."""
    run, at, which = text.rpartition("@")
    run = str(Path(run))
    if not names_one(text):
        raise UsageError(
            f"{text!r} names no evaluation; write its id, RUN@STEP as in runs/a@1000, RUN@best, RUN@latest or best"
        )
    if which == "best":
        found = _best(db, run if at else None, job)
    elif which == "latest":
        found = _latest(db, run, job)
    elif not at:
        found = select_evaluations(db, "WHERE e.id = ?", int(which))
    else:
        wanted = "r.name = ? AND e.step = ? AND t.job = coalesce(?, t.job)"
        found = select_evaluations(db, f"{CURRENT_VERSION} WHERE {wanted} ORDER BY e.id", run, int(which), job)
        found = [each for each in found if each.state == "done"] or found
        found = [each for each in found if not each.is_abandoned] or found
        found = [each for each in found if not each.is_alias] or found
    if not found:
        raise OrchestratorError(
            f"there is no evaluation {text}; list them with "
            'orchestrator query "SELECT id, run, job, step, state FROM evaluations"'
        )
    if len(found) > 1:
        choices = ", ".join(
            f"{each.id} (job {each.job}, {each.checkpoint}{', a repeat' * (each.repeat > 0)})" for each in found[:20]
        )
        with_job = "pass --job, or " if len({each.job for each in found}) > 1 else ""
        raise OrchestratorError(f"{text} is ambiguous; {with_job}give one of these ids: {choices}")
    return found[0]


def reasons(db: Reader) -> list[str]:
    """Of all evaluations that have one."""
    return db.column("SELECT reason FROM evaluations WHERE reason IS NOT NULL")


def scores(db: Reader, evaluation_id: int) -> Scores:
    """In the order in which they were recorded. SQLite stores NaN as NULL."""
    rows = db.rows("SELECT dataset, metric, value FROM _scores WHERE evaluation_id = ? ORDER BY rowid", evaluation_id)
    return {(dataset, metric): math.nan if value is None else value for dataset, metric, value in rows}


def outcomes(db: Reader, evaluation_id: int) -> dict[tuple[str, str], Outcomes]:
    """What it scored on each example."""
    query = "SELECT dataset, metric, examples, count, packed, weights FROM _outcomes WHERE evaluation_id = ?"
    return {(dataset, metric): Outcomes(*rest) for dataset, metric, *rest in db.rows(query, evaluation_id)}


def outcome(db: Reader, evaluation_id: int, dataset: str, metric: str) -> Outcomes | None:
    query = (
        "SELECT examples, count, packed, weights FROM _outcomes WHERE evaluation_id = ? AND dataset = ? AND metric = ?"
    )
    return next((Outcomes(*row) for row in db.rows(query, evaluation_id, dataset, metric)), None)


def finite_rewards(db: Reader, evaluation_id: int) -> list[float]:
    return db.column("SELECT reward FROM _episodes WHERE evaluation_id = ? AND abs(reward) < 9e999", evaluation_id)


def artifacts(db: Reader, evaluation_id: int) -> dict[str, str]:
    """Each one's path from the state directory, by its name."""
    return db.pairs("SELECT name, path FROM _artifacts WHERE evaluation_id = ? AND NOT is_lost", evaluation_id)


def saved_images(db: Reader, evaluation_id: int) -> list[tuple[str, str]]:
    """The artifacts that are named as images, each with its path."""
    return [
        (name, path) for name, path in artifacts(db, evaluation_id).items() if path.lower().endswith(_IMAGE_SUFFIXES)
    ]


def phase_costs(db: Reader, evaluation_id: int | None) -> list[PhaseCost]:
    query = "SELECT phase, seconds, peak_rss_mb FROM _phases WHERE evaluation_id = ? ORDER BY rowid"
    return [PhaseCost(*row) for row in db.rows(query, evaluation_id)]
