"""Runs Keras's own `evaluate`, and gives its figures our names."""

import re
from typing import Any

from orchestrator.backends.keras import internals
from orchestrator.backends.model import Output, OwnFigure

_OURS = {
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
    found = [inner for metric in model.metrics for inner in (metric, *getattr(metric, "metrics", ()))]
    return {metric.name: metric for metric in found if metric is not None}


def _our_names(name: str, metric: Any) -> list[str]:
    """The built-in metric that it stands for, and its class."""
    kind = type(metric).__name__
    by_class = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", kind).lower()
    name = re.sub(r"_\d+$", "", name) if "Wrapper" in kind or kind in ("Mean", "NoneType") else by_class
    is_other_measure = getattr(metric, "k", 5) != 5 or "PR" in str(getattr(metric, "curve", ""))
    ours = next((our for our, theirs in _OURS.items() if name in theirs), name)
    return [kind] if is_other_measure else [ours, kind]


def _takes_logits(metric: Any) -> bool:
    settings = metric.get_config() if metric is not None else {}
    return bool(settings.get("from_logits") or getattr(metric, "from_logits", False) or settings.get("threshold") == 0)


def _takes_one_hot(metric: Any) -> bool:
    function = metric.get_config().get("fn") if metric is not None else None
    return getattr(function, "__name__", None) == "categorical_accuracy"


def _is_standard(metric: Any) -> bool:
    """Returns whether it is one of Keras's own, with the usual settings."""
    settings = metric.get_config() if metric is not None else {}
    function = internals.function_of(metric)
    homes = [getattr(each, "__module__", "") for each in (type(metric), function or type(metric))]
    if type(metric).__name__ == "Mean" or not all(home.startswith(("keras.", "tf_keras.")) for home in homes):
        return False
    try:
        usual = type(metric)().get_config()
    except TypeError:
        return function is not None
    return all(settings.get(key) == usual[key] for key in usual.keys() - {"name", "dtype", "from_logits"})


def own_figures(
    model: Any, scored: dict[str, Output], others: list[Output], batch: tuple
) -> dict[tuple[str, str], OwnFigure]:
    x, y, weights = batch
    x = tuple(x) if isinstance(x, list) else x
    dataset = iter([(x,) if y is None else (x, y) if weights is None else (x, y, weights)])
    logs = model.evaluate((each for each in dataset), steps=1, verbose=0, return_dict=True)
    objects, weighted, found = _metric_objects(model), internals.weighted_metric_names(model), {}
    for key, output in scored.items():
        for name, value in logs.items():
            prefix = next((f"{own}_" for own in output.names if name.startswith(f"{own}_")), "")
            # Among several outputs only a prefix says whose a metric is. The job's `loss` is the total.
            is_ours = name == "loss" if not key and name.endswith("loss") else prefix or len(others) == 1
            if is_ours and getattr(value, "ndim", 0) == 0:
                metric, uses_weights = objects.get(name), name in weighted or name.endswith("loss")
                figure = OwnFigure(
                    name,
                    float(value),
                    uses_weights,
                    _takes_logits(metric),
                    _takes_one_hot(metric),
                    is_standard=name.endswith("loss") or _is_standard(metric),
                )
                for ours in _our_names(name.removeprefix(prefix).removeprefix("weighted_"), metric):
                    if figure.uses_weights or (key, ours) not in found:
                        found[key, ours] = figure
    return found
