"""Stores what trainers have logged, and thins a run's longest curves so that they stay within its bound."""

import json
from collections import defaultdict
from dataclasses import asdict

from orchestrator.checkpoints.logs.base import Bookmark, LoggedValue
from orchestrator.checkpoints.logs.reading import LogNews
from orchestrator.core import limits
from orchestrator.core.formatting import storable
from orchestrator.core.secrets import hide_in_text
from orchestrator.store.connection.writer import Database, atomic

_CURVES_OF_RUN = "_trainer_curves c JOIN _trainer_logs l ON l.id = c.trainer_log_id WHERE l.run_id = ?"
_ADD_POINT = "INSERT INTO _trainer_points (trainer_curve_id, place, step, epoch, value) VALUES (?, ?, ?, ?, ?)"


def bookmarks(db: Database, run: str) -> dict[str, Bookmark]:
    """Returns how far each of the run's logs has been read, by its key."""
    query = "SELECT l.name, l.bookmark FROM _trainer_logs l JOIN _runs r ON r.id = l.run_id WHERE r.name = ?"
    return {key: Bookmark(**json.loads(text)) for key, text in db.rows(query, run)}


def _save_log(db: Database, run_id: int, news: LogNews) -> int:
    """Stores a log's bookmark, and returns the log's id."""
    values = {
        "run": run_id,
        "name": news.key,
        "source": news.source,
        "bookmark": json.dumps(asdict(news.bookmark)),
        "planned": news.planned_step,
        "modified": news.modified,
    }
    db.change(
        """INSERT INTO _trainer_logs (run_id, name, source, bookmark, planned_step, modified)
        VALUES (:run, :name, :source, :bookmark, :planned, :modified) ON CONFLICT (run_id, name)
        DO UPDATE SET source = :source, bookmark = :bookmark, planned_step = coalesce(:planned, planned_step),
        modified = :modified""",
        values,
    )
    return db.value("SELECT id FROM _trainer_logs WHERE run_id = ? AND name = ?", run_id, news.key)


def _extend_curve(db: Database, log_id: int, metric: str, values: list[LoggedValue]) -> None:
    """Adds values to a curve. It keeps every point whose place its stride divides, and its newest."""
    names = {"log": log_id, "metric": metric}
    db.change("INSERT OR IGNORE INTO _trainer_curves (trainer_log_id, metric) VALUES (:log, :metric)", names)
    query = "SELECT id, logged, stride FROM _trainer_curves WHERE trainer_log_id = :log AND metric = :metric"
    curve_id, logged, stride = db.change(query, names)[0]
    last = logged + len(values) - 1
    state = {"id": curve_id, "was_last": logged - 1, "stride": stride, "logged": last + 1}
    db.change(
        "DELETE FROM _trainer_points WHERE trainer_curve_id = :id AND place = :was_last AND place % :stride", state
    )
    db.change("UPDATE _trainer_curves SET logged = :logged WHERE id = :id", state)
    points = [
        (curve_id, place, value.step, value.epoch, value.value)
        for place, value in enumerate(values, start=logged)
        if place % stride == 0 or place == last
    ]
    db.insert_many(_ADD_POINT, points)


def _thin_out(db: Database, run_id: int) -> None:
    """Drops every other point of the run's longest curve, until all its curves together are within the bound."""
    stored = "(c.logged / c.stride + 2)"
    while (
        db.value(f"SELECT total(min({stored}, c.logged)) FROM {_CURVES_OF_RUN}", run_id) > limits.LOGGED_VALUES_PER_RUN
    ):
        query = f"SELECT c.id, c.stride * 2 AS stride, c.logged FROM {_CURVES_OF_RUN} ORDER BY {stored} DESC LIMIT 1"
        longest = dict(db.rows(query, run_id)[0])
        db.change("UPDATE _trainer_curves SET stride = :stride WHERE id = :id", longest)
        db.change(
            "DELETE FROM _trainer_points WHERE trainer_curve_id = :id AND place % :stride AND place < :logged - 1",
            longest,
        )


def has_most_curves(db: Database, run: str) -> bool:
    """Returns whether the run has as many curves as are stored, so that further names are left out."""
    run_id = db.value("SELECT id FROM _runs WHERE name = ?", run)
    return db.value(f"SELECT count(*) FROM {_CURVES_OF_RUN}", run_id) >= limits.LOGGED_CURVES_PER_RUN


@atomic
def add_news(db: Database, run: str, all_news: list[LogNews], replaced: list[str]) -> None:
    """Stores what was read of a run's logs. What was read before the run was forgotten is dropped."""
    run_id = db.value("SELECT id FROM _runs WHERE name = ?", run)
    stored = bookmarks(db, run)
    for key in replaced:
        db.change("DELETE FROM _trainer_logs WHERE run_id = :run AND name = :key", {"run": run_id, "key": key})
    for news in all_news:
        if run_id is None or stored.get(news.key, Bookmark()) != news.earlier:
            continue
        log_id = _save_log(db, run_id, news)
        if news.starts_over:
            db.change("DELETE FROM _trainer_curves WHERE trainer_log_id = :log", {"log": log_id})
        known = set(db.column("SELECT metric FROM _trainer_curves WHERE trainer_log_id = ?", log_id))
        room = limits.LOGGED_CURVES_PER_RUN - db.value(f"SELECT count(*) FROM {_CURVES_OF_RUN}", run_id)
        by_metric = defaultdict(list)
        for value in news.values:
            by_metric[value.metric].append(value)
        for name, values in by_metric.items():
            metric = hide_in_text(storable(name[: limits.METRIC_NAME_CHARACTERS]))
            room -= metric not in known
            if metric in known or room >= 0:
                _extend_curve(db, log_id, metric, values)
    _thin_out(db, run_id)
