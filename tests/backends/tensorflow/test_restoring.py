"""Restoring by what the file says: names, older layouts, lookups, and every loss."""

import inspect
import json
import tarfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.saving.legacy.hdf5_format import preprocess_weights_for_loading

from orchestrator.checkpoints.copies.copying import snapshot
from orchestrator.core.errors import EvaluationError
from tests.backends.tensorflow.old_keras import write
from tests.support.inprocess import Scorer
from tests.support.models import X, Y

ARCHIVES = sorted(Path(write.__file__).parent.glob("*.tar.gz"))


def near(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-5)


def outputs(folder, name, x=X, **keys):
    return Scorer(folder, arrays={"x": x}, predictions=True, **keys).outputs(name)


def built_from(source, **names):
    exec(source, scope := {"keras": keras, "tf": tf, "np": np})
    return scope["build"](**names)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_files_of_earlier_keras_3(tmp_path, archive):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    for name, expected in np.load(tmp_path / "outputs.npz").items():
        keys = {"model": f"{write.__file__}:Blocks"} if "weights" in name else {}
        assert outputs(tmp_path, name, write.X, **keys) == near(expected)


SWAPPED = """
import tf_keras

def build(order=("left", "right"), package=PACKAGE):
    x = package.Input((4,))
    made = {name: package.layers.Dense(3, name=name)(x) for name in order}
    parts = [package.layers.Rescaling(2.0 if name == "left" else 1.0)(made[name]) for name in order]
    return package.Model(x, package.layers.Add()(parts))
"""


@pytest.mark.parametrize(
    ("package", "name"), [("keras", "m.weights.h5"), ("keras", "m.h5"), ("tf_keras", "m.h5"), ("tf_keras", "m")]
)
def test_layers_with_chosen_names_are_found_wherever_they_stand(tmp_path, package, name):
    source = SWAPPED.replace("PACKAGE", package)
    model = built_from(source, order=("right", "left"))
    (model.save if (package, name) == ("keras", "m.h5") else model.save_weights)(str(tmp_path / name))
    assert outputs(tmp_path, name, source=source, model="own.py:build") == near(np.asarray(model(X)))


NESTED = """
from tf_keras import Input, Sequential, layers

def build(names=NAMES):
    base = Sequential([Input((4,)), *(layers.Dense(4, "tanh", name=name) for name in names)])
    return Sequential([Input((4,)), base, layers.Dense(3)])
"""


@pytest.mark.parametrize("names", [["first", "second"], [None, None]])
def test_a_layer_that_was_frozen_in_a_nested_model(tmp_path, names):
    model = built_from(source := NESTED.replace("NAMES", str(names)))
    model.layers[0].layers[0].trainable = False
    model.save_weights(str(tmp_path / "m.h5"))
    score = Scorer(tmp_path, arrays={"x": X}, predictions=True, source=source, model="own.py:build")
    assert score.outputs("m.h5") == near(model(X).numpy())


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnn_weights_are_converted_as_keras_2_converts_them(tmp_path, kind, gates, is_whole):
    source = (
        f"import tf_keras as k\ndef build(): return k.Sequential([k.Input((4, 3)), k.layers.{kind}(2, name='rnn')])"
    )
    model, random = built_from(source), np.random.default_rng(0)
    stored = [random.normal(size=shape).astype("float32") for shape in ((3, 2 * gates), (2, 2 * gates), (4 * gates,))]
    model.save(str(tmp_path / "m.h5"))
    with h5py.File(tmp_path / "m.h5", "a") as file:
        group = file["model_weights/rnn"]
        for name, array in zip(group.attrs["weight_names"], stored, strict=True):
            del group[name]
            group[name] = array
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1] = {"class_name": f"CuDNN{kind}", "config": {"name": "rnn", "units": 2}}
        file.attrs["model_config"] = json.dumps(config)
    model.set_weights(preprocess_weights_for_loading(model.layers[0], stored))
    score = Scorer(
        tmp_path,
        arrays={"x": write.X},
        predictions=True,
        **{} if is_whole else {"source": source, "model": "own.py:build"},
    )
    for _ in range(2):
        assert score.outputs("m.h5") == near(model(write.X).numpy())


