"""The built-in metrics, and which way is better for each."""

from typing import Literal

from orchestrator.errors import did_you_mean
from orchestrator.usercode import is_reference

Mode = Literal["max", "min"]

TEXT = ("bleu", "chrf", "rouge1", "rouge2", "rouge_l", "wer", "cer", "label_error_rate")
CLASSIFICATION = ("accuracy", "top5_accuracy", "cross_entropy", "precision", "recall", "f1", "auc")
REGRESSION = ("mae", "mse", "rmse", "r2")
UNLABELLED = ("mean", "mean_tensor")
BUILT_IN = (*CLASSIFICATION, "loss", *REGRESSION, *UNLABELLED, *TEXT)
EPISODES = ("reward_mean", "reward_std", "reward_min", "reward_max", "reward_iqm", "length_mean")

_LOWER_IS_BETTER = ("loss", "cross_entropy", "mae", "mse", "rmse", "wer", "cer", "label_error_rate")
_NO_DIRECTION = (*UNLABELLED, "reward_std", "length_mean")
_KERAS_CLASSES_LIKE_OURS = ("Accuracy", "Precision", "Recall", "AUC", "Mean")


def natural_mode(metric: str) -> Mode | None:
    if metric in _LOWER_IS_BETTER:
        return "min"
    return "max" if metric in (*BUILT_IN, *EPISODES) and metric not in _NO_DIRECTION else None


def canonical(metric: str) -> str:
    """Keras class names pass unchecked: only a worker can import Keras."""
    metric = metric.strip()
    if metric.lower() in BUILT_IN and metric not in _KERAS_CLASSES_LIKE_OURS:
        return metric.lower()
    if is_reference(metric) or (metric[:1].isupper() and metric.isidentifier()):
        return metric
    hint = did_you_mean(metric, BUILT_IN) or f"; choose from {', '.join(BUILT_IN)}"
    raise ValueError(f"unknown metric {metric!r}{hint}")


def stored_name(metric: str) -> str:
    return metric.rpartition(":")[2]
