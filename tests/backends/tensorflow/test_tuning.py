"""What makes a model quicker must change no score. Keras's own evaluation gives each expected value."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from orchestrator.backends.shared import onednn
from orchestrator.backends.tensorflow.tuning import Tuned, splitting
from tests.support.inprocess import Scorer

RANDOM = np.random.default_rng(0)
IMAGES, LABELS = RANDOM.random((33, 8, 8, 4), "float32"), RANDOM.integers(3, size=33)
AS_WRITTEN = "runs as written"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(splitting, "_CACHED_VALUES", 1)
    monkeypatch.setattr(splitting, "_ACTIVATIONS_PER_WEIGHT", 0)


def shake(model, seed=0):
    """New weights throughout, since those that a normalisation starts with change nothing."""
    random = np.random.default_rng(seed)
    signs = [random.choice([1, -1] if w.ndim > 1 else [1], w.shape) for w in model.get_weights()]
    model.set_weights([random.uniform(0.1, 0.5, sign.shape) * sign for sign in signs])
    return model


def network(package, order="channels_last", **options):
    layers, axis = package.layers, 1 if order == "channels_first" else -1
    both = {"data_format": order, **options}
    images = package.Input((4, 8, 8) if axis == 1 else (8, 8, 4))
    x = layers.BatchNormalization(axis, **options)(layers.Conv2D(4, 3, padding="same", **both)(images))
    shared = layers.Conv2D(4, 1, use_bias=False, **both)(layers.Activation("relu", **options)(x))
    x = layers.Add(**options)([layers.BatchNormalization(axis, **options)(shared), shared])
    x = layers.DepthwiseConv2D(3, depth_multiplier=2, **both)(x)
    x = layers.MaxPooling2D((2, 1), **both)(layers.BatchNormalization(axis, scale=False, **options)(x))
    x = layers.Conv2D(4, 2, groups=2, **both)(x)
    x = layers.Dense(3, **options)(layers.Flatten(order, **options)(x))
    model = package.Model(images, layers.Activation("softmax")(x))
    model.compile(loss="sparse_categorical_crossentropy")
    return shake(model)


def scorer(folder, x, y, **keys):
    return Scorer(folder, arrays={"x": x, "y": y}, metrics=["loss"], **keys)


def assert_tuned(score):
    assert not [line for line in score.logs if AS_WRITTEN in line]


@pytest.mark.parametrize("order", ["channels_last", "channels_first"])
@pytest.mark.parametrize("package", [keras, tf_keras])
def test_each_checkpoint_is_scored_with_its_own_weights(tmp_path, package, order):
    model, twin = network(package, order), network(package)
    # The last batch is of one example.
    score = scorer(
        tmp_path, IMAGES if order == "channels_last" else IMAGES.transpose(0, 3, 1, 2), LABELS, batch_size=16
    )
    for seed in (1, 2):
        name = f"{seed}.keras" if package is keras else f"{seed}.h5"
        model.set_weights(shake(twin, seed).get_weights())
        model.save(tmp_path / name)
        assert score(name)["loss"] == pytest.approx(twin.evaluate(IMAGES, LABELS, verbose=0), rel=1e-5)
    assert_tuned(score)


@pytest.mark.skipif(not onednn.is_on(), reason="this processor has no oneDNN")
@pytest.mark.parametrize("package", [keras, tf_keras])
def test_the_slow_ops_are_gone(package):
    model = network(package, "channels_first")
    trace = tf.function(lambda x: model(x, training=False)).get_concrete_function(tf.TensorSpec((None, 4, 8, 8)))
    ops = Tuned(trace, trace, inputs=1, may_split=True, log=print)._ops
    types = [op.type for op in ops]
    assert not [op for op in ops if op.node_def.attr["data_format"].s == b"NCHW" or "Call" in op.type]
    # Of three normalisations, only that of the convolution with two users stays.
    assert types.count("Rsqrt") + types.count("FusedBatchNormV3") == 1
    assert len([op for op in ops if op.type == "Transpose" and op.outputs[0].shape[0] is None]) <= 3


@pytest.mark.parametrize(("policy", "last_digit"), [("mixed_float16", 2**-10), ("mixed_bfloat16", 2**-7)])
def test_half_precision(tmp_path, policy, last_digit):
    (model := network(keras, dtype=policy)).save(tmp_path / "m.keras")
    score = scorer(tmp_path, IMAGES, LABELS)
    assert score("m.keras")["loss"] == pytest.approx(model.evaluate(IMAGES, LABELS, verbose=0), rel=last_digit)
    # Older TensorFlow sums bfloat16 more coarsely than we would, and then the model runs as written.
    if policy == "mixed_float16":
        assert_tuned(score)


def test_masks_loops_and_penalties_see_the_whole_batch(tmp_path):
    random = np.random.default_rng(0)
    tokens = random.integers(1, 9, (24, 6)) * (np.arange(6) < random.integers(1, 7, (24, 1)))
    layers = keras.layers
    body = layers.Embedding(9, 4, mask_zero=True), layers.GRU(4, return_sequences=True)
    model = keras.Sequential([keras.Input((6,)), *body, layers.Dense(3, "softmax", activity_regularizer="l2")])
    model.compile(loss="sparse_categorical_crossentropy")
    shake(model).save(tmp_path / "m.keras")
    score = scorer(tmp_path, tokens, tokens % 3, batch_size=12)
    assert score("m.keras")["loss"] == pytest.approx(model.evaluate(tokens, tokens % 3, 12, verbose=0), rel=1e-5)
    assert_tuned(score)


@pytest.mark.parametrize(
    ("expression", "is_split"),
    [
        ("x - tf.reduce_mean(x, 0)", True),
        ("tf.nn.softmax(x @ tf.transpose(x)) @ x", False),
        ("tf.cumsum(x)", True),
        ("x * tf.cast(tf.cumsum(tf.ones_like(x)) < 6, 'float32')", True),
        ("x * tf.cast(tf.shape(x)[0], 'float32')", False),
    ],
)
def test_examples_that_affect_each_other(tmp_path, expression, is_split):
    source = f"""
        def build():
            mixing = keras.layers.Lambda(lambda x: {expression})
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), mixing])
            model.compile(loss="mse")
            return model
    """
    x, y = IMAGES[:, 0, 0], IMAGES[:, 1, 1]
    score, made = scorer(tmp_path, x, y, model="own.py:build", source=source), {}
    exec((tmp_path / "own.py").read_text(), made)
    (model := made["build"]()).save_weights(tmp_path / "m.weights.h5")
    assert score("m.weights.h5")["loss"] == pytest.approx(model.evaluate(x, y, len(x), verbose=0), rel=1e-5)
    assert any(AS_WRITTEN in line for line in score.logs) != is_split


@pytest.mark.parametrize("options", [{}, {"use_causal_mask": True}])
def test_attention(tmp_path, options):
    x, sequences = IMAGES[:, 0], keras.Input((8, 4))
    attended = keras.layers.MultiHeadAttention(2, 3, value_dim=5)(sequences, sequences, **options)
    model = keras.Model(sequences, attended)
    model.compile(loss="mse")
    shake(model).save(tmp_path / "m.keras")
    score = scorer(tmp_path, x, x)
    assert score("m.keras")["loss"] == pytest.approx(model.evaluate(x, x, verbose=0), rel=1e-5)
    assert_tuned(score)


@pytest.mark.parametrize(
    "equation", ["aecd,abcd->acbe", "acbe,aecd->abcd", "bij,bjk->bki", "bij,bij->bji", "bij,bkl->bil"]
)
def test_einsum(equation):
    a, b = np.random.default_rng(0).random((2, *[3] * equation.index(",")), "float32")
    spec = tf.TensorSpec((None, *a.shape[1:]))
    trace = tf.function(lambda a, b: tf.einsum(equation, a, b)).get_concrete_function(spec, spec)
    tuned = Tuned(trace, trace, inputs=2, may_split=True, log=pytest.fail)
    np.testing.assert_allclose(tuned(tf.constant(a), tf.constant(b)), np.einsum(equation, a, b), rtol=1e-5)


def test_positions_that_are_found_in_the_batch_are_the_batchs():
    x, y = tf.constant(np.arange(20) == 8), tf.range(20.0)
    specs = tf.TensorSpec([None], tf.bool), tf.TensorSpec([None])
    trace = tf.function(lambda x, y: tf.gather_nd(y, tf.where(x))).get_concrete_function(*specs)
    assert Tuned(trace, trace, inputs=1, may_split=True, log=pytest.fail)(x, y).numpy().tolist() == [8]


def test_texts_are_padded_to_the_longest_of_the_whole_batch(tmp_path):
    layers, texts = keras.layers, np.array(["a b"] * 5 + ["a b a b a b a"] + ["b a"] * 14)
    body = layers.TextVectorization(vocabulary=["a", "b"]), layers.Embedding(4, 3), layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((), dtype="string"), *body])
    model.compile(loss="mse")
    model.save(tmp_path / "m.keras")
    y = np.zeros((20, 3), "float32")
    expected = model.evaluate(tf.constant(texts), y, verbose=0)
    assert scorer(tmp_path, texts, y)("m.keras")["loss"] == pytest.approx(expected, rel=1e-5)


def test_ragged_rows_are_padded_to_the_longest_of_the_whole_batch():
    lengths = tf.constant([2] * 5 + [7] + [2] * 14)
    padded = tf.function(lambda x: tf.reduce_mean(tf.cast(tf.ragged.range(x).to_tensor(), "float32"), 1))
    trace = padded.get_concrete_function(tf.TensorSpec([None], tf.int32))
    means = Tuned(trace, trace, inputs=1, may_split=True, log=print)(lengths)
    np.testing.assert_allclose(means, [1 / 7] * 5 + [3] + [1 / 7] * 14, rtol=1e-5)


def test_a_batch_of_one_vouches_for_no_longer_one():
    def mix(x):
        return tf.nn.softmax(tf.nn.conv2d(x, tf.ones((1, 1, 4, 2)), 1, "SAME"), 0) * tf.cast(tf.shape(x)[0], "float32")

    trace = tf.function(mix).get_concrete_function(tf.TensorSpec((None, 8, 8, 4)))
    tuned = Tuned(trace, trace, inputs=1, may_split=True, log=print)
    for images in (IMAGES[:1], IMAGES):
        np.testing.assert_allclose(tuned(tf.constant(images)), mix(images), rtol=1e-4)


def test_an_assertion_in_the_model_still_fails_the_evaluation(tmp_path):
    source = """
        def checked(x):
            tf.debugging.assert_less(x, 5.0, "an input is too large")
            return x

        def build():
            layers = keras.layers
            model = keras.Sequential([keras.Input((4,)), layers.Lambda(checked, (4,)), layers.Dense(4)])
            model.compile(loss="mse")
            return model
    """
    x = IMAGES[:, 0, 0].copy()
    x[5] = 9
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(tf.errors.InvalidArgumentError, match="an input is too large"):
        scorer(tmp_path, x, x, model="own.py:build", source=source)("m.weights.h5")


@pytest.mark.slow
def test_single_images_move_to_a_worker_without_onednn(project):
    layers = keras.layers
    body = layers.Conv2D(3, 3), layers.GlobalAveragePooling2D(), layers.Softmax()
    model = shake(keras.Sequential([keras.Input((8, 8, 4)), *body]))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.call, [tf.TensorSpec((1, 8, 8, 4))])
    archive.write_out(str(project.root / "run/1"))
    np.savez(project.root / "data.npz", x=IMAGES, y=LABELS)
    project.write("own.py", "import os\ndef onednn(y, outputs): return float(os.environ['TF_ENABLE_ONEDNN_OPTS'])")
    project.config('[jobs.j]\nwatch = "run"\ndata = "data.npz"\nmetrics = ["cross_entropy", "own.py:onednn"]')
    project.once()
    expected = -np.log(model.predict(IMAGES, verbose=0)[np.arange(len(LABELS)), LABELS]).mean()
    scores = dict(project.rows("SELECT metric, value FROM results"))
    assert scores == pytest.approx({"cross_entropy": expected, "onednn": 0}, rel=1e-5)
