"""Follows a project that has been moved or copied."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.checkpoints.copies.pin_folders import move_pins
from orchestrator.checkpoints.runs import is_watched
from orchestrator.config.schema import Config
from orchestrator.core.files import state_files
from orchestrator.core.formatting import storable
from orchestrator.core.paths import StateDir, absolute, run_name
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import jobs
from orchestrator.store.write import identity, run_names
from orchestrator.store.write.identity import Identity


def _earlier_base(stored: Identity, config: Config) -> Path | None:
    """Returns the folder in which the config lay at the last start, if that can be told."""
    if stored.base:
        return Path(stored.base)
    # The first release stored only the state directory's path. That is enough if it lies inside the project.
    if stored.path and config.state.root.is_relative_to(config.base):
        return absolute(os.path.relpath(config.base, config.state.root), Path(stored.path))
    return None


def _is_watched(directory: Path, config: Config) -> bool:
    return any(is_watched(directory, job, config.base) for job in config.jobs.values())


def move_run_files(state: StateDir, old: str, new: str, job_names: list[str]) -> None:
    """Moves a run's event files to its new name, and deletes its best links and stop signals.

    Those are made anew once its tracks are enrolled.
    """
    for job in job_names:
        source = state.tensorboard(old, job)
        target = state.tensorboard(new, job)
        if events := state_files.event_files(source):
            state_files.remove(state, state_files.event_files(target))
        for path in events:
            with suppress(OSError):
                state_files.move(state, path, target / path.relative_to(source))
        state_files.remove(state, state_files.link_and_signal(state, old, job))


def _moved_runs(db: Database, config: Config, earlier_base: Path) -> dict[str, tuple[str, Path]]:
    """Returns the new name and directory of each run that has moved with the project, by its old name."""
    moved = {}
    names = jobs.run_names(db)
    for old in names:
        relative = os.path.relpath(old, earlier_base) if os.path.isabs(old) else old
        directory = absolute(relative, config.base)
        new = run_name(directory, config.base)
        if new == old or (new not in names and _is_watched(directory, config) and not _is_watched(Path(old), config)):
            moved[old] = new, directory
    return moved


def follow_the_project(db: Database, config: Config) -> None:
    """Stores where the project lies, and updates its runs' rows, pins and files if it has moved.

    A run outside the config's folder is named by its absolute path, so it may get a new name.
    """
    stored = identity.read(db)
    state = config.state
    earlier_base = _earlier_base(stored, config)
    moved = {}
    if earlier_base and storable(str(earlier_base)) != storable(str(config.base)):
        moved = _moved_runs(db, config, earlier_base)
    move_pins(state.pins, moved)
    for old, (new, _) in moved.items():
        if new != old:
            move_run_files(state, old, new, jobs.job_names(db, with_removed=True))
    run_names.move_project(db, moved, replace(stored, path=str(state.root), base=str(config.base)))
