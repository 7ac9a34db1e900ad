"""Reads the alerts that stand."""

from typing import NamedTuple

from orchestrator.config.alert_kinds import ALERT_KINDS
from orchestrator.store.connection.reader import Reader


class Alert(NamedTuple):
    """An alert that stands, as the view `alerts` has it."""

    run: str
    kind: str
    step: int | None
    last_good_step: int | None
    message: str
    raised_at: str


def standing(db: Reader, job: str) -> list[Alert]:
    """Returns the job's standing alerts: the gravest kind first, and within a kind the newest."""
    query = """SELECT r.name, a.kind, a.step, a.last_good_step, a.message, a.raised_at FROM _alerts a
        JOIN _runs r ON r.id = a.run_id WHERE a.job = ? AND a.cleared_at IS NULL ORDER BY a.id DESC"""
    return sorted(map(Alert._make, db.rows(query, job)), key=lambda alert: ALERT_KINDS.index(alert.kind))
