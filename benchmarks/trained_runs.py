"""Trains small real runs, supervised and by reinforcement, which are healthy or have one planted fault."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import gymnasium as gym
import numpy as np
from sklearn import datasets
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

CHECKPOINTS = 24
FAULTS = ("nan", "frozen", "collapse", "overfitting", "scaling")
_LONGEST_EPISODE = 200
_ENVIRONMENTS = 10


@dataclass
class Checkpoint:
    """A checkpoint's weights, each example's scores by metric, and the scores that its trainer logged."""

    weights: list[np.ndarray]
    ours: dict[str, np.ndarray]
    logged: dict[str, float]


def _forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    return np.maximum(x @ weights[0] + weights[1], 0) @ weights[2] + weights[3]


def _classified(weights: list[np.ndarray], x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    logits = _forward(weights, x)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(y)), y]
    return {"accuracy": (logits.argmax(1) == y).astype(float), "loss": losses}


def _problem(seed: int) -> tuple[np.ndarray, np.ndarray]:
    if seed % 3 == 0:
        return datasets.load_digits(return_X_y=True)
    if seed % 3 == 1:
        x, y = datasets.make_classification(1800, 20, n_informative=8, n_classes=4, class_sep=1.5, random_state=seed)
    else:
        x, y = datasets.make_gaussian_quantiles(n_samples=1800, n_features=4, n_classes=3, random_state=seed)
    return 10 * x + 30, y


def supervised(seed: int, fault: str | None, onset: int) -> Iterator[Checkpoint]:
    """Trains a classifier. The trainer validates on another sample than the job, of 100 to 400 examples."""
    random = np.random.default_rng(seed)
    raw, y = _problem(seed)
    x = StandardScaler().fit_transform(raw)
    training, theirs, ours, _ = np.split(random.permutation(len(y)), np.cumsum([900, *random.integers(100, 400, 2)]))
    labels = y[training]
    rate = float(random.choice([1e-3, 3e-3, 1e-2]))
    # Small batches make a noisy run.
    batch_size = int(random.choice([20, 100]))
    decay = 0.1
    epochs = 1
    if fault == "overfitting":
        training = training[:200]
        labels = np.where(random.random(200) < 0.3, random.permutation(y[training]), y[training])
        rate, decay, epochs = 1e-2, 0.0, 6
    model = MLPClassifier((48,), alpha=decay, learning_rate_init=rate, batch_size=batch_size, random_state=seed)
    for index in range(CHECKPOINTS):
        if fault == "collapse" and index >= onset:
            # The loader has begun to shuffle the labels apart from their inputs.
            labels = random.permutation(labels)
        for _ in range(0 if fault == "frozen" and index >= onset else epochs):
            with warnings.catch_warnings(action="ignore"):
                model.partial_fit(x[training], labels, classes=np.unique(y))
        weights = [np.array(each) for pair in zip(model.coefs_, model.intercepts_, strict=True) for each in pair]
        if fault == "nan" and index >= onset:
            weights[0][0, 0] = np.nan
        logged = {f"val_{name}": values.mean() for name, values in _classified(weights, x[theirs], y[theirs]).items()}
        yield Checkpoint(weights, _classified(weights, (raw if fault == "scaling" else x)[ours], y[ours]), logged)


def _environments() -> gym.vector.VectorEnv:
    return gym.make_vec("CartPole-v1", _ENVIRONMENTS, "vector_entry_point", max_episode_steps=_LONGEST_EPISODE)


def _play(
    weights: list[np.ndarray], seed: int, random: np.random.Generator | None = None, scale: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Plays one episode in each environment, and returns the observations, the actions and who was still playing."""
    environments = _environments()
    observations, _ = environments.reset(seed=seed)
    is_playing = np.ones(_ENVIRONMENTS, bool)
    steps = []
    while is_playing.any():
        logits = _forward(weights, observations * scale)
        actions = (logits + random.gumbel(size=logits.shape) if random else logits).argmax(1)
        steps.append((observations, actions, is_playing))
        observations, _, terminated, truncated, _ = environments.step(actions)
        is_playing = is_playing & ~(terminated | truncated)
    seen, taken, played = map(np.array, zip(*steps, strict=True))
    return seen, taken, played


def _gradients(weights: list[np.ndarray], x: np.ndarray, of_outputs: np.ndarray) -> list[np.ndarray]:
    hidden = np.maximum(x @ weights[0] + weights[1], 0)
    of_hidden = of_outputs @ weights[2].T * (hidden > 0)
    return [x.T @ of_hidden, of_hidden.sum(0), hidden.T @ of_outputs, of_outputs.sum(0)]


def _policy_gradients(weights: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
    seen, taken, played = _play(weights, int(random.integers(10**6)), random)
    returns = (1 - 0.98 ** played[::-1].cumsum(0)[::-1])[played]
    logits = _forward(weights, seen[played])
    of_logits = np.eye(2)[taken[played]] - np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    advantages = (returns - returns.mean()) / (returns.std() + 1e-9)
    return _gradients(weights, seen[played], of_logits * advantages[:, None] / len(returns))


def agent(seed: int, fault: str | None, onset: int) -> Iterator[Checkpoint]:
    """Trains a policy for CartPole by policy gradients. Its trainer evaluates on five episodes of other seeds."""
    random = np.random.default_rng(seed)
    weights = []
    for inputs, outputs in pairwise((4, 16, 2)):
        weights += [random.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)]
    # The larger steps make rewards swing widely.
    rate = float(random.choice([0.01, 0.02, 0.04]))
    squares = [np.zeros_like(each) for each in weights]
    for index in range(CHECKPOINTS):
        is_faulty = index >= onset
        for _ in range(0 if is_faulty and fault in ("frozen", "nan") else 2):
            for weight, square, gradient in zip(weights, squares, _policy_gradients(weights, random), strict=True):
                square += 0.2 * (gradient**2 - square)
                # In a collapse, the sign of the advantage has flipped.
                weight += (-0.1 if is_faulty and fault == "collapse" else rate) * gradient / (np.sqrt(square) + 1e-8)
        if fault == "nan" and is_faulty:
            weights[0][0, 0] = np.nan
        # With wrong scaling, the job's environment reports the pole's angle the other way round.
        scale = np.array([1, 1, -1, -1]) if fault == "scaling" else 1.0
        ours = _play(weights, 0, scale=scale)[2].sum(0).astype(float)
        theirs = _play(weights, 1 + index)[2].sum(0)[:5].mean()
        yield Checkpoint([each.copy() for each in weights], {"reward_mean": ours}, {"eval/mean_reward": theirs})
