"""The commands that change rows or files, such as `pause`, `retry`, `forget` and `rename`.

A running daemon takes them from the commands table. Otherwise the caller borrows its lock and
applies them itself. Either way they change only rows and files, and the daemon then reads the rows again.
"""

import json
import time
from contextlib import closing, suppress
from dataclasses import replace

from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.files import own_files, state_files
from orchestrator.core.formatting import counted
from orchestrator.core.paths import StateDir
from orchestrator.reports.standings import standings_of
from orchestrator.statedir import rename
from orchestrator.statedir.ownership import require_own_database
from orchestrator.statedir.reconcile import add_missing_lists, check_artifacts
from orchestrator.statedir.reserve import make_room_to_write
from orchestrator.store.connection import snapshots
from orchestrator.store.connection.lock import AlreadyRunning, DaemonLock, daemon_state
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import evaluations, jobs
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.store.tables import Cause
from orchestrator.store.write import best, commands, examples, files, queue, registration, versions

_ANSWER_SECONDS = 30.0
_POLL_SECONDS = 0.03


def _is_job(db: Database, target: str, *, or_id: bool) -> bool:
    """Returns whether the target names a job.

    Raises OrchestratorError if it does not, unless `or_id` is set and it has the form of an evaluation's name or id.
    """
    names = jobs.job_names(db)
    if target not in names and not (or_id and evaluations.is_evaluation_name(target)):
        raise OrchestratorError(f"there is no job {target!r}; the jobs are {short_list(names, 20)}")
    return target in names


def _targets(db: Database, target: str, states: tuple[str, ...], verb: str) -> list[Evaluation]:
    """Returns a job's evaluations in these states, or the one evaluation that the target names.

    Raises OrchestratorError if that one is unknown or in another state. A skipped one can be retried by its name.
    """
    if _is_job(db, target, or_id=True):
        return [evaluation for state in states for evaluation in evaluations.of_job(db, target, state)]
    evaluation_id = int(target) if target.isdecimal() else evaluations.find(db, target).id
    evaluation = evaluations.in_current_version(db, evaluation_id)
    if evaluation is None:
        raise OrchestratorError(f"there is no evaluation {target} in a current job version")
    retries_a_skip = verb == "retried" and evaluation.state == "skipped"
    if evaluation.state not in states and not retries_a_skip:
        raise OrchestratorError(f"evaluation {target} is {evaluation.state}, so it cannot be {verb}")
    return [evaluation]


def _retry(db: Database, target: str) -> str:
    found = _targets(db, target, ("failed", "cancelled"), "retried")
    ids = [each.id for each in found if each.is_present]
    gone = len(found) - len(ids)
    if gone and not ids:
        raise OrchestratorError(f"nothing to retry: {counted(gone, 'checkpoint')} had gone or never came whole")
    queue.reopen(db, ids, Cause.REQUESTED)
    versions.forget_written(db, target)
    remark = f"; {gone} had gone or never came whole" if gone else ""
    return f"queued {counted(len(ids), 'evaluation')} again{remark}"


def _cancel(db: Database, target: str) -> str:
    ids = [each.id for each in _targets(db, target, ("queued", "running"), "cancelled")]
    queue.close(db, ids, "cancelled", "cancelled by the user")
    return f"cancelled {counted(len(ids), 'evaluation')}"


def _delete_files_of(db: Reader, state: StateDir, run: str) -> int:
    """Deletes our files of a run in the state directory, and returns how many evaluations the run has."""
    jobs.require_run(db, run)
    for job in jobs.job_names(db, with_removed=True):
        events = state_files.event_files(state.tensorboard(run, job))
        state_files.remove(state, [*events, *state_files.link_and_signal(state, run, job)])
    ids = files.of_run(db, run)
    add_missing_lists(db, state, set(ids))
    for evaluation_id in ids:
        for folder in (state.artifacts, state.kept):
            own_files.remove(folder / str(evaluation_id))
    return len(ids)


