import shutil
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from orchestrator.daemon.scheduling.ticks import SteadyTrigger, Ticks
from tests.support import toy
from tests.support.project import wait_for

pytestmark = pytest.mark.slow


def test_checkpoints_on_disk_go_newest_first_and_only_once(project):
    project.toy_config('interval = "1h"', watch="run[1] é")
    for step in (10, 9, 100):
        project.save(step, run="run[1] é")
    project.once()
    project.once()
    assert project.rows("SELECT run, step, step_source FROM evaluations ORDER BY started_at") == [
        ("run[1] é", n, "name") for n in (100, 9, 10)
    ]
    assert project.rows("SELECT step, value FROM latest") == [(100, 100)]
    assert project.column("SELECT phase FROM phases WHERE evaluation_id = 1 AND peak_rss_mb > 0 ORDER BY 1") == [
        "data",
        "evaluate",
        "restore",
        "save",
    ]
    assert project.pins() == []


def test_a_project_that_is_moved_is_read_from_its_new_place(project, tmp_path):
    project.toy_config('best = { metric = "score", mode = "max" }')
    project.save(1)
    project.once()
    moved = project.root.rename(tmp_path / "moved")
    project.root, project.state = moved, moved / ".orchestrator"
    project.save(2)
    project.once()
    assert project.states() == {1: "done", 2: "done"}
    assert all(path.startswith(str(moved)) for path in project.column("SELECT path FROM best"))


@pytest.mark.parametrize(
    ("keys", "done"),
    [('select = "latest"', [50]), ("every = 20", [10, 30, 50]), ("max_evaluations = 2", [10, 20])],
)
def test_policies_skip_with_a_reason_and_reconsider_when_changed(project, keys, done):
    project.toy_config(keys)
    for step in range(10, 60, 10):
        project.save(step)
    project.once()
    assert project.column("SELECT step FROM results ORDER BY step") == done
    assert project.column("SELECT count(*) FROM evaluations WHERE state = 'skipped' AND instr(reason, ?)", keys) == [
        5 - len(done)
    ]
    project.toy_config()
    project.once()
    assert project.column("SELECT state FROM evaluations") == ["done"] * 5


def test_the_first_tick_is_at_start_and_later_arrivals_are_pinned_until_the_next(project):
    project.toy_config('interval = "1h"')
    project.save(1)
    project.start()
    project.await_count(1)
    path = project.save(2)
    project.await_count(1, "queued")
    path.unlink()
    wait_for(lambda: project.job()["waiting_for"].startswith("the next tick, in "))
    project.toy_config("interval = 0.2")
    project.await_count(2)


def test_repeats_get_fresh_seeds_and_do_not_rank(project):
    project.toy_config(
        'interval = 0.1\nrepeat = true\nmax_evaluations = 3\nseed = 5\nbest = { metric = "score", mode = "max" }'
    )
    project.save(1, do="scores['score'] = ctx.seed")
    project.run("start", "--idle-timeout", "0.01s")
    assert project.column("SELECT value FROM results ORDER BY evaluation_id") == [5, 6, 7]
    assert project.column("SELECT value FROM best") == [5]
    assert project.job()["state"] == "finished"


def test_jobs_and_runs_take_turns_and_share_one_copy(project):
    project.toy_config(watch="runs/*", more=toy.table("other", "runs/a"))
    project.save(0, run="runs/a")
    project.start()
    project.await_count(2)
    for job in ("toy", "other"):
        project.run("pause", job)
    for run in ("runs/a", "runs/b"):
        for step in range(1, 5):
            project.save(step, run=run)
    project.await_count(12, "queued")
    assert len(project.pins()) == 8
    project.run("stop")
    for job in ("toy", "other"):
        project.run("resume", job)
    project.once()
    order = project.rows("SELECT job, run FROM evaluations WHERE step > 0 ORDER BY started_at, finished_at")
    assert [job for job, _ in order[:8]].count("other") >= 3
    assert {run for job, run in order[:6] if job == "toy"} == {"runs/a", "runs/b"}


def test_status_says_what_each_job_waits_for(project):
    project.toy_config(more=toy.table("empty", "empty") + toy.table("globbed", "sweep/*") + toy.table("deep", "deep"))
    (project.root / "empty").mkdir()
    project.write("deep/checkpoints/m.keras", "")
    expected = ["the directory run to appear", "the first checkpoint in empty", "a directory that matches sweep/*"]
    assert [job["waiting_for"] for job in project.status()["jobs"]][:3] == expected
    project.start()
    wait_for(lambda: [job["waiting_for"] for job in project.status()["jobs"]][:3] == expected)
    wait_for(lambda: "deep/checkpoints/m.keras is not a direct child" in str(project.job(3)["notes"]))
    project.save(1)
    project.save(2, run="sweep/later")
    project.await_count(2)


def test_a_new_version_evaluates_again_and_undoing_it_brings_the_old_back(project):
    project.toy_config()
    first, _ = project.save(1), project.save(2)
    project.start()
    project.await_count(2)
    first.unlink()
    wait_for(lambda: project.column("SELECT count(*) FROM _checkpoints WHERE present") == [1])
    project.write("toy_job.py", toy.JOB.replace('content["value"]', '10 * content["value"]'))
    wait_for(lambda: project.column("SELECT value FROM results") == [20])
    assert project.job()["earlier_results"] == 2
    project.write("toy_job.py", toy.JOB + "# Only a comment differs.\n")
    wait_for(lambda: project.column("SELECT value FROM results ORDER BY 1") == [1, 2])
    assert project.rows("SELECT count(*), count(DISTINCT job_version) FROM all_results") == [(3, 2)]


