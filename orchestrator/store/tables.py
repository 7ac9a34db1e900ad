"""Declares the tables. They are private: users get the views, which live in `migrations/` with the triggers."""

from enum import StrEnum

from sqlalchemy import (
    Boolean,
    CheckConstraint,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    text,
)

STATES = ("queued", "running", "done", "failed", "skipped", "cancelled")
metadata = MetaData()


class Cause(StrEnum):
    """Why an evaluation is in its state, where that decides what may reopen it."""

    # It was skipped by `select`, `every` or `max_evaluations`, and is reopened when they change.
    POLICY = "policy"
    # It is reopened if the checkpoint comes back.
    GONE = "gone"
    # The same, for a checkpoint that was gone before the job's version began, and so is no loss of that version's.
    GONE_EARLIER = "gone_earlier"
    # It is reopened if its job version comes back.
    SUPERSEDED = "superseded"
    # A user asked for it with `retry`, so no policy skips it.
    REQUESTED = "requested"


def _owned_by(table: str, *, primary_key: bool = False) -> Column:
    """Returns a foreign key to that table. Deleting the owner's row deletes the rows that refer to it."""
    key = ForeignKey(f"_{table}s.id", ondelete="CASCADE")
    return Column(f"{table}_id", Integer, key, nullable=False, primary_key=primary_key)


def _counter(name: str) -> Column:
    return Column(name, Integer, nullable=False, server_default="0")


def _flag(name: str) -> Column:
    return Column(name, Boolean, nullable=False, server_default="0")


# Its one row is an `Identity`. Stored paths start at its `path`, so that they survive a move.
home = Table(
    "_home",
    metadata,
    Column("path", Text, primary_key=True),
    Column("base", Text),
    Column("identity", Text),
    _counter("changes"),
)

jobs = Table(
    "_jobs",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Text, nullable=False),
    # Its place in the config; NULL once it has been removed from there.
    Column("position", Integer),
    Column("summary", Text, nullable=False),
    _flag("paused"),
    Column("held", Text),
    Column("waiting_for", Text),
    Column("blocked_by", Text),
    Column("notes", Text),
    Column("next_tick_at", Text),
    # The dataset, the metric and the mode that its runs are ranked by, as JSON.
    Column("ranking", Text),
)