LOOKUP = """
import tf_keras

def build(words=WORDS, k=PACKAGE):
    lookup = k.layers.KIND
    words and lookup.adapt(np.array(words))
    return k.Sequential([k.Input((1,), dtype="string"), lookup, k.layers.Embedding(9, 3), k.layers.Flatten()])
"""
WORDS = ["red", "red", "red", "blue", "blue", "green"]
TEXTS = np.array([["blue"], ["green"], ["pink"], ["red"]])


@pytest.mark.parametrize("name", ["m.keras", "m"])
@pytest.mark.parametrize("kind", ["StringLookup()", "TextVectorization(output_sequence_length=2)"])
def test_keras_2_lookups_take_each_checkpoints_vocabulary(tmp_path, kind, name):
    source = LOOKUP.replace("KIND", kind).replace("PACKAGE", "tf_keras").replace("WORDS", "None")
    score = Scorer(tmp_path, arrays={"x": TEXTS}, predictions=True)
    for words in (WORDS, ["green", "green", "pink"]):
        (model := built_from(source, words=words)).save(str(tmp_path / name))
        assert score.outputs(name) == near(model(tf.constant(TEXTS)).numpy())


@pytest.mark.parametrize("kind", ["StringLookup()", "TextVectorization(output_sequence_length=2)"])
def test_a_lookup_that_was_never_adapted_is_named(tmp_path, kind):
    source = LOOKUP.replace("KIND", kind).replace("PACKAGE", "keras")
    (model := built_from(source.replace("WORDS", str(WORDS)))).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(EvaluationError, match=r"has no vocabulary.*adapt it on the trainer's data"):
        outputs(tmp_path, "m.weights.h5", TEXTS, source=source.replace("WORDS", "None"), model="own.py:build")
    (adapted := tmp_path / "adapted").mkdir()
    found = outputs(adapted, "../m.weights.h5", TEXTS, source=source.replace("WORDS", str(WORDS)), model="own.py:build")
    assert found == near(np.asarray(model(tf.constant(TEXTS))))


def every_loss():
    for package in (keras, tf_keras):
        for name, value in vars(package.losses).items():
            is_class = inspect.isclass(value) and issubclass(value, package.losses.Loss) and name != "Loss"
            parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
            required = [each.name for each in parameters if each.default is each.empty]
            if is_class or (required == ["y_true", "y_pred"] and name.islower()):
                yield pytest.param(package, name, id=f"{package.__name__}-{name}")


@pytest.mark.parametrize(("package", "name"), every_loss())
def test_every_loss_that_keras_ships(tmp_path, package, name):
    plain, loss = name.lower().replace("_", ""), getattr(package.losses, name)
    x = np.stack([X] * 3, 1) if plain == "ctc" else X
    y = np.eye(3, dtype="float32")[Y]
    y = (
        Y[:, None] % 2 + 1
        if plain == "ctc"
        else Y
        if any(word in plain for word in ("sparse", "circle", "generalized"))
        else y
    )
    model = package.Sequential([package.Input(x.shape[1:]), package.layers.Dense(3, "softmax")])
    model.compile("sgd", loss() if inspect.isclass(loss) else loss, run_eagerly=True)
    expected = model.evaluate(x, y, verbose=0)
    for file in ("m.keras", "m.h5"):
        model.save(str(tmp_path / file))
        assert Scorer(tmp_path, arrays={"x": x, "y": y}, metrics=["loss"])(file) == near({"loss": expected})


