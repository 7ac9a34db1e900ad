"""Marks the scores that this release may give differently, and drops what the first release's corrections needed."""

from alembic import op

revision = "0006"
down_revision = "0005"

KEPT = "job, version, config, created_at, settled, successor, had_other_examples, family, parts, wrote"
STATEMENTS = (
    """CREATE TABLE _versions_new (
        job TEXT NOT NULL,
        version TEXT NOT NULL,
        config TEXT NOT NULL,
        created_at TEXT NOT NULL,
        settled TEXT,
        successor TEXT,
        had_other_examples BOOLEAN DEFAULT '0' NOT NULL,
        failed_its_recheck BOOLEAN DEFAULT '0' NOT NULL,
        family TEXT,
        parts TEXT,
        wrote INTEGER DEFAULT '0' NOT NULL,
        PRIMARY KEY (job, version)
    )""",
    f"INSERT INTO _versions_new ({KEPT}) SELECT {KEPT} FROM _versions ORDER BY rowid",
    "DROP TABLE _versions",
    "ALTER TABLE _versions_new RENAME TO _versions",
    "UPDATE _versions SET settled = json_remove(settled, '$.released_logits')",
    "ALTER TABLE _evaluations ADD COLUMN is_unchecked BOOLEAN DEFAULT '0' NOT NULL",
    "CREATE INDEX _evaluations_unchecked ON _evaluations (track_id) WHERE is_unchecked = 1",
    # A command's own code gives its scores. In every other kind of job, some of ours takes part.
    """UPDATE _evaluations SET is_unchecked = 1 WHERE state = 'done' AND track_id IN (
        SELECT t.id FROM _tracks t JOIN _versions v ON v.job = t.job AND v.version = t.version
        WHERE json_extract(v.config, '$.kind') IS NOT 'command'
    )""",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
