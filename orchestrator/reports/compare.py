"""Compares the scores of two evaluations, A and B."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.analysis.intervals import Interval
from orchestrator.config.metric_names import Mode, natural_mode
from orchestrator.config.ranking import Ranking
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.formatting import metric_label
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, leaderboard
from orchestrator.store.read.evaluations import Evaluation


@dataclass(frozen=True)
class Comparison:
    """One metric in both evaluations. The interval is that of A minus B, and is None without a test."""

    metric: str
    a: float
    b: float
    interval: Interval | None
    verdict: str


def mode_of(metric: str, ranking: Ranking | None) -> Mode | None:
    """Returns which way is better for a metric, or None if that is not known."""
    return ranking.mode if ranking and metric == ranking.metric else natural_mode(metric)


def verdict_of(interval: Interval | None, mode: str | None) -> str:
    """Returns in words what the interval of a difference shows. `mode` says which way is better, if that is known."""
    if interval is None:
        return "no test"
    if interval.tied:
        return "tied"
    if mode is None:
        return "A is higher" if interval.low > 0 else "B is higher"
    return "A is better" if (interval.low > 0) == (mode == "max") else "B is better"


def compare_scores(db: Reader, a: Evaluation, b: Evaluation, *, with_gate: bool = False) -> list[Comparison]:
    """Returns a comparison for each metric that both evaluations have. Raises OrchestratorError if there is none.

    With `with_gate`, the metric that ranks the job gets an interval even if it is not a mean over examples.
    """
    evaluations.require_done(a)
    evaluations.require_done(b)
    scores_a = evaluations.scores(db, a.id)
    scores_b = evaluations.scores(db, b.id)
    statistics = ScoreStatistics(db, a.job)
    ranking = leaderboard.ranking_of(db, a.job)
    comparisons = []
    for name in scores_a:
        if name not in scores_b:
            continue
        dataset, metric = name
        interval = None
        # Another version may have fed other inputs, whatever the labels say.
        if a.version == b.version:
            is_ranked = ranking is not None and name == (ranking.dataset, ranking.metric)
            interval = statistics.difference(a.id, b.id, name, from_record=with_gate and is_ranked)
        verdict = verdict_of(interval, mode_of(metric, ranking))
        comparisons.append(Comparison(metric_label(dataset, metric), scores_a[name], scores_b[name], interval, verdict))
    if not comparisons:
        raise OrchestratorError(f"evaluations {a.id} and {b.id} have no metric in common")
    return comparisons


@dataclass(frozen=True)
class Gate:
    """The outcome of `compare --max-drop`."""

    metric: str
    max_drop: float
    # This is the most by which A may be worse, at the interval's end. It is None without a test.
    possible_drop: float | None
    passed: bool

    def __str__(self) -> str:
        if self.possible_drop is None:
            return f"these two have no test of {self.metric}, so A is not shown to be within {self.max_drop:g} of B"
        worst = f"at worst {self.possible_drop:.3g} behind" if self.possible_drop > 0 else "no worse than"
        verdict = "within" if self.passed else "past"
        return f"in {self.metric}, A is {worst} B, which is {verdict} --max-drop {self.max_drop:g}"


def check_max_drop(db: Reader, job: str, comparisons: Sequence[Comparison], max_drop: float) -> Gate:
    """Tests whether A is shown to be at most `max_drop` worse than B, in the metric that ranks the job."""
    ranking = leaderboard.require_ranking(db, job)
    metric = metric_label(ranking.dataset, ranking.metric)
    interval = next((each.interval for each in comparisons if each.metric == metric), None)
    if interval is None:
        return Gate(metric, max_drop, possible_drop=None, passed=False)
    drop = -interval.low if ranking.mode == "max" else interval.high
    return Gate(metric, max_drop, possible_drop=drop, passed=drop <= max_drop)
