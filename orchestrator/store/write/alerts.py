"""Raises, updates and clears alerts."""

import time
from collections.abc import Collection
from typing import NamedTuple

from orchestrator.analysis.health.base import Finding
from orchestrator.core.formatting import timestamp
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.fragments import CURRENT_VERSION

_OF_TRACK = "job = :job AND run_id = (SELECT run_id FROM _tracks WHERE id = :track)"
_STANDING = f"{_OF_TRACK} AND cleared_at IS NULL"


class Changes(NamedTuple):
    """What has become of a track's alerts."""

    raised: list[Finding]
    cleared_kinds: list[str]
    # The findings whose hook is to fire now.
    to_tell: list[Finding]


@atomic
def replace_standing(
    db: Database, job: str, track_id: int, findings: list[Finding], *, news_kinds: Collection[str], has_ended: bool
) -> Changes:
    """Makes these findings the track's standing alerts. Each of `news_kinds` is to be told, unless it has been."""
    track = {"job": job, "track": track_id, "now": timestamp(), "has_ended": has_ended}
    db.change("UPDATE _tracks SET has_ended = :has_ended WHERE id = :track AND has_ended != :has_ended", track)
    told = dict(db.change(f"SELECT kind, is_told FROM _alerts WHERE {_STANDING}", track))
    changes = Changes([], sorted(told.keys() - {finding.kind for finding in findings}), [])
    for kind in changes.cleared_kinds:
        db.change(f"UPDATE _alerts SET cleared_at = :now WHERE {_STANDING} AND kind = :kind", track | {"kind": kind})
    for finding in findings:
        values = track | {
            "kind": finding.kind,
            "step": finding.since.step,
            "good": finding.last_good.step if finding.last_good else None,
            "message": finding.message,
            "began": timestamp(min(finding.began_at, time.time())),
        }
        if finding.kind not in told:
            changes.raised.append(finding)
            # An edit or a retry may clear an alert for a while. Trouble that began before that is no news.
            earlier = f"SELECT 1 FROM _alerts WHERE {_OF_TRACK} AND kind = :kind AND is_told AND cleared_at > :began"
            told[finding.kind] = bool(db.change(earlier, values))
            db.change(
                """INSERT INTO _alerts (run_id, job, kind, message, raised_at)
                SELECT run_id, :job, :kind, :message, :now FROM _tracks WHERE id = :track""",
                values,
            )
        if finding.kind in news_kinds and not told[finding.kind]:
            changes.to_tell.append(finding)
        values["told"] = told[finding.kind] or finding.kind in news_kinds
        db.change(
            f"""UPDATE _alerts SET step = :step, last_good_step = :good, message = :message, is_told = :told
            WHERE {_STANDING} AND kind = :kind""",
            values,
        )
    return changes


def clear_without_track(db: Database) -> None:
    """Clears the alerts that nothing will judge again, because their job has left the config or has a new version."""
    query = f"""UPDATE _alerts SET cleared_at = :now WHERE cleared_at IS NULL AND NOT EXISTS (
        SELECT 1 FROM _tracks t {CURRENT_VERSION}
        WHERE t.job = _alerts.job AND t.run_id = _alerts.run_id AND j.position IS NOT NULL)"""
    db.change(query, {"now": timestamp()})
