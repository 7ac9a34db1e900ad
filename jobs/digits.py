"""A classifier for scikit-learn's 8x8 digits. `python digits.py DIRECTORY` trains it, and `--sweep` trains five.

The trainer knows nothing of the daemon: it saves as any Keras script does.
"""

import itertools
import json
import sys
from pathlib import Path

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


def described() -> dict[str, np.ndarray]:
    """The validation set, with a column to slice it by."""
    x, y = validation()
    ink = x.sum((1, 2, 3))
    return {"x": x, "y": y, "stroke": np.where(ink < np.median(ink), "thin", "thick")}


def build(filters: int = 16) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            keras.layers.Conv2D(filters, 3, activation="relu", name="edges"),
            keras.layers.Flatten(name="flat"),
            keras.layers.Dropout(0.2, name="dropout"),
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ],
        name="digits",
    )


def train(directory: str, epochs: int = 15, filters: int = 16, learning_rate: float = 2e-3, decay: float = 1.0) -> None:
    """Trains one run. After the third epoch, the learning rate is multiplied by `decay` for each further one."""
    keras.utils.set_random_seed(0)
    Path(directory).mkdir(parents=True, exist_ok=True)
    settings = {"filters": filters, "learning_rate": learning_rate, "decay": decay, "epochs": epochs}
    Path(directory, "params.json").write_text(json.dumps(settings))
    model = build(filters)
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy")
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{directory}/epoch-{{epoch:02d}}.keras"),
        keras.callbacks.CSVLogger(f"{directory}/log.csv"),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * decay if epoch >= 3 else rate),
    ]
    model.fit(*training(), validation_data=validation(), epochs=epochs, callbacks=callbacks, verbose=2)


def sweep(directory: str) -> None:
    # This run goes wrong on purpose: its decay was meant to be 0.01.
    train(f"{directory}/typo", 8, 16, 0.002, decay=100)
    for filters, learning_rate in itertools.product((4, 16), (0.0005, 0.01)):
        train(f"{directory}/f{filters}_lr{learning_rate}", 8, filters, learning_rate)


if __name__ == "__main__":
    (sweep if "--sweep" in sys.argv else train)(sys.argv[1])
