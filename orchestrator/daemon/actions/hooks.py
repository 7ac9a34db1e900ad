"""Runs hooks off the daemon's thread. Each job and event has a lane, so a slow one delays only itself."""

import json
import math
import os
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.core.errors import describe
from orchestrator.core.formatting import duration, metric_label, without_addresses
from orchestrator.core.processes import NO_ACCELERATORS, describe_exit, end_group
from orchestrator.core.secrets import hide_in_text
from orchestrator.daemon.actions import Action, Scored, webhooks
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import evaluations
from orchestrator.store.write.best import first_of, is_known_to_earlier_versions

_WAITING_PER_LANE = 1000
_OUTPUT_TAIL_BYTES = 300
# For how long a webhook may turn every message away before they count as failed.
_LONGEST_REFUSAL_SECONDS = 600.0
_LEAST_PAUSE_SECONDS = 0.1

# A webhook's URL, or a command.
HookTarget = str | list[str]


@dataclass(frozen=True)
class HookFailed:
    """Says that a hook failed, for the log of the evaluation that fired it."""

    evaluation_id: int
    message: str


class HookCalls(Action):
    """Decides which hook fires, and with what."""

    def __init__(self, db: Database, planner: Planner, call: Callable[[HookTarget, dict[str, Any]], None]) -> None:
        self._db = db
        self._planner = planner
        self._call = call

    def scored(self, event: Scored) -> None:
        self.fire("result", event.track, event.evaluation_id)
        if (best := self._new_best(event)) is not None:
            self.fire("best", event.track, best)

    def _new_best(self, event: Scored) -> int | None:
        """Returns the evaluation to announce as the track's new best, if there is one.

        A new version passes the earlier bests again as it catches up. It is news only if it ends on another one.
        """
        db = self._db
        track = event.track
        if not self._planner.job_of(track).config.on.best or event.is_repeat:
            return None
        if not is_known_to_earlier_versions(db, event.evaluation_id):
            return event.evaluation_id if event.is_new_best else None
        still_open = self._planner.open_in(track)
        if any(is_known_to_earlier_versions(db, pending.id) for pending in still_open):
            return None
        first = first_of(db, track.id)
        if not first or not is_known_to_earlier_versions(db, first):
            return None
        was_best_before = is_known_to_earlier_versions(db, first, as_best=True)
        return None if was_best_before else first

    def failed(self, track: Track, evaluation_id: int) -> None:
        self.fire("failure", track, evaluation_id)

    held = failed

    def fire(self, event: str, track: Track, evaluation_id: int, reason: str | None = None, **details: Any) -> None:
        """Calls the job's hook for that event, if it has one. `details` are added to what it is told."""
        if target := getattr(self._planner.job_of(track).config.on, event):
            self._call(target, self.payload(event, evaluation_id, reason) | details)

    def payload(self, event: str, evaluation_id: int, reason: str | None) -> dict[str, Any]:
        """Returns what a hook is told of an evaluation."""
        row = evaluations.by_id(self._db, evaluation_id)
        scores = evaluations.scores(self._db, evaluation_id)
        # JSON has neither NaN nor infinity.
        metrics = {metric_label(*name): value if math.isfinite(value) else None for name, value in scores.items()}
        place = {"run": row.run, "job": row.job, "step": row.step, "checkpoint": row.checkpoint}
        return {"event": event, **place, "metrics": metrics, "reason": reason or row.reason, "evaluation_id": row.id}


