"""Keras on whatever KERAS_BACKEND says. With `live`, it trains beside a daemon until that tells it to stop."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

from cases import await_row, case, fails, scores, write_all

random = np.random.default_rng(0)
X, Y = random.normal(size=(70, 4)).astype("float32"), random.integers(3, size=70)
NATIVE = {
    "torch": "import torch\nbend = torch.tanh\n",
    "jax": "from jax import numpy as jnp\nbend = jnp.tanh\n",
    "tensorflow": "import tensorflow as tf\nbend = tf.tanh\n",
}
LAYER = """
import keras

class Bend(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[1:], name="gain")

    def call(self, x):
        return bend(x * self.gain)

    def compute_output_shape(self, shape):
        return shape
"""


def validation():
    return X, Y


def build(*middle, optimiser="adam", name=None):
    body = [layers.Dense(8, name=name), layers.BatchNormalization(momentum=0.5), *middle, layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *body, layers.Dense(3, "softmax")])
    model.compile(
        optimiser, "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False, run_eagerly=True
    )
    return model


def trained(model, *callbacks, x=X):
    model.fit(x, Y, batch_size=70, callbacks=list(callbacks), verbose=0)
    return model.evaluate(x, Y, batch_size=70, verbose=0, return_dict=True)


def bent():
    import own_layers

    return build(own_layers.Bend())


def orbax(run, **options):
    return keras.callbacks.OrbaxCheckpoint(str(run.absolute()), **options)


@case
def native_layer(run):
    expected = trained(model := bent())
    model.save(run / "m.keras")
    return scores({"m.keras": expected}, imports=["own_layers.py"], summaries=["weights"])


@case
def native_layer_without_its_key(run):
    trained(model := bent())
    model.save(run / "m.keras")
    return fails("set keras_backend = ", imports=["own_layers.py"], keras_backend=None)


@case
def native_layer_in_orbax(run):
    return scores({"0": trained(bent(), orbax(run))}, {"0": 0}, imports=["own_layers.py"])


@case
def weights_in_orbax(run):
    return scores({"0": trained(build(), orbax(run, save_weights_only=True))}, model="trainer.py:build")


@case
def renamed_in_orbax(run):
    trained(build(name="first"), orbax(run, save_weights_only=True))
    return fails("unexpected in the checkpoint: .*first/bias", model="trainer.py:build")


def live():
    from orchestrator.callbacks import EarlyStop

    def note(epoch, logs):
        measured[epoch] = {"loss": logs["val_loss"], "accuracy": logs["val_accuracy"]}
        await_row(f"run/{epoch}")

    measured, stop = {}, EarlyStop("run")
    callbacks = [orbax(Path("run"), max_to_keep=1), keras.callbacks.LambdaCallback(on_epoch_end=note), stop]
    build().fit(X, Y, epochs=2000, validation_data=(X, Y), callbacks=callbacks, verbose=0)
    Path("live.json").write_text(json.dumps({"scores": measured, "reason": stop.reason}))


if __name__ == "__main__" and sys.argv[1:]:
    live()
elif __name__ == "__main__":
    Path("own_layers.py").write_text(NATIVE[os.environ["KERAS_BACKEND"]] + LAYER)
    np.savez("valid.npz", x=X, y=Y)
    write_all(data="valid.npz", metrics=["accuracy", "loss"], keras_backend=os.environ["KERAS_BACKEND"])
