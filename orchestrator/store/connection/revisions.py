"""Tells which revision of the schema a database has."""

import sqlite3
from pathlib import Path

from orchestrator.core.errors import OrchestratorError
from orchestrator.store import REVISION


def stored_revision(connection: sqlite3.Connection, path: Path) -> str | None:
    """Returns the database's revision, or None if it is empty. Raises OrchestratorError if it is another program's."""
    names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if not names:
        return None
    if "alembic_version" not in names:
        raise OrchestratorError(f"{path} is some other program's database; set `database` to another file")
    row = connection.execute("SELECT version_num FROM alembic_version").fetchone()
    return row[0] if row else None


def too_new_error(path: Path, revision: str) -> OrchestratorError:
    return OrchestratorError(
        f"{path} was written by a newer release (revision {revision}; this one knows up to {REVISION}), "
        "so it was left untouched; upgrade checkpoint-orchestrator, or pass another --state-dir"
    )
