import os
import shutil
import signal
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.copies.space import Space
from orchestrator.checkpoints.sources.base import FileState
from tests.support import toy
from tests.support.disks import CannotMount, small_disk
from tests.support.project import Project, wait_for

pytestmark = pytest.mark.slow
MB = 10**6
BEST = 'best = { metric = "score", mode = "max" }'


@pytest.fixture
def small(tmp_path):
    """A project on a disk of 100 MB."""
    try:
        with small_disk(tmp_path / "disk", 100) as folder, Project(folder / "project") as project:
            yield project
    except CannotMount as error:
        pytest.skip(str(error))


def artifact(megabytes):
    return f"(ctx.artifacts / 'outputs').write_bytes(bytes({megabytes * MB}))"


def free(project):
    return shutil.disk_usage(project.root).free


def fill(project, leaving=0):
    with suppress(OSError), (project.root.parent / "filler").open("ab", buffering=0) as file:
        # At one stroke, or it would also take what the daemon gives back meanwhile.
        if leaving:
            os.posix_fallocate(file.fileno(), file.tell(), free(project) - leaving)
        while not leaving:
            file.write(bytes(min(MB, max(free(project), 1))))
    return project.root.parent / "filler"


def test_min_free_is_three_saves_of_every_live_run(tmp_path):
    now, space, giga = time.time(), Space(tmp_path), 10**9

    def note(run, size, *ages):
        files = (FileState("f", size, int((now - age) * giga), 0, 0) for age in ages)
        saves = [Candidate("f", "file", (file,)) for file in files]
        space.note_saves(run, tmp_path, saves, saves)

    note("finished", 100 * giga, 10**6)
    assert space.min_free == pytest.approx(min(shutil.disk_usage(tmp_path).total / 20, 2 * giga))
    note("quick", giga, 1)
    note("hourly", 2 * giga, 3000, 6600)
    assert space.min_free == 9 * giga
    note("saved once", 5 * giga, 7200)
    assert space.min_free == 15 * giga


def test_a_trainer_that_deletes_its_old_saves_needs_less_of_a_reserve(tmp_path):
    now, space, giga = time.time(), Space(tmp_path), 10**9
    saves = [Candidate("f", "file", (FileState("f", giga, int((now - age) * giga), 0, 0),)) for age in (3, 2, 1)]
    for count, run in product((1, 2, 3), range(20)):
        space.note_saves(f"rotates{run}", tmp_path, [saves[count - 1]], [saves[count - 1]])
    # It is each run's next save with a margin, and room for the one copy that is being scored.
    assert (space.min_free, space.floor) == (26 * giga, 25 * giga)
    for count in (1, 2, 3):
        space.note_saves("grows", tmp_path, [saves[count - 1]], saves[:count])
    assert space.min_free == 29.25 * giga


def test_a_save_that_is_seen_growing_counts_once(tmp_path):
    now, space, giga = time.time(), Space(tmp_path), 10**9
    saves = []
    for number, tenths in product(range(3), range(1, 11)):
        save = Candidate("f", "file", (FileState("f", tenths * giga, int((now + 10 * number + tenths) * giga), 0, 0),))
        new, unfinished = ([save], []) if tenths == 10 else ([], [save])
        space.note_saves("run", tmp_path, new, [*saves, save], unfinished)
        saves += new
    assert space.min_free == 30 * giga


def test_one_copy_at_a_time_borrows_from_the_reserve_of_many_live_runs(small):
    small.toy_config(BEST, watch="runs/*")
    for run in range(10):
        small.save(1, value=run, run=f"runs/{run}", size=3 * MB)
    small.once()
    assert (small.job()["done"], free(small) > 10 * 3 * MB * 1.25) == (10, True)
    assert 0 < len(small.rows("SELECT run FROM best")) < 10


