"""The built-in metrics, which way is better for each, and how a config names a metric."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.core import limits
from orchestrator.core.errors import did_you_mean
from orchestrator.core.usercode import is_reference

Mode = Literal["max", "min"]

# These are no means over examples, but follow from counts that are added up over the set.
OF_THE_CORPUS = ("bleu", "chrf", "wer", "cer")
TEXT = ("bleu", "chrf", "rouge1", "rouge2", "rouge_l", "wer", "cer", "label_error_rate")
_AVERAGED = ("precision", "recall", "f1", "auc", "average_precision", "mean_iou", "dice")
CLASSIFICATION = (
    *("accuracy", "top5_accuracy", "exact_match", "balanced_accuracy", "mcc"),
    *_AVERAGED,
    *("cross_entropy", "perplexity", "brier", "ece"),
)
REGRESSION = ("mae", "mse", "rmse", "r2")
UNLABELLED = ("mean", "mean_tensor")
BUILT_IN = (*CLASSIFICATION, "loss", *REGRESSION, *UNLABELLED, *TEXT)
EPISODES = ("reward_mean", "reward_std", "reward_min", "reward_max", "reward_iqm", "length_mean")
# An episodes job records this only if its environment reports success.
SUCCESS_RATE = "success_rate"

_LOWER_IS_BETTER = (
    *("loss", "cross_entropy", "perplexity", "brier", "ece"),
    *("mae", "mse", "rmse", "wer", "cer", "label_error_rate"),
)
_NO_DIRECTION = (*UNLABELLED, "reward_std", "length_mean")
_KERAS_CLASSES_LIKE_OURS = ("Accuracy", "Precision", "Recall", "AUC", "Mean")
# What Keras and scikit-learn call our metrics, and Keras's short names for its classes.
_OTHER_NAMES = {
    r"acc|(binary|(sparse_)?categorical)_accuracy": "accuracy",
    r"log_loss|(binary_|(sparse_)?categorical_)?crossentropy": "cross_entropy",
    "mean_absolute_error": "mae",
    "mean_squared_error": "mse",
    "root_mean_squared_error": "rmse",
    "mape|mean_absolute_percentage_error": "MeanAbsolutePercentageError",
    "msle|mean_squared_logarithmic_error": "MeanSquaredLogarithmicError",
    "roc_auc(_score)?": "auc",
    "f1_score": "f1",
    "r2_score": "r2",
    "iou|jaccard(_score)?": "mean_iou",
}
# The values that each argument of a built-in metric may have.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    **{name: {"average": ("macro", "micro", "weighted")} for name in _AVERAGED},
    "ece": {"bins": range(1, 10_001)},
    "bleu": {"tokenize": ("13a", "intl", "zh", "char", "none")},
}


@dataclass(frozen=True)
class MetricEntry:
    """One entry of a job's `metrics`."""

    name: str
    # This is empty unless `metrics` is a table by output.
    output: str = ""
    # The name that `as` gives it.
    alias: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, entry: str | dict[str, Any], output: str) -> "MetricEntry":
        """Reads an entry that is a name, or a table with a name and arguments."""
        arguments = {"name": entry} if isinstance(entry, str) else dict(entry)
        name = arguments.pop("name")
        alias = arguments.pop("as", None)
        return cls(name, output, alias, arguments)

    @property
    def stored_name(self) -> str:
        """Returns the name under which its score is stored. A function's name comes without its module."""
        return self.under_output(self.alias or self.name.rpartition(":")[2])

    @property
    def reads_answers(self) -> bool:
        """Whether it is given the texts, where a model writes answers."""
        return self.name in (*TEXT, "exact_match") or is_reference(self.name)

    def under_output(self, name: str) -> str:
        """Puts the name of its output, if it has one, before a score's name."""
        return f"{self.output}/{name}" if self.output else name

    def stored_values(self, value: float | dict[str, float]) -> dict[str, float]:
        """Returns what the metric gave by stored name. A function may return several values, under its own names."""
        if not isinstance(value, dict):
            return {self.stored_name: value}
        if self.alias:
            return {self.under_output(f"{self.alias}/{name}"): score for name, score in value.items()}
        return {self.under_output(name): score for name, score in value.items()}


