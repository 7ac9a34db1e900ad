"""Puts the database and the state directory in order at a start, before anything else uses them."""

from collections.abc import Callable

from orchestrator.config.schema import Config
from orchestrator.core.files import drafts
from orchestrator.core.files.own_files import Proof
from orchestrator.core.paths import StateDir
from orchestrator.statedir.ownership import Ownership
from orchestrator.statedir.reconcile import add_missing_lists, check_artifacts, check_kept_copies, take_back_own_files
from orchestrator.statedir.relocate import follow_the_project
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import queue


def recover(
    db: Database, config: Config, say: Callable[[str], None], is_ours: Callable[[], bool] = lambda: True
) -> Ownership:
    """Undoes what a killed daemon left half done, and takes in what was done to the files meanwhile."""
    state = config.state
    for folder in (state.scratch, state.kept):
        drafts.discard_all(folder)
    state.scratch.mkdir(exist_ok=True)
    ownership = Ownership(db, state, say, is_ours)
    follow_the_project(db, config)
    queue.put_back_all_running(db)
    take_back_own_files(db, state, ownership.identity)
    check_artifacts(db, state, each_file=True)
    return ownership


def verify_copies(db: Database, state: StateDir, ownership: Ownership, *, follows_a_crash: bool) -> None:
    """Reads the kept copies that may have been damaged. That can take a while, so pinning starts first."""
    proof = Proof.CONTENT if follows_a_crash else Proof.CHANGE_TIME
    check_kept_copies(db, state, proof, may_be_others=not ownership.was_tied)
    add_missing_lists(db, state)
