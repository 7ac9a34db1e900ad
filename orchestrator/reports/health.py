"""Applies the rules on a run's health to what is stored of it."""

import time
from collections.abc import Container
from functools import cache

from orchestrator.analysis.health import scores, witness
from orchestrator.analysis.health.base import Entry, Finding
from orchestrator.analysis.health.quiet import Pace, pace_of
from orchestrator.analysis.health.witness import Testimony
from orchestrator.analysis.intervals import Sample
from orchestrator.checkpoints.steps import epoch_in_name
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, health, hyperparameters, trainer_logs
from orchestrator.store.read.health import WatchedTrack
from orchestrator.store.read.job_summary import summary_of
from orchestrator.store.read.leaderboard import ranking_of

_WITNESSED_CHECKPOINTS = 100
_WITNESSED_POINTS = 10_000


def _disagreement(
    db: Reader, job: str, track: WatchedTrack, entries: list[Entry], dataset: str, *, is_standing: bool
) -> Finding | None:
    """Returns a finding for the first metric of the ranking set on which the trainer's log disagrees."""
    curves = trainer_logs.curves_of(db, track.run, lambda curve: bool(witness.our_name_for(curve)), _WITNESSED_POINTS)
    if not curves:
        return None
    places = trainer_logs.places_of(db, track.id, _WITNESSED_CHECKPOINTS)
    witnessed = [entry for entry in scores.scored(entries) if entry.evaluation_id in places]
    ours = [evaluations.scores(db, entry.evaluation_id) for entry in witnessed]
    statistics = ScoreStatistics(db, job)

    @cache
    def read_sample(evaluation_id: int, metric: str, value: float) -> Sample | None:
        score = statistics.score_sample(evaluation_id, dataset, metric, value)
        return statistics.aligned_sample(score, score) if score else None

    def sample_of(entry: Entry, testimony: Testimony) -> Sample | None:
        return read_sample(entry.evaluation_id, testimony.metric, testimony.ours)

    for metric in dict.fromkeys(metric for scored in ours[-1:] for name, metric in scored if name == dataset):
        values = [scored.get((dataset, metric), float("nan")) for scored in ours]
        where = [places[entry.evaluation_id] for entry in witnessed]
        found = witness.testimonies(metric, values, where, curves)
        # A log that is flushed late falls too far behind to be matched, and that is no reason to clear an alert.
        while is_standing and found and not any(found):
            count = len(found) * 2 // 3
            found = witness.testimonies(metric, values[:count], where[:count], curves)
        pairs = [(entry, testimony) for entry, testimony in zip(witnessed, found, strict=False) if testimony]
        if finding := witness.disagrees(pairs, sample_of):
            return finding
    return None


def findings_of(
    db: Reader,
    job: str,
    track: WatchedTrack,
    entries: list[Entry],
    *,
    standing: Container[str],
    is_live: bool,
    now: float,
) -> list[Finding]:
    """Returns all that is wrong with a track, except for its silence, which depends on its siblings too.

    `standing` has the kinds of its alerts so far.
    """
    dataset, metric = health.watched_score(db, job)
    findings = [
        scores.not_finite(entries, metric),
        scores.failing(entries),
        scores.unchanged(entries),
        scores.behind(entries, now),
        _disagreement(db, job, track, entries, dataset, is_standing="disagrees" in standing),
    ]
    was_worsening = "worsening" in standing
    # A finished run's backlog is judged only as a whole, since every further look at it risks a false alarm.
    is_whole = not any(entry.state in ("queued", "running") for entry in entries)
    if (ranking := ranking_of(db, job)) and (is_live or is_whole or was_worsening):
        is_reward = summary_of(db, job).kind == "episodes" or "reward" in metric or "return" in metric
        findings.append(scores.worsening(entries, ranking, is_reward=is_reward, is_standing=was_worsening))
    return [finding for finding in findings if finding]


def read_pace(db: Reader, job: str, track: WatchedTrack, entries: list[Entry]) -> Pace:
    """Returns how a run with at least one checkpoint has been saving, and what is known of its end."""
    settings = hyperparameters.of_run(db, track.run, summary_of(db, job).hyperparameters)
    planned_step, logged_at = trainer_logs.plan_and_time(db, track.run)
    return pace_of(
        entries,
        planned_step=planned_step or health.planned_step_of(db, scores.scored(entries)[-2:] or entries[-1:]),
        logged_at=min(logged_at, time.time()),
        settings=settings.shown() if settings else {},
        epoch_of=epoch_in_name,
        is_told_to_stop=track.is_told_to_stop,
    )
