"""Reads evaluations, and what they recorded."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.ranking import Ranking
from orchestrator.core.errors import OrchestratorError, UsageError, short_list
from orchestrator.protocol.messages import Outcomes
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, OLDEST_FIRST, ON_THE_LINE
from orchestrator.store.read import leaderboard
from orchestrator.store.read.jobs import require_run

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp")
# An evaluation's scores, by dataset and metric.
Scores = dict[tuple[str, str], float]


@dataclass(frozen=True)
class Evaluation:
    """One evaluation of one checkpoint by one version of a job, in any state."""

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
        """The words that name it in messages."""
        step = "" if self.step is None else f", step {self.step}"
        return f"{self.run}/{self.checkpoint} (id {self.id}, job {self.job}{step})"

    def summary(self) -> dict[str, object]:
        """Returns the fields that name it in JSON output."""
        return {key: getattr(self, key) for key in ("id", "run", "job", "step", "checkpoint")}


class PhaseCost(NamedTuple):
    """The time and memory that one phase of an evaluation took."""

    phase: str
    seconds: float
    peak_rss_mb: float | None


def select_evaluations(db: Reader, clauses: str, *parameters: object) -> list[Evaluation]:
    """Returns the evaluations that these SQL clauses select. It is only for the modules of the store."""
    columns = "e.id, t.job, t.version, r.name, c.name, e.step, e.repeat, e.state, e.reason, e.finished_at"
    columns += f", c.present, c.learning_rate, NOT ({ON_THE_LINE}), e.same_as NOT NULL"
    query = f"SELECT {columns} FROM {EVALUATIONS} {clauses}"
    return [Evaluation(*row) for row in db.rows(query, *parameters)]


def by_id(db: Reader, evaluation_id: int) -> Evaluation:
    return select_evaluations(db, "WHERE e.id = ?", evaluation_id)[0]


def in_current_version(db: Reader, evaluation_id: int) -> Evaluation | None:
    """Returns the evaluation if it belongs to its job's current version, and otherwise None."""
    return next(iter(select_evaluations(db, f"{CURRENT_VERSION} WHERE e.id = ?", evaluation_id)), None)


def of_job(db: Reader, job: str, state: str) -> list[Evaluation]:
    """Returns the evaluations of the job's current version that are in that state."""
    return select_evaluations(db, f"{CURRENT_VERSION} WHERE t.job = ? AND e.state = ?", job, state)


def of_track(db: Reader, track_id: int, state: str) -> list[Evaluation]:
    """Returns the track's evaluations that are in that state, the oldest first."""
    return select_evaluations(db, f"WHERE t.id = ? AND e.state = ? ORDER BY {OLDEST_FIRST}", track_id, state)


def is_evaluation_name(text: str) -> bool:
    """Returns whether the text has one of the forms that `find` takes."""
    _, at, which = text.rpartition("@")
    # A longer number may not fit in one of SQLite's integers.
    is_number = which.isdecimal() and len(which) < 19
    return is_number or which == "best" or (bool(at) and which == "latest")


def _best(db: Reader, run: str | None, job: str | None) -> list[Evaluation]:
    """Returns the best evaluation of that job or of each, in that run or in any."""
    best = []
    for name in leaderboard.ranked_jobs(db, job):
        ranking = leaderboard.require_ranking(db, name)
        leaders = leaderboard.leaders(db, name, ranking)
        in_run = [by_id(db, leader.evaluation_id) for leader in leaders if run in (None, leader.run)]
        best += in_run[:1]
    return best


def best_of_run(db: Reader, run: str, job: str | None) -> Evaluation:
    """Returns the best evaluation of a run that the user has named. Raises OrchestratorError unless there is one."""
    run = str(Path(run))
    require_run(db, run)
    matches = _best(db, run, job)
    if not matches:
        raise OrchestratorError(f"{run} has no finite score yet")
    if len(matches) > 1:
        raise OrchestratorError(
            f"several jobs score {run}; pass --job with one of {short_list(each.job for each in matches)}"
        )
    return matches[0]


def on_the_line_of(db: Reader, evaluation_id: int, ranking: Ranking) -> list[tuple[int, Evaluation, float]]:
    """Returns the scored checkpoints on the line of training of this evaluation's run, the oldest first.

    Each comes between the id of the first evaluation that had its weights, and its score in the ranking's metric.
    """
    track_id = db.value("SELECT track_id FROM _evaluations WHERE id = ?", evaluation_id)
    query = """SELECT e.id, coalesce(e.same_as, e.id), s.value FROM _evaluations e
        JOIN _scores s ON s.evaluation_id = e.id WHERE e.track_id = ? AND s.dataset = ? AND s.metric = ?"""
    rows = db.rows(query, track_id, ranking.dataset, ranking.metric)
    scored = {id_: (weights_id, math.nan if value is None else value) for id_, weights_id, value in rows}
    return [
        (scored[each.id][0], each, scored[each.id][1])
        for each in of_track(db, track_id, "done")
        if each.id in scored and each.repeat == 0 and not each.is_abandoned
    ]


def _latest(db: Reader, run: str, job: str | None) -> list[Evaluation]:
    """Returns the run's latest evaluation by that job or by each."""
    query = "SELECT DISTINCT evaluation_id FROM latest WHERE run = ? AND job = coalesce(?, job)"
    return [by_id(db, evaluation_id) for evaluation_id in db.column(query, run, job)]


