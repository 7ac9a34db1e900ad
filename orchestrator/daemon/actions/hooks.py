"""Runs hooks off the daemon's thread. Each job and event has a lane, so a slow one delays only itself."""

import json
import math
import os
import subprocess
import tempfile
import threading
import time
from base64 import b64encode
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from orchestrator.config.schema import Config
from orchestrator.core.errors import describe
from orchestrator.core.formatting import duration, metric_label, without_addresses
from orchestrator.core.processes import NO_GPU, describe_exit, end_group
from orchestrator.core.secrets import hide_in_text
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.actions.chat import body_for
from orchestrator.daemon.planner import Planner
from orchestrator.daemon.planning import Track
from orchestrator.store import evaluations, rankings
from orchestrator.store.database import Database

_WAITING_PER_LANE = 1000
_OUTPUT_TAIL_BYTES = 300
# Discord turns away Python's own agent.
_HEADERS = {"Content-Type": "application/json", "User-Agent": "checkpoint-orchestrator"}


# A webhook's URL, or a command.
HookTarget = str | list[str]


@dataclass(frozen=True)
class HookFailed:
    evaluation_id: int
    message: str


class HookCalls(Action):
    """Decides which hook fires, and with what."""

    def __init__(self, db: Database, planner: Planner, call: Callable[[HookTarget, dict[str, Any]], None]) -> None:
        self._db, self._planner, self._call = db, planner, call

    def scored(self, event: Scored) -> None:
        self.fire("result", event.track, event.evaluation_id)
        if (best := self._new_best(event)) is not None:
            self.fire("best", event.track, best)

    def _new_best(self, event: Scored) -> int | None:
        """A new version passes the old firsts again as it catches up. Only ending on another one is news."""
        db, track = self._db, event.track
        if not self._planner.job_of(track).config.on.best or event.is_repeat:
            return None
        if not rankings.is_known_to_earlier_versions(db, event.evaluation_id):
            return event.evaluation_id if event.is_new_best else None
        still_open = (*track.queue, *self._planner.running_in(track))
        if any(rankings.is_known_to_earlier_versions(db, pending.id) for pending in still_open):
            return None
        first = rankings.first_of(db, track.id)
        is_old = first is not None and rankings.is_known_to_earlier_versions(db, first)
        return (
            first if first and is_old and not rankings.is_known_to_earlier_versions(db, first, as_best=True) else None
        )

    def failed(self, track: Track, evaluation_id: int) -> None:
        self.fire("failure", track, evaluation_id)

    held = failed

    def fire(self, event: str, track: Track, evaluation_id: int, reason: str | None = None) -> None:
        if target := getattr(self._planner.job_of(track).config.on, event):
            self._call(target, self.payload(event, evaluation_id, reason))

    def payload(self, event: str, evaluation_id: int, reason: str | None) -> dict[str, Any]:
        row, scores = evaluations.by_id(self._db, evaluation_id), evaluations.scores(self._db, evaluation_id)
        # JSON has neither NaN nor infinity.
        metrics = {metric_label(*name): value if math.isfinite(value) else None for name, value in scores.items()}
        place = {"run": row.run, "job": row.job, "step": row.step, "checkpoint": row.checkpoint}
        return {"event": event, **place, "metrics": metrics, "reason": reason or row.reason, "evaluation_id": row.id}


def _with_password_as_header(url: str) -> tuple[str, dict[str, str]]:
    parts = urlsplit(url)
    if parts.username is None:
        return url, {}
    credentials = b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}")).decode()
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), {"Authorization": f"Basic {credentials}"}


def _post(url: str, payload: dict[str, Any], timeout: float) -> str | None:
    import urllib.request
    from http.client import InvalidURL

    class NoRedirects(urllib.request.HTTPRedirectHandler):
        """A redirect would turn the POST into a GET, and lose the event without a word."""

        def redirect_request(self, *_: Any) -> None:
            return None

    problems: list[str | None] = []

    def send() -> None:
        try:
            address, headers = _with_password_as_header(url)
            request = urllib.request.Request(address, body_for(url, payload), _HEADERS | headers)
            urllib.request.build_opener(NoRedirects).open(request, timeout=timeout).close()
            problems.append(None)
        except (ValueError, InvalidURL):  # Their texts quote the address.
            problems.append("its address is malformed; write characters such as spaces as %20")
        except Exception as error:
            problems.append(describe(error))

    # A socket's timeout starts afresh with each byte, so only a thread bounds the whole.
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(timeout)
    return problems[0] if problems else f"no answer within {duration(timeout)}"


class HookRunner:
    def __init__(self, config: Callable[[], Config], post: Callable[[HookFailed], None]) -> None:
        self._config, self._post = config, post
        self._idle = threading.Condition()
        self._lanes: dict[tuple[str, str], deque] = {}
        self._commands: set[int] = set()
        self._closed = False

    def fire(self, target: HookTarget, payload: dict[str, Any]) -> None:
        key = payload["job"], payload["event"]
        with self._idle:
            if key not in self._lanes:
                self._lanes[key] = deque()
                threading.Thread(target=self._drain, args=[key], daemon=True).start()
            if len(self._lanes[key]) < _WAITING_PER_LANE:
                self._lanes[key].append((target, payload))
            else:
                self._report(target, payload, f"{_WAITING_PER_LANE} calls are waiting, so this one was dropped")

    def _report(self, target: HookTarget, payload: dict[str, Any], problem: str) -> None:
        name = target.replace(" ", "") if isinstance(target, str) else target[0]
        message = f"the {payload['event']} hook {name} failed: {problem}"
        self._post(HookFailed(payload["evaluation_id"], hide_in_text(without_addresses(message))))

    def _drain(self, key: tuple[str, str]) -> None:
        while True:
            with self._idle:
                if not self._lanes[key]:
                    del self._lanes[key]
                    self._idle.notify_all()
                    return
                target, payload = self._lanes[key].popleft()
            body, timeout = json.dumps(payload).encode(), self._config().settings.hook_timeout
            if self._closed:
                problem: str | None = "the daemon stopped before its turn"
            else:
                problem = (
                    _post(target, payload, timeout) if isinstance(target, str) else self._run(target, body, timeout)
                )
            if problem:
                self._report(target, payload, problem)

    def _run(self, command: list[str], body: bytes, timeout: float) -> str | None:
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
                    env=os.environ | NO_GPU,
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
                output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
                tail = " ".join(output.read().decode(errors="replace").split())
        except (OSError, ValueError) as error:
            return describe(error)
        return f"it {describe_exit(process.returncode)}: {tail}".removesuffix(": ") if process.returncode else None

    def close(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        with self._idle:
            self._idle.wait_for(lambda: not self._lanes, patience)
            self._closed = True
            while self._commands or (self._lanes and time.monotonic() < deadline + 0.5):
                for pid in list(self._commands):
                    end_group(pid)
                self._idle.wait(0.05)
