"""What outputs and labels are taken to mean. Where a job is held, the test also follows the advice."""

import inspect
import math

import keras
import numpy as np
import pytest
import tf_keras
from keras import layers
from scipy.special import expit, softmax
from sklearn import metrics as sk

from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.evaluation.kinds import dataset
from tests.support.inprocess import Scorer

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 4)).astype("float32")
REAL = np.arange(8) < RANDOM.integers(2, 8, (90, 1))
TOKENS = RANDOM.integers(1, 9, REAL.shape) * REAL
TAGS = (TOKENS % 3 + 1) * REAL
BINARY, THREE = (X[:, 0] > 0).astype(int), X[:, :3].argmax(1)
MARKS = (X[:, :3] + RANDOM.normal(size=(90, 3)) > 0).astype(int)


@pytest.fixture
def run(tmp_path):
    """Saves a model, and scores it."""

    def score(model, x, y, metrics, *, export=False, weight=None, **keys):
        name = f"m{len(list(tmp_path.iterdir()))}" + ("" if export else ".keras")
        model.export(tmp_path / name, verbose=False) if export else model.save(tmp_path / name)
        arrays = {"x": x} | (y if isinstance(y, dict) else {"y": y}) | ({} if weight is None else {"weight": weight})
        score.last = Scorer(tmp_path, arrays=arrays, metrics=metrics, **{"batch_size": 32} | keys)
        return score.last(name)

    keras.utils.set_random_seed(0)
    return score


def stack(shape, *body, loss=None, dtype=None):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *body])
    model.set_weights([RANDOM.normal(size=array.shape) for array in model.get_weights()])
    if loss:
        model.compile("sgd", loss, run_eagerly=True)
    return model


def tagger(**options):
    return stack((8,), layers.Embedding(9, 4, mask_zero=True), layers.Dense(4, "softmax"), dtype="int32", **options)


