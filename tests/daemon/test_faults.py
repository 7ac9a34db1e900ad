import math
import os
import signal
import sqlite3
import sys
import time
from contextlib import closing

import psutil
import pytest

from orchestrator.core import limits
from tests.support import toy
from tests.support.project import wait_for

pytestmark = pytest.mark.slow
LEAVE_A_CHILD = "subprocess.Popen(['sleep', '600']); Path('child').touch()"


@pytest.mark.parametrize("how", ["stop", signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_daemon_and_a_restart_finishes_from_the_pins(project, how):
    project.toy_config()
    hang = f"if not Path('child').exists(): (ctx.artifacts / 'half').touch(); {LEAVE_A_CHILD}; sum(range(10**13))"
    paths = [project.save(1), project.save(2, do=hang), project.save(3)]
    daemon = project.start()
    wait_for(lambda: (project.root / "child").exists() and len(project.states()) == 3)
    assert "already running" in project.run("start", status=1).stderr
    project.run("stop") if how == "stop" else os.killpg(daemon.pid, how)
    assert daemon.wait(60) == (-9 if how == signal.SIGKILL else 0)
    if how == signal.SIGKILL:
        wait_for(lambda: not project.processes())
    assert project.processes() == []
    expected = {"running": False, "pid": None, "host": None, "died": how == signal.SIGKILL, "troubles": []}
    assert project.status()["daemon"] == expected
    for path in paths:
        path.unlink()
    project.once()
    assert project.rows("SELECT step, value FROM results ORDER BY step") == [(1, 1), (2, 2), (3, 3)]
    assert (project.pins(), list(project.state.rglob("half"))) == ([], [])


@pytest.mark.parametrize(
    ("keys", "deed", "reason"),
    [
        ("", "os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV"),
        ("", "os._exit(3)", "exited with status 3"),
        ("", "sys.exit(4)", "SystemExit"),
        ("", "1 / 0", "ZeroDivisionError"),
        ("timeout = 1.5", "\nwhile True: ctx.progress(1, 2); time.sleep(0.01)", "timeout of 1.5s"),
        ("stall_timeout = 1.5", "time.sleep(600)", "stall_timeout"),
        ('memory_limit = "200MB"', "held = b'x' * 400_000_000; time.sleep(600)", "memory_limit of 200MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_worker_that_breaks_down_is_retried_then_fails_with_the_cause(project, keys, deed, reason):
    project.toy_config(f"retries = 1\n{keys}")
    project.save(1, do=f"{LEAVE_A_CHILD}\n{deed}")
    project.save(2)
    assert reason in project.once(status=1).stderr
    assert project.rows("SELECT state, attempts, instr(reason, ?) > 0 FROM evaluations ORDER BY step", reason) == [
        ("failed", 2, 1),
        ("done", 1, None),
    ]
    assert project.processes() == []


def test_only_the_attempt_that_succeeds_is_shown(project):
    project.toy_config()
    project.save(1, do="ctx.episode(5, 1)\nif not Path('tried').exists(): Path('tried').touch(); os._exit(1)")
    project.once()
    assert project.rows("SELECT state, attempts, reason FROM evaluations") == [("done", 2, None)]
    assert project.column("SELECT reward FROM episodes") == [5]


def test_once_exits_1_for_as_long_as_a_failed_checkpoint_is_there(project):
    project.toy_config("retries = 0")
    path = project.save(1, do="1 / 0")
    project.once(status=1)
    project.once(status=1)
    path.unlink()
    project.once()
    assert project.column("SELECT attempts FROM evaluations") == [1]


def test_a_job_that_cannot_load_is_held_keeps_its_backlog_and_goes_on_when_fixed(project):
    project.toy_config(more=toy.table("sound").replace("toy_job", "sound_job"))
    project.write("sound_job.py", toy.JOB)
    project.write("toy_job.py", "import not_installed\n" + toy.JOB)
    paths = [project.save(1), project.save(2)]
    assert "not_installed" in project.once(status=1).stderr
    project.start()
    wait_for(lambda: project.job()["state"] == "held")
    assert "No module named 'not_installed' (toy_job.py, line 1)" in project.job()["waiting_for"]
    wait_for(lambda: (project.job()["queued"], project.job(1)["done"]) == (2, 2))
    for path in paths:
        path.unlink()
    project.write("toy_job.py", toy.JOB)
    project.await_count(4)


def test_what_stays_incomplete_fails_and_a_change_reopens_it(project):
    project.toy_config(settings="incomplete_timeout = 0.5")
    path = project.save(1, size=100)
    path.write_bytes(path.read_bytes()[:-1])
    assert "incomplete or damaged" in project.once(status=1).stderr
    project.once(status=1)
    project.start()
    assert project.states() == {1: "failed"}
    project.save(1, size=100)
    project.await_count(1)
    assert project.column("SELECT state FROM evaluations") == ["done"]


def test_each_overwrite_is_scored_as_itself_and_the_newer_write_is_latest(project):
    project.toy_config()
    project.start()
    for count, (step, value) in enumerate([(5, 1), (5, 2), (9, 3), (5, 4)], start=1):
        project.save(step, value, until="go")
        wait_for(lambda count=count: project.column("SELECT count(*) FROM evaluations") == [count])
    project.write("go", "")
    project.await_count(4)
    assert project.rows("SELECT step, value FROM results ORDER BY evaluation_id") == [(5, 1), (5, 2), (9, 3), (5, 4)]
    assert project.rows("SELECT step, value FROM latest") == [(5, 4)]


def test_over_the_budget_what_is_gone_by_its_turn_is_skipped_with_the_reason(project):
    project.toy_config(settings="pin_budget = 0")
    paths = [project.save(1), project.save(2), project.save(3, until="go")]
    project.start()
    wait_for(lambda: project.states() == {1: "queued", 2: "queued", 3: "running"})
    paths[2].unlink()
    paths[1].unlink()
    project.await_count(1, "skipped")
    project.write("go", "")
    project.await_count(2)
    assert project.states() == {1: "done", 2: "skipped", 3: "done"}
    assert "pin_budget" in project.job()["last_skipped"][0]["reason"]


def test_a_locked_database_is_reported_and_nothing_is_lost(project):
    project.toy_config()
    project.start()
    with closing(sqlite3.connect(project.state / "results.db", timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        path = project.save(1)
        wait_for(lambda: "database is locked" in str(project.status()["daemon"]["troubles"]))
        wait_for(lambda: any((pin / "found.json").exists() for pin in project.pins()))
        path.unlink()
    project.await_count(1)
    assert project.status()["daemon"]["troubles"] == []


def test_a_state_directory_that_cannot_be_written_is_refused_clearly(project):
    project.toy_config()
    assert "cannot write in the state directory" in project.run("start", "--state-dir", "/proc/state", status=1).stderr


def test_numbers_are_stored_faithfully_and_nonsense_fails(project):
    project.toy_config("retries = 0")
    numbers = (
        "import numpy as np; scores.update(nan=np.nan, inf=-np.inf, "
        "big=np.int64(2**40), zero_d=np.array(0.5, 'float32'))"
    )
    project.save(0, do=numbers)
    nonsense = [
        "None",
        "[1]",
        "{}",
        "{'a': '0.5'}",
        "{'a': [1, 2]}",
        "{1: 1}",
        "{'a': 1j}",
        "{'a': 10**400}",
        "dict.fromkeys(map(str, range(10001)), 1)",
    ]
    for step, value in enumerate(nonsense, start=1):
        project.save(step, do=f"scores['instead'] = {value}")
    project.once(status=1)
    assert project.rows("SELECT metric, value, is_nan FROM results ORDER BY 1") == [
        ("big", 2**40, 0),
        ("inf", -math.inf, 0),
        ("nan", None, 1),
        ("score", 0, 0),
        ("zero_d", 0.5, 0),
    ]
    assert project.column("SELECT count(*) FROM evaluations WHERE state = 'failed' AND reason LIKE '%metric%'") == [
        len(nonsense)
    ]


def test_the_log_of_a_job_that_prints_without_end_is_bounded(project):
    project.toy_config()
    project.save(1, do="for line in range(200_000): print(line)\nprint('x' * 10**6)\nprint('the end')")
    project.once()
    lines = project.column("SELECT message FROM logs")
    assert len(lines) == limits.LOG_LINES_FIRST + 1 + limits.LOG_LINES_LAST
    assert (lines[0], lines[-1], max(map(len, lines))) == ("0", "the end", limits.LOG_LINE_CHARACTERS)


def test_a_score_is_not_filed_under_files_that_changed_meanwhile(project):
    project.toy_config('depends_on = ["setting"]')
    project.write("setting", "1")
    project.save(1, do="if Path('setting').read_text() == '1': Path('setting').write_text('2')\nscores['score'] = 2")
    project.once()
    assert project.column("SELECT count(*) FROM all_results") == [1]
    assert project.column("SELECT count(*) FROM _versions") == [2]
    assert project.states() == {1: "done"}


def test_nothing_is_written_outside_the_state_directory(project):
    project.toy_config('best = { metric = "score", mode = "max" }', watch="../outside")
    project.save(1, run="../outside")

    def files():
        return {
            path: path.stat().st_mtime_ns
            for path in project.root.parent.rglob("*")
            if path.is_file() and project.state not in path.parents
        }

    before = files()
    project.once()
    assert files() == before
    assert project.column("SELECT run FROM results") == [str(project.root.parent / "outside")]


@pytest.mark.parametrize(
    ("keys", "deed"), [("", "os._exit(1)"), ('memory_limit = "150MB"', "held = b'x' * 300_000_000; time.sleep(600)")]
)
def test_a_job_that_dies_while_it_loads_is_held_and_fails_no_checkpoint(project, keys, deed):
    project.toy_config(f"retries = 0\n{keys}")
    project.write("toy_job.py", toy.JOB + deed)
    project.save(1), project.save(2)
    project.once(status=1)
    assert (project.job()["state"], project.states(), len(project.pins())) == ("held", {1: "queued", 2: "queued"}, 2)


def test_one_checkpoint_that_looks_like_a_broken_job_blocks_no_other(project):
    project.toy_config()
    project.save(1, do="import not_installed"), project.save(2), project.save(3)
    project.once(status=1)
    assert project.states() == {1: "failed", 2: "done", 3: "done"}


def test_a_held_job_keeps_no_copies_past_the_budget(project):
    project.toy_config(settings="pin_budget = 2500", more=toy.table("broken").replace("toy_job", "missing"))
    for step in range(10):
        project.save(step, size=1000)
    project.once(status=1)
    assert (project.job()["done"], project.job(1)["queued"], len(project.pins())) == (10, 10, 2)


def test_a_file_that_never_stands_still_holds_its_own_job_only(project):
    project.toy_config('depends_on = ["growing"]', more=toy.table("other"))
    project.write("growing", "")
    project.spawn("sh", "-c", "while echo line >> growing; do sleep 0.01; done")
    project.save(1, do="time.sleep(0.1)")
    assert "growing keeps changing" in project.once(status=1).stderr
    assert (project.job()["state"], project.job(1)["done"]) == ("held", 1)


def test_a_path_that_cannot_be_looked_at_hides_no_other_run(project):
    project.toy_config(watch="runs/*")
    project.save(1, run="runs/good")
    (project.root / "runs/bad").symlink_to("x" * 300)
    project.once()
    assert project.states() == {1: "done"}


def test_writes_that_fail_as_on_a_full_disk_wait_and_then_go_through(project):
    project.toy_config()
    project.save(1)
    daemon = psutil.Process(project.start().pid)
    project.await_count(1)
    daemon.rlimit(psutil.RLIMIT_FSIZE, (10_000, psutil.RLIM_INFINITY))
    project.save(2, size=100_000)
    wait_for(lambda: "cannot write" in str(project.status()["daemon"]["troubles"]))
    daemon.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
    project.await_count(2)
    assert project.column("PRAGMA integrity_check") == ["ok"]
    assert project.rows("SELECT step, value FROM results ORDER BY step") == [(1, 1), (2, 2)]


def test_what_cannot_be_read_is_named_and_hides_nothing_else(project):
    project.toy_config(watch="runs/*")
    project.save(1, run="runs/a")
    for link in ("runs/a/latest", "runs/loop"):
        (project.root / link).symlink_to(link.rpartition("/")[2])
    project.once()
    assert project.states() == {1: "done"}
    assert [note.split()[0] for note in project.job()["notes"]] == ["runs/loop", "runs/a/latest"]


@pytest.mark.parametrize("name", ["epoch-3.onnx", "checkpoint-500/model.gguf"])
def test_checkpoints_in_an_unknown_format_are_named(project, name):
    project.write(f"run/{name}", "weights " * 20)
    project.write("run/history.pkl", "not weights " * 20)
    assert "format that we do not read" in project.run("init").stderr
    project.config('[jobs.j]\nwatch = "run"\ndata = "valid.npz"\nmetrics = ["accuracy"]')
    project.once()
    (note,) = project.job()["notes"]
    assert f"({name.partition('/')[0]})" in note
    assert "`include`" in note


def test_time_for_which_the_daemon_is_suspended_counts_against_no_limit(project):
    project.toy_config("timeout = 2\nstall_timeout = 2\nretries = 0")
    project.save(1, do="Path('began').touch()\nwhile not Path('go').exists(): time.sleep(0.01)\nPath('ended').touch()")
    daemon = project.start()
    wait_for((project.root / "began").exists)
    daemon.send_signal(signal.SIGSTOP)
    project.write("go", "")
    wait_for(lambda: (project.root / "ended").exists() and time.time() - (project.root / "go").stat().st_mtime > 2.5)
    daemon.send_signal(signal.SIGCONT)
    wait_for(lambda: project.states() != {1: "running"})
    assert project.states() == {1: "done"}


def test_status_stays_true_after_retry_and_after_an_executor_that_cannot_start(project):
    project.toy_config()
    project.write("toy_job.py", "import not_installed")
    project.save(1)
    project.write("no_dask/distributed.py", "raise ModuleNotFoundError")
    project.environment["PYTHONPATH"] = os.pathsep.join([str(project.root / "no_dask"), *sys.path])
    project.start()
    wait_for(lambda: project.job()["state"] == "held")
    project.run("retry", "toy")
    assert project.job()["state"] == "held"
    for keys in ("", "seed = 1"):
        project.toy_config(keys, settings='executor = "dask"')
        project.await_rows(f"SELECT count(*) FROM results WHERE {len(keys)} = 0 OR evaluation_id > 2", [(1,)])
        assert "executor is not in use" in project.status()["daemon"]["troubles"][0]


def test_the_largest_scores_can_be_shown(project):
    project.toy_config('best = { metric = "score", mode = "max" }')
    for step, value in enumerate([sys.float_info.max, 0.5, -sys.float_info.max, 5e-324]):
        project.save(step, value, do="[ctx.episode(scores['score'] * sign, 1, seed=sign) for sign in (1, -1, 0)]")
    assert "trouble" not in project.once().stdout
    for command in (["board"], ["report"], ["plot", "score"], ["plot", "score", "-o", "p.png"], ["compare", 1, 3]):
        assert "Warning" not in project.run(*command).stderr


def test_a_worker_sees_no_accelerator_and_goes_first_when_memory_runs_out(project):
    project.environment |= {"TPU_LOAD_LIBRARY": "1", "PJRT_DEVICE": "TPU", "JAX_PLATFORMS": "tpu"}
    project.toy_config()
    look = "print(*(os.environ[name] for name in ('TPU_LOAD_LIBRARY', 'PJRT_DEVICE', 'JAX_PLATFORMS')), end=' ')"
    project.save(
        1, do=f"os.environ['PJRT_DEVICE'] = 'TPU'; {look}; print(Path('/proc/self/oom_score_adj').read_text())"
    )
    project.once()
    assert project.column("SELECT message FROM logs") == ["0 CPU cpu 1000"]
