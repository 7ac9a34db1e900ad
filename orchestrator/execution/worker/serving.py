"""A worker's life: set one job up, then evaluate what the daemon sends until the channel closes."""

import json
import os
import re
import select
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection

from orchestrator.backends.model import Model
from orchestrator.backends.registry import backend_for, backend_of, load_backend, registration_of
from orchestrator.backends.shared import onednn
from orchestrator.backends.shared.activations import require_named_activations
from orchestrator.backends.shared.differences import DoesNotFit
from orchestrator.backends.shared.probe import Probe
from orchestrator.checkpoints import bucket_data
from orchestrator.checkpoints.copies.space import room_for_one_copy
from orchestrator.checkpoints.run_settings import restore_secrets
from orchestrator.core.errors import EXCLUDE_ADVICE, EvaluationError, JobError, OrchestratorError, describe
from orchestrator.core.formatting import printable, size
from orchestrator.core.paths import absolute
from orchestrator.core.processes import end_group, hide_accelerators, temporary_folder
from orchestrator.core.secrets import hide_in_text
from orchestrator.core.usercode import import_module, load_callable, located, module_of
from orchestrator.evaluation.data.source import DOWNLOADED
from orchestrator.evaluation.kinds import Evaluator, create_evaluator
from orchestrator.execution.worker import frameworks
from orchestrator.execution.worker.confining import files_up_to, with_private_copy
from orchestrator.protocol.hyperparameters import Hyperparameters, parameter_for_them, require_same_choices
from orchestrator.protocol.messages import Failure, Fault, Ready, Request, Result, WorkerReply
from orchestrator.runtime.attempt import Attempt, seed_everything

# How much a framework logs changes no score, and the job's own key says what Keras runs on.
_FRAMEWORK_SETTING = re.compile(r"(TF|KERAS|XLA|JAX)_(?!CPP_|BACKEND$)")
_REASON_CHARACTERS = 2000
# Longer, and the sockets that `multiprocessing` makes there would pass the limit on their names.
_LONGEST_TEMPORARY_PATH = 70


def _end_with_the_daemon(descriptor: int) -> None:
    """The fork server does the same, for a worker that is too stuck to run this thread."""
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    end_group(os.getpid())


def _settle_in(request: Request) -> None:
    hide_accelerators()
    frameworks.isolate(request)
    if request.start.plain_kernels:
        os.environ[onednn.SWITCH] = "0"
    sys.dont_write_bytecode = True
    sys.argv = [request.job_name]
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    os.chdir(request.base)
    # A killed worker cannot clean up, so its temporary files go where the daemon does.
    folder = temporary_folder(request.scratch, os.getpid())
    has_no_processes = request.job.loads_models and not registration_of(backend_of(request)).starts_processes
    if has_no_processes or len(str(folder)) < _LONGEST_TEMPORARY_PATH:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.tempdir = str(folder)
    seed_everything(request.job.seed)


def _download_data(request: Request) -> str | None:
    """Returns a source that is not as the job's version has it."""
    downloads = [bucket_data.Download(url) for url in dict.fromkeys(bucket_data.urls_of(request.job))]
    for download in downloads:
        if request.version.listings and download.listing != request.version.listings[download.url]:
            return download.url
    folder = temporary_folder(request.scratch, os.getpid())
    needed = bucket_data.bytes_in({download.url: download.listing for download in downloads})
    if needed and needed > (room_for_one_copy(folder) if request.room_for_data is None else request.room_for_data):
        raise JobError(
            f"there is no room for its data ({size(needed)}) in {request.scratch.parent} beside what must stay free "
            "for trainers (min_free); free some space, or copy the data to another disk and name it there"
        )
    for download in downloads:
        DOWNLOADED[download.url] = download.into(folder)
    return None


def _with_secrets(request: Request) -> Request:
    """The database has none, so a builder gets them from the run's own file."""
    directory, checkpoint = absolute(request.run, request.base), request.checkpoint
    found = restore_secrets(checkpoint.hyperparameters, directory, request.job.hyperparameters)
    return replace(request, checkpoint=replace(checkpoint, hyperparameters=found))


def _framework_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _FRAMEWORK_SETTING.match(name)}


def _import_users_code(request: Request) -> bool:
    """Before the back end, where that is still possible. Returns False if it should have been, and was not."""
    was_imported, before = backend_of(request) in sys.modules, _framework_settings()
    keras_backend = frameworks.keras_backend_in_use()
    # Creating the evaluator meets the same error again, and reports it.
    with suppress(JobError):
        for name in request.job.code if request.job.loads_models else ():
            import_module(module_of(name), request.base)
    in_use = frameworks.keras_backend_in_use()
    if "keras" in sys.modules and in_use != keras_backend:
        raise JobError(f"the job's code has Keras run on {in_use}; set keras_backend = {json.dumps(in_use)}")
    return not was_imported or _framework_settings() == before


