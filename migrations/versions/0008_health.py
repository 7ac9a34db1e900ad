"""What trainers have logged themselves, and alerts."""

from alembic import op

revision = "0008"
down_revision = "0007"

STATEMENTS = (
    """CREATE TABLE _trainer_logs (
        id INTEGER NOT NULL,
        run_id INTEGER NOT NULL,
        name TEXT NOT NULL,
        source TEXT NOT NULL,
        bookmark TEXT NOT NULL,
        planned_step INTEGER,
        modified FLOAT NOT NULL,
        PRIMARY KEY (id),
        UNIQUE (run_id, name),
        FOREIGN KEY(run_id) REFERENCES _runs (id) ON DELETE CASCADE
    )""",
    """CREATE TABLE _trainer_curves (
        id INTEGER NOT NULL,
        trainer_log_id INTEGER NOT NULL,
        metric TEXT NOT NULL,
        logged INTEGER DEFAULT '0' NOT NULL,
        stride INTEGER DEFAULT '1' NOT NULL,
        PRIMARY KEY (id),
        UNIQUE (trainer_log_id, metric),
        FOREIGN KEY(trainer_log_id) REFERENCES _trainer_logs (id) ON DELETE CASCADE
    )""",
    """CREATE TABLE _trainer_points (
        trainer_curve_id INTEGER NOT NULL,
        place INTEGER NOT NULL,
        step INTEGER,
        epoch FLOAT,
        value FLOAT,
        PRIMARY KEY (trainer_curve_id, place),
        FOREIGN KEY(trainer_curve_id) REFERENCES _trainer_curves (id) ON DELETE CASCADE
    ) WITHOUT ROWID""",
    """CREATE TABLE _alerts (
        id INTEGER NOT NULL,
        run_id INTEGER NOT NULL,
        job TEXT NOT NULL,
        kind TEXT NOT NULL,
        step INTEGER,
        last_good_step INTEGER,
        message TEXT NOT NULL,
        raised_at TEXT NOT NULL,
        cleared_at TEXT,
        is_told BOOLEAN DEFAULT '0' NOT NULL,
        PRIMARY KEY (id),
        FOREIGN KEY(run_id) REFERENCES _runs (id) ON DELETE CASCADE
    )""",
    "CREATE INDEX _alerts_by_run ON _alerts (run_id, job, kind)",
    "CREATE UNIQUE INDEX _alerts_standing ON _alerts (job, run_id, kind) WHERE cleared_at IS NULL",
    "ALTER TABLE _tracks ADD COLUMN has_ended BOOLEAN DEFAULT '0' NOT NULL",
    """CREATE VIEW trainer_metrics AS SELECT r.name AS run, p.step, p.epoch, c.metric, p.value, l.source
        FROM _runs r CROSS JOIN _trainer_logs l ON l.run_id = r.id
        CROSS JOIN _trainer_curves c ON c.trainer_log_id = l.id
        CROSS JOIN _trainer_points p ON p.trainer_curve_id = c.id""",
    """CREATE VIEW alerts AS SELECT r.name AS run, a.job, a.kind, a.step, a.last_good_step, a.message, a.raised_at,
        a.cleared_at FROM _alerts a JOIN _runs r ON r.id = a.run_id ORDER BY a.id""",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
