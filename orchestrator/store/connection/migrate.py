"""Upgrades a database to the newest revision."""

import json
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.pool import StaticPool

from orchestrator.core import secrets
from orchestrator.core.errors import OrchestratorError, describe
from orchestrator.core.paths import shipped_path
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.store.connection.revisions import stored_revision, too_new_error


def make_engine(driver: sqlite3.Connection) -> Engine:
    """Returns an engine on that one connection, whose transactions take the write lock as they begin."""
    engine = create_engine("sqlite://", creator=lambda: driver, poolclass=StaticPool)
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


def _add_functions(driver: Any) -> None:
    """Adds the SQL functions with which migrations hide secrets.

    Migrations import no live code, but what counts as a secret must be what counts today.
    """
    functions: dict[str, Callable[[str], str]] = {
        "hide_in_text": secrets.hide_in_text,
        "hide_in_json": lambda text: json.dumps(secrets.hide(json.loads(text))),
        "hide_in_settings": lambda text: Hyperparameters.from_json(text).without_secrets().to_json(),
        "shown_of_settings": lambda text: json.dumps(Hyperparameters.from_json(text).shown()),
    }
    for name, function in functions.items():
        driver.create_function(name, 1, partial(_unless_null, function))


def _unless_null(function: Callable[[str], str], text: str | None) -> str | None:
    """Applies the function to a column's text, and leaves NULL as it is."""
    try:
        return None if text is None else function(text)
    except RecursionError:  # Settings that are nested too deeply to be judged are not kept.
        return "{}"


def migrate(connection: Connection, path: Path, revision: str | None, scripts: Path) -> None:
    """Applies all missing revisions in one transaction, so that a failure leaves the database as it was."""
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if revision is not None and revision not in known:
        raise too_new_error(path, revision)
    _add_functions(connection.connection.driver_connection)
    try:
        with connection.begin():
            command.upgrade(config, "head")
    except Exception as error:
        raise OrchestratorError(f"upgrading {path} failed, and was rolled back whole: {describe(error)}") from error


def upgrade_in_place(driver: sqlite3.Connection, path: Path) -> None:
    """Upgrades the database of that connection. `path` only names it in messages."""
    with make_engine(driver).connect() as connection:
        migrate(connection, path, stored_revision(driver, path), shipped_path("migrations"))
