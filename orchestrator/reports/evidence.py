"""Brings together what is stored of a job's evaluations, for the statistics to work on."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from orchestrator.analysis import intervals, paired
from orchestrator.analysis.examples import Examples, unpack, unpack_column
from orchestrator.analysis.intervals import Interval, Sample
from orchestrator.analysis.measures import Measure, sample_of
from orchestrator.analysis.slices import group_numbers
from orchestrator.protocol.messages import Outcomes
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records
from orchestrator.store.read.job_summary import summary_of


@dataclass(frozen=True)
class ScoreSample:
    """One score, with each example's part in it."""

    evaluation_id: int
    dataset: str
    sample: Sample
    outcomes: Outcomes | None


class ScoreStatistics:
    """For one snapshot of the database."""

    def __init__(self, db: Reader, job: str) -> None:
        self._db, summary = db, summary_of(db, job)
        self.id, self.slices, self.group = summary.id, summary.slices, summary.group
        self.measures = {name: Measure(*each) for name, each in summary.measures.items()}
        self.hyperparameter_file = summary.hyperparameters
        self._columns: dict[tuple[str, str], np.ndarray | None] = {}
        self._groups: dict[tuple[int, str], np.ndarray | None] = {}

    def _column(self, example_set: str, name: str) -> np.ndarray | None:
        if (example_set, name) not in self._columns:
            packed = example_records.column(self._db, example_set, name)
            self._columns[example_set, name] = unpack_column(packed) if packed else None
        return self._columns[example_set, name]

    def examples(self, evaluation_id: int, dataset: str) -> Examples | None:
        record = example_records.record_of(self._db, evaluation_id, dataset)
        if record is None or record.answers is None or record.example_set is None:
            return None
        return Examples(
            record.about, record.example_set, unpack(record.answers), partial(self._column, record.example_set)
        )

    def scored(self, evaluation_id: int, dataset: str, metric: str, value: float) -> ScoreSample | None:
        outcomes = evaluations.outcome(self._db, evaluation_id, dataset, metric)
        examples = None if outcomes else self.examples(evaluation_id, dataset)
        sample = sample_of(self.measures.get(metric, Measure(metric)), value, outcomes, examples)
        if sample is None or not np.isfinite(sample.terms).all() or not math.isfinite(sample.value):
            return None
        # The stored score has more digits than its outcomes.
        return ScoreSample(
            evaluation_id, dataset, Sample(value, sample.terms, sample.weights, sample.is_proportion), outcomes
        )

    def _grouped(self, sample: Sample, like: ScoreSample) -> Sample | None:
        """None where the job has `group`, and the record does not."""
        if not self.group:
            return sample
        if (key := (like.evaluation_id, like.dataset)) not in self._groups:
            examples = self.examples(*key)
            self._groups[key] = group_numbers(examples, self.group) if examples else None
        return None if self._groups[key] is None else sample.grouped(self._groups[key])

    def beside(self, other: ScoreSample, first: ScoreSample) -> Sample | None:
        """The other's sample, with its terms in the order of the first's. None if they saw other examples."""
        ours, theirs = first.outcomes, other.outcomes
        if other is first or (
            ours
            and theirs
            and (ours.examples, ours.count, ours.weights) == (theirs.examples, theirs.count, theirs.weights)
        ):
            return self._grouped(other.sample, first)
        one, two = (self.examples(each.evaluation_id, each.dataset) for each in (first, other))
        rows = two.aligned_with(one) if one and two else None
        return None if rows is None else self._grouped(other.sample.reordered(rows), first)

    def interval(self, scored: ScoreSample | None) -> tuple[float, float] | None:
        return intervals.around(sample) if scored and (sample := self.beside(scored, scored)) else None

    def difference(self, a: int, b: int, name: tuple[str, str], *, from_record: bool = False) -> Interval | None:
        """A minus B. A metric that is no mean over examples gets an interval only `from_record`."""
        ours, theirs = (evaluations.outcome(self._db, each, *name) for each in (a, b))
        if ours and theirs and not self.group and (interval := paired.difference(ours, theirs)):
            return interval
        if not (ours and theirs) and not from_record:
            return None
        first, second = (
            self.scored(each, *name, evaluations.scores(self._db, each).get(name, math.nan)) for each in (a, b)
        )
        samples = (self.beside(first, first), self.beside(second, first)) if first and second else (None, None)
        return intervals.between(samples[0], samples[1]) if samples[0] and samples[1] else None
