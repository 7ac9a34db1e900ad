"""Judges each run's health from the database, on a thread of its own."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.analysis.health.base import Finding
from orchestrator.analysis.health.quiet import Pace, judge_silence, usual_last_steps
from orchestrator.analysis.health.scores import BEHIND_SECONDS
from orchestrator.core.errors import describe
from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.actions.background import Background
from orchestrator.daemon.scheduling.state import Track
from orchestrator.reports.health import findings_of, read_pace
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import alerts, health, jobs
from orchestrator.store.read.health import WatchedTrack

_GATHER_SECONDS = 0.2
# While results keep coming, it takes no more of a core than this.
_SHARE_OF_TIME = 0.03
_LONGEST_PAUSE_SECONDS = 5.0
_UNHURRIED_SECONDS = 30.0


@dataclass(frozen=True)
class Judged:
    """Brings all that is wrong with one track, which the daemon's thread stores."""

    track_id: int
    findings: list[Finding]
    # The kinds of finding that rest on a checkpoint which this daemon saw being saved. Only they fire a hook.
    news_kinds: frozenset[str] = frozenset()
    has_ended: bool = False


@dataclass(frozen=True)
class HealthProblem:
    """Says why the runs cannot be judged. None clears the last problem."""

    problem: str | None


@dataclass(frozen=True)
class _Assessment:
    """What was last found in a track's rows."""

    findings: list[Finding]
    pace: Pace | None
    # The findings must be looked at again from this time on, even if no row changes.
    holds_until: float = math.inf
    problem: str | None = None


def _unhurried(moment: float) -> float:
    """Rounds a time up, so that many old runs share one look."""
    return moment if math.isinf(moment) else math.ceil(moment / _UNHURRIED_SECONDS) * _UNHURRIED_SECONDS


class HealthJudge(Action):
    """Judges a run again whenever its rows have changed, or enough time has passed, and posts what is new."""

    def __init__(self, state: StateDir, post: Callable[[Judged | HealthProblem], None], watching_since: float) -> None:
        self._state = state
        self._post = post
        # A checkpoint that was saved from this time on is news.
        self._started = watching_since
        self._look_again_at = math.inf
        # These three belong to the background thread.
        self._assessments: dict[int, _Assessment] = {}
        self._posted: dict[int, Judged] = {}
        self._problem: str | None = None
        # Each item is a run whose rows have changed. None stands for all runs, and "" for none.
        self._background = Background[str | None](self._judge, _GATHER_SECONDS)

    def run_changed(self, run: str) -> None:
        self._background.add(run)

    def configured(self, job: str) -> None:
        self._background.add(None)

    def enrolled(self, track: Track) -> None:
        self.run_changed(track.run)

    reordered = went_without = described = enrolled

    def scored(self, event: Scored) -> None:
        self.run_changed(event.track.run)

    def failed(self, track: Track, evaluation_id: int) -> None:
        self.run_changed(track.run)

    def beat(self) -> None:
        if time.time() >= self._look_again_at:
            self._look_again_at = math.inf
            self._background.add("")

    def _assess(self, db: Reader, job: str, track: WatchedTrack, *, standing: set[str]) -> _Assessment:
        entries = health.entries_of(db, track.id, *health.watched_score(db, job))
        if not entries or track.is_unwatched:
            return _Assessment([], None)
        pace = read_pace(db, job, track, entries)
        is_live = pace.saved_at >= self._started
        findings = findings_of(db, job, track, entries, standing=standing, is_live=is_live, now=time.time())
        losses = [finding.newest.ended_at for finding in findings if finding.kind == "behind"]
        return _Assessment(findings, pace, min(losses, default=math.inf) + BEHIND_SECONDS)

    def _judge_job(self, job: str, changed: set[str | None]) -> float:
        """Posts what is new of the job's tracks, and returns when their judgement would change by itself."""
        with open_database(self._state) as db:
            tracks = health.tracks_of(db, job)
            standing = {(alert.run, alert.kind) for alert in alerts.standing(db, job)}
            for track in tracks:
                earlier = self._assessments.get(track.id)
                if earlier is None or track.run in changed or time.time() >= earlier.holds_until:
                    kinds = {kind for run, kind in standing if run == track.run}
                    try:
                        self._assessments[track.id] = self._assess(db, job, track, standing=kinds)
                    except (ArithmeticError, ValueError) as error:
                        # One run's odd numbers must not silence the others' alerts.
                        self._assessments[track.id] = _Assessment([], None, problem=f"{track.run}: {describe(error)}")
        assessments = [self._assessments[track.id] for track in tracks]
        last_steps = usual_last_steps([each.pace for each in assessments if each.pace], time.time())
        times = [math.inf]
        for track, assessment in zip(tracks, assessments, strict=True):
            findings = list(assessment.findings)
            has_ended = False
            times.append(assessment.holds_until)
            if pace := assessment.pace:
                silence = judge_silence(pace, last_steps, time.time())
                has_ended = silence.has_ended
                is_live = pace.saved_at >= self._started
                times.append(silence.changes_at if is_live else _unhurried(silence.changes_at))
                if silence.finding and (is_live or (track.run, "quiet") in standing):
                    findings.append(silence.finding)
            news_kinds = frozenset(finding.kind for finding in findings if finding.newest.saved_at >= self._started)
            judged = Judged(track.id, findings, news_kinds, has_ended)
            if self._posted.get(track.id) != judged:
                self._posted[track.id] = judged
                self._post(judged)
        return min(times)

    def _judge(self, changed: set[str | None]) -> None:
        began = time.thread_time()
        if None in changed:
            self._assessments.clear()
            self._posted.clear()
        try:
            with open_database(self._state) as db:
                names = jobs.job_names(db)
            self._look_again_at = min([self._judge_job(job, changed) for job in names], default=math.inf)
            problem = next((each.problem for each in self._assessments.values() if each.problem), None)
        except Exception as error:
            problem = describe(error)
            self._assessments.clear()
            self._look_again_at = time.time() + _LONGEST_PAUSE_SECONDS
        if problem != self._problem:
            self._problem = problem
            self._post(HealthProblem(problem and f"alerts may be missing, since a run cannot be judged: {problem}"))
        self._background.pause_for_share(time.thread_time() - began, _SHARE_OF_TIME)
        self._background.pause = min(self._background.pause, _LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        """Judges what has changed, one last time."""
        self._background.close()
