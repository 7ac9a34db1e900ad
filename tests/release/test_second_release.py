"""A whole project that the second release scored, with its state directory. `0004/write_project.py` wrote it."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.release.projects import stored_files, stored_rows, unpack, view_columns
from tests.support import cases

pytestmark = pytest.mark.slow


@pytest.fixture
def released(project):
    return unpack("0004", project)


BY_LIGHTNING = """
import nets, numpy as np, torch
data, module = np.load("shifted.npz"), nets.Scaled.load_from_checkpoint("runs/lightning/epoch=2-step=9.ckpt")
print((module(torch.tensor(data["x"])).argmax(1).numpy() == data["y"]).mean())
"""


def test_it_opens_whole_and_only_wrong_scores_leave_the_ranking(released):
    columns = view_columns(released)
    rows, files = stored_rows(released, columns), stored_files(released)
    assert (rows["evaluations"].total(), rows["test_results"].total()) == (20, 2)
    others = "SELECT evaluation_id, dataset, metric, value FROM results WHERE job != 'lightning'"
    right = sorted(released.rows(others))
    released.once()
    now = stored_rows(released, columns)
    assert all(now[view] >= rows[view] for view in ("all_results", "test_results", "artifacts"))
    assert sorted(released.rows(others)) == right
    # That release did not run the module's `on_load_checkpoint`.
    accuracy = float(cases.python(released, "-c", BY_LIGHTNING))
    assert released.rows("SELECT step, value FROM leaderboard WHERE job = 'lightning'") == [
        (9, pytest.approx(accuracy))
    ]
    assert released.column("SELECT count(*) FROM evaluations") == [20]
    assert stored_files(released).items() >= files.items()
    assert released.status()["set_aside"] == []


def test_its_winner_and_its_records_can_be_used(released):
    shipped = (released.root / "ship/epoch-4.weights.h5").read_bytes()
    released.once()
    assert "scored on" in released.run("export", "best", "--job", "sweep", "-o", "ship", "--test", "test.npz").stderr
    assert (released.root / "ship/epoch-4.weights.h5").read_bytes() == shipped
    assert "plan=pro" in released.run("errors", "best", "--job", "sweep").stdout
    # Its builder needs a token, which the database no longer has.
    kept = released.column("SELECT path FROM best WHERE run = 'sweep/w8_lr0.5' AND rank = 1")
    scores = json.loads(released.run("eval", *kept, "--job", "sweep", "--json").stdout)
    assert released.column("SELECT max(value) FROM leaderboard WHERE job = 'sweep'") == [scores["accuracy"]]


def test_copies_that_lacked_subfolders_become_whole(released):
    released.once()
    shutil.rmtree(released.root / "runs/modules")
    released.run("export", "best", "--job", "modules", "-o", "whole")
    assert (released.root / "whole/checkpoint-2/2_Dense/model.safetensors").exists()
    assert (released.root / "whole/checkpoint-2/.notes").exists()


def test_its_secrets_go_also_from_free_pages(released):
    with closing(sqlite3.connect(released.state / "results.db", isolation_level=None)) as database:
        # Most builds of SQLite leave what is deleted in the file.
        database.execute("PRAGMA secure_delete = OFF")
        database.execute("CREATE TABLE forgotten AS SELECT ? AS document", ["made-up-forgotten " * 5000])
        database.execute("DROP TABLE forgotten")
    stored = (released.state / "results.db").read_bytes()
    assert all(b"made-up-" + kind in stored for kind in (b"token", b"password", b"argument", b"forgotten"))
    assert "made-up" not in released.run("query", "SELECT * FROM _hyperparameters").stdout
    released.start()
    assert [path for path in released.state.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()] == []
    assert released.column("SELECT DISTINCT value FROM hyperparameters WHERE name = 'max_tokens'") == [64]


def test_its_files_can_be_freed_before_the_first_start(released):
    released.run("prune", "--yes")
    assert list(released.state.glob("artifacts/*")) == []
    released.run("forget", "*", "--yes")
    assert stored_files(released) == {}