class HookRunner:
    """Runs the hooks' commands and posts to their webhooks, in order within each lane."""

    def __init__(
        self, config: Callable[[], Config], post: Callable[[HookFailed], None], is_hurried: Callable[[], bool]
    ) -> None:
        self._config = config
        self._post = post
        self._is_hurried = is_hurried
        self._idle = threading.Condition()
        self._lanes: dict[tuple[str, str], deque] = {}
        self._commands: set[int] = set()
        self._closed = False
        # By webhook: since when it has turned messages away, and until when it has asked us to wait.
        self._refused_since: dict[str, float] = {}
        self._paused_until: dict[str, float] = {}

    def fire(self, target: HookTarget, payload: dict[str, Any]) -> None:
        """Queues a call in its lane, and starts a thread for the lane if it has none. A full lane drops the call."""
        key = payload["job"], payload["event"]
        with self._idle:
            if key not in self._lanes:
                self._lanes[key] = deque()
                threading.Thread(target=self._drain, args=[key], daemon=True).start()
            if len(self._lanes[key]) < _WAITING_PER_LANE:
                self._lanes[key].append((target, payload))
            else:
                self._report_failure(target, payload, f"{_WAITING_PER_LANE} calls are waiting, so this one was dropped")

    def _report_failure(self, target: HookTarget, payload: dict[str, Any], problem: str) -> None:
        """Posts a hook's failure to the daemon, without addresses or secrets."""
        name = target.replace(" ", "") if isinstance(target, str) else target[0]
        message = f"the {payload['event']} hook {name} failed: {problem}"
        self._post(HookFailed(payload["evaluation_id"], hide_in_text(without_addresses(message))))

    def _drain(self, key: tuple[str, str]) -> None:
        """Makes a lane's calls in order, and deletes the lane once it is empty."""
        while True:
            with self._idle:
                if not self._lanes[key]:
                    del self._lanes[key]
                    self._idle.notify_all()
                    return
                target, payload = self._lanes[key].popleft()
            body = json.dumps(payload).encode()
            timeout = self._config().settings.hook_timeout
            if self._closed:
                problem: str | None = "the daemon stopped before its turn"
            elif isinstance(target, str):
                problem = self._post_to_webhook(target, payload, timeout)
            else:
                problem = self._run_command(target, body, timeout)
            if problem:
                self._report_failure(target, payload, problem)

    def _post_to_webhook(self, url: str, payload: dict[str, Any], timeout: float) -> str | None:
        """Posts to a webhook, and returns the problem if that fails.

        A message that is turned away has not been delivered, so it is sent again when the server allows.
        """
        while True:
            pause = self._paused_until.get(url, 0) - time.monotonic()
            if pause > _LONGEST_REFUSAL_SECONDS:
                return f"it has asked for no messages for another {duration(pause)}"
            with self._idle:
                if self._idle.wait_for(lambda: self._closed, pause):
                    return "it turned the message away, and the daemon stopped before the next try"
            undelivered = webhooks.post(url, payload, timeout)
            if undelivered is None or undelivered.try_again_in is None:
                self._refused_since.pop(url, None)
                return undelivered.problem if undelivered else None
            now = time.monotonic()
            refused_for = now - self._refused_since.setdefault(url, now)
            # Where it names no pause, each is as long as all before it.
            pause = max(undelivered.try_again_in or refused_for, _LEAST_PAUSE_SECONDS)
            self._paused_until[url] = now + pause
            if refused_for + pause > _LONGEST_REFUSAL_SECONDS:
                self._refused_since.pop(url, None)
                if not undelivered.try_again_in:
                    self._paused_until.pop(url, None)
                return f"{undelivered.problem}, for longer than {duration(_LONGEST_REFUSAL_SECONDS)}"

    def _await_turned_away(self, patience: float) -> None:
        """Waits for the messages that a webhook has put off. The caller holds the lock.

        The time that a webhook asks us to wait does not count against the patience.
        """
        while self._lanes and self._paused_until:
            left = max(self._paused_until.values()) + patience - time.monotonic()
            if not 0 < left < _LONGEST_REFUSAL_SECONDS + patience or self._is_hurried():
                return
            self._idle.wait(min(left, 0.2))

    def _run_command(self, command: list[str], body: bytes, timeout: float) -> str | None:
        """Runs a command with the body on its standard input, and returns the problem if it fails."""
        config = self._config()
        try:
            config.state.scratch.mkdir(exist_ok=True)
            with tempfile.TemporaryFile(dir=config.state.scratch) as output:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    cwd=config.base,
                    env=os.environ | NO_ACCELERATORS,
                    start_new_session=True,
                )
                self._commands.add(process.pid)
                try:
                    process.communicate(body + b"\n", timeout)
                except subprocess.TimeoutExpired:
                    end_group(process.pid)
                    process.wait()
                    return f"it was ended after {duration(timeout)} (hook_timeout)"
                finally:
                    self._commands.discard(process.pid)
                length = output.seek(0, os.SEEK_END)
                output.seek(max(0, length - _OUTPUT_TAIL_BYTES))
                tail = " ".join(output.read().decode(errors="replace").split())
        except (OSError, ValueError) as error:
            return describe(error)
        if not process.returncode:
            return None
        return f"it {describe_exit(process.returncode)}: {tail}".removesuffix(": ")

    def close(self, patience: float) -> None:
        """Gives the waiting calls `patience` seconds to finish, and then ends the commands that still run."""
        with self._idle:
            self._idle.wait_for(lambda: not self._lanes, patience)
            if patience:  # No patience is left once the daemon has wound down.
                self._await_turned_away(patience)
            self._closed = True
            self._idle.notify_all()
            deadline = time.monotonic() + 0.5
            while self._commands or (self._lanes and time.monotonic() < deadline):
                for pid in list(self._commands):
                    end_group(pid)
                self._idle.wait(0.05)
