"""The daemon against its peers, on the same checkpoints, data and threads."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.rig import REPEATS, THREADS, Row, at_most, deliver, faster, run_peer, start_peer, warm_daemon
from orchestrator.core.processes import NO_ACCELERATORS
from tests.support.project import COMMAND, ROOT

_SAVES = 12
_SECONDS_BETWEEN_SAVES = 1.5


def _checkpoints(folder: Path, model: str) -> list[Path]:
    return sorted((folder / model).glob("*.weights.h5"), key=lambda path: int(path.name.partition(".")[0]))


def _scoring(folder: Path, model: str) -> tuple[Path, str, list[Path]]:
    keys = (
        f'model = "{ROOT}/benchmarks/workloads.py:{model}"\ndata = "{folder}/data.npz"\nmetrics = ["loss", "accuracy"]'
    )
    return folder, keys, _checkpoints(folder, model)[:2]


def _per_checkpoint(folder: Path, model: str, targets: tuple[float, float | None]) -> Iterator[Row]:
    files = _checkpoints(folder, model)
    with warm_daemon(*_scoring(folder, model)) as project:
        ours = [(times[2] - times[0]) / len(files) for times in (deliver(project, files) for _ in range(REPEATS))]
        scores = np.reshape(project.column("SELECT value FROM results ORDER BY step, metric DESC"), (-1, 2))[
            -len(files) :
        ]
    peers = {
        "the Keras loop": (run_peer("keras_loop", folder, model), targets[0]),
        "the Keras loop with oneDNN on": (run_peer("keras_loop", folder, model, TF_ENABLE_ONEDNN_OPTS="1"), None),
    } | ({"SidecarEvaluator": (run_peer("sidecar", folder, model), targets[1])} if targets[1] else {})
    for name, (peer, target) in peers.items():
        np.testing.assert_allclose(scores, peer["scores"], atol=3e-4, err_msg=f"the scores of {name} differ")
        yield faster(f"{model.upper()} checkpoint, against {name}", ours, peer["seconds"], target)
    if targets[1]:
        floor = at_most(
            f"{model.upper()} checkpoint, against the floor",
            ours,
            run_peer("floor", folder, model, TF_ENABLE_ONEDNN_OPTS="1")["seconds"],
            1.15,
        )
        yield floor if model == "cnn" else floor._replace(target="", met=None)


def cnn(folder: Path) -> Iterator[Row]:
    return _per_checkpoint(folder, "cnn", (1.5, 1.5))


def mlp(folder: Path) -> Iterator[Row]:
    return _per_checkpoint(folder, "mlp", (3, 1.3))


def lstm(folder: Path) -> Iterator[Row]:
    return _per_checkpoint(folder, "lstm", (1, None))


def torch_cnn(folder: Path) -> Iterator[Row]:
    (own := folder / "torch").mkdir()
    command = [sys.executable, "-m", "benchmarks.torch_peer", str(own), str(REPEATS)]
    peer = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | NO_ACCELERATORS | THREADS))
    files = sorted(own.glob("*.pt"))
    keys = f'model = "{ROOT}/benchmarks/torch_peer.py:build"\ndata = "{own}/data.npz"\n'
    keys += 'metrics = ["cross_entropy", "accuracy"]'
    with warm_daemon(folder, keys, files[:2]) as project:
        ours = [(times[2] - times[0]) / len(files) for times in (deliver(project, files) for _ in range(REPEATS))]
        scores = project.column("SELECT value FROM results ORDER BY step, metric DESC")[-2 * len(files) :]
    np.testing.assert_allclose(np.reshape(scores, (-1, 2)), peer["scores"], atol=3e-4)
    yield faster("PyTorch CNN checkpoint, against a hand-written loop", ours, peer["seconds"], 1)


def episodes(folder: Path) -> Iterator[Row]:
    files = [folder / "agent.keras"] * 4
    with warm_daemon(folder, 'kind = "episodes"\nenv = "CartPole-v1"\nepisodes = 100', files[:1]) as project:
        ours = [(times[2] - times[0]) / len(files) for times in (deliver(project, files) for _ in range(REPEATS))]
        rewards = project.column("SELECT reward FROM episodes WHERE evaluation_id = 2 ORDER BY episode")
    peer = run_peer("episodes_one_at_a_time", folder, "agent")
    np.testing.assert_array_equal(rewards, peer["scores"])
    yield faster("100 CartPole episodes, against one at a time", ours, peer["seconds"], 20)


def recurrent(folder: Path) -> Iterator[Row]:
    """Both policies play 100 episodes of 200 steps, since Pendulum's never end sooner."""
    seconds = {}
    for name in ("stateful", "stateless"):
        files = [folder / f"{name}.keras"] * 2
        with warm_daemon(folder, 'kind = "episodes"\nenv = "Pendulum-v1"\nepisodes = 100', files[:1]) as project:
            deliveries = [deliver(project, files) for _ in range(REPEATS)]
        seconds[name] = [(finished - saved) / len(files) for saved, _, finished in deliveries]
    yield at_most(
        "100 episodes of a stateful LSTM, against a dense policy", seconds["stateful"], seconds["stateless"], 3
    )


