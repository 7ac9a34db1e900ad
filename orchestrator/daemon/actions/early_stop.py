"""Decides when a run has stopped improving, and signals it. Where its history leaves a doubt, there is no signal."""

import json
import math
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any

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
from orchestrator.store.write import best, checkpoints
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
    """Returns the plateau at the end of one reading of the line, if it is at least as long as the patience.

    Each step counts once, and so do the same weights. Where some saves have steps, those without can only improve.
    """
    has_steps = any(save.step is not None for save in line)
    weights_with_steps = {save.content for save in line if save.step is not None and save.id in merits}
    best_save: Save | None = None
    best_merit = -math.inf
    seen_weights = set()
    since_best: dict[object, Save] = {}
    for save in line:
        if save.id in waiting:
            break
        if save.id not in merits or (save.step is None and save.content in weights_with_steps):
            continue
        merit = merits[save.id]
        if save.content in seen_weights and math.isfinite(merit):
            continue
        seen_weights.add(save.content)
        if merit > best_merit + rule.min_delta:
            best_save = save
            best_merit = merit
            since_best = {}
        elif best_save and best_save.step is None and save.modified < best_save.modified:
            continue  # The line puts one without a step first among those of its scan, whenever it was written.
        elif not has_steps:
            since_best[save.id] = save
        elif save.step is not None and (best_save is None or save.step != best_save.step):
            since_best[save.step] = save
    if len(since_best) < rule.patience:
        return None
    saves = list(since_best.values())
    rises = [merits[later.id] > merits[earlier.id] + rule.min_delta for earlier, later in pairwise(saves)]
    if _may_be_new_start(rises, best_save, has_steps=has_steps):
        return None
    return Plateau(best_save, saves[-1], len(saves))


def _may_be_new_start(rises: list[bool], best_save: Save | None, *, has_steps: bool) -> bool:
    """Returns whether a plateau may be a new training. `rises` says which of its scores beat the one before.

    A new start in a folder that was emptied, or under names without steps, may show only as a fall and then a climb.
    """
    if not rises:
        return False
    if not has_steps:
        return rises[-1]
    return all(rises) and best_save is not None and not best_save.is_present


def _merit(value: float | None, goal: Goal) -> float:
    """Returns the value on a scale where more is better. A value that is missing or not finite is the worst."""
    if value is None or not math.isfinite(value):
        return -math.inf
    return goal.merit(value)


def find_plateau(
    history: History, values: Mapping[int, float | None], waiting: Collection[int], goal: Goal, rule: EarlyStopKeys
) -> Plateau | None:
    """Returns the run's plateau if it has used up the patience in every plausible order of its checkpoints.

    It is counted up to the first checkpoint that still waits, as if they were scored in order. A score from beyond
    that can only call the plateau off. NaN is no improvement.
    """
    merits = {evaluation_id: _merit(value, goal) for evaluation_id, value in values.items()}
    beyond = {save.id for save in dropwhile(lambda save: save.id not in waiting, history.line)}
    in_order = {evaluation_id: merit for evaluation_id, merit in merits.items() if evaluation_id not in beyond}
    readings = [history.line]
    if history.shortest_line is not None:
        readings = [history.shortest_line, sorted(history.line, key=lambda save: save.step or 0)]
    # Two series may count in different units, such as steps and epochs, and then only time orders them.
    readings.append(sorted(history.line, key=lambda save: save.modified))
    began = last_restart(history.line, in_order)
    readings = [[save for save in line if save.modified >= began] for line in readings]
    plateau, *others = [_plateau_on(line, in_order, beyond, rule) for line in readings]
    if plateau is None or not all(others):
        return None
    to_beat = merits[plateau.best.id] + rule.min_delta if plateau.best else -math.inf
    has_improved = any(merits[evaluation_id] > to_beat for evaluation_id in beyond & merits.keys())
    has_restarted = bool(beyond) and last_restart(history.line, merits) > began
    return None if has_improved or has_restarted else plateau


def _write_signal(path: Path, signal: dict[str, Any]) -> None:
    """Writes a stop signal. Raises FileExistsError if someone else's file is in its place."""
    if os.path.lexists(path) and not state_files.is_signal(path):
        raise FileExistsError(f"{path} is not ours; move it away")
    write_atomically(path, json.dumps(signal).encode())


