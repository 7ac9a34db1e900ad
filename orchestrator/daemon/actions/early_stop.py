"""Decides when a run has stopped improving, and signals it. Where its history leaves a doubt, there is no signal."""

import json
import math
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from orchestrator.analysis.history import History, Save
from orchestrator.analysis.restarts import last_restart
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.goals import EarlyStopKeys, Goal
from orchestrator.core.files import state_files
from orchestrator.core.files.drafts import write_atomically
from orchestrator.core.formatting import counted, timestamp
from orchestrator.core.paths import StateDir, shown
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.actions.hooks import HookCalls
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.lineage import Lineage
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import best as rankings
from orchestrator.store.write import checkpoints
from orchestrator.store.write.best import StopRecord


@dataclass(frozen=True)
class Plateau:
    """The evaluations since the last improvement."""

    best: Save | None
    last: Save
    length: int


def _plateau_on(
    line: list[Save], merits: Mapping[int, float], waiting: Collection[int], rule: EarlyStopKeys
) -> Plateau | None:
    """Each step counts once, and the same weights do too. Where some have steps, those without can only improve."""
    has_steps = any(save.step is not None for save in line)
    stepped = {save.content for save in line if save.step is not None and save.id in merits}
    best, merit, seen = None, -math.inf, set()
    flat: dict[object, Save] = {}
    for save in line:
        if save.id in waiting:
            break
        if save.id not in merits or (save.step is None and save.content in stepped):
            continue
        is_repeated = save.content in seen and math.isfinite(merits[save.id])
        seen.add(save.content)
        if merits[save.id] > merit + rule.min_delta and not is_repeated:
            best, merit, flat = save, merits[save.id], {}
        elif best and best.step is None and save.modified < best.modified:
            continue  # The line puts one without a step first among those of its scan, whenever it was written.
        elif not is_repeated and (not has_steps or save.step not in (None, best.step if best else None)):
            flat[save.step if has_steps else save.id] = save
    if len(flat) < rule.patience:
        return None
    *_, last = saves = list(flat.values())
    rises = [merits[later.id] > merits[earlier.id] + rule.min_delta for earlier, later in pairwise(saves)]
    # A new start in a folder that was emptied, or under names without steps, may show only as a fall and then a climb.
    may_be_new = all(rises) and best is not None and not best.is_present if has_steps else bool(rises and rises[-1])
    return None if rises and may_be_new else Plateau(best, last, len(flat))


def find_plateau(
    history: History, values: Mapping[int, float | None], waiting: Collection[int], goal: Goal, rule: EarlyStopKeys
) -> Plateau | None:
    """One that is too long, counted up to the first checkpoint that still waits. NaN is no improvement."""
    merits = {id_: goal.merit(v) if v is not None and math.isfinite(v) else -math.inf for id_, v in values.items()}
    readings = [history.line]
    if history.shortest_line is not None:
        readings = [history.shortest_line, sorted(history.line, key=lambda save: save.step or 0)]
    # Two series may count in different units, such as steps and epochs, and then only time orders them.
    readings.append(sorted(history.line, key=lambda save: save.modified))
    began = last_restart(history.line, merits)
    readings = [[save for save in line if save.modified >= began] for line in readings]
    plateaus = [_plateau_on(line, merits, waiting, rule) for line in readings]
    return plateaus[0] if all(plateaus) else None


