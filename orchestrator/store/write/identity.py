"""Reads and writes what ties the database to its state directory."""

from dataclasses import asdict, dataclass

from sqlalchemy import delete, insert

from orchestrator.core.formatting import storable
from orchestrator.store.connection.reader import Reader
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.tables import home


@dataclass(frozen=True)
class Identity:
    """Where the state directory (`path`) and the project (`base`) last lay, and which database this is."""

    path: str = ""
    base: str | None = None
    # A random text that the state directory holds too. It is None in a new database and in one of the first release.
    identity: str | None = None
    # This grows with each result, so that a backup can be told from the database that it was taken of.
    changes: int = 0


def read(db: Reader) -> Identity:
    """Returns the stored identity, or an empty one for a new database."""
    rows = db.rows("SELECT path, base, identity, changes FROM _home")
    return Identity(*rows[0]) if rows else Identity()


@atomic
def write(db: Database, new: Identity) -> None:
    db.execute(delete(home))
    paths = {"path": storable(new.path), "base": new.base and storable(new.base)}
    db.execute(insert(home), asdict(new) | paths)


def write_durably(db: Database, new: Identity) -> None:
    """Stores the identity so that it survives a power cut, as it must before the state directory gets it too."""
    db.transaction(lambda: write(db, new), durable=True)


def count_change(db: Database) -> None:
    db.change("UPDATE _home SET changes = changes + 1", {})