@dataclass(kw_only=True)
class EarlyStopping(Action):
    """Writes a track's stop signal when it reaches a plateau, and withdraws it when that does not hold any more."""

    db: Database
    state: StateDir
    planner: Planner
    journal: Journal
    lineage: Lineage
    hooks: HookCalls

    def __post_init__(self) -> None:
        self._started = time.time()
        # The tracks whose plateaus wait for the rest of a scan to arrive.
        self._undecided: set[int] = set()

    def enrolled(self, track: Track) -> None:
        if not best.stop_record(self.db, track.id):
            self._remove_signal(track)  # It may be another version's.
        self._update_signal(track)

    def scanned(self) -> None:
        undecided = self._undecided
        self._undecided = set()
        for track in filter(None, map(self.planner.tracks.get, undecided)):
            self._update_signal(track)

    def reordered(self, track: Track) -> None:
        self._update_signal(track)

    went_without = reordered

    def scored(self, event: Scored) -> None:
        if not event.is_repeat:
            self._update_signal(event.track)

    def failed(self, track: Track, evaluation_id: int) -> None:
        self._update_signal(track)

    def _remove_signal(self, track: Track) -> None:
        if state_files.is_signal(path := self.state.signal(track.run, track.job)):
            with suppress(OSError):
                path.unlink()

    def _withdraw(self, track: Track) -> None:
        best.set_stop_record(self.db, track.id, None)
        self._remove_signal(track)
        self.journal.say(f"goes on  {track.job}  {track.run}  its stop signal is withdrawn")

    def _is_old(self, track: Track, checkpoint: SavedCheckpoint) -> bool:
        """Returns whether the checkpoint was written before this daemon started, or before its job was last edited."""
        return checkpoint.candidate.changed < max(self._started, self.planner.job_of(track).edited_at)

    def _update_signal(self, track: Track) -> None:
        """Looks for a plateau in the track's scores, and writes or withdraws its signal to match."""
        job = self.planner.job_of(track).config
        earlier = best.stop_record(self.db, track.id)
        if job.early_stop is None or (goal := job.goal) is None:
            if earlier:
                self._withdraw(track)
            return
        still_open = [pending for pending in self.planner.open_in(track) if not pending.repeat]
        # An old run may have got better again further on, so its backlog is judged only as a whole.
        has_backlog = any(self._is_old(track, pending.checkpoint) for pending in still_open)
        if has_backlog and not earlier:
            return
        history = self.lineage.history(track)
        values = best.values(self.db, track.id, goal)
        waiting = {pending.completes or pending.id for pending in still_open} - values.keys()
        if not has_backlog and (plateau := find_plateau(history, values, waiting, goal, job.early_stop)):
            self._give_signal(track, goal, plateau, earlier)
        elif earlier and not find_plateau(history, values, (), goal, job.early_stop):
            self._withdraw(track)

    def _give_signal(self, track: Track, goal: Goal, plateau: Plateau, earlier: StopRecord | None) -> None:
        """Writes and records the stop signal. The hook fires once for a plateau, and not for an old checkpoint."""
        last_id = plateau.last.id
        best_id = plateau.best.id if plateau.best else None
        checkpoint = checkpoints.of_evaluation(self.db, last_id).saved
        path = self.state.signal(track.run, track.job)
        assert checkpoint is not None
        is_old = self._is_old(track, checkpoint)
        if is_old and track.run in self.planner.arriving:
            self._undecided.add(track.id)
            return
        if earlier and earlier.last == last_id and path.exists():
            return
        reason = f"{goal.metric} has not improved for {counted(plateau.length, 'evaluation')}"
        if plateau.best and plateau.best.step is not None:
            reason += f" since step {plateau.best.step}"
        run = self.planner.runs.get(track.run, checkpoint)
        signal = self.hooks.payload("early_stop", last_id, reason)
        # A file that was only touched or copied in since says nothing of a trainer that has started since.
        saved_at = min(checkpoint.candidate.changed, plateau.last.modified)
        signal |= {"directory": shown(run.directory), "saved_at": saved_at, "at": timestamp()}
        try:
            _write_signal(path, signal)
        except OSError as error:
            self.journal.warn(last_id, f"cannot write the stop signal: {error}")
        is_same_plateau = earlier is not None and earlier.best == best_id
        was_told = earlier is not None and is_same_plateau and earlier.told
        record = StopRecord(reason, last_id, best_id, told=was_told or not is_old)
        best.set_stop_record(self.db, track.id, record)
        if not is_same_plateau:
            self.journal.say(f"early stop  {track.job}  {track.run}  {reason}")
        if record.told and not was_told:
            self.hooks.fire("early_stop", track, last_id, reason)
