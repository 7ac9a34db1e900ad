"""Runs a command of the product in the test's own process, since starting Python takes longer than most commands do.

The daemon, its files and its workers are the real ones. Only the fork servers outlive a command, and serve the next.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

from orchestrator import cli
from orchestrator.checkpoints.sources import stores
from orchestrator.execution import pool
from orchestrator.execution.fork_server import ForkServer

# These import a framework, follow a terminal, or leave a process behind.
NEED_A_PROCESS = {"init", "inspect", "graph", "demo", "board", "--detach", "--follow", "-f"}
# A test that sets any other variable wants to see what a new process makes of it.
HARMLESS_VARIABLES = {"TEST_PROJECT", "PYTEST_CURRENT_TEST", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"}
_servers = {}


class SharedServer(ForkServer):
    def close(self):
        """It ends with the test's process."""


def shared_server(*arguments):
    key = (*arguments, os.environ.get("HF_HUB_OFFLINE"))
    if key not in _servers or _servers[key].exit_status is not None:
        with patch.dict(os.environ, TEST_PROJECT=""):
            _servers[key] = SharedServer(*arguments)
    return _servers[key]


def can_run_here(arguments, environment):
    changed = {name for name, value in environment.items() if os.environ.get(name) != value}
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and changed <= HARMLESS_VARIABLES and NEED_A_PROCESS.isdisjoint(arguments)


def run_here(arguments, folder, environment):
    with ExitStack() as stack:
        streams = [stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(2)]
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(stores.giving_up.clear)
        stack.enter_context(chdir(folder))
        stack.enter_context(patch.dict(os.environ, environment))
        stack.enter_context(patch.object(sys, "argv", ["orchestrator", *arguments]))
        stack.enter_context(patch.object(pool, "ForkServer", shared_server))
        status = 0
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            try:
                cli.main()
            except SystemExit as ending:
                status = ending.code or 0
        for stream in streams:
            stream.seek(0)
        return subprocess.CompletedProcess(arguments, status, *(stream.read() for stream in streams))
