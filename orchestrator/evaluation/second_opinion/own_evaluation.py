"""Sets our figures for one batch beside the framework's own, and holds the job if they differ for no known reason."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from orchestrator.backends.model import Model, OwnFigure, Prediction
from orchestrator.config.jobs import DatasetJob
from orchestrator.config.metric_names import MetricEntry
from orchestrator.core.errors import JobError, OrchestratorError, describe
from orchestrator.core.formatting import number
from orchestrator.evaluation.data import Dataset
from orchestrator.evaluation.metrics import MetricSet, classification, regression
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.second_opinion.routes import are_same, rounding_of, start_afresh
from orchestrator.protocol.messages import SecondOpinion
from orchestrator.protocol.task import DEFAULT_THRESHOLD
from orchestrator.runtime.attempt import Attempt

_AT_A_THRESHOLD = ("accuracy", "precision", "recall", "f1", "BinaryAccuracy", "Precision", "Recall", "BinaryIoU")
_BY_CLASS = ("precision", "recall", "f1", "auc")
# Keras approximates these, or treats empty classes and constant labels in a way of its own.
_DEFINED_OTHERWISE = ("auc", "f1", "mean_iou", "r2")
# Where a trainer's own step evaluates, these show whether it does what we do, even if the job does not ask for them.
_WITNESSES = ("accuracy", "mae", "mse")
_BUILT_IN = classification.METRICS | regression.METRICS


def _has_other_labels(view: View) -> bool:
    """Returns whether the labels are anything but classes that count from 0."""
    labels = view.seen.labels
    if labels is None or view.description.kind == "regression":
        return False
    classes = view.description.classes
    are_renumbered = classes != list(range(len(classes))) and not any(isinstance(label, str) for label in classes)
    if labels.dtype.kind not in "biuf" or are_renumbered:
        return True
    return bool(((labels < 0) | (labels != np.round(labels))).any())


def _is_mean_of_the_classes(value: float, view: View) -> bool:
    """Returns whether the value is the mean recall, which Torchmetrics calls accuracy too."""
    true = view.true_classes.ravel()
    predicted = view.predicted_classes.ravel()
    recalls = [np.mean(predicted[true == label] == label) for label in np.unique(true)]
    counts = (len(recalls), len(np.union1d(true, predicted)), view.description.class_count or 1)
    return any(math.isclose(value, sum(recalls) / count, rel_tol=1e-3) for count in counts)


def _explanation(job: DatasetJob, entry: MetricEntry, theirs: OwnFigure, view: View | None) -> str | None:
    """Returns a known reason for which the two figures are not of the same thing."""
    if view is None or entry.name == "loss":
        return None
    name = entry.name
    task = view.description
    columns = view.outputs.shape[-1] if view.outputs.ndim > 1 else 1
    has_threshold = name in _AT_A_THRESHOLD and (task.is_sigmoid or name != "accuracy")
    needs_probabilities = has_threshold or name.lower() in ("auc", "cross_entropy") or "Crossentropy" in name
    has_logits = task.form in ("logits", "log-probabilities")
    has_one_hot_labels = view.seen.labels is not None and view.seen.labels.shape == view.outputs.shape
    if view.seen.weights is not None and not theirs.uses_weights:
        return "Keras gives sample weights only to `weighted_metrics`"
    if theirs.takes_one_hot and not has_one_hot_labels:
        return "Keras 2 reloads `accuracy` as the metric for one-hot labels, which these are not"
    if task.ignored or view.counted is not None:
        return "its metric may count the positions that are masked or ignored"
    if has_logits and needs_probabilities and not theirs.takes_logits:
        return "Keras's metric takes these logits for probabilities"
    if has_threshold and task.threshold != DEFAULT_THRESHOLD:
        return f"Keras's threshold is {DEFAULT_THRESHOLD}"
    if name == "accuracy" and task.kind == "multilabel":
        return "Keras's accuracy takes the likeliest label for the only one"
    if name == "accuracy" and columns > 1 and (theirs.name.endswith("binary_accuracy") or task.class_axis is None):
        return "Keras's accuracy does not take the same outputs together"
    if name in _BY_CLASS and columns > 1:
        return "Keras pools the classes, and we average over them"
    if task.class_axis not in (None, view.outputs.ndim - 1):
        return "Keras's metric looks for the classes on the last axis"
    if name in _DEFINED_OTHERWISE:
        return "Keras approximates the area with 200 thresholds" if name == "auc" else "Keras defines it otherwise"
    if name == "cross_entropy" and task.form == "probabilities" and view.distributions.min() < 1e-6:
        return "Keras clips probabilities at 1e-7, or uses the logits behind them"
    if _has_other_labels(view):
        return "Keras's metric takes the labels for classes that count from 0"
    if entry.arguments or not theirs.is_standard:
        return "one of the two has settings or code of its own"
    if name == "accuracy" and _is_mean_of_the_classes(theirs.value, view):
        return "its accuracy is the mean of the classes' recalls"
    if job.for_output("task", entry.output) is not None:
        return "the job's `task` confirms our reading"
    return None


def _predict(job: DatasetJob, model: Model, dataset: Dataset, seed: int) -> Prediction:
    """Runs the model afresh on the set's first batch, with its loss if the job wants that."""
    batch = dataset.first
    start_afresh(model, seed)
    inputs = model.stage(batch.x)
    if job.wants_loss and not model.has_loss_of_set:
        return model.run_with_loss(inputs, model.stage_targets(inputs, batch.y, batch.weights))
    return model.run(inputs)


