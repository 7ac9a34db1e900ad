"""The first schema: tables, the triggers that keep counts, and the public views."""

from alembic import op

revision = "0001"
down_revision = None

TABLES = """
CREATE TABLE _commands (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    action TEXT NOT NULL,
    target TEXT NOT NULL,
    succeeded BOOLEAN,
    answer TEXT
);

CREATE TABLE _home (
    path TEXT NOT NULL,
    PRIMARY KEY (path)
);

CREATE TABLE _jobs (
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    position INTEGER,
    summary TEXT NOT NULL,
    paused BOOLEAN DEFAULT '0' NOT NULL,
    held TEXT,
    waiting_for TEXT,
    blocked_by TEXT,
    notes TEXT,
    next_tick_at TEXT,
    PRIMARY KEY (name)
);

CREATE TABLE _runs (
    id INTEGER NOT NULL,
    name TEXT NOT NULL,
    waiting_for TEXT,
    PRIMARY KEY (id),
    UNIQUE (name)
);

CREATE TABLE _versions (
    job TEXT NOT NULL,
    version TEXT NOT NULL,
    config TEXT NOT NULL,
    created_at TEXT NOT NULL,
    logits BOOLEAN,
    PRIMARY KEY (job, version)
);

CREATE TABLE _checkpoints (
    id INTEGER NOT NULL,
    run_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    digest TEXT NOT NULL,
    stored_step INTEGER,
    learning_rate FLOAT,
    found TEXT,
    present BOOLEAN NOT NULL,
    scan INTEGER NOT NULL,
    modified FLOAT NOT NULL,
    discovered_at TEXT NOT NULL,
    PRIMARY KEY (id),
    UNIQUE (run_id, name, digest),
    FOREIGN KEY(run_id) REFERENCES _runs (id) ON DELETE CASCADE
);
CREATE INDEX _checkpoints_by_scan ON _checkpoints (scan);
CREATE INDEX _checkpoints_present ON _checkpoints (run_id) WHERE present = 1;

CREATE TABLE _tracks (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    job TEXT NOT NULL,
    version TEXT NOT NULL,
    run_id INTEGER NOT NULL,
    queued INTEGER DEFAULT '0' NOT NULL,
    running INTEGER DEFAULT '0' NOT NULL,
    done INTEGER DEFAULT '0' NOT NULL,
    failed INTEGER DEFAULT '0' NOT NULL,
    skipped INTEGER DEFAULT '0' NOT NULL,
    cancelled INTEGER DEFAULT '0' NOT NULL,
    early_stop TEXT,
    UNIQUE (job, version, run_id),
    FOREIGN KEY(run_id) REFERENCES _runs (id) ON DELETE CASCADE
);

CREATE TABLE _evaluations (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    track_id INTEGER NOT NULL,
    checkpoint_id INTEGER NOT NULL,
    repeat INTEGER DEFAULT '0' NOT NULL,
    scan INTEGER NOT NULL,
    modified FLOAT NOT NULL,
    step INTEGER,
    step_source TEXT NOT NULL,
    state TEXT NOT NULL,
    cause TEXT,
    reason TEXT,
    attempts INTEGER DEFAULT '0' NOT NULL,
    started_at TEXT,
    finished_at TEXT,
    seconds FLOAT,
    cpu_seconds FLOAT,
    peak_rss_mb FLOAT,
    host TEXT,
    phase TEXT,
    progress_done FLOAT,
    progress_total FLOAT,
    CONSTRAINT known_state
        CHECK (state IN ('queued', 'running', 'done', 'failed', 'skipped', 'cancelled')),
    CONSTRAINT has_reason CHECK (state IN ('queued', 'running', 'done') OR reason IS NOT NULL),
    FOREIGN KEY(track_id) REFERENCES _tracks (id) ON DELETE CASCADE,
    FOREIGN KEY(checkpoint_id) REFERENCES _checkpoints (id) ON DELETE CASCADE
);
CREATE INDEX _evaluations_in_order ON _evaluations (track_id, state, scan, step, modified);
CREATE UNIQUE INDEX _exactly_once ON _evaluations (checkpoint_id, track_id, repeat);

CREATE TABLE _artifacts (
    evaluation_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    path TEXT NOT NULL,
    PRIMARY KEY (evaluation_id, name),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
);

CREATE TABLE _episodes (
    evaluation_id INTEGER NOT NULL,
    episode INTEGER NOT NULL,
    seed INTEGER,
    reward FLOAT,
    length INTEGER,
    seconds FLOAT,
    terminated BOOLEAN,
    truncated BOOLEAN,
    PRIMARY KEY (evaluation_id, episode),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
)
 WITHOUT ROWID;

CREATE TABLE _kept (
    evaluation_id INTEGER NOT NULL,
    track_id INTEGER NOT NULL,
    path TEXT NOT NULL,
    goal TEXT NOT NULL,
    rank INTEGER,
    metric TEXT,
    value FLOAT,
    tied BOOLEAN,
    PRIMARY KEY (evaluation_id),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE,
    FOREIGN KEY(track_id) REFERENCES _tracks (id) ON DELETE CASCADE
);
CREATE INDEX _kept_by_track ON _kept (track_id);

CREATE TABLE _logs (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    evaluation_id INTEGER NOT NULL,
    at TEXT NOT NULL,
    level TEXT NOT NULL,
    message TEXT NOT NULL,
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
);
CREATE INDEX _logs_by_evaluation ON _logs (evaluation_id);

CREATE TABLE _outcomes (
    evaluation_id INTEGER NOT NULL,
    dataset TEXT NOT NULL,
    metric TEXT NOT NULL,
    examples TEXT NOT NULL,
    count INTEGER NOT NULL,
    packed BLOB NOT NULL,
    weights BLOB,
    PRIMARY KEY (evaluation_id, dataset, metric),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
);

CREATE TABLE _phases (
    evaluation_id INTEGER NOT NULL,
    phase TEXT NOT NULL,
    seconds FLOAT NOT NULL,
    peak_rss_mb FLOAT,
    PRIMARY KEY (evaluation_id, phase),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
);

CREATE TABLE _samples (
    id INTEGER NOT NULL,
    evaluation_id INTEGER NOT NULL,
    at TEXT NOT NULL,
    phase TEXT NOT NULL,
    rss_mb FLOAT NOT NULL,
    cpu_percent FLOAT NOT NULL,
    PRIMARY KEY (id),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
);
CREATE INDEX _samples_by_evaluation ON _samples (evaluation_id);

CREATE TABLE _scores (
    evaluation_id INTEGER NOT NULL,
    dataset TEXT NOT NULL,
    metric TEXT NOT NULL,
    value FLOAT,
    ranked_in INTEGER,
    PRIMARY KEY (evaluation_id, dataset, metric),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
);
CREATE INDEX _scores_ranked ON _scores (ranked_in, dataset, metric, value);

CREATE TABLE _variables (
    evaluation_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    norm FLOAT,
    gradient_norm FLOAT,
    non_finite INTEGER NOT NULL,
    PRIMARY KEY (evaluation_id, name),
    FOREIGN KEY(evaluation_id) REFERENCES _evaluations (id) ON DELETE CASCADE
);
"""

