import json
import math
import os
import subprocess
import sys

import pytest

from tests.support import toy
from tests.support.project import COMMAND, wait_for


@pytest.fixture(scope="module")
def finished(shared_project):
    project = shared_project
    project.toy_config('retries = 0\nbest = { metric = "score", mode = "max" }', watch="**/")
    for step in range(4):
        project.save(step, run="=cmd()", do="print('hello'); ctx.episode(ctx.step, 1)")
        project.save(step, [1, math.nan, 2, math.inf][step], run="<b>x</b>")
    project.save(3, run="$x^$", do="raise ValueError('<script>alert(1)</script>')")
    project.once(status=1)
    return project


def test_query_formats_keep_text_as_text_and_numbers_as_numbers(finished):
    sql = "SELECT run, value, 'Infinity' AS word FROM latest WHERE metric = 'score' ORDER BY run"
    rows = json.loads(finished.run("query", sql, "--format", "json").stdout, parse_constant=pytest.fail)
    assert rows == [
        {"run": "<b>x</b>", "value": math.inf, "word": "Infinity"},
        {"run": "=cmd()", "value": 3, "word": "Infinity"},
    ]
    assert finished.run("query", sql, "--format", "csv").stdout.splitlines()[2] == "'=cmd(),3.0,Infinity"
    assert finished.run("query", "SELECT '[bold]a' || char(27) || '[2J' AS t").stdout.split() == [
        "t",
        "-------",
        "[bold]a",
    ]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM _scores",
        "DROP VIEW results",
        "ATTACH 'new.db' AS other",
        "VACUUM INTO 'new.db'",
        "PRAGMA journal_mode = DELETE",
        "CREATE TEMP TABLE t (x)",
    ],
)
def test_query_cannot_write_or_attach(finished, sql):
    assert "only reads" in finished.run("query", sql, status=1).stderr
    assert not (finished.root / "new.db").exists()


def test_wrong_requests_say_what_would_be_right(finished):
    for arguments, status, expected in [
        (["query", "SELECT * FROM result"], 2, "the views are"),
        (["pause", "nope"], 1, "the jobs are toy"),
        (["retry", "999"], 1, "no evaluation 999"),
        (["plot", "scor"], 1, "did you mean 'score'"),
        (["compare", "one", "two"], 2, "RUN@STEP"),
        (["status", "--config", "/nowhere/o.toml"], 2, "orchestrator init"),
        (["start", "--idle-timeout", "soon"], 2, "not a duration"),
        (["tensors", "1"], 1, "recorded no tensors"),
    ]:
        done = finished.run(*arguments, status=status)
        assert (expected in done.stderr, done.stdout) == (True, ""), done.stderr


def test_logs_show_output_reasons_and_phases(finished):
    text = finished.run("logs", "toy").stdout
    for part in ("output   hello", "ValueError", "restore", "evaluate", "MB"):
        assert part in text


def test_plots_in_the_terminal_and_as_files(finished):
    text = finished.run("plot", "score").stdout
    assert "<b>x</b>  last inf, 2 not finite" in text
    assert "\x1b" not in text
    finished.run("plot", "score", "-o", "p.png")
    finished.run("plot", "score", "-o", "p.svg", "--run", "<*")
    assert (finished.root / "p.png").read_bytes().startswith(b"\x89PNG")
    picture = (finished.root / "p.svg").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in picture
    assert "=cmd()" not in picture


def test_the_report_stands_alone_and_shows_names_as_text(finished):
    finished.run("report", "-o", "report.html")
    page = (finished.root / "report.html").read_text()
    for part in (
        ">&lt;b&gt;x&lt;/b&gt;</td>",
        "&lt;script&gt;",
        "rewards in =cmd()",
        "Best checkpoints",
        "peak memory",
    ):
        assert part in page
    for part in ("<b>x", "<script", "src=", "<link"):
        assert part not in page


def test_detach_returns_once_the_daemon_is_up_or_with_its_error(project):
    project.toy_config(settings='database = "noise.db"')
    project.write("noise.db", "not a database" * 100)
    assert "noise.db" in project.run("start", "--detach", status=1).stderr
    project.toy_config()
    project.run("start", "--detach")
    assert project.status()["daemon"]["running"]
    assert "already running" in project.run("start", "--detach", status=1).stderr
    project.run("stop")
    assert project.processes() == []


