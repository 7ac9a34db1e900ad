"""A worker's life: set one job up, then evaluate what the daemon sends until the channel closes."""

import os
import select
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from multiprocessing.connection import Connection

from orchestrator.errors import EvaluationError, JobError, OrchestratorError, describe
from orchestrator.evaluators import Evaluator, create_evaluator
from orchestrator.formatting import printable
from orchestrator.job import Attempt, seed_everything
from orchestrator.processes import end_group, hide_gpus
from orchestrator.protocol import Answer, Failure, Fault, Ready, Result, Task
from orchestrator.usercode import located

_REASON_CHARACTERS = 2000
# Longer, and the sockets that `multiprocessing` makes there would pass the limit on their names.
_LONGEST_TEMPORARY_PATH = 70


def _end_with_the_daemon(descriptor: int) -> None:
    """The fork server does the same, for a worker that is too stuck to run this thread."""
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    end_group(os.getpid())


def _settle_in(task: Task) -> None:
    hide_gpus()
    sys.dont_write_bytecode = True
    sys.argv = [task.job_name]
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    os.chdir(task.base)
    # A killed worker cannot clean up, so its temporary files go where the daemon does.
    if task.job.loads_models or len(str(task.scratch)) < _LONGEST_TEMPORARY_PATH:
        tempfile.tempdir = str(task.scratch)
    seed_everything(task.job.seed)


def _failure(error: BaseException, task: Task, *, in_setup: bool) -> Failure:
    is_expected = isinstance(error, OrchestratorError)
    if not is_expected or error.__cause__:
        traceback.print_exception(error.__cause__ if is_expected else error)
    if in_setup or isinstance(error, JobError | ImportError):
        fault = Fault.JOB
    elif isinstance(error, EvaluationError):
        fault = Fault.CHECKPOINT
    else:
        # What TensorFlow raises about a model and its data, it would raise again.
        fault = (
            Fault.CRASH if not task.job.loads_models or isinstance(error, OSError | MemoryError) else Fault.CHECKPOINT
        )
    return Failure(fault, printable(describe(error) if is_expected else located(error))[:_REASON_CHARACTERS])


class Server:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._evaluator: Evaluator | None = None

    def _score(self, attempt: Attempt) -> Result | Failure:
        task = attempt.task
        try:
            if self._evaluator is None:
                with attempt.phase("data"):
                    _settle_in(task)
                    self._evaluator = create_evaluator(task.job, task.base)
            self._send(Ready())
            if task.setup_only:
                return attempt.result
            seed_everything(task.seed)
            with attempt.phase("evaluate"):
                self._evaluator(attempt)
            with attempt.phase("save"):
                attempt.list_artifacts()
        except (Exception, SystemExit) as error:
            return _failure(error, task, in_setup=self._evaluator is None)
        return attempt.result

    def handle(self, task: Task) -> None:
        attempt = Attempt(task, self._send)
        outcome = self._score(attempt) if not (changed := task.version.changed_file()) else None
        # A score must not be filed under a version whose files it did not see.
        if outcome is None or (changed := task.version.changed_file()):
            outcome = Failure(Fault.STALE, printable(f"{changed} keeps changing, and the job's scores depend on it"))
        if isinstance(outcome, Result) and attempt.wants_diagnostics and not task.trial:
            self._answer(Answer(deepcopy(outcome), attempt.usage(), final=False))
            with attempt.phase("diagnostics"):
                from orchestrator.diagnostics import diagnose

                diagnose(attempt)
        attempt.close()
        self._answer(Answer(outcome, attempt.usage()))

    def _answer(self, answer: Answer) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        self._send(answer)


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_the_daemon, args=[descriptor], daemon=True).start()
    channel, sending = Connection(descriptor), threading.Lock()

    def send(message: object) -> None:
        with sending:
            channel.send(message)

    server = Server(send)
    with suppress(EOFError, ConnectionError):
        while True:
            server.handle(channel.recv())
    end_group(os.getpid())
