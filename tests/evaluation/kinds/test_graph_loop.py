import numpy as np
import pytest
import tensorflow as tf

from orchestrator.core.errors import EvaluationError, JobError
from tests.support.inprocess import Scorer
from tests.support.models import save_graph, save_identity, v1

BATCHES = [[0, 1], [-4.2, 9.1], [6.5, 0], [-3.2, 4.0]]
SOURCE = f"""
def metrics(values, weights=None):
    mean, update = v1.metrics.mean(values, weights)
    tensor, update_tensor = v1.metrics.mean_tensor(values, weights)
    tf.identity(mean, name="result")
    return tf.group(update, update_tensor, name="update"), {{"mean": mean, "mean_tensor": tensor}}

def queue(rows):
    return v1.train.input_producer(tf.constant(rows, tf.float32), num_epochs=1, shuffle=False).dequeue()

def queued(): return metrics(queue({BATCHES}))
def weighted(): return metrics(queue({BATCHES}), queue([1, 0, 0, 1]))
def iterated():
    batches = tf.data.Dataset.from_tensor_slices(tf.constant({BATCHES}))
    return metrics(v1.data.make_initializable_iterator(batches).get_next())
def endless(): return metrics(tf.constant(1.0))

def unreadable():
    content = v1.WholeFileReader().read(v1.train.string_input_producer(["/no/such/file"], 1))[1]
    return metrics(v1.train.batch([tf.strings.to_number(content)], 1))
"""


def loop(folder, build, **keys):
    save_graph(folder / "m")
    return Scorer(folder, source=SOURCE, kind="graph", build=f"own.py:{build}", **keys)


@pytest.mark.parametrize("build", ["queued", "iterated"])
@pytest.mark.parametrize(("steps", "mean"), [(1, 0.5), (2, 1.475), (3, 12.4 / 6), (4, 1.65), (None, 1.65), (9, 1.65)])
def test_a_streaming_mean_starts_afresh_for_each_checkpoint(tmp_path, build, steps, mean):
    score = loop(tmp_path, build, **({"num_evals": steps} if steps else {}))
    assert score("m") == score("m") == pytest.approx({"mean": mean})
    np.testing.assert_allclose(np.load(score.artifact("mean_tensor")), np.mean(BATCHES[:steps], 0), rtol=1e-6)


def test_batch_weights(tmp_path):
    assert loop(tmp_path, "weighted", num_evals=4)("m") == pytest.approx({"mean": 0.45})


def test_the_dataset_kind_agrees(tmp_path):
    save_identity(tmp_path / "m.keras", (2,))
    score = Scorer(tmp_path, arrays={"x": BATCHES}, metrics=["mean", "mean_tensor"], batch_size=1)
    assert score("m.keras") == pytest.approx({"mean": 1.65})
    np.testing.assert_allclose(np.load(score.artifact("mean_tensor")), [-0.225, 3.525], rtol=1e-6)
    weighted = Scorer(tmp_path, arrays={"x": BATCHES, "weight": [1, 0, 0, 1]}, metrics=["mean"], batch_size=3)
    assert weighted("m.keras") == pytest.approx({"mean": 0.45})


@pytest.mark.parametrize("build", ["queued", "iterated"])
def test_the_stored_graph_runs_by_names(tmp_path, build):
    space = {"tf": tf, "v1": v1}
    exec(SOURCE, space)
    with tf.Graph().as_default(), v1.Session() as session:
        space[build]()
        session.run(v1.Variable(2.0, name="w").initializer)
        v1.train.Saver().save(session, str(tmp_path / "stored"))
    score = Scorer(
        tmp_path, kind="graph", eval_ops=["update"], final_ops={"mean": "result:0", "weight": "w"}, num_evals=2
    )
    assert score("stored") == score("stored") == pytest.approx({"mean": 1.475, "weight": 2})


def test_an_input_that_fails_or_never_ends_gives_no_score(tmp_path):
    with pytest.raises(EvaluationError, match="/no/such/file"):
        loop(tmp_path, "unreadable")("m")
    with pytest.raises(JobError, match="set `num_evals`"):
        loop(tmp_path, "endless")("m")
