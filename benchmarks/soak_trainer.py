"""A live trainer for the soak. It notes each checkpoint's true score before it saves, and keeps only the last few."""

import json
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

# More than are written while a killed daemon comes back: what comes and goes unseen is out of anyone's reach.
_KEPT = 40


def build() -> keras.Model:
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, activation="tanh"), keras.layers.Dense(1)])


def data() -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    return x, x.prod(1, keepdims=True)


def train(run: Path, count: int, pause: float) -> None:
    model, (x, y), truth, failed_saves = build(), data(), {}, 0
    model.compile("adam", "mse")
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), str(run), _KEPT)
    run.mkdir(parents=True, exist_ok=True)
    suffix = {"archives": ".keras", "weights": ".weights.h5"}.get(run.name)
    for step in range(1, count + 1):
        model.train_on_batch(x, y)
        truth[step] = float(np.mean((np.asarray(model(x), float) - y) ** 2))
        try:
            if suffix is None:
                manager.save()
            else:
                (model.save if suffix == ".keras" else model.save_weights)(run / f"{step}{suffix}")
                (run / f"{step - _KEPT}{suffix}").unlink(missing_ok=True)
        except Exception:
            failed_saves += 1
        time.sleep(pause)
    run.with_suffix(".json").write_text(json.dumps({"truth": truth, "failed_saves": failed_saves}))


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
