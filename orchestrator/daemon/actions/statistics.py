"""Works out the leaderboard's intervals and ties, and slices that were added later, on a thread of its own."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.checkpoints.copies.space import Space
from orchestrator.core.errors import describe, short_list
from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.scheduling.state import Track
from orchestrator.protocol.records import SliceScore, slicing_signature
from orchestrator.reports.standings import standings_of
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, example_records, jobs
from orchestrator.store.read.leaderboard import Ranking

_GATHER_SECONDS = 0.3
# While results keep coming, it takes no more of a core than this.
_SHARE_OF_TIME = 0.03
_RECORDS_AT_ONCE = 50


@dataclass(frozen=True)
class StandingsReady:
    job: str
    ranking: Ranking | None
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class SlicesReady:
    # By record.
    scores: dict[int, list[SliceScore]]
    signature: str


@dataclass(frozen=True)
class StatisticsProblem:
    """What is amiss with a job's statistics, if anything is."""

    job: str
    note: str | None


def _slice_again(db: Reader, job: str, wanted: list[tuple[int, str]], signature: str) -> tuple[SlicesReady, set[str]]:
    """Also returns the columns that some record lacks. Such a record is looked at again once the next result is in."""
    from orchestrator.analysis.slices import slice_scores
    from orchestrator.reports.evidence import ScoreStatistics

    evidence, found, missing = ScoreStatistics(db, job), {}, set()
    for evaluation_id, dataset in wanted:
        record, examples = (
            example_records.record_of(db, evaluation_id, dataset, with_answers=False),
            evidence.examples(evaluation_id, dataset),
        )
        if record is None or examples is None:
            continue
        scores = {metric: v for (own, metric), v in evaluations.scores(db, evaluation_id).items() if own == dataset}
        outcomes = {metric: o for (own, metric), o in evaluations.outcomes(db, evaluation_id).items() if own == dataset}
        found[record.id] = list(
            slice_scores(examples, scores, outcomes, evidence.measures, evidence.slices, evidence.group)
        )
        missing |= {name for name in filter(None, [*evidence.slices, evidence.group]) if examples.column(name) is None}
    return SlicesReady(found, "" if missing else signature), missing


class StatisticsUpdater(Action):
    def __init__(self, state: StateDir, space: Space, post: Callable[[object], None]) -> None:
        self._state, self._space, self._post = state, space, post
        self._changed = threading.Condition()
        self._to_rank: set[str] = set()
        self._to_slice: set[str] = set()
        self._lacking_columns: set[str] = set()
        self._closed = self._is_hurried = False
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def configured(self, job: str) -> None:
        with self._changed:
            self._to_rank.add(job)
            self._to_slice.add(job)
            self._changed.notify()

    def enrolled(self, track: Track) -> None:
        with self._changed:
            if not self._to_rank:
                self._changed.notify()
            self._to_rank.add(track.job)

    def scored(self, event: Scored) -> None:
        if event.track.job in self._lacking_columns or event.has_outdated_slices:
            self._lacking_columns.discard(event.track.job)
            self.configured(event.track.job)
        self.enrolled(event.track)

    def _rank(self, job: str) -> None:
        with open_database(self._state) as db:
            self._post(StandingsReady(job, *standings_of(db, job)))

    def _slice(self, job: str) -> None:
        with open_database(self._state) as db:
            summary = jobs.summary(db, job) or {}
            signature = slicing_signature(summary.get("slices", []), summary.get("group"))
            wanted = example_records.sliced_otherwise(db, job, signature) if signature else []
        missing: set[str] = set()
        for start in range(0, len(wanted), _RECORDS_AT_ONCE):
            if self._is_hurried or self._space.spare <= 0:
                return
            with open_database(self._state) as db:
                sliced, lacking = _slice_again(db, job, wanted[start : start + _RECORDS_AT_ONCE], signature)
            self._post(sliced)
            missing |= lacking
        if missing:
            self._lacking_columns.add(job)
        note = f"some results have no slices by {short_list(sorted(missing))}: their examples lack that column"
        self._post(StatisticsProblem(job, note if missing else None))

    def _follow(self) -> None:
        pause = _GATHER_SECONDS
        while not self._closed or self._to_rank:
            with self._changed:
                self._changed.wait_for(lambda: self._to_rank or self._closed)
                self._changed.wait_for(lambda: self._closed, pause)
                to_rank, to_slice, self._to_rank, self._to_slice = self._to_rank, self._to_slice, set(), set()
            began = time.thread_time()
            for job in to_rank:
                try:
                    self._rank(job)
                    pause = max(_GATHER_SECONDS, min(time.thread_time() - began, 1) / _SHARE_OF_TIME)
                    if job in to_slice:
                        self._slice(job)
                except Exception as error:
                    self._post(
                        StatisticsProblem(
                            job, f"cannot work out its intervals or slices: {describe(error)}; the scores are safe"
                        )
                    )

    def close(self, *, in_a_hurry: bool = True) -> None:
        """The leaderboard is always brought up to date. Slices that are left wait for the next start."""
        with self._changed:
            self._closed, self._is_hurried = True, in_a_hurry
            self._changed.notify()
        self._thread.join()
