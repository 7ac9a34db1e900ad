"""Trains a small project and has the first release score it, which gave `project.tar.gz`.

With the release on the import path, in an empty folder whose path may be published:

    python write_project.py && tar czf project.tar.gz --owner=0 --group=0 --exclude=project.tar.gz .
"""

import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CONFIG = """
[jobs.plain]
watch = "runs/plain"
data = "plain.npz"
metrics = ["accuracy", "loss", "auc", "own.py:rows"]
predictions = true
best = { metric = "loss", keep = 2 }
summaries = ["metrics", "weights"]
dump = ["out"]

[jobs.tagger]
watch = "runs/tagger"
data = "tagger.npz"
metrics = ["accuracy"]
best = { metric = "accuracy", keep = 1 }

[jobs.tagger_loss]
watch = "runs/tagger"
data = "tagger.npz"
metrics = ["loss"]

[jobs.tagger_weighted]
watch = "runs/tagger"
data = "tagger_weighted.npz"
metrics = ["accuracy"]

[jobs.labels]
watch = "runs/labels"
data = "labels.npz"
metrics = ["BinaryAccuracy"]

[jobs.agent]
kind = "episodes"
watch = "runs/agent"
model = "own.py:agent"
env = "CartPole-v1"
episodes = 3

[jobs.graph]
kind = "graph"
watch = "runs/graph"
eval_ops = ["doubled"]
final_ops = { doubled = "doubled:0" }
num_evals = 1

[jobs.python]
kind = "python"
watch = "runs/plain"
entry = "own.py:factory"
params = { scale = 2 }

[jobs.command]
kind = "command"
watch = "runs/plain"
command = ["echo", '{"step": {step}}']
"""
OWN = """
import keras

def rows(y_true, y_pred):
    return len(y_true)

def agent():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])

def factory(scale):
    def evaluate(ctx):
        (ctx.artifacts / "note.txt").write_text(ctx.run)
        return {"scaled": scale * ctx.step}
    return evaluate
"""


def train(name, model, loss, x, y):
    """The last checkpoint is put aside, to arrive after the upgrade."""
    model.compile(keras.optimizers.SGD(0.5), loss)
    model.fit(x, y, epochs=4, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint(f"runs/{name}/{{epoch}}.keras")])
    Path("later", name).mkdir(parents=True)
    shutil.move(f"runs/{name}/4.keras", f"later/{name}")
    np.savez_compressed(f"{name}.npz", x=x, y=y)


def main():
    keras.utils.set_random_seed(0)
    Path("orchestrator.toml").write_text(CONFIG)
    Path("own.py").write_text(OWN)
    x = np.random.normal(size=(60, 4)).astype("float32")
    plain = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax", name="out")])
    train("plain", plain, "sparse_categorical_crossentropy", x, x[:, :3].argmax(1))
    several = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    train("labels", several, keras.losses.BinaryCrossentropy(from_logits=True), x, (x[:, :3] > -0.5).astype(int))
    real = np.arange(8) < np.random.randint(2, 6, (60, 1))
    tokens = np.random.randint(1, 7, real.shape) * real
    tags = (tokens % 2 + 1) * real
    body = [layers.Embedding(7, 4, mask_zero=True), layers.Dense(3, "softmax")]
    tagger = keras.Sequential([keras.Input((8,), dtype="int32"), *body])
    train("tagger", tagger, "sparse_categorical_crossentropy", tokens, tags)
    np.savez_compressed("tagger_weighted.npz", x=tokens, y=tags, weight=real)
    Path("runs/agent").mkdir()
    keras.Sequential([keras.Input((4,)), layers.Dense(2)]).save_weights("runs/agent/iter_40_seed_1.weights.h5")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.multiply(tf.compat.v1.Variable(3.0), 2.0, name="doubled")
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, "runs/graph/model", 5, write_state=False, save_debug_info=False)
    subprocess.run([sys.executable, "-m", "orchestrator", "start", "--once"], check=True)
    # The trainers have cleaned up since: one of these lives on as a kept copy, and the others are gone.
    for gone in ("plain/3.keras", "tagger/1.keras", "labels/1.keras"):
        Path("runs", gone).unlink()


if __name__ == "__main__":
    main()
