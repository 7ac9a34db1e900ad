"""Changes what is queued or stored: `pause`, `resume`, `retry`, `cancel`, `forget`, `rename` and `prune`."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.completion import complete_job, complete_run
from orchestrator.cli.options import CONFIG, ConfigFile, StateOverride
from orchestrator.cli.output import print_table, say
from orchestrator.config.document import locate_state
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.formatting import size
from orchestrator.core.paths import shown
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import jobs

Job = Annotated[str, typer.Argument(metavar="JOB", autocompletion=complete_job)]
JobOrId = Annotated[str, typer.Argument(metavar="JOB or ID", autocompletion=complete_job)]


def _request(action: str, target: str, config: Path, state_dir: Path | None) -> None:
    """Has an action carried out, by the daemon if one is running, and prints the answer."""
    from orchestrator.statedir import controls

    say(controls.request(locate_state(config, state_dir), action, target))


def pause(job: Job, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Start no more of a job's evaluations. Checkpoints are still pinned."""
    _request("pause", job, config, state_dir)


def resume(job: Job, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Let a paused job go on."""
    _request("resume", job, config, state_dir)


def retry(target: JobOrId, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Queue failed and cancelled evaluations again."""
    _request("retry", target, config, state_dir)


def cancel(target: JobOrId, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Cancel queued and running evaluations."""
    _request("cancel", target, config, state_dir)


def _matching_runs(db: Reader, pattern: str) -> list[str]:
    """Returns the run of that name, or else the runs that match it as a glob. Raises OrchestratorError if none does."""
    names = jobs.run_names(db)
    if pattern in names:
        return [pattern]
    matches = [name for name in names if fnmatchcase(name, pattern)]
    return matches or [jobs.require_run(db, pattern)]


def forget(
    run: Annotated[str, typer.Argument(metavar="RUN", autocompletion=complete_run)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Delete a run's results, kept copies and stop signal. RUN may be a glob."""
    run = shown(run)
    with open_database(locate_state(config, state_dir)) as db:
        runs = _matching_runs(db, run)
    question = f"Delete every result and kept copy of {short_list(map(repr, runs), 20)}? The trainer's own files stay."
    if not yes and not typer.confirm(question, err=True):
        raise OrchestratorError("nothing was deleted")
    for name in runs:
        _request("forget", name, config, state_dir)


def rename(
    old: Annotated[str, typer.Argument(metavar="OLD", autocompletion=complete_run)],
    new: Annotated[str, typer.Argument(metavar="NEW")],
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Let a run keep its history after you have renamed its folder."""
    _request("rename", json.dumps([old, new]), config, state_dir)


def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what takes the space.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Show what takes the space, and free spare copies and artifacts. Every score stays."""
    from orchestrator.statedir import controls
    from orchestrator.statedir.prune import free, measure_shares
    from orchestrator.store.connection.lock import daemon_state

    state = locate_state(config, state_dir)
    shares = measure_shares(state, is_daemon_running=daemon_state(state).running)
    rows = []
    for share in shares:
        if share.size:
            rows.append([share.what, size(share.size), "frees it" if share.can_be_deleted else "keeps it"])
    print_table(["what", "size", "prune"], rows)
    spare_bytes = sum(share.size for share in shares if share.can_be_deleted)
    total = size(spare_bytes)
    if dry_run or not spare_bytes:
        say(f"{total} can be freed; `orchestrator forget RUN` also frees a run's best checkpoints, with its scores")
        return
    question = f"Free {total}? Artifacts of checkpoints that are gone cannot be made again."
    if not yes and not typer.confirm(question, err=True):
        raise OrchestratorError("nothing was deleted")
    free(state, is_daemon_running=daemon_state(state).running)
    if state.results.exists():
        controls.request(state, "prune", "")
    say(f"freed {total}")
