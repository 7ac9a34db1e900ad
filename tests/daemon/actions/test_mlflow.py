"""A real MLflow server holds what `results` holds."""

import json
from contextlib import closing
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest

from tests.support.project import wait_for
from tests.support.servers import SECRET, Gate

pytestmark = pytest.mark.slow


def ask(port, route, body=None, **query):
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/{route}?{urlencode(query)}"
    with urlopen(Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})) as answer:
        return json.load(answer)


def runs_in(port, name):
    experiments = ask(port, "experiments/search", max_results=99)["experiments"]
    ids = [each["experiment_id"] for each in experiments if each["name"] == name]
    return ask(port, "runs/search", {"experiment_ids": ids}).get("runs", []) if ids else []


def points_in(port, name):
    return sorted(
        (run["info"]["run_name"], point["key"], int(point.get("step", 0)), point["value"])
        for run in runs_in(port, name)
        for last in run["data"].get("metrics", [])
        for point in ask(port, "metrics/get-history", run_id=run["info"]["run_id"], metric_key=last["key"])["metrics"]
    )


def test_every_point_arrives_once_through_restarts_outages_and_lost_answers(project, port_of):
    port = port_of("mlflow")

    def is_mirrored():
        return points_in(port, "sweep") == sorted(project.rows("SELECT run, metric, step, value FROM results"))

    project.write("runs/a/params.json", '{"lr": 0.1, "net": {"depth": 2}, "api_key": "hidden"}')
    project.save(10, 0.5, "runs/a"), project.save(20, 0.25, "runs/b")
    project.toy_config(watch="runs/*")
    project.once()
    with closing(Gate(port)) as gate:
        uri = gate.url.replace("//", f"//me:{SECRET}@")
        settings = f'mlflow = {{ uri = "{uri}", experiment = "sweep" }}'
        project.toy_config(watch="runs/*", settings=settings)
        project.once()
        assert points_in(port, "sweep") == [("runs/a", "score", 10, 0.5), ("runs/b", "score", 20, 0.25)]
        parameters = [each for run in runs_in(port, "sweep") for each in run["data"].get("params", [])]
        assert {each["key"]: each["value"] for each in parameters} == {"lr": "0.1", "net.depth": "2"}

        gate.close()
        daemon = project.start()
        project.save(30, 0.75, "runs/a")
        project.await_count(3)
        wait_for(lambda: "MLflow" in project.run("status").stdout)
        shown = project.run("status").stdout + project.run("logs").stdout
        daemon.kill(), daemon.wait()

        # The server takes the points, and its answer never arrives.
        lost = []
        gate.loses_answer = lambda path: "log-batch" in path and not lost and not lost.append(path)
        gate.open()
        project.start()
        project.save(5, 0.125, "runs/a")
        project.await_count(4)
        wait_for(lambda: lost and is_mirrored() and "MLflow" not in project.run("status").stdout)
        project.run("stop")
        project.once()
        assert (is_mirrored(), len(points_in(port, "sweep"))) == (True, 4)

        project.toy_config("seed = 1", watch="runs/*", settings=settings)
        project.once()
        assert (is_mirrored(), len(runs_in(port, "sweep"))) == (True, 2)
    shown += project.output + project.run("report", "-o", "r.html").stdout + (project.root / "r.html").read_text()
    assert SECRET not in shown + (project.state / "results.db").read_bytes().decode("latin1")


@pytest.mark.parametrize(
    ("route", "addition"),
    [
        ("log-metric", {"key": "test_accuracy", "value": 0.9, "timestamp": 1}),
        ("log-metric", {"key": "score", "value": 1, "timestamp": 1, "step": 99}),
        ("log-parameter", {"key": "reviewed_by", "value": "me"}),
        ("set-tag", {"key": "mlflow.note.content", "value": "ship this one"}),
    ],
)
def test_a_run_that_its_user_added_to_is_never_deleted(project, port_of, route, addition):
    port, name = port_of("mlflow"), f"{route}-{addition['key']}"
    settings = f'mlflow = {{ uri = "http://127.0.0.1:{port}", experiment = "{name}" }}'
    project.toy_config(settings=settings)
    project.save(1)
    project.once()
    (theirs,) = (run["info"]["run_id"] for run in runs_in(port, name))
    ask(port, f"runs/{route}", {"run_id": theirs, **addition})
    project.save(2)
    project.once()
    assert [run["info"]["run_id"] for run in runs_in(port, name)] == [theirs]
    assert ("run", "score", 2, 2) in points_in(port, name)

    project.toy_config("seed = 1", settings=settings)
    project.once()
    tags = {run["info"]["run_id"]: {tag["key"] for tag in run["data"]["tags"]} for run in runs_in(port, name)}
    assert "orchestrator.superseded" in tags.pop(theirs)
    assert ["orchestrator.superseded" in each for each in tags.values()] == [False]
