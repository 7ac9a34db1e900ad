"""What each score of a `dataset` job depends on, so that an edit keeps the scores that it does not affect."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Self

# A dataset and a metric.
ScoreName = tuple[str, str]


@dataclass(frozen=True)
class Parts:
    """Hashes of the parts of one job version."""

    # The hash of everything but its data, its metrics and `predictions`.
    shared: str
    sets: dict[str, str]
    metrics: dict[str, str]
    # The metrics that may store scores under other names than their own.
    functions: list[str]
    saves_predictions: bool
    # For each set, a digest of the examples that it gave, once a worker has seen them.
    examples: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def set_in(self, other: "Parts", name: str) -> str | None:
        """Returns what the other version calls this set, or None if it does not score the same set in the same way."""
        if self.shared != other.shared:
            return None
        matches = [other_name for other_name in other.sets if self._is_same_set(name, other, other_name)]
        if not matches:
            return None
        return name if name in matches else matches[0]

    def _is_same_set(self, name: str, other: "Parts", other_name: str) -> bool:
        """Returns whether two sets have the same hash, and the same examples as far as both are known."""
        if other.sets[other_name] != self.sets.get(name):
            return False
        examples = self.examples.get(name)
        return examples is None or other.examples.get(other_name, examples) == examples

    def has_metric_in(self, other: "Parts", name: str) -> bool:
        """Returns whether the other version computes this metric in the same way.

        A name that `metrics` does not list came from a function, so all the functions must then be the same.
        """
        sources = [name] if name in self.metrics else self.functions
        return bool(sources) and all(other.metrics.get(source) == self.metrics[source] for source in sources)

    def score_in(self, other: "Parts", score: ScoreName) -> ScoreName | None:
        """Returns what the other version calls this score, or None unless it would give the same."""
        dataset = self.set_in(other, score[0])
        metric = score[1]
        if dataset is None or not self.has_metric_in(other, metric):
            return None
        return dataset, metric

    def shares_scores_with(self, other: "Parts") -> bool:
        """Returns whether any score of this version also holds for the other."""
        return any(self.score_in(other, (dataset, metric)) for dataset in self.sets for metric in self.metrics)

    def covers(self, other: "Parts") -> bool:
        """Returns whether an evaluation by this version leaves nothing for the other to do."""
        has_sets = {self.set_in(other, name) for name in self.sets} >= other.sets.keys()
        has_metrics = all(other.has_metric_in(self, name) for name in other.metrics)
        has_predictions = self.saves_predictions or not other.saves_predictions
        return has_sets and has_metrics and has_predictions

    def with_examples_of(self, earlier: "Parts") -> Self:
        """Returns a copy that also has the earlier version's digests of examples, for the sets that they share."""
        inherited = {}
        for earlier_name, examples in earlier.examples.items():
            name = earlier.set_in(self, earlier_name)
            if name is not None:
                inherited[name] = examples
        return replace(self, examples=inherited | self.examples)
