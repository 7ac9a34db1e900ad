"""Finds the directories that a config watches."""

import errno
import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.listing import is_subfolder
from orchestrator.checkpoints.watch.overlooked import unreadable_note
from orchestrator.config.jobs import Job
from orchestrator.config.schema import Config
from orchestrator.config.versions import expand
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import absolute, is_url, run_name


class Run(NamedTuple):
    """A watched directory."""

    directory: Path
    # The names of the jobs that watch it.
    jobs: tuple[str, ...]


Runs = dict[str, Run]
# A function that returns the folders which a pattern matches in a bucket.
FolderFinder = Callable[[str], list[Path]]


def _list_bucket_folders(pattern: str) -> list[Path]:
    """Returns the folders that a pattern matches in a bucket. Raises OrchestratorError if it cannot be listed."""
    from orchestrator.checkpoints.sources.bucket_globs import matching_folders

    try:
        return matching_folders(pattern)
    except OSError as error:
        raise OrchestratorError(f"{pattern} cannot be listed ({error})") from None


def watched_directories(config: Config, job: str, in_bucket: FolderFinder = _list_bucket_folders) -> list[Path]:
    """Returns the directories that a job's `watch` matches.

    A directory that is named in full counts before it exists. One that is another's subfolder is part of that run.
    """
    found: list[Path] = []
    for pattern in config.jobs[job].watch:
        if is_url(pattern):
            found += in_bucket(pattern)
            continue
        matches = expand(pattern, config.base)
        is_named_in_full = matches == [absolute(pattern, config.base)]
        found += matches if is_named_in_full else filter(os.path.isdir, matches)
    state_prefix = f"{config.state.root}/"
    subfolders = {path / folder for folder in config.jobs[job].subfolders for path in found}
    return [path for path in dict.fromkeys(found) if not f"{path}/".startswith(state_prefix) and path not in subfolders]


def is_watched(directory: Path, job: Job, base: Path) -> bool:
    """Returns whether a job's `watch` matches the directory, whether or not it still exists."""
    for pattern in (absolute(each, base) for each in job.watch):
        fixed, stars, deeper = str(pattern).partition("**")
        # The config's own folder may have brackets in its name.
        shared = os.path.commonpath([pattern, directory])
        pattern_rest = os.path.relpath(pattern, shared)
        directory_rest = Path(os.path.relpath(directory, shared))
        if directory == pattern:
            return True
        is_same_depth = len(directory_rest.parts) == len(Path(pattern_rest).parts)
        if pattern_rest != "." and is_same_depth and directory_rest.match(pattern_rest):
            return True
        if stars and directory.is_relative_to(fixed.partition("*")[0]) and directory.match(f"*{deeper}"):
            return True
    return False


def run_directory(checkpoint: Path, job: Job) -> Path:
    """Returns the directory of the run that a checkpoint belongs to, which is above any of the job's `subfolders`."""

    def lies_in(subfolder: str) -> bool:
        depth = len(Path(subfolder).parts)
        return is_subfolder("/".join(checkpoint.parent.parts[-depth:]), [subfolder])

    folder = next((each for each in job.subfolders if lies_in(each)), "")
    return checkpoint.parents[len(Path(folder).parts)]


def find_runs(config: Config, in_bucket: FolderFinder = _list_bucket_folders) -> Runs:
    """Returns every run that any job watches, by its name."""
    runs: Runs = {}
    for job in config.jobs:
        for directory in watched_directories(config, job, in_bucket):
            name = run_name(directory, config.base)
            earlier_jobs = runs[name].jobs if name in runs else ()
            runs[name] = Run(directory, (*earlier_jobs, job))
    return runs


def nearest_existing(pattern: str, base: Path) -> Path:
    """Returns the deepest existing folder above a pattern, which is where a new run would first appear."""
    return next(path for path in absolute(pattern, base).parents if os.path.isdir(path))


def unmatched(config: Config, job: str) -> str:
    """Describes what a job without runs waits for."""
    patterns = config.jobs[job].watch
    files: list[Path] = []
    for pattern in patterns:
        if not is_url(pattern):
            files += filter(os.path.isfile, expand(pattern, config.base))
    hint = f" (it matches only files, such as {files[0].name}; watch their directory)" if files else ""
    return f"a directory that matches {' or '.join(patterns)}{hint}"


def unreadable_matches(config: Config, job: str) -> list[str]:
    """Returns a note on each path that `watch` matches or leads through, and that cannot be read."""
    problems = {}
    for pattern in config.jobs[job].watch:
        if not glob.has_magic(pattern) or is_url(pattern):
            continue
        for link in filter(os.path.islink, expand(pattern, config.base)):
            try:
                link.stat()
            except OSError as error:
                problems[link] = str(error.strerror)
        parent = nearest_existing(pattern, config.base)
        if not os.access(parent, os.R_OK | os.X_OK):
            problems[parent] = os.strerror(errno.EACCES)
    return [unreadable_note(run_name(path, config.base), problem) for path, problem in problems.items()]


def describe_first_wait(config: Config, job: str) -> str:
    """Describes what a job waits for before any daemon has run."""
    if any(map(is_url, config.jobs[job].watch)):
        return "`orchestrator start`"
    directories = watched_directories(config, job)
    if not directories:
        return unmatched(config, job)
    name = run_name(directories[0], config.base)
    if not directories[0].is_dir():
        return f"the directory {name} to appear"
    if any(any(path.iterdir()) for path in directories if path.is_dir()):
        return "`orchestrator start`"
    return f"the first checkpoint in {name}"