def test_a_borrowed_copy_is_given_back_before_the_trainer_needs_its_room(small):
    small.toy_config()
    small.save(1, size=20 * MB, until="go")
    fill(small, leaving=72 * MB)
    small.start()
    wait_for(lambda: small.column("SELECT progress_done FROM _evaluations") == [1])
    for step in (2, 3, 4):
        wait_for(lambda: free(small) > 21 * MB)
        small.save(step, size=20 * MB)
    small.await_count(4, "queued")
    assert small.pins() == []


def test_without_room_nothing_is_written_and_status_says_so(project):
    project.toy_config(settings='min_free = "1000TB"')
    project.save(1)
    assert "must stay free (min_free)" in project.once(status=1).stderr
    assert ("min_free" in project.job()["waiting_for"], project.pins()) == (True, [])
    project.start()
    project.toy_config()
    project.await_count(1)


def test_what_a_job_last_wrote_is_reserved_across_restarts(small):
    small.toy_config(settings='min_free = "20MB"')
    for step in range(1, 5):
        small.save(step, do=artifact(30))
    assert "is needed" in small.once(status=1).stderr
    small.once(status=1)
    assert (small.job()["done"], free(small) > 20 * MB, small.column("SELECT sum(attempts) FROM evaluations")) == (
        2,
        True,
        [2],
    )
    waiting = small.column("SELECT step FROM evaluations WHERE state = 'queued' ORDER BY 1")
    assert "artifacts" in small.run("prune", "--dry-run").stdout
    assert free(small) < 40 * MB
    small.run("prune", "--yes")
    small.once()
    assert small.column("SELECT step FROM artifacts ORDER BY 1") == waiting
    assert small.column("SELECT count(*) FROM results") == [4]


@pytest.mark.parametrize(
    "deed",
    [
        artifact(200),
        "subprocess.run(f'head -c 200M /dev/zero > {ctx.artifacts}/outputs', shell=True)",
        "for n in range(200): (ctx.artifacts / str(n)).write_bytes(bytes(10**6)); time.sleep(0.1)",
    ],
    ids=["one file", "a failed write that is overlooked", "many files"],
)
def test_a_first_evaluation_that_writes_too_much_is_ended_in_time(small, deed):
    small.toy_config(settings='min_free = "70MB"')
    small.save(1, do=deed)
    small.start()
    least = [free(small)]
    wait_for(lambda: least.append(free(small)) or small.rows("SELECT 1 FROM _jobs WHERE blocked_by LIKE '%is needed%'"))
    assert min(least) > 35 * MB
    assert (small.states(), free(small) > 90 * MB) == ({1: "queued"}, True)


def test_what_can_be_made_again_is_given_back_and_the_only_copy_of_the_best_is_not(small):
    small.toy_config(BEST, watch="runs/*")
    only = small.save(1, 9, run="runs/gone", size=4 * MB, do=artifact(1))
    for step in (1, 2, 3):
        small.save(step, run="runs/stays", size=4 * MB, do=artifact(1))
    small.start()
    small.await_count(4)
    content = only.read_bytes()
    only.unlink()
    small.run("pause", "toy")
    small.save(4, 0, run="runs/stays", size=4 * MB)
    small.await_count(1, "queued")
    filler = fill(small, leaving=MB)
    wait_for(lambda: free(small) > 15 * MB)
    wait_for(lambda: "min_free" in str(small.status()["daemon"]["troubles"]))
    assert small.rows("SELECT run, step FROM best") == [("runs/gone", 1), ("runs/stays", 3)]
    assert small.column("SELECT run FROM artifacts") == ["runs/gone"]
    assert Path(small.column("SELECT path FROM best")[0]).read_bytes() == content
    filler.unlink()
    small.run("resume", "toy")
    small.await_count(5)
    wait_for(lambda: small.column("SELECT step FROM best WHERE run = 'runs/stays'") == [3, 2, 1])


