import shutil
import tomllib

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.errors import EvaluationError
from tests.support.inprocess import Scorer
from tests.support.models import X, classifier, save_graph, v1

BUILDER = """
def build():
    x = v1.placeholder(tf.float32, (None, 4))
    return x, tf.matmul(x, v1.get_variable("w", (4, 3)))
"""


def predictor(folder, x=X, **keys):
    return Scorer(folder, arrays={"x": x}, predictions=True, **keys)


def save_with(path, define):
    """`define` builds a graph, and may return an op to run before the save."""
    with tf.Graph().as_default(), v1.Session() as session:
        before_saving = define()
        session.run(v1.global_variables_initializer())
        session.run(before_saving or [])
        v1.train.Saver().save(session, str(path))


@pytest.mark.parametrize(
    "options",
    [{}, {"version": 1}, {"version": 1, "sharded": True}, {"export": "signature"}, {"export": "bare", "text": True}],
    ids=str,
)
def test_each_graph_format_follows_its_checkpoint_in_inference_mode(tmp_path, options):
    predict = predictor(tmp_path)
    for scale in (1, 2, 1.0):
        expected = save_graph(tmp_path / str(scale) / "m", scale=scale, **options)
        awkward = shutil.copytree(tmp_path / str(scale), tmp_path / f"run[{scale}]")
        np.testing.assert_allclose(predict.outputs(awkward / "m"), expected, rtol=1e-5, atol=1e-6)


def test_glob_characters_in_the_state_directory_do_no_harm(tmp_path):
    expected = save_graph(tmp_path / "plain" / "m", version=1, sharded=True)
    folder = shutil.copytree(tmp_path / "plain", tmp_path / "state[1]")
    np.testing.assert_allclose(predictor(folder).outputs("m"), expected, rtol=1e-5, atol=1e-6)


def test_feed_overrides_a_switch(tmp_path):
    expected = save_graph(tmp_path / "m")
    outputs = predictor(tmp_path, inputs="x:0", output="logits", feed={"is_training:0": True}).outputs("m")
    np.testing.assert_allclose(outputs, expected + 100, rtol=1e-5)


def test_a_builder_replaces_the_meta_graph_and_is_strict(tmp_path):
    predict = predictor(tmp_path, model="own.py:build", source=BUILDER)
    expected = save_graph(tmp_path / "good", meta=False)
    np.testing.assert_allclose(predict.outputs("good"), expected, rtol=1e-5, atol=1e-6)
    save_graph(tmp_path / "wide", width=5)
    save_with(tmp_path / "renamed", lambda: v1.get_variable("kernel", (4, 3)).initializer)
    for name, message in (
        ("wide", r"w is \(4, 5\)"),
        ("renamed", "missing from the checkpoint: w; unexpected in the checkpoint: kernel"),
    ):
        with pytest.raises(EvaluationError, match=message):
            predict(name)


def test_a_graph_of_another_shape_beside_the_variables_fails(tmp_path):
    save_graph(tmp_path / "m", width=5)
    save_graph(tmp_path / "other")
    shutil.copy(tmp_path / "other.meta", tmp_path / "m.meta")
    with pytest.raises(EvaluationError, match="another shape"):
        predictor(tmp_path)("m")


def test_what_is_ambiguous_or_unfed_is_listed(tmp_path):
    def define():
        hidden = tf.matmul(v1.placeholder(tf.float32, (None, 4), name="x"), v1.get_variable("w", (4, 3)))
        tf.nn.softmax(hidden * v1.placeholder(tf.float32, (), name="keep_prob"), name="policy")
        tf.tanh(hidden, name="value")

    save_with(tmp_path / "m", define)
    with pytest.raises(EvaluationError, match=r"`output` to one of: .*policy:0 .*value:0 .*`inputs` are: x:0"):
        predictor(tmp_path)("m")
    with pytest.raises(EvaluationError, match=r'feed = { "keep_prob:0" = 1.0 }'):
        predictor(tmp_path, output="policy:0")("m")
    with pytest.raises(EvaluationError, match="did you mean 'value'"):
        predictor(tmp_path, output="valeu:0")("m")


