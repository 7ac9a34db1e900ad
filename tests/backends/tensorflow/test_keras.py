import shutil

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from orchestrator.backends.keras import whole_models
from orchestrator.core.errors import EvaluationError
from tests.support.inprocess import Scorer
from tests.support.models import BUILDER, X, Y, classifier, save_in_shards, save_with_orbax

WEIGHTS = ["m.weights.h5", "m.weights.json", "m.h5", "m.keras", "ckpt", "orbax"]


def save(model, folder, name):
    folder.mkdir(exist_ok=True)
    if name == "ckpt":
        return tf.train.Checkpoint(net=model, optimizer=model.optimizer).write(str(folder / name))
    if name == "orbax":
        return save_with_orbax(model, folder / name)
    if name.endswith("json"):
        save_in_shards(model, folder / name)
    elif ".weights" in name:
        model.save_weights(str(folder / name))
    else:
        model.save(str(folder / name))
    return folder / name


def predictor(folder, x=X, **keys):
    return Scorer(folder, arrays={"x": x}, predictions=True, **keys)


@pytest.mark.parametrize(
    ("name", "with_builder"),
    [*((name, True) for name in WEIGHTS), ("m.h5", False), ("m.keras", False), ("orbax", False)],
)
def test_a_b_a_in_inference_mode_equals_keras(tmp_path, name, with_builder):
    keys = {"model": "own.py:build", "source": BUILDER} if with_builder else {}
    score = Scorer(tmp_path, arrays={"x": X, "y": Y}, metrics=["accuracy", "loss"], batch_size=10, **keys)
    saved = [(model := classifier(seed), save(model, tmp_path / str(seed), name)) for seed in (1, 2)]
    scores = [score(path) for _, path in (*saved, saved[0])]
    for found, (model, _) in zip(scores, saved, strict=False):
        accuracy = np.mean(np.argmax(model(X, training=False), 1) == Y)
        assert found == pytest.approx({"accuracy": accuracy, "loss": model.evaluate(X, Y, verbose=0)}, rel=1e-5)
    assert scores[0] == scores[2] != scores[1]


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "renamed"}, "layer 'renamed' in the checkpoint is 'hidden' in the model"),
        ({"width": 9}, r"is \(4, 9\) in the checkpoint but \(4, 8\) in the model"),
        ({"normalise": False}, "missing from the checkpoint: "),
    ],
)
def test_a_checkpoint_that_does_not_fit_fails_with_the_difference(tmp_path, name, change, message):
    score = Scorer(tmp_path, arrays={"x": X, "y": Y}, metrics=["loss"], model="own.py:build", source=BUILDER)
    good = save(classifier(), tmp_path / "good", name)
    before = score(good)
    # Orbax's checkpoints list no layers, only the paths of variables.
    message = "unexpected in the checkpoint: .*renamed/bias" if name == "orbax" and "name" in change else message
    with pytest.raises(EvaluationError, match=message):
        score(save(classifier(1, **change), tmp_path / "bad", name))
    assert score(good) == before


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_layer_that_only_the_checkpoint_has_is_a_difference(tmp_path, name):
    longer = keras.Sequential([keras.Input((4,)), *classifier().layers, keras.layers.Dense(3)])
    longer.compile("sgd", "mse")
    with pytest.raises(EvaluationError, match="unexpected in the checkpoint"):
        predictor(tmp_path, model="own.py:build", source=BUILDER)(save(longer, tmp_path, name))


SUBCLASS = """
class Net(keras.Model):
    def __init__(self, attribute="body"):
        super().__init__()
        self.attribute = attribute
        setattr(self, attribute, keras.layers.Dense(3))

    def call(self, x):
        return getattr(self, self.attribute)(x)
"""


def defined(source, name):
    space = {"keras": keras, "tf": tf, "__name__": "trainer"}
    exec(source, space)
    return space[name]


@pytest.mark.parametrize("name", ["m.weights.h5", "ckpt"])
def test_a_subclassed_model_is_built_first_and_a_renamed_attribute_fails(tmp_path, name):
    good, renamed = defined(SUBCLASS, "Net")(), defined(SUBCLASS, "Net")("base")
    for model in (good, renamed):
        model(X)
        model.compile("sgd", "mse")
    predict = predictor(tmp_path, model="own.py:Net", source=SUBCLASS)
    np.testing.assert_allclose(predict.outputs(save(good, tmp_path, name)), good(X), rtol=1e-5, atol=1e-6)
    with pytest.raises(EvaluationError, match=r"missing from the checkpoint: body.*unexpected in the checkpoint: base"):
        predict(save(renamed, tmp_path, name))