STATES = ("queued", "running", "done", "failed", "skipped", "cancelled")
TRIGGERS = {
    "INSERT": ("NEW", "{0} = {0} + (NEW.state = '{0}')"),
    "DELETE": ("OLD", "{0} = {0} - (OLD.state = '{0}')"),
    "UPDATE OF state": ("NEW", "{0} = {0} + (NEW.state = '{0}') - (OLD.state = '{0}')"),
}

EVERY = """
    JOIN _tracks t ON t.id = e.track_id
    JOIN _runs r ON r.id = t.run_id
    JOIN _checkpoints c ON c.id = e.checkpoint_id
"""
CURRENT = EVERY + "JOIN _jobs j ON j.name = t.job AND j.version = t.version"
OWNER = "x JOIN _evaluations e ON e.id = x.evaluation_id"
HOME = "(SELECT path FROM _home) || '/' || x.path"
RESULT = """
    r.name AS run, t.job, x.dataset, e.step, c.name AS checkpoint, x.metric, x.value,
    x.value IS NULL AS is_nan, e.finished_at AS evaluated_at, x.evaluation_id
"""
EPISODE = """
    r.name AS run, t.job, e.step, c.name AS checkpoint, x.episode, x.seed, x.reward, x.length,
    x.seconds, x.terminated, x.truncated, x.evaluation_id
"""
VIEWS = {
    "results": f"{RESULT} FROM _scores {OWNER} {CURRENT}",
    "all_results": f"{RESULT}, t.version AS job_version FROM _scores {OWNER} {EVERY}",
    "latest": f"""{RESULT}
        FROM _tracks t JOIN _jobs j ON j.name = t.job AND j.version = t.version
        CROSS JOIN _evaluations e ON e.id = (
            SELECT id FROM _evaluations WHERE track_id = t.id AND state = 'done'
            ORDER BY scan DESC, step DESC, modified DESC, id DESC LIMIT 1
        )
        CROSS JOIN _scores x ON x.evaluation_id = e.id
        JOIN _runs r ON r.id = t.run_id JOIN _checkpoints c ON c.id = e.checkpoint_id""",
    "episodes": f"{EPISODE} FROM _episodes {OWNER} {CURRENT}",
    "all_episodes": f"{EPISODE}, t.version AS job_version FROM _episodes {OWNER} {EVERY}",
    "evaluations": f"""e.id, r.name AS run, t.job, e.step, e.step_source, c.name AS checkpoint, e.state,
        e.reason, e.attempts, c.discovered_at, e.started_at, e.finished_at, e.seconds, e.cpu_seconds,
        e.peak_rss_mb, e.host FROM _evaluations e {CURRENT}""",
    "best": f"""r.name AS run, t.job, x.rank, e.step, c.name AS checkpoint, x.metric, x.value, x.tied,
        {HOME} AS path, x.evaluation_id FROM _kept {OWNER} {CURRENT}
        WHERE x.rank IS NOT NULL ORDER BY r.name, t.job, x.rank""",
    "resources": f"x.evaluation_id, x.at, x.phase, x.rss_mb, x.cpu_percent FROM _samples {OWNER} {CURRENT}",
    "phases": f"x.evaluation_id, x.phase, x.seconds, x.peak_rss_mb FROM _phases {OWNER} {CURRENT}",
    "variables": f"""x.evaluation_id, x.name, x.norm, x.gradient_norm, x.non_finite
        FROM _variables {OWNER} {CURRENT}""",
    "logs": f"x.evaluation_id, x.at, x.level, x.message FROM _logs {OWNER} {CURRENT}",
    "artifacts": f"""x.evaluation_id, r.name AS run, t.job, e.step, x.name, {HOME} AS path
        FROM _artifacts {OWNER} {CURRENT}""",
}


def upgrade() -> None:
    for statement in TABLES.split(";")[:-1]:
        op.execute(statement)
    for event, (row, count) in TRIGGERS.items():
        op.execute(
            f"CREATE TRIGGER _count_{event.split()[0].lower()} AFTER {event} ON _evaluations BEGIN "
            f"UPDATE _tracks SET {', '.join(map(count.format, STATES))} WHERE id = {row}.track_id; END"
        )
    for name, query in VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS SELECT {query}")
