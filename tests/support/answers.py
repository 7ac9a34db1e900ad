"""Kinds of task and of data, and the scores that scikit-learn gives them, whatever the framework."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax
from sklearn import metrics as sk

EXAMPLES, LENGTH, WIDTH = 48, 5, 7
WORDS = ["oak", "ash", "elm", "fir"]
FORMATS = ["keras", "orbax", "h5", "weights", "checkpoint", "export", "keras2-h5", "keras2-export"]
ENDINGS = {
    "binary": ["sigmoid", "linear", "blend", "softmax", "two logits"],
    "multiclass": ["softmax", "softmax layer", "linear", "log_softmax"],
    "multilabel": ["sigmoid", "linear", "joined sigmoids"],
    "regression": ["linear", "tanh"],
}


@dataclass
class Combination:
    task: str
    positions: str
    ending: str
    loss: str | None
    hiding: str | None
    labels: str
    weights: str | None
    batch_size: int | None
    threads: int
    format: str
    columns: int
    scale: float


def draw(random):
    def pick(*options):
        return options[random.integers(len(options))]

    task, positions = pick(*ENDINGS), pick("examples", "examples", "tokens", "tokens", "pixels")
    ending = pick(*ENDINGS[task])
    columns = {"binary": 2 if ending in ("softmax", "two logits") else 1, "regression": pick(1, 3)}.get(
        task, pick(3, 4)
    )
    is_exclusive = task == "multiclass" or (task == "binary" and columns == 2)
    labels = "plain"
    if is_exclusive or task == "binary":
        labels = pick(
            "plain", "plain", "column", "floats", "from one", "words", "one-hot" if is_exclusive else "signed"
        )
    losses = ["usual", "usual", "focal", None] if task != "regression" else ["mse", "huber", None]
    loss = pick(*losses, *["hinge"] * (task == "binary" and ending == "linear"))
    hidings = [None, *["mask", "mask"] * (positions == "tokens")]
    hidings += ["-100", "void"] * (task in ("binary", "multiclass") and labels in ("plain", "column", "floats"))
    weights = pick(None, None, "examples", "positions" if positions != "examples" else None)
    return Combination(
        *(task, positions, ending, loss, pick(*hidings), labels, weights),
        *(pick(None, 7, 16), pick(1, 2), pick(*FORMATS), columns, pick(0.1, 0.5, 1.0)),
    )


def probabilities_of(case, outputs):
    if case.ending == "log_softmax":
        return np.exp(outputs)
    if case.ending in ("linear", "two logits"):
        return expit(outputs) if case.task == "multilabel" or case.columns == 1 else softmax(outputs, -1)
    return outputs


def by_scikit_learn(case, true, outputs, weights):
    """Of the positions that count, one in each row."""
    options = {"sample_weight": weights}
    if case.task == "regression":
        return {
            "mse": sk.mean_squared_error(true, outputs, **options),
            "mae": sk.mean_absolute_error(true, outputs, **options),
            "r2": sk.r2_score(true, outputs, **options),
            "RootMeanSquaredError": math.sqrt(sk.mean_squared_error(true, outputs, **options)),
        }
    p = probabilities_of(case, outputs)
    if case.task == "multilabel":
        chosen, averaged = p > 0.5, options | {"average": "macro", "zero_division": 0}
        each = {"sample_weight": np.repeat(weights, case.columns)}
        return {
            "accuracy": sk.accuracy_score(true.ravel(), chosen.ravel(), **each),
            "BinaryAccuracy": sk.accuracy_score(true.ravel(), chosen.ravel(), **each),
            "Recall": sk.recall_score(true.ravel(), chosen.ravel(), **each),
            "f1": sk.f1_score(true, chosen, **averaged),
            "precision": sk.precision_score(true, chosen, **averaged),
            "mean_iou": sk.jaccard_score(true, chosen, **averaged),
            "auc": sk.roc_auc_score(true, p, **options),
            "average_precision": sk.average_precision_score(true, p, **options),
            "cross_entropy": sk.log_loss(true.ravel(), p.ravel(), **each),
            "brier": sk.brier_score_loss(true.ravel(), p.ravel(), **each),
        }
    p = np.hstack([1 - p, p]) if case.columns == 1 else p / p.sum(1, keepdims=True)
    classes, chosen, is_binary = list(range(p.shape[1])), p.argmax(1), case.task == "binary"
    averaged = options | {"average": "binary" if is_binary else "macro", "zero_division": 0}
    marks, scores = (true, p[:, 1]) if is_binary else (np.eye(len(classes))[true], p)
    entropy = sk.log_loss(true, p, labels=classes, **options)
    # The oldest scikit-learn has Brier's score for two classes only.
    squared_errors = np.square(p - np.eye(len(classes))[true]).sum(1)
    return {
        "accuracy": sk.accuracy_score(true, chosen, **options),
        "BinaryAccuracy" if case.columns == 1 else "SparseCategoricalAccuracy": sk.accuracy_score(
            true, chosen, **options
        ),
        "BinaryCrossentropy" if case.columns == 1 else "CategoricalCrossentropy": entropy,
        "f1": sk.f1_score(true, chosen, **averaged),
        "recall": sk.recall_score(true, chosen, **averaged),
        "mean_iou": sk.jaccard_score(true, chosen, **averaged | {"average": "macro"}),
        "balanced_accuracy": sk.balanced_accuracy_score(true, chosen, **options),
        "mcc": sk.matthews_corrcoef(true, chosen, **options),
        "auc": sk.roc_auc_score(marks, scores, **options),
        "average_precision": sk.average_precision_score(marks, scores, **options),
        "cross_entropy": entropy,
        "perplexity": math.exp(entropy),
        "brier": np.average(
            squared_errors / 2 if len(classes) == 2 else squared_errors, weights=options.get("sample_weight")
        ),
    }


def written_labels(case, true, is_ignored):
    """The labels as the data holds them, and the keys that a user must set for them."""
    count = max(2, case.columns)
    classes = {"from one": list(range(1, count + 1)), "words": WORDS[:count], "signed": [-1, 1]}.get(case.labels)
    if classes:
        return np.array(classes)[true], {"classes": classes}
    if case.labels == "one-hot":
        return np.eye(count, dtype="float32")[true], {}
    labels = np.where(is_ignored, 255 if case.hiding == "void" else -100, true) if is_ignored.any() else true
    labels = {"column": labels[..., None], "floats": labels.astype("float32")}.get(case.labels, labels)
    is_in_loss = case.loss and case.columns > 1 and "export" not in case.format
    return labels, {"ignore_label": 255} if case.hiding == "void" and not is_in_loss else {}
