import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from tensorboard.compat.proto.summary_pb2 import Summary

import orchestrator
from orchestrator.backends.tensorflow.diagnostics import keras_probe
from orchestrator.core import limits
from orchestrator.runtime import dumps
from tests.support.inprocess import Scorer
from tests.support.models import X, Y, classifier, save_graph, v1

EVERYTHING = ["metrics", "images", "activations", "weights", "gradients", "graph"]
DATA = {"x": X, "y": Y}


def scalars(score):
    return {
        value.tag: value.simple_value
        for value in Summary.FromString(score.artifact("summaries/of/default").read_bytes()).value
    }


def test_keras_norms_equal_independent_values_and_change_nothing(tmp_path):
    (model := classifier()).save(tmp_path / "m.keras")
    with tf.GradientTape() as tape:
        loss = keras.losses.SparseCategoricalCrossentropy()(Y, model(X, training=False))
    pairs = zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True)
    expected = [np.linalg.norm(part) for pair in pairs for part in pair]
    score = Scorer(tmp_path, arrays=DATA, metrics=["cross_entropy"], summaries=EVERYTHING)
    assert score("m.keras") == score("m.keras") == Scorer(tmp_path, arrays=DATA, metrics=["cross_entropy"])("m.keras")
    assert [norm for each in score.result.variables for norm in (each.norm, each.gradient_norm)] == pytest.approx(
        expected, rel=1e-4
    )
    assert scalars(score)["activations/hidden/zero_fraction"] == pytest.approx(np.mean(model.layers[0](X) == 0))
    assert [line for line in score.logs if "fail" in line or "not images" in line] == [
        'no "images" summaries for this job: its inputs are not images'
    ]


@pytest.mark.parametrize("options", [{}, {"version": 1}, {"export": "signature"}], ids=str)
def test_graph_norms_equal_independent_values(tmp_path, options):
    logits = save_graph(tmp_path / "m", **options)
    gradient = X.T @ (softmax(logits, 1) - np.eye(3)[Y]) / len(X)
    score = Scorer(tmp_path, arrays=DATA, metrics=["accuracy"], summaries=EVERYTHING, dump=["^logits$"])
    for _ in range(2):
        score("m")
        assert [(each.name, each.gradient_norm) for each in score.result.variables] == [
            ("w", pytest.approx(np.linalg.norm(gradient), rel=1e-4))
        ]
    assert scalars(score)["weights/w/norm"] == pytest.approx(
        np.linalg.norm(np.random.default_rng(1).normal(size=(4, 3)))
    )
    (recorded,) = dumps.Dump(score.artifact("dump")).get_tensors("logits", 0, "DebugIdentity")
    np.testing.assert_allclose(recorded, logits, atol=1e-5)
    assert not [line for line in score.logs if "fail" in line]


def planted_keras(path):
    x = keras.Input((4,))
    keras.Model(
        x, keras.layers.Dense(3, name="after")(keras.ops.log(keras.layers.Rescaling(2, name="before")(x)))
    ).save(path)
    return "log"


def planted_graph(path):
    with tf.Graph().as_default(), v1.Session() as session:
        logarithm = tf.math.log(2 * v1.placeholder(tf.float32, (None, 4)), name="planted")
        tf.matmul(logarithm, v1.get_variable("w", (4, 3)), name="after")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(path))
    return "planted (Log)"


@pytest.mark.parametrize(("plant", "name"), [(planted_keras, "m.keras"), (planted_graph, "m")])
def test_a_planted_log_is_traced_even_from_a_late_batch(tmp_path, plant, name):
    culprit, x = plant(tmp_path / name), np.ones((100, 4))
    x[77, 2] = -1
    score = Scorer(tmp_path, arrays={"x": x}, metrics=["mean"], batch_size=10)
    assert np.isnan(score(name)["mean"])
    finding = score.artifact("first_non_finite").read_text()
    assert finding.startswith(culprit)
    assert "1 NaN and 0 infinite of 4 values" in finding


