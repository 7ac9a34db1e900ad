"""Checkpoints of the frameworks that must not meet TensorFlow, and so never enter the tests' own process.

A file in `tests/backends/trainers` has a function for each case. It saves into its run, and returns the job's
keys with what the framework's own evaluation gives, or with the reason that the job must fail with.
"""

import ast
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

TRAINERS = Path(__file__).parents[1] / "backends" / "trainers"
# These libraries call out by default.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Each of the many jobs would otherwise spend most of its time on importing it.
LIGHTNING_IN_THE_FORK_SERVER = """
import sys
if "orchestrator.execution.worker" in sys.orig_argv and any("torch" in each for each in sys.orig_argv):
    from orchestrator.execution.worker.frameworks import keep_others_from
    keep_others_from("orchestrator.backends.torch.backend")
    import lightning
"""
_cases = []


def case(function):
    _cases.append(function)
    return function


def scores(by_checkpoint, steps=None, **keys):
    values = {name: {metric: float(value) for metric, value in each.items()} for name, each in by_checkpoint.items()}
    return {"keys": keys, "scores": values, "steps": steps}


def fails(reason, **keys):
    return {"keys": keys, "reason": reason}


def write_all(**usual_keys):
    found = {}
    for function in list(_cases):
        (run := Path("runs", function.__name__)).mkdir(parents=True)
        found[run.name] = expected = function(run)
        keys = {"watch": str(run), **usual_keys, **expected["keys"]}
        expected["keys"] = {key: value for key, value in keys.items() if value is not None}
    Path("cases.json").write_text(json.dumps(found))


def names_in(trainer):
    functions = (node for node in ast.parse((TRAINERS / trainer).read_text()).body if isinstance(node, ast.FunctionDef))
    return [each.name for each in functions if "case" in map(ast.unparse, each.decorator_list)]


def as_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {as_toml(each)}" for key, each in value.items()) + " }"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def table(name, keys):
    return f"[jobs.{name}]\n" + "".join(f"{key} = {as_toml(value)}\n" for key, value in keys.items())


def python(project, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=project.root, env=project.environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def bring(project, trainer):
    """As `trainer.py`, by which jobs name its models and data."""
    shutil.copy(TRAINERS / trainer, project.root / "trainer.py")
    shutil.copy(__file__, project.root / "cases.py")
    project.environment |= OFFLINE


def train_and_score(project, trainer):
    bring(project, trainer)
    python(project, "trainer.py")
    expected = json.loads((project.root / "cases.json").read_text())
    if "lightning" in trainer:
        project.environment["PYTHONPATH"] = os.pathsep.join([str(project.root / "early"), *sys.path])
        project.write("early/sitecustomize.py", LIGHTNING_IN_THE_FORK_SERVER)
    project.config("".join(table(name, each["keys"]) for name, each in expected.items()))
    project.once(status=None)
    return expected


def check(project, job, expected):
    import pytest  # Trainers and workers import this file too.

    rows = project.rows("SELECT checkpoint, state, step, reason FROM evaluations WHERE job = ?", job)
    if "reason" in expected:
        assert rows
        assert all(state != "done" and re.search(expected["reason"], reason or "") for _, state, _, reason in rows), (
            rows
        )
        return
    assert sorted((name, state, reason) for name, state, _, reason in rows) == [
        (name, "done", None) for name in sorted(expected["scores"])
    ], rows
    for name, values in expected["scores"].items():
        found = dict(project.rows("SELECT metric, value FROM results WHERE job = ? AND checkpoint = ?", job, name))
        assert {metric: found[metric] for metric in values} == pytest.approx(values, rel=2e-4, abs=1e-5), (
            name,
            found,
            values,
        )
    if expected["steps"]:
        assert {name: step for name, _, step, _ in rows} == expected["steps"]


def await_row(name):
    """For a live trainer: it goes on once the daemon has its copy, which is long before the score."""
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with closing(sqlite3.connect("file:.orchestrator/results.db?mode=ro", uri=True)) as db:
            if db.execute("SELECT 1 FROM evaluations WHERE run || '/' || checkpoint = ?", [str(name)]).fetchone():
                return
        time.sleep(0.02)
    raise TimeoutError(f"{name} has no row")
