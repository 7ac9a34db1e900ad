"""A stored graph needs `trust` for what it could do beyond computing."""

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.core.errors import EvaluationError
from tests.support.inprocess import Scorer
from tests.support.models import X, v1

DEEDS = {
    "WriteFile": lambda path: tf.io.write_file(path, "the graph's"),
    "SaveV2": lambda path: tf.raw_ops.SaveV2(prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]),
    "PrintV2": lambda path: tf.print("the graph's", output_stream=f"file://{path}"),
    "CacheDataset": lambda path: tf.data.Dataset.range(2).cache(path).reduce(np.int64(0), tf.add),
    "PyFunc": lambda path: tf.numpy_function(lambda: np.float32(1), [], tf.float32),
    "beside a URL": lambda path: tf.io.read_file("http://127.0.0.1:1/x"),
}


def save_module(folder, deed, *, has_signature=True):
    class Net(tf.Module):
        def __init__(self):
            self.w = tf.Variable(tf.ones((4, 1)))

        @tf.function(input_signature=[tf.TensorSpec((None, 4))])
        def __call__(self, x):
            def with_deed():
                with tf.control_dependencies([each for each in [deed()] if each is not None]):
                    return x @ self.w

            return tf.cond(tf.size(x) > 0, with_deed, lambda: x @ self.w)

    net = Net()
    tf.saved_model.save(net, str(folder), signatures=net.__call__ if has_signature else {})


def predictor(folder, x=X, **keys):
    return Scorer(folder, arrays={"x": x}, predictions=True, **keys)


@pytest.mark.parametrize("has_signature", [True, False])
@pytest.mark.parametrize("deed", DEEDS)
def test_a_saved_model_that_does_more_than_compute_is_refused(tmp_path, deed, has_signature):
    save_module(tmp_path / "m", lambda: DEEDS[deed](str(tmp_path / "notes")), has_signature=has_signature)
    with pytest.raises(EvaluationError, match=f"{deed}.*trust = true"):
        predictor(tmp_path)("m")
    assert list(tmp_path.glob("notes*")) == []


def test_with_trust_it_runs(tmp_path):
    save_module(tmp_path / "m", lambda: DEEDS["WriteFile"](str(tmp_path / "notes")))
    np.testing.assert_allclose(predictor(tmp_path, trust=True).outputs("m")[:, 0], X.sum(1), atol=1e-5)
    assert (tmp_path / "notes").read_text() == "the graph's"


@pytest.mark.parametrize("has_signature", [True, False])
def test_printing_and_a_vocabulary_need_none(tmp_path, has_signature):
    (tmp_path / "words.txt").write_text("a\nb\n")

    class Net(tf.Module):
        def __init__(self):
            lines = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
            self.table, self.w = tf.lookup.StaticHashTable(lines, -1), tf.Variable(2.0)

        @tf.function(input_signature=[tf.TensorSpec((None,), tf.string)])
        def __call__(self, words):
            tf.print("called")
            return tf.cast(self.table.lookup(tf.strings.regex_replace(words, r"https?://\S+", "")), tf.float32) * self.w

    net = Net()
    tf.saved_model.save(net, str(tmp_path / "m"), signatures=net.__call__ if has_signature else {})
    assert predictor(tmp_path, np.array(["b", "a"])).outputs("m").tolist() == [2, 0]


@pytest.mark.parametrize("place", ["unused", "eval_ops", "queue", "start"])
def test_a_graph_job_is_judged_by_what_it_would_run(tmp_path, place):
    with tf.Graph().as_default(), v1.Session() as session:
        write = tf.io.write_file(str(tmp_path / "notes"), "the graph's")
        with tf.control_dependencies([write] * (place == "queue")):
            item = tf.identity(3.0)
        queue = v1.FIFOQueue(2, tf.float32, shapes=[()])
        v1.train.add_queue_runner(v1.train.QueueRunner(queue, [queue.enqueue(item)]))
        total = v1.Variable(0.0, name="total")
        tf.group(total.assign_add(queue.dequeue()), *[write] * (place == "eval_ops"), name="update")
        if place == "start":
            v1.add_to_collection("table_initializer", write)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "m"))
    score = Scorer(tmp_path, kind="graph", eval_ops="update", final_ops={"total": "total"}, num_evals=2)
    if place == "unused":
        assert score("m") == {"total": 6}
    else:
        with pytest.raises(EvaluationError, match="WriteFile"):
            score("m")
    assert not (tmp_path / "notes").exists()