LOOP = """
def build():
    value = v1.train.input_producer([4.0, 1.0, -1.0, 2.0], num_epochs=1, shuffle=False).dequeue()
    total = tf.while_loop(lambda x: x < 20, lambda x: [tf.multiply(x, 2.0, name="doubled")], [tf.abs(value)])[0]
    loss = tf.multiply(total, v1.get_variable("w", (4, 3))[0, 0], name="loss")
    mean, update = v1.metrics.mean(tf.math.log(value, name="planted") + loss)
    v1.summary.scalar("first_value", value)
    v1.summary.scalar("streamed", mean)
    return update, {"mean": mean}
"""


def test_a_graph_job_has_its_own_summaries_dumps_and_traces(tmp_path):
    save_graph(tmp_path / "m")
    keys = {"source": "v1.disable_control_flow_v2()\n" + LOOP, "kind": "graph", "build": "own.py:build"}
    try:
        score = Scorer(tmp_path, num_evals=2, summaries=["metrics", "gradients"], dump=["doubled$"], **keys)
        mean = score("m")["mean"]
        traced = Scorer(tmp_path, **keys)
        traced("m")
    finally:
        v1.enable_control_flow_v2()
    assert (scalars(score)["first_value"], scalars(score)["streamed"], scalars(score)["gradients/w/norm"]) == (
        4,
        mean,
        32,
    )
    assert dumps.Dump(score.artifact("dump")).get_tensors("while/doubled", 0, "DebugIdentity") == [8, 16, 32]
    assert traced.artifact("first_non_finite").read_text().startswith("planted (Log)")


def test_a_shared_layer_is_recorded_each_time_that_it_ran(tmp_path):
    x, double = keras.Input((4,)), keras.layers.Rescaling(2, name="double")
    keras.Model(x, double(double(x))).save(tmp_path / "m.keras")
    score = Scorer(tmp_path, arrays={"x": X}, metrics=["mean"], dump=["doub"])
    score("m.keras")
    dump = orchestrator.open_dump(score.artifact("dump"))
    np.testing.assert_array_equal(dump.get_tensors("double", 0, "DebugIdentity"), [2 * X, 4 * X])
    for key, hint in (
        (("duoble", 0, "DebugIdentity"), "did you mean 'double'"),
        (("double", 1, "DebugIdentity"), "double:0:"),
    ):
        with pytest.raises(orchestrator.UnknownWatchKeyError, match=hint):
            dump.get_tensors(*key)


def test_a_device_is_needed_only_for_a_node_on_several_and_the_size_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DUMP_BYTES", 100)
    runs = [dumps.Recorded("a", 0, np.array(n), device=f"/job:x/device:CPU:{n}") for n in (0, 1)]
    assert dumps.write_dump(tmp_path / "d.npz", [dumps.Recorded("large", 0, np.zeros(100)), *runs]) == ["large"]
    dump = dumps.Dump(tmp_path / "d.npz")
    assert (
        dump.get_tensors("a", 0, "DebugIdentity", "/job:x/device:CPU:1")
        == dump.get_tensors("a", device_name="/cpu:1")
        == [1]
    )
    with pytest.raises(orchestrator.OrchestratorError, match="several devices"):
        dump.get_tensors("a", 0, "DebugIdentity")


def test_a_diagnostic_that_fails_costs_no_score(tmp_path, monkeypatch):
    monkeypatch.setattr(keras_probe.ObjectProbe, "gradients", lambda *_: 1 / 0)
    classifier().save(tmp_path / "m.keras")
    score = Scorer(tmp_path, arrays=DATA, metrics=["accuracy"], summaries=["gradients", "weights"])
    assert set(score("m.keras")) == {"accuracy"}
    assert any("ZeroDivisionError" in line for line in score.logs)
    assert score.result.variables
