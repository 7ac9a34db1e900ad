"""Runs Keras's own `evaluate`, and gives its figures our names."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.backends.keras import internals
from orchestrator.backends.model import Output, OwnFigure

# For each of our metrics, these are the other names that Keras has for it.
_KERAS_NAMES = {
    "accuracy": ("acc", "binary_accuracy", "categorical_accuracy", "sparse_categorical_accuracy"),
    "top5_accuracy": ("top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy"),
    "cross_entropy": (
        "ce",
        "crossentropy",
        "binary_crossentropy",
        "categorical_crossentropy",
        "sparse_categorical_crossentropy",
    ),
    "mae": ("mean_absolute_error",),
    "mse": ("mean_squared_error",),
    "rmse": ("root_mean_squared_error",),
    "r2": ("r2_score",),
    "f1": ("f1_score",),
    "mean_iou": ("mean_io_u", "one_hot_mean_io_u"),
}


def _metric_objects(model: Any) -> dict[str, Any]:
    """Returns the model's metrics by name, including those inside containers."""
    metrics = [inner for metric in model.metrics for inner in (metric, *getattr(metric, "metrics", ()))]
    return {metric.name: metric for metric in metrics if metric is not None}


def _our_names(name: str, metric: Any) -> list[str]:
    """Returns the names by which a job may ask for this metric: that of our built-in one, and that of its class."""
    class_name = type(metric).__name__
    is_other_measure = getattr(metric, "k", 5) != 5 or "PR" in str(getattr(metric, "curve", ""))
    if is_other_measure:
        return [class_name]
    if "Wrapper" in class_name or class_name in ("Mean", "NoneType"):
        keras_name = re.sub(r"_\d+$", "", name)
    else:
        keras_name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", class_name).lower()
    our_name = next((ours for ours, theirs in _KERAS_NAMES.items() if keras_name in theirs), keras_name)
    return [our_name, class_name]


def _settings_of(metric: Any) -> dict[str, Any]:
    return metric.get_config() if metric is not None else {}


def _takes_logits(metric: Any) -> bool:
    settings = _settings_of(metric)
    return bool(settings.get("from_logits") or getattr(metric, "from_logits", False) or settings.get("threshold") == 0)


def _takes_one_hot(metric: Any) -> bool:
    function = _settings_of(metric).get("fn")
    return getattr(function, "__name__", None) == "categorical_accuracy"


def _is_standard(metric: Any) -> bool:
    """Returns whether it is one of Keras's own, with the usual settings."""
    settings = _settings_of(metric)
    function = internals.function_of(metric)
    modules = [getattr(each, "__module__", "") for each in (type(metric), function or type(metric))]
    if type(metric).__name__ == "Mean" or not all(module.startswith(("keras.", "tf_keras.")) for module in modules):
        return False
    try:
        usual = type(metric)().get_config()
    except TypeError:
        return function is not None
    return all(settings.get(key) == usual[key] for key in usual.keys() - {"name", "dtype", "from_logits"})


def _as_generator(element: tuple) -> Iterator[tuple]:
    yield element


def _evaluate(model: Any, batch: tuple, as_data: Callable[[tuple], Any]) -> dict[str, Any]:
    """Returns the figures that `model.evaluate` logs for one batch of inputs, labels and weights."""
    x, y, weights = batch
    if isinstance(x, list):
        x = tuple(x)
    element: tuple
    if y is None:
        element = (x,)
    elif weights is None:
        element = (x, y)
    else:
        element = (x, y, weights)
    return model.evaluate(as_data(element), steps=1, verbose=0, return_dict=True)


def _as_figure(name: str, value: Any, metric: Any, weighted_names: set[str]) -> OwnFigure:
    is_loss = name.endswith("loss")
    return OwnFigure(
        name,
        float(value),
        uses_weights=is_loss or name in weighted_names,
        takes_logits=_takes_logits(metric),
        takes_one_hot=_takes_one_hot(metric),
        is_standard=is_loss or _is_standard(metric),
    )


def own_figures(
    model: Any,
    scored: dict[str, Output],
    others: list[Output],
    batch: tuple,
    as_data: Callable[[tuple], Any] = _as_generator,
) -> dict[tuple[str, str], OwnFigure]:
    """Returns what Keras's `evaluate` reports for the batch, by scored output and by our name for the metric.

    `others` lists all of the model's outputs. A weighted figure is preferred to an unweighted one of the same name.
    `as_data` turns the one batch into something that `evaluate` takes.
    """
    logs = _evaluate(model, batch, as_data)
    metrics = _metric_objects(model)
    weighted_names = internals.weighted_metric_names(model)
    figures = {}
    for key, output in scored.items():
        for name, value in logs.items():
            prefix = next((f"{own}_" for own in output.names if name.startswith(f"{own}_")), "")
            # The job's `loss` is the total. Among several outputs, only a prefix says whose any other metric is.
            wants_total = not key and name.endswith("loss")
            is_for_output = name == "loss" if wants_total else bool(prefix) or len(others) == 1
            if not is_for_output or getattr(value, "ndim", 0) != 0:
                continue
            # Whether an output's own figure includes its weight depends on the version of Keras.
            if prefix and name.endswith("loss") and internals.has_loss_weights(model):
                continue
            metric = metrics.get(name)
            figure = _as_figure(name, value, metric, weighted_names)
            for our_name in _our_names(name.removeprefix(prefix).removeprefix("weighted_"), metric):
                if figure.uses_weights or (key, our_name) not in figures:
                    figures[key, our_name] = figure
    return figures