def _failure(error: BaseException, request: Request, *, in_setup: bool) -> Failure:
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
            Fault.CRASH
            if not request.job.loads_models or isinstance(error, OSError | MemoryError)
            else Fault.CHECKPOINT
        )
    reason = hide_in_text(printable(describe(error) if is_expected else located(error))[:_REASON_CHARACTERS])
    if isinstance(error, DoesNotFit):
        return Failure(fault, reason + EXCLUDE_ADVICE)
    if is_expected and not error.__cause__:
        return Failure(fault, reason, is_refusal=not in_setup and request.job.loads_models)
    is_first_try = request.earlier.route is None and fault is not Fault.CRASH
    if is_first_try and frameworks.lacks_keras_backend(reason, request):
        return Failure(Fault.JOB, reason + frameworks.KERAS_ADVICE)
    return Failure(fault, reason + frameworks.advice_on(reason))


def _require_same_activations(attempt: Attempt, found: Hyperparameters) -> None:
    if isinstance(model := attempt.model, Model) and attempt.fixed_batches and attempt.request.job.kind != "graph":
        batch = next(iter(attempt.fixed_batches.values()))
        require_named_activations(found, partial(model.operations, batch.x))


def _probe(attempt: Attempt) -> Probe:
    request = attempt.request
    return (load_backend(backend_of(request)) if request.job.loads_models else backend_for(attempt.model)).probe(
        attempt
    )


class Server:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._evaluator: Evaluator | None = None

    def _score(self, attempt: Attempt) -> Result | Failure:
        request = attempt.request
        try:
            if self._evaluator is None:
                with attempt.phase("data"):
                    _settle_in(request)
                    if url := _download_data(request):
                        return Failure(Fault.STALE, f"{url} keeps changing, and the job's scores depend on it")
                    is_in_time = _import_users_code(request)
                    if not is_in_time:
                        start = replace(request.start, imports_first=True)
                        return Failure(Fault.INTERRUPTED, "it needs a fresh process", needs_start=start)
                    self._evaluator = create_evaluator(request.job, request.base, backend_of(request))
            if tempfile.tempdir:
                os.makedirs(tempfile.tempdir, exist_ok=True)  # Someone may have cleared the state directory.
            if request.private_copy:
                with attempt.phase("restore"):
                    attempt.request = with_private_copy(request)
            attempt.resources.enter_context(files_up_to(request.largest_file))
            builder = request.job.builder if request.trial else None
            self._send(Ready(bool(parameter_for_them(load_callable(builder, request.base))) if builder else None))
            if request.setup_only:
                return attempt.result
            found = request.checkpoint.hyperparameters
            function = load_callable(request.job.builder, request.base) if request.job.builder and found else None
            if function:
                require_same_choices(function, found)
            seed_everything(request.seed)
            onednn.begin(may_move=not request.start.plain_kernels)
            with attempt.phase("evaluate"):
                self._evaluator(attempt)
            onednn.begin(may_move=False)
            if function and found and not parameter_for_them(function):
                _require_same_activations(attempt, found)
            with attempt.phase("save"):
                attempt.list_artifacts()
        except onednn.NeedsPlainKernels:
            start = replace(request.start, plain_kernels=True)
            return Failure(Fault.INTERRUPTED, "it needs a worker without oneDNN", needs_start=start)
        except (Exception, SystemExit) as error:
            return _failure(error, request, in_setup=self._evaluator is None)
        examples = attempt.result.examples
        if other := [name for name in examples if request.examples.get(name, examples[name]) != examples[name]]:
            reason = f"the data function of the set {other[0]!r} gave other examples than for the job's earlier scores"
            return Failure(Fault.JOB, reason, other_examples=examples)
        return attempt.result

    def handle(self, request: Request) -> None:
        attempt = Attempt(_with_secrets(request), self._send)
        outcome = self._score(attempt) if not (changed := request.version.changed_file()) else None
        # A score must not be filed under a version whose files it did not see.
        if outcome is None or (changed := request.version.changed_file()):
            outcome = Failure(Fault.STALE, printable(f"{changed} keeps changing, and the job's scores depend on it"))
        if isinstance(outcome, Result) and attempt.wants_diagnostics and not request.trial:
            self._answer(WorkerReply(deepcopy(outcome), attempt.usage(), final=False))
            with attempt.phase("diagnostics"):
                from orchestrator.backends.diagnostics import diagnose

                diagnose(attempt, _probe)
        attempt.close()
        self._answer(WorkerReply(outcome, attempt.usage()))

    def _answer(self, answer: WorkerReply) -> None:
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