def test_two_objects_that_fit_need_a_key(tmp_path):
    online, target = classifier(1), classifier(2)
    tf.train.Checkpoint(online=online, target=target).write(str(tmp_path / "dqn"))
    with pytest.raises(EvaluationError, match="`checkpoint_key` to one of: online, target"):
        predictor(tmp_path, model="own.py:build", source=BUILDER)("dqn")
    outputs = predictor(tmp_path, model="own.py:build", checkpoint_key="target").outputs("dqn")
    np.testing.assert_allclose(outputs, target(X), rtol=1e-5)


def test_a_changed_architecture_is_noticed(tmp_path):
    predict = predictor(tmp_path)
    for activation in ("relu", "tanh", "relu"):
        model = keras.Sequential([keras.Input((4,), name="i"), keras.layers.Dense(2, activation, name="d")], name="s")
        np.testing.assert_allclose(predict.outputs(save(model, tmp_path, "m.keras")), model(X), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["m.weights.h5", "m.h5", "ckpt"])
def test_statistics_that_a_layer_copies_into_constants_follow_each_checkpoint(tmp_path, name):
    source = "def build():\n    return keras.Sequential([keras.Input((4,)), keras.layers.Normalization()])"
    predict = predictor(tmp_path, model="own.py:build", source=source)
    for shift in (0, 10):
        model = defined(source, "build")()
        model.layers[0].adapt(X + shift)
        model.compile("sgd", "mse")
        np.testing.assert_allclose(predict.outputs(save(model, tmp_path, name)), model(X), rtol=1e-4, atol=1e-5)


def test_a_model_that_samples_scores_alike_each_time(tmp_path):
    x = keras.Input((4,))
    keras.Model(x, keras.layers.Dropout(0.5)(keras.layers.Dense(9)(x), training=True)).save(tmp_path / "m.keras")
    source = (
        "class Noisy(tf.Module):\n    def __init__(self):\n        self.w = tf.Variable(1.0)\n    def "
        "__call__(self, x):\n        return x + self.w * tf.random.normal(tf.shape(x))"
    )
    tf.train.Checkpoint(net=defined(source, "Noisy")()).write(str(tmp_path / "noisy"))
    for predict, path in (
        (predictor(tmp_path, batch_size=10), "m.keras"),
        (predictor(tmp_path, model="own.py:Noisy", source=source), "noisy"),
    ):
        assert predict.outputs(path).tolist() == predict.outputs(path).tolist() == predict.outputs(path).tolist()


def test_several_inputs_and_outputs(tmp_path):
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    model = keras.Model([a, b], [keras.layers.Subtract(name="gap")([a, b]), keras.layers.Dense(1, name="other")(a)])
    model.compile("sgd", ["mae", "mse"], loss_weights=[1, 3])
    model.save(tmp_path / "m.keras")
    arrays, inputs = {"left": X, "right": 3 * X, "y": -2 * X}, {"right": "b", "left": "a"}
    assert Scorer(tmp_path, arrays=arrays, inputs=inputs, output="gap", metrics=["mae"])("m.keras") == pytest.approx(
        {"mae": 0}, abs=1e-6
    )
    with pytest.raises(EvaluationError, match="set `output` to one of: gap, other"):
        Scorer(tmp_path, arrays=arrays, inputs=inputs, metrics=["mae"])("m.keras")
    with pytest.raises(EvaluationError, match=r"inputs are a float32\[\?, 4\], b "):
        predictor(tmp_path)("m.keras")
    source = (
        "def data():\n    x = np.load(__file__.replace('own.py', 'data.npz'))['x']\n "
        "   return [x, 3 * x], [x, x[:, :1]]"
    )
    found = Scorer(tmp_path, source=source, data="own.py:data", metrics=["loss"])("m.keras")
    assert found["loss"] == pytest.approx(
        model.evaluate([X, 3 * X], [X, X[:, :1]], verbose=0, return_dict=True)["loss"]
    )


