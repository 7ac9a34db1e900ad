"""A worker's loop. It sets one job up, and then evaluates what the daemon sends until the channel closes."""

import json
import os
import re
import select
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from orchestrator.backends.model import Model
from orchestrator.backends.registry import backend_for_model, backend_of, load_backend, registration_of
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
from orchestrator.core.usercode import describe_with_location, import_module, load_callable, module_of
from orchestrator.evaluation.data.source import DOWNLOADED
from orchestrator.evaluation.kinds import Evaluator, create_evaluator
from orchestrator.execution.worker import frameworks
from orchestrator.execution.worker.confining import limit_file_size, with_private_copy
from orchestrator.protocol.hyperparameters import Hyperparameters, hyperparameter_argument, require_same_choices
from orchestrator.protocol.messages import (
    Averaging,
    CheckpointCopy,
    Failure,
    Fault,
    Ready,
    Request,
    Result,
    WorkerReply,
)
from orchestrator.runtime.attempt import Attempt, seed_everything

# How much a framework logs changes no score, and the job's own key says what Keras runs on.
_FRAMEWORK_SETTING = re.compile(r"(TF|KERAS|XLA|JAX)_(?!CPP_|BACKEND$)")
_REASON_CHARACTERS = 2000
# In a folder with a longer path, the sockets that `multiprocessing` makes would pass the limit on their names.
_LONGEST_TEMPORARY_PATH = 70


def _end_with_the_daemon(descriptor: int) -> None:
    """Waits until the daemon's end of the channel closes, and then kills this worker with its descendants.

    The fork server does the same, for a worker that is too stuck to run this thread.
    """
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    end_group(os.getpid())


def _set_up_process(request: Request) -> None:
    """Gives a new worker the environment, folders and seed for its job, before any of the job's code runs."""
    hide_accelerators()
    frameworks.isolate(request)
    if request.start.plain_kernels:
        os.environ[onednn.SWITCH] = "0"
    sys.dont_write_bytecode = True
    sys.argv = [request.job_name]
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    os.chdir(request.base)
    # A killed worker cannot clean up, so its temporary files lie in a folder that the daemon deletes.
    folder = temporary_folder(request.scratch, os.getpid())
    has_no_processes = request.job.loads_models and not registration_of(backend_of(request)).starts_processes
    if has_no_processes or len(str(folder)) < _LONGEST_TEMPORARY_PATH:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.tempdir = str(folder)
    seed_everything(request.job.seed)


def _room_for_data(request: Request, folder: Path) -> int:
    """Returns the bytes that a download may take: what the daemon has set apart, or else what the disk allows."""
    if request.room_for_data is None:
        return room_for_one_copy(folder)
    return request.room_for_data


def _download_data(request: Request) -> str | None:
    """Downloads the job's data from buckets. Raises JobError if there is no room for it.

    If a source is not as the job's version lists it, nothing is downloaded and that source's URL is returned.
    """
    downloads = [bucket_data.Download(url) for url in dict.fromkeys(bucket_data.urls_of(request.job))]
    for download in downloads:
        if request.version.listings and download.listing != request.version.listings[download.url]:
            return download.url
    folder = temporary_folder(request.scratch, os.getpid())
    needed = bucket_data.bytes_in({download.url: download.listing for download in downloads})
    if needed and needed > _room_for_data(request, folder):
        raise JobError(
            f"there is no room for its data ({size(needed)}) in {request.scratch.parent} beside what must stay free "
            "for trainers (min_free); free some space, or copy the data to another disk and name it there"
        )
    for download in downloads:
        DOWNLOADED[download.url] = download.into(folder)
    return None


def _with_secrets(request: Request) -> Request:
    """Returns the request with its hyperparameters' secrets, read from the run's own file. The database has none."""
    directory = absolute(request.run, request.base)
    checkpoint = request.checkpoint
    hyperparameters = restore_secrets(checkpoint.hyperparameters, directory, request.job.hyperparameters)
    return replace(request, checkpoint=replace(checkpoint, hyperparameters=hyperparameters))


def _framework_settings() -> dict[str, str]:
    """Returns the environment variables that a framework reads on import, and that may change a score."""
    return {name: value for name, value in os.environ.items() if _FRAMEWORK_SETTING.match(name)}


