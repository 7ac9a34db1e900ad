import base64
import json
import math
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from orchestrator.daemon.actions.chat import body_for
from tests.support import toy
from tests.support.project import ROOT, wait_for

pytestmark = pytest.mark.slow
BEST = 'best = { metric = "score", mode = "max", keep = 2 }'
RECORD = json.dumps(["sh", "-c", "cat >> events"])


def events(project):
    path = project.root / "events"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_the_best_outlive_their_originals_restarts_and_nan(project):
    project.toy_config(BEST)
    paths = [project.save(step, value) for step, value in enumerate([1, 9, 3, 7, 7.0])]
    project.once()
    for path in paths:
        path.unlink()
    for step, value in enumerate([2, math.nan, math.inf], start=5):
        project.save(step, value)
    project.once()
    rows = project.rows("SELECT rank, step, value, tied, path FROM best ORDER BY rank")
    assert [row[:4] for row in rows] == [(1, 1, 9, None), (2, 3, 7, None)]
    assert [Path(row[4]).read_bytes() for row in rows] == [toy.content(9), toy.content(7)]
    assert (project.state / "best/run/toy/best.safetensors").read_bytes() == toy.content(9)
    assert len(list((project.state / "kept").iterdir())) == 2


def test_adding_or_changing_best_ranks_earlier_results_and_deletes_no_copy(project):
    for step in range(5):
        project.save(step)
    for keys, steps in (("", []), (BEST, [4, 3]), (BEST.replace("max", "min"), [0, 1]), (BEST, [4, 3])):
        project.toy_config(keys)
        project.once()
        assert project.column("SELECT step FROM best ORDER BY rank") == steps
    assert len(list((project.state / "kept").iterdir())) == 4
    assert project.column("SELECT count(*) FROM all_results") == [5]


def test_tied_marks_what_cannot_be_told_from_the_first(project):
    project.toy_config('best = { metric = "reward_mean" }')
    for step, rewards in enumerate(([10, 20, 30, 41], [11, 19, 31, 39], [1, 10, 21, 30])):
        project.save(step, do=f"for seed, reward in enumerate({rewards}): ctx.episode(reward, 1, seed=seed)")
    project.once()
    assert project.rows("SELECT step, tied FROM best ORDER BY rank") == [(0, 1), (1, 1), (2, 0)]
    verdicts = [
        json.loads(project.run("compare", "run@0", other, "--json").stdout)["metrics"][0]["verdict"]
        for other in ("1", "run@1", "run@2")
    ]
    assert verdicts == ["tied", "tied", "A is better"]


def test_an_old_plateau_is_signalled_but_only_a_live_one_fires_the_hook_once(project):
    project.toy_config(f"{BEST}\nearly_stop = {{ patience = 2 }}\non = {{ early_stop = {RECORD} }}")
    for step, value in enumerate([5, 4, 4]):
        project.save(step, value, size=step)
    project.once()
    assert json.loads((project.state / "signals/run/toy.json").read_text())["step"] == 2
    assert events(project) == []
    project.start()
    for step in (3, 4):
        project.save(step, 4, size=step)
        project.await_count(step + 1)
    project.run("stop")
    assert [(event["event"], event["step"]) for event in events(project)] == [("early_stop", 3)]
    project.save(5, 6)
    project.once()
    assert (project.job()["early_stops"], (project.state / "signals/run/toy.json").exists()) == ({}, False)


def test_a_new_version_scores_the_kept_copies_and_accounts_for_what_was_never_scored(project):
    project.toy_config(f"retries = 0\n{BEST}")
    paths = [project.save(1, 9), project.save(2, 1), project.save(3, do="1 / 0"), project.save(4, 5)]
    project.once(status=1)
    for path in paths[:3]:
        path.unlink()
    project.write("toy_job.py", toy.JOB + "EDITED = True")
    project.once()
    assert project.states() == {1: "done", 3: "skipped", 4: "done"}
    assert (project.state / "best/run/toy/best.safetensors").read_bytes() == toy.content(9)
    assert project.pins() == []


def test_a_backlog_that_recovers_gives_no_signal(project):
    project.toy_config(f"{BEST}\nearly_stop = {{ patience = 2 }}")
    for step, value in enumerate([5, 4, 4, 4, 6]):
        project.save(step, value, size=step)
    project.once()
    assert not (project.state / "signals").exists()


def test_hooks_reach_a_command_and_a_webhook(project):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hook"
        project.toy_config(f'retries = 0\n{BEST}\non = {{ best = "{url}", failure = {RECORD} }}')
        project.save(0, 1)
        project.once()
        project.save(1, 0)
        project.save(2, 2)
        project.save(3, do="1 / 0")
        project.once(status=1)
        server.shutdown()
    first = {"event": "best", "run": "run", "job": "toy", "step": 0, "checkpoint": "ckpt-0.safetensors"}
    assert received[0] == first | {"metrics": {"score": 1}, "reason": None, "evaluation_id": 1}
    assert [event["step"] for event in received] == [0, 2]
    assert [(event["event"], event["reason"][:17]) for event in events(project)] == [("failure", "ZeroDivisionError")]