def test_the_loss_has_penalties_and_sample_weights_and_takes_either_kind_of_label(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, kernel_regularizer="l2")])
    model.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1))
    model.save(tmp_path / "m.keras")
    weights = np.linspace(0, 2, len(X))
    expected = model.evaluate(X, np.eye(3)[Y], sample_weight=weights, verbose=0)
    for labels in (Y, Y[:, None], np.eye(3)[Y]):
        score = Scorer(tmp_path, arrays={"x": X, "y": labels, "weight": weights}, metrics=["loss"], batch_size=10)
        assert score("m.keras")["loss"] == pytest.approx(expected, rel=1e-5)
        assert np.frombuffer(score.result.outcomes["default", "loss"].values, "f4").mean() == pytest.approx(
            expected, rel=1e-5
        )


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_channels_first_runs_on_the_cpu(tmp_path, package):
    def build(layout, shape):
        convolution, pooling = (
            package.layers.Conv2D(2, 3, data_format=layout),
            package.layers.MaxPooling2D(data_format=layout),
        )
        return package.Sequential(
            [package.Input(shape), convolution, pooling, package.layers.Flatten(data_format=layout)]
        )

    images = np.random.default_rng(0).random((5, 6, 6, 3), "float32")
    first, last = build("channels_first", (3, 6, 6)), build("channels_last", (6, 6, 3))
    first.set_weights(last.get_weights())
    outputs = predictor(tmp_path, images.transpose(0, 3, 1, 2)).outputs(save(first, tmp_path, "m.h5"))
    np.testing.assert_allclose(outputs, last(images), atol=1e-5)


@pytest.mark.parametrize("name", WEIGHTS)
def test_moving_averages_are_used_or_their_absence_is_an_error(tmp_path, name):
    source = BUILDER.replace('"adam"', "keras.optimizers.SGD(0.5, momentum=0.9, use_ema=True)")
    predict = predictor(tmp_path, model="own.py:build", source=source, weights="ema")
    model = classifier(optimiser=keras.optimizers.SGD(0.5, momentum=0.9, use_ema=True), steps=4)
    path, raw = save(model, tmp_path, name), np.array(model(X))
    model.optimizer.finalize_variable_values(model.trainable_weights)
    assert not np.allclose(raw, model(X), atol=1e-3)
    np.testing.assert_allclose(predict.outputs(path), model(X), atol=1e-5)
    with pytest.raises(EvaluationError, match="no moving averages"):
        predict(save(classifier(optimiser=keras.optimizers.SGD(momentum=0.9)), tmp_path / "plain", name))


@pytest.mark.parametrize("package", [keras, tf_keras])
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_stored_code_runs_only_with_trust(tmp_path, package, name):
    package.Sequential([package.Input((4,)), package.layers.Lambda(lambda x: x * 2, output_shape=(4,))]).save(
        str(tmp_path / name)
    )
    with pytest.raises(EvaluationError, match="trust = true"):
        predictor(tmp_path)(name)
    np.testing.assert_allclose(predictor(tmp_path, trust=True).outputs(name), X * 2)


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_custom_layers_come_from_imports(tmp_path, name):
    source = "class Triple(keras.layers.Layer):\n    def call(self, x):\n        return 3 * x"
    keras.Sequential([keras.Input((4,)), defined(source, "Triple")()]).save(tmp_path / name)
    with pytest.raises(EvaluationError, match=r"'Triple'.*`imports`"):
        predictor(tmp_path)(name)
    np.testing.assert_allclose(predictor(tmp_path, source=source, imports=["own.py"]).outputs(name), X * 3)


def test_a_link_to_another_file_is_not_followed(tmp_path):
    path = save(classifier(), tmp_path, "m.weights.h5")
    shutil.copy(path, tmp_path / "other")
    with h5py.File(path, "a") as file:
        del file["layers/dense/vars/0"]
        file["layers/dense/vars/0"] = h5py.ExternalLink(str(tmp_path / "other"), "layers/dense/vars/0")
    with pytest.raises(EvaluationError, match="is a link"):
        predictor(tmp_path, model="own.py:build", source=BUILDER)(path)


@pytest.mark.parametrize("name", ["m.h5", "m.keras", "saved"])
def test_keras_2_models_keep_their_loss(tmp_path, name):
    score = Scorer(tmp_path, arrays={"x": X, "y": Y}, metrics=["loss"])
    for seed in (1, 2):
        model = classifier(seed, package=tf_keras)
        assert score(save(model, tmp_path / str(seed), name))["loss"] == pytest.approx(
            model.evaluate(X, Y, verbose=0), rel=1e-5
        )


@pytest.mark.parametrize("name", ["w.h5", "w.weights.h5", "w"])
def test_keras_2_weights_restore_into_a_keras_2_model(tmp_path, name):
    model = classifier(package=tf_keras)
    model.save_weights(str(tmp_path / name))
    predict = predictor(tmp_path, model="own.py:build", source="import tf_keras as keras\n" + BUILDER)
    np.testing.assert_allclose(predict.outputs(name), model(X), rtol=1e-5)


def test_without_the_extra_keras_3_reads_only_what_it_reads_rightly(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_models, "find_spec", lambda _: None)
    plain, changed = (
        tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(2, a)]) for a in ("tanh", "hard_sigmoid")
    )
    np.testing.assert_allclose(predictor(tmp_path).outputs(save(plain, tmp_path, "plain.h5")), plain(X), atol=1e-6)
    with pytest.raises(EvaluationError, match="pip install tf-keras"):
        predictor(tmp_path)(save(changed, tmp_path, "changed.h5"))


