"""Lets readers count a job's unscored and lost checkpoints without reading all its evaluations."""

from alembic import op

revision = "0007"
down_revision = "0006"

STATEMENTS = (
    """UPDATE _evaluations SET cause = 'gone_earlier'
        WHERE cause = 'gone' AND reason = 'it was gone before this version of the job could evaluate it'""",
    # A skipped row without a cause is of a checkpoint that was gone before it could be read.
    """CREATE INDEX _evaluations_lost ON _evaluations (track_id, repeat) WHERE state = 'skipped'
        AND (cause = 'gone' OR cause IS NULL)""",
    "CREATE INDEX _evaluations_again ON _evaluations (track_id, state) WHERE repeat != 0",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