def _at_step(db: Reader, run: str, step: int, job: str | None) -> list[Evaluation]:
    """Returns the run's evaluations at that step. It prefers those that are done, not abandoned, and no alias."""
    wanted = "r.name = ? AND e.step = ? AND t.job = coalesce(?, t.job)"
    matches = select_evaluations(db, f"{CURRENT_VERSION} WHERE {wanted} ORDER BY e.id", run, step, job)
    matches = [match for match in matches if match.state == "done"] or matches
    matches = [match for match in matches if not match.is_abandoned] or matches
    return [match for match in matches if not match.is_alias] or matches


def _ambiguous_error(text: str, matches: list[Evaluation]) -> OrchestratorError:
    choices = []
    for match in matches[:20]:
        repeat = ", a repeat" if match.repeat > 0 else ""
        choices.append(f"{match.id} (job {match.job}, {match.checkpoint}{repeat})")
    jobs = {match.job for match in matches}
    with_job = "pass --job, or " if len(jobs) > 1 else ""
    return OrchestratorError(f"{text} is ambiguous; {with_job}give one of these ids: {', '.join(choices)}")


def require_done(evaluation: Evaluation) -> None:
    if evaluation.state != "done":
        raise OrchestratorError(f"evaluation {evaluation.id} is {evaluation.state}, so it has no scores")


def find(db: Reader, text: str, job: str | None = None) -> Evaluation:
    """Returns the evaluation that a user has named by its id, or as RUN@STEP, RUN@best, RUN@latest or `best`.

    Only an id reaches beyond the current versions. Raises UsageError if the text has none of these forms, and
    OrchestratorError if it fits no evaluation or several.
    """
    run, at, which = text.rpartition("@")
    run = str(Path(run))
    if not is_evaluation_name(text):
        raise UsageError(
            f"{text!r} names no evaluation; write its id, RUN@STEP as in runs/a@1000, RUN@best, RUN@latest or best"
        )
    if which == "best":
        matches = _best(db, run if at else None, job)
    elif which == "latest":
        matches = _latest(db, run, job)
    elif not at:
        matches = select_evaluations(db, "WHERE e.id = ?", int(which))
    else:
        matches = _at_step(db, run, int(which), job)
    if not matches:
        raise OrchestratorError(
            f"there is no evaluation {text}; list them with "
            'orchestrator query "SELECT id, run, job, step, state FROM evaluations"'
        )
    if len(matches) > 1:
        raise _ambiguous_error(text, matches)
    return matches[0]


def reasons(db: Reader) -> list[str]:
    """Returns the reason of every evaluation that has one."""
    return db.column("SELECT reason FROM evaluations WHERE reason IS NOT NULL")


def scores(db: Reader, evaluation_id: int) -> Scores:
    """Returns the evaluation's scores, in the order in which they were recorded."""
    rows = db.rows("SELECT dataset, metric, value FROM _scores WHERE evaluation_id = ? ORDER BY rowid", evaluation_id)
    # SQLite stores NaN as NULL.
    return {(dataset, metric): math.nan if value is None else value for dataset, metric, value in rows}


def outcomes(db: Reader, evaluation_id: int) -> dict[tuple[str, str], Outcomes]:
    """Returns what the evaluation scored on each example, by dataset and metric."""
    query = "SELECT dataset, metric, examples, count, packed, weights FROM _outcomes WHERE evaluation_id = ?"
    return {(dataset, metric): Outcomes(*rest) for dataset, metric, *rest in db.rows(query, evaluation_id)}


def outcome(db: Reader, evaluation_id: int, dataset: str, metric: str) -> Outcomes | None:
    """Returns what the evaluation scored on each example for one metric, or None if that is not stored."""
    query = (
        "SELECT examples, count, packed, weights FROM _outcomes WHERE evaluation_id = ? AND dataset = ? AND metric = ?"
    )
    rows = db.rows(query, evaluation_id, dataset, metric)
    return Outcomes(*rows[0]) if rows else None


def finite_rewards(db: Reader, evaluation_id: int) -> list[float]:
    return db.column("SELECT reward FROM _episodes WHERE evaluation_id = ? AND abs(reward) < 9e999", evaluation_id)


def artifacts(db: Reader, evaluation_id: int) -> dict[str, str]:
    """Returns the path from the state directory of each artifact that is not lost, by its name."""
    return db.pairs("SELECT name, path FROM _artifacts WHERE evaluation_id = ? AND NOT is_lost", evaluation_id)


def saved_images(db: Reader, evaluation_id: int) -> list[tuple[str, str]]:
    """Returns the name and the path of each artifact whose file is named as an image."""
    paths = artifacts(db, evaluation_id)
    return [(name, path) for name, path in paths.items() if path.lower().endswith(_IMAGE_SUFFIXES)]


def phase_costs(db: Reader, evaluation_id: int | None) -> list[PhaseCost]:
    query = "SELECT phase, seconds, peak_rss_mb FROM _phases WHERE evaluation_id = ? ORDER BY rowid"
    return [PhaseCost(*row) for row in db.rows(query, evaluation_id)]
