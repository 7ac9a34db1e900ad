"""Keeps `results.db` behind named operations that return typed records. All SQL is here.

An operation takes a `Reader` or a `Database` first. A `Reader` is one snapshot on plain `sqlite3`, so that commands
start fast, and the queries in `read/` need no more. A `Database` is the one writer, on SQLAlchemy, and belongs to one
thread. Each of its operations in `write/` is atomic, and `Database.transaction` joins several.
"""

# The newest revision in `migrations/`. Knowing it spares readers the import of Alembic.
REVISION = "0009"