def natural_mode(metric: str) -> Mode | None:
    """Returns whether a built-in metric is better at its "max" or its "min", or None if that is not known."""
    metric = metric.rpartition("/")[2]
    if metric in _LOWER_IS_BETTER:
        return "min"
    if metric in (*BUILT_IN, *EPISODES, SUCCESS_RATE) and metric not in _NO_DIRECTION:
        return "max"
    return None


def _canonical(metric: str) -> str:
    """Returns a metric's name as we spell it. Raises ValueError for an unknown one.

    The names of Keras's classes pass unchecked, since only a worker can import Keras.
    """
    metric = metric.strip()
    if metric.lower() in BUILT_IN and metric not in _KERAS_CLASSES_LIKE_OURS:
        return metric.lower()
    if is_reference(metric) or (metric[:1].isupper() and metric.isidentifier()):
        return metric
    raise ValueError(f"unknown metric {metric!r}{_hint_for_unknown(metric)}")


def _hint_for_unknown(metric: str) -> str:
    """Returns a message's ending that suggests the metric that was probably meant, or else lists them all."""
    for pattern, name in _OTHER_NAMES.items():
        if re.fullmatch(pattern, metric.lower()):
            return f"; did you mean {name!r}?"
    return did_you_mean(metric, BUILT_IN, cutoff=0.75) or f"; choose from {', '.join(BUILT_IN)}"


def _check_arguments(entry: MetricEntry) -> None:
    """Raises ValueError if `as` is no fit name, or if a built-in metric has a wrong argument."""
    alias = entry.alias
    most = limits.METRIC_NAME_CHARACTERS
    if alias is not None and not (isinstance(alias, str) and 0 < len(alias.strip()) <= most):
        raise ValueError(f"`as` must be a name of 1 to {most} characters, not {alias!r:.60}")
    if entry.name not in BUILT_IN:
        return
    known = _ARGUMENTS.get(entry.name, {})
    for argument, value in entry.arguments.items():
        if argument not in known:
            takes = f"takes only `{'`, `'.join(known)}`" if known else "takes none"
            hint = "; `threshold` is a key of the job" if argument == "threshold" else ""
            raise ValueError(f"{entry.name} has no argument `{argument}`: it {takes}{hint}")
        allowed = known[argument]
        if value not in allowed:
            choices = f"1 to {allowed[-1]}" if isinstance(allowed, range) else " or ".join(map(repr, allowed))
            raise ValueError(f"`{argument}` of {entry.name} must be {choices}, not {value!r:.60}")


def _checked_entry(entry: Any) -> str | dict[str, Any]:
    """Checks one entry of `metrics`, and returns it as a plain name unless it has other keys."""
    table = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(table, dict) or not isinstance(table.get("name"), str):
        raise ValueError(
            f'{entry!r:.60} is no metric; write a name, or a table: {{ name = "MeanIoU", num_classes = 3 }}'
        )
    table = table | {"name": _canonical(table["name"])}
    _check_arguments(MetricEntry.of(table, ""))
    return table if len(table) > 1 else table["name"]


def _checked_list(entries: Any) -> list[str | dict[str, Any]]:
    """Checks a list of entries. A lone entry counts as a list of one."""
    if not isinstance(entries, list | tuple):
        entries = [entries]
    return [_checked_entry(entry) for entry in entries]


def checked(metrics: Any) -> Any:
    """Checks the key `metrics`, and returns it as a list of entries or as a table of such lists by output."""
    if not isinstance(metrics, dict) or isinstance(metrics.get("name"), str):
        return _checked_list(metrics)
    if "" in metrics:
        raise ValueError("an output's name is empty; write its name or its position")
    return {output: _checked_list(entries) for output, entries in metrics.items()}


def in_order(metrics: Any) -> Any:
    """Sorts the entries of `metrics`, so that their order makes no difference to a job's version."""
    if isinstance(metrics, dict):
        return {output: in_order(entries) for output, entries in metrics.items()}
    return sorted(metrics, key=lambda entry: entry if isinstance(entry, str) else str(sorted(entry.items())))
