"""A real Dask scheduler and workers, on loopback, with dashboards off."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.project import wait_for

DASK = Path(sys.executable).with_name("dask")
QUIET = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Cluster:
    def __init__(self, project, tls=()):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._project, self._tls = project, tls
        self.address = f"{'tls' if tls else 'tcp'}://127.0.0.1:{self._port}"
        self.settings = f'executor = "dask"\nscheduler = "{self.address}"'

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
            return True

    def scheduler(self):
        process = self._project.spawn(DASK, "scheduler", "--port", self._port, *QUIET, *self._tls, log="dask.log")
        wait_for(self._is_listening)
        return process

    def worker(self, *environment, threads=1):
        options = ("--nthreads", threads, "--no-nanny", "--local-directory", self._project.root / "dask")
        return self._project.spawn(
            "env", *environment, DASK, "worker", self.address, *options, *QUIET, *self._tls, log="dask.log"
        )