def delay(folder: Path) -> Iterator[Row]:
    ours, file = [], _checkpoints(folder, "mlp")[:1]
    with warm_daemon(*_scoring(folder, "mlp")) as project:
        for pause in np.random.default_rng(0).uniform(0.3, 1.3, _SAVES):
            time.sleep(pause)
            saved, started, _ = deliver(project, file)
            ours.append(started - saved)
    yield at_most(
        "save to start, against SidecarEvaluator",
        ours,
        run_peer("sidecar_delay", folder, "mlp", _SAVES)["seconds"],
        0.25,
    )


def _timed(action: Callable[[], object], repeats: int = REPEATS) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(repeats):
        action()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def starting(folder: Path) -> Iterator[Row]:
    ours = []
    with warm_daemon(*_scoring(folder, "mlp")) as project:
        for _ in range(REPEATS):
            worker = max(project.processes("orchestrator.execution.worker"), key=psutil.Process.create_time)
            worker.kill()
            worker.wait()
            saved, _, finished = deliver(project, _checkpoints(folder, "mlp")[:1])
            ours.append(finished - saved)
        yield faster(
            "a replacement worker, against a fresh process",
            ours,
            _timed(lambda: run_peer("fresh_process", folder, "mlp")),
            5,
        )

        def timed(*command: str) -> list[float]:
            return _timed(lambda: subprocess.run(command, cwd=project.root, capture_output=True, check=True))

        importing = timed(sys.executable, "-c", "import tensorflow")
        for arguments in (["status"], ["query", "SELECT * FROM latest"], ["--help"]):
            yield at_most(f"`{arguments[0]}`, against `import tensorflow`", timed(*COMMAND, *arguments), importing, 0.2)


def _ask(process: subprocess.Popen) -> None:
    assert process.stdin is not None
    print(file=process.stdin, flush=True)


def beside_training(folder: Path) -> Iterator[Row]:
    """Each side evaluates the same checkpoints at the same pace, in turns with the trainer running alone."""
    files = _checkpoints(folder, "cnn")[:4]
    sidecar = start_peer("sidecar_beside", folder, "cnn", REPEATS * len(files), subprocess.PIPE)

    def await_sidecar() -> None:
        assert sidecar.stderr is not None
        next(line for line in sidecar.stderr if line == "evaluated\n")

    def use_sidecar(_: Path) -> None:
        _ask(sidecar)
        await_sidecar()

    def steps() -> int:
        _ask(trainer)
        return int(trainer.stdout.readline()) if trainer.stdout else 0

    def rate(evaluate: Callable[[Path], object]) -> tuple[float, float]:
        before, began = steps(), time.perf_counter()
        for count, file in enumerate(files, start=1):
            evaluate(file)
            time.sleep(max(0, began + count * _SECONDS_BETWEEN_SAVES - time.perf_counter()))
        return steps() - before, time.perf_counter() - began

    await_sidecar()
    with warm_daemon(*_scoring(folder, "cnn")) as project, start_peer("trainer", folder, "cnn", 0) as trainer:
        sides: list[Callable[[Path], object]] = [lambda _: None, lambda file: deliver(project, [file]), use_sidecar]
        try:
            rounds = np.array([[rate(side) for side in sides] for _ in range(REPEATS)])
        finally:
            trainer.kill()
            sidecar.kill()
    alone = rounds[:, 0, 0] / rounds[:, 0, 1]
    ours, theirs = ((rounds[:, side, 1] - rounds[:, side, 0] / alone) / len(files) for side in (1, 2))
    yield at_most("training time lost to an evaluation, against SidecarEvaluator", ours.tolist(), theirs.tolist(), 1)