def test_gpu_placements_fixed_batches_and_channels_first(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        kernel = v1.Variable(np.ones((1, 1, 2, 1), "float32"))
        session.run(kernel.initializer)
        v1.train.Saver().save(session, str(tmp_path / "m"), write_meta_graph=False)
        with tf.device("/gpu:3"):
            summed = tf.nn.conv2d(v1.placeholder(tf.float32, (2, 2, 4, 4), name="x"), kernel, 1, "SAME", "NCHW")
            tf.identity(tf.nn.max_pool2d(summed, 4, 4, "VALID", "NCHW"), name="out")
        v1.train.Saver().export_meta_graph(str(tmp_path / "m.meta"))
    images = np.random.default_rng(0).random((5, 2, 4, 4), "float32")
    np.testing.assert_allclose(
        predictor(tmp_path, images, output="out").outputs("m").ravel(), images.sum(1).max((1, 2)), rtol=1e-5
    )


@pytest.mark.parametrize("keys", [{"output": "y"}, {"model": "own.py:build", "source": BUILDER}])
def test_exponential_moving_averages(tmp_path, keys):
    def define():
        weights = v1.get_variable("w", initializer=np.ones((4, 3), "float32"))
        tf.matmul(v1.placeholder(tf.float32, (None, 4)), weights, name="y")
        with tf.control_dependencies([weights.assign(3 * weights)]):
            return tf.train.ExponentialMovingAverage(0.5).apply([weights])

    save_with(tmp_path / "m", define)
    for more, weight in (({}, 3), ({"weights": "ema"}, 2)):
        np.testing.assert_allclose(predictor(tmp_path, **keys, **more).outputs("m")[:, 0], weight * X.sum(1), atol=1e-5)


def test_saved_models_2_with_a_signature_and_without(tmp_path):
    predict = predictor(tmp_path)
    for seed in (1, 2):
        (model := classifier(seed)).export(tmp_path / str(seed), verbose=False)
        np.testing.assert_allclose(predict.outputs(str(seed)), model(X), rtol=1e-5)

    class Scale(tf.Module):
        def __init__(self):
            self.factor = tf.Variable(3.0)

        @tf.function(input_signature=[tf.TensorSpec((None, 4))])
        def __call__(self, x):
            return x * self.factor

    tf.saved_model.save(Scale(), str(tmp_path / "bare"), signatures={})
    np.testing.assert_allclose(predict.outputs("bare"), 3 * X)


def test_a_saved_model_gets_its_table_from_its_assets(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    module.find = tf.function(
        lambda words: module.table.lookup(words), input_signature=[tf.TensorSpec((None,), tf.string)]
    )
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=module.find)
    (tmp_path / "words.txt").unlink()
    predict = predictor(tmp_path, np.array(["c", "a", "z"]))
    assert predict.outputs("m").tolist() == predict.outputs("m").tolist() == [2, 0, -1]


@pytest.mark.parametrize(
    "switch",
    [
        lambda x: tf.nn.dropout(x, 1 - v1.placeholder_with_default(0.5, (), name="keep")),
        lambda x: tf.where(v1.placeholder_with_default(True, (), name="phase"), 2 * x, x),
        lambda x: tf.where(v1.Variable(True, name="mode"), 2 * x, x),
    ],
)
def test_a_switch_that_may_be_training_mode_must_be_fed(tmp_path, switch):
    def define():
        tf.identity(switch(v1.placeholder(tf.float32, (None, 4)) * v1.Variable(1.0)), name="y")

    save_with(tmp_path / "m", define)
    with pytest.raises(EvaluationError, match="may be training mode") as caught:
        predictor(tmp_path, output="y")("m")
    advised = tomllib.loads(str(caught.value).partition("as in ")[2])
    np.testing.assert_allclose(predictor(tmp_path, output="y", **advised).outputs("m"), X)


def test_unnamed_data_is_not_guessed_onto_named_inputs(tmp_path):
    module = tf.Module()
    module.gap = tf.function(lambda user, item: user - item, input_signature=[tf.TensorSpec((None, 1))] * 2)
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=module.gap)
    keys = {
        "source": "def data():\n    return (np.full((3, 1), 5), np.ones((3, 1))), None",
        "data": "own.py:data",
        "metrics": ["mean"],
    }
    with pytest.raises(EvaluationError, match="set `inputs`"):
        Scorer(tmp_path, **keys)("m")
    assert Scorer(tmp_path, inputs=["user", "item"], **keys)("m") == {"mean": 4}
