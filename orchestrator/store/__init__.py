"""`results.db`: SQLAlchemy for the one writer, plain `sqlite3` for the readers, which must start fast."""

# The newest revision in `migrations/`. Knowing it spares readers the import of Alembic.
REVISION = "0001"
