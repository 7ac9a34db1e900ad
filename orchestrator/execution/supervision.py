"""Supervises one evaluation: passes on its news, measures it, and ends it at its limits."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

import psutil

from orchestrator.core.formatting import MEGABYTE, duration, size, timestamp
from orchestrator.core.processes import descendants, describe_exit
from orchestrator.execution.capture import Capture
from orchestrator.execution.fork_server import Worker
from orchestrator.protocol.messages import (
    Failure,
    Fault,
    LogLine,
    Phase,
    Progress,
    Ready,
    Report,
    Request,
    ResourceSample,
    Result,
    Usage,
    WorkerReply,
)

_POLL_SECONDS = 0.1
_NEWS_SECONDS = 0.5
# Samples thin out as an evaluation goes on, so a long one stores a few hundred.
_SAMPLE_GAP_SHARE = 0.02
# Imports say nothing while they work, so setting up gets this long whatever `stall_timeout` is.
_LEAST_SETUP_SECONDS = 60.0
_FLOOD_PAUSE_SECONDS = 0.002
_LAST_READS = 64
_LONGEST_GAP_SECONDS = 0.3


class _WakingClock:
    """A clock that stands still while this process is suspended. It must be read often."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        earlier = self._read_at
        self._read_at = time.monotonic()
        self._seconds += min(self._read_at - earlier, _LONGEST_GAP_SECONDS)
        return self._seconds


