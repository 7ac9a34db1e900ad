"""Imports once, then forks workers on request. When the daemon goes, it takes them all with it.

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
from orchestrator.core.processes import end_group, go_first_when_memory_runs_out
from orchestrator.execution.worker import frameworks, serving

_PRELOADED = ("orchestrator.evaluation.kinds.dataset", "orchestrator.evaluation.kinds.episodes")


def _yield_to_training(nice: int) -> None:
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, max(nice, os.getpriority(os.PRIO_PROCESS, 0)))
    # With Linux's autogroups, a nice value counts only within its own session.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(nice))
    go_first_when_memory_runs_out()


def _preload(control: socket.socket, backend: str) -> None:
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
    with suppress(OSError):
        os.write(lifeline, b"%d\n" % number)


def _reap(lifelines: dict[int, int], options: int) -> None:
    for pid in list(lifelines):
        ended, status = os.waitpid(pid, options)
        if ended:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            _tell(lifelines[pid], os.waitstatus_to_exitcode(status))
            os.close(lifelines.pop(pid))


def serve(descriptor: int, nice: int, backend: str | None) -> NoReturn:
    control = socket.socket(fileno=descriptor)
    _yield_to_training(nice)
    if backend:
        _preload(control, backend)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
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
            if not (descriptors := socket.recv_fds(control, 1, 3)[1]):
                break
            channel, output, lifeline = descriptors
            if (pid := os.fork()) == 0:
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
