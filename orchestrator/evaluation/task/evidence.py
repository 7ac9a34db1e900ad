"""All that can be known of one output before it is scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.backends.model import Ending, LossHint, Padding
from orchestrator.config import metric_names
from orchestrator.config.jobs import DatasetJob
from orchestrator.evaluation.data.batch import LABEL_PADDING
from orchestrator.runtime.arrays import Ragged, aligned, dense, is_text
from orchestrator.runtime.labels import Labelling

# More than this, and they are not the labels of a binary or multi-label task, which is all that they are listed for.
_MOST_DISTINCT_LABELS = 1000


@dataclass(frozen=True)
class BatchOutput:
    """One of the model's outputs for one batch, with the labels, weights and masks that belong to it."""

    outputs: np.ndarray
    # None if the data has none.
    labels: np.ndarray | None
    weights: np.ndarray | None
    # The model's own mask.
    mask: np.ndarray | None
    # Which positions have a label at all, where the labels are ragged.
    labelled: np.ndarray | None
    first_input: Any

    @classmethod
    def of(
        cls, outputs: np.ndarray, mask: np.ndarray | None, labels: Any, weights: Any, first_input: Any
    ) -> "BatchOutput":
        """Builds one, padding ragged labels to the outputs' length and dropping a mask that does not fit."""
        labelled = None
        if isinstance(labels, Ragged):
            length = outputs.shape[1] if outputs.ndim > 1 else 0
            labelled = labels.filled(length)
            labels = labels.dense(LABEL_PADDING, length)
        # A layer may pass on the mask of an axis that it has removed.
        is_usable = mask is not None and mask.shape == outputs.shape[: mask.ndim]
        return cls(outputs, labels, weights, mask if is_usable else None, labelled, first_input)

    def hidden(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns which elements of an array of this shape are masked, unlabelled or of weight 0."""
        has_weight = None if self.weights is None else self.weights > 0
        hidden = np.zeros(shape, bool)
        for shown in (self.mask, self.labelled, has_weight):
            if shown is not None and shown.shape == shape[: shown.ndim]:
                hidden |= ~aligned(shown, len(shape))
        return hidden


@dataclass(frozen=True)
class TaskEvidence:
    """What the job, the model and the first batches say about one output's task."""

    job: DatasetJob
    # The output's name, as `metrics` gives it.
    output: str
    batches: list[BatchOutput]
    ending: Ending
    hint: LossHint
    labelling: Labelling
    wants_classes: bool
    padding: Padding
    has_usual_class_axis: bool = True

    def setting(self, key: str) -> Any:
        """Returns the job's value of a config key for this output."""
        return self.job.for_output(key, self.output)

    def is_for_this_output(self, key: str) -> bool:
        """Returns whether the key is set for this very output, and is not one value for all that classify."""
        return len(self.job.scored_outputs) == 1 or isinstance(getattr(self.job, key), dict)

    def key(self, name: str) -> str:
        """Returns a config key for this output, as a message names it."""
        return f"`{name}.{self.output}`" if self.output else f"`{name}`"

    @property
    def metrics(self) -> list[str]:
        """Returns the names of this output's metrics."""
        return [entry.name for entry in self.job.metric_entries if entry.output == self.output]

    @property
    def is_decoded(self) -> bool:
        """Returns whether the outputs are read as a sequence of tokens."""
        has_text_keys = self.job.ctc or self.job.vocabulary or self.job.end_token is not None
        return bool(
            self.hint.family == "ctc"
            or set(self.metrics) & set(metric_names.TEXT)
            or ("exact_match" in self.metrics and has_text_keys)
        )

    @property
    def first(self) -> BatchOutput:
        """Returns the first batch that has labels, or else the very first."""
        return next((seen for seen in self.batches if seen.labels is not None), self.batches[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.outputs.shape

    @property
    def is_masked(self) -> bool:
        return any(seen.mask is not None for seen in self.batches)

    def _batches_with_labels(self) -> Iterator[tuple[BatchOutput, np.ndarray]]:
        return ((seen, seen.labels) for seen in self.batches if seen.labels is not None)

    @cached_property
    def labels(self) -> set[Any]:
        """Returns the distinct labels that count. Where a batch has very many, only its smallest are taken."""
        distinct: set[Any] = set()
        for seen, labels in self._batches_with_labels():
            counted = labels[~seen.hidden(labels.shape)]
            distinct.update(np.unique(counted)[:_MOST_DISTINCT_LABELS].tolist())
        return distinct

    def label_rows(self, axis: int) -> np.ndarray:
        """Returns the labels that count and have the outputs' shape, with a column for each place on this axis."""
        rows = []
        for seen, labels in self._batches_with_labels():
            if labels.size == seen.outputs.size and not is_text(labels):
                shaped = labels.reshape(seen.outputs.shape)
                is_ignored = self.labelling.is_ignored(shaped) & (shaped != 0) & (shaped != 1)
                is_out = seen.hidden(shaped.shape) | is_ignored
                rows.append(np.moveaxis(shaped, axis, -1)[~is_out.any(axis)])
        return np.concatenate(rows) if rows else np.zeros((0, 1))

    def output_rows(self, axis: int | None) -> np.ndarray:
        """Returns the outputs that are neither masked nor NaN, with a column for each class."""
        rows = []
        for seen in self.batches:
            scores = seen.outputs[..., None] if axis is None else np.moveaxis(seen.outputs, axis, -1)
            mask = seen.mask
            if mask is not None and mask.shape == scores.shape[: min(mask.ndim, scores.ndim - 1)]:
                scores = scores[mask]
            shown = scores.reshape(-1, scores.shape[-1])
            rows.append(shown[~np.isnan(shown).any(1)])
        return np.concatenate(rows)

    def has_label_before_others(self, label: int) -> bool:
        """Returns whether the label occurs inside a sequence, and so is no padding."""
        sequences = (labels for _, labels in self._batches_with_labels() if labels.ndim == 2 and not is_text(labels))
        return any(((ids[:, :-1] == label) & (ids[:, 1:] != label) & (ids[:, 1:] >= 0)).any() for ids in sequences)

    def counts_padding(self, values: frozenset[float]) -> bool:
        """Returns whether any position counts at which the input holds nothing but one of these values."""
        if not values:
            return False
        for seen, labels in self._batches_with_labels():
            x = dense(seen.first_input)
            is_by_position = (
                x.ndim > 1 and seen.outputs.ndim > 2 and x.shape[:2] == labels.shape[:2] == seen.outputs.shape[:2]
            )
            if is_text(x) or not is_by_position:
                continue
            features = x.reshape(*x.shape[:2], -1)
            is_padding = np.any([(features == value).all(-1) for value in values], 0)
            counts = ~(seen.hidden(labels.shape) | self.labelling.is_ignored(labels))
            if (is_padding & counts.reshape(*labels.shape[:2], -1).any(-1)).any():
                return True
        return False
