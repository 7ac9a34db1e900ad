"""Follows a project that has been moved or copied."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.checkpoints.copies.pins import move_pins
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
    """The first release stored only where the state directory was, which tells if that lies inside the project."""
    if stored.base or not stored.path or not config.state.root.is_relative_to(config.base):
        return Path(stored.base) if stored.base else None
    return absolute(os.path.relpath(config.base, config.state.root), Path(stored.path))


def _is_watched(directory: Path, config: Config) -> bool:
    return any(is_watched(directory, job, config.base) for job in config.jobs.values())


def move_files(state: StateDir, old: str, new: str, job_names: list[str]) -> None:
    """Those that go by the run's name. Its link and its signal are made anew once its tracks are enrolled."""
    for job in job_names:
        source, target = state.tensorboard(old, job), state.tensorboard(new, job)
        if events := state_files.event_files(source):
            state_files.remove(state, state_files.event_files(target))
        for path in events:
            with suppress(OSError):
                state_files.move(state, path, target / path.relative_to(source))
        state_files.remove(state, state_files.link_and_signal(state, old, job))


def follow_the_project(db: Database, config: Config) -> None:
    """A run outside the config's folder goes by its absolute path, so it may have a new name."""
    stored, state = identity.read(db), config.state
    earlier, moved = _earlier_base(stored, config), {}
    names = jobs.run_names(db) if earlier and storable(str(earlier)) != storable(str(config.base)) else []
    for name in names:
        directory = absolute(os.path.relpath(name, earlier) if os.path.isabs(name) else name, config.base)
        new = run_name(directory, config.base)
        if new == name or (new not in names and _is_watched(directory, config) and not _is_watched(Path(name), config)):
            moved[name] = new, directory
    move_pins(state.pins, moved)
    for old, (new, _) in moved.items():
        if new != old:
            move_files(state, old, new, jobs.job_names(db, with_removed=True))
    run_names.move_project(db, moved, replace(stored, path=str(state.root), base=str(config.base)))
