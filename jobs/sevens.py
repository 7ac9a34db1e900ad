"""A detector of sevens, with its positive and negative validation sets scored apart."""

import sys

import digits
import keras
import numpy as np


def _labelled(examples: digits.Examples) -> digits.Examples:
    return examples[0], (examples[1] == 7).astype("float32")


def _only(label: int) -> digits.Examples:
    x, y = _labelled(digits.validation())
    return x[y == label], y[y == label]


def positives() -> digits.Examples:
    return _only(1)


def negatives() -> digits.Examples:
    return _only(0)


def training() -> tuple[np.ndarray, np.ndarray]:
    """As a third set, it gives the training loss of each checkpoint."""
    return _labelled(digits.training())


def train(directory: str, epochs: int = 8) -> None:
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(16, activation="relu", name="hidden")
    verdict = keras.layers.Dense(1, activation="sigmoid", name="verdict")
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), hidden, verdict], name="sevens")
    model.compile(keras.optimizers.Adam(5e-3), "binary_crossentropy")
    saving = keras.callbacks.ModelCheckpoint(f"{directory}/epoch-{{epoch:02d}}.keras")
    model.fit(*training(), epochs=epochs, callbacks=[saving], verbose=2)


if __name__ == "__main__":
    train(sys.argv[1])
