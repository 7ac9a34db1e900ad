"""Ranks a job's runs, each at its best checkpoint, with intervals and ties."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.analysis.selection import Contest, bundled
from orchestrator.config.ranking import Ranking
from orchestrator.core.errors import short_list
from orchestrator.core.formatting import counted, metric_label
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import hyperparameters, leaderboard
from orchestrator.store.read.leaderboard import Leader, Rival

# These limit the checkpoints whose examples are read besides each run's best: in the job, in each run, and in all.
_BEST_OF_ALL = 100
_BEST_OF_EACH_RUN = 3
_MOST_READ = 400


@dataclass
class Standing:
    """A run's row on the leaderboard.

    `tied` says whether the data cannot tell it from the winner, and is None without a test. `optimism` estimates how
    much the score is flattered by having been picked as the best of many.
    """

    job: str
    rank: int
    run: str
    step: int | None
    checkpoint: str
    metric: str
    value: float
    evaluation_id: int
    dataset: str
    low: float | None = None
    high: float | None = None
    tied: bool | None = None
    optimism: float | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return metric_label(self.dataset, self.metric)


def _choose_contestants(leaders: list[Leader], rivals: list[Rival]) -> list[Rival]:
    """Returns the checkpoints whose examples are read: each run's best, then the likeliest to have won instead."""
    by_run = defaultdict(list)
    for rival in rivals:
        by_run[rival.run].append(rival)
    chosen = [Rival(leader.evaluation_id, leader.run, leader.value) for leader in leaders]
    # A run's best is left out by its position, since it may be listed under another name of the same weights.
    others = [rival for rival in rivals[:_BEST_OF_ALL] if rival is not by_run[rival.run][0]]
    for leader in leaders:
        others += by_run[leader.run][1:_BEST_OF_EACH_RUN]
    room = max(0, _MOST_READ - len(chosen))
    return chosen + list(dict.fromkeys(others))[:room]


def _unread_merits(
    ranking: Ranking, rows: list[Standing], rivals: list[Rival], in_contest: Container[Rival]
) -> dict[str, list[float]]:
    """Returns, by run, the merits of the checkpoints that are neither in the contest nor their run's best."""
    merits = defaultdict(list)
    # The rivals come best first, so the first that is met of a run is that run's row.
    runs_not_met = {row.run for row in rows}
    for rival in rivals:
        if rival not in in_contest and rival.run not in runs_not_met:
            merits[rival.run].append(ranking.merit(rival.value))
        runs_not_met.discard(rival.run)
    return merits


def _add_statistics(
    statistics: ScoreStatistics, ranking: Ranking, rows: list[Standing], contestants: list[Rival], rivals: list[Rival]
) -> None:
    """Fills in each row's interval, tie and optimism. The contestants start with one for each row, in that order."""
    winner = None
    first_sample = None
    terms = {}
    for place, rival in enumerate(contestants):
        score = statistics.score_sample(rival.evaluation_id, ranking.dataset, ranking.metric, rival.value)
        if place == 0:
            winner = score
        if place < len(rows):
            rows[place].low, rows[place].high = statistics.interval(score) or (None, None)
        sample = statistics.aligned_sample(score, winner) if winner and score else None
        if sample:
            first_sample = first_sample or sample
            terms[rival] = bundled(sample.terms)
    if first_sample is None or first_sample.size < 1.5:
        return

    merits = [ranking.merit(rival.value) for rival in terms]
    contest = Contest(merits, np.array(list(terms.values())), first_sample)
    places = {rival: place for place, rival in enumerate(terms)}
    is_tied = contest.tied_with_the_first()
    unread = _unread_merits(ranking, rows, rivals, places)
    for row, rival in zip(rows, contestants, strict=False):
        if rival not in places:
            continue
        # The winner was picked from every run, and any other only from its own.
        if row.rank == 1:
            members = list(places.values())
            others = [merit for run_merits in unread.values() for merit in run_merits]
        else:
            members = [place for member, place in places.items() if member.run == row.run]
            others = unread.get(row.run, [])
        row.tied = bool(is_tied[places[rival]])
        row.optimism = contest.optimism(members, np.array(others))


def rank_runs(db: Reader, job: str, ranking: Ranking) -> list[Standing]:
    """Returns a job's leaderboard: a row for each run that has a finite score, the best first."""
    statistics = ScoreStatistics(db, job)
    leaders = leaderboard.leaders(db, job, ranking)
    settings = hyperparameters.shown_by_run(db, statistics.hyperparameter_file)
    rows = [
        Standing(
            job=job,
            rank=rank,
            run=leader.run,
            step=leader.step,
            checkpoint=leader.checkpoint,
            metric=ranking.metric,
            value=leader.value,
            evaluation_id=leader.evaluation_id,
            dataset=ranking.dataset,
            hyperparameters=settings.get(leader.run, {}),
        )
        for rank, leader in enumerate(leaders, start=1)
    ]
    rivals = leaderboard.rivals(db, job, ranking)
    with np.errstate(all="ignore"):
        _add_statistics(statistics, ranking, rows, _choose_contestants(leaders, rivals), rivals)
    return rows


def describe_winner(rows: list[Standing], names: dict[str, str] | None = None) -> str:
    """Returns sentences that say which checkpoint is first, and how sure that is. `names` may shorten the runs'."""
    names = names or {}
    winner, *tied = (names.get(row.run, row.run) for row in rows if row.tied or row.rank == 1)
    first = rows[0]
    if first.tied is None:
        return f"{winner} is first. Nothing is stored of each example for {first.label}, so there is no test of that."
    if len(rows) == 1:
        sentences = [f"{winner} is the only run."]
    else:
        sentences = [f"{winner} is first."]
        untested = sum(row.tied is None for row in rows)
        if tied:
            sentences.append(f"The data cannot tell it from {short_list(tied, 3)}.")
        if untested:
            sentences.append(f"There is no test against {counted(untested, 'other run')}.")
        if not tied and not untested:
            sentences.append("On these examples, its checkpoint is better than that of every other run.")
    if optimism := round(first.optimism or 0, 12):
        sentences.append(f"Picking it from many flatters its {first.label} by about {optimism:.2g}.")
    return " ".join(sentences)
