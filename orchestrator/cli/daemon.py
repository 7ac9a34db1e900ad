"""Runs and watches the daemon: `start`, `stop`, `board` and `demo`."""

import os
import shlex
import signal
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import CONFIG, ConfigFile, StateOverride
from orchestrator.cli.output import say
from orchestrator.cli.results import print_errors, print_leaderboard, read_leaderboards
from orchestrator.cli.status import print_alerts, print_status
from orchestrator.config.document import locate_state
from orchestrator.config.units import parse_duration
from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.core.files.outputs import free_name
from orchestrator.core.paths import DEFAULT_STATE_DIR, StateDir, absolute
from orchestrator.store.connection.lock import daemon_state
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import evaluations
from orchestrator.store.read.suggested_queries import DEMO_QUERY

_STOP_SECONDS = 60.0
_DEMO_IDLE_SECONDS = 2.5
_DEMO_ROWS = 5


def start(
    once: Annotated[
        bool, typer.Option("--once", help="Evaluate what is there, then exit; with 1 if any of it stands failed.")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background, and return once the daemon is up.")
    ] = False,
    no_board: Annotated[
        bool, typer.Option("--no-board", help="Print a line for each event, even on a terminal.")
    ] = False,
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="D", help="Exit after this long with nothing to do, as in 30m.")
    ] = None,
    as_detached: Annotated[bool, typer.Option("--as-detached", hidden=True)] = False,
    watching_since: Annotated[float | None, typer.Option(hidden=True)] = None,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Run the daemon."""
    from orchestrator.config.loading import load_config

    began = watching_since or time.time()
    try:
        idle_seconds = None if idle_timeout is None else parse_duration(idle_timeout)
    except ValueError as error:
        raise UsageError(f"--idle-timeout: {error}") from None
    loaded = load_config(config, state_dir)

    from orchestrator.board.terminal import can_show_board
    from orchestrator.cli import hosting
    from orchestrator.daemon.service import ExitMode

    def run_in_background() -> None:
        arguments = ["--watching-since", str(began)]
        if once:
            arguments.append("--once")
        if idle_timeout:
            arguments += ["--idle-timeout", idle_timeout]
        pid = hosting.start_detached(loaded, arguments)
        say(f"the daemon is up (pid {pid}), and logs to {loaded.state.log}; see `orchestrator board`")

    if detach:
        run_in_background()
        return
    with_board = not no_board and can_show_board()
    problems = hosting.run_daemon(
        loaded,
        ExitMode(once, idle_seconds),
        with_board=with_board,
        watching_since=began,
        detached=as_detached,
        run_on=run_in_background,
    )
    if with_board:
        print_status(loaded.state, config)
    if problems:
        raise OrchestratorError("\n".join(problems))


def stop(config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """End the daemon cleanly."""
    import psutil

    state = locate_state(config, state_dir)
    daemon = daemon_state(state)
    if not daemon.running or daemon.pid is None:
        say(f"no daemon is running on {state.root}")
        return
    if not daemon.is_local:
        raise OrchestratorError(f"the daemon runs on {daemon.host} (pid {daemon.pid}); run `orchestrator stop` there")
    with suppress(ProcessLookupError):
        os.kill(daemon.pid, signal.SIGTERM)

    def is_alive(pid: int) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + _STOP_SECONDS
    while is_alive(daemon.pid):
        if time.monotonic() > deadline:
            raise OrchestratorError(f"the daemon (pid {daemon.pid}) is still stopping; `kill -9 {daemon.pid}` is safe")
        time.sleep(0.03)
    say("stopped")


def board(config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Show the live board. Quitting it leaves the daemon alone."""
    from orchestrator.board.terminal import can_show_board, show
    from orchestrator.cli import hosting

    state = locate_state(config, state_dir)
    if not daemon_state(state).running:
        # This raises if there are no results to show.
        with open_database(state):
            pass
    screen = hosting.screen_for(state)
    if not can_show_board():
        without_footer = screen.frame(120, 40)[:-1]
        print("\n".join(line.plain.rstrip() for line in without_footer).rstrip())
        return
    ended = threading.Event()
    hosting.on_stop_signals(ended.set)
    show(screen, ended.is_set)


def demo(config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Train two small models, and evaluate them as they train."""
    from orchestrator.board.terminal import can_show_board
    from orchestrator.cli import hosting
    from orchestrator.config.loading import load_config
    from orchestrator.daemon.service import Daemon, ExitMode
    from orchestrator.reports.page import write_report
    from orchestrator.tools.demo import Trainers, claim_state_dir, temporary_project

    root = absolute(state_dir or config.parent / DEFAULT_STATE_DIR / "demo")
    if daemon_state(StateDir(root, root)).running:
        raise OrchestratorError(f"a daemon is already running on {root}; pass another --state-dir")
    claim_state_dir(root)
    say("Training five digit classifiers and a CartPole agent, and scoring each checkpoint. It takes about a minute.")
    with temporary_project() as path, closing(Trainers(path.parent)) as trainers:

        def train(daemon: Daemon) -> None:
            trainers.start()
            threading.Thread(target=end_after_training, args=[daemon], daemon=True).start()

        def end_after_training(daemon: Daemon) -> None:
            trainers.wait()
            daemon.stop_when_idle(_DEMO_IDLE_SECONDS)

        loaded = load_config(path, root)
        hosting.run_daemon(loaded, ExitMode(), with_board=can_show_board(), watching_since=time.time(), on_ready=train)
        problems = list(trainers.problems)
    with open_database(loaded.state) as db:
        problems += evaluations.reasons(db)
    if problems:
        raise OrchestratorError(f"the demo did not go through: {problems[0]}")
    print()
    print_alerts(loaded.state)
    for name, standings in read_leaderboards(loaded.state, None).items():
        print()
        print_leaderboard(name, standings)
    print()
    print_errors(loaded.state, "best", "digits", None, _DEMO_ROWS)
    report = free_name(root / "report.html", "html")
    write_report(loaded.state, report)
    quoted_root = _quote_path(root)
    print(f"\nThe report, with pictures of the worst digits:\n  {_quote_path(report)}")
    print(f'Try a query:\n  orchestrator query --state-dir {quoted_root} "{DEMO_QUERY}"')
    print(f"Or look around:\n  orchestrator board --state-dir {quoted_root}")


def _quote_path(path: Path) -> str:
    """Returns a path as one would type it in a shell: relative if it lies under the current directory."""
    text = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    return shlex.quote(text)
