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
    """One output for one batch."""

    outputs: np.ndarray
    # None if the data has none.
    labels: np.ndarray | None
    weights: np.ndarray | None
    # The model's own, and which positions have a label at all.
    mask: np.ndarray | None
    labelled: np.ndarray | None
    first_input: Any

    @classmethod
    def of(
        cls, outputs: np.ndarray, mask: np.ndarray | None, labels: Any, weights: Any, first_input: Any
    ) -> "BatchOutput":
        labelled, length = None, outputs.shape[1] if outputs.ndim > 1 else 0
        if isinstance(labels, Ragged):
            labelled, labels = labels.filled(length), labels.dense(LABEL_PADDING, length)
        # A layer may pass on the mask of an axis that it has removed.
        is_usable = mask is not None and mask.shape == outputs.shape[: mask.ndim]
        return cls(outputs, labels, weights, mask if is_usable else None, labelled, first_input)

    def hidden(self, shape: tuple[int, ...]) -> np.ndarray:
        """Which elements of an array of this shape are masked, unlabelled or weightless."""
        parts = (self.mask, self.labelled, None if self.weights is None else self.weights > 0)
        hidden = np.zeros(shape, bool)
        for shown in (part for part in parts if part is not None and part.shape == shape[: part.ndim]):
            hidden |= ~aligned(shown, len(shape))
        return hidden


@dataclass(frozen=True)
class TaskEvidence:
    job: DatasetJob
    # As `metrics` names it.
    output: str
    batches: list[BatchOutput]
    ending: Ending
    hint: LossHint
    labelling: Labelling
    wants_classes: bool
    padding: Padding
    has_usual_class_axis: bool = True

    def setting(self, key: str) -> Any:
        return self.job.for_output(key, self.output)

    def is_for_this_output(self, key: str) -> bool:
        """One value for several outputs is meant for those that classify."""
        return len(self.job.scored_outputs) == 1 or isinstance(getattr(self.job, key), dict)

    def key(self, name: str) -> str:
        return f"`{name}.{self.output}`" if self.output else f"`{name}`"

    @property
    def metrics(self) -> list[str]:
        return [entry.name for entry in self.job.metric_entries if entry.output == self.output]

    @property
    def is_decoded(self) -> bool:
        """Whether the outputs are read as a sequence of tokens."""
        has_text_keys = self.job.ctc or self.job.vocabulary or self.job.end_token is not None
        return bool(
            self.hint.family == "ctc"
            or set(self.metrics) & set(metric_names.TEXT)
            or ("exact_match" in self.metrics and has_text_keys)
        )

    @property
    def first(self) -> BatchOutput:
        return next((seen for seen in self.batches if seen.labels is not None), self.batches[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.outputs.shape

    @property
    def is_masked(self) -> bool:
        return any(seen.mask is not None for seen in self.batches)

    def _labelled(self) -> Iterator[tuple[BatchOutput, np.ndarray]]:
        return ((seen, seen.labels) for seen in self.batches if seen.labels is not None)

    @cached_property
    def labels(self) -> set[Any]:
        """The least of the distinct labels that count."""
        found = (np.unique(labels[~seen.hidden(labels.shape)]) for seen, labels in self._labelled())
        return {label for distinct in found for label in distinct[:_MOST_DISTINCT_LABELS].tolist()}

    def label_rows(self, axis: int) -> np.ndarray:
        """Of labels that have the outputs' shape: those that count, with a column for each place on this axis."""
        rows = []
        for seen, labels in self._labelled():
            if labels.size == seen.outputs.size and not is_text(labels):
                shaped = labels.reshape(seen.outputs.shape)
                is_out = seen.hidden(shaped.shape) | (self.labelling.is_ignored(shaped) & (shaped != 0) & (shaped != 1))
                rows.append(np.moveaxis(shaped, axis, -1)[~is_out.any(axis)])
        return np.concatenate(rows) if rows else np.zeros((0, 1))

    def output_rows(self, axis: int | None) -> np.ndarray:
        """The outputs that are neither masked nor NaN, with a column for each class."""
        rows = []
        for seen in self.batches:
            scores = seen.outputs[..., None] if axis is None else np.moveaxis(seen.outputs, axis, -1)
            is_hidden = (
                seen.mask is not None and seen.mask.shape == scores.shape[: min(seen.mask.ndim, scores.ndim - 1)]
            )
            shown = (scores[seen.mask] if is_hidden else scores).reshape(-1, scores.shape[-1])
            rows.append(shown[~np.isnan(shown).any(1)])
        return np.concatenate(rows)

    def has_label_before_others(self, label: int) -> bool:
        """Whether it occurs inside a sequence, and so is no padding."""
        sequences = (labels for _, labels in self._labelled() if labels.ndim == 2 and not is_text(labels))
        return any(((ids[:, :-1] == label) & (ids[:, 1:] != label) & (ids[:, 1:] >= 0)).any() for ids in sequences)

    def counts_padding(self, values: frozenset[float]) -> bool:
        """Whether a position counts at which the input holds nothing but one of these values."""
        for seen, labels in self._labelled() if values else ():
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
