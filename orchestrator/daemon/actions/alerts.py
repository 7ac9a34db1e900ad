"""Turns the judgements of a run's health into alerts, and fires the hook once for each."""

from dataclasses import dataclass

from orchestrator.daemon.actions.health import Judged
from orchestrator.daemon.actions.hooks import HookCalls
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import evaluations
from orchestrator.store.write import alerts


@dataclass(kw_only=True)
class Alerts:
    """Keeps the stored alerts true to the latest judgements, for the kinds that each job wants."""

    db: Database
    planner: Planner
    journal: Journal
    hooks: HookCalls

    def judged(self, message: Judged) -> None:
        track = self.planner.tracks.get(message.track_id)
        if track is None:
            return
        job = self.planner.job_of(track).config
        findings = [finding for finding in message.findings if finding.kind in job.alert_kinds]
        changes = alerts.replace_standing(
            self.db, track.job, track.id, findings, news_kinds=message.news_kinds, has_ended=message.has_ended
        )
        for kind in changes.cleared_kinds:
            self.journal.say(f"cleared  {track.job}  {track.run}  {kind}")
        for finding in changes.raised:
            self.journal.say(f"alert  {track.job}  {track.run}  {finding.kind}: {finding.message}")
        for finding in changes.to_tell:
            if evaluations.in_current_version(self.db, finding.since.evaluation_id):
                last_good_step = finding.last_good.step if finding.last_good else None
                details = {"kind": finding.kind, "last_good_step": last_good_step}
                self.hooks.fire("alert", track, finding.since.evaluation_id, finding.message, **details)
