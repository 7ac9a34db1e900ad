"""Settings across seeds, and test results of averages."""

from alembic import op

revision = "0009"
down_revision = "0008"

STATEMENTS = (
    """CREATE TABLE _settings (
        job TEXT NOT NULL,
        setting TEXT NOT NULL,
        version TEXT NOT NULL,
        rank INTEGER NOT NULL,
        runs INTEGER NOT NULL,
        metric TEXT NOT NULL,
        mean FLOAT,
        std FLOAT,
        low FLOAT,
        high FLOAT,
        tied BOOLEAN,
        PRIMARY KEY (job, setting)
    )""",
    """CREATE TABLE _setting_runs (
        job TEXT NOT NULL,
        run_id INTEGER NOT NULL,
        setting TEXT NOT NULL,
        PRIMARY KEY (job, run_id),
        FOREIGN KEY(run_id) REFERENCES _runs (id) ON DELETE CASCADE
    )""",
    """CREATE VIEW settings AS SELECT s.job, s.rank, s.setting, s.runs, s.metric, s.mean, s.std, s.low, s.high, s.tied
        FROM _settings s JOIN _jobs j ON j.name = s.job AND j.version = s.version
        WHERE j.position IS NOT NULL ORDER BY j.position, s.rank""",
    """CREATE VIEW setting_runs AS SELECT x.job, x.setting, r.name AS run
        FROM _setting_runs x JOIN _runs r ON r.id = x.run_id JOIN _jobs j ON j.name = x.job
        WHERE j.position IS NOT NULL ORDER BY j.position, x.setting, r.name""",
    "ALTER TABLE _tests ADD COLUMN average TEXT DEFAULT '' NOT NULL",
    "DROP VIEW test_results",
    """CREATE VIEW test_results AS SELECT r.name AS run, t.job, iif(x.average = '', e.step, NULL) AS step,
        iif(x.average = '', c.name, x.average) AS checkpoint, x.data, item.key AS metric,
        json_extract(item.value, '$.value') AS value, json_extract(item.value, '$.low') AS low,
        json_extract(item.value, '$.high') AS high, x.tested_at,
        iif(x.average = '', x.evaluation_id, NULL) AS evaluation_id
        FROM _tests x JOIN _evaluations e ON e.id = x.evaluation_id JOIN _tracks t ON t.id = e.track_id
        JOIN _runs r ON r.id = t.run_id JOIN _checkpoints c ON c.id = e.checkpoint_id, json_each(x.scores) item""",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
