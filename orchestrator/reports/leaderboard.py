"""A job's runs in order, each at its best checkpoint."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.analysis.selection import Contest, bundled
from orchestrator.config.ranking import Ranking
from orchestrator.core.errors import short_list
from orchestrator.core.formatting import counted, metric_label
from orchestrator.reports.evidence import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import hyperparameters
from orchestrator.store.read import leaderboard as leaders
from orchestrator.store.read.leaderboard import Leader, Rival

# Besides each run's best, the examples of so many checkpoints are read: of the whole job, and of each run.
_BEST_OF_ALL = 100
_BEST_OF_EACH_RUN = 3
_MOST_READ = 400


@dataclass
class Standing:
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


def _worth_reading(firsts: list[Leader], rivals: list[Rival]) -> list[Rival]:
    """The firsts, and then those most likely to have been picked in their place."""
    by_run = defaultdict(list)
    for rival in rivals:
        by_run[rival.run].append(rival)
    chosen = [Rival(each.evaluation_id, each.run, each.value) for each in firsts]
    # A run's own first may stand there under another name of the same weights.
    others = [rival for rival in rivals[:_BEST_OF_ALL] if rival is not by_run[rival.run][0]]
    others += [rival for each in firsts for rival in by_run[each.run][1:_BEST_OF_EACH_RUN]]
    return chosen + list(dict.fromkeys(others))[: max(0, _MOST_READ - len(chosen))]


def _add_statistics(
    evidence: ScoreStatistics, ranking: Ranking, rows: list[Standing], read: list[Rival], rivals: list[Rival]
) -> None:
    first, like, terms = None, None, {}
    for place, rival in enumerate(read):
        scored = evidence.scored(rival.evaluation_id, ranking.dataset, ranking.metric, rival.value)
        first = scored if place == 0 else first
        if place < len(rows):
            rows[place].low, rows[place].high = evidence.interval(scored) or (None, None)
        if first and scored and (sample := evidence.beside(scored, first)):
            like, terms[rival] = like or sample, bundled(sample.terms)
    if like is None or like.size < 1.5:
        return
    contest = Contest([ranking.merit(each.value) for each in terms], np.array(list(terms.values())), like)
    places, is_tied = {rival: place for place, rival in enumerate(terms)}, contest.tied_with_the_first()
    unread, seen = defaultdict(list), {row.run for row in rows}
    for rival in rivals:
        if rival not in places and rival.run not in seen:
            unread[rival.run].append(ranking.merit(rival.value))
        seen.discard(rival.run)
    for row, rival in ((row, rival) for row, rival in zip(rows, read, strict=False) if rival in places):
        # The winner was picked from every run, and any other only from its own.
        members = [place for each, place in places.items() if row.rank == 1 or each.run == row.run]
        others = [merit for run in (unread if row.rank == 1 else [row.run]) for merit in unread.get(run, ())]
        row.tied, row.optimism = bool(is_tied[places[rival]]), contest.optimism(members, np.array(others))


def leaderboard(db: Reader, job: str, ranking: Ranking) -> list[Standing]:
    evidence, firsts = ScoreStatistics(db, job), leaders.leaders(db, job, ranking)
    settings = hyperparameters.shown_by_run(db, evidence.hyperparameter_file)
    rows = [
        Standing(job, rank, run, step, checkpoint, ranking.metric, value, id_, ranking.dataset)
        for rank, (id_, run, step, checkpoint, value) in enumerate(firsts, start=1)
    ]
    for row in rows:
        row.hyperparameters = settings.get(row.run, {})
    rivals = leaders.rivals(db, job, ranking)
    with np.errstate(all="ignore"):
        _add_statistics(evidence, ranking, rows, _worth_reading(firsts, rivals), rivals)
    return rows


def in_words(rows: list[Standing], names: dict[str, str] | None = None) -> str:
    name, *tied = ((names or {}).get(row.run, row.run) for row in rows if row.tied or row.rank == 1)
    first = rows[0]
    if first.tied is None:
        return f"{name} is first. Nothing is stored of each example for {first.label}, so there is no test of that."
    untested = sum(row.tied is None for row in rows)
    rest = f"The data cannot tell it from {short_list(tied, 3)}." if tied else "It stands alone."
    if untested:
        rest = f"{rest if tied else ''} There is no test against {counted(untested, 'other run')}.".strip()
    optimism = round(first.optimism or 0, 12)
    flattery = f" Picking it from many flatters its {first.label} by about {optimism:.2g}." if optimism else ""
    return f"{name} is first. {rest}{flattery}" if len(rows) > 1 else f"{name} is the only run.{flattery}"
