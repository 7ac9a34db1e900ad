"""The daemon's side of a fork server, and of the workers that it forks.

The server imports a back end once and runs no op, so a fork of it is a ready worker in milliseconds.
For each worker it gets three descriptors: the channel, the pipe for its output, and a pipe on which
the server writes the worker's pid and, later, its exit status.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from orchestrator.core.files.drafts import discard
from orchestrator.core.processes import end_group, temporary_folder, worker_environment
from orchestrator.protocol.messages import WorkerStart

_EXIT_SECONDS = 5.0


@dataclass(eq=False)
class Worker:
    """The daemon's handle on one worker process."""

    channel: Connection
    # The pipe that carries what the worker prints.
    output: int
    # The pipe on which the server reports on the worker.
    lifeline: int
    # What has come over the lifeline: the pid, and then the exit status.
    _told: list[int] = field(default_factory=list)
    _process: psutil.Process | None = None
    # The server has closed the lifeline, so nothing more will come over it.
    orphaned: bool = False
    # How many evaluations it has run.
    served: int = 0
    # The most memory that it held after any of its first evaluations.
    settled_rss_mb: float = 0.0
    idle_since: float = 0.0
    scratch: Path | None = None
    start: WorkerStart | None = None

    @property
    def pid(self) -> int | None:
        return self._told[0] if self._told else None

    @property
    def exit_status(self) -> int | None:
        return self._told[1] if len(self._told) > 1 else None

    def listen(self, timeout: float = 0) -> None:
        """Reads what the server has said of this worker, waiting up to `timeout` for it."""
        if not self.orphaned and wait([self.lifeline], timeout):
            news = os.read(self.lifeline, 64)
            self._told += map(int, news.split())
            self.orphaned = not news
            if self._process is None and self.pid:
                with suppress(psutil.Error):
                    self._process = psutil.Process(self.pid)

    def await_exit(self, timeout: float = _EXIT_SECONDS) -> None:
        """Waits up to `timeout` for the exit status of a worker that has started."""
        if self.pid is not None and self.exit_status is None:
            self.listen(timeout)

    def end(self) -> None:
        """Kills the worker with its descendants, closes its pipes and deletes its temporary folder."""
        self.listen()
        # Its pid may be someone else's by now, though never while its group has members.
        is_ours = self._process is not None and (self._process.is_running() or not psutil.pid_exists(self._process.pid))
        if self.pid is not None and self.exit_status is None and is_ours:
            end_group(self.pid)
        self.channel.close()
        self.await_exit()
        os.close(self.output)
        os.close(self.lifeline)
        if self.scratch and self.pid:
            discard(temporary_folder(self.scratch, self.pid))


class ForkServer:
    """The daemon's handle on one fork server, which it starts. `worker/forking.py` is the server's side."""

    def __init__(self, threads: int, nice: int, backend: str | None) -> None:
        self._control, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), str(nice), backend or ""]
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the current directory, and any `keras.py` in it, off the import path.
                [sys.executable, "-P", "-m", "orchestrator.execution.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=worker_environment(threads),
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for the daemon, which ends its workers in good order.
                start_new_session=True,
            )

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def spawn(self) -> Worker:
        """Asks for a new worker, and returns at once. It gets its pid when the server has finished its imports."""
        ours, theirs = socket.socketpair()
        output, their_output = os.pipe()
        lifeline, their_lifeline = os.pipe()
        os.set_blocking(output, False)
        # If the server has died, the worker is seen to have died too.
        with theirs, suppress(OSError):
            socket.send_fds(self._control, [b"w"], [theirs.fileno(), their_output, their_lifeline])
        os.close(their_output)
        os.close(their_lifeline)
        return Worker(Connection(ours.detach()), output, lifeline)

    def close(self) -> None:
        """Has the server end its workers and exit, and kills it if that takes too long."""
        self._control.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            end_group(self._process.pid)
            self._process.wait()
