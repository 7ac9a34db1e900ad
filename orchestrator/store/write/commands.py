"""Reads and writes the table through which commands such as `pause` reach a running daemon."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import delete, update

from orchestrator.core.errors import OrchestratorError
from orchestrator.store.connection.writer import Database
from orchestrator.store.tables import commands


class Command(NamedTuple):
    """A request to the daemon."""

    id: int
    action: str
    target: str


class CommandReply(NamedTuple):
    """The daemon's answer to a command."""

    succeeded: bool
    text: str


def unanswered(db: Database) -> list[Command]:
    """Returns the commands that wait for an answer, the oldest first."""
    query = "SELECT id, action, target FROM _commands WHERE succeeded IS NULL ORDER BY id"
    return [Command(*row) for row in db.rows(query)]


def answer(db: Database, command_id: int, given: CommandReply) -> None:
    db.execute(update(commands).filter_by(id=command_id), {"succeeded": given.succeeded, "answer": given.text})


def drop_unanswered(db: Database) -> None:
    """Deletes the unanswered commands. Answers stay, since their senders may not have read them yet."""
    db.execute(delete(commands).where(commands.c.succeeded.is_(None)))


class SentCommand:
    """A command as its sender sees it. The sender is the only writer besides the daemon, and writes only this table."""

    def __init__(self, connection: sqlite3.Connection, action: str, target: str) -> None:
        self._connection = connection
        cursor = connection.execute("INSERT INTO _commands (action, target) VALUES (?, ?)", [action, target])
        self._id = cursor.lastrowid

    def answer(self) -> CommandReply | None:
        """Returns the daemon's reply, or None while there is none."""
        row = self._connection.execute("SELECT succeeded, answer FROM _commands WHERE id = ?", [self._id]).fetchone()
        if row is None:
            return CommandReply(False, "the daemon was restarted; try again")
        succeeded, text = row
        if succeeded is None:
            return None
        return CommandReply(bool(succeeded), text)

    def withdraw(self) -> None:
        self._connection.execute("DELETE FROM _commands WHERE id = ?", [self._id])


@contextmanager
def send(path: Path, action: str, target: str) -> Iterator[SentCommand]:
    """Adds a command to the database at `path`, and yields it. Raises OrchestratorError if that cannot be written."""
    try:
        with closing(sqlite3.connect(path, isolation_level=None, timeout=10)) as connection:
            # Only the daemon moves the log into the file.
            connection.execute("PRAGMA wal_autocheckpoint = 0")
            yield SentCommand(connection, action, target)
    except sqlite3.Error as error:
        raise OrchestratorError(f"cannot write {path}: {error}; try again when that has cleared") from None
