"""A user's folder, and the real command run in it."""

import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from tests.support import toy
from tests.support.commands import can_run_here, run_here

ROOT = Path(__file__).parents[2]
REAL = ROOT.parent / "shared" / "real"
COMMAND = [sys.executable, "-m", "orchestrator"]
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason=f"other people's checkpoints are not at {REAL}")


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still not true: line {condition.__code__.co_firstlineno}"
        time.sleep(0.03)
    return found


class Project:
    def __init__(self, root):
        self.root, self.state = root, root / ".orchestrator"
        root.mkdir(parents=True)
        # Every process that descends from ours carries this, which is how leftovers are found.
        self.environment = os.environ | {"TEST_PROJECT": str(root)}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self._started:
            process.wait()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
        return path

    def config(self, text):
        return self.write("orchestrator.toml", text)

    def toy_config(self, keys="", settings="", watch="run", more=""):
        """One job, named `toy`, that needs no TensorFlow."""
        self.write("toy_job.py", toy.JOB)
        return self.config(f"[orchestrator]\n{dedent(settings)}\n{toy.table('toy', watch, keys)}\n{dedent(more)}")

    def save(self, step, value=None, run="run", **content):
        return toy.save(self.root / run / f"ckpt-{step}.safetensors", step if value is None else value, **content)

    def run(self, *arguments, status=0, **options):
        """Runs the command in this process where that makes no difference. Any option asks for a new process."""
        arguments = list(map(str, arguments))
        if not options and can_run_here(arguments, self.environment):
            done = run_here(arguments, self.root, self.environment)
        else:
            options = {"cwd": self.root, "env": self.environment, "capture_output": True, "text": True} | options
            done = subprocess.run([*COMMAND, *arguments], timeout=300, **options)
        assert status in (None, done.returncode), done.stdout + done.stderr
        assert "Traceback" not in done.stderr or arguments[0] == "logs", done.stderr
        return done

    def once(self, status=0):
        return self.run("start", "--once", status=status)

    def spawn(self, *command, log="spawned.log"):
        with (self.root / log).open("a") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
            self._started.append(
                subprocess.Popen(list(map(str, command)), cwd=self.root, env=self.environment, **options)
            )
        return self._started[-1]

    def start(self, *arguments):
        daemon = self.spawn(*COMMAND, "start", *arguments, log="daemon.out")

        def is_up():
            assert daemon.poll() is None, self.output
            with suppress(OSError, ValueError):
                record = json.loads((self.state / "daemon.lock").read_text())
                return record["ready"] and record["pid"] == daemon.pid

        wait_for(is_up)
        return daemon

    @property
    def output(self):
        return (self.root / "daemon.out").read_text()

    def rows(self, sql, *parameters):
        with closing(sqlite3.connect(f"{(self.state / 'results.db').as_uri()}?mode=ro", uri=True)) as connection:
            return connection.execute(sql, parameters).fetchall()

    def column(self, sql, *parameters):
        return [row[0] for row in self.rows(sql, *parameters)]

    def states(self):
        return dict(self.rows("SELECT step, state FROM evaluations ORDER BY id"))

    def await_count(self, count, state="done"):
        wait_for(lambda: self.column("SELECT count(*) FROM evaluations WHERE state = ?", state) >= [count])

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def job(self, index=0):
        return self.status()["jobs"][index]

    def processes(self, running=None):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT") == str(self.root) and running in (None, *process.cmdline()):
                    found.append(process)
        return found

    def await_rows(self, sql, expected):
        """Also while the database is being replaced."""

        def is_so():
            with suppress(sqlite3.Error):
                return self.rows(sql) == expected

        wait_for(is_so)

    def move(self, target):
        self.root, self.state = target, target / ".orchestrator"

    def pins(self):
        return list((self.state / "pins").iterdir())