@pytest.mark.parametrize("daemon", ["stopped", "killed", "running"])
def test_on_a_full_disk_the_commands_work(small, daemon):
    small.toy_config(BEST, watch="runs/*")
    for run in ("runs/a", "runs/b"):
        small.save(1, run=run, do=artifact(1))
    process = small.start()
    small.await_count(2)
    for run in ("runs/a", "runs/b"):
        shutil.rmtree(small.root / run)
    if daemon != "running":
        process.send_signal(signal.SIGKILL if daemon == "killed" else signal.SIGTERM)
        process.wait()
        (small.state / "results.db-shm").unlink(missing_ok=True)
    fill(small)
    assert small.job()["done"] == 2
    assert small.run("query", "SELECT count(*) FROM results", "--format", "csv").stdout.split()[1] == "2"
    fill(small)
    small.run("forget", "runs/a", "--yes")
    fill(small)
    small.run("prune", "--yes")
    assert (small.column("SELECT run FROM best"), small.rows("SELECT * FROM artifacts")) == (["runs/b"], [])
    assert small.column("PRAGMA integrity_check") == ["ok"]


@pytest.mark.parametrize("other", ["held", "slow"])
def test_another_jobs_backlog_costs_a_healthy_job_nothing(project, other):
    table = (
        toy.table("other").replace("toy_job", "missing")
        if other == "held"
        else toy.table("other", keys='interval = "1h"')
    )
    project.toy_config('interval = "1h"', settings="pin_budget = 5000", more=table)
    project.start()
    wait_for(lambda: project.job()["state"] == "waiting" and "run to appear" in project.job()["waiting_for"])
    for step in range(1, 9):
        path = project.save(step, size=1000)
        wait_for(lambda step=step: project.column("SELECT count(*) FROM evaluations") == [2 * step])
        path.unlink()
        if step % 2 == 0:
            project.toy_config(settings="pin_budget = 5000", more=table)
            project.await_count(step)
            project.toy_config('interval = "1h"', settings="pin_budget = 5000", more=table)
            wait_for(lambda: project.rows("SELECT 1 FROM _jobs WHERE name = 'toy' AND next_tick_at NOT NULL"))
    assert len(project.pins()) <= 4


def test_prune_frees_spare_copies_and_keeps_the_best(project):
    for step in range(5):
        project.save(step)
    for keys in (BEST, BEST.replace("max", "min")):
        project.toy_config(keys)
        project.once()
    assert "nothing was deleted" in project.run("prune", status=1, input="n\n").stderr
    project.run("prune", "--yes")
    assert sorted(path.name for path in project.state.glob("kept/*/ckpt*")) == [
        f"ckpt-{n}.safetensors" for n in range(3)
    ]
    assert (project.column("SELECT step FROM best"), project.job()["notes"]) == ([0, 1, 2], [])


def test_a_run_that_went_while_no_daemon_ran_loses_nothing_to_a_full_disk(small):
    small.toy_config(BEST, watch="runs/*")
    for step in (1, 2, 3):
        small.save(step, run="runs/gone", size=MB, do=artifact(1))
    small.once()
    shutil.rmtree(small.root / "runs/gone")
    small.save(1, run="runs/live", size=4 * MB)
    small.start()
    small.await_count(4)
    fill(small, leaving=2 * MB)
    wait_for(lambda: "min_free" in str(small.status()["daemon"]["troubles"]))
    assert small.column("SELECT count(*) FROM best UNION ALL SELECT count(*) FROM artifacts") == [4, 3]


def test_firsts_that_nobody_asked_for_never_stop_a_sweep_from_being_scored(small):
    """The originals take 60 of the 100 MB, so there is no room for a copy of each."""
    small.toy_config(watch="runs/*", settings='min_free = "5MB"')
    for run in range(12):
        small.save(1, run=f"runs/{run}", size=5 * MB, do=f"scores['instead'] = dict(accuracy={run * 7 % 12})")
    small.once()
    assert small.column("SELECT count(*) FROM results") == [12]
    kept = small.column("SELECT value FROM best")
    assert 11 in kept
    assert len(kept) < 12
    assert free(small) >= 5 * MB
