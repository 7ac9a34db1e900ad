"""Takes out the secrets that earlier releases stored, by the functions that `store.database.migrate` gives SQLite."""

from alembic import op

revision = "0005"
down_revision = "0004"

STATEMENTS = (
    "UPDATE _hyperparameters SET document = hide_in_settings(document), shown = shown_of_settings(document)",
    "UPDATE _versions SET config = hide_in_json(config)",
    "UPDATE _logs SET message = hide_in_text(message) WHERE message != hide_in_text(message)",
    "UPDATE _evaluations SET reason = hide_in_text(reason) WHERE reason != hide_in_text(reason)",
    "UPDATE _jobs SET held = hide_in_text(held), notes = hide_in_json(notes)",
    # Free pages may hold them too. This asks for a VACUUM, which cannot run inside a transaction.
    "PRAGMA user_version = 1",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