class Supervision:
    """Follows one request in one worker, from sending it to the report with its outcome."""

    def __init__(
        self, worker: Worker, request: Request, post: Callable[[Report], None], is_cancelled: Callable[[], bool]
    ) -> None:
        self._worker = worker
        self._request = request
        self._post = post
        self._is_cancelled = is_cancelled
        self._capture = Capture()
        self._clock = _WakingClock()
        self._began = self._heard_at = self._posted_at = self._sampled_at = self._measured_at = self._clock()
        # `timeout` counts from this moment.
        self._ready_at: float | None = None
        self._phase = "start"
        self._progress: Progress | None = None
        self._samples: list[ResourceSample] = []
        self._peak_mb = 0.0
        # The CPU time that the worker had used at the last sample.
        self._cpu_seconds: float | None = None
        self._reply: WorkerReply | None = None
        self._sources: list[Any] = [worker.channel, worker.output]
        self._ready: Ready | None = None
        # After `run`, this says whether the worker can serve another request.
        self.worker_is_sound = False

    def run(self) -> Report:
        """Sends the request, posts news until the evaluation ends or fails, and returns the last report."""
        failure = self._send_request()
        while not failure and not (self._reply and self._reply.final):
            failure = self._listen() or self._check_limits()
        for _ in range(_LAST_READS):
            if not self._read_output():
                break
        return self._conclude(failure)

    def _send_request(self) -> Failure | None:
        """Waits for the worker to start, and sends it the request. Returns a failure if it does not come to that."""
        while self._worker.pid is None and not self._worker.orphaned:
            if self._is_cancelled():
                return Failure(Fault.INTERRUPTED, "it was interrupted")
            self._worker.listen(_POLL_SECONDS)
        if self._worker.pid is None:
            advice = "check that `python -c 'import tensorflow'` works"
            return Failure(Fault.CRASH, f"the fork server died before it could start a worker; {advice}")
        self._began = self._heard_at = self._clock()
        with suppress(OSError):
            self._worker.channel.send(self._request)
        return None

    def _read_output(self) -> bool:
        """Passes the worker's waiting output to the log, and returns whether there was any."""
        try:
            output = os.read(self._worker.output, 1 << 16)
        except BlockingIOError:
            return False
        if not output and self._worker.output in self._sources:
            self._sources.remove(self._worker.output)
        self._capture.feed(output)
        return bool(output)

    def _listen(self) -> Failure | None:
        """Waits briefly for output or a message from the worker. Returns a failure if it has crashed."""
        ready = wait(self._sources, _POLL_SECONDS)
        if ready:
            self._heard_at = self._clock()
        if self._worker.output in ready:
            self._read_output()
        if self._capture.is_flooded:
            time.sleep(_FLOOD_PAUSE_SECONDS)
        if self._worker.channel not in ready:
            return None
        try:
            message = self._worker.channel.recv()
        except (EOFError, OSError):
            self._worker.await_exit()
            status = self._worker.exit_status
            hint = "; the system may have run out of memory" if status == -9 else ""
            return Failure(Fault.CRASH, f"the worker crashed: it {describe_exit(status)}{hint}")
        self._note(message)
        return None

    def _note(self, message: object) -> None:
        """Records what one of the worker's messages says."""
        match message:
            case Ready():
                self._ready_at = self._clock()
                self._ready = message
            case Phase(name):
                self._phase = name
            case Progress():
                self._progress = message
            case LogLine(_, level, text):
                self._capture.add(level, text)
            case WorkerReply():
                self._reply = message
                # Diagnostics that follow get a `timeout` of their own.
                self._ready_at = self._clock()

    def _check_limits(self) -> Failure | None:
        """Measures and posts news when those are due. Returns a failure if it is cancelled or past a limit."""
        job = self._request.job
        now = self._clock()
        if self._reply and self._reply.final:
            return None
        if self._is_cancelled():
            return Failure(Fault.INTERRUPTED, "it was interrupted")
        measuring_gap = _POLL_SECONDS if job.memory_limit else _NEWS_SECONDS
        if now - self._measured_at >= measuring_gap:
            self._measure(now)
        if now - self._posted_at >= _NEWS_SECONDS:
            self._posted_at = now
            self._post(self._take_report())
        if job.timeout and self._ready_at is not None and now - self._ready_at > job.timeout:
            return Failure(Fault.CRASH, f"it ran past its timeout of {duration(job.timeout)}")
        patience = job.stall_timeout if self._ready_at else max(job.stall_timeout, _LEAST_SETUP_SECONDS)
        if now - self._heard_at > patience:
            return Failure(Fault.CRASH, f"it stalled: no progress or output for {duration(patience)} (stall_timeout)")
        return self._memory_failure(self._peak_mb)

    def _memory_failure(self, peak_mb: float) -> Failure | None:
        """Returns a failure if this peak is over the job's `memory_limit`."""
        limit = self._request.job.memory_limit
        if limit is not None and peak_mb * MEGABYTE > limit:
            return Failure(Fault.CRASH, f"it used {size(peak_mb * MEGABYTE)}, over its memory_limit of {size(limit)}")
        return None

    def _measure(self, now: float) -> None:
        """Measures the worker and its descendants, updates the peak memory, and takes a sample if one is due."""
        rss = cpu_seconds = 0.0
        assert self._worker.pid is not None
        with suppress(psutil.Error):
            for process in (psutil.Process(self._worker.pid), *descendants(self._worker.pid)):
                with suppress(psutil.Error):
                    rss += process.memory_info().rss
                    cpu_seconds += sum(process.cpu_times()[:4])
        self._measured_at = now
        self._peak_mb = max(self._peak_mb, rss / MEGABYTE)
        gap = now - self._sampled_at
        if self._cpu_seconds is None:
            self._sampled_at = now
            self._cpu_seconds = cpu_seconds
        elif rss and gap >= max(_NEWS_SECONDS, (now - self._began) * _SAMPLE_GAP_SHARE):
            busy = max(0.0, cpu_seconds - self._cpu_seconds) / gap
            self._samples.append(ResourceSample(timestamp(), self._phase, rss / MEGABYTE, 100 * busy))
            self._sampled_at = now
            self._cpu_seconds = cpu_seconds

    def _take_report(self, *, final: bool = False) -> Report:
        """Returns a report with the logs and samples that are new since the last one."""
        samples = self._samples
        self._samples = []
        logs = self._capture.take(final=final)
        return Report(self._request.evaluation_id, socket.gethostname(), self._phase, self._progress, logs, samples)

    def _conclude(self, failure: Failure | None) -> Report:
        """Returns the last report, with the outcome, and decides whether the worker is still sound.

        `failure` is what the supervision itself found. Scores that the worker had sent before it still stand.
        """
        reply = self._reply
        report = self._take_report(final=True)
        report.seconds = self._clock() - self._began
        report.warm = self._worker.served > 0
        report.outcome = failure
        if self._ready:
            report.takes_hyperparameters = self._ready.takes_hyperparameters
        if reply:
            report.outcome = reply.outcome
            self._add_usage(report, reply.usage)
            # A spike between two measurements counts too.
            excess = self._memory_failure(_scoring_peak_mb(reply.usage))
            if isinstance(reply.outcome, Result) and excess:
                report.outcome = failure = excess
            elif failure:
                message = f"diagnostics were cut short, and the scores stand: {failure.reason}"
                report.logs.append(LogLine(timestamp(), "warning", message))
            self._add_last_sample(report, reply.usage)
        if isinstance(report.outcome, Failure) and not self._ready:
            report.outcome = replace(report.outcome, in_setup=True)
        report.peak_rss_mb = self._peak_mb or None
        is_fault_of_worker = isinstance(report.outcome, Failure) and report.outcome.fault is not Fault.CHECKPOINT
        self.worker_is_sound = not failure and not is_fault_of_worker
        return report

    def _add_usage(self, report: Report, usage: Usage) -> None:
        """Adds the worker's own account of its time and memory to ours."""
        report.usage = usage
        # The worker may have gone on while the daemon was suspended.
        report.seconds = max(report.seconds, sum(seconds for seconds, _ in usage.phases.values()))
        self._peak_mb = max([self._peak_mb, *(peak for _, peak in usage.phases.values())])

    @staticmethod
    def _add_last_sample(report: Report, usage: Usage) -> None:
        """Adds a sample from the worker's own account, if the evaluation was short or the report has none."""
        if report.seconds < 2 * _NEWS_SECONDS or not report.samples:
            cpu_percent = 100 * usage.cpu_seconds / max(report.seconds, 1e-3)
            report.samples.append(ResourceSample(timestamp(), "evaluate", usage.rss_mb, cpu_percent))


def _scoring_peak_mb(usage: Usage) -> float:
    """Returns the peak memory of an evaluation, apart from its diagnostics."""
    return max((peak for name, (_, peak) in usage.phases.items() if name != "diagnostics"), default=0.0)
