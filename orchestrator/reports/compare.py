"""Two evaluations side by side."""

from dataclasses import dataclass

from orchestrator.analysis.intervals import Interval
from orchestrator.config.metric_names import natural_mode
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.formatting import metric_label
from orchestrator.reports.evidence import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, leaderboard
from orchestrator.store.read.evaluations import Evaluation


@dataclass(frozen=True)
class Comparison:
    metric: str
    a: float
    b: float
    interval: Interval | None
    verdict: str


def _verdict(interval: Interval | None, mode: str | None) -> str:
    if interval is None:
        return "no test"
    if interval.tied:
        return "tied"
    if mode is None:
        return "A is higher" if interval.low > 0 else "B is higher"
    return "A is better" if (interval.low > 0) == (mode == "max") else "B is better"


def compare(db: Reader, a: Evaluation, b: Evaluation, *, with_gate: bool = False) -> list[Comparison]:
    """`with_gate` gives the metric that ranks the job an interval even if it is no mean over examples."""
    for each in (a, b):
        evaluations.require_done(each)
    ours, theirs = (evaluations.scores(db, each.id) for each in (a, b))
    evidence, ranking, comparisons = ScoreStatistics(db, a.job), leaderboard.ranking_of(db, a.job), []
    for name in (name for name in ours if name in theirs):
        from_record = with_gate and ranking is not None and name == ranking[:2]
        # Another version may have fed other inputs, whatever the labels say.
        interval = evidence.difference(a.id, b.id, name, from_record=from_record) if a.version == b.version else None
        mode = ranking.mode if ranking and name[1] == ranking.metric else natural_mode(name[1])
        comparisons.append(
            Comparison(metric_label(*name), ours[name], theirs[name], interval, _verdict(interval, mode))
        )
    if not comparisons:
        raise OrchestratorError(f"evaluations {a.id} and {b.id} have no metric in common")
    return comparisons


@dataclass(frozen=True)
class Gate:
    metric: str
    max_drop: float
    # The most that A may be worse by, at the interval's end. None without a test.
    possible_drop: float | None
    passed: bool

    def __str__(self) -> str:
        if self.possible_drop is None:
            return f"these two have no test of {self.metric}, so A is not shown to be within {self.max_drop:g} of B"
        worst = f"at worst {self.possible_drop:.3g} behind" if self.possible_drop > 0 else "no worse than"
        verdict = "within" if self.passed else "past"
        return f"in {self.metric}, A is {worst} B, which is {verdict} --max-drop {self.max_drop:g}"


def gate(db: Reader, job: str, comparisons: list[Comparison], max_drop: float) -> Gate:
    ranking = leaderboard.require_ranking(db, job)
    metric = metric_label(ranking.dataset, ranking.metric)
    interval = next((each.interval for each in comparisons if each.metric == metric), None)
    drop = None if interval is None else -interval.low if ranking.mode == "max" else interval.high
    return Gate(metric, max_drop, drop, drop is not None and drop <= max_drop)
