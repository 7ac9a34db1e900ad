"""A state directory on a FUSE mount, and nodes that each have their own name and their own local disk."""

import json
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import toy
from tests.support.disks import CannotMount, shared_disk
from tests.support.project import COMMAND, ROOT, Project, wait_for

pytestmark = pytest.mark.slow
BEST = 'best = { metric = "score", mode = "max", keep = 2 }'
AS_NODE = 'hostname "$0" && export TMPDIR="$1" && shift && exec "$@"'


@pytest.fixture
def project(tmp_path):
    try:
        with shared_disk(tmp_path / "shared") as folder, Project(folder / "project") as made:
            yield made
    except CannotMount as error:
        pytest.skip(str(error))


class Node:
    def __init__(self, project, disk):
        self.project, self.disk = project, disk
        self._command = ["unshare", "--uts", "sh", "-c", AS_NODE, disk.name, str(disk), *COMMAND]
        if subprocess.run(["unshare", "--uts", "true"], capture_output=True).returncode:
            pytest.skip("a node with a name of its own needs the right to unshare")

    def run(self, *arguments):
        self.disk.mkdir(exist_ok=True)
        options = {"cwd": self.project.root, "env": self.project.environment, "capture_output": True, "text": True}
        return subprocess.run([*self._command, *arguments], timeout=120, **options)

    def start(self):
        self.disk.mkdir(exist_ok=True)
        self.daemon = self.project.spawn(*self._command, "start", log="daemon.out")

    def done(self):
        with suppress(StopIteration, sqlite3.Error):
            live = sqlite3.connect(f"{next(self.disk.glob('*/results.db')).as_uri()}?mode=ro", uri=True)
            return {step for (step,) in live.execute("SELECT step FROM results")}
        return set()

    def lose(self):
        self.daemon.kill(), self.daemon.wait()
        shutil.rmtree(self.disk)


def test_two_nodes_that_are_killed_in_turn_lose_and_double_nothing(project, tmp_path):
    project.toy_config(BEST, settings="scan_interval = 0.1")
    first, second = Node(project, tmp_path / "first"), Node(project, tmp_path / "second")
    for node, steps in ((first, range(1, 7)), (second, range(7, 13))):
        node.start()
        for step in steps:
            project.save(step)
            wait_for(lambda node=node, step=step: step in node.done())
            # The trainer keeps one, so what no snapshot has must come from its pin.
            (project.root / f"run/ckpt-{step - 1}.safetensors").unlink(missing_ok=True)
        assert not [path for path in project.state.rglob("*") if path.name.endswith(("-wal", "-shm"))]
        node.lose()
    assert first.run("start", "--once").returncode == 0
    assert sorted(project.rows("SELECT step, value FROM results")) == [(step, step) for step in range(1, 13)]
    assert project.column("SELECT state FROM evaluations") == ["done"] * 12
    kept = [Path(path).read_bytes() for path in project.column("SELECT path FROM best ORDER BY rank")]
    assert (kept, project.pins()) == ([toy.content(12), toy.content(11)], [])


def test_another_node_reads_but_cannot_run_beside_it(project, tmp_path):
    project.toy_config(BEST, settings="scan_interval = 0.1")
    first, second = Node(project, tmp_path / "first"), Node(project, tmp_path / "second")
    project.save(1)
    first.start()
    wait_for(lambda: "1.0" in second.run("query", "SELECT value FROM results", "--format", "csv").stdout)
    for arguments in (["status"], ["query", "SELECT 1"]):
        done = second.run(*arguments)
        assert "as of a snapshot that is" in done.stdout + done.stderr
    assert json.loads(second.run("status", "--json").stdout)["jobs"][0]["name"] == "toy"
    refused = second.run("start")
    assert (refused.returncode != 0, "first" in refused.stderr) == (True, True), refused.stderr
    assert "run `orchestrator stop` there" in second.run("stop").stderr
    assert (first.run("stop").returncode, first.daemon.wait(60)) == (0, 0)


def test_a_daemon_that_slept_through_a_takeover_ends_and_harms_nothing(project, tmp_path):
    project.toy_config(BEST, settings="scan_interval = 0.1")
    first, second = Node(project, tmp_path / "first"), Node(project, tmp_path / "second")
    project.save(1)
    first.start()
    wait_for(first.done)
    first.daemon.send_signal(signal.SIGSTOP)
    project.save(2), project.save(3)
    second.start()
    wait_for(lambda: second.done() == {1, 2, 3})
    first.daemon.send_signal(signal.SIGCONT)
    assert first.daemon.wait(60) != 0
    assert (second.run("stop").returncode, second.daemon.wait(60)) == (0, 0)
    kept = [Path(path).read_bytes() for path in project.column("SELECT path FROM best ORDER BY rank")]
    assert kept == [toy.content(3), toy.content(2)]


def test_the_slurm_recipe_carries_its_results_from_job_to_job(project, tmp_path):
    (script,) = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guides/running.md").read_text(), re.S | re.M)
    project.toy_config(BEST)
    project.write("train.py", "")
    for step in (1, 2):
        (node := tmp_path / f"node{step}").mkdir()
        own = {"PATH": f"{Path(sys.executable).parent}:{project.environment['PATH']}", "TMPDIR": str(node)}
        path = project.save(step)
        subprocess.run(["bash", "-c", script], cwd=project.root, env=project.environment | own, check=True)
        path.unlink()
    kept = [Path(path).read_bytes() for path in project.column("SELECT path FROM best ORDER BY rank")]
    assert kept == [toy.content(2), toy.content(1)]