def near(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_mask_holds_for_every_kind_of_metric(run):
    model = tagger(loss="sparse_categorical_crossentropy")
    p = np.asarray(model(TOKENS))
    tags = np.where(RANDOM.random(TAGS.shape) < 0.8, p.argmax(-1), TAGS) * REAL
    is_right = tags == p.argmax(-1)
    expected = {
        "accuracy": is_right[REAL].mean(),
        "exact_match": (is_right | ~REAL).all(1).mean(),
        "perplexity": math.exp(sk.log_loss(tags[REAL], p[REAL], labels=range(4))),
        "SparseTopKCategoricalAccuracy": sk.top_k_accuracy_score(tags[REAL], p[REAL], k=2, labels=range(4)),
        "mean": p[REAL].mean(),
        "loss": model.evaluate(TOKENS, tags, verbose=0),
    }
    metrics = [{"name": name, "k": 2} if "TopK" in name else name for name in expected]
    assert run(model, TOKENS, tags, metrics) == near(expected)
    assert run.last.settled.lines() == [
        "multiclass, 4 classes on axis 2, outputs are probabilities, masked positions do not count"
    ]


def test_an_export_has_lost_its_mask_so_the_job_says_what_padding_is(run):
    model = tagger()
    is_right = np.asarray(model(TOKENS)).argmax(-1) == TAGS
    with pytest.raises(JobError, match="set `ignore_label`"):
        run(model, TOKENS, TAGS, ["accuracy"], export=True)
    for keys in ({"ignore_label": 0}, {"weight": REAL}):
        assert run(model, TOKENS, TAGS, ["accuracy"], export=True, **keys) == near({"accuracy": is_right[REAL].mean()})
    assert run(model, TOKENS, TAGS, ["accuracy"], export=True, ignore_label=-100) == near({"accuracy": is_right.mean()})


FUNCTIONS = """
from sklearn.metrics import f1_score

def naive(y_true, y_pred):
    return (y_true == y_pred.argmax(-1)).mean()

def flat(y_true, y_proba):
    return {"micro": f1_score(y_true.ravel(), y_proba.argmax(-1).ravel(), average="micro"), "rows": y_true.size}

def knows_padding(y_true, y_pred):
    return ((y_true == y_pred.argmax(-1)) | (y_true == 0)).mean()

def by_sentence(y_true, y_pred):
    return (y_true == y_pred.argmax(-1)).mean(1).max()

def by_sentence_with_weights(y_true, y_pred, sample_weight):
    return (((y_true == y_pred.argmax(-1)) * sample_weight).sum(1) / sample_weight.sum(1)).mean()

def scaled(y_true, y_prob, by):
    return by * y_prob.mean() + y_true.max()
"""


def test_functions_never_count_padding(run):
    model = tagger()
    is_right = np.asarray(model(TOKENS)).argmax(-1) == TAGS
    names = ["naive", "flat", "knows_padding", "by_sentence_with_weights"]
    assert run(model, TOKENS, TAGS, [f"own.py:{name}" for name in names], source=FUNCTIONS) == near(
        {
            "naive": is_right[REAL].mean(),
            "micro": is_right[REAL].mean(),
            "rows": REAL.sum(),
            "knows_padding": (is_right | ~REAL).mean(),
            "by_sentence_with_weights": ((is_right * REAL).sum(1) / REAL.sum(1)).mean(),
        }
    )
    with pytest.raises(JobError, match="give it an argument `sample_weight`"):
        run(model, TOKENS, TAGS, ["own.py:by_sentence"])


def test_a_function_gets_probabilities_class_numbers_and_its_arguments(run):
    model = stack((4,), layers.Dense(1), loss=keras.losses.BinaryCrossentropy(from_logits=True))
    metrics = [{"name": "own.py:scaled", "by": 3, "as": "thrice"}]
    found = run(model, X, np.array(["no", "yes"])[BINARY], metrics, source=FUNCTIONS, classes=["no", "yes"])
    assert found == near({"thrice": 3 * expit(model(X)).mean() + 1})


@pytest.mark.parametrize("one_hot", [False, True])
def test_classes_may_lie_on_another_axis(run, one_hot):
    x, y = RANDOM.normal(size=(9, 3, 3, 3)).astype("float32"), RANDOM.integers(3, size=(9, 3, 3))
    given = np.eye(3)[y].transpose(0, 3, 1, 2) if one_hot else y
    kind = keras.losses.CategoricalCrossentropy if one_hot else keras.losses.SparseCategoricalCrossentropy
    if "axis" not in inspect.signature(kind).parameters:
        pytest.skip("this Keras's loss has no axis")
    p = softmax(x, 1).transpose(0, 2, 3, 1).reshape(-1, 3)
    entropy = sk.log_loss(y.ravel(), p)
    expected = {"cross_entropy": entropy, "dice": sk.f1_score(y.ravel(), p.argmax(1), average="macro")}
    by_loss = stack((3, 3, 3), layers.Identity(), loss=kind(from_logits=True, axis=1))
    # On TensorFlow, Keras's sparse loss runs only on the last axis.
    with_loss = expected | ({"loss": entropy} if one_hot else {})
    assert run(by_loss, x, given, list(with_loss)) == near(with_loss)
    assert run(stack((3, 3, 3), layers.Softmax(axis=1)), x, given, list(expected)) == near(expected)
    assert run(stack((3, 3, 3), layers.Identity()), x, given, list(expected), class_axis=1) == near(expected)


def test_the_class_axis_is_the_one_that_the_labels_lack(run):
    x, y = RANDOM.normal(size=(9, 3, 5, 6)).astype("float32"), RANDOM.integers(3, size=(9, 5, 6))
    assert run(stack((3, 5, 6), layers.Identity()), x, y, ["accuracy"]) == near({"accuracy": (x.argmax(1) == y).mean()})


@pytest.mark.parametrize("has_channel", [False, True])
def test_a_binary_mask_with_void_pixels(run, has_channel):
    x = RANDOM.normal(size=(9, 5, 6, 2)).astype("float32")
    y = np.where(RANDOM.random((9, 5, 6)) < 0.2, 255, x[..., 0] > 0)
    model = stack((5, 6, 2), layers.Dense(1, "sigmoid"), *[layers.Reshape((5, 6))] * (not has_channel))
    true, chosen = y[y != 255], np.asarray(model(x)).reshape(y.shape)[y != 255] > 0.5
    with pytest.raises(JobError, match="set ignore_label = 255"):
        run(model, x, y, ["dice"])
    overlap = sk.jaccard_score(true, chosen, average="macro")
    expected = {"dice": sk.f1_score(true, chosen), "mean_iou": overlap, "BinaryIoU": overlap}
    assert run(model, x, y, list(expected), ignore_label=255) == near(expected)


def test_a_keras_metric_may_name_the_ignored_label_itself(run):
    y, model = np.where(X[:, 3] > 1, 255, THREE), stack((4,), layers.Dense(3))
    each = sk.jaccard_score(y[y != 255], np.argmax(model(X), 1)[y != 255], average=None)
    metrics = [{"name": "IoU", "num_classes": 3, "target_class_ids": [0, 2], "ignore_class": 255}]
    assert run(model, X, y, metrics) == near({"IoU": each[[0, 2]].mean()})
    with pytest.raises(JobError, match=r'write { name = "MeanIoU", num_classes = … }'):
        run(model, X, y, ["MeanIoU"])


def test_an_ignored_label_is_left_out_of_the_loss_too(run):
    model = stack((8,), layers.Embedding(9, 4), layers.Dense(4), loss=keras.losses.CategoricalCrossentropy(True))
    entropy = sk.log_loss(TAGS[REAL], softmax(model(TOKENS), -1)[REAL], labels=range(4))
    for y, keys in (
        (np.where(REAL, TAGS, -100), {}),
        (TAGS, {"ignore_label": 0}),
        (np.eye(4)[TAGS], {"ignore_label": 0}),
    ):
        found = run(model, TOKENS, y, ["loss", "cross_entropy"], batch_size=90, **keys)
        assert found == near({"loss": entropy, "cross_entropy": entropy})


def test_minus_100_is_an_ordinary_value_in_a_regression(run):
    y = np.where(BINARY, -100.0, X[:, 1])
    model = stack((4,), layers.Dense(1), loss="mae")
    error = sk.mean_absolute_error(y, model(X))
    assert run(model, X, y, ["mae", "loss"]) == near({"mae": error, "loss": error})


@pytest.mark.parametrize(
    ("labels", "message", "classes"),
    [
        (THREE + 1, r"set classes = \[1, 2, 3\]", [1, 2, 3]),
        (np.array(["oak", "ash", "elm"])[THREE], "set `classes` to them in the trainer's order", ["oak", "ash", "elm"]),
        (np.array([b"10", b"2", b"7"])[THREE], "set `classes`", [10, 2, 7]),
    ],
)
def test_other_labels_than_0_1_2_need_classes(run, tmp_path, labels, message, classes):
    model = stack((4,), layers.Dense(3, "softmax"), loss="sparse_categorical_crossentropy")
    expected = {"accuracy": (np.argmax(model(X), 1) == THREE).mean(), "loss": model.evaluate(X, THREE, verbose=0)}
    for metric in expected:
        with pytest.raises(JobError, match=message):
            run(model, X, labels, [metric])
    (tmp_path / "classes.txt").write_text("\r\n".join(map(str, classes)) + "\r\n", "utf-8-sig")
    for given in (classes, "classes.txt"):
        assert run(model, X, labels, list(expected), classes=given) == near(expected)
    with pytest.raises(JobError, match="makes 2, but the model has 3"):
        run(model, X, labels, ["accuracy"], classes=classes[:2])
    with pytest.raises(JobError, match="is not among `classes`"):
        run(model, X, labels, ["accuracy"], classes=[*classes[:2], 99])


@pytest.mark.parametrize(("loss", "ending"), [("hinge", None), ("mse", "tanh"), ("mse", None)])
def test_signed_labels_part_at_0(run, loss, ending):
    y, model = 2 * BINARY - 1, stack((4,), layers.Dense(1, ending), loss=loss)
    expected = {"f1": sk.f1_score(y, np.sign(model(X))), "loss": model.evaluate(X, y, verbose=0)}
    assert run(model, X, y, list(expected), **{} if loss == "hinge" else {"classes": [-1, 1]}) == near(expected)


def test_a_regression_onto_0_and_1_parts_at_a_half(run):
    model = stack((4,), layers.Dense(1), loss="mse")
    assert run(model, X, BINARY, ["accuracy"]) == near(
        {"accuracy": sk.accuracy_score(BINARY, np.asarray(model(X)) > 0.5)}
    )


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_a_threshold_is_a_probability(run, columns):
    model = stack((4,), layers.Dense(columns))
    y, logits = MARKS if columns == 3 else BINARY, np.asarray(model(X))
    p = softmax(logits, 1)[:, 1] if columns == 2 else expit(logits)
    expected = {"recall": sk.recall_score(y, p > 0.8, average="macro" if columns == 3 else "binary")}
    expected["Precision"] = sk.precision_score(y.ravel(), p.ravel() > 0.8)
    assert run(model, X, y, list(expected), threshold=0.8) == near(expected)


def test_multi_label_metrics(run):
    model = stack((4,), layers.Dense(3), loss=keras.losses.BinaryCrossentropy(from_logits=True))
    p = expit(model(X))
    pairs = list(zip(MARKS.T, p.T > 0.5, strict=True))
    expected = {
        "exact_match": sk.accuracy_score(MARKS, p > 0.5),
        "mcc": np.mean([sk.matthews_corrcoef(*pair) for pair in pairs]),
        "balanced_accuracy": np.mean([sk.balanced_accuracy_score(*pair) for pair in pairs]),
        "BinaryAccuracy": ((p > 0.5) == MARKS).mean(),
        "BinaryCrossentropy": sk.log_loss(MARKS.ravel(), p.ravel()),
        "F1Score": sk.f1_score(MARKS, p > 0.5, average="macro"),
    }
    arguments = {"BinaryAccuracy": {"threshold": 0}, "BinaryCrossentropy": {"from_logits": True}}
    arguments["F1Score"] = {"average": "macro", "threshold": 0.5}
    assert run(model, X, MARKS, [{"name": name} | arguments.get(name, {}) for name in expected]) == near(expected)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_averages(run, task, average):
    model = stack((4,), layers.Dense(3, "softmax" if task == "multiclass" else "sigmoid"))
    p, marks = np.asarray(model(X)), np.eye(3, dtype=int)[THREE] if task == "multiclass" else MARKS
    chosen = np.eye(3, dtype=int)[p.argmax(1)] if task == "multiclass" else p > 0.5
    by_choice = {"precision": sk.precision_score, "f1": sk.f1_score, "mean_iou": sk.jaccard_score}
    expected = {name: function(marks, chosen, average=average) for name, function in by_choice.items()}
    expected["auc"] = sk.roc_auc_score(marks, p, average=average)
    expected["average_precision"] = sk.average_precision_score(marks, p, average=average)
    assert run(model, X, marks, [{"name": name, "average": average} for name in expected]) == near(expected)


def test_the_calibration_error_is_over_bins_of_confidence(run):
    p = np.array([[0.9, 0.1]] * 4 + [[0.4, 0.6]] * 6)
    y = np.array([0, 0, 0, 1, 1, 1, 1, 1, 1, 0])
    metrics = ["ece", {"name": "ece", "bins": 1, "as": "overall"}]
    expected = {"ece": 0.4 * (0.9 - 3 / 4) + 0.6 * (5 / 6 - 0.6), "overall": 0.8 - 0.72}
    assert run(stack((2,), layers.Identity()), p, y, metrics) == near(expected)


def test_labels_that_contradict_the_model_hold_the_job(run):
    model = stack((4,), layers.Dense(3, "softmax"))
    p = np.asarray(model(X))
    with pytest.raises(JobError, match='set `task` to "multilabel"'):
        run(model, X, MARKS, ["accuracy"])
    assert run(model, X, MARKS, ["accuracy"], task="multi-label") == near({"accuracy": ((p > 0.5) == MARKS).mean()})
    padded = np.eye(3)[THREE] * BINARY[:, None]
    with pytest.raises(JobError, match='set `task` to "multiclass" to leave those out'):
        run(model, X, padded, ["accuracy"])
    expected = {"accuracy": (p.argmax(1) == THREE)[BINARY == 1].mean()}
    assert run(model, X, padded, ["accuracy"], task="multiclass") == near(expected)


def test_sigmoids_with_one_hot_labels_still_pick_one_class(run):
    model = stack((4,), layers.Dense(3, "sigmoid"), loss="binary_crossentropy")
    assert run(model, X, np.eye(3)[THREE], ["accuracy"]) == near({"accuracy": (np.argmax(model(X), 1) == THREE).mean()})


def test_columns_that_may_be_positions_hold_only_an_average(run):
    x, y = RANDOM.normal(size=(90, 3, 2)).astype("float32"), MARKS
    model = stack((3, 2), layers.Dense(1, "sigmoid"), layers.Flatten())
    chosen = np.asarray(model(x)) > 0.5
    assert run(model, x, y, ["accuracy"]) == near({"accuracy": (chosen == y).mean()})
    with pytest.raises(JobError, match='set `task` to "binary"'):
        run(model, x, y, ["f1"])
    assert run(model, x, y, ["f1"], task="binary") == near({"f1": sk.f1_score(y.ravel(), chosen.ravel())})
    assert run(model, x, y, ["f1"], task="multilabel") == near({"f1": sk.f1_score(y, chosen, average="macro")})


ENDINGS = {
    "blend": lambda z: 0.7 * keras.ops.sigmoid(z) + 0.3 * keras.ops.sigmoid(2 * z),
    "complement": lambda z: 1 - keras.ops.sigmoid(-z),
    "clipped": lambda z: keras.ops.clip(z + 2.2, 0.01, 0.99),
    "hard": keras.ops.hard_sigmoid,
    "product": lambda z: keras.ops.sigmoid(z) * keras.ops.sigmoid(z + 1),
    "halved tanh": lambda z: (keras.ops.tanh(z) + 1) / 2,
    "gated": lambda z: keras.ops.sum(keras.ops.softmax(layers.Dense(2)(z)) * keras.ops.sigmoid(z), 1, True),
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_small_probabilities_are_not_taken_for_logits(run, ending):
    x = keras.Input((4,))
    small, low = keras.initializers.Constant(0.02), keras.initializers.Constant(-2)
    model = keras.Model(x, ending(layers.Dense(1, kernel_initializer=small, bias_initializer=low)(x)))
    expected = {"cross_entropy": sk.log_loss(BINARY, np.asarray(model(X))), "accuracy": 1 - BINARY.mean()}
    assert run(model, X, BINARY, list(expected), export=True) == near(expected)


def test_a_loss_that_contradicts_the_outputs_holds_the_job(run):
    model = stack((4,), layers.Dense(1), loss="binary_crossentropy")
    with pytest.raises(JobError, match="set `logits` to true or false"):
        run(model, X, BINARY, ["accuracy"])
    expected = {"accuracy": sk.accuracy_score(BINARY, np.asarray(model(X)) > 0)}
    assert run(model, X, BINARY, ["accuracy"], logits=True) == near(expected)


def test_what_comes_after_the_evidence_must_bear_it_out(run, monkeypatch):
    monkeypatch.setattr(dataset, "_EVIDENCE_BYTES", 1)
    logits, model = np.append(np.linspace(0.05, 0.95, 32), 7)[:, None], stack((1,), layers.Identity())
    with pytest.raises(EvaluationError, match="set logits = true"):
        run(model, logits, np.ones(33), ["accuracy"])
    assert run(model, logits, np.ones(33), ["accuracy"], logits=True, predictions=True) == {"accuracy": 1}
    assert np.load(run.last.artifact("predictions")) == near(logits)


def test_predictions_are_whole_when_a_late_batch_shows_logits(run):
    logits = np.append(np.linspace(0.05, 0.95, 64), 7)[:, None]
    assert run(stack((1,), layers.Identity()), logits, np.ones(65), ["accuracy"], predictions=True) == {"accuracy": 1}
    assert np.load(run.last.artifact("predictions")) == near(logits)


def two_heads(as_dict):
    x = keras.Input((4,))
    heads = {"price": layers.Dense(1, name="price")(x), "kind": layers.Dense(3, name="kind")(x)}
    model = keras.Model(x, heads if as_dict else list(heads.values()))
    losses = {"price": "mse", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
    model.compile(
        "sgd", losses if as_dict else list(losses.values()), loss_weights={"price": 1, "kind": 3} if as_dict else [1, 3]
    )
    price, kind = (np.asarray(keras.Model(x, head)(X)) for head in heads.values())
    return model, price, softmax(kind, 1)


@pytest.mark.parametrize("as_dict", [False, True])
def test_each_head_has_its_own_labels_task_and_loss(run, as_dict):
    model, price, kind = two_heads(as_dict)
    labels, keys = {"kind": THREE + 1, "price": X[:, 1]}, {"classes": {"kind": [1, 2, 3]}}
    error, entropy = sk.mean_squared_error(X[:, 1], price), sk.log_loss(THREE, kind)
    expected = {"price/mse": error, "price/loss": error, "kind/cross_entropy": entropy, "kind/loss": entropy}
    metrics = {"price": ["mse", "loss"], "kind": ["cross_entropy", "loss"]}
    assert run(model, X, labels, metrics, predictions=True, **keys) == near(expected)
    assert np.load(run.last.artifact("price/predictions")) == near(price)
    assert run(model, X, labels | {"kind": THREE}, ["loss"]) == near({"loss": error + 3 * entropy})
    renamed = {"a": THREE, "b": X[:, 1]}
    found = run(model, X, renamed, {"price": "mse", "kind": "cross_entropy"}, label={"kind": "a", "price": "b"})
    assert found == near({"price/mse": error, "kind/cross_entropy": entropy})
    with pytest.raises(JobError, match="has labels for kind, but none for the output 'price'"):
        run(model, X, {"kind": THREE}, ["mse"], output="price")


def test_the_heads_of_an_export(run):
    model, price, kind = two_heads(as_dict=True)
    found = run(model, X, {"kind": THREE, "price": X[:, 1]}, {"price": ["mae"], "kind": ["brier"]}, export=True)
    brier = np.square(kind - np.eye(3)[THREE]).sum(1).mean()
    assert found == near({"price/mae": sk.mean_absolute_error(X[:, 1], price), "kind/brier": brier})


def test_outputs_that_share_a_name_go_by_position(run):
    inner, outer = keras.Input((4,)), keras.Input((4,))
    model = keras.Model(outer, keras.Model(inner, [inner * 2, inner * 3])(layers.Rescaling(1.0)(outer)))
    with pytest.raises(EvaluationError, match="set `output` to one of: 0, 1"):
        run(model, X, 2 * X, ["mae"])
    assert run(model, X, 2 * X, ["mae"], output="0") == {"mae": 0}


def test_ctc_finds_its_blank(run):
    frames, y = np.eye(5)[np.tile([1, 1, 0, 4, 0, 0, 3, 3, 0, 0], (9, 1))], np.tile([1, 4, 3, 0, 0], (9, 1))
    expected = {"label_error_rate": 0, "exact_match": 1}
    assert run(stack((10, 5), layers.Rescaling(20), loss="ctc"), frames, y, list(expected)) == expected
    assert run(stack((10, 5), layers.Rescaling(20), loss="ctc"), frames, y, ["wer"]) == {"wer": 0}
    with pytest.raises(JobError, match="set blank = 0"):
        run(stack((10, 5), layers.Rescaling(20)), frames, y, list(expected))
    assert run(stack((10, 5), layers.Rescaling(20)), frames, y, list(expected), blank=0) == expected


def test_text_metrics_leave_out_masked_positions(run):
    model = tagger()
    chosen = np.asarray(model(TOKENS)).argmax(-1)
    assert run(model, TOKENS, np.where(REAL, chosen, 3 - chosen), ["wer", "rouge1"]) == {"wer": 0, "rouge1": 1}


@pytest.mark.parametrize(
    ("reference", "hypothesis", "overlap"),
    [("Привет, большой мир", "привет мир", 0.8), ("我爱北京", "我爱上海", 0.5), ("नमस्ते दुनिया", "नमस्ते", 2 / 3)],
)
def test_rouge_reads_every_script(tmp_path, reference, hypothesis, overlap):
    stack((1,), layers.Identity(), dtype="string").save(tmp_path / "m.keras")
    for given, expected in ((reference, 1), (hypothesis, overlap)):
        arrays = {"x": np.array([given]), "y": np.array([reference])}
        assert Scorer(tmp_path, arrays=arrays, metrics=["rouge1"])("m.keras") == near({"rouge1": expected})


def test_a_trial_sets_keras_figures_beside_ours(run, tmp_path):
    model = stack((4,), layers.Dense(1))
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True), metrics=["accuracy", "mae"])
    run(model, X, BINARY, ["loss", "accuracy", "mae", "f1"], batch_size=90)
    run.last(next(tmp_path.glob("*.keras")), trial=True)
    theirs = model.evaluate(X, BINARY, verbose=0, return_dict=True)
    opinions = run.last.result.second_opinions
    assert {each.metric: each.value for each in opinions} == near(theirs)
    explanations = [each.explanation for each in opinions]
    assert explanations == [None, "Keras's metric takes these logits for probabilities", None]


def test_two_outputs_for_one_target_are_no_classes(run):
    model = stack((4,), layers.Dense(2))
    assert run(model, X, np.arange(90) % 7 - 103, ["mean"]) == near({"mean": np.mean(model(X))})


def test_a_class_axis_that_an_untrained_checkpoint_hid_fails_the_later_ones(tmp_path):
    model = stack((4, 3), layers.Dense(4), layers.Softmax(axis=1))
    model.save(tmp_path / "trained.keras")
    model.set_weights([np.zeros((3, 4)), np.zeros(4)])
    model.save(tmp_path / "blank.keras")
    score = Scorer(
        tmp_path,
        arrays={"x": RANDOM.normal(size=(9, 4, 3)), "y": RANDOM.integers(4, size=(9, 4))},
        metrics=["accuracy"],
    )
    score("blank.keras")
    with pytest.raises(EvaluationError, match="set `class_axis`"):
        score("trained.keras")


def test_an_export_that_masks_another_value_than_0_is_held_too(run):
    x = np.where(REAL[..., None], RANDOM.normal(size=(90, 8, 3)), -1).astype("float32")
    with pytest.raises(JobError, match="set `ignore_label`"):
        run(stack((8, 3), layers.Masking(-1.0), layers.Dense(4)), x, TAGS, ["accuracy"], export=True)


def test_a_mask_that_a_layer_drops_holds_the_job_until_it_says_whether_padding_counts(run):
    model = stack((8,), layers.Embedding(9, 4, mask_zero=True), layers.Conv1D(4, 1), dtype="int32")
    is_right = np.argmax(model(TOKENS), -1) == TAGS
    with pytest.raises(JobError, match=r"drops the mask.*set `ignore_label`"):
        run(model, TOKENS, TAGS, ["accuracy"])
    assert run(model, TOKENS, TAGS, ["accuracy"], ignore_label=0) == near({"accuracy": is_right[REAL].mean()})
    assert run(model, TOKENS, TAGS, ["accuracy"], ignore_label=-100) == near({"accuracy": is_right.mean()})


@pytest.mark.parametrize(("least", "slope"), [(0.02, 0.25), (-0.1, 1.2)])
def test_an_export_whose_linear_scores_fit_the_labels_is_not_taken_for_logits(run, least, slope):
    x = RANDOM.random((1000, 1), "float32")
    y = (RANDOM.random(1000) < least + slope * x[:, 0]).astype(int)
    model = stack((1,), layers.Dense(1))
    model.set_weights([np.array([[slope]]), np.array([least])])
    with pytest.raises(JobError, match="set `logits`"):
        run(model, x, y, ["accuracy"], export=True)
    expected = sk.accuracy_score(y, least + slope * x[:, 0] > 0.5)
    assert run(model, x, y, ["accuracy"], export=True, logits=False) == near({"accuracy": expected})


def test_soft_labels_for_one_output(run):
    model, y = stack((4,), layers.Dense(1, "sigmoid"), loss="binary_crossentropy"), RANDOM.random(90)
    assert run(model, X, y, ["cross_entropy"]) == near({"cross_entropy": model.evaluate(X, y, verbose=0)})


@pytest.mark.parametrize("classes", [[1, 2, 3], {"kind": [1, 2, 3]}])
def test_the_total_loss_of_heads_takes_classes(run, classes):
    model, price, kind = two_heads(as_dict=False)
    total = sk.mean_squared_error(X[:, 1], price) + 3 * sk.log_loss(THREE, kind)
    assert run(model, X, {"kind": THREE + 1, "price": X[:, 1]}, ["loss"], classes=classes) == near({"loss": total})


def test_a_function_of_ranks_is_not_said_to_have_been_wrong(run):
    source = "from sklearn.metrics import roc_auc_score\ndef area(y, y_prob): return roc_auc_score(y, y_prob)"
    for loss in ("mse", None):
        model = stack((4,), layers.Dense(1), loss=loss)
        assert run(model, X, BINARY, ["own.py:area"], source=source) == near(
            {"area": sk.roc_auc_score(BINARY, model(X))}
        )


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_a_second_opinion_on_a_model_with_a_list_of_inputs(tmp_path, package):
    inputs = [package.Input((2,), name=name) for name in "ab"]
    model = package.Model(inputs, package.layers.Dense(3, "softmax")(package.layers.Concatenate()(inputs)))
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save(str(tmp_path / "m.h5"))
    score = Scorer(tmp_path, arrays={"a": X[:, :2], "b": X[:, 2:], "y": THREE}, metrics=["loss", "accuracy"])
    score("m.h5", trial=True)
    loss, accuracy = score.result.second_opinions
    assert loss.explanation is None
    assert accuracy.explanation is None if package is keras else "one-hot" in accuracy.explanation