@dataclass(kw_only=True)
class EarlyStopping(Action):
    db: Database
    state: StateDir
    planner: Planner
    journal: Journal
    lines: Lineage
    hooks: HookCalls

    def __post_init__(self) -> None:
        self._started = time.time()
        # The tracks whose plateaus wait for the rest of a scan to arrive.
        self._undecided: set[int] = set()

    def enrolled(self, track: Track) -> None:
        if not rankings.stop_record(self.db, track.id):
            self._remove_file(track)  # It may be another version's.
        self._consider(track)

    def scanned(self) -> None:
        undecided, self._undecided = self._undecided, set()
        for track in filter(None, map(self.planner.tracks.get, undecided)):
            self._consider(track)

    def reordered(self, track: Track) -> None:
        self._consider(track)

    def scored(self, event: Scored) -> None:
        if not event.is_repeat:
            self._consider(event.track)

    def failed(self, track: Track, evaluation_id: int) -> None:
        self._consider(track)

    def _remove_file(self, track: Track) -> None:
        if state_files.is_signal(path := self.state.signal(track.run, track.job)):
            with suppress(OSError):
                path.unlink()

    def _withdraw(self, track: Track) -> None:
        rankings.set_stop_record(self.db, track.id, None)
        self._remove_file(track)
        self.journal.say(f"goes on  {track.job}  {track.run}  its stop signal is withdrawn")

    def _is_old(self, track: Track, checkpoint: SavedCheckpoint) -> bool:
        return checkpoint.candidate.changed < max(self._started, self.planner.job_of(track).edited_at)

    def _consider(self, track: Track) -> None:
        job, earlier = self.planner.job_of(track).config, rankings.stop_record(self.db, track.id)
        if job.early_stop is None or (goal := job.goal) is None:
            if earlier:
                self._withdraw(track)
            return
        still_open = [p for p in (*track.queue, *self.planner.running_in(track)) if not p.repeat]
        # An old run may have got better again further on, so its backlog is judged only as a whole.
        has_backlog = any(self._is_old(track, pending.checkpoint) for pending in still_open)
        if has_backlog and not earlier:
            return
        history, values = self.lines.history(track), rankings.values(self.db, track.id, goal)
        waiting = {pending.completes or pending.id for pending in still_open} - values.keys()
        if not has_backlog and (plateau := find_plateau(history, values, waiting, goal, job.early_stop)):
            self._signal(track, goal, plateau, earlier)
        elif earlier and not find_plateau(history, values, (), goal, job.early_stop):
            self._withdraw(track)

    def _signal(self, track: Track, goal: Goal, plateau: Plateau, earlier: StopRecord | None) -> None:
        last_id, best_id = plateau.last.id, plateau.best.id if plateau.best else None
        checkpoint, path = checkpoints.of_evaluation(self.db, last_id).saved, self.state.signal(track.run, track.job)
        assert checkpoint is not None
        is_old = self._is_old(track, checkpoint)
        if is_old and track.run in self.planner.arriving:
            self._undecided.add(track.id)
            return
        if earlier and earlier.last == last_id and path.exists():
            return
        since = f" since step {plateau.best.step}" if plateau.best and plateau.best.step is not None else ""
        reason = f"{goal.metric} has not improved for {counted(plateau.length, 'evaluation')}{since}"
        run = self.planner.runs.get(track.run, checkpoint)
        signal = self.hooks.payload("early_stop", last_id, reason)
        # A file that was only touched or copied in since says nothing of a trainer that has started since.
        saved_at = min(checkpoint.candidate.changed, plateau.last.modified)
        signal |= {"directory": shown(run.directory), "saved_at": saved_at, "at": timestamp()}
        try:
            if os.path.lexists(path) and not state_files.is_signal(path):
                raise FileExistsError(f"{path} is not ours; move it away")
            write_atomically(path, json.dumps(signal).encode())
        except OSError as error:
            self.journal.warn(last_id, f"cannot write the stop signal: {error}")
        is_same_plateau = earlier is not None and earlier.best == best_id
        was_told = earlier is not None and is_same_plateau and earlier.told
        record = StopRecord(reason, last_id, best_id, told=was_told or not is_old)
        rankings.set_stop_record(self.db, track.id, record)
        if not is_same_plateau:
            self.journal.say(f"early stop  {track.job}  {track.run}  {reason}")
        if record.told and not was_told:
            self.hooks.fire("early_stop", track, last_id, reason)
