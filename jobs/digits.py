"""A classifier for scikit-learn's 8x8 digits. `python digits.py DIRECTORY` trains it.

The trainer knows nothing of the daemon: it saves as any Keras script does.
"""

import sys

import keras
import numpy as np
from sklearn.datasets import load_digits

Examples = tuple[np.ndarray, np.ndarray]
TRAINING_EXAMPLES = 1400


def _shuffled() -> Examples:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.images[order, ..., None] / 16).astype("float32"), digits.target[order]


def training() -> Examples:
    x, y = _shuffled()
    return x[:TRAINING_EXAMPLES], y[:TRAINING_EXAMPLES]


def validation() -> Examples:
    x, y = _shuffled()
    return x[TRAINING_EXAMPLES:], y[TRAINING_EXAMPLES:]


def build() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            keras.layers.Conv2D(16, 3, activation="relu", name="edges"),
            keras.layers.Flatten(name="flat"),
            keras.layers.Dropout(0.2, name="dropout"),
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ],
        name="digits",
    )


def train(directory: str, epochs: int = 15) -> None:
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
    saving = keras.callbacks.ModelCheckpoint(f"{directory}/epoch-{{epoch:02d}}.keras")
    model.fit(*training(), epochs=epochs, callbacks=[saving], verbose=2)


if __name__ == "__main__":
    train(sys.argv[1])
