"""Real trainers and TensorFlow workers, through the command."""

import json
import shutil
import sys

import keras
import numpy as np
import pytest

import orchestrator
from tests.support.models import BUILDER, X, Y, classifier, save_graph, save_identity
from tests.support.project import wait_for

pytestmark = pytest.mark.slow
MODEL = "import keras\n" + BUILDER
JOB = '[jobs.valid]\nwatch = "run"\ndata = "valid.npz"\nmetrics = ["loss"]\ninterval = 0\n'
TRAINING = """
import json, time, keras, numpy as np, tensorflow as tf
from model import build
data, model = np.load("valid.npz"), build()
"""


@pytest.fixture
def project(project):
    project.write("model.py", MODEL)
    np.savez(project.root / "valid.npz", x=X, y=Y)
    (project.root / "run").mkdir()
    return project


def test_a_trainer_that_outruns_evaluation_and_keeps_two_loses_nothing(project):
    project.write("slow.py", "import time\ndef slow(y_true, y_pred):\n    time.sleep(0.65)\n    return 0")
    project.config(JOB.replace('"loss"', '"loss", "slow.py:slow"') + 'model = "model.py:build"')
    trainer = """
manager, measured = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "run", max_to_keep=2), {}
for save in range(1, 31):
    for _ in range(2):
        model.train_on_batch(data["x"], data["y"])
    measured[2 * save] = model.test_on_batch(data["x"], data["y"], return_dict=True)["loss"]
    manager.save()
    time.sleep(0.3)
json.dump(measured, open("measured.json", "w"), default=float)
"""
    project.start()
    assert project.spawn(sys.executable, "-c", TRAINING + trainer).wait(200) == 0
    project.await_count(30)
    project.run("stop")
    assert project.processes() == []
    measured = {int(step): loss for step, loss in json.loads((project.root / "measured.json").read_text()).items()}
    assert dict(project.rows("SELECT step, value FROM results WHERE metric = 'loss'")) == pytest.approx(
        measured, rel=1e-5
    )
    project.once()
    assert project.rows("SELECT state, step_source, attempts FROM evaluations") == [("done", "stored", 1)] * 30


def test_misfits_fail_among_good_checkpoints_and_the_best_reproduce_their_scores(project):
    project.config(JOB + 'model = "model.py:build"\nstep = "name"\nbest = { metric = "loss", keep = 2 }')
    changes = [{}, {"name": "renamed"}, {}, {"width": 9}, {"normalise": False}, {}]
    for step, change in enumerate(changes):
        classifier(step, **change).save_weights(project.root / f"run/ckpt-{step}.weights.h5")
    project.once(status=1)
    assert project.rows("SELECT state, attempts FROM evaluations ORDER BY step") == [
        ("failed" if c else "done", 1) for c in changes
    ]
    reasons = project.column("SELECT reason FROM evaluations WHERE state = 'failed' ORDER BY step")
    assert all(
        part in reason for part, reason in zip(("'renamed'", "(4, 9)", "batch_normalization"), reasons, strict=True)
    )
    shutil.rmtree(project.root / "run")
    model, best = classifier(), project.rows("SELECT path, value FROM best ORDER BY rank")
    assert [value for _, value in best] == project.column("SELECT value FROM results ORDER BY value LIMIT 2")
    for path, value in (*best, (project.state / "best/run/valid/best.weights.h5", best[0][1])):
        model.load_weights(path)
        assert model.evaluate(X, Y, verbose=0) == pytest.approx(value, rel=1e-5)


