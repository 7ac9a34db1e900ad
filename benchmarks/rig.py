"""What every measurement needs: peers in processes of their own, a daemon to feed, and rows for the table."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from orchestrator.core.formatting import epoch_seconds
from orchestrator.core.processes import NO_ACCELERATORS, usable_cores
from tests.support.project import ROOT, Project

REPEATS = 3
THREADS = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"), str(usable_cores()))


class Row(NamedTuple):
    measure: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool | None


def spread(seconds: Sequence[float]) -> str:
    scale, unit = (1000, "ms") if statistics.median(seconds) < 1 else (1, "s")
    return f"{statistics.median(seconds) * scale:.3g} {unit} ({min(seconds) * scale:.3g}-{max(seconds) * scale:.3g})"


def faster(measure: str, ours: Sequence[float], peer: Sequence[float], target: float | None) -> Row:
    ratio = statistics.median(peer) / statistics.median(ours)
    return Row(
        measure,
        spread(ours),
        spread(peer),
        f"{ratio:.2f}x as fast",
        f"{target}x" if target else "",
        ratio >= target if target else None,
    )


def at_most(measure: str, ours: Sequence[float], peer: Sequence[float], target: float) -> Row:
    ratio = statistics.median(ours) / statistics.median(peer)
    return Row(measure, spread(ours), spread(peer), f"{ratio:.2f}x the time", f"at most {target}x", ratio <= target)


def run_module(module: str, *arguments: object, **environment: str) -> str:
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    ended = subprocess.run(
        command, cwd=ROOT, env=os.environ | NO_ACCELERATORS | THREADS | environment, text=True, capture_output=True
    )
    if ended.returncode:
        raise RuntimeError(f"{module} failed: {ended.stderr[-2000:]}")
    return ended.stdout


def start_peer(
    peer: str,
    folder: Path,
    model: str,
    count: int,
    stderr: int = subprocess.DEVNULL,
    module: str = "peers",
    **environment: str,
) -> subprocess.Popen:
    command = [sys.executable, "-m", f"benchmarks.{module}", peer, str(folder), model, str(count)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    return subprocess.Popen(
        command, cwd=ROOT, env=os.environ | NO_ACCELERATORS | THREADS | environment, text=True, **pipes
    )


def answer_of(peer: subprocess.Popen) -> str:
    assert peer.stdout is not None
    if not (line := peer.stdout.readline()):
        raise RuntimeError(f"this peer failed; run it by hand to see why: {peer.args!r}")
    return line


def run_peer(peer: str, folder: Path, model: str, count: int = REPEATS, **environment: str) -> dict[str, Any]:
    return json.loads(run_module("peers", peer, folder, model, count, **environment).splitlines()[-1])


def done_count(project: Project) -> int:
    return project.column("SELECT coalesce(sum(done), 0) FROM _tracks")[0]


def await_done(project: Project, count: int, pause: float = 0.25) -> None:
    """Seldom, so that the waiting takes no core from what is measured."""
    while done_count(project) < count:
        if problems := project.column(
            "SELECT reason FROM _evaluations WHERE state = 'failed' OR (state = 'queued' AND reason NOT NULL)"
        ):
            raise RuntimeError(problems[0])
        time.sleep(pause)


def deliver(project: Project, files: Iterable[Path], run: str = "run") -> tuple[float, float, float]:
    """Moves checkpoints into the run at once. Returns when that was, and when the last one started and finished."""
    before, moves = done_count(project), []
    (project.root / run).mkdir(exist_ok=True)
    for index, file in enumerate(files, start=before):
        name = f"ckpt-{index}{''.join(file.suffixes)}"
        copy = shutil.copytree if file.is_dir() else shutil.copy
        moves.append((copy(file, project.root / f".{name}"), project.root / run / name))
    began = time.time()
    for draft, target in moves:
        os.rename(draft, target)
    await_done(project, before + len(moves))
    query = "SELECT max(started_at), max(finished_at) FROM (SELECT * FROM _evaluations ORDER BY id DESC LIMIT ?)"
    started, last = project.rows(query, len(moves))[0]
    return began, epoch_seconds(started), epoch_seconds(last)


def new_project(folder: Path) -> Project:
    return Project(Path(mkdtemp(dir=folder), "project"))


@contextmanager
def warm_daemon(folder: Path, keys: str, first: list[Path]) -> Iterator[Project]:
    with new_project(folder) as project:
        project.config(f'[jobs.j]\nwatch = "run"\ninterval = 0\n{keys}')
        (project.root / "run").mkdir()
        project.start()
        deliver(project, first)
        yield project
