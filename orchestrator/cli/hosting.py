"""Hosts the daemon for `start` and `demo`: in this process or in the background, with the board or with plain lines."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from orchestrator.board.screen import Screen
from orchestrator.board.terminal import show
from orchestrator.cli.event_lines import EventPrinter
from orchestrator.config.schema import Config
from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.core.formatting import counted
from orchestrator.core.paths import StateDir
from orchestrator.daemon.service import Daemon, ExitMode
from orchestrator.statedir import controls
from orchestrator.store.connection.lock import DaemonLock, daemon_state


def screen_for(state: StateDir, quit_label: str = "quit", *, may_leave_daemon: bool = False) -> Screen:
    """Returns a board whose keys pause, resume and retry jobs. Requests run on threads, so the board never waits."""

    def request(action: str, job: str) -> None:
        try:
            screen.tell(controls.request(state, action, job))
        except OrchestratorError as error:
            screen.tell(str(error))

    def request_in_background(action: str, job: str) -> None:
        threading.Thread(target=request, args=(action, job), daemon=True).start()

    screen = Screen(state, request_in_background, quit_label, may_leave_daemon=may_leave_daemon)
    return screen


def on_stop_signals(action: Callable[[], None]) -> None:
    """Arranges for `action` to be called on SIGINT, SIGTERM and SIGHUP."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under `nohup`, a closed terminal is no reason to stop.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: action())


def run_daemon(
    config: Config,
    mode: ExitMode,
    *,
    with_board: bool,
    watching_since: float,
    detached: bool = False,
    on_ready: Callable[[Daemon], None] = lambda _: None,
    run_on: Callable[[], None] | None = None,
) -> list[str]:
    """Runs a daemon in this process until it stops, and returns the problems that it reports.

    With `run_on`, quitting the board asks whether to leave the daemon running. If so, `run_on` starts its successor.
    """
    ended = threading.Event()
    screen = screen_for(config.state, "quit" if run_on else "stop daemon", may_leave_daemon=bool(run_on))

    def show_board() -> None:
        with suppress(OSError):  # The terminal was closed.
            show(screen, ended.is_set)
            daemon.stop()

    def ready() -> None:
        if with_board:
            board.start()
        else:
            printer.say(
                f"started  {counted(len(config.jobs), 'job')}, pid {os.getpid()}, results in {config.state.results}"
            )
        on_ready(daemon)

    def print_event(message: str) -> None:
        if not board.is_alive():
            printer.say(message)

    board = threading.Thread(target=show_board, daemon=True)
    with closing(EventPrinter(config.state.log if detached else None)) as printer:
        daemon = Daemon(config, mode, print_event, watching_since)
        on_stop_signals(daemon.stop)
        try:
            problems = daemon.run(ready)
        finally:
            ended.set()
            if board.is_alive():
                board.join()
    if run_on and screen.leaves_daemon_running:
        run_on()
        return []
    return problems


def start_detached(config: Config, arguments: list[str]) -> int:
    """Starts a daemon in the background, and returns its pid once it is up. Raises its error if it fails to start."""
    state = config.state
    # This raises if another daemon holds the lock.
    with DaemonLock(state, announce=False):
        pass
    places = ["--config", str(config.path), "--state-dir", str(state.root)]
    with state.log.open("ab") as log:
        log_start = log.tell()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator", "start", "--as-detached", *places, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while process.poll() is None:
        daemon = daemon_state(state)
        if daemon.ready and daemon.pid == process.pid:
            return process.pid
        time.sleep(0.03)
    if process.returncode == 0:
        return process.pid
    output = state.log.read_bytes()[log_start:].decode(errors="replace")
    message = output.strip().replace("error: ", "") or "the daemon ended at once"
    if process.returncode == UsageError.exit_status:
        raise UsageError(message)
    raise OrchestratorError(message)