def _import_users_code(request: Request) -> bool:
    """Imports the job's code, before the back end where that is still possible.

    Returns False if the code changes a framework's settings too late, since the back end was imported already.
    Raises JobError if the code has Keras run on something else than the job says.
    """
    had_backend = backend_of(request) in sys.modules
    settings_before = _framework_settings()
    keras_backend = frameworks.keras_backend_in_use()
    if request.job.loads_models:
        # Creating the evaluator meets the same error again, and reports it.
        with suppress(JobError):
            for name in request.job.code:
                import_module(module_of(name), request.base)
    in_use = frameworks.keras_backend_in_use()
    if "keras" in sys.modules and in_use != keras_backend:
        raise JobError(f"the job's code has Keras run on {in_use}; set keras_backend = {json.dumps(in_use)}")
    return not had_backend or _framework_settings() == settings_before


def _fault_of(error: BaseException, request: Request, *, in_setup: bool) -> Fault:
    """Decides whether an error is the fault of the job or of the checkpoint, or a crash that may not recur."""
    if in_setup or isinstance(error, JobError | ImportError):
        return Fault.JOB
    if isinstance(error, EvaluationError):
        return Fault.CHECKPOINT
    if not request.job.loads_models or isinstance(error, OSError | MemoryError):
        return Fault.CRASH
    # What a framework raises about a model and its data, it would raise again.
    return Fault.CHECKPOINT


def _failure(error: BaseException, request: Request, *, in_setup: bool) -> Failure:
    """Turns an error into a failure with advice, and prints the traceback of an unexpected error or cause."""
    is_expected = isinstance(error, OrchestratorError)
    if not is_expected or error.__cause__:
        traceback.print_exception(error.__cause__ if is_expected else error)
    fault = _fault_of(error, request, in_setup=in_setup)
    text = describe(error) if is_expected else describe_with_location(error)
    reason = hide_in_text(printable(text)[:_REASON_CHARACTERS])
    if isinstance(error, DoesNotFit):
        return Failure(fault, reason + EXCLUDE_ADVICE)
    if is_expected and not error.__cause__:
        is_refusal = not in_setup and request.job.loads_models
        return Failure(fault, reason + frameworks.advice_on(reason), is_refusal=is_refusal)
    is_first_try = request.earlier.route is None and fault is not Fault.CRASH
    if is_first_try and frameworks.lacks_keras_backend(reason, request):
        return Failure(Fault.JOB, reason + frameworks.KERAS_ADVICE)
    return Failure(fault, reason + frameworks.advice_on(reason))


def _require_same_activations(attempt: Attempt, hyperparameters: Hyperparameters) -> None:
    """Checks that the model which ran uses the activations that its run's hyperparameters name."""
    model = attempt.model
    if isinstance(model, Model) and attempt.fixed_batches and attempt.request.job.kind != "graph":
        batch = next(iter(attempt.fixed_batches.values()))
        require_named_activations(hyperparameters, partial(model.operations, batch.x))


def _probe(attempt: Attempt) -> Probe:
    """Returns the back end's probe, through which diagnostics look into the model."""
    request = attempt.request
    backend = load_backend(backend_of(request)) if request.job.loads_models else backend_for_model(attempt.model)
    return backend.probe(attempt)


def _takes_hyperparameters(request: Request) -> bool | None:
    """Returns whether the job's builder takes hyperparameters, or None unless this is a trial of a job with one."""
    if not request.trial or not request.job.builder:
        return None
    builder = load_callable(request.job.builder, request.base)
    return bool(hyperparameter_argument(builder))


def _evaluate(evaluator: Evaluator, attempt: Attempt, request: Request) -> None:
    """Scores the checkpoint into the attempt's result, and checks that the model was built as its run trained it."""
    hyperparameters = request.checkpoint.hyperparameters
    builder = None
    if request.job.builder and hyperparameters:
        builder = load_callable(request.job.builder, request.base)
    if builder:
        require_same_choices(builder, hyperparameters)
    seed_everything(request.seed)
    onednn.begin(may_move=not request.start.plain_kernels)
    with attempt.phase("evaluate"):
        evaluator(attempt)
    onednn.begin(may_move=False)
    if builder and hyperparameters and not hyperparameter_argument(builder):
        _require_same_activations(attempt, hyperparameters)
    with attempt.phase("save"):
        attempt.list_artifacts()


def _check_examples(request: Request, result: Result) -> Failure | None:
    """Returns a failure if a set's examples are not those that the job's earlier scores were taken on."""
    for name, digest in result.examples.items():
        if request.examples.get(name, digest) != digest:
            reason = f"the data function of the set {name!r} gave other examples than for the job's earlier scores"
            return Failure(Fault.JOB, reason, other_examples=result.examples)
    return None


