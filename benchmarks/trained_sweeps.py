"""Trains small real sweeps, in which some runs overfit, for measuring the order in which a backlog is scored."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from sklearn import datasets
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

CHECKPOINTS = 25
HIDDEN_UNITS = 48
_TRAINING_EXAMPLES = 300
_LEARNING_RATES = (3e-4, 1e-3, 4e-3, 1.5e-2)
_WEIGHT_DECAYS = (1e-4, 0.5)
_EPOCHS_PER_CHECKPOINT = 2


@dataclass
class Sweep:
    """Eight runs on one problem. Each checkpoint is the weights of a PyTorch model with one hidden layer."""

    name: str
    metric: str
    x: np.ndarray
    y: np.ndarray
    runs: list[list[dict[str, np.ndarray]]]

    def merits(self, weights: dict[str, np.ndarray]) -> np.ndarray:
        """Returns a checkpoint's score on each validation example, on a scale where more is better."""
        hidden = np.maximum(self.x @ weights["0.weight"].T + weights["0.bias"], 0)
        logits = hidden @ weights["2.weight"].T + weights["2.bias"]
        if self.metric == "accuracy":
            return (logits.argmax(1) == self.y).astype(float)
        return logits[np.arange(len(self.y)), self.y] - np.logaddexp.reduce(logits, axis=1)

    def good_checkpoints(self) -> set[tuple[int, int]]:
        """Returns the run and the step of each checkpoint that is within a standard error of the best."""
        scored = {
            (run, step): self.merits(weights)
            for run, checkpoints in enumerate(self.runs)
            for step, weights in enumerate(checkpoints, start=1)
        }
        best = max(scored.values(), key=np.mean)
        bar = best.mean() - best.std() / np.sqrt(len(best))
        return {name for name, merits in scored.items() if merits.mean() >= bar}


def _train(x: np.ndarray, y: np.ndarray, rate: float, decay: float, seed: int) -> list[dict[str, np.ndarray]]:
    model = MLPClassifier((HIDDEN_UNITS,), alpha=decay, learning_rate_init=rate, batch_size=50, random_state=seed)
    checkpoints = []
    for _ in range(CHECKPOINTS):
        for _ in range(_EPOCHS_PER_CHECKPOINT):
            model.partial_fit(x, y, classes=np.unique(y))
        arrays = [model.coefs_[0].T, model.intercepts_[0], model.coefs_[1].T, model.intercepts_[1]]
        names = ("0.weight", "0.bias", "2.weight", "2.bias")
        checkpoints.append({name: np.array(each, "f", order="C") for name, each in zip(names, arrays, strict=True)})
    return checkpoints


def _sweep(name: str, metric: str, data: tuple[np.ndarray, np.ndarray], noise: float, seed: int) -> Sweep:
    """Trains a sweep on a few examples, of which the share `noise` get a random label."""
    random = np.random.default_rng(seed)
    shuffled = random.permutation(len(data[1]))
    x = StandardScaler().fit_transform(data[0])[shuffled].astype("f")
    y = data[1][shuffled]
    labels = y[:_TRAINING_EXAMPLES]
    labels = np.where(random.random(len(labels)) < noise, random.permutation(labels), labels)
    settings = list(product(_LEARNING_RATES, _WEIGHT_DECAYS))
    random.shuffle(settings)
    with warnings.catch_warnings(action="ignore"):
        runs = [_train(x[: len(labels)], labels, *setting, seed + run) for run, setting in enumerate(settings)]
    return Sweep(f"{name}, by {metric}", metric, x[len(labels) :], y[len(labels) :], runs)


def trained_sweeps(seed: int = 0) -> Iterator[Sweep]:
    """Yields nine sweeps on scikit-learn's handwritten digits and on its generated problems."""
    digits = datasets.load_digits(return_X_y=True)
    clusters = datasets.make_classification(3000, 30, n_informative=8, n_classes=4, flip_y=0.1, random_state=seed)
    shells = datasets.make_gaussian_quantiles(n_samples=3000, n_features=6, n_classes=3, random_state=seed)
    for metric in ("accuracy", "loss"):
        yield _sweep("digits", metric, digits, 0, seed)
        yield _sweep("digits with wrong labels", metric, digits, 0.3, seed + 1)
        yield _sweep("clusters", metric, clusters, 0, seed + 2)
        yield _sweep("shells", metric, shells, 0.2, seed + 3)
        seed += 10
    yield _sweep("clusters with wrong labels", "accuracy", clusters, 0.3, seed)