def test_a_builder_is_compared_with_every_stored_architecture(tmp_path):
    source = """def build(activation="tanh"):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, activation), keras.layers.Dense(1000, "softmax")])
    """
    score = Scorer(tmp_path, arrays={"x": X, "y": Y}, metrics=["accuracy"], source=source, model="own.py:build")
    model = built_from(source, activation="relu")
    weights = model.get_weights()
    model.set_weights([np.zeros_like(array) for array in weights])
    model.save(tmp_path / "m.keras")
    assert score("m.keras") == near({"accuracy": (Y == 0).mean()})
    model.set_weights(weights)
    model.save(tmp_path / "m.keras")
    with pytest.raises(EvaluationError, match=r"gives other outputs.*remove `model`"):
        score("m.keras")


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_a_mixed_precision_h5_keeps_its_step(tmp_path, package):
    wrapper = (keras.optimizers if package is keras else tf_keras.mixed_precision).LossScaleOptimizer
    model = package.Sequential([package.Input((4,)), package.layers.Dense(1)])
    model.compile(wrapper(package.optimizers.Adam()), "mse")
    model.fit(X, Y, batch_size=10, verbose=0)
    model.save(str(tmp_path / "m.h5"))
    with snapshot(tmp_path / "m.h5") as (_, _, metadata):
        assert metadata.stored_step == 3


NOISE = """
import random

class Noise(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.keras_own, self.own = keras.random.SeedGenerator(), tf.random.Generator.from_non_deterministic_state()

    def call(self, x):
        shape = tf.shape(x)
        return x + DRAW

    def compute_output_shape(self, shape):
        return shape

def build():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), Noise()])
    model.compile("sgd", "mse")
    return model
"""
DRAWS = [
    "keras.random.normal(shape)",
    "keras.random.normal(shape, seed=self.keras_own)",
    "tf.random.normal(shape)",
    "tf.random.get_global_generator().normal(shape)",
    "self.own.normal(shape)",
    "tf.numpy_function(lambda: np.float32(np.random.rand() + random.random()), [], 'float32')",
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_model_that_samples_gets_the_same_score_every_time(tmp_path, draw, monkeypatch):
    source = NOISE.replace("DRAW", draw)
    built_from(source).save_weights(tmp_path / "m.weights.h5")
    found = []
    for threads in "12":
        monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", threads)
        score = Scorer(
            tmp_path,
            arrays={"x": X, "y": Y},
            metrics=["mse", "loss"],
            batch_size=8,
            source=source,
            model="own.py:build",
        )
        found += [score("m.weights.h5") for _ in range(2)]
    assert found == [found[0]] * 4
    assert score("m.weights.h5", seed=1) != found[0]


def test_activity_penalties_hold_on_two_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "2")
    body = [keras.layers.Dense(8, "tanh", activity_regularizer="l2") for _ in range(6)]
    model = keras.Sequential([keras.Input((None, 4)), *body, keras.layers.GlobalAveragePooling1D()])
    model.compile("sgd", "mse", run_eagerly=True)
    model.save(tmp_path / "m.keras")
    source = "def build(): return [(np.ones((8, n, 4), 'f4'), np.ones((8, 8), 'f4')) for n in range(2, 12)]"
    expected = model.evaluate((batch for batch in built_from(source)), steps=10, verbose=0)
    score = Scorer(tmp_path, source=source, data="own.py:build", metrics=["loss"])
    assert [score("m.keras"), score("m.keras")] == [near({"loss": expected})] * 2


@pytest.mark.parametrize("base", ["tf.Module", "tf_keras.Model"])
def test_a_branch_on_a_tensor_is_compiled(tmp_path, base):
    source = f"""
import tf_keras

class Branching({base}):
    def __init__(self):
        super().__init__()
        self.scale = tf.Variable(2.0)

    def {"__call__" if base == "tf.Module" else "call"}(self, x):
        if tf.reduce_sum(x) > 0:
            x = -x
        return self.scale * x

def build(): return Branching()
"""
    expected = np.asarray((model := built_from(source))(X))
    tf.train.Checkpoint(model=model).write(str(tmp_path / "m"))
    score = Scorer(tmp_path, arrays={"x": X}, predictions=True, source=source, model="own.py:build")
    assert score.outputs("m") == near(expected)
    assert not any("eagerly" in line for line in score.logs)