def test_pause_cancel_retry_and_follow(project):
    project.toy_config()
    project.save(1)
    project.save(2, until="go", do="print('went')")
    project.start()
    follower = project.spawn(*COMMAND, "logs", "--follow", log="followed")
    wait_for(lambda: project.states() == {1: "queued", 2: "running"})
    project.run("pause", "toy")
    project.run("cancel", "2")
    assert (project.states(), project.job()["state"]) == ({1: "queued", 2: "cancelled"}, "paused")
    project.run("resume", "toy")
    project.await_count(1)
    assert "is done" in project.run("cancel", "1", status=1).stderr
    project.write("go", "")
    project.run("retry", "toy")
    wait_for(lambda: "went" in (project.root / "followed").read_text())
    assert follower.poll() is None
    project.await_count(2)


@pytest.mark.parametrize("while_running", [False, True])
def test_forget_asks_first_and_then_deletes_only_that_run(project, while_running):
    project.toy_config('best = { metric = "score", mode = "min" }\nearly_stop = { patience = 1 }', watch="runs/*")
    paths = [project.save(step, run=run) for run in ("runs/a", "runs/b") for step in (1, 2)]
    project.once()
    for path in paths:
        path.unlink()
    if while_running:
        project.start()
    project.run("forget", "runs/a", status=1, input="n\n")
    assert project.column("SELECT count(*) FROM results") == [4]
    project.run("forget", "runs/a/", input="y\n")
    assert project.column("SELECT DISTINCT run FROM all_results") == ["runs/b"]
    assert len(list((project.state / "kept").iterdir())) == 2
    assert [path.parent.name for path in (project.state / "signals").rglob("*.json")] == ["b"]


def test_an_ambiguous_step_lists_the_ids(project):
    project.toy_config(more=toy.table("other"))
    project.save(1)
    project.once()
    assert "1 (job toy, ckpt-1.safetensors), 2 (job other" in project.run("compare", "run@1", "run@1", status=1).stderr


def test_a_command_job_runs_without_a_shell_a_gpu_or_priority(project):
    project.environment |= {"CUDA_VISIBLE_DEVICES": "0"}
    project.write(
        "eval.py",
        """
        import json, os, pathlib, sys
        checkpoint, step, run, artifacts = sys.argv[1:]
        pathlib.Path(artifacts, "note.txt").write_text(run)
        print('{"progress": 0.5}')
        found = {"size": os.path.getsize(checkpoint), "step": int(step), "nice": os.nice(0), "split": "valid"}
        found |= {name: int(os.environ[name]) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
        print(json.dumps(found, indent=1))
        print("bye")
        """,
    )
    command = json.dumps([sys.executable, "eval.py", "{checkpoint}", "{step}", "{run}", "{artifacts}"])
    project.config(
        '[orchestrator]\nthreads = 3\nnice = 19\n[jobs.c]\nkind = "command"\nwatch '
        f'= "$(a b)"\ninclude = ["*.pt"]\ncommand = {command}'
    )
    project.write("$(a b)/model-7.pt", "12345")
    project.write("$(a b)/notes.txt", "no checkpoint")
    project.once()
    assert dict(project.rows("SELECT metric, value FROM results")) == {
        "size": 5,
        "step": 7,
        "nice": 19,
        "CUDA_VISIBLE_DEVICES": -1,
        "OMP_NUM_THREADS": 3,
    }
    assert (project.root / project.column("SELECT path FROM artifacts")[0]).read_text() == "$(a b)"
    assert project.column("SELECT count(*) FROM resources") >= [1]


def test_csv_on_a_terminal_cannot_steer_it(project):
    project.toy_config()
    project.once()
    ours, theirs = os.openpty()
    sql = "SELECT char(27) || ']0;title' || char(7) || char(155) AS text"
    project.run("query", sql, "--format", "csv", capture_output=False, stdout=theirs, stderr=subprocess.PIPE)
    assert os.read(ours, 1000).split() == [b"text", b"]0;title"]
    assert "\x1b]0;title" in project.run("query", sql, "--format", "csv").stdout
