"""Which directories a config watches."""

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
    directory: Path
    # Those that watch it.
    jobs: tuple[str, ...]


Runs = dict[str, Run]
# The folders that a pattern matches there.
InBucket = Callable[[str], list[Path]]


def _ask_the_bucket(pattern: str) -> list[Path]:
    from orchestrator.checkpoints.sources.bucket_globs import matching_folders

    try:
        return matching_folders(pattern)
    except OSError as error:
        raise OrchestratorError(f"{pattern} cannot be listed ({error})") from None


def watched_directories(config: Config, job: str, in_bucket: InBucket = _ask_the_bucket) -> list[Path]:
    """A directory that is named in full counts before it exists. One that is another's subfolder is part of that."""
    found: list[Path] = []
    for pattern in config.jobs[job].watch:
        if is_url(pattern):
            found += in_bucket(pattern)
            continue
        matches = expand(pattern, config.base)
        found += matches if matches == [absolute(pattern, config.base)] else filter(os.path.isdir, matches)
    inside_state, parts = (
        f"{config.state.root}/",
        {path / folder for folder in config.jobs[job].subfolders for path in found},
    )
    return [path for path in dict.fromkeys(found) if not f"{path}/".startswith(inside_state) and path not in parts]


def is_watched(directory: Path, job: Job, base: Path) -> bool:
    """Whether or not it still exists."""
    for pattern in (absolute(each, base) for each in job.watch):
        fixed, stars, deeper = str(pattern).partition("**")
        # The config's own folder may have brackets in its name.
        shared = os.path.commonpath([pattern, directory])
        rest, own = os.path.relpath(pattern, shared), Path(os.path.relpath(directory, shared))
        if directory == pattern or (rest != "." and len(own.parts) == len(Path(rest).parts) and own.match(rest)):
            return True
        if stars and directory.is_relative_to(fixed.partition("*")[0]) and directory.match(f"*{deeper}"):
            return True
    return False


def run_directory(checkpoint: Path, job: Job) -> Path:
    def is_in(subfolder: str) -> bool:
        return is_subfolder("/".join(checkpoint.parent.parts[-len(Path(subfolder).parts) :]), [subfolder])

    folder = next((each for each in job.subfolders if is_in(each)), "")
    return checkpoint.parents[len(Path(folder).parts)]


def find_runs(config: Config, in_bucket: InBucket = _ask_the_bucket) -> Runs:
    runs: Runs = {}
    for job in config.jobs:
        for directory in watched_directories(config, job, in_bucket):
            name = run_name(directory, config.base)
            runs[name] = Run(directory, (*runs[name].jobs, job) if name in runs else (job,))
    return runs


def nearest_existing(pattern: str, base: Path) -> Path:
    """Where a new run would first show."""
    return next(path for path in absolute(pattern, base).parents if os.path.isdir(path))


def unmatched(config: Config, job: str) -> str:
    """What a job without runs waits for."""
    patterns = config.jobs[job].watch
    files = [
        path
        for pattern in patterns
        if not is_url(pattern)
        for path in expand(pattern, config.base)
        if os.path.isfile(path)
    ]
    hint = f" (it matches only files, such as {files[0].name}; watch their directory)" if files else ""
    return f"a directory that matches {' or '.join(patterns)}{hint}"


def unreadable_matches(config: Config, job: str) -> list[str]:
    """Notes on what `watch` matches, or leads through, and cannot be looked at."""
    problems = {}
    for pattern in (each for each in config.jobs[job].watch if glob.has_magic(each) and not is_url(each)):
        for link in filter(os.path.islink, expand(pattern, config.base)):
            try:
                link.stat()
            except OSError as error:
                problems[link] = str(error.strerror)
        if not os.access(parent := nearest_existing(pattern, config.base), os.R_OK | os.X_OK):
            problems[parent] = os.strerror(errno.EACCES)
    return [unreadable_note(run_name(path, config.base), problem) for path, problem in problems.items()]


def first_wait(config: Config, job: str) -> str:
    """What a job waits for before any daemon has run."""
    if any(map(is_url, config.jobs[job].watch)):
        return "`orchestrator start`"
    directories = watched_directories(config, job)
    if not directories:
        return unmatched(config, job)
    name = run_name(directories[0], config.base)
    if not directories[0].is_dir():
        return f"the directory {name} to appear"
    return (
        "`orchestrator start`"
        if any(any(path.iterdir()) for path in directories)
        else f"the first checkpoint in {name}"
    )
