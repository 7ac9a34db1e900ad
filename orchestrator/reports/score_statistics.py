"""Reads what is stored of each example of a job's evaluations, and works out intervals from it."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from orchestrator.analysis import intervals, paired
from orchestrator.analysis.examples import Examples, unpack, unpack_column
from orchestrator.analysis.intervals import Interval, Sample
from orchestrator.analysis.measures import OWN_MEAN, Measure, sample_of
from orchestrator.analysis.slices import group_numbers
from orchestrator.protocol.messages import Outcomes, Result
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records
from orchestrator.store.read.evaluations import Scores
from orchestrator.store.read.job_summary import summary_of

# No stored evaluation has this id.
_UNSTORED = -1


@dataclass(frozen=True)
class ScoreSample:
    """One score, with each example's part in it."""

    evaluation_id: int
    dataset: str
    sample: Sample
    outcomes: Outcomes | None


def _have_same_examples(a: Outcomes | None, b: Outcomes | None) -> bool:
    """Returns whether both outcomes exist, and cover the same examples in the same order with the same weights."""
    if not a or not b:
        return False
    return (a.examples, a.count, a.weights) == (b.examples, b.count, b.weights)


class ScoreStatistics:
    """Works out intervals for one job's scores. It caches what it reads, so it serves one snapshot of the database."""

    def __init__(self, db: Reader, job: str) -> None:
        summary = summary_of(db, job)
        self._db = db
        # These three name columns of the data.
        self.id = summary.id
        self.slices = summary.slices
        self.group = summary.group
        self.measures = {name: Measure(*each) for name, each in summary.measures.items()}
        self._is_own_code = summary.kind == "python"
        self.hyperparameter_file = summary.hyperparameters
        self._unstored = Result()
        self._columns: dict[tuple[str, str], np.ndarray | None] = {}
        self._groups: dict[tuple[int, str], np.ndarray | None] = {}
        self._groups_by_set: dict[tuple[str, bytes], np.ndarray | None] = {}

    def add_unstored(self, result: Result) -> int:
        """Lets a result that is not in the database stand beside those that are. Returns the id that it goes by."""
        self._unstored = result
        return _UNSTORED

    def _measure(self, metric: str) -> Measure:
        return OWN_MEAN if self._is_own_code else self.measures.get(metric, Measure(metric))

    def _outcomes(self, evaluation_id: int, dataset: str, metric: str) -> Outcomes | None:
        if evaluation_id == _UNSTORED:
            return self._unstored.outcomes.get((dataset, metric))
        return evaluations.outcome(self._db, evaluation_id, dataset, metric)

    def scores(self, evaluation_id: int) -> Scores:
        return self._unstored.scores if evaluation_id == _UNSTORED else evaluations.scores(self._db, evaluation_id)

    def _unstored_examples(self, dataset: str) -> Examples | None:
        record = self._unstored.records.get(dataset)
        if record is None or record.answers is None or record.example_set is None:
            return None
        columns = {name: unpack_column(packed) for name, packed in record.columns.items()}
        return Examples(record.about, record.example_set, unpack(record.answers), columns.get)

    def _column(self, example_set: str, name: str) -> np.ndarray | None:
        if (example_set, name) not in self._columns:
            packed = example_records.column(self._db, example_set, name)
            self._columns[example_set, name] = unpack_column(packed) if packed else None
        return self._columns[example_set, name]

    def examples(self, evaluation_id: int, dataset: str) -> Examples | None:
        """Returns an evaluation's record of each example in a set, or None if it has none."""
        if evaluation_id == _UNSTORED:
            return self._unstored_examples(dataset)
        record = example_records.record_of(self._db, evaluation_id, dataset)
        if record is None or record.answers is None or record.example_set is None:
            return None
        read_column = partial(self._column, record.example_set)
        return Examples(record.about, record.example_set, unpack(record.answers), read_column)

    def score_sample(self, evaluation_id: int, dataset: str, metric: str, value: float) -> ScoreSample | None:
        """Returns a score with each example's part in it, or None if those parts are unknown or not finite."""
        outcomes = self._outcomes(evaluation_id, dataset, metric)
        examples = None if outcomes else self.examples(evaluation_id, dataset)
        sample = sample_of(self._measure(metric), value, outcomes, examples)
        if sample is None or not np.isfinite(sample.terms).all() or not math.isfinite(sample.value):
            return None
        # The stored score has more digits than its outcomes.
        exact = Sample(value, sample.terms, sample.weights, sample.is_proportion)
        return ScoreSample(evaluation_id, dataset, exact, outcomes)

    def _group_numbers(self, examples: Examples, group: str) -> np.ndarray | None:
        """Returns each example's group. Evaluations that saw the same examples in the same order share the answer."""
        order = xxhash.xxh3_128_digest(examples.order.tobytes())
        key = (examples.example_set, order)
        if key not in self._groups_by_set:
            self._groups_by_set[key] = group_numbers(examples, group)
        return self._groups_by_set[key]

    def _grouped(self, sample: Sample, reference: ScoreSample) -> Sample | None:
        """Merges a sample's terms by the job's `group`, if it has one. Returns None if the record lacks that column."""
        if not self.group:
            return sample
        key = (reference.evaluation_id, reference.dataset)
        if key not in self._groups:
            examples = self.examples(*key)
            self._groups[key] = self._group_numbers(examples, self.group) if examples else None
        groups = self._groups[key]
        return None if groups is None else sample.grouped(groups)

    def aligned_sample(self, score: ScoreSample, reference: ScoreSample) -> Sample | None:
        """Returns a score's sample with its terms in the reference's order, or None if they saw different examples."""
        if score is reference or _have_same_examples(reference.outcomes, score.outcomes):
            return self._grouped(score.sample, reference)
        reference_examples = self.examples(reference.evaluation_id, reference.dataset)
        examples = self.examples(score.evaluation_id, score.dataset)
        if not reference_examples or not examples:
            return None
        rows = examples.aligned_with(reference_examples)
        if rows is None:
            return None
        return self._grouped(score.sample.reordered(rows), reference)

    def interval(self, score: ScoreSample | None) -> tuple[float, float] | None:
        """Returns the 95% interval around a score, or None if it cannot be worked out."""
        sample = self.aligned_sample(score, score) if score else None
        return intervals.score_interval(sample) if sample else None

    def difference(self, a: int, b: int, name: tuple[str, str], *, from_record: bool = False) -> Interval | None:
        """Returns the interval of evaluation A's score minus B's, for a set and a metric, or None without a test.

        A metric that is not a mean over examples gets an interval only with `from_record`.
        """
        outcomes_a = self._outcomes(a, *name)
        outcomes_b = self._outcomes(b, *name)
        if outcomes_a and outcomes_b:
            if not self.group and (interval := paired.difference(outcomes_a, outcomes_b)):
                return interval
        elif not from_record:
            return None
        score_a = self._stored_score_sample(a, name)
        score_b = self._stored_score_sample(b, name)
        if not score_a or not score_b:
            return None
        sample_a = self.aligned_sample(score_a, score_a)
        sample_b = self.aligned_sample(score_b, score_a)
        return intervals.difference_interval(sample_a, sample_b) if sample_a and sample_b else None

    def _stored_score_sample(self, evaluation_id: int, name: tuple[str, str]) -> ScoreSample | None:
        value = self.scores(evaluation_id).get(name, math.nan)
        return self.score_sample(evaluation_id, *name, value)