def test_weights_alone_ask_for_a_model(tmp_path):
    with pytest.raises(EvaluationError, match=r'add model = "file.py:build"'):
        predictor(tmp_path)(save(classifier(), tmp_path, "m.weights.h5"))


def test_xla_gives_the_same_outputs(tmp_path):
    model, predict = classifier(), predictor(tmp_path, xla=True)
    np.testing.assert_allclose(predict.outputs(save(model, tmp_path, "m.keras")), model(X), rtol=1e-4)
    assert not any("XLA" in line for line in predict.logs)


def test_ctx_restore_is_strict_and_refuses_a_model_that_is_not_built(tmp_path):
    source = SUBCLASS + "def factory(build):\n    model = Net()\n    build and model(np.ones((1, 4)))\n"
    source += "    return lambda ctx: ctx.restore(model) or {'sum': tf.reduce_sum(model.weights[0])}"
    model = defined(SUBCLASS, "Net")()
    model(X)
    tf.train.Checkpoint(model).write(str(tmp_path / "root"))
    built, unbuilt = (
        Scorer(tmp_path, source=source, kind="python", entry="own.py:factory", params={"build": b})
        for b in (True, False)
    )
    assert built("root")["sum"] == pytest.approx(np.sum(model.weights[0].numpy()), abs=1e-6)
    with pytest.raises(EvaluationError, match="not built"):
        unbuilt("root")


def test_a_builder_that_computes_something_else_than_the_file_fails(tmp_path):
    predict = predictor(tmp_path, model="own.py:build", source=BUILDER.replace("relu", "tanh"))
    with pytest.raises(EvaluationError, match="gives other outputs"):
        predict(save(classifier(), tmp_path, "m.keras"))


def test_a_model_is_found_inside_a_holder(tmp_path):
    model = classifier()
    tf.train.Checkpoint(agent=tf.train.Checkpoint(policy=model)).write(str(tmp_path / "nested"))
    np.testing.assert_allclose(
        predictor(tmp_path, model="own.py:build", source=BUILDER).outputs("nested"), model(X), rtol=1e-5
    )


def test_a_layer_named_like_a_metric_is_not_exempt(tmp_path):
    larger = defined(SUBCLASS, "Net")()
    larger.distance_metric = keras.layers.Dense(2)
    larger(X), larger.distance_metric(X), larger.compile("sgd", "mse")
    for name in ("ckpt", "m.weights.h5"):
        with pytest.raises(EvaluationError, match="unexpected in the checkpoint: distance_metric"):
            predictor(tmp_path, model="own.py:Net", source=SUBCLASS)(save(larger, tmp_path, name))


def test_a_stateful_model_is_never_padded_in_mid_stream(tmp_path):
    x = np.ones((8, 3, 1), "float32")
    model = keras.Sequential([keras.Input(batch_shape=(2, 3, 1)), keras.layers.SimpleRNN(2, stateful=True)])
    predict, path = predictor(tmp_path, x), save(model, tmp_path, "m.keras")
    expected = model.predict(x, batch_size=2, verbose=0)
    for _ in range(2):
        np.testing.assert_allclose(predict.outputs(path), expected, atol=1e-5)
    with pytest.raises(EvaluationError, match="set batch_size = 2"):
        predictor(tmp_path, x, batch_size=3)(path)


def test_a_keras_2_model_may_hold_a_metric_of_its_own(tmp_path):
    source = """
import tf_keras
def build():
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(2)])
    model.running = tf_keras.metrics.Mean()
    return model
"""
    (model := defined(source, "build")()).save_weights(str(tmp_path / "w"))
    np.testing.assert_allclose(
        predictor(tmp_path, model="own.py:build", source=source).outputs("w"), model(X), atol=1e-6
    )


def test_orbax_brings_vocabularies_and_averages(tmp_path):
    words, lookup = np.array([["b"], ["a"], ["c"]] * 4), keras.layers.StringLookup(output_mode="one_hot")
    lookup.adapt(words[1:])
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5), "mse")
    for _ in range(3):
        model.train_on_batch(tf.constant(words), np.arange(12.0))
    path = save_with_orbax(model, tmp_path / "run")
    np.testing.assert_allclose(predictor(tmp_path, words).outputs(path), model(tf.constant(words)), rtol=1e-5)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    np.testing.assert_allclose(
        predictor(tmp_path, words, weights="ema").outputs(path), model(tf.constant(words)), rtol=1e-5
    )
