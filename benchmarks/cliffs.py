"""Cases that could be many times as slow as their neighbours."""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import h5py

from benchmarks.rig import REPEATS, ROOT, Row, at_most, await_done, deliver, done_count, new_project, run_module
from orchestrator.checkpoints.watch.settling import SETTLE_SECONDS
from orchestrator.core.processes import ONEDNN_ON
from tests.support.project import Project

_JOBS, _BACKLOG = 20, 10
_FEW, _MANY = 20, 20_000
_WATCHED_SECONDS = 10
_PEERS = {
    "oneDNN on": ("plain", ONEDNN_ON),
    "oneDNN off": ("plain", dict.fromkeys(ONEDNN_ON, "0")),
    "XLA": ("xla", ONEDNN_ON),
}
_EVALUATING = """SELECT p.seconds FROM phases p JOIN evaluations e ON e.id = p.evaluation_id
    WHERE job = ? AND phase = 'evaluate' ORDER BY e.id"""


def _evaluating(parent: Path, models: list[Path]) -> dict[str, list[float]]:
    """By name, the seconds that a warm worker takes to run the model and score its outputs."""
    with new_project(parent) as project:
        project.config(
            "".join(
                f'[jobs.j{index}]\nwatch = "{index}"\ninterval = 0\ndata = "{model}/data.npz"\nmetrics = ["accuracy"]\n'
                f'imports = ["{ROOT}/benchmarks/real_models.py"]\n{(model / "keys.toml").read_text()}\n'
                for index, model in enumerate(models)
            )
        )
        project.start()
        for index, model in enumerate(models):
            deliver(project, [*model.glob("model.*")] * (1 + REPEATS), str(index))
        return {model.name: project.column(_EVALUATING, f"j{index}")[1:] for index, model in enumerate(models)}


def architectures(parent: Path) -> Iterator[Row]:
    (folder := parent / "architectures").mkdir()
    run_module("architectures", "write", folder)
    ours = _evaluating(parent, sorted(folder.iterdir()))
    peers = {
        name: json.loads(run_module("architectures", how, folder, **environment).splitlines()[-1])
        for name, (how, environment) in _PEERS.items()
    }
    shutil.rmtree(folder)
    ratios = {}
    for name, seconds in ours.items():
        theirs = {peer: round(times[name], 2) for peer, times in peers.items() if name in times}
        ratios[name] = statistics.median(seconds) / min(theirs.values())
        print(f"{name}: {statistics.median(seconds):.2f} s, against {theirs}", file=sys.stderr)
    worst = max(ratios, key=ratios.__getitem__)
    yield Row(
        f"{len(ratios)} unlike models, against the best forward pass with oneDNN on, off and XLA",
        "",
        "",
        f"{statistics.median(ratios.values()):.2f}x the time; at worst {ratios[worst]:.2f}x, for {worst}",
        "at most 2x",
        ratios[worst] <= 2,
    )
    for keras in ("Keras 3", "Keras 2"):
        first, last = ours[f"channels first in {keras}"], ours[f"channels last in {keras}"]
        yield at_most(f"a channels-first CNN in {keras}, against its channels-last twin", first, last, 2)


def _job(name: str, folder: Path) -> str:
    model, data = f"{ROOT}/benchmarks/workloads.py:linear", f"{folder}/rows.npz"
    return (
        f'[jobs.{name}]\nwatch = "run"\nmodel = "{model}"\ndata = "{data}"\nmetrics = ["accuracy", "who.py:worker"]\n'
    )


def _backlog(folder: Path, jobs: int, checkpoints: int) -> Project:
    project = new_project(folder)
    project.write("who.py", "import os\n\ndef worker(labels, outputs):\n    return os.getpid()\n")
    project.config("".join(_job(f"j{index}", folder) for index in range(jobs)))
    (project.root / "run").mkdir()
    for step in range(checkpoints):
        shutil.copyfile(folder / "linear.weights.h5", path := project.root / f"run/ckpt-{step}.weights.h5")
        with h5py.File(path, "r+") as weights:
            weights["layers/dense/vars/1"][0] = step / checkpoints
    return project


def many_jobs(folder: Path) -> Iterator[Row]:
    with _backlog(folder, _JOBS, _BACKLOG) as project:
        project.start()
        await_done(project, _JOBS * _BACKLOG)
        loads = max(project.column("SELECT count(DISTINCT value) FROM results WHERE metric = 'worker' GROUP BY job"))
    measure = f"{_JOBS} jobs on one worker, with a backlog of {_BACKLOG}"
    yield Row(measure, f"at most {loads} loads of a job", "", "", "at most 2", loads <= 2)


def _first_score(folder: Path, checkpoints: int) -> tuple[float, float]:
    """The seconds from the start to it, and then the scores a second."""
    with _backlog(folder, 1, checkpoints) as project:
        time.sleep(SETTLE_SECONDS)
        began = time.perf_counter()
        project.start()
        await_done(project, 1, 0.05)
        first = time.perf_counter() - began
        time.sleep(_WATCHED_SECONDS if checkpoints == _MANY else 0)
        rate = done_count(project) / _WATCHED_SECONDS
    shutil.rmtree(project.root)
    return first, rate


def many_checkpoints(folder: Path) -> Iterator[Row]:
    few, many = ([_first_score(folder, count) for _ in range(REPEATS)] for count in (_FEW, _MANY))
    firsts = ([first for first, _ in runs] for runs in (many, few))
    row = at_most(
        f"start to first score with {_MANY:,} checkpoints on disk, against {_FEW}", next(firsts), next(firsts), 1.2
    )
    yield row._replace(
        result=f"{row.result}; then {statistics.median(r for _, r in many):.0f} scores a second during intake"
    )
