"""The models and data that everyone evaluates. `python -m benchmarks.workloads FOLDER` writes the checkpoints."""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

COUNTS = {"cnn": 8, "mlp": 40, "lstm": 4}


def build(name: str, package: Any = keras) -> Any:
    layers = package.layers
    bodies = {
        "mlp": lambda: [layers.Flatten(), layers.Dense(128, activation="relu")],
        "cnn": lambda: [
            *(layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D()),
            *(layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()),
        ],
        "lstm": lambda: [layers.Reshape((28, 28)), layers.LSTM(64)],
    }
    model = package.Sequential([package.Input((28, 28, 1)), *bodies[name](), layers.Dense(10, activation="softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def cnn() -> Any:
    return build("cnn")


def mlp() -> Any:
    return build("mlp")


def lstm() -> Any:
    return build("lstm")


def linear() -> Any:
    return keras.Sequential([keras.Input((16,)), keras.layers.Dense(10, "softmax")])


def agent() -> Any:
    """It leans into the fall, which keeps the pole up for a few hundred steps."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.array([[0, 0], [0, 0], [-1, 1], [-0.05, 0.05]], "float32")])
    return model


def swinging_agent(*, is_stateful: bool) -> Any:
    hidden = keras.layers.LSTM(64, stateful=True) if is_stateful else keras.layers.Dense(64, "tanh")
    observation = keras.Input((1, 3), batch_size=1) if is_stateful else keras.Input((3,))
    return keras.Sequential([observation, hidden, keras.layers.Dense(1)])


def write(folder: Path) -> None:
    import tf_keras

    random = np.random.default_rng(0)
    np.savez(folder / "data.npz", x=random.random((10_000, 28, 28, 1), "float32"), y=random.integers(10, size=10_000))
    np.savez(folder / "rows.npz", x=random.random((1000, 16), "float32"), y=random.integers(10, size=1000))
    agent().save(folder / "agent.keras")
    swinging_agent(is_stateful=True).save(folder / "stateful.keras")
    swinging_agent(is_stateful=False).save(folder / "stateless.keras")
    linear().save_weights(folder / "linear.weights.h5")
    for name, count in COUNTS.items():
        (folder / name).mkdir()
        model, old = build(name), build(name, tf_keras)
        for index in range(count):
            weights = [w + random.normal(0, 0.02, w.shape).astype("float32") for w in model.get_weights()]
            model.set_weights(weights)
            model.save_weights(folder / name / f"{index}.weights.h5")
            # SidecarEvaluator reads only this format, so it gets the same weights in it.
            old.set_weights(weights)
            tf.train.Checkpoint(model=old).write(str(folder / name / f"ckpt-{index}"))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
