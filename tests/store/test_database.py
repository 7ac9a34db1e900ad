import os
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import StateDir, shipped_path
from orchestrator.store import REVISION, tables
from orchestrator.store.connection.migrate import make_engine, migrate
from orchestrator.store.connection.reader import open_database, run_query
from orchestrator.store.connection.writer import Database, connect
from orchestrator.store.write import registration
from tests.support.project import ROOT

RESULT = "run job dataset step checkpoint metric value is_nan evaluated_at evaluation_id"
EPISODE = "run job step checkpoint episode seed reward length seconds terminated truncated evaluation_id"
VIEWS = {
    "results": RESULT,
    "latest": RESULT,
    "all_results": f"{RESULT} job_version",
    "episodes": EPISODE,
    "all_episodes": f"{EPISODE} job_version",
    "evaluations": (
        "id run job step step_source checkpoint state reason attempts discovered_at "
        "started_at finished_at seconds cpu_seconds peak_rss_mb host"
    ),
    "abandoned": "evaluation_id",
    "hyperparameters": "run name value",
    "leaderboard": "job rank run step checkpoint metric value low high tied optimism evaluation_id",
    "classes": "evaluation_id dataset class examples precision recall f1",
    "confusion": "evaluation_id dataset label predicted examples",
    "slices": "evaluation_id dataset slice metric value examples low high",
    "test_results": "run job step checkpoint data metric value low high tested_at evaluation_id",
    "best": "run job rank step checkpoint metric value tied path evaluation_id",
    "resources": "evaluation_id at phase rss_mb cpu_percent",
    "phases": "evaluation_id phase seconds peak_rss_mb",
    "variables": "evaluation_id name norm gradient_norm non_finite",
    "logs": "evaluation_id at level message",
    "artifacts": "evaluation_id run job step name path",
}


@pytest.fixture
def path(tmp_path):
    Database(tmp_path / "results.db", print).close()
    return tmp_path / "results.db"


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def test_the_migrations_equal_the_models(path):
    with make_engine(connect(path)).connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        assert compare_metadata(context, tables.metadata) == []
    assert ScriptDirectory(str(shipped_path("migrations"))).get_current_head() == REVISION


def test_the_views_have_their_promised_columns(path):
    with open_database(StateDir(path.parent, path)) as db:
        assert db.value("PRAGMA journal_mode") == "wal"
        found = {view: " ".join(run_query(db, f"SELECT * FROM {view}")[0]) for view in VIEWS}
    assert found == VIEWS


@pytest.mark.parametrize(
    "fixture", sorted(Path(__file__).with_name("fixtures").glob("*.sql")), ids=lambda path: path.stem
)
def test_a_database_of_each_revision_opens_whole(tmp_path, fixture):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript(fixture.read_text())
        before = {
            view: connection.execute(f"SELECT {VIEWS[view].replace(' ', ', ')} FROM {view}").fetchall()
            for view in VIEWS
            if connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [view]).fetchone()
        }
    with closing(Database(tmp_path / "old.db", print)) as db:
        for view, rows in before.items():
            assert rows, f"the fixture has nothing in {view}"
            assert list(map(tuple, db.rows(f"SELECT {VIEWS[view].replace(' ', ', ')} FROM {view}"))) == rows


def test_a_newer_database_is_refused_untouched(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    before = path.read_bytes()
    for opening in (lambda: Database(path, print), lambda: open_database(StateDir(path.parent, path)).__enter__()):
        with pytest.raises(OrchestratorError, match="newer release"):
            opening()
    assert path.read_bytes() == before


def test_a_failing_migration_is_rolled_back_whole(path, tmp_path):
    scripts, before = shutil.copytree(shipped_path("migrations"), tmp_path / "migrations"), dump(path)
    (scripts / "versions" / "9000_bad.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9000', '{REVISION}'\n"
        "def upgrade():\n    op.execute('DROP VIEW results')\n    op.execute('CREATE TABLE half (x)')\n    1 / 0\n"
    )
    with make_engine(connect(path)).connect() as connection, pytest.raises(OrchestratorError, match="rolled back"):
        migrate(connection, path, REVISION, scripts)
    assert dump(path) == before


def test_other_files_are_not_taken_over(tmp_path):
    (tmp_path / "noise.db").write_bytes(b"not a database" * 100)
    with closing(sqlite3.connect(tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE theirs (x)")
    for name, message in (("noise.db", "move it away"), ("theirs.db", "other program")):
        with pytest.raises(OrchestratorError, match=message):
            Database(tmp_path / name, print)


def test_a_network_file_system_is_refused(tmp_path, monkeypatch):
    mount = namedtuple("Mount", "mountpoint fstype")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount("/", "ext4"), mount(str(tmp_path), "nfs4")])
    with pytest.raises(OrchestratorError, match=r"network file system \(nfs4\).*set `database`"):
        Database(tmp_path / "results.db", print)
    assert not (tmp_path / "results.db").exists()


def test_a_write_outlasts_a_full_disk_and_lands_once(path):
    heard = []

    def make_room(trouble):
        heard.append(trouble)
        db.rows("PRAGMA max_page_count = 1000000")

    def grow():
        registration.ensure_track(db, "job", "version", "run")
        db.execute(text("INSERT INTO _commands (action, target) VALUES ('', zeroblob(500000))"))

    with closing(Database(path, make_room)) as db:
        db.rows("PRAGMA max_page_count = 1")
        db.transaction(grow)
        assert "disk is full" in heard[0]
        assert heard[1:] == [None]
        assert tuple(db.rows("SELECT (SELECT count(*) FROM _tracks), count(*) FROM _commands")[0]) == (1, 1)


def test_a_kill_inside_a_migrations_commit_is_recovered_from(tmp_path):
    path = tmp_path / "results.db"
    # A cache of one page makes SQLite write to the file before the commit, as the commit itself does.
    script = f"""
import os, sqlite3
connection = sqlite3.connect({str(path)!r}, isolation_level=None)
connection.executescript("PRAGMA cache_size = 1; BEGIN; CREATE TABLE _half AS SELECT zeroblob(500000)")
os._exit(9)
"""
    subprocess.run([sys.executable, "-c", script])
    assert path.stat().st_size and Path(f"{path}-journal").exists()
    with pytest.raises(OrchestratorError, match="start` completes it"):
        open_database(StateDir(tmp_path, path)).__enter__()
    with closing(Database(path, print)) as db:
        assert db.value("SELECT count(*) FROM results") == 0


def test_another_users_reader_leaves_nothing_behind(path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with open_database(StateDir(path.parent, path)) as db:
        assert db.value("SELECT count(*) FROM results") == 0
    assert list(path.parent.iterdir()) == [path]


def test_no_statement_needs_more_than_the_sqlite_of_debian_11():
    """That has 3.34. These came with 3.35 and later, or with them are only sure to be there."""
    newer = re.compile(r"RETURNING|\.returning\(|ON CONFLICT DO UPDATE|MATERIALIZED|DROP COLUMN|->>|serialize\(")
    sources = [*(ROOT / "orchestrator/store").glob("*.py"), *(ROOT / "migrations").rglob("*.py")]
    assert [path.name for path in sources if newer.search(path.read_text())] == []
