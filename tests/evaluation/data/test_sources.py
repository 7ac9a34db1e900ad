"""Data as people have it, meeting a model. Where a job is held, the test also follows the advice."""

from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from sklearn import metrics as sk

from orchestrator.core.errors import EvaluationError, JobError
from tests.support.inprocess import Scorer
from tests.support.models import X, Y

TABLE = pd.DataFrame(X.astype(float), columns=list("abcd")).assign(price=X @ [1.0, 2, 3, 4] + 1)
WRITERS = {"csv": pd.DataFrame.to_csv, "parquet": pd.DataFrame.to_parquet}


def near(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def save_weighted_sum(folder):
    """It misses the price by 1."""
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    model.set_weights([np.array([[1.0], [2], [3], [4]])])
    model.save(folder / "m.keras")


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write_table(table, name="valid"):
        WRITERS[request.param](table, tmp_path / f"{name}.{request.param}")
        return f"{name}.{request.param}"

    return write_table


def test_columns_meet_inputs_by_name(tmp_path, write):
    table = pd.DataFrame(
        {
            "note": 'a; b | "c",\nd; e',
            "Zip Code": np.where(X[:, 0] > 0, "01234", "1234"),
            "plan": pd.Categorical(np.array([" pro", "basic", None])[np.arange(29) % 3]),
            "tenure": np.where(np.arange(29) % 4, X[:, 1], np.nan),
            "active": X[:, 2] > 0,
            "kind": np.array(["oak", "ash", "elm"])[Y],
        },
        index=[f"user {row}" for row in range(29)],
    )
    words = {"zip_code": ["01234", "1234"], "plan": [" pro", "basic"]}
    inputs = {
        name: keras.Input((1,), dtype="string" if name in words else "float32", name=name)
        for name in (*words, "tenure", "active")
    }
    coded = [layers.StringLookup(vocabulary=each, output_mode="one_hot")(inputs[name]) for name, each in words.items()]
    parts = [
        *(keras.ops.cast(part, "float32") for part in coded),
        keras.ops.nan_to_num(inputs["tenure"]),
        inputs["active"],
    ]
    model = keras.Model(list(inputs.values()), layers.Dense(3, "softmax")(layers.Concatenate()(parts)))
    model.save(tmp_path / "m.keras")
    given = [table["Zip Code"].to_numpy(str), table["plan"].astype(object).fillna("").to_numpy(str)]
    given += [table[name].to_numpy("float32") for name in ("tenure", "active")]
    expected = {"cross_entropy": sk.log_loss(Y, model([tf.constant(column[:, None]) for column in given]).numpy())}
    keys = {"metrics": list(expected), "label": "kind", "classes": ["oak", "ash", "elm"], "batch_size": 8}
    assert Scorer(tmp_path, data=write(table), **keys)("m.keras") == near(expected)
    renamed = write(table.rename(columns={"tenure": "months"}))
    with pytest.raises(JobError, match="no column for tenure; set `inputs` to a table"):
        Scorer(tmp_path, data=renamed, **keys)("m.keras")
    names = {"Zip Code": "zip_code", "plan": "plan", "months": "tenure", "active": "active"}
    assert Scorer(tmp_path, data=renamed, inputs=names, **keys)("m.keras") == near(expected)


def test_tables_that_disagree_on_their_order_need_features(tmp_path, write):
    save_weighted_sum(tmp_path)
    sets = {"one": write(TABLE), "other": write(TABLE[["price", *"dcba"]], "other")}
    keys = {"metrics": ["mae"], "label": "price"}
    with pytest.raises(JobError, match=r"its columns are d, c, b, a, but valid\.\w+ has a, b, c, d.*set `features`"):
        Scorer(tmp_path, data=sets, **keys)("m.keras")
    assert Scorer(tmp_path, data=sets, features=list("abcd"), **keys)("m.keras") == near({"one/mae": 1, "other/mae": 1})
    first, edited = Scorer(tmp_path, data=sets["one"], **keys), Scorer(tmp_path, data=sets["other"], **keys)
    first("m.keras")
    edited.settled = replace(edited.settled, columns=first.settled.columns)
    with pytest.raises(JobError, match="earlier scores came from a, b, c, d"):
        edited("m.keras")
    moved_label = write(TABLE[["price", *"abcd"]].rename(columns={"b": "B2"}), "other")
    assert Scorer(tmp_path, data=sets | {"other": moved_label}, **keys)("m.keras")["other/mae"] == near(1)


def test_advice_on_columns_is_never_what_the_user_has_done(tmp_path, write):
    save_weighted_sum(tmp_path)

    def score(table, **keys):
        return Scorer(tmp_path, data=write(table), metrics=["mae"], **keys)("m.keras")

    for extra, error in (("word", JobError), (7, EvaluationError)):
        with pytest.raises(error, match="list the model's columns in `features`"):
            score(TABLE.assign(extra=extra), label="price")
        assert score(TABLE.assign(extra=extra), label="price", features=list("abcd")) == near({"mae": 1})
    with pytest.raises(JobError, match=r"'e' holds text.*remove it from `features`"):
        score(TABLE.assign(e="word"), label="price", features=list("abcde"))
    with pytest.raises(JobError, match=r"set `label` to its column, one of: .*price"):
        score(TABLE)
    assert score(TABLE.rename(columns={"price": "y"})) == near({"mae": 1})
    (tmp_path / "words.csv").write_text("text,kind\nhello,oak\nbye,elm\n")
    with pytest.raises(JobError, match="names the column 'sort', but line 1 has text, kind"):
        Scorer(tmp_path, data="words.csv", label="sort", metrics=["accuracy"])


def test_gaps_need_a_model_or_a_transform_that_fills_them(tmp_path, write):
    save_weighted_sum(tmp_path)
    keys = {"data": write(TABLE.assign(b=TABLE.b.mask(TABLE.index == 1))), "label": "price", "metrics": ["mae"]}
    with pytest.raises(JobError, match=r"(line 3|row 1 \(from 0\)): column 'b' has no value.*`transform`"):
        Scorer(tmp_path, **keys)("m.keras")
    source = "def fill(x):\n    x[np.isnan(x)] = 0\n    return x"
    expected = {"mae": (28 + abs(1 + 2 * X[1, 1])) / 29}
    assert Scorer(tmp_path, source=source, transform="own.py:fill", **keys)("m.keras") == near(expected)


def test_several_columns_may_be_the_labels(tmp_path, write):
    keras.Sequential([keras.Input((2,)), layers.Activation("sigmoid")]).save(tmp_path / "m.keras")
    table = TABLE[["a", "b"]].assign(red=TABLE.c > 0, round=TABLE.d > 0)
    expected = {"f1": sk.f1_score(X[:, 2:] > 0, X[:, :2] > 0, average="macro")}
    assert Scorer(tmp_path, data=write(table), label=["red", "round"], metrics=["f1"])("m.keras") == near(expected)


def test_parquet_in_parts_with_a_column_of_vectors(tmp_path):
    save_weighted_sum(tmp_path)
    table = pd.DataFrame({"vector": list(X), "y": TABLE.price})
    (tmp_path / "parts").mkdir()
    table[:10].to_parquet(tmp_path / "parts/part-0.parquet")
    table[10:][["y", "vector"]].to_parquet(tmp_path / "parts/part-1.parquet")
    for data in ("parts", "parts/*.parquet"):
        assert Scorer(tmp_path, data=data, metrics=["mae"])("m.keras") == near({"mae": 1})


def test_arrays_and_data_frames_meet_inputs_by_name(tmp_path):
    left, right = keras.Input((1,), name="left"), keras.Input((1,), name="right")
    keras.Model([left, right], layers.Subtract(name="gap")([left, right])).save(tmp_path / "m.keras")
    arrays = {"ids": np.arange(3), "right": X[:, 1], "gap": X[:, 0] - X[:, 1] + 2, "left": X[:, 0]}
    assert Scorer(tmp_path, arrays=arrays, metrics=["mae"])("m.keras") == near({"mae": 2})
    source = """
        import pandas as pd
        frame = pd.DataFrame({"note": "x", "right": [1.0, 2], "left": [5.0, 9], "gap": [6.0, 9]})
        def whole(): return frame.drop(columns="gap"), frame.gap
        def in_parts(): return [(frame[["right", "left"]][i : i + 1], frame[["gap"]][i : i + 1]) for i in (0, 1)]
    """
    score = Scorer(tmp_path, source=source, data={"a": "own.py:whole", "b": "own.py:in_parts"}, metrics=["mae"])
    assert score("m.keras") == {"a/mae": 2, "b/mae": 2}


def save_images(folder, classes=("cat", "Dog", "ant"), sizes=((10, 12), (9, 7))):
    random = np.random.default_rng(0)
    for index in range(18):
        path = (
            folder
            / classes[index % len(classes)]
            / ("inner" * (index > 12))
            / f"{index}.{['png', 'JPG', 'bmp', 'gif'][index % 4]}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        keras.utils.array_to_img(random.integers(256, size=(*sizes[index % len(sizes)], 3)), scale=False).save(path)


def image_model(folder, shape, classes=3, scale=1 / 255):
    body = [
        layers.Rescaling(scale),
        layers.Conv2D(2, 3),
        layers.GlobalMaxPooling2D(),
        layers.Dense(classes, "softmax" if classes > 1 else "sigmoid"),
    ]
    model = keras.Sequential([keras.Input(shape), *body])
    model.compile("sgd", "sparse_categorical_crossentropy" if classes > 1 else "binary_crossentropy")
    model.save(folder / "m.keras")
    return model


def by_keras(folder, size, **options):
    return keras.utils.image_dataset_from_directory(folder, image_size=size, shuffle=False, verbose=False, **options)


@pytest.mark.parametrize("cache", [0, "1MB"])
@pytest.mark.parametrize("classes", [("cat", "Dog", "ant"), ("10", "9")])
def test_images_in_class_folders_are_read_as_keras_reads_them(tmp_path, classes, cache):
    save_images(tmp_path / "images", classes)
    model = image_model(tmp_path, (8, 6, 3), 3 if len(classes) == 3 else 1)
    expected = model.evaluate(by_keras(tmp_path / "images", (8, 6)), verbose=0)
    outputs = model.predict(by_keras(tmp_path / "images", (8, 6)), verbose=0)
    for stray in (
        ".ipynb_checkpoints/1.png",
        f"{classes[0]}/._1.png",
        f"{classes[0]}/notes.txt",
        f"{classes[0]}/1.webp",
    ):
        (tmp_path / "images" / stray).parent.mkdir(exist_ok=True)
        (tmp_path / "images" / stray).write_text("no image")
    keys = {"metrics": ["loss", "cross_entropy"], "predictions": True, "batch_size": 5, "cache": cache}
    score = Scorer(tmp_path, data="images", **keys)
    assert score("m.keras") == near({"loss": expected, "cross_entropy": expected})
    assert np.load(score.artifact("predictions")) == near(outputs)
    assert any("1 image of another type" in line for line in score.logs)


def test_images_take_a_transform_a_size_and_classes(tmp_path):
    save_images(tmp_path / "images", ("b", "c"))
    model = image_model(tmp_path, (None, None, 3), scale=1)
    images = by_keras(tmp_path / "images", (8, 8)).map(lambda x, y: (x / 127.5 - 1, y + 1))
    keys = {
        "data": "images",
        "metrics": ["loss"],
        "transform": "own.py:scale",
        "source": "def scale(x): return x / 127.5 - 1",
    }
    with pytest.raises(JobError, match=r"set image_size = \[height, width\]"):
        Scorer(tmp_path, **keys)("m.keras")
    with pytest.raises(JobError, match="makes 2, but the model has 3; set `classes`"):
        Scorer(tmp_path, image_size=[8, 8], **keys)("m.keras")
    score = Scorer(tmp_path, image_size=[8, 8], classes=list("abc"), **keys)
    assert score("m.keras") == near({"loss": model.evaluate(images, verbose=0)})


def test_grey_images_and_a_damaged_one(tmp_path):
    for index in range(6):
        (folder := tmp_path / "images" / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(folder / f"{index}.png", np.random.default_rng(index).random((9, 9, 3)))
    expected = image_model(tmp_path, (8, 8, 1)).evaluate(
        by_keras(tmp_path / "images", (8, 8), color_mode="grayscale"), verbose=0
    )
    assert Scorer(tmp_path, data="images", metrics=["loss"])("m.keras") == near({"loss": expected})
    (folder / "cut.png").write_bytes((folder / "5.png").read_bytes()[:60])
    with pytest.raises(JobError, match=r"c/cut\.png is damaged"):
        Scorer(tmp_path, data="images", metrics=["loss"])("m.keras")


ROWS = [[1, 2, 3, 4], [5], [6, 7], [8, 1, 2]]
RAGGED = f"""
import scipy.sparse
ROWS = {ROWS}

class RowMean(keras.Model):
    def __init__(self):
        super().__init__()
        self.scale = self.add_weight(shape=(), initializer="ones")

    def call(self, rows):
        return self.scale * tf.reduce_mean(tf.cast(rows, "float32"), axis=1, keepdims=True)

class SparseSum(RowMean):
    def call(self, rows):
        return self.scale * tf.sparse.reduce_sum(rows, axis=1, keepdims=True)

def tensor(): return tf.ragged.constant(ROWS), np.zeros(4)
def lists(): return ROWS, np.zeros(4)
def tagged(): return tf.ragged.constant(ROWS), tf.ragged.constant(ROWS) % 2
def matrix(): return scipy.sparse.csr_matrix(np.diag([1.0, 2, 3, 6])), np.zeros(4)
"""


@pytest.mark.parametrize("batch_size", [1, 3])
def test_ragged_and_sparse_rows_reach_the_model_as_they_are(tmp_path, batch_size):
    exec(RAGGED, scope := {"keras": keras, "tf": tf, "np": np})
    (model := scope["RowMean"]())(np.ones((1, 2)))
    model.save_weights(tmp_path / "m.weights.h5")
    keys = {"source": RAGGED, "metrics": ["mae"], "batch_size": batch_size}
    for data in ("tensor", "lists"):
        score = Scorer(tmp_path, model="own.py:RowMean", data=f"own.py:{data}", **keys)
        assert score("m.weights.h5") == near({"mae": np.mean([np.mean(row) for row in ROWS])})
    assert Scorer(tmp_path, model="own.py:SparseSum", data="own.py:matrix", **keys)("m.weights.h5") == {"mae": 3}


def test_a_ragged_tagger_of_keras_2(tmp_path):
    body = [tf_keras.layers.Embedding(9, 3), tf_keras.layers.Dense(2, "softmax")]
    model = tf_keras.Sequential([tf_keras.Input((None,), dtype="int32", ragged=True), *body])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.save(str(tmp_path / "m.h5"))
    rows = tf.ragged.constant(ROWS)
    expected = {"cross_entropy": sk.log_loss(rows.flat_values % 2, model(rows).flat_values.numpy())}
    expected["loss"] = model.evaluate(rows, rows % 2, verbose=0)
    assert Scorer(tmp_path, source=RAGGED, data="own.py:tagged", metrics=list(expected))("m.h5") == near(expected)


@pytest.mark.parametrize("masks", [True, False])
def test_ragged_rows_are_padded_only_where_that_changes_nothing(tmp_path, masks):
    body = [layers.Embedding(9, 3, mask_zero=masks), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *body])
    model.export(tmp_path / "m", verbose=False)
    expected = {"mae": np.mean([abs(float(model(np.array([row]))[0, 0])) for row in ROWS])}
    keys = {"source": RAGGED, "data": "own.py:tensor", "metrics": ["mae"]}
    if not masks:
        with pytest.raises(JobError, match=r"padding them changes the model's outputs.*batch_size = 1"):
            Scorer(tmp_path, **keys)("m")
        keys["batch_size"] = 1
    assert Scorer(tmp_path, **keys)("m") == near(expected)


def test_a_sequential_without_an_input_takes_other_lengths(tmp_path):
    model = keras.Sequential([layers.Embedding(9, 4), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    model(np.ones((32, 10), int))
    model.save(tmp_path / "m.keras")
    x = np.arange(29 * 14).reshape(29, 14) % 9
    expected = {"mae": sk.mean_absolute_error(Y, model(x))}
    assert Scorer(tmp_path, arrays={"x": x, "y": Y}, metrics=["mae"])("m.keras") == near(expected)


ENDLESS = """
import itertools
x = np.arange(400.0).reshape(100, 4)
def batches(): return [(x[i : i + 25], x[i : i + 25] @ [1, 2, 3, 4] + 1) for i in range(0, 100, 25)]
def forever():
    while True:
        yield from batches()
def counting():
    for step in itertools.count():
        yield x + step, (x + step) @ [1, 2, 3, 4] + 1
def cycling(): return itertools.cycle(batches())
def hidden(): return tf.data.Dataset.from_generator(forever, ("float32", "float32"))
def ending():
    while True:
        yield from batches()
        break
"""


@pytest.mark.parametrize("name", ["forever", "counting", "cycling", "hidden"])
def test_an_endless_generator_needs_max_examples(tmp_path, name):
    save_weighted_sum(tmp_path)
    keys = {"source": ENDLESS, "metrics": ["mae"]}
    with pytest.raises(JobError, match="set `max_examples`"):
        Scorer(tmp_path, data=f"own.py:{name}", **keys)("m.keras")
    assert Scorer(tmp_path, data=f"own.py:{name}", max_examples=130, **keys)("m.keras") == {"mae": 1}
    assert Scorer(tmp_path, data="own.py:ending", **keys)("m.keras") == {"mae": 1}
