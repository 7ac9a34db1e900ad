import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.loading import parse_job
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.evaluation.data import Datasets
from orchestrator.evaluation.data.source import ModelNeeds
from tests.support.inprocess import Scorer
from tests.support.models import X, Y, save_identity

CSV = "width,Petal Length,y\n1.5,2000.25,0\n-3,4.5,1\n5.25,6,2\n"
FEATURES, LABELS = [[1.5, 2000.25], [-3, 4.5], [5.25, 6]], [0, 1, 2]


def batches_of(job, folder):
    datasets = Datasets(job, folder)
    datasets.fit(ModelNeeds())
    return datasets.first.batches()


def read(folder, data, **keys):
    job = parse_job({"watch": ".", "data": data, "metrics": ["mae"], "batch_size": 2} | keys, "test")
    batches = list(batches_of(job, folder))
    return np.concatenate([batch.x for batch in batches]).tolist(), [y for batch in batches for y in batch.y.tolist()]


def read_csv(folder, content, label="y", **keys):
    (folder / "d.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder, "d.csv", label=label, **keys)


@pytest.mark.parametrize("label", ["y", 2])
@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace(",y", ", Y ").replace(",4", ", 4"),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
        CSV.replace("2000.25", '"2,000.25"'),
        CSV.replace("\n", "\n\n,,\n"),
        CSV.replace("\n", ",\n"),
        "Validation set, exported 2024\n\n" + CSV,
        "Measurements,,\n" + CSV,
        "sep=;\n" + CSV.replace(",", ";"),
        "# " + CSV,
    ],
    ids=range(15),
)
def test_csv_as_people_save_it_means_the_same(tmp_path, content, label):
    assert read_csv(tmp_path, content, label) == (FEATURES, LABELS)


def test_csv_without_a_header_with_an_index_or_with_chosen_columns(tmp_path):
    assert read_csv(tmp_path, CSV.partition("\n")[2], -1) == (FEATURES, LABELS)
    assert read_csv(tmp_path, ",a,b,y\n0,1.5,2000.25,0\n1,-3,4.5,1\n2,5.25,6,2\n") == (FEATURES, LABELS)
    assert read_csv(tmp_path, CSV, features=["petal_length"]) == ([[2000.25], [4.5], [6]], LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("4.5", "4.5cm"), "line 3: column 'Petal Length' has '4.5cm'"),
        (CSV.replace("4.5,1", "4.5,"), "line 3: column 'y' has no value"),
        (CSV.replace("4.5", "4,5"), "line 3 has 4 cells"),
        (CSV + "7,8\n", "line 5 has 2 cells"),
        ("x;y\n1,234;0\n2,500;1\n", "line 2: the comma in '1,234' could mark decimals or thousands"),
        ("x;y\n1,5;0\n2.5;1\n", "line 2 has '1,5' but line 3 has '2.5'"),
        (CSV.replace(",y", ",z"), "its columns are width, Petal Length, z"),
        ("x,y\n", "no examples"),
        ("", "empty"),
        (b"\x80\x04pickle", "pickles are never loaded"),
    ],
    ids=range(10),
)
def test_doubtful_csv_names_the_cause_and_the_line(tmp_path, content, message):
    with pytest.raises(JobError, match=rf"d\.csv: .*{message}"):
        read_csv(tmp_path, content)


@pytest.mark.parametrize("cache", [0, "1MB"])
def test_numpy_files_in_every_storage(tmp_path, cache):
    np.savez(tmp_path / "plain.npz", x=X, y=Y, ids=np.array([None]))
    np.savez_compressed(tmp_path / "packed.npz", X=np.asfortranarray(X), Y=Y.astype(">i4"))
    np.save(tmp_path / "table.npy", np.column_stack([Y, X]))
    for name, keys in (("plain.npz", {}), ("packed.npz", {}), ("table.npy", {"label": 0})):
        assert read(tmp_path, name, cache=cache, **keys) == (X.tolist(), Y.tolist())
    rows = sorted(np.random.RandomState(0).permutation(len(Y))[:5])
    assert read(tmp_path, "plain.npz", cache=cache, max_examples=5)[1] == Y[rows].tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:-1]}, "x has 29, y has 28"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": X.astype(object), "y": Y}, "pickles are never loaded"),
        ({"x": X, "y": Y * np.nan}, "label is NaN"),
        ({"x": X, "y": Y, "weight": -np.ones(29)}, "none below 0"),
        ({"images": X, "labels": Y}, "name them x and y"),
    ],
)
def test_bad_arrays_are_errors(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(JobError, match=message):
        read(tmp_path, "d.npz")


def test_data_is_never_reshaped_to_fit(tmp_path):
    save_identity(tmp_path / "m.keras", (2, 2))
    with pytest.raises(EvaluationError, match=r"shape \(4,\), but the model's input"):
        Scorer(tmp_path, arrays={"x": X}, metrics=["mean"])("m.keras")


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_tfrecord_shards(tmp_path, compression):
    for shard, rows in enumerate((range(10), range(10, 29))):
        with tf.io.TFRecordWriter(str(tmp_path / f"valid-{shard}"), compression) as writer:
            for row in rows:
                features = {"pixels": {"float_list": {"value": X[row]}}, "label": {"int64_list": {"value": [Y[row]]}}}
                writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    assert read(tmp_path, "valid-*", features={"pixels": "float32[4]", "label": "int64"}) == (X.tolist(), Y.tolist())
    with pytest.raises(JobError, match="differ from `features`"):
        read(tmp_path, "valid-*", features={"pixels": "float32[5]", "label": "int64"})


@pytest.mark.parametrize("cache", [0, "1MB"])
def test_functions_and_named_sets_give_the_same_examples_each_time(tmp_path, cache):
    source = """
        x = np.arange(29.0)[:, None]
        def arrays(): return x, x + 1, np.ones(29)
        def batched(): return tf.data.Dataset.from_tensor_slices((x, x + 2)).shuffle(29).batch(10)
        def generated(): return ((x[i : i + 5], x[i : i + 5] + 3) for i in range(0, 29, 5))
        def endless(): return batched().repeat()
    """
    save_identity(tmp_path / "m.keras", (1,))
    data = {name: f"own.py:{name}" for name in ("arrays", "batched", "generated")}
    score = Scorer(tmp_path, source=source, data=data, metrics=["mae"], predictions=True, cache=cache)
    orders = []
    for _ in range(2):
        assert score("m.keras") == {"arrays/mae": 1, "batched/mae": 2, "generated/mae": 3}
        assert np.load(score.artifact("generated/predictions")).ravel().tolist() == list(range(29))
        orders.append(np.load(score.artifact("batched/predictions")).tolist())
    assert orders[0] == orders[1]
    with pytest.raises(JobError, match="repeats without end"):
        Scorer(tmp_path, data="own.py:endless", metrics=["mae"])
