"""The fork server. It imports once, forks workers on request, and kills them all when the daemon ends.

It has one thread and has run no op of a framework when it forks, which is what makes forking safe.
"""

import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from orchestrator.backends.registry import registration_of
from orchestrator.core.processes import end_group, prefer_for_oom_kill
from orchestrator.execution.worker import frameworks, serving

_PRELOADED = ("orchestrator.evaluation.kinds.dataset", "orchestrator.evaluation.kinds.episodes")


def _yield_to_training(nice: int) -> None:
    """Lowers this process's claim on the CPU and on memory, which its workers inherit."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, max(nice, os.getpriority(os.PRIO_PROCESS, 0)))
    # With Linux's autogroups, a nice value counts only within its own session.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(nice))
    prefer_for_oom_kill()


def _preload(control: socket.socket, backend: str) -> None:
    """Imports a back end and the usual evaluators. If the daemon ends meanwhile, the process exits at once."""
    done, finish = os.pipe()

    def exit_with_the_daemon() -> None:
        poller = select.poll()
        poller.register(control, select.POLLHUP)
        poller.register(done, select.POLLIN)
        if control.fileno() in dict(poller.poll()):
            os._exit(0)

    guard = threading.Thread(target=exit_with_the_daemon)
    guard.start()
    gc.disable()
    frameworks.keep_others_from(backend)
    postponed = registration_of(backend).postponed
    # A module that is None in `sys.modules` cannot be imported.
    sys.modules.update(dict.fromkeys(postponed))  # type: ignore[arg-type]
    # A worker meets the same error again, and has a way to report it.
    with suppress(Exception):
        for module in (backend, *_PRELOADED):
            importlib.import_module(module)
    for module in postponed:
        del sys.modules[module]
    # Otherwise each worker's collector would touch, and so copy, every page of these modules.
    gc.freeze()
    gc.enable()
    os.write(finish, b".")
    guard.join()
    os.close(done)
    os.close(finish)


def _become_worker(channel: int, output: int, inherited: list[int]) -> NoReturn:
    """Turns a forked child into a worker with its own process group, and without the server's descriptors."""
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (output, *inherited):
            os.close(descriptor)
        os.set_inheritable(channel, False)
        serving.serve(channel)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _tell(lifeline: int, number: int) -> None:
    """Sends the daemon a worker's pid or exit status, if it still listens."""
    with suppress(OSError):
        os.write(lifeline, b"%d\n" % number)


def _reap(lifelines: dict[int, int], options: int) -> None:
    """Collects the workers that have ended, kills what is left of their groups, and reports their exit statuses."""
    for pid in list(lifelines):
        ended, status = os.waitpid(pid, options)
        if ended:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            _tell(lifelines[pid], os.waitstatus_to_exitcode(status))
            os.close(lifelines.pop(pid))


def serve(descriptor: int, nice: int, backend: str | None) -> NoReturn:
    """Forks a worker for each request on the control socket, until the daemon closes it."""
    control = socket.socket(fileno=descriptor)
    _yield_to_training(nice)
    if backend:
        _preload(control, backend)
    # The end of a worker wakes the loop through this pipe.
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # Each worker's pid maps to the pipe on which the daemon hears of it.
    lifelines: dict[int, int] = {}
    poller = select.poll()
    for source in (descriptor, woken):
        poller.register(source, select.POLLIN)
    while True:
        ready = dict(poller.poll())
        if woken in ready:
            os.read(woken, 1024)
            _reap(lifelines, os.WNOHANG)
        if descriptor in ready:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 3)
            if not descriptors:
                break
            channel, output, lifeline = descriptors
            pid = os.fork()
            if pid == 0:
                _become_worker(channel, output, [control.detach(), woken, wake, lifeline, *lifelines.values()])
            with suppress(OSError):
                os.setpgid(pid, pid)
            os.close(channel)
            os.close(output)
            lifelines[pid] = lifeline
            _tell(lifeline, pid)
    for pid in lifelines:
        end_group(pid)
    _reap(lifelines, 0)
    os._exit(0)