versions = Table(
    "_versions",
    metadata,
    Column("job", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    Column("config", Text, nullable=False),
    Column("created_at", Text, nullable=False),
    # A `Settled`, as JSON.
    Column("settled", Text),
    # The version that took this one's place once its scores proved wrong, or its examples changed.
    Column("successor", Text),
    _flag("had_other_examples"),
    _flag("failed_its_recheck"),
    # The first of the versions that it shares scores with, and its `Parts` as JSON.
    Column("family", Text),
    Column("parts", Text),
    # The bytes that an evaluation takes, as far as the last ones showed.
    _counter("wrote"),
)

runs = Table(
    "_runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("waiting_for", Text),
)

# One version of one job on one run. Triggers keep the counts, so that `status` never counts rows.
tracks = Table(
    "_tracks",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("job", Text, nullable=False),
    Column("version", Text, nullable=False),
    _owned_by("run"),
    *(_counter(state) for state in STATES),
    Column("early_stop", Text),
    _flag("is_unwatched"),
    # Its run has stopped saving, and is known to have ended there.
    _flag("has_ended"),
    UniqueConstraint("job", "version", "run_id"),
    sqlite_autoincrement=True,
)

checkpoints = Table(
    "_checkpoints",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("run"),
    Column("name", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("stored_step", Integer),
    Column("learning_rate", Float),
    # Its files and metadata as JSON; NULL for one that could not be read.
    Column("found", Text),
    Column("present", Boolean, nullable=False),
    Column("scan", Integer, nullable=False),
    Column("modified", Float, nullable=False),
    Column("discovered_at", Text, nullable=False),
    # A later modification time of the same content.
    Column("rewritten", Float),
    UniqueConstraint("run_id", "name", "digest"),
    Index("_checkpoints_present", "run_id", sqlite_where=text("present = 1")),
    Index("_checkpoints_by_scan", "scan"),
    Index("_checkpoints_by_digest", "run_id", "digest"),
)

evaluations = Table(
    "_evaluations",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("track"),
    _owned_by("checkpoint"),
    # 0 for a checkpoint's first, and `COMPLETION` while that one is given the scores that an edit added.
    _counter("repeat"),
    # With `step`, these give the order of arrival. They repeat the checkpoint's columns, so that one index holds it.
    Column("scan", Integer, nullable=False),
    Column("modified", Float, nullable=False),
    Column("step", Integer),
    Column("step_source", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("cause", Text),
    Column("reason", Text),
    _counter("attempts"),
    Column("started_at", Text),
    Column("finished_at", Text),
    Column("seconds", Float),
    Column("cpu_seconds", Float),
    Column("peak_rss_mb", Float),
    Column("host", Text),
    Column("phase", Text),
    Column("progress_done", Float),
    Column("progress_total", Float),
    # Its place on its run's line of training, or -1 if the trainer has abandoned it.
    _counter("position"),
    # The worker's digest of the weights, and the track's first evaluation of the same.
    Column("weights", Text),
    Column("same_as", Integer),
    # It lacks scores that an edit added.
    _flag("is_partial"),
    # An earlier release gave its scores; see `write/rechecks.py`.
    _flag("is_unchecked"),
    Index("_evaluations_unchecked", "track_id", sqlite_where=text("is_unchecked = 1")),
    Index(
        "_evaluations_lost",
        "track_id",
        "repeat",
        sqlite_where=text("state = 'skipped' AND (cause = 'gone' OR cause IS NULL)"),
    ),
    Index("_evaluations_again", "track_id", "state", sqlite_where=text("repeat != 0")),
    Index("_evaluations_on_line", "track_id", "state", "position"),
    CheckConstraint(f"state IN {STATES}", name="known_state"),
    CheckConstraint("state IN ('queued', 'running', 'done') OR reason IS NOT NULL", name="has_reason"),
    Index("_exactly_once", "checkpoint_id", "track_id", "repeat", unique=True),
    Index("_evaluations_in_order", "track_id", "state", "scan", "step", "modified"),
    sqlite_autoincrement=True,
)

scores = Table(
    "_scores",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("dataset", Text, primary_key=True),
    Column("metric", Text, primary_key=True),
    Column("value", Float),
    # The id of the track in which it is ranked. It is NULL for a repeat, which cannot be the best.
    Column("ranked_in", Integer),
    Index("_scores_ranked", "ranked_in", "dataset", "metric", "value"),
)

# What the other versions of an evaluation's family had scored; see `write/score_reuse.py`.
earlier_scores = Table(
    "_earlier_scores",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("version", Text, primary_key=True),
    Column("dataset", Text, primary_key=True),
    Column("metric", Text, primary_key=True),
    Column("value", Float),
    Column("evaluated_at", Text),
    Column("is_partial", Boolean, nullable=False),
    Column("examples", Text),
    Column("count", Integer),
    Column("packed", LargeBinary),
    Column("weights", LargeBinary),
)

outcomes = Table(
    "_outcomes",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("dataset", Text, primary_key=True),
    Column("metric", Text, primary_key=True),
    Column("examples", Text, nullable=False),
    Column("count", Integer, nullable=False),
    Column("packed", LargeBinary, nullable=False),
    Column("weights", LargeBinary),
)

episodes = Table(
    "_episodes",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("episode", Integer, primary_key=True),
    Column("seed", Integer),
    Column("reward", Float),
    Column("length", Integer),
    Column("seconds", Float),
    Column("terminated", Boolean),
    Column("truncated", Boolean),
    sqlite_with_rowid=False,
)

phases = Table(
    "_phases",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("phase", Text, primary_key=True),
    Column("seconds", Float, nullable=False),
    Column("peak_rss_mb", Float),
)

samples = Table(
    "_samples",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("evaluation"),
    Column("at", Text, nullable=False),
    Column("phase", Text, nullable=False),
    Column("rss_mb", Float, nullable=False),
    Column("cpu_percent", Float, nullable=False),
    Index("_samples_by_evaluation", "evaluation_id"),
)

logs = Table(
    "_logs",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("evaluation"),
    Column("at", Text, nullable=False),
    Column("level", Text, nullable=False),
    Column("message", Text, nullable=False),
    Index("_logs_by_evaluation", "evaluation_id"),
    sqlite_autoincrement=True,
)

artifacts = Table(
    "_artifacts",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("path", Text, nullable=False),
    _flag("is_lost"),
)

variables = Table(
    "_variables",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("norm", Float),
    Column("gradient_norm", Float),
    Column("non_finite", Integer, nullable=False),
)

kept = Table(
    "_kept",
    metadata,
    _owned_by("evaluation", primary_key=True),
    _owned_by("track"),
    Column("path", Text, nullable=False),
    # The `best` setting that it was kept for. Only that setting may delete it.
    Column("goal", Text, nullable=False),
    Column("rank", Integer),
    Column("metric", Text),
    Column("value", Float),
    Column("tied", Boolean),
    _flag("is_lost"),
    Index("_kept_by_track", "track_id"),
)

hyperparameters = Table(
    "_hyperparameters",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("run"),
    # The job's key, which is empty for the default files, and that file's modification time.
    Column("file", Text, nullable=False),
    Column("since", Float, nullable=False),
    # The values as a builder gets them, and as users see them.
    Column("document", Text, nullable=False),
    Column("shown", Text, nullable=False),
    Index("_hyperparameters_by_run", "run_id", "file"),
)

# What the view `leaderboard` cannot work out by itself.
standings = Table(
    "_standings",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("job", Text, nullable=False),
    Column("low", Float),
    Column("high", Float),
    Column("tied", Boolean),
    Column("optimism", Float),
)

# Each job's settings as they were last ranked, under that version of the job.
settings = Table(
    "_settings",
    metadata,
    Column("job", Text, primary_key=True),
    Column("setting", Text, primary_key=True),
    Column("version", Text, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("runs", Integer, nullable=False),
    Column("metric", Text, nullable=False),
    Column("mean", Float),
    Column("std", Float),
    Column("low", Float),
    Column("high", Float),
    Column("tied", Boolean),
)

setting_runs = Table(
    "_setting_runs",
    metadata,
    Column("job", Text, primary_key=True),
    _owned_by("run", primary_key=True),
    Column("setting", Text, nullable=False),
)

# The parts of a `Record` are in this table and the next four.
records = Table(
    "_records",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("evaluation"),
    # Its set's name now, or NULL if an edit has removed the set; and the version and the name that it was made under.
    Column("dataset", Text),
    Column("version", Text, nullable=False),
    Column("made_as", Text, nullable=False),
    Column("example_set", Text),
    Column("sliced_by", Text, nullable=False),
    Column("about", Text, nullable=False),
    Column("classes", Text, nullable=False),
    Column("confusion", Text, nullable=False),
    Index("_records_by_evaluation", "evaluation_id"),
)

answers = Table(
    "_answers", metadata, _owned_by("record", primary_key=True), Column("packed", LargeBinary, nullable=False)
)

example_columns = Table(
    "_example_columns",
    metadata,
    Column("example_set", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("packed", LargeBinary, nullable=False),
)

pictures = Table(
    "_pictures",
    metadata,
    Column("example_set", Text, primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("png", LargeBinary, nullable=False),
)

slices = Table(
    "_slices",
    metadata,
    _owned_by("record", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("slice", Text, primary_key=True),
    Column("metric", Text, primary_key=True),
    Column("value", Float),
    Column("examples", Integer, nullable=False),
    Column("low", Float),
    Column("high", Float),
)

tests = Table(
    "_tests",
    metadata,
    _owned_by("evaluation", primary_key=True),
    Column("identity", Text, primary_key=True),
    Column("data", Text, nullable=False),
    Column("scores", Text, nullable=False),
    Column("tested_at", Text, nullable=False),
    # For an average, this names its checkpoints, and `identity` ends with it. The evaluation is one of theirs.
    Column("average", Text, nullable=False, server_default=text("''")),
)

trainer_logs = Table(
    "_trainer_logs",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("run"),
    # The `key` and the `source` of a `LogFile`, and its `Bookmark` as JSON.
    Column("name", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("bookmark", Text, nullable=False),
    Column("planned_step", Integer),
    Column("modified", Float, nullable=False),
    UniqueConstraint("run_id", "name"),
)

trainer_curves = Table(
    "_trainer_curves",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("trainer_log"),
    Column("metric", Text, nullable=False),
    # How many points the trainer has logged. Those whose place the stride divides are stored, and so is the newest.
    _counter("logged"),
    Column("stride", Integer, nullable=False, server_default="1"),
    UniqueConstraint("trainer_log_id", "metric"),
)

trainer_points = Table(
    "_trainer_points",
    metadata,
    _owned_by("trainer_curve", primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("step", Integer),
    Column("epoch", Float),
    Column("value", Float),
    sqlite_with_rowid=False,
)

# An alert belongs to a job and a run, and so outlasts an edit that gives the job a new version.
alerts = Table(
    "_alerts",
    metadata,
    Column("id", Integer, primary_key=True),
    _owned_by("run"),
    Column("job", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("step", Integer),
    Column("last_good_step", Integer),
    Column("message", Text, nullable=False),
    Column("raised_at", Text, nullable=False),
    Column("cleared_at", Text),
    # Its hook has had its turn.
    _flag("is_told"),
    Index("_alerts_by_run", "run_id", "job", "kind"),
    Index("_alerts_standing", "job", "run_id", "kind", unique=True, sqlite_where=text("cleared_at IS NULL")),
)

commands = Table(
    "_commands",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("action", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("succeeded", Boolean),
    Column("answer", Text),
    sqlite_autoincrement=True,
)
