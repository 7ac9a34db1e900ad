"""Gives a run the new name of its folder. No daemon may be at work meanwhile."""

from contextlib import suppress
from pathlib import Path

from orchestrator.checkpoints.copies.pin_folders import move_pins
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files
from orchestrator.core.files.state_files import link_best
from orchestrator.core.paths import StateDir, absolute, run_name
from orchestrator.statedir.reconcile import add_missing_lists
from orchestrator.statedir.relocate import move_run_files
from orchestrator.store.connection.reader import Reader
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import jobs
from orchestrator.store.write import identity, run_names


def _base(db: Reader, state: StateDir) -> Path:
    """Returns the folder that run names are relative to."""
    return Path(identity.read(db).base or state.root.parent)


def checked_names(db: Reader, state: StateDir, old: str, new: str) -> tuple[str, str]:
    """Returns both names as they are stored. Raises OrchestratorError if the run cannot be renamed so."""
    base = _base(db, state)
    old = jobs.require_run(db, old)
    new = run_name(absolute(new, base), base)
    if old == new:
        raise OrchestratorError(f"the run is called {new} already")
    old_folder = absolute(old, base)
    if old_folder.is_dir() and any(old_folder.iterdir()) and not absolute(new, base).exists():
        raise OrchestratorError(f"{old} is still there, and would count as a new run; first rename the folder to {new}")
    if not jobs.could_be_one_run(db, old, new):
        raise OrchestratorError(
            f"{new} shares no checkpoint with {old}; to replace that run, first run `orchestrator forget {new}`"
        )
    return old, new


def rename(db: Database, state: StateDir, old: str, new: str) -> str:
    """Renames a run in its rows, pins and files, and returns the answer for the user.

    The daemon may have met the folder under its new name already. What it scored twice there is deleted.
    """
    old, new = checked_names(db, state, old, new)
    directory = absolute(new, _base(db, state))
    job_names = jobs.job_names(db, with_removed=True)
    add_missing_lists(db, state)
    move_pins(state.pins, {old: (new, directory)})
    move_run_files(state, old, new, job_names)
    doubles = run_names.rename_run(db, old, new, directory)
    for evaluation_id in doubles:
        for folder in (state.kept, state.artifacts):
            own_files.remove(folder / str(evaluation_id))
    for job in job_names:
        if first := jobs.first_kept(db, job, new):
            with suppress(OSError):  # The daemon tries again, and says what is wrong.
                link_best(state, new, job, first)
    return f"renamed {old} to {new}"
