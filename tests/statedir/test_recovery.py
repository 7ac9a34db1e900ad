"""The database and the state directory, when either is deleted, replaced, restored or moved."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import toy
from tests.support.project import wait_for

pytestmark = pytest.mark.slow
BEST = 'best = { metric = "score", mode = "max", keep = 1 }'
ARTIFACT = "(ctx.artifacts / 'note').write_text(str(scores['score']))"


def holds(project, value, **more):
    return any(path.read_bytes() == toy.content(value, **more) for path in project.state.rglob("ckpt-*"))


def best(project):
    rows = json.loads(project.run("query", "SELECT value, path FROM best", "--format", "json").stdout)
    return {row["value"]: Path(row["path"]) for row in rows}


def back_up(source, target):
    with closing(sqlite3.connect(source, timeout=30)) as ours, closing(sqlite3.connect(target, timeout=30)) as theirs:
        ours.backup(theirs)


def test_a_fresh_database_sets_the_files_aside_and_the_old_one_gets_them_back(project):
    project.toy_config(BEST, watch="runs/*")
    project.save(1, 9, run="runs/a", do=ARTIFACT)
    project.once()
    shutil.rmtree(project.root / "runs/a")
    old = (project.state / "results.db").rename(project.root / "old.db")
    project.save(1, 2, run="runs/b", do=ARTIFACT)
    project.once()
    assert best(project)[2].read_bytes() == toy.content(2, do=ARTIFACT)
    (aside,) = map(Path, project.status()["set_aside"])
    assert (aside / "best/runs/a/toy/best.safetensors").read_bytes() == toy.content(9, do=ARTIFACT)

    for each in project.state.glob("results.db*"):
        each.unlink()
    old.rename(project.state / "results.db")
    assert "another database" in project.run("forget", "runs/a", "--yes", status=1).stderr
    project.once()
    assert best(project)[9].read_bytes() == toy.content(9, do=ARTIFACT)
    assert [Path(path).read_text() for path in project.column("SELECT path FROM artifacts ORDER BY run")] == ["9", "2"]


def test_a_backup_overwrites_nothing_that_came_after_it(project):
    project.toy_config(BEST)
    project.save(1)
    project.once()
    back_up(project.state / "results.db", project.root / "backup.db")
    path = project.save(2, 9)
    project.once()
    path.unlink()
    shutil.copy(project.root / "backup.db", project.state / "results.db")
    project.once()
    assert best(project)[1].read_bytes() == toy.content(1)
    project.save(3)
    project.once()
    assert (best(project)[3].read_bytes(), holds(project, 9)) == (toy.content(3), True)


@pytest.mark.parametrize("deed", ["delete", "move a backup in", "copy a backup over", "restore", "clear all"])
def test_a_running_daemon_notices_and_starts_over(project, deed):
    project.toy_config(BEST)
    database, backup = project.state / "results.db", project.root / "backup.db"
    project.save(1)
    project.once()
    back_up(database, backup)
    path = project.save(2, 9)
    project.once()
    path.unlink()
    daemon = project.start()
    project.save(3)
    project.await_count(3)
    {
        "delete": database.unlink,
        "move a backup in": lambda: backup.rename(database),
        "copy a backup over": lambda: shutil.copy(backup, database),
        "restore": lambda: back_up(backup, database),
        "clear all": lambda: shutil.rmtree(project.state, ignore_errors=True),
    }[deed]()
    wait_for(lambda: "started over" in project.output)
    project.save(4)
    project.await_rows("SELECT value FROM results ORDER BY step", [(1,), (3,), (4,)])
    assert project.column("PRAGMA integrity_check") == ["ok"]
    assert (best(project)[4].read_bytes(), holds(project, 9)) == (toy.content(4), deed != "clear all")
    assert "started over" in project.status()["daemon"]["troubles"][0]
    project.run("stop")
    assert daemon.wait(60) == 0


def test_a_checkpoint_of_the_log_by_a_backup_tool_is_no_mishap(project):
    project.toy_config()
    project.start()
    for step in (1, 2, 3):
        project.save(step)
        project.await_count(step)
        with closing(sqlite3.connect(project.state / "results.db", timeout=30)) as other:
            other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert project.status()["daemon"]["troubles"] == []


@pytest.mark.parametrize("is_running", [False, True])
def test_missing_copies_are_made_again_or_said_to_be_gone(project, is_running):
    project.toy_config(BEST.replace("keep = 1", "keep = 2"))
    project.save(1, do=ARTIFACT), (path := project.save(2))
    project.once()
    path.unlink()
    if is_running:
        project.start()
    for folder in ("kept", "artifacts", "tensorboard", "best"):
        shutil.rmtree(project.state / folder)
    if not is_running:
        project.once()
    link = project.state / "best/run/toy/best.safetensors"
    wait_for(lambda: link.exists() and list(project.state.glob("tensorboard/run/toy/default/events*")))
    assert link.read_bytes() == best(project)[1].read_bytes() == toy.content(1, do=ARTIFACT)
    assert "gone, and so are their originals: run/ckpt-2" in project.job()["notes"][0]
    assert (project.rows("SELECT * FROM artifacts"), sorted(project.column("SELECT value FROM results"))) == (
        [],
        [1, 2],
    )


def test_pins_that_are_deleted_are_made_again(project):
    project.toy_config()
    project.save(1), project.save(2, until="go")
    project.start()
    wait_for(lambda: project.states() == {1: "queued", 2: "running"})
    shutil.rmtree(project.state / "pins")
    project.write("go", "")
    project.await_count(2)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_keeps_runs_that_lie_beside_it(project, tmp_path_factory, carry):
    project.toy_config(BEST, watch="../runs/*")
    project.save(1, run="../runs/live"), project.save(1, 5, run="../runs/gone")
    project.once()
    shutil.rmtree(project.root.parent / "runs/gone")
    project.run("pause", "toy")
    waiting = project.save(2, run="../runs/live")
    project.once(status=1)
    waiting.unlink()
    there = tmp_path_factory.mktemp("moved") / "there"
    carry(project.root.parent, there, **({"symlinks": True} if carry is shutil.copytree else {}))
    project.move(there / project.root.name)
    assert all(path.exists() and path.is_relative_to(there) for path in best(project).values())
    project.run("resume", "toy")
    project.once()
    gone, live = str(there / "runs/gone"), str(there / "runs/live")
    assert project.rows("SELECT run, value FROM results ORDER BY 1, 2") == [(gone, 5), (live, 1), (live, 2)]
    links = project.state.glob("best/**/toy")
    assert sorted((link / "best.safetensors").read_bytes() for link in links) == [toy.content(2), toy.content(5)]


def test_two_state_directories_cannot_use_one_database_at_once(project):
    project.toy_config(settings='database = "shared.db"')
    project.start()
    assert "another state directory is using" in project.run("start", "--state-dir", "other", status=1).stderr


def test_a_job_that_writes_to_its_checkpoint_harms_no_other_job_and_no_kept_copy(project):
    project.toy_config(BEST, more=toy.table("other"))
    deed = "ctx.checkpoint.write_bytes(b'spoilt')"
    project.save(1, do=deed)
    project.once()
    assert project.column("SELECT value FROM results") == [1, 1]
    assert best(project)[1].read_bytes() == toy.content(1, do=deed)


def test_a_start_with_the_wrong_database_costs_no_waiting_checkpoint(project):
    job = '[jobs.j]\nkind = "command"\nwatch = "run"\ninclude = "*.bin"\ncommand = ["cat", "{checkpoint}"]\n'
    project.config(job)
    project.once()
    project.run("pause", "j")
    path = project.write("run/1.bin", '{"score": 1}')
    project.once(status=1)
    path.unlink()
    project.config(job + '[orchestrator]\ndatabase = "typo.db"')
    assert "score=1" in project.once().stdout
    project.config(job)
    project.once(status=1)
    project.run("resume", "j")
    project.once()
    assert project.column("SELECT value FROM results") == [1]


def test_a_daemon_whose_project_is_moved_ends_and_says_why(project):
    project.toy_config()
    daemon = project.start()
    project.move(project.root.rename(project.root.with_name("moved")))
    assert daemon.wait(60) == 1
    assert "moved or deleted" in project.status()["daemon"]["troubles"][0]