def _check_files(request: Request) -> Failure | None:
    """Returns a failure if one of the job's files has changed since its version was worked out."""
    if changed := request.version.changed_file():
        return Failure(Fault.STALE, printable(f"{changed} keeps changing, and the job's scores depend on it"))
    return None


class Server:
    """Answers the requests of one job in a worker. The first request sets the job up for all that follow."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._evaluator: Evaluator | None = None

    def _set_up(self, request: Request) -> Failure | None:
        """Sets the process up and creates the job's evaluator. Returns a failure if this worker cannot serve it."""
        _set_up_process(request)
        if url := _download_data(request):
            return Failure(Fault.STALE, f"{url} keeps changing, and the job's scores depend on it")
        is_in_time = _import_users_code(request)
        if not is_in_time:
            start = replace(request.start, imports_first=True)
            return Failure(Fault.INTERRUPTED, "it needs a fresh process", needs_start=start)
        self._evaluator = create_evaluator(request.job, request.base, backend_of(request))
        return None

    def _average(self, attempt: Attempt, errand: Averaging) -> Result:
        """Overwrites the request's checkpoint with the mean. The job's code is imported only if it is trusted."""
        request = attempt.request
        _set_up_process(request)
        frameworks.keep_others_from(backend_of(request))
        trust = getattr(request.job, "trust", False)
        for name in request.job.code if trust else ():
            import_module(module_of(name), request.base)
        self._send(Ready())

        def others() -> Iterator[CheckpointCopy]:
            for done, other in enumerate(errand.others):
                attempt.progress(done, len(errand.others))
                yield other

        load_backend(backend_of(request)).average(request.checkpoint, others(), trust=trust)
        return attempt.result

    def _score(self, attempt: Attempt) -> Result | Failure:
        """Sets the job up if need be, and scores the checkpoint. Any error is returned as a failure."""
        request = attempt.request
        try:
            if isinstance(request.errand, Averaging):
                return self._average(attempt, request.errand)
            if self._evaluator is None:
                with attempt.phase("data"):
                    if failure := self._set_up(request):
                        return failure
            assert self._evaluator is not None
            if tempfile.tempdir:
                os.makedirs(tempfile.tempdir, exist_ok=True)  # Someone may have cleared the state directory.
            if request.private_copy:
                with attempt.phase("restore"):
                    attempt.request = with_private_copy(request)
            attempt.resources.enter_context(limit_file_size(request.largest_file))
            self._send(Ready(_takes_hyperparameters(request)))
            if request.setup_only:
                return attempt.result
            _evaluate(self._evaluator, attempt, request)
        except onednn.NeedsPlainKernels:
            start = replace(request.start, plain_kernels=True)
            return Failure(Fault.INTERRUPTED, "it needs a worker without oneDNN", needs_start=start)
        except (Exception, SystemExit) as error:
            return _failure(error, request, in_setup=self._evaluator is None)
        return _check_examples(request, attempt.result) or attempt.result

    def handle(self, request: Request) -> None:
        """Evaluates one request and replies. If diagnostics follow, the scores are sent before them as well."""
        attempt = Attempt(_with_secrets(request), self._send)
        # A score must not be filed under a version whose files it did not see, so they are checked before and after.
        outcome: Result | Failure | None = _check_files(request)
        if outcome is None:
            scored = self._score(attempt)
            outcome = _check_files(request) or scored
        if isinstance(outcome, Result) and attempt.wants_diagnostics and not request.trial:
            self._reply(WorkerReply(deepcopy(outcome), attempt.usage(), final=False))
            with attempt.phase("diagnostics"):
                from orchestrator.backends.diagnostics import diagnose

                diagnose(attempt, _probe)
        attempt.close()
        self._reply(WorkerReply(outcome, attempt.usage()))

    def _reply(self, reply: WorkerReply) -> None:
        """Sends a reply after flushing the output, so that the log is whole when the reply arrives."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        self._send(reply)


def serve(descriptor: int) -> None:
    """Handles the requests that come over the channel until it closes, and then kills this worker's process group."""
    threading.Thread(target=_end_with_the_daemon, args=[descriptor], daemon=True).start()
    channel = Connection(descriptor)
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            channel.send(message)

    server = Server(send)
    with suppress(EOFError, ConnectionError):
        while True:
            server.handle(channel.recv())
    end_group(os.getpid())
