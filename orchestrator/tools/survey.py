"""Finds complete checkpoints for `check` and `init`."""

from contextlib import suppress
from pathlib import Path

from orchestrator.checkpoints import formats, sources
from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.formats.base import Incomplete, NotACheckpoint
from orchestrator.checkpoints.listing import list_candidates, list_run, wants
from orchestrator.checkpoints.run_settings import read_settings
from orchestrator.checkpoints.watch.overlooked import notes_on_folders, unknown_format_note, unreadable_note
from orchestrator.config.jobs import Job
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import shown
from orchestrator.protocol.hyperparameters import differing, may_change_the_model


def newest_checkpoint(directory: Path, job: Job | None = None) -> Candidate | None:
    def is_wanted_as_foreign(name: str) -> bool:
        return job is not None and wants(job, name, is_foreign=True)

    try:
        sources.locate(directory).source.refresh()
    except OSError as error:
        raise OrchestratorError(f"{shown(directory)} cannot be listed ({error})") from None
    with suppress(OSError):
        candidates = list_run(sources.locate(directory), job.subfolders if job else (), is_wanted_as_foreign)[
            0
        ].values()
        for candidate in sorted(candidates, key=lambda found: (found.modified, found.name), reverse=True):
            with suppress(Incomplete, NotACheckpoint, OSError):
                if job is None or wants(job, candidate.name):
                    formats.examine(
                        sources.locate(directory), candidate, accept_foreign=is_wanted_as_foreign(candidate.name)
                    )
                    return candidate
    return None


def settings_that_differ(directories: list[Path], job: Job) -> list[str]:
    """Among these runs, and other than those that only steer training."""
    read = (read_settings(sources.locate(directory), job.hyperparameters) for directory in directories)
    return list(filter(may_change_the_model, differing([each.found.shown() for each in read if each and each.found])))


def overlooked_in(directory: Path, run: str) -> list[str]:
    """Notes on a directory that has no checkpoint which we read."""
    with suppress(OSError):
        candidates, folders, unreadable = list_candidates(place := sources.locate(directory))
        notes = [unreadable_note(f"{run}/{name}", problem) for name, problem in unreadable.items()]
        notes += filter(None, [unknown_format_note(run, candidates)])
        return notes + notes_on_folders(run, place, folders, lambda _: False)
    return []
