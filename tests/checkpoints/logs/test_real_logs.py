"""What real trainers log while a daemon watches, against what each library's own reader gives."""

import json
import time
from collections import Counter

import keras
import numpy as np
import pandas
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from orchestrator.analysis.health.quiet import judge_silence
from orchestrator.config.document import locate_state
from orchestrator.reports.health import read_pace
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import health
from tests.support import cases
from tests.support.project import wait_for

pytestmark = pytest.mark.slow


def await_logged(project, run, expected):
    query = "SELECT source, metric, step, epoch, value FROM trainer_metrics WHERE run = ?"
    assert len(expected) > 10
    wait_for(lambda: Counter(project.rows(query, run)) == Counter(map(tuple, expected)), 30)


def test_lightning_the_trainer_and_stable_baselines_are_read_as_they_read_themselves(project):
    cases.bring(project, "with_logs.py")
    for name in ("lightning", "transformers", "sb3"):
        (project.root / "runs" / name).mkdir(parents=True)
    counting = '[jobs.files]\nkind = "command"\nwatch = "runs/*"\ncommand = ["echo", "{\\"n\\": 1}"]\ninterval = 0\n'
    project.config(counting)
    daemon = project.start()
    cases.python(project, "trainer.py", "lightning", "transformers", "sb3")
    wait_for(lambda: len(project.rows("SELECT 1 FROM results WHERE checkpoint LIKE '%256_steps%' OR step = 9")) == 2)
    for name in ("lightning", "transformers", "sb3"):
        await_logged(project, f"runs/{name}", json.loads((project.root / f"{name}.json").read_text()))
    daemon.terminate()
    daemon.wait()
    # An hour later, the Trainer's state and the agent's file show that those runs have ended.
    with open_database(locate_state(project.root / "orchestrator.toml", None)) as db:
        paces = {
            track.run: read_pace(db, "files", track, health.entries_of(db, track.id, "default", "n"))
            for track in health.tracks_of(db, "files")
        }
    ended = {run for run, pace in paces.items() if judge_silence(pace, set(), time.time() + 3600).has_ended}
    assert ended == {"runs/transformers", "runs/sb3"}

    keys = {"watch": "runs/lightning", "model": "trainer.py:Classifier", "metrics": ["accuracy"]}
    right = cases.table("right", keys | {"data": "trainer.py:validation"})
    project.config(right + cases.table("shifted", keys | {"data": "trainer.py:shifted_validation"}))
    project.once()
    assert project.rows("SELECT job, kind FROM alerts") == [("shifted", "disagrees")]


@pytest.fixture(scope="module")
def keras_run(shared_project):
    """One job has the trainer's own validation set, and the other forgets to scale it."""
    project = shared_project
    random = np.random.default_rng(0)
    pixels = random.uniform(0, 255, (900, 6)).astype("float32")
    x, y = pixels / 127.5 - 1, (pixels[:, 0] > pixels[:, 1] / 2 + 64).astype(int)
    np.savez(project.root / "scaled.npz", x=x[600:], y=y[600:])
    np.savez(project.root / "raw.npz", x=pixels[600:], y=y[600:])
    keys = {"watch": "run", "metrics": ["accuracy", "loss"], "interval": 0}
    project.config("".join(cases.table(name, keys | {"data": f"{name}.npz"}) for name in ("scaled", "raw")))
    (run := project.root / "run").mkdir()
    daemon = project.start()
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(2, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{run}/model.{{epoch:02d}}.keras"),
        keras.callbacks.CSVLogger(run / "training.log"),
        keras.callbacks.TensorBoard(run / "logs"),
    ]
    model.fit(x[:600], y[:600], 60, 5, verbose=0, callbacks=callbacks, validation_data=(x[600:], y[600:]))
    project.await_count(10)
    table = pandas.read_csv(run / "training.log", float_precision="round_trip")
    expected = [
        ("training.log", name, None, row["epoch"], row[name])
        for _, row in table.iterrows()
        for name in table.columns[1:]
    ]
    for path in run.rglob("*tfevents*"):
        events = EventAccumulator(str(path), {"tensors": 0}).Reload()
        for tag in set(events.Tags()["tensors"]) - {"keras"}:
            for event in events.Tensors(tag):
                epoch = event.step if tag.startswith("epoch_") else None
                value = float(make_ndarray(event.tensor_proto))
                expected.append((str(path.relative_to(run)), tag, event.step, epoch, value))
    await_logged(project, "run", expected)
    daemon.terminate()
    daemon.wait()
    return project, table


def test_inputs_that_are_scaled_otherwise_disagree_and_the_ranking_says_so(keras_run):
    project, _ = keras_run
    assert project.rows("SELECT job, kind, cleared_at FROM alerts") == [("raw", "disagrees", None)]
    assert project.rows("SELECT count(*) FROM results") == [(20,)]
    assert "scaled or ordered otherwise" in project.run("leaderboard", "--job", "raw").stdout
    assert "disagree" not in project.run("leaderboard", "--job", "scaled").stdout
    assert "disagreed with the trainer" in project.run("export", "best", "--job", "raw", "-o", "ship").stderr


def test_check_shows_the_trainers_score_of_the_same_epoch_beside_ours(keras_run):
    project, table = keras_run
    theirs = f"{table['val_loss'].iloc[-1]:.4g}"
    agreeing = project.run("check", "--job", "scaled").stdout
    assert f"loss is {theirs} here and {theirs} in the trainer's log" in agreeing
    assert "disagrees" not in agreeing
    assert "it disagrees" in project.run("check", "--job", "raw").stdout


def test_epochs_are_drawn_at_the_steps_that_the_checkpoints_prove(keras_run):
    project, _ = keras_run
    drawn = project.run("plot", "val_loss").stdout
    assert "val_loss by step" in drawn
    assert drawn.splitlines()[-2].split()[:: len(drawn.splitlines()[-2].split()) - 1] == ["10", "50"]
    both = project.run("plot", "loss", "--job", "scaled").stdout
    assert "run  last" in both
    assert "run · the trainer's loss" in both
