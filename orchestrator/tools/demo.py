"""A throwaway project that trains the example models while a daemon evaluates them."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.checkpoints.copies.pin_folders import pins_in, remove_pin
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files, state_files
from orchestrator.core.paths import StateDir, shipped_path
from orchestrator.core.processes import describe_exit, worker_environment
from orchestrator.statedir.reconcile import add_missing_lists
from orchestrator.store.connection.database_file import beside
from orchestrator.store.connection.reader import open_database

_MARK = "The next `orchestrator demo`"
_TRAINERS = {"digits": ["--sweep"], "cartpole": []}


def _clear(state: StateDir) -> None:
    """Deletes what the last demo wrote. Whatever its user has put there since stays."""
    with suppress(OrchestratorError), open_database(state) as db:
        add_missing_lists(db, state)
    for parent in (state.kept, state.artifacts):
        for folder in state_files.numbered_folders(parent):
            own_files.remove(folder)
    for pin, _ in pins_in(state.pins):
        remove_pin(pin)
    state_files.remove(state, [*state_files.all_run_files(state), *state.bookkeeping])
    state_files.remove(state, [state.results, *beside(state.results)])


def claim_state_dir(root: Path) -> None:
    """Makes the demo's state directory, or clears the last demo's results from it.

    Raises OrchestratorError if the folder is in other use: each demo starts afresh, and must not delete real results.
    """
    marker = root / "demo"
    belongs_to_demo = marker.is_file() and marker.read_bytes().startswith(_MARK.encode())
    if belongs_to_demo:
        _clear(StateDir(root, root / "results.db"))
    elif root.exists() and any(root.iterdir()):
        raise OrchestratorError(f"{root} holds other files, and the demo needs it to itself; pass another --state-dir")
    else:
        root.mkdir(parents=True, exist_ok=True)
        marker.write_text(f"{_MARK} replaces the results in this directory.\n")


@contextmanager
def temporary_project() -> Iterator[Path]:
    """Copies the example jobs and their config to a temporary folder, and yields the config's path."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-demo-") as folder:
        ignored = shutil.ignore_patterns("runs", ".*", "__pycache__")
        shutil.copytree(shipped_path("jobs"), Path(folder, "jobs"), ignore=ignored)
        yield Path(shutil.copy(shipped_path("orchestrator.toml"), folder))


class Trainers:
    """The processes that train the demo's models."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._processes: dict[str, subprocess.Popen] = {}
        self.problems: list[str] = []

    def start(self) -> None:
        for name, options in _TRAINERS.items():
            with (self._base / f"{name}.log").open("wb") as log:
                command = [sys.executable, f"jobs/{name}.py", f"runs/{name}", *options]
                self._processes[name] = subprocess.Popen(
                    command, cwd=self._base, env=worker_environment(1), stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )

    def wait(self) -> None:
        """Waits for every trainer to end, and adds a line to `problems` for each one that failed."""
        for name, process in self._processes.items():
            if status := process.wait():
                log = (self._base / f"{name}.log").read_text(errors="replace")
                last_line = log.strip().rpartition("\n")[2]
                self.problems.append(f"the {name} trainer {describe_exit(status)}: {last_line}")

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.wait()