def _forget(db: Database, state: StateDir, run: str) -> str:
    """Deletes a run's files and rows. The files are deleted first, which makes room for the database to change."""
    count = _delete_files_of(db, state, run)
    registration.forget_run(db, run)
    examples.drop_unused_example_sets(db)
    return f"forgot {run} and its {counted(count, 'evaluation')}"


def _note_what_was_pruned(db: Database, state: StateDir) -> str:
    """Updates the rows of the files that `prune` has deleted, and shrinks the database."""
    check_artifacts(db, state, each_file=True)
    spare = (each for each in files.kept_folders(db) if each.rank is None or not each.is_current)
    gone = [each for each in spare if not own_files.unchanged(state.kept / str(each.evaluation_id))]
    best.drop_kept_copies(db, [each.evaluation_id for each in gone])
    db.shrink()
    return "pruned"


def apply(db: Database, state: StateDir, action: str, target: str) -> str:
    """Carries out a command and returns the answer. Raises OrchestratorError if it cannot be done."""
    if action in ("pause", "resume"):
        _is_job(db, target, or_id=False)
        registration.set_paused(db, target, action == "pause")
        return f"{action}d {target}"
    if action == "rename":
        return rename.rename(db, state, *json.loads(target))
    if action == "test":
        examples.add_test(db, *json.loads(target))
        return "stored a test result"
    if action == "prune":
        return _note_what_was_pruned(db, state)
    if action == "forget":
        return _forget(db, state, target)
    if action == "retry":
        return _retry(db, target)
    return _cancel(db, target)


def answer_to(db: Database, state: StateDir, action: str, target: str) -> commands.CommandReply:
    """Carries out a command for the daemon, and returns the answer or the error as a reply."""
    try:
        return commands.CommandReply(True, apply(db, state, action, target))
    except OrchestratorError as error:
        return commands.CommandReply(False, str(error))


def _give_up(trouble: str | None) -> None:
    """Raises OrchestratorError when a write meets trouble, since a command does not wait as the daemon does."""
    if trouble:
        raise OrchestratorError(trouble.partition(";")[0] + "; try again when that has cleared")


def request(state: StateDir, action: str, target: str) -> str:
    """Has the running daemon carry out a command, or does so itself if there is none.

    Returns the answer, or raises OrchestratorError.
    """
    daemon = daemon_state(state)
    if daemon.running and daemon.live_database:
        if not daemon.is_local or not daemon.live_database.parent.exists():
            raise OrchestratorError(f"the daemon runs on {daemon.host} (pid {daemon.pid}); run this command there")
        state = replace(state, database=daemon.live_database)
    make_room_to_write(state)
    with open_database(state) as reader:
        require_own_database(reader, state)
        if action == "forget":
            _delete_files_of(reader, state, target)
        if action == "rename":
            rename.checked_names(reader, state, *json.loads(target))
    if not daemon_state(state).running:
        with (
            suppress(AlreadyRunning),
            DaemonLock(state, announce=False) as lock,
            snapshots.checked_out(state),
            closing(Database(state.database, _give_up)) as db,
        ):
            answer = apply(db, state, action, target)
            if action in ("forget", "rename"):
                for job in jobs.job_names(db):
                    examples.set_standings(db, standings_of(db, job))
            if state.snapshot:
                snapshots.publish_or_raise(state, lock.is_ours)
            return answer
    return _ask_daemon(state, action, target)


def _ask_daemon(state: StateDir, action: str, target: str) -> str:
    """Sends a command through the commands table, and waits for the daemon's answer."""
    # A daemon that is starting clears the commands that an earlier one left.
    while (daemon := daemon_state(state)).running and not daemon.ready:
        time.sleep(_POLL_SECONDS)
    with commands.send(state.database, action, target) as command:
        deadline = time.monotonic() + _ANSWER_SECONDS
        while True:
            is_late = time.monotonic() > deadline or not daemon_state(state).running
            if answer := command.answer():
                break
            if is_late:
                command.withdraw()
                raise OrchestratorError("the daemon did not answer; see `orchestrator status`, then try again")
            time.sleep(_POLL_SECONDS)
    if not answer.succeeded:
        raise OrchestratorError(answer.text)
    return answer.text
