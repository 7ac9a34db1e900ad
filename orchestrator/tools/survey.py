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
from orchestrator.protocol.hyperparameters import differing_names, may_change_the_model


def newest_checkpoint(directory: Path, job: Job | None = None) -> Candidate | None:
    """Returns a run's newest complete checkpoint, among those that the job wants if a job is given."""

    def is_wanted_as_foreign(name: str) -> bool:
        return job is not None and wants(job, name, is_foreign=True)

    try:
        sources.locate(directory).source.refresh()
    except OSError as error:
        raise OrchestratorError(f"{shown(directory)} cannot be listed ({error})") from None
    with suppress(OSError):
        subfolders = job.subfolders if job else ()
        candidates = list_run(sources.locate(directory), subfolders, is_wanted_as_foreign).candidates
        newest_first = sorted(candidates.values(), key=lambda each: (each.modified, each.name), reverse=True)
        for candidate in newest_first:
            with suppress(Incomplete, NotACheckpoint, OSError):
                if job is None or wants(job, candidate.name):
                    accept_foreign = is_wanted_as_foreign(candidate.name)
                    formats.examine(sources.locate(directory), candidate, accept_foreign=accept_foreign)
                    return candidate
    return None


def settings_that_differ(directories: list[Path], job: Job) -> list[str]:
    """Returns the names of the hyperparameters that differ among these runs, except those that only steer training."""
    of_each_run = []
    for directory in directories:
        settings = read_settings(sources.locate(directory), job.hyperparameters)
        if settings and settings.found:
            of_each_run.append(settings.found.shown())
    return [name for name in differing_names(of_each_run) if may_change_the_model(name)]


def overlooked_in(directory: Path, run: str) -> list[str]:
    """Returns notes on what a directory holds instead of checkpoints that we can read."""
    with suppress(OSError):
        place = sources.locate(directory)
        candidates, folders, unreadable = list_candidates(place)
        notes = [unreadable_note(f"{run}/{name}", problem) for name, problem in unreadable.items()]
        if note := unknown_format_note(run, candidates):
            notes.append(note)
        return notes + notes_on_folders(run, place, folders, lambda _: False)
    return []
