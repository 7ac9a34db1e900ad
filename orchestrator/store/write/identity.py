"""What ties the database to its state directory, and where that and the project last lay."""

from dataclasses import asdict, dataclass

from sqlalchemy import delete, insert

from orchestrator.core.formatting import storable
from orchestrator.store.connection.reader import Reader
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.tables import home


@dataclass(frozen=True)
class Identity:
    path: str = ""
    base: str | None = None
    # Random, and also written in the state directory. None for a new database, and for one of the first release.
    identity: str | None = None
    # Grows with each result, so that a backup can be told from the database that it was taken of.
    changes: int = 0


def read(db: Reader) -> Identity:
    return next((Identity(*row) for row in db.rows("SELECT path, base, identity, changes FROM _home")), Identity())


@atomic
def write(db: Database, new: Identity) -> None:
    db.execute(delete(home))
    db.execute(insert(home), asdict(new) | {"path": storable(new.path), "base": new.base and storable(new.base)})


def write_durably(db: Database, new: Identity) -> None:
    """Stores it so that it survives a power cut, as it must before the state directory gets it too."""
    db.transaction(lambda: write(db, new), durable=True)


def count_change(db: Database) -> None:
    db.change("UPDATE _home SET changes = changes + 1", {})
