"""Alerts as users meet them: in SQL, in `status`, in the report and through their hook."""

import json
import math
import os
import time

import pytest

from tests.support import toy
from tests.support.project import wait_for

KEYS = 'retries = 0\nbest = { metric = "score", mode = "max" }\non = { alert = ["sh", "-c", "cat >> told"] }\n'
STANDING = "SELECT run, kind, step, last_good_step FROM alerts WHERE cleared_at IS NULL ORDER BY run"
RISING = [0.5, 0.7, 0.8, 0.85, 0.86, 0.87]


def save_all(project, values, run="run", first=1, **content):
    for step, value in enumerate(values, start=first):
        project.save(step, value, run=run, **{"weights": str(step)} | content)


def told(project):
    path = project.root / "told"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_a_backlog_raises_each_alert_and_fires_no_hook(project):
    project.toy_config(KEYS, watch="runs/*")
    save_all(project, RISING * 2, "runs/climbs twice")
    save_all(project, [*RISING, math.nan, math.nan], "runs/nan")
    save_all(project, [*RISING, 0.2, 0.21, 0.2, 0.19], "runs/<b>worse")
    save_all(project, RISING[:2], "runs/frozen")
    save_all(project, [0.8] * 3, "runs/frozen", first=3, weights="same")
    save_all(project, RISING[:1], "runs/failing")
    save_all(project, RISING[:3], "runs/failing", first=2, do="raise ValueError('planted')")
    save_all(project, RISING[:2], "runs/failed twice", do="raise ValueError('planted')")
    project.once(status=1)
    assert project.rows(STANDING) == [
        ("runs/<b>worse", "worsening", 7, 6),
        ("runs/failing", "failing", 2, 1),
        ("runs/frozen", "unchanged", 4, 3),
        ("runs/nan", "not_finite", 7, 6),
    ]
    assert told(project) == []
    alerts = project.job()["alerts"]
    assert [alert["kind"] for alert in alerts] == ["not_finite", "failing", "worsening", "unchanged"]
    assert alerts[0]["message"].endswith("since step 7; the last good checkpoint is ckpt-6.safetensors")
    project.run("report", "-o", "page.html")
    for shown in (project.run("status").stdout, (project.root / "page.html").read_text()):
        assert all(alert["message"].replace("'", "&#39;") in shown.replace("'", "&#39;") for alert in alerts)
    assert "<b>worse" not in (project.root / "page.html").read_text()

    project.toy_config(f'{KEYS}alerts = ["failing"]', watch="runs/*")
    project.once(status=1)
    assert project.rows(STANDING) == [("runs/failing", "failing", 2, 1)]


@pytest.mark.slow
def test_a_live_alert_fires_once_outlasts_a_restart_and_an_edit_and_clears(project):
    project.toy_config(KEYS)
    daemon = project.start()
    save_all(project, [0.5, math.nan])
    (event,) = wait_for(lambda: told(project))
    assert (event["event"], event["kind"], event["step"], event["last_good_step"]) == ("alert", "not_finite", 2, 1)
    assert "NaN" in event["reason"]
    daemon.kill()
    daemon.wait()
    daemon = project.start()
    save_all(project, [math.nan], first=3)
    project.await_count(3)
    assert project.rows("SELECT kind, step, cleared_at FROM alerts") == [("not_finite", 2, None)]
    project.toy_config(f"{KEYS}seed = 1")
    wait_for(lambda: project.column("SELECT count(*) FROM all_results") == [6])
    project.await_rows(STANDING, [("run", "not_finite", 2, 1)])
    save_all(project, [0.6], first=4)
    project.await_rows(STANDING, [])
    daemon.terminate()
    daemon.wait()
    assert len(told(project)) == 1
    assert not (project.state / "signals").exists()


def test_a_good_checkpoint_that_was_overwritten_is_named_by_its_evaluation(project):
    project.toy_config(KEYS)
    for value in (0.5, math.nan):
        toy.save(project.root / "run/last.safetensors", value)
        project.once()
    (message,) = project.column("SELECT message FROM alerts")
    assert message.endswith("the last good checkpoint is last.safetensors as evaluation 1 saw it")


def test_a_run_that_dies_is_quiet_and_its_siblings_that_ended_are_not(project):
    """The daemon takes over from one that started before the first save, so that no minute need pass."""
    began = time.time() - 1000
    project.toy_config(KEYS, watch="runs/*")
    lengths = {"ended": 5, "ended too": 5, "died": 3, "old": 4}
    for name, length in lengths.items():
        for step in range(1, length + 1):
            saved_at = began + 10 * step - (5000 if name == "old" else 0)
            os.utime(project.save(step, run=f"runs/{name}"), (saved_at, saved_at))
    project.run("start", "--once", "--watching-since", began)
    assert project.rows(STANDING) == [("runs/died", "quiet", 3, 3)]
    assert [event["run"] for event in told(project)] == ["runs/died"]
    lines = project.run("board").stdout.splitlines()
    assert [line[2:].split()[:3] for line in lines if line.startswith(("▶ runs/", "  runs/"))][:2] == [
        ["runs/died", "quiet", "16m"],
        ["runs/ended", "finished", "15m"],
    ]
    project.once()
    assert (project.rows(STANDING), len(told(project))) == ([("runs/died", "quiet", 3, 3)], 1)
    project.save(4, run="runs/died")
    project.once()
    assert project.rows(STANDING) == []


@pytest.mark.slow
def test_a_run_that_loses_checkpoints_is_behind(project):
    project.toy_config(KEYS, settings="pin_budget = 1")
    project.start()
    project.save(1, until="go")
    project.await_count(1, "running")
    waiting = [project.save(step) for step in (2, 3, 4)]
    project.await_count(3, "queued")
    for path in waiting:
        path.unlink()
    project.await_rows(STANDING, [("run", "behind", 2, None)])
    assert wait_for(lambda: told(project))[0]["kind"] == "behind"
