"""Works out the label, the prediction, the confidence and the loss of each example in a batch."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.core.errors import OrchestratorError
from orchestrator.evaluation.metrics.ranking import ranking_scores
from orchestrator.evaluation.metrics.view import View
from orchestrator.protocol.records import RecordHeader


@dataclass(frozen=True)
class Answers:
    """One output's arrays for one batch, each with a row for each example."""

    about: RecordHeader
    # The keys are those that `Examples` knows. It is empty unless the output is classes or numbers beside labels.
    arrays: dict[str, np.ndarray]


def _by_example(array: np.ndarray) -> np.ndarray:
    """Returns one value for each example, or one flat row if an example has several."""
    rows = array.reshape(len(array), -1)
    return rows[:, 0] if rows.shape[1] == 1 else rows


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the weighted mean over each example's positions. An example's own weight does not change it."""
    if values.ndim == 1:
        return values.astype(np.float32)
    return ((np.where(weights > 0, values * weights, 0)).sum(1) / weights.sum(1)).astype(np.float32)


def _log_probabilities(view: View, *classes: np.ndarray) -> list[np.ndarray]:
    """Returns the log-probabilities of only the given classes, since a language model has too many for more."""

    def pick(values: np.ndarray) -> list[np.ndarray]:
        return [np.take_along_axis(values, chosen[..., None], -1)[..., 0] for chosen in classes]

    if view.has_lone_scores or view.form == "log-probabilities":
        return pick(view.log_distributions)
    if view.form != "logits":
        return [np.log(np.maximum(picked, np.finfo(np.float32).tiny)) for picked in pick(view.checked_probabilities)]
    shifted = (view.scores - view.scores.max(-1, keepdims=True)).astype(np.float32, copy=False)
    return [picked - np.log(np.exp(shifted).sum(-1)) for picked in pick(shifted)]


def _true_classes(view: View) -> np.ndarray:
    """Returns the true classes, if possible also where the weight is 0.

    Metrics do not read the labels there, since those may be no classes at all.
    """
    with suppress(OrchestratorError):
        if view.seen.weights is not None and not view.seen.weights.all():
            return View(replace(view.seen, weights=None), view.reading).true_classes
    return view.true_classes


def _zeroed_where_weightless(classes: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Returns the classes by example. Where an example has several positions, those of no weight become 0."""
    rows = _by_example(classes)
    return np.where(weight > 0, rows, 0) if weight.ndim > 1 else rows


def _of_classes(view: View, wants_scores: bool) -> dict[str, np.ndarray]:
    """Returns a classifier's arrays. The loss, the confidence and the score are left out if they are unknown."""
    true = _true_classes(view)
    predicted = view.predicted_classes
    weight = _by_example(view.weights_for(true.shape))
    label = _zeroed_where_weightless(true, weight)
    prediction = _zeroed_where_weightless(predicted, weight)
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
    """Returns a regression's arrays, with the squared error as the loss."""
    weight = _by_example(view.weights_for(view.outputs.shape))
    is_kept = (weight > 0) | (weight.ndim == 1)
    label = np.where(is_kept, _by_example(view.targets), 0)
    prediction = np.where(is_kept, _by_example(view.outputs), 0)
    loss = _mean((label - prediction) ** 2, weight)
    return {"label": label, "prediction": prediction.astype(np.float32), "weight": weight, "loss": loss}


def answers_of(view: View, *, wants_scores: bool) -> Answers:
    """Returns the view's answers, or empty ones if they cannot be worked out, so that no evaluation fails."""
    task = view.description
    try:
        with np.errstate(all="ignore"):
            if task.kind in ("binary", "multiclass", "multilabel"):
                header = RecordHeader(0, "", task.kind, task.class_count, task.classes)
                return Answers(header, _of_classes(view, wants_scores))
            columns = view.outputs.shape[-1] if view.outputs.ndim > 1 else 1
            return Answers(RecordHeader(0, "", "regression", columns), _of_numbers(view))
    except (OrchestratorError, ValueError, IndexError):
        return Answers(RecordHeader(0), {})