def test_slack_and_discord_get_messages_in_their_own_forms(project):
    received = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            received[self.path.split("/")[1]] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, run = f"http://127.0.0.1:{server.server_port}", "<!here>~@everyone"
        hooks = f'on = {{ result = "{url}/services/T0/B0/x", best = "{url}/api/webhooks/1/x" }}'
        project.toy_config(f"{BEST}\n{hooks}", watch=run)
        project.save(7, 0.5, run)
        project.once()
        server.shutdown()
    rest = "@everyone/ckpt-7.safetensors at step 7\nscore 0.5"
    assert received["services"] == {"text": f"Scored: toy on &lt;!here&gt;~{rest}", "mrkdwn": False}
    assert received["api"] == {"content": f"New best: toy on \\<!here>\\~{rest}", "allowed_mentions": {"parse": []}}


def test_a_slow_or_failing_hook_is_logged_and_blocks_nothing(project):
    hooks = f'on = {{ result = ["sleep", "600"], best = ["{sys.executable}", "-c", "exit(\'no luck\')"] }}'
    project.toy_config(f"{BEST}\n{hooks}", settings="hook_timeout = 3")
    for step in range(3):
        project.save(step)
    project.start()
    wait_for(lambda: project.column("SELECT count(*) FROM logs WHERE message LIKE '%ended after 3s%'") >= [1])
    assert project.column("SELECT count(*) FROM results") == [3]
    assert project.column("SELECT count(*) FROM logs WHERE message LIKE '%status 1: no luck'") >= [1]
    project.run("stop")
    assert project.processes() == []


def test_a_webhooks_password_works_and_no_secret_is_shown(project):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.headers["Authorization"]))
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:secret%401@127.0.0.1:{server.server_port}/secret2?key=secret3"
        good = project.toy_config(f'{BEST}\non = {{ result = "{url}", best = "{url} secret4" }}').read_text()
        project.save(1)
        shown = project.once().stdout + project.run("logs").stdout + project.run("report", "-o", "r.html").stdout
        server.shutdown()
    assert received == [("/secret2?key=secret3", "Basic " + base64.b64encode(b"me:secret@1").decode())]
    assert ("Error 500" in shown, "malformed" in shown) == (True, True)
    for slip in (('secret4" }', 'secret4"'), ("on = {", "seed = {"), ("%40", "/")):
        project.config(good.replace(*slip))
        shown += project.run("start", status=2).stderr
    assert "secret" not in shown.replace("secret4", "") + (project.root / "r.html").read_text()
    assert b"secret" not in (project.state / "results.db").read_bytes()


@pytest.mark.parametrize("pause", ["0.3", "date", None])
def test_a_message_that_is_turned_away_is_sent_again_once_the_server_allows(project, pause):
    taken, open_at, early = [], [None], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            event, now = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), time.time()
            if open_at[0] is None:
                open_at[0] = math.ceil(now) if pause == "date" else now + 0.3
                self.send_response(429)
                if pause:
                    self.send_header("Retry-After", formatdate(open_at[0], usegmt=True) if pause == "date" else pause)
            else:
                early.append(pause and now < open_at[0] - 0.01)
                taken.append(event["step"])
                open_at[0] = None
                self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.toy_config(f'on = {{ result = "http://127.0.0.1:{server.server_port}/hook" }}')
        for step in range(3):
            project.save(step)
        project.once()
        server.shutdown()
    assert (taken, any(early)) == ([2, 0, 1], False)


@pytest.mark.parametrize(
    "path", ["/api/v1/webhooks/training", "/api/webhooks/team/x", "/services/notify", "/services/ml/hooks/training"]
)
def test_a_path_that_only_starts_like_a_chats_gets_the_documented_json(path):
    event = {"event": "result", "job": "j", "run": "r", "checkpoint": "c", "step": 1, "metrics": {}, "reason": None}
    assert json.loads(body_for(f"https://example.invalid{path}", event)) == event


def test_a_trainer_obeys_with_nothing_but_the_standard_library(project):
    project.toy_config(f"{BEST}\nearly_stop = {{ patience = 1 }}", settings='state_dir = "out"')
    project.state = project.root / "out"
    project.start()
    (project.root / "orchestrator").symlink_to(ROOT / "orchestrator")
    script = """
        import time
        from orchestrator.callbacks import should_stop
        print("began", should_stop("run"), flush=True)
        while not (reason := should_stop("run")):
            time.sleep(0.05)
        print(reason)
    """
    trainer = project.spawn(sys.executable, "-S", "-E", "-B", project.write("train.py", script))
    wait_for(lambda: (project.root / "spawned.log").read_text())
    project.save(1, 2), project.save(2, 1)
    trainer.wait(90)
    assert (
        project.root / "spawned.log"
    ).read_text() == "began None\nscore has not improved for 1 evaluation since step 1\n"


def test_no_secret_of_a_run_a_config_or_a_log_reaches_a_file(project):
    project.write("run/params.json", '{"lr": 0.1, "db": {"password": "hush"}}')
    project.save(1, do="print('python train.py --api-key hu' + 'sh')")
    project.toy_config(f'{BEST}\nparams = {{ github_token = "hush" }}')
    project.once()
    project.run("export", "best", "-o", "ship")
    project.run("report")
    written = [path for folder in (project.state, project.root / "ship") for path in folder.rglob("*")]
    assert [path for path in written if path.is_file() and b"hush" in path.read_bytes()] == []
    assert project.rows("SELECT name, value FROM hyperparameters") == [("lr", 0.1)]
    assert "--api-key [hidden]" in project.run("logs").stdout
