"""Each private thing that we use of a library. A failure here means that a new version has moved it."""

import re
from collections import defaultdict

import distributed
import keras
import numpy as np
import pytest
import sacrebleu
import tensorflow as tf
import tf_keras

from orchestrator.backends.keras import internals as of_keras
from orchestrator.backends.tensorflow import internals as of_tensorflow
from tests.support.models import X, Y, classifier, v1
from tests.support.project import ROOT

both = pytest.mark.parametrize("package", [keras, tf_keras])


@both
def test_keras_walks_its_layers_and_nodes(package):
    x = package.Input((4,))
    dense = package.layers.Dense(2)
    model = package.Model(x, dense(x))
    assert {model, dense} <= set(of_keras.layers_within(model))
    assert of_keras.producer_of(model.outputs[0]) is dense
    layer, (argument,), position = of_keras.origin_of(model.outputs[0])
    assert (layer is dense, argument is x, position) == (True, True, 0)
    assert len(of_keras.nodes_in_order(model)) == 2
    of_keras.rename(dense, "other")
    assert dense.name == "other"


def test_keras_3_shows_its_operations_variables_and_generators():
    model = classifier(steps=0)
    assert model.layers[0] in of_keras.operations_within(of_keras.inner_functional(model))
    assert any(hasattr(module, "Relu") for module in of_keras.operation_modules())
    assert isinstance(of_keras.backend_variable(model.weights[0]), tf.Variable)
    assert len(of_keras.seed_generators(model.layers[2])) == 1
    assert of_keras.global_seed_generator() is of_keras.global_seed_generator()


@both
def test_keras_saves_and_loads_by_its_own_walk(package, tmp_path):
    class Store(of_keras.H5IOStore):
        def __init__(self):
            self.groups = defaultdict(dict)

        def __bool__(self):
            return True

        def make(self, path, metadata=None):
            return self.groups[path]

    saved, other = classifier(0, package=package), classifier(1, package=package)
    with of_keras.without_nested_lists(package):
        of_keras.save_state(package, saved, store := Store(), {id(saved.optimizer)})
    assert sum(len(group) for path, group in store.groups.items() if "layers" in path) == len(saved.weights)
    saved.save_weights(path := str(tmp_path / "m.weights.h5"))
    of_keras.load_weights_only(package, other, path)
    assert np.array_equal(other.get_weights()[0], saved.get_weights()[0])


@both
def test_keras_tells_how_it_was_compiled(package):
    model = package.Sequential([package.Input((4,)), package.layers.Dense(1)])
    assert not of_keras.is_compiled(model)
    optimiser = package.optimizers.SGD(use_ema=True)
    model.compile(optimiser, "mse", loss_weights=[2.0], metrics=["mae"], weighted_metrics=["mape"], run_eagerly=True)
    model.train_on_batch(X, Y)
    assert of_keras.is_compiled(model)
    assert of_keras.has_loss_weights(model)
    assert of_keras.weighted_metric_names(model) == {"mape"}
    assert len(of_keras.moving_averages(optimiser)) == 2
    if package is keras:
        assert float(of_keras.inference_loss(model, X, tf.ones((1, 1)), tf.zeros((1, 1)), None)) == 2


@both
def test_keras_carries_masks_and_tables(package):
    masked = package.layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert np.asarray(of_keras.mask_of(masked)).tolist() == [[True, False]]
    of_keras.set_mask(outputs := tf.constant([[[1.0], [5.0]]]), tf.constant([[True, False]]))
    assert float(package.losses.MeanAbsoluteError()(tf.zeros((1, 2, 1)), outputs)) == pytest.approx(1)
    assert of_keras.lookup_table(package.layers.TextVectorization(vocabulary=["a", "b"])).size() == 2


def test_tensorflow_shows_its_graphs():
    with tf.Graph().as_default():
        first, second = tf.constant(1).op, tf.constant(2).op
        part = next(iter(v1.get_variable("v", (4,), partitioner=v1.fixed_size_partitioner(2))))
    assert of_tensorflow.in_order_of_creation([second, first]) == [first, second]
    assert not of_tensorflow.is_in_branch_or_loop(first)
    assert of_tensorflow.slice_info(part).var_shape == [2]
    assert of_tensorflow.shape_tuple(tf.zeros((2, 3))) == (2, 3)
    (module := tf.Module()).scale = tf.Variable(2.0)
    assert of_tensorflow.is_trackable(module)
    assert len(list(of_keras.members_of(module, lambda member: isinstance(member, tf.Variable)))) == 1
    frozen = of_tensorflow.frozen_graph(tf.function(lambda x: x * module.scale).get_concrete_function(tf.zeros(1)))
    assert "ReadVariableOp" not in {op.type for op in frozen.get_operations()}
    assert of_keras.saved_model_metadata(b"") == []
    assert of_tensorflow.debugging("debug_data").DebugDumpDir
    assert of_tensorflow.debugging("debug_utils").add_debug_tensor_watch


def test_sacrebleu_and_dask_have_what_we_call():
    bleu, sentence = sacrebleu.BLEU(), "the cat sat on the mat"
    assert bleu._compute_score_from_stats(bleu._extract_corpus_statistics([sentence], [[sentence]])[0]).score > 99
    assert callable(distributed.Client._run)


def test_no_other_module_reaches_into_a_library():
    allowed = {"internals.py", "pickles.py", "text.py", "cluster.py"}
    reaching = re.compile(
        r"keras\.src|tensorflow\.(python|core)|(?<!self)(?<!\bos)(?<!\bdb)\._(?!asdict|make|replace|fields|_|natural|may_|home\b)[a-z]"
    )
    sources = (path for path in (ROOT / "orchestrator").rglob("*.py") if path.name not in allowed)
    assert [f"{path.name}: {found[0]}" for path in sources if (found := reaching.search(path.read_text()))] == []
