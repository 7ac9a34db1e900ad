"""One batch's labels, predictions, confidence and loss, for each example."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.core.errors import OrchestratorError
from orchestrator.evaluation.metrics.ranking import ranking_scores
from orchestrator.evaluation.metrics.view import View
from orchestrator.protocol.records import RecordHeader


@dataclass(frozen=True)
class Answers:
    about: RecordHeader
    # By the names that `Examples` knows. Empty for an output that is neither classes nor numbers beside labels.
    arrays: dict[str, np.ndarray]


def _by_example(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    return rows[:, 0] if rows.shape[1] == 1 else rows


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over an example's positions. Its own weight does not make its loss any larger."""
    if values.ndim == 1:
        return values.astype(np.float32)
    return ((np.where(weights > 0, values * weights, 0)).sum(1) / weights.sum(1)).astype(np.float32)


def _log_probabilities(view: View, *classes: np.ndarray) -> list[np.ndarray]:
    """Of those classes only, and in single precision: a language model has too many to do more."""

    def of(values: np.ndarray) -> list[np.ndarray]:
        return [np.take_along_axis(values, each[..., None], -1)[..., 0] for each in classes]

    if view.has_lone_scores or view.form == "log-probabilities":
        return of(view.log_distributions)
    if view.form != "logits":
        return [np.log(np.maximum(each, np.finfo(np.float32).tiny)) for each in of(view.checked_probabilities)]
    shifted = (view.scores - view.scores.max(-1, keepdims=True)).astype(np.float32, copy=False)
    return [each - np.log(np.exp(shifted).sum(-1)) for each in of(shifted)]


def _true_classes(view: View) -> np.ndarray:
    """Metrics do not read the label of what weighs nothing, since it may be no class at all."""
    with suppress(OrchestratorError):
        if view.seen.weights is not None and not view.seen.weights.all():
            return View(replace(view.seen, weights=None), view.reading).true_classes
    return view.true_classes


def _of_classes(view: View, wants_scores: bool) -> dict[str, np.ndarray]:
    true, predicted = _true_classes(view), view.predicted_classes
    weight = _by_example(view.weights_for(true.shape))
    label, prediction = (
        np.where(weight > 0, _by_example(each), 0) if weight.ndim > 1 else _by_example(each)
        for each in (true, predicted)
    )
    arrays = {"label": label, "prediction": prediction, "weight": weight}
    if label.ndim > 1:
        arrays["is_right"] = (label == prediction).all(1)
    with suppress(OrchestratorError):
        of_true, of_predicted = map(_by_example, _log_probabilities(view, true, predicted))
        arrays |= {"loss": _mean(-of_true, weight), "confidence": _mean(np.exp(of_predicted), weight)}
    with suppress(OrchestratorError):
        if wants_scores and label.ndim == 1 and view.description.class_count == 2:
            arrays["score"] = ranking_scores(view, None).reshape(view.size)
    return arrays


def _of_numbers(view: View) -> dict[str, np.ndarray]:
    weight = _by_example(view.weights_for(view.outputs.shape))
    label, prediction = (
        np.where((weight > 0) | (weight.ndim == 1), _by_example(each), 0) for each in (view.targets, view.outputs)
    )
    loss = _mean((label - prediction) ** 2, weight)
    return {"label": label, "prediction": prediction.astype(np.float32), "weight": weight, "loss": loss}


def answers_of(view: View, *, wants_scores: bool) -> Answers:
    """It never fails an evaluation."""
    task = view.description
    try:
        with np.errstate(all="ignore"):
            if task.kind in ("binary", "multiclass", "multilabel"):
                return Answers(
                    RecordHeader(0, "", task.kind, task.class_count, task.classes), _of_classes(view, wants_scores)
                )
            columns = view.outputs.shape[-1] if view.outputs.ndim > 1 else 1
            return Answers(RecordHeader(0, "", "regression", columns), _of_numbers(view))
    except (OrchestratorError, ValueError, IndexError):
        return Answers(RecordHeader(0), {})
