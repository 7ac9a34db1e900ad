"""Many runs, many results, a large checkpoint, and a cluster."""

import json
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.rig import REPEATS, ROOT, Row, at_most, await_done, deliver, done_count, faster, new_project, spread
from orchestrator.board.screen import Screen
from orchestrator.config.document import locate_state
from tests.support import toy
from tests.support.cluster import Cluster
from tests.support.project import Project, wait_for

_IDLE_SECONDS = 70
_HISTORY = """
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {each})
INSERT INTO _checkpoints (run_id, name, digest, found, present, scan, modified, discovered_at)
SELECT run_id, 'old-' || i, 'old', found, 0, -1, i, discovered_at FROM _checkpoints, n;
INSERT INTO _evaluations (track_id, checkpoint_id, scan, modified, step, step_source, state, seconds, finished_at)
SELECT t.id, c.id, scan, modified, modified, 'name', 'done', 0.1, discovered_at
FROM _checkpoints c JOIN _tracks t USING (run_id) WHERE digest = 'old';
INSERT INTO _scores SELECT id, 'default', 'score', random() % 100, track_id FROM _evaluations WHERE scan = -1;
WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 9)
INSERT INTO _episodes (evaluation_id, episode, reward) SELECT id, i, i FROM _evaluations, n WHERE scan = -1;
"""


def idle(folder: Path) -> Iterator[Row]:
    """Warm workers are not counted."""
    with new_project(folder) as project:
        keys = f'model = "{ROOT}/benchmarks/workloads.py:agent"\nkind = "episodes"\nenv = "CartPole-v1"\nepisodes = 2'
        project.config(f'[jobs.j]\nwatch = "runs/*"\nselect = "latest"\nbest = {{ metric = "reward_mean" }}\n{keys}')
        for run in range(100):
            (directory := project.root / f"runs/{run}").mkdir(parents=True)
            for step in range(100):
                shutil.copyfile(folder / "agent.keras", directory / f"{step}.keras")
        daemon = psutil.Process(project.start().pid)
        await_done(project, 100)
        time.sleep(3)
        busy, read = sum(daemon.cpu_times()[:2]), daemon.io_counters().read_chars
        time.sleep(_IDLE_SECONDS)
        share, read = (sum(daemon.cpu_times()[:2]) - busy) / _IDLE_SECONDS, daemon.io_counters().read_chars - read
        megabytes = daemon.memory_info().rss / 1e6
    met = share < 0.005 and megabytes < 150 and read < (folder / "agent.keras").stat().st_size
    yield Row(
        "idle, with 100 runs of 100 checkpoints",
        f"{share:.2%} of a core, {megabytes:.0f} MB",
        "",
        f"{read} bytes read",
        "0.5%, 150 MB",
        met,
    )


def _exported(project: Project) -> int:
    with suppress(OSError):
        return sum(json.loads(path.read_text())[0] for path in project.state.glob("tensorboard/runs/*/toy/.exported"))
    return 0


def _with_history(folder: Path, each: int) -> list[list[float]]:
    with new_project(folder) as project:
        project.toy_config('best = { metric = "score", mode = "max" }', watch="runs/*")
        for run in range(100):
            file = project.save(0, run=f"runs/{run}")
        project.once()
        with closing(sqlite3.connect(project.state / "results.db")) as connection:
            connection.executescript(_HISTORY.format(each=each))
        screen, times = Screen(locate_state(project.root / "orchestrator.toml", None), print), []
        for action in (lambda: project.run("status", cwd=project.root), lambda: screen.frame(200, 50)):
            marks = [(action(), time.perf_counter())[1] for _ in range(2 * REPEATS)]
            times.append([later - earlier for earlier, later in pairwise(marks)])
        project.start()
        # The history was put in behind the daemon's back, so it first has TensorBoard's files to write.
        wait_for(lambda: _exported(project) > 100 * each, 300)
        deliver(project, [file], "runs/0")

        return [
            *times,
            [(t[2] - t[0]) / 100 for t in (deliver(project, [file] * 100, "runs/0") for _ in range(REPEATS))],
        ]


def history(folder: Path) -> Iterator[Row]:
    pairs = zip(
        ("`status`", "a board frame", "scheduling"),
        _with_history(folder, 1000),
        _with_history(folder, 100),
        strict=True,
    )
    for name, large, small in pairs:
        yield at_most(f"{name} with 100,000 evaluations, against 10,000", large, small, 2)


def large(folder: Path) -> Iterator[Row]:
    with new_project(folder) as project:
        command = (
            '[jobs.large]\nkind = "command"\nwatch = "large"\ninclude = "*"\ninterval '
            '= 0\ncommand = ["echo", "{\\"a\\": 1}"]'
        )
        project.toy_config(more=command)
        (project.root / "large").mkdir()
        file, daemon = toy.save(project.root / "small.safetensors", 1), psutil.Process(project.start().pid)
        deliver(project, [file])
        time.sleep(2)
        toy.save(project.root / "huge", 1, size=10**9)
        before, peak, delays = daemon.memory_info().rss, 0, []
        os.rename(project.root / "huge", project.root / "large/1.safetensors")
        wait_for(project.pins)
        for step in range(100, 10_000):
            began = time.perf_counter()
            project.save(step)
            wait_for(lambda step=step: project.rows("SELECT 1 FROM results WHERE step = ?", step))
            delays.append(time.perf_counter() - began)
            peak = max(peak, daemon.memory_info().rss)
            if project.rows("SELECT 1 FROM results WHERE job = 'large'"):
                break
    growth = (peak - before) / 1e6
    yield Row(
        "another job's save to score, beside a 1 GB checkpoint",
        spread(delays),
        "",
        f"memory +{growth:.0f} MB",
        "flat and live",
        growth < 20 and max(delays) < 2,
    )


def _on_cluster(folder: Path, workers: int, threads: int, count: int, deed: str) -> list[float]:
    with new_project(folder) as project:
        cluster, file = Cluster(project), toy.save(project.root / "one.safetensors", 1, do=deed)
        cluster.scheduler()
        for _ in range(workers):
            cluster.worker(threads=threads)
        project.toy_config(settings=cluster.settings)
        project.start()
        # Until every slot is there and warm.
        gate = toy.save(project.root / "gate.safetensors", 1, until="go")
        (project.root / "run").mkdir()
        for slot in range(workers * threads):
            shutil.copy(gate, project.root / f"run/gate-{slot}.safetensors")
        wait_for(lambda: project.column("SELECT count(progress_done) FROM _evaluations") == [workers * threads])
        project.write("go", "")
        wait_for(lambda: done_count(project) == workers * threads)
        return [(times[2] - times[0]) / count for times in (deliver(project, [file] * count) for _ in range(REPEATS))]


def cluster(folder: Path) -> Iterator[Row]:
    two, one = (_on_cluster(folder, workers, 1, 8, "sum(range(25_000_000))") for workers in (2, 1))
    yield faster("two Dask workers, against one", two, one, 1.7)
    each = _on_cluster(folder, 4, 16, 400, "")
    yield Row(
        "a trivial job on 64 Dask slots", spread(each), "", f"{1 / sorted(each)[len(each) // 2]:.0f} a second", "", None
    )
