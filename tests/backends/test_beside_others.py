"""Runs that hold the files of several frameworks, and jobs that read checkpoints by themselves."""

import json
import pickle
import sqlite3
import zipfile

import keras
import numpy as np
import pytest

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.copies.copying import digest_and_copy
from orchestrator.checkpoints.listing import list_candidates
from tests.support import toy

LISTING = """
def factory():
    return lambda ctx: {"files": len(list(ctx.checkpoint.rglob("*"))) if ctx.checkpoint.is_dir() else 1}
"""


def save_torch(path, **entries):
    """The layout of `torch.save`, with a pickle that holds no tensor."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(entries, 2))


def save_trainers_folder(folder, step):
    toy.save(folder / "model.safetensors", step)
    for name, content in {
        "config.json": {"model_type": "bert"},
        "optimizer.pt": {},
        "trainer_state.json": {"global_step": 1},
    }.items():
        (folder / name).write_text(json.dumps(content))


def test_include_changes_neither_the_listing_nor_the_steps(project):
    save_torch(project.root / "run/epoch=3.pt", global_step=120)
    save_torch(project.root / "run/optimizer.pt", param_groups=[])
    save_trainers_folder(project.root / "run/checkpoint-50", 50)
    for number in (1, 2):
        toy.save(project.root / f"run/w-0000{number}-of-00002.safetensors", number)
    shards = {str(number): f"w-0000{number}-of-00002.safetensors" for number in (1, 2)}
    project.write("run/w.safetensors.index.json", json.dumps({"weight_map": shards}))
    project.write("listing.py", LISTING)
    keys = 'kind = "python"\nwatch = "run"\nentry = "listing.py:factory"'
    project.config(f'[jobs.j]\n{keys}\ninclude = ["*.pt", "checkpoint-*", "w*"]')
    project.once()
    assert set(project.rows("SELECT checkpoint, step, value FROM results")) == {
        ("epoch=3.pt", 120, 1),
        ("optimizer.pt", None, 1),
        ("checkpoint-50", 1, 3),
        ("w.safetensors.index.json", None, 1),
    }


def test_a_folder_that_was_stored_with_its_training_state_is_not_scored_again(tmp_path):
    save_trainers_folder(tmp_path / "checkpoint-1", 1)
    run = sources.locate(tmp_path)
    now = list_candidates(run).candidates["checkpoint-1"]
    stored = Candidate(now.name, now.grouping, tuple(sorted(now.files + now.left_out)), extras=None)
    digests = [digest_and_copy(run, each, None) for each in (stored, now.identified_like(stored), now)]
    assert digests[0] == digests[1] != digests[2]


def test_what_an_earlier_release_only_handed_on_is_found_for_a_new_job(project):
    save_torch(project.root / "run/a.pt", global_step=120)
    project.write("listing.py", LISTING)
    own = '[jobs.own]\nkind = "python"\nwatch = "run"\nentry = "listing.py:factory"\ninclude = "*.pt"\n'
    project.config(own)
    project.once()
    with sqlite3.connect(project.state / "results.db") as db:
        db.execute("UPDATE _checkpoints SET found = json_set(found, '$.format', 'opaque', '$.stored_step', NULL)")
    db.close()
    project.config(own + '[jobs.new]\nwatch = "run"\ndata = "absent.npz"\nmetrics = ["accuracy"]')
    project.once(status=1)
    assert project.rows("SELECT job, step, attempts FROM evaluations ORDER BY id") == [
        ("own", 120, 1),
        ("new", 120, 0),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("export_step", [1, 900])
def test_a_file_of_another_framework_gets_a_row_and_holds_up_no_other(project, export_step):
    project.write("net.py", "import tensorflow as tf\nbuild = lambda: tf.keras.Sequential([tf.keras.layers.Dense(1)])")
    (project.root / "run").mkdir()
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save_weights(project.root / "run/5.weights.h5")
    np.savez(project.root / "valid.npz", x=np.ones((4, 2)), y=np.arange(4.0))
    save_torch(project.root / "run/export.pt", step=export_step)
    job = '[jobs.j]\nwatch = "run"\nmodel = "net.py:build"\ndata = "valid.npz"\nmetrics = ["mae"]\n'
    project.config(job)
    project.once(status=1)
    assert project.states() == {5: "done", export_step: "failed"}
    assert project.job()["last_failed"][0]["reason"].endswith("name it in `exclude`")
    project.config(job + 'exclude = "*.pt"')
    project.once()
