"""Classes, confusions and slices, against scikit-learn on the same subsets."""

import keras
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

from orchestrator.analysis.examples import unpack, unpack_column
from orchestrator.core.errors import OrchestratorError
from tests.support.inprocess import Scorer

RANDOM = np.random.default_rng(0)
COUNT = 300
PLAN = RANDOM.choice(["free", "pro", "<b>"], COUNT, p=[0.6, 0.35, 0.05])
WEIGHT = RANDOM.choice([0, 0.5, 1, 3], COUNT)


def save(folder, layers, shape, loss):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), *layers])
    model.compile("sgd", loss)
    model.save(folder / "m.keras")
    return model


def sliced(score):
    return {(each.slice, each.metric): each for each in score.result.records["default"].slices}


def check_slices(score, references, weights):
    """Each reference takes the rows of a slice."""
    found = sliced(score)
    assert len(found) == 3 * len(references)
    for plan in set(PLAN):
        for metric, reference in references.items():
            assert found[f"plan={plan}", metric].value == pytest.approx(reference(plan == PLAN), rel=1e-4), metric
            assert found[f"plan={plan}", metric].examples == np.count_nonzero(weights[plan == PLAN])


@pytest.mark.parametrize("is_tagger", [False, True])
@pytest.mark.parametrize("weights", [np.ones(COUNT), WEIGHT], ids=["even", "weighted"])
def test_classes_confusions_and_slices(tmp_path, is_tagger, weights):
    if is_tagger:
        x = RANDOM.integers(1, 20, (COUNT, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (COUNT, 1)))
        layers, counts = [keras.layers.Embedding(20, 4, mask_zero=True), keras.layers.Dense(4)], x > 0
    else:
        x, layers, counts = RANDOM.normal(size=(COUNT, 6)), [keras.layers.Dense(4)], np.ones(COUNT, bool)
    model = save(tmp_path, layers, (6,), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    chances, y = softmax(model.predict(x, verbose=0).astype(float), -1), RANDOM.integers(4, size=counts.shape)
    spread = (weights * counts.T).T

    def on(function, of=None, **options):
        def reference(rows):
            used = (rows * (spread > 0).T).T
            return function(
                y[used], chances.argmax(-1)[used] if of is None else of[used], sample_weight=spread[used], **options
            )

        return reference

    references = {
        "accuracy": on(sk.accuracy_score),
        "f1": on(sk.f1_score, average="macro"),
        "mcc": on(sk.matthews_corrcoef),
        "cross_entropy": on(sk.log_loss, chances, labels=range(4)),
        "perplexity": lambda rows: np.exp(on(sk.log_loss, chances, labels=range(4))(rows)),
        "kappa": on(sk.cohen_kappa_score),
    }
    source = "from sklearn.metrics import cohen_kappa_score as k\n"
    source += (
        "def kappa(y, s, sample_weight): return k(y.ravel(), s.argmax(-1).ravel(), sample_weight=sample_weight.ravel())"
    )
    arrays, metrics = {"x": x, "y": y, "plan": PLAN, "weight": weights}, [*list(references)[:-1], "own.py:kappa"]
    score = Scorer(tmp_path, arrays=arrays, source=source, metrics=metrics, slices=["plan"], batch_size=64)
    score("m.keras")
    check_slices(score, references, weights)
    record, every, matrix = score.result.records["default"], np.ones(COUNT, bool), np.zeros((4, 4))
    for label, predicted, amount in record.confusion:
        matrix[label, predicted] = amount
    assert matrix == pytest.approx(on(sk.confusion_matrix)(every))
    assert [each[1:] for each in record.classes] == list(
        zip(matrix.sum(1), matrix.sum(0), matrix.diagonal(), strict=True)
    )
    if not is_tagger:
        answers = unpack(record.answers)
        assert answers["confidence"] == pytest.approx(chances.max(1), rel=1e-5)
        assert answers["loss"] == pytest.approx(-np.log(chances[np.arange(COUNT), y]), rel=1e-4)
        assert len(record.answers) < 9 * COUNT + 500


@pytest.mark.parametrize("task", ["binary", "multilabel", "regression"])
def test_slices_of_the_other_tasks(tmp_path, task):
    width, x = 1 if task == "binary" else 3, RANDOM.normal(size=(COUNT, 5))
    activation, loss = (None, "mse") if task == "regression" else ("sigmoid", "binary_crossentropy")
    outputs = save(tmp_path, [keras.layers.Dense(width, activation)], (5,), loss).predict(x, verbose=0).squeeze()
    y = RANDOM.normal(size=outputs.shape) if task == "regression" else RANDOM.integers(2, size=outputs.shape)

    def on(function, of, **options):
        return lambda rows: function(y[rows], of[rows], sample_weight=WEIGHT[rows], **options)

    references = {"r2": on(sk.r2_score, outputs), "rmse": lambda rows: on(sk.mean_squared_error, outputs)(rows) ** 0.5}
    if task != "regression":
        references = {
            "f1": on(sk.f1_score, outputs > 0.5, average="binary" if task == "binary" else "macro"),
            "auc": on(sk.roc_auc_score, outputs),
            "average_precision": on(sk.average_precision_score, outputs),
        }
    score = Scorer(
        tmp_path, arrays={"x": x, "y": y, "plan": PLAN, "weight": WEIGHT}, metrics=list(references), slices="plan"
    )
    score("m.keras")
    check_slices(score, references, WEIGHT)
    if task == "multilabel":
        recalls = [right / true for _, true, _, right in score.result.records["default"].classes]
        assert recalls == pytest.approx(on(sk.recall_score, outputs > 0.5, average=None)(slice(None)))


@pytest.mark.parametrize("form", ["data.csv", "data.parquet", "own.py:frame", "own.py:batches"])
@pytest.mark.parametrize("inputs", [["a", "b"], ["a", "age", "b"]], ids=["age only describes", "age is an input too"])
def test_a_slice_of_numbers_is_an_input_unless_features_leaves_it_out(tmp_path, form, inputs):
    table = pd.DataFrame(
        {"row": np.arange(COUNT) + 7, "a": RANDOM.random(COUNT), "age": RANDOM.integers(3, size=COUNT)}
    )
    table = table.assign(plan=PLAN, b=RANDOM.random(COUNT), y=RANDOM.random(COUNT))
    table.to_csv(tmp_path / "data.csv", index=False), table.to_parquet(tmp_path / "data.parquet")
    model = save(tmp_path, [keras.layers.Dense(1)], (len(inputs),), "mse")
    errors = np.abs(model.predict(table[inputs].to_numpy(), verbose=0)[:, 0] - table["y"])
    source = f"""
        import pandas as pd
        table = pd.read_parquet({str(tmp_path / "data.parquet")!r})
        def frame(): return table.drop(columns="y"), table["y"]
        def batches():
            for part in (table[100:], table[:100]):
                yield {{"x": part[{inputs}].to_numpy(), **part[["y", "row", "plan", "age"]]}}
    """
    keys = {"data": form, "source": source, "metrics": ["mae"], "id": "row", "slices": ["plan", "age"]}
    if "age" not in inputs and form != "own.py:batches":
        with pytest.raises(OrchestratorError, match="list the model's columns in `features`"):
            Scorer(tmp_path, **keys)("m.keras")
        keys["features"] = inputs
    score = Scorer(tmp_path, **keys)
    assert score("m.keras")["mae"] == pytest.approx(errors.mean(), rel=1e-5)
    assert sliced(score)["age=2", "mae"].value == pytest.approx(errors[table["age"] == 2].mean(), rel=1e-5)
    assert sorted(unpack_column(score.result.records["default"].columns["row"])) == list(table["row"])


def test_a_column_that_is_not_there_is_named_with_those_that_are(tmp_path):
    save(tmp_path, [keras.layers.Dense(1)], (2,), "mse")
    score = Scorer(
        tmp_path, arrays={"x": np.ones((COUNT, 2)), "y": WEIGHT, "plan": PLAN}, metrics=["mae"], group="plans"
    )
    with pytest.raises(OrchestratorError, match=r"`group` names 'plans'.*did you mean 'plan'"):
        score("m.keras")