def test_overwriting_never_fails_and_the_callback_stops_the_run(project):
    project.config(
        JOB + 'model = "model.py:build"\nbest = { metric = "loss" }\nearly_stop = { patience = 3, min_delta = 100 }'
    )
    stale = {"run": "run", "job": "valid", "directory": "run", "saved_at": 0, "reason": "stale"}
    stale |= {"event": "early_stop", "evaluation_id": 1}
    project.write(".orchestrator/signals/run/valid.json", json.dumps(stale))
    trainer = """
from orchestrator.callbacks import EarlyStop
stop, saving = EarlyStop("run"), keras.callbacks.ModelCheckpoint("run/last.weights.h5", save_weights_only=True)
pause = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.2))
model.fit(data["x"], data["y"], epochs=900, callbacks=[saving, pause, stop], verbose=0)
open("reason", "w").write(stop.reason)
"""
    project.start()
    assert project.spawn(sys.executable, "-c", TRAINING + trainer).wait(250) == 0, (
        project.root / "spawned.log"
    ).read_text()
    assert (project.root / "reason").read_text().startswith("loss has not improved")
    assert project.column("SELECT count(DISTINCT step) FROM results") >= [4]
    assert project.column("SELECT count(*) FROM evaluations WHERE state = 'failed'") == [0]


def test_a_half_copied_saved_model_waits_and_is_scored_once_whole(project):
    project.config(JOB.replace('"loss"', '"accuracy"'))
    logits, target = save_graph(project.root / "export", export="signature"), project.root / "run" / "5"
    project.start()
    target.mkdir()
    shutil.copy(project.root / "export/saved_model.pb", target)
    wait_for(lambda: "variables.index is missing" in project.job()["waiting_for"])
    assert project.states() == {}
    shutil.copytree(project.root / "export/variables", target / "variables")
    project.await_count(1)
    assert project.rows("SELECT step, value FROM results") == [(7, np.mean(logits.argmax(1) == Y))]


def test_workers_see_no_gpu_even_when_the_job_asks_for_one(project):
    job = """
        import os, subprocess, tensorflow as tf
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        def factory():
            child = int(subprocess.check_output(["printenv", "CUDA_VISIBLE_DEVICES"]))
            return lambda ctx: {"child": child, "devices": len(tf.config.get_visible_devices()), "nice": os.nice(0)}
    """
    project.write("job.py", job)
    project.config('[jobs.j]\nkind = "python"\nwatch = "run"\nentry = "job.py:factory"')
    project.environment |= {"CUDA_VISIBLE_DEVICES": "0,1"}
    classifier().save(project.root / "run/m.keras")
    project.once()
    scores = dict(project.rows("SELECT metric, value FROM results"))
    assert (scores["child"], scores["devices"], scores["nice"] >= 10) == (-1, 1, True)


def test_data_and_predictions_larger_than_the_memory_limit_stream(project):
    rows = 300_000
    np.lib.format.open_memmap(project.root / "large.npy", "w+", "float32", (rows, 1000))[-1] = 7
    save_identity(project.root / "run/m.keras", (1000,))
    project.config('[jobs.j]\nwatch = "run"\ndata = "large.npy"\npredictions = true\nmemory_limit = "900MB"')
    project.once()
    predictions = np.load(project.column("SELECT path FROM artifacts")[0], mmap_mode="r")
    assert (predictions.shape, predictions[-2:, 0].tolist()) == ((rows, 1000), [0, 7])
    assert project.column("SELECT count(*) FROM logs WHERE message LIKE 'predictions: 300000 rows%memory%'") == [1]
    shutil.rmtree(project.state)


def test_a_crash_in_diagnostics_loses_no_score(project):
    source = """
        import os, keras, tensorflow as tf
        class Fragile(keras.layers.Layer):
            def call(self, x):
                if tf.executing_eagerly() and x.shape[0] == 29:
                    os._exit(9)
                return x
        def build():
            return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Fragile()])
    """
    project.write("fragile.py", source)
    project.config(JOB.replace('"loss"', '"accuracy"') + 'model = "fragile.py:build"\nsummaries = ["activations"]')
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]).save_weights(project.root / "run/m.weights.h5")
    project.once()
    assert project.rows("SELECT state, attempts FROM evaluations") == [("done", 1)]
    assert project.column("SELECT count(*) FROM logs WHERE message LIKE 'diagnostics were cut short%'") == [1]