def _our_figures(
    metrics: MetricSet, wanted: list[MetricEntry], prediction: Prediction, views: dict[str, View]
) -> list[tuple[MetricEntry, float]]:
    """Returns our value of each wanted metric on one batch, leaving out those for which that is too little."""
    figures = []
    started = metrics.start()
    for entry in wanted:
        metric = next((metric for other, metric in started if other == entry), None)
        if metric is None:
            metric = _BUILT_IN[entry.name]()
        if entry.name == "loss":
            figures.append((entry, prediction.losses[entry.output]))
            continue
        with suppress(OrchestratorError), np.errstate(all="ignore"):
            metric.update(views[entry.output])
            if isinstance(value := metric.result(), float):
                figures.append((entry, value))
    return figures


def _advice(entry: MetricEntry, view: View | None) -> str:
    """Returns what the user can do about a difference that nothing explains."""
    if view is None or entry.name == "loss":
        return "in `metrics`, replace `loss` with `cross_entropy`, `mse` or a function"
    return (
        f"we score the model's own outputs as: {view.description}; if the trainer does more to the inputs or the "
        "outputs, do the same in `transform` or `model`, and otherwise set `task` to confirm ours"
    )


def require_agreement(
    job: DatasetJob,
    model: Model,
    dataset: Dataset,
    metrics: MetricSet,
    views_of: Callable[[Prediction], dict[str, View]],
    attempt: Attempt,
) -> None:
    """Adds both figures to the result. Raises JobError if nothing explains a difference between them."""
    batch = dataset.first
    seed = attempt.request.seed
    tolerance = rounding_of(model)
    try:
        start_afresh(model, seed)
        figures = model.own_figures(batch.x, batch.y, batch.weights)
    except Exception as error:
        attempt.log(f"{model.judge} fails on {dataset.text}, so it gives no second opinion: {describe(error, 200)}")
        return
    entries = job.metric_entries
    if model.has_own_step and job.wants_outputs:
        witnesses = [MetricEntry(name, output) for output in job.scored_outputs for name in _WITNESSES]
        entries += [witness for witness in witnesses if witness not in entries]
    wanted = [entry for entry in entries if (entry.output, entry.name) in figures]
    if not wanted:
        return
    # Rounding in a shortcut could tip an example over a threshold.
    was_plain = model.is_plain
    model.is_plain = True
    prediction = _predict(job, model, dataset, seed)
    views = views_of(prediction)
    for entry, ours in _our_figures(metrics, wanted, prediction, views):
        theirs = figures[entry.output, entry.name]
        view = views.get(entry.output)
        explanation = None
        are_finite = math.isfinite(ours) and math.isfinite(theirs.value)
        if are_finite and not math.isclose(ours, theirs.value, rel_tol=2 * tolerance, abs_tol=1e-5):
            explanation = _explanation(job, entry, theirs, view)
            if not explanation and not are_same([prediction], [_predict(job, model, dataset, seed + 1)], tolerance):
                explanation = "the model draws random numbers"
            if not explanation:
                raise JobError(
                    f"on the first {batch.size} examples of {dataset.text}, {entry.stored_name} is {number(ours)} "
                    f"here but {number(theirs.value)} in {model.judge}; {_advice(entry, view)}"
                )
        opinion = SecondOpinion(dataset.name, entry.stored_name, ours, model.judge, theirs.value, explanation)
        attempt.result.second_opinions.append(opinion)
    model.is_plain = was_plain
