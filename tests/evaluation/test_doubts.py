"""Where the data could be read in several ways, the score is right or is refused with the key that settles it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from PIL import Image

from orchestrator.backends.tensorflow.objects.model import CallableModel
from orchestrator.config.ranking import choose_ranking_set
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.protocol.hyperparameters import Hyperparameters, may_change_the_model, require_same_choices
from tests.support.inprocess import Scorer


def save_shades(folder, names, *first_layers):
    """Each class is a shade of grey, and the model picks the nearest. It takes pixels from 0 to 1."""
    shades = np.linspace(20, 240, len(names)).round()
    for name, shade in zip(names, shades, strict=True):
        (folder / "images" / name).mkdir(parents=True)
        for number in range(16):
            Image.new("RGB", (4, 4), (int(shade),) * 3).save(folder / "images" / name / f"{number}.png")
    head = layers.Dense(len(names), "softmax")
    model = keras.Sequential([keras.Input((4, 4, 3)), *first_layers, layers.GlobalAveragePooling2D(), head])
    head.set_weights([np.tile(shades / 255 * 200 / 3, (3, 1)), -100 * (shades / 255) ** 2])
    model.save(folder / "m.keras")
    return {"data": "images", "metrics": ["accuracy"]}


def test_classes_in_another_order_than_their_folders_names(tmp_path):
    names = [str(number) for number in range(12)]
    keys = save_shades(tmp_path, names, layers.Rescaling(1 / 255))
    with pytest.raises(EvaluationError, match=f"{', '.join(names)}; set `classes`"):
        Scorer(tmp_path, **keys)("m.keras")
    assert Scorer(tmp_path, classes=names, **keys)("m.keras") == {"accuracy": 1}


def test_pixels_that_the_trainer_scaled(tmp_path):
    keys = save_shades(tmp_path, "abcd") | {"source": "def scaled(x):\n    return x / 255"}
    with pytest.raises(EvaluationError, match="set `transform`"):
        Scorer(tmp_path, **keys)("m.keras")
    assert Scorer(tmp_path, transform="own.py:scaled", **keys)("m.keras") == {"accuracy": 1}


def test_a_weak_model_on_raw_pixels_is_not_run_over_the_set_twice(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(5, "softmax")]).save(tmp_path / "m.keras")
    arrays = {"x": random.integers(256, size=(1000, 4, 4, 3)).astype("float32"), "y": random.integers(5, size=1000)}
    score = Scorer(tmp_path, arrays=arrays, metrics=["accuracy"], batch_size=10)
    score("m.keras")
    runs, run = [], CallableModel.run
    monkeypatch.setattr(CallableModel, "run", lambda model, staged: runs.append(1) or run(model, staged))
    score("m.keras")
    assert len(runs) == 100 + 4


def save_identity(folder):
    keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")]).save(folder / "m.keras")


def test_max_examples_is_a_fair_sample_of_sorted_data(tmp_path):
    save_identity(tmp_path)
    keys = {"arrays": {"x": np.arange(5000.0)[:, None]}, "predictions": True, "max_examples": 200, "batch_size": 64}
    taken = Scorer(tmp_path, **keys).outputs("m.keras")[:, 0]
    assert len(set(taken)) == 200
    assert abs(taken.mean() - 2500) < 400
    assert (Scorer(tmp_path, **keys).outputs("m.keras")[:, 0] == taken).all()


def test_weights_by_their_name_in_keras(tmp_path):
    save_identity(tmp_path)
    arrays = {"x": np.array([[1.0], [5]]), "y": np.zeros((2, 1)), "sample_weight": np.array([3.0, 1])}
    assert Scorer(tmp_path, arrays=arrays, metrics=["mae"])("m.keras") == {"mae": 2}


def test_an_autoencoders_labels_are_transformed_with_its_inputs(tmp_path):
    save_identity(tmp_path)
    keys = {"source": "def half(x):\n    return x / 2", "transform": "own.py:half", "label": "x", "metrics": ["mae"]}
    assert Scorer(tmp_path, arrays={"x": np.array([[2.0], [8]])}, **keys)("m.keras") == {"mae": 0}


def test_a_code_page_is_needed_only_where_it_changes_the_score(tmp_path):
    words = layers.TextVectorization(vocabulary=["да", "нет"], output_mode="multi_hot", standardize=None)
    text, head = keras.Input((1,), dtype=tf.string), layers.Dense(1, use_bias=False)
    model = keras.Model(text, head(words(text)))
    head.set_weights([np.array([[0.0], [1], [2]])])
    model.save(tmp_path / "words.keras")
    (tmp_path / "words.csv").write_bytes("text,label\nда,1\nнет,2\n".encode("cp1251"))
    keys = {"label": "label", "metrics": ["mae"]}
    with pytest.raises(JobError, match="set `encoding`"):
        Scorer(tmp_path, data="words.csv", **keys)("words.keras")
    assert Scorer(tmp_path, data="words.csv", encoding="cp1251", **keys)("words.keras") == {"mae": 0}
    save_identity(tmp_path)
    (tmp_path / "numbers.csv").write_bytes("размер,label\n1,2\n3,4\n".encode("cp1251"))
    assert Scorer(tmp_path, data="numbers.csv", **keys)("m.keras") == {"mae": 1}


ONE_SIMULATOR = """
import gymnasium as gym
simulator = {}
class World(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-9, 9, (1,))
    def look(self):
        simulator["target"] = self.np_random.uniform(-1, 1, 1).astype("float32")
        return simulator["target"]
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.look(), {}
    def step(self, action):
        reward, self.left = 1 - abs(action - simulator["target"])[0], self.left - 1
        return self.look(), reward, not self.left, False, {}
