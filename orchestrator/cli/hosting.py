"""Runs a daemon in this process or in the background, with signals, and with the board or plain lines."""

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
from orchestrator.daemon.service import Daemon, Mode
from orchestrator.statedir import controls
from orchestrator.store.connection.lock import DaemonLock, daemon_state


def screen_for(state: StateDir, quit_label: str = "quit") -> Screen:
    def ask(action: str, job: str) -> None:
        try:
            screen.tell(controls.request(state, action, job))
        except OrchestratorError as error:
            screen.tell(str(error))

    screen = Screen(state, lambda *words: threading.Thread(target=ask, args=words, daemon=True).start(), quit_label)
    return screen


def on_signals(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under `nohup`, a closed terminal is no reason to stop.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: action())


def host(
    config: Config,
    mode: Mode,
    *,
    with_board: bool,
    detached: bool = False,
    on_ready: Callable[[Daemon], None] = lambda _: None,
) -> list[str]:
    ended = threading.Event()

    def show_board() -> None:
        with suppress(OSError):  # The terminal has gone.
            show(screen_for(config.state, "stop daemon"), ended.is_set)
            daemon.stop()

    def ready() -> None:
        if with_board:
            board.start()
        else:
            journal.say(
                f"started  {counted(len(config.jobs), 'job')}, pid {os.getpid()}, results in {config.state.results}"
            )
        on_ready(daemon)

    board = threading.Thread(target=show_board, daemon=True)
    with closing(EventPrinter(config.state.log if detached else None)) as journal:
        daemon = Daemon(config, mode, lambda message: None if board.is_alive() else journal.say(message))
        on_signals(daemon.stop)
        try:
            return daemon.run(ready)
        finally:
            ended.set()
            if board.is_alive():
                board.join()


def detach(config: Config, arguments: list[str]) -> int:
    """Returns the daemon's pid once it is up, or raises its error."""
    state = config.state
    with DaemonLock(state, announce=False):
        pass
    places = ["--config", str(config.path), "--state-dir", str(state.root)]
    with state.log.open("ab") as log:
        start = log.tell()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator", "start", "--as-detached", *places, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while process.poll() is None:
        if (found := daemon_state(state)).ready and found.pid == process.pid:
            return process.pid
        time.sleep(0.03)
    if process.returncode == 0:
        return process.pid
    said = state.log.read_bytes()[start:].decode(errors="replace").strip().replace("error: ", "")
    raise (UsageError if process.returncode == UsageError.exit_status else OrchestratorError)(
        said or "the daemon ended at once"
    )
