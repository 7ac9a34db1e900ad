import json
import shutil

import keras
import numpy as np
import pytest
from scipy.stats import ttest_rel

from orchestrator.backends.keras import averaging
from orchestrator.backends.shared.averaging import RunningMean, Tensor
from orchestrator.checkpoints.copies.copying import snapshot
from orchestrator.core.errors import EvaluationError
from tests.support import cases

X = np.random.default_rng(0).normal(size=(80, 4)).astype("float32")
Y = (X[:, 0] + np.random.default_rng(1).normal(size=80) > 0).astype(int)


def build(dtype=None):
    layers = [keras.layers.Dense(8, dtype=dtype), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2, "softmax")])


def losses_of(model):
    return keras.losses.sparse_categorical_crossentropy(Y, model(X)).numpy()


@pytest.mark.slow
def test_the_average_is_numpys_mean_scored_as_keras_does_and_set_beside_the_best(project):
    np.savez(project.root / "valid.npz", x=X, y=Y)
    np.savez(project.root / "test.npz", x=X[:30], y=Y[:30])
    project.config('[jobs.j]\nwatch = "run"\ndata = "valid.npz"\nmetrics = ["loss", "f1"]')
    model = build()
    model.compile(keras.optimizers.Adam(0.2), "sparse_categorical_crossentropy")
    saving = keras.callbacks.ModelCheckpoint(project.root / "run/{epoch}.keras")
    model.fit(X, Y, epochs=5, callbacks=[saving], verbose=0)
    shutil.copy(project.root / "run/5.keras", project.root / "run/final.keras")
    project.once()
    saved = [keras.models.load_model(project.root / f"run/{epoch}.keras") for epoch in range(1, 6)]
    by_loss = sorted(saved, key=lambda each: losses_of(each).mean())

    def require_mean_of(models, *options):
        done = project.run("average", "run", "-o", "mean", "--test", "test.npz", *options)
        card = json.loads((project.root / "mean/card.json").read_text())
        average = keras.models.load_model(project.root / "mean" / card["checkpoint"])
        for found, *members in zip(average.get_weights(), *(each.get_weights() for each in models), strict=True):
            np.testing.assert_allclose(found, np.mean(members, 0), rtol=1e-5, atol=1e-7)
        assert card["scores"]["loss"]["value"] == pytest.approx(average.evaluate(X, Y, verbose=0), rel=1e-5)
        assert card["test"]["scores"]["loss"]["value"] == pytest.approx(losses_of(average)[:30].mean(), rel=1e-5)
        best = card["average"]["best"]
        paired = ttest_rel(losses_of(average), losses_of(by_loss[0])).confidence_interval()
        assert (best["low"], best["high"]) == pytest.approx(paired, abs=1e-5)
        return done

    require_mean_of(by_loss[:3])
    assert "has scored 1 other checkpoint" in require_mean_of(saved[-2:], "--last", 2).stderr
    assert project.rows("SELECT DISTINCT step, evaluation_id, substr(checkpoint, 1, 10) FROM test_results") == [
        (None, None, "average of")
    ]

    earlier = (project.root / "mean/average.keras").read_bytes()
    shutil.rmtree(project.root / "run")
    assert "`best.keep`" in project.run("average", "run", "-o", "mean", status=1).stderr
    assert (project.root / "mean/average.keras").read_bytes() == earlier
    assert sorted(path.name for path in (project.root / "mean").iterdir()) == ["average.keras", "card.json"]


@pytest.mark.parametrize(("suffix", "dtype"), [(".weights.h5", None), (".h5", None), (".keras", "bfloat16")])
def test_each_keras_file_is_averaged_in_its_own_form(tmp_path, suffix, dtype):
    models = [first := build(dtype), keras.models.clone_model(first)]
    for name, model in zip("ab", models, strict=True):
        (model.save_weights if suffix == ".weights.h5" else model.save)(tmp_path / f"{name}{suffix}")
    with snapshot(tmp_path / f"a{suffix}") as (first, _, _), snapshot(tmp_path / f"b{suffix}") as (second, _, _):
        averaging.average(first, [second])
        (average := build(dtype)).load_weights(first.path)
    for found, a, b in zip(average.get_weights(), *(model.get_weights() for model in models), strict=True):
        expected = np.mean([a.astype("float32"), b.astype("float32")], 0)
        np.testing.assert_allclose(found.astype("float32"), expected, rtol=1e-2 if dtype else 1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "first", "second", "reason"),
    [
        ("kernel", np.int8([1, 2, 3]), np.int8([1, 2, 4]), "quantised"),
        ("kernel", np.ones(3), np.ones(4), "different architectures"),
        ("kernel", np.ones(3), np.array([1, np.nan, 2]), "NaN"),
        ("kernel", np.ones(3), np.ones(3), "no weights were found that differ"),
        ("fc.weight_mask", np.ones(3), np.zeros(3), "a mask"),
        ("q.lora_B.default.weight", np.ones(3), np.zeros(3), "mean of factors"),
    ],
)
def test_what_has_no_mean_is_refused(name, first, second, reason):
    mean = RunningMean([Tensor(name, first)])
    with pytest.raises(EvaluationError, match=reason):
        mean.add([Tensor(name, second)])
        mean.changed()


def test_counters_and_equal_infinities_stay_as_they_are():
    def tensors(n):
        return [Tensor("count", np.array(n)), Tensor("w", np.array([-np.inf, 0.1, n], "float16"))]

    mean = RunningMean(tensors(3))
    mean.add(tensors(4))
    assert {name: each.tolist() for name, each in mean.changed().items()} == {"w": [-np.inf, np.float16(0.1), 3.5]}


@pytest.mark.slow
def test_pytorch_lightning_and_transformers_read_their_averages_and_an_adapter_is_refused(project):
    cases.bring(project, "to_average.py")
    cases.python(project, "trainer.py")
    keys = {
        "torch": {"model": "trainer.py:build", "data": "numbers.npz"},
        "lightning": {"model": "trainer.py:Lit", "data": "numbers.npz"},
        "transformers": {"data": "tokens.npz"},
        "adapter": {"data": "tokens.npz", "base_model": "base"},
    }
    tables = (
        cases.table(name, {"watch": f"runs/{name}", "metrics": ["cross_entropy"]} | each) for name, each in keys.items()
    )
    project.config("".join(tables))
    project.once()
    for name in ("torch", "lightning", "transformers"):
        project.run("average", f"runs/{name}", "-o", name)
    cases.python(project, "trainer.py", "check")
    assert "mean of factors" in project.run("average", "runs/adapter", "-o", "no", status=1).stderr
    assert not (project.root / "no").exists()
