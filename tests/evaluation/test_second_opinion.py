"""A fault is planted in each shortcut. The first score must come out right all the same, or be refused."""

import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from orchestrator.backends.tensorflow.objects import compiling, keras_loss
from orchestrator.backends.tensorflow.objects.model import CallableModel
from orchestrator.backends.tensorflow.tuning import Tuned, attention, folding, layout, splitting
from orchestrator.core.errors import JobError
from orchestrator.evaluation.kinds import episodes
from orchestrator.evaluation.metrics.view import View
from tests.support.inprocess import Scorer
from tests.support.project import ROOT

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(48, 6, 6, 2)).astype("float32"), RANDOM.integers(3, size=48)


def save(folder, *body):
    """Returns Keras's own figures."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), *body, layers.Flatten(), layers.Dense(3, "softmax")])
    model.set_weights([each + RANDOM.uniform(0, 0.2, each.shape) for each in model.get_weights()])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False)
    model.save(folder / "m.keras")
    return pytest.approx(model.evaluate(X, Y, batch_size=16, verbose=0, return_dict=True), rel=1e-4)


def scorer(folder, **keys):
    return Scorer(folder, arrays={"x": X, "y": Y}, **{"metrics": ["accuracy", "loss"], "batch_size": 16} | keys)


def spoil(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: change(original(*arguments, **options)))


def reversed_rows(tensors):
    return tf.nest.map_structure(
        lambda each: each[::-1] if each.dtype.is_floating and each.shape.rank else each, tensors
    )


def assert_plain_and_right(folder, expected, **keys):
    score = scorer(folder, **keys)
    assert score("m.keras") == expected
    assert score.settled.route == "plain"
    # Another worker follows what the first one found.
    later = scorer(folder, **keys)
    later.settled = score.settled
    assert later("m.keras") == expected


def test_a_sound_model_keeps_its_shortcuts_and_is_checked_only_once(tmp_path):
    expected, score = save(tmp_path, layers.Conv2D(2, 3), layers.BatchNormalization()), scorer(tmp_path)
    assert score("m.keras") == expected
    assert score.settled.route == "fast"
    assert [(each.metric, each.explanation) for each in score.result.second_opinions] == [
        ("accuracy", None),
        ("loss", None),
    ]
    assert score("m.keras") == expected
    assert score.result.second_opinions == []


@pytest.fixture
def unguarded(monkeypatch):
    """Takes away the check that tuning makes of itself."""
    monkeypatch.setattr(Tuned, "_problem", lambda self, tensors: self._folding.refresh() and None)


def test_pieces_that_are_joined_wrongly(tmp_path, monkeypatch, unguarded):
    monkeypatch.setattr(splitting, "_CACHED_VALUES", 1)
    monkeypatch.setattr(splitting, "_ACTIVATIONS_PER_WEIGHT", 0)
    spoil(monkeypatch, splitting.Split, "__call__", reversed_rows)
    assert_plain_and_right(tmp_path, save(tmp_path))


def test_folded_weights_that_are_never_filled_in(tmp_path, monkeypatch, unguarded):
    monkeypatch.setattr(folding._Chain, "fold", lambda self, copies: None)
    assert_plain_and_right(tmp_path, save(tmp_path, layers.Conv2D(2, 3), layers.BatchNormalization()))


def double_an_input(monkeypatch, owner, name, op_type):
    rule = getattr(owner, name)

    def faulty(*arguments):
        *own, op, inputs = arguments
        return rule(*own, op, [inputs[0], inputs[1] * 2] if op.type == op_type else inputs)

    monkeypatch.setattr(owner, name, faulty)


def test_a_wrong_change_of_layout(tmp_path, monkeypatch, unguarded):
    expected = save(tmp_path, layers.Conv2D(2, 2, data_format="channels_first"))
    double_an_input(monkeypatch, layout.ChannelsLast, "__call__", "Conv2D")
    assert_plain_and_right(tmp_path, expected)


class Attending(keras.Layer):
    def call(self, x):
        x = keras.ops.reshape(x, (-1, 6, 2, 6))
        return tf.einsum("aecd,abcd->acbe", x, x)


def test_wrong_products_in_attention(tmp_path, monkeypatch, unguarded):
    expected = save(tmp_path, Attending())
    double_an_input(monkeypatch, attention, "as_matrix_product", "Einsum")
    with keras.saving.custom_object_scope({"Attending": Attending}):
        assert_plain_and_right(tmp_path, expected, trust=True)


def test_xla_that_goes_wrong_after_its_own_check(tmp_path, monkeypatch):
    spoil(monkeypatch, compiling.Compiled, "_with_xla", lambda trace: lambda *batch: reversed_rows(trace(*batch)))
    assert_plain_and_right(tmp_path, save(tmp_path), xla=True)


def test_batches_side_by_side_that_disturb_each_other(tmp_path, monkeypatch):
    def disturbed(prediction):
        if threading.current_thread() is not threading.main_thread():
            prediction.losses[""] *= 2
        return prediction

    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "2")
    spoil(monkeypatch, CallableModel, "run_with_loss", disturbed)
    assert_plain_and_right(tmp_path, save(tmp_path))


def test_a_wrong_loss_of_ours_holds_the_job(tmp_path, monkeypatch):
    save(tmp_path)
    spoil(monkeypatch, keras_loss, "total_loss", lambda loss: loss * 1.1)
    with pytest.raises(JobError, match=r"loss is .* in Keras's evaluate; in `metrics`"):
        scorer(tmp_path)("m.keras")


def test_a_wrong_metric_of_ours_holds_the_job(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr(View, "predicted_classes", property(lambda view: view.true_classes))
    with pytest.raises(JobError, match=r"accuracy is 1 here but .* in Keras's evaluate"):
        scorer(tmp_path)("m.keras")


OWN_LAYERS = """
class Centred(keras.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, axis=0)

