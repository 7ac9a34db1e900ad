"""Works out the leaderboard's intervals and ties, and slices that were added later, on a thread of its own."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.checkpoints.copies.space import Space
from orchestrator.core.errors import describe, short_list
from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.actions.background import Background
from orchestrator.daemon.scheduling.state import Track
from orchestrator.protocol.records import SliceScore, slicing_signature
from orchestrator.reports.standings import standings_of
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, example_records
from orchestrator.store.read.job_summary import summary_of
from orchestrator.store.read.leaderboard import Standings

_GATHER_SECONDS = 0.3
# While results keep coming, it takes no more of a core than this.
_SHARE_OF_TIME = 0.03
_RECORDS_AT_ONCE = 50

Value = TypeVar("Value")


@dataclass(frozen=True)
class StandingsReady:
    """Brings a job's new rows for the leaderboard, which the daemon's thread stores."""

    standings: Standings


@dataclass(frozen=True)
class SlicesReady:
    """Brings slices that were worked out again, which the daemon's thread stores."""

    # These are by the id of their record.
    scores: dict[int, list[SliceScore]]
    signature: str


@dataclass(frozen=True)
class StatisticsProblem:
    """Says what is wrong with a job's statistics. A note of None clears the last one."""

    job: str
    note: str | None


def _slice_again(db: Reader, job: str, wanted: list[tuple[int, str]], signature: str) -> tuple[SlicesReady, set[str]]:
    """Returns the slices of the wanted evaluations and datasets, and the columns that some record lacks.

    Where a column is lacking, the records are looked at again once the next result is in.
    """
    from orchestrator.analysis.slices import slice_scores
    from orchestrator.reports.score_statistics import ScoreStatistics

    statistics = ScoreStatistics(db, job)
    by_record = {}
    missing = set()
    for evaluation_id, dataset in wanted:
        record = example_records.record_of(db, evaluation_id, dataset, with_answers=False)
        examples = statistics.examples(evaluation_id, dataset)
        if record is None or examples is None:
            continue
        scores = _of_dataset(evaluations.scores(db, evaluation_id), dataset)
        outcomes = _of_dataset(evaluations.outcomes(db, evaluation_id), dataset)
        by_record[record.id] = list(
            slice_scores(examples, scores, outcomes, statistics.measures, statistics.slices, statistics.group)
        )
        columns = filter(None, [*statistics.slices, statistics.group])
        missing |= {name for name in columns if examples.column(name) is None}
    return SlicesReady(by_record, "" if missing else signature), missing


def _of_dataset(values: Mapping[tuple[str, str], Value], wanted: str) -> dict[str, Value]:
    """Returns one dataset's values by metric, from those by dataset and metric."""
    return {metric: value for (dataset, metric), value in values.items() if dataset == wanted}


class StatisticsUpdater(Action):
    """Updates a job's standings and slices in the background, and posts them for the daemon to store."""

    def __init__(
        self, state: StateDir, space: Space, post: Callable[[StandingsReady | SlicesReady | StatisticsProblem], None]
    ) -> None:
        self._state = state
        self._space = space
        self._post = post
        self._lacking_columns: set[str] = set()
        self._is_hurried = False
        # Each item is a job, and whether its slices are out of date as well as its ranks.
        self._background = Background[tuple[str, bool]](self._update, _GATHER_SECONDS)

    def configured(self, job: str) -> None:
        self._background.add((job, True))

    def enrolled(self, track: Track) -> None:
        self._background.add((track.job, False))

    described = reordered = enrolled

    def scored(self, event: Scored) -> None:
        if event.track.job in self._lacking_columns or event.has_outdated_slices:
            self._lacking_columns.discard(event.track.job)
            self.configured(event.track.job)
        self.enrolled(event.track)

    def _update_standings(self, job: str) -> None:
        with open_database(self._state) as db:
            self._post(StandingsReady(standings_of(db, job)))

    def _update_slices(self, job: str) -> None:
        """Slices the job's records that were sliced by other columns, a few at a time."""
        with open_database(self._state) as db:
            summary = summary_of(db, job)
            signature = slicing_signature(summary.slices, summary.group)
            wanted = example_records.with_outdated_slices(db, job, signature) if signature else []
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

    def _update(self, outdated: set[tuple[str, bool]]) -> None:
        began = time.thread_time()
        for job in {job for job, _ in outdated}:
            try:
                self._update_standings(job)
                self._background.pause_for_share(time.thread_time() - began, _SHARE_OF_TIME)
                if (job, True) in outdated:
                    self._update_slices(job)
            except Exception as error:
                note = f"cannot work out its intervals or slices: {describe(error)}; the scores are safe"
                self._post(StatisticsProblem(job, note))

    def close(self, *, in_a_hurry: bool = True) -> None:
        """Brings the leaderboard up to date. In a hurry, the slices that are left wait for the next start."""
        self._is_hurried = in_a_hurry
        self._background.close()