"""


def test_environments_that_drive_one_simulator_play_in_turn(tmp_path):
    save_identity(tmp_path)
    assert Scorer(tmp_path, source=ONE_SIMULATOR, kind="episodes", env="own.py:World")("m.keras")["reward_min"] == 5


@pytest.mark.parametrize(
    ("names", "chosen"),
    [("train valid", "valid"), ("hard dev", "dev"), ("train test hard", "hard"), ("train test", "test"), ("a b", "a")],
)
def test_which_set_ranks(names, chosen):
    assert choose_ranking_set(names.split()) == chosen


def test_settings_of_the_model_are_not_taken_for_the_optimisers():
    names = ["batch_norm", "clip_model", "batch_size", "train.batch", "clip_grad_norm", "gradient_clip_val"]
    assert list(filter(may_change_the_model, names)) == ["batch_norm", "clip_model"]


def test_a_warm_worker_reads_corrected_labels(tmp_path):
    save_identity(tmp_path)
    np.save(labels := tmp_path / "labels.npy", [[3.0]])
    source = f"def valid():\n    return np.ones((1, 1)), np.load({str(labels)!r})"
    score = Scorer(tmp_path, source=source, data="own.py:valid", metrics=["mae"])
    assert score("m.keras") == {"mae": 2}
    np.save(labels, [[6.0]])
    assert score("m.keras") == {"mae": 5}


def test_a_builders_default_that_the_run_did_not_use():
    def build(activation="relu", dropout=0.1, initializer="zeros"): ...

    require_same_choices(build, Hyperparameters({"activation": "ReLU", "dropout": 0.5, "initializer": "ones"}))
    with pytest.raises(EvaluationError, match="trained with activation = 'tanh'"):
        require_same_choices(build, Hyperparameters({"activation": "tanh"}))


TWO_LAYERS = """
import tf_keras
class Pair(tf_keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner, self.outer = (tf_keras.layers.Dense(2, "tanh", name=name) for name in ("inner", "outer"))
    def call(self, x):
        return self.outer(self.inner(x))
"""


def test_a_frozen_layer_of_keras_2_gets_its_own_weights(tmp_path):
    exec(TWO_LAYERS, names := {"__name__": "own"})
    model, x = tf_keras.Sequential([tf_keras.Input((2,)), pair := names["Pair"]()]), np.eye(2, dtype="float32")
    pair.inner.trainable = False
    model.save(tmp_path / "m.h5")
    score = Scorer(tmp_path, arrays={"x": x}, source=TWO_LAYERS, imports=["own.py"], predictions=True)
    assert score.outputs("m.h5") == pytest.approx(model(x).numpy(), abs=1e-6)