def test_a_broken_edit_is_reported_while_the_old_config_runs_on(project):
    good = project.toy_config().read_text()
    project.start()
    project.config(good + "intervall = 3")
    wait_for(lambda: "intervall" in str(project.status()["daemon"]["troubles"]))
    project.save(1)
    project.await_count(1)
    project.config(good.replace("[orchestrator]", "[orchestrator]\nworkers = 2") + toy.table("added"))
    project.await_count(2)
    assert project.status()["daemon"]["troubles"] == []


def test_scans_alone_find_checkpoints_when_no_file_event_comes(project):
    project.toy_config(settings="scan_interval = 0.1")
    deaf = "import watchfiles; watchfiles.watch = lambda *a, **k: (); from orchestrator.cli import main; main()"
    project.spawn(sys.executable, "-c", deaf, "start")
    wait_for(lambda: project.status()["daemon"]["running"] and project.job()["state"] == "waiting")
    for count, value in enumerate((1, 2), start=1):
        project.save(1, value)
        project.await_count(count)
    shutil.rmtree(project.root / "run")
    project.save(2)
    project.await_count(3)


def test_the_daemon_and_the_readers_never_import_tensorflow(project):
    project.toy_config('best = { metric = "score", mode = "max" }')
    project.save(1)
    for arguments in (["start", "--once"], ["status"], ["query", "SELECT 1"], ["board"], ["report"]):
        command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *arguments]
        imported = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True).stderr
        names = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
        assert "orchestrator.cli" in names
        assert not names & {"tensorflow", "keras", "h5py", "distributed"}


def test_a_jump_forward_gives_one_tick_and_no_burst():
    before = datetime(2030, 3, 31, 0, 59, tzinfo=UTC)
    trigger, a_year_on = SteadyTrigger(10), before + timedelta(days=365)
    assert trigger.get_next_fire_time(before, before) == before + timedelta(seconds=10)
    assert trigger.get_next_fire_time(before, a_year_on) == a_year_on + timedelta(seconds=10)


def test_ticks_go_on_after_the_clock_went_back():
    ticked = threading.Event()
    ticks = Ticks(lambda _: ticked.set())
    ticks.configure({"job": 3600})
    # As the scheduler sees it when the clock has gone back a day.
    ticks._scheduler.modify_job("job", next_run_time=datetime.now(UTC) + timedelta(days=1))
    ticks.mend()
    assert ticked.wait(30)
    ticks.close()


def test_latest_keeps_up_with_files_that_are_always_settling(project):
    command = """command = ["echo", '{"a": 1}']"""
    project.config(
        f'[jobs.j]\nkind = "command"\nwatch = "run"\ninclude = "*.pt"\nselect = "latest"\n{command}\ninterval = 0'
    )
    project.write("run/0.pt", "weights")
    project.start()
    project.spawn("sh", "-c", "for step in $(seq 1000); do echo weights > run/$step.pt; sleep 0.3; done")
    project.await_count(3)
    assert project.column("SELECT max(step) < 500 FROM results") == [1]


def test_more_jobs_than_stay_warm_are_each_loaded_twice_at_most(project):
    project.toy_config(more="".join(toy.table(f"job{number}") for number in range(11)))
    for step in range(10):
        project.save(step, do="scores['worker'] = os.getpid()")
    project.once()
    workers = project.rows("SELECT count(*), count(DISTINCT value) FROM results WHERE metric = 'worker' GROUP BY job")
    assert len(workers) == 12 and all(scored == 10 and loads <= 2 for scored, loads in workers)


def test_scoring_goes_on_while_a_long_backlog_is_taken_in(project):
    project.toy_config()
    for step in range(3000):
        project.save(step)
    project.start()
    wait_for(lambda: len(project.rows("SELECT 1 FROM results")) >= 50)
    assert len(project.rows("SELECT 1 FROM evaluations")) < 3000
    assert project.column("SELECT step FROM evaluations ORDER BY id LIMIT 50") == list(range(50))


def test_each_command_says_how_many_checkpoints_are_unscored_or_lost(project):
    project.toy_config(settings="pin_budget = 0", keys='best = { metric = "score", mode = "max" }')
    project.save(1)
    project.start()
    project.await_count(1)
    project.run("pause", "toy")
    paths = [project.save(step) for step in range(2, 7)]
    project.await_count(5, "queued")
    paths[0].unlink(), paths[1].unlink()
    project.await_count(2, "skipped")
    project.run("stop")
    for command in (["status"], ["board"], ["leaderboard"], ["export", "best", "-o", "ship"]):
        done = project.run(*command)
        said = " ".join((done.stdout + done.stderr).split())
        assert "3 checkpoints unscored" in said and "2 checkpoints lost" in said, said
    assert (project.job()["unscored"], project.job()["lost"]) == (3, 2)
    project.run("resume", "toy")
    assert "2 checkpoints lost" in project.once().stdout
    assert "unscored," not in project.run("leaderboard").stdout