class Noisy(keras.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))
"""


def own_layer(name):
    exec(OWN_LAYERS, scope := {"keras": keras, "tf": tf, "__name__": "own"})
    return scope[name]()


def test_outputs_that_depend_on_their_batch_need_the_trainers_batch_size(tmp_path):
    expected, keys = save(tmp_path, own_layer("Centred")), {"source": OWN_LAYERS, "imports": ["own.py"]}
    with pytest.raises(JobError, match="set `batch_size`"):
        scorer(tmp_path, batch_size=None, **keys)("m.keras")
    assert scorer(tmp_path, **keys)("m.keras") == expected


def test_a_models_own_randomness_is_harmless_and_the_check_changes_no_score(tmp_path):
    save(tmp_path, own_layer("Noisy"))
    score = scorer(tmp_path, batch_size=None, source=OWN_LAYERS, imports=["own.py"])
    assert score("m.keras") == score("m.keras")
    assert score.settled.route == "fast"


def test_episodes_in_lockstep_that_get_each_others_observations(tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2, use_bias=False)])
    model.set_weights([np.array([[0, 0], [0, 0], [-1, 1], [0, 0]])])
    model.save(tmp_path / "m.keras")
    keys = {"kind": "episodes", "env": "CartPole-v1", "episodes": 6}
    expected = Scorer(tmp_path, lockstep=1, **keys)("m.keras")
    assert (sound := Scorer(tmp_path, **keys))("m.keras") == expected
    assert sound.settled.route == "fast"
    spoil(monkeypatch, episodes, "stack_observations", lambda rows: np.roll(rows, 1, axis=0))
    assert (faulty := Scorer(tmp_path, **keys))("m.keras") == expected
    assert faulty.settled.route == "plain"


IN_PYTORCH = """
import sys, pathlib, numpy as np, torch, transformers as hf
from orchestrator.backends.torch.model import TorchModel
from orchestrator.backends.torch.transformers.model import TransformersModel
from tests.support.inprocess import Scorer

def require_plain_and_right(name, expected, **keys):
    score = Scorer(folder, predictions=True, **keys)
    assert np.allclose(score.outputs(name), expected.detach(), atol=1e-5)
    assert score.settled.route == "plain"

folder = pathlib.Path(sys.argv[1])
(folder / "net.py").write_text('''
import torch
class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(2, 3, 3)
    def forward(self, x):
        y = super().forward(x)
        return y.as_strided((len(y), 12), (12, 1))
''')
sys.path.append(str(folder))
import net
torch.save((model := net.Net()).state_dict(), folder / "m.pt")
TorchModel._prefer_channels_last = lambda self, *_: setattr(self, "_is_channels_last", True)
x = torch.randn(8, 2, 4, 4)
keys = {"arrays": {"x": x.numpy()}, "model": "net.py:Net", "backend": "orchestrator.backends.torch.backend"}
require_plain_and_right("m.pt", model(x), **keys)

words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]
tokeniser = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
config = hf.FNetConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, intermediate_size=8, initializer_range=0.5)
(model := hf.FNetForSequenceClassification(config).eval()).save_pretrained(folder / "m")
tokeniser.save_pretrained(folder / "m")
TransformersModel._padding_matters = lambda *_: False
texts = ["a", "a b b a", "b a", "b b b"]
alone = torch.cat([model(tokeniser(text, return_tensors="pt").input_ids).logits for text in texts])
keys = {"arrays": {"x": np.array(texts)}, "backend": "orchestrator.backends.torch.transformers.backend"}
require_plain_and_right("m", alone, **keys)
"""


@pytest.mark.slow
def test_pytorchs_layout_and_padding_that_changes_an_answer(tmp_path):
    apart = "from orchestrator.execution.worker.frameworks import keep_others_from\n"
    apart += "keep_others_from('orchestrator.backends.torch.backend')\n"
    done = subprocess.run(
        [sys.executable, "-c", apart + IN_PYTORCH, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