def test_init_check_inspect_and_eval_for_a_newcomer(project, monkeypatch):
    for run in ("a", "b"):
        (project.root / "runs" / run).mkdir(parents=True)
        (model := classifier()).save_weights(path := project.root / "runs" / run / "epoch-1.weights.h5")
    assert "left to fill in" not in project.run("init").stderr
    written = (project.root / "orchestrator.toml").read_text()
    assert all(line in written for line in ('watch = "runs/*"', 'data = "valid.npz"', 'model = "model.py:build"'))
    assert "exists already" in project.run("init", status=1).stderr
    accuracy = np.mean(np.argmax(model(X), 1) == Y)
    assert json.loads(project.run("eval", path, "--json").stdout) == {"accuracy": accuracy}
    monkeypatch.chdir(project.root)
    assert orchestrator.evaluate(path, "valid", max_examples=1)["accuracy"] in (0, 1)
    described = json.loads(project.run("inspect", path, "--job", "valid", "--json").stdout)
    assert (described["step"], described["inputs"][0]["shape"], described["outputs"][0]["shape"]) == (
        2,
        [None, 4],
        [None, 3],
    )
    assert {"name": "layers/dense/vars/0", "shape": [4, 8], "dtype": "float32"} in described["variables"]

    np.savez(project.root / "pixels.npz", x=np.arange(256, dtype="uint8").reshape(4, 8, 8))
    save_identity(project.root / "run/m.keras", (8, 8))
    more = (
        '[jobs.raw]\nwatch = "run"\ndata = "pixels.npz"\nmetrics = ["mean"]\n[jobs.lost]\nwatch '
        '= "none"\ndata = "gone.npz"\nmetrics = ["mae"]'
    )
    project.config(written + more)
    checked = project.run("check", status=1)
    assert [line.split()[1] for line in checked.stdout.splitlines() if line.startswith("ok")] == ["valid", "raw"]
    assert "task: multiclass, 3 classes on axis 1, outputs are probabilities" in checked.stdout
    assert all(
        part in checked.stderr for part in ("raw: pixels.npz: the inputs look like unscaled pixels", "lost: gone.npz")
    )
    assert not project.state.exists()


def test_a_table_whose_columns_move_holds_the_job_until_features_says_the_order(project):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.array([[1.0], [10.0]])])
    model.compile("sgd", "mse", metrics=["mae"])
    model.save(project.root / "run/1.keras")
    config = '[jobs.valid]\nwatch = "run"\ndata = "valid.csv"\nlabel = "price"\nmetrics = ["mae"]\n'
    project.config(config)
    project.write("valid.csv", "rooms,floors,price\n1,2,23\n3,4,45\n")
    assert project.run("check").stdout.splitlines()[1:] == [
        "    task: regression",
        "    mae is 2 here and 2 in Keras's evaluate: they agree",
    ]
    project.once()
    assert project.job()["task"][0]["kind"] == "regression"
    project.write("valid.csv", "floors,rooms,price\n2,1,23\n4,3,45\n")
    assert "set `features`" in project.run("check", status=1).stderr
    project.once(status=1)
    assert "set `features`" in project.job()["waiting_for"]
    assert project.rows("SELECT * FROM results") == []
    project.config(config + 'features = ["rooms", "floors"]')
    project.once()
    assert project.column("SELECT value FROM results") == [2]


def test_a_job_that_sets_a_frameworks_variables_is_the_first_to_import_it(project):
    project.write(
        "old.py",
        """
        import os
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import tensorflow as tf

        def is_keras_2(y_true, y_pred):
            return float("tf_keras" in tf.keras.Model.__module__)
        """,
    )
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(project.root / "run/1.keras")
    np.savez(project.root / "valid.npz", x=np.ones((4, 2)), y=np.arange(4.0))
    project.config('[jobs.j]\nwatch = "run"\ndata = "valid.npz"\nmetrics = ["old.py:is_keras_2"]')
    project.once()
    assert project.rows("SELECT value, attempts FROM results JOIN evaluations ON id = evaluation_id") == [(1, 1)]
