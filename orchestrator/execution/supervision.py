"""Sees one evaluation through: passes on its news, measures it, and ends it at its limits."""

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
    """Stands still while this process is suspended. It must be read often."""

    def __init__(self) -> None:
        self._read_at, self._seconds = time.monotonic(), 0.0

    def __call__(self) -> float:
        earlier, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - earlier, _LONGEST_GAP_SECONDS)
        return self._seconds


class Supervision:
    def __init__(
        self, worker: Worker, request: Request, post: Callable[[Report], None], is_cancelled: Callable[[], bool]
    ) -> None:
        self._worker, self._request, self._post, self._is_cancelled = worker, request, post, is_cancelled
        self._capture, self._clock = Capture(), _WakingClock()
        self._began = self._heard_at = self._told_at = self._sampled_at = self._measured_at = self._clock()
        self._ready_at: float | None = None
        self._phase = "start"
        self._progress: Progress | None = None
        self._samples: list[ResourceSample] = []
        self._peak_mb = 0.0
        self._cpu_seconds: float | None = None
        self._answer: WorkerReply | None = None
        self._sources: list[Any] = [worker.channel, worker.output]
        self._ready: Ready | None = None
        self.worker_is_sound = False

    def run(self) -> Report:
        failure = self._hand_over()
        while not failure and not (self._answer and self._answer.final):
            failure = self._listen() or self._check()
        for _ in range(_LAST_READS):
            if not self._read_output():
                break
        return self._conclude(failure)

    def _hand_over(self) -> Failure | None:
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
        try:
            output = os.read(self._worker.output, 1 << 16)
        except BlockingIOError:
            return False
        if not output and self._worker.output in self._sources:
            self._sources.remove(self._worker.output)
        self._capture.feed(output)
        return bool(output)

    def _listen(self) -> Failure | None:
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
        match message:
            case Ready():
                self._ready_at, self._ready = self._clock(), message
            case Phase(name):
                self._phase = name
            case Progress():
                self._progress = message
            case LogLine(_, level, text):
                self._capture.add(level, text)
            case WorkerReply():
                # Diagnostics that follow get a `timeout` of their own.
                self._answer, self._ready_at = message, self._clock()
        return None

    def _check(self) -> Failure | None:
        job, now = self._request.job, self._clock()
        if self._answer and self._answer.final:
            return None
        if self._is_cancelled():
            return Failure(Fault.INTERRUPTED, "it was interrupted")
        if now - self._measured_at >= (_POLL_SECONDS if job.memory_limit else _NEWS_SECONDS):
            self._measure(now)
        if now - self._told_at >= _NEWS_SECONDS:
            self._told_at = now
            self._post(self._report())
        if job.timeout and self._ready_at is not None and now - self._ready_at > job.timeout:
            return Failure(Fault.CRASH, f"it ran past its timeout of {duration(job.timeout)}")
        patience = job.stall_timeout if self._ready_at else max(job.stall_timeout, _LEAST_SETUP_SECONDS)
        if now - self._heard_at > patience:
            return Failure(Fault.CRASH, f"it stalled: no progress or output for {duration(patience)} (stall_timeout)")
        return self._over_memory(self._peak_mb)

    def _over_memory(self, peak_mb: float) -> Failure | None:
        limit = self._request.job.memory_limit
        if limit is not None and peak_mb * MEGABYTE > limit:
            return Failure(Fault.CRASH, f"it used {size(peak_mb * MEGABYTE)}, over its memory_limit of {size(limit)}")
        return None

    def _measure(self, now: float) -> None:
        rss = cpu_seconds = 0.0
        assert self._worker.pid is not None
        with suppress(psutil.Error):
            for process in (psutil.Process(self._worker.pid), *descendants(self._worker.pid)):
                with suppress(psutil.Error):
                    rss += process.memory_info().rss
                    cpu_seconds += sum(process.cpu_times()[:4])
        self._measured_at, self._peak_mb = now, max(self._peak_mb, rss / MEGABYTE)
        gap = now - self._sampled_at
        if self._cpu_seconds is None:
            self._sampled_at, self._cpu_seconds = now, cpu_seconds
        elif rss and gap >= max(_NEWS_SECONDS, (now - self._began) * _SAMPLE_GAP_SHARE):
            busy = max(0.0, cpu_seconds - self._cpu_seconds) / gap
            self._samples.append(ResourceSample(timestamp(), self._phase, rss / MEGABYTE, 100 * busy))
            self._sampled_at, self._cpu_seconds = now, cpu_seconds

    def _report(self, *, final: bool = False) -> Report:
        samples, self._samples = self._samples, []
        logs = self._capture.take(final=final)
        return Report(self._request.evaluation_id, socket.gethostname(), self._phase, self._progress, logs, samples)

    def _conclude(self, failure: Failure | None) -> Report:
        answer = self._answer
        report = self._report(final=True)
        report.seconds, report.warm = self._clock() - self._began, self._worker.served > 0
        report.outcome, report.takes_hyperparameters = (
            failure,
            self._ready.takes_hyperparameters if self._ready else None,
        )
        if answer:
            report.outcome, report.usage = answer.outcome, answer.usage
            # The worker may have gone on while the daemon was suspended.
            report.seconds = max(report.seconds, sum(seconds for seconds, _ in answer.usage.phases.values()))
            scoring_peak = max(
                (peak for name, (_, peak) in answer.usage.phases.items() if name != "diagnostics"), default=0.0
            )
            # A spike between two measurements counts too.
            if isinstance(answer.outcome, Result) and (excess := self._over_memory(scoring_peak)):
                report.outcome = failure = excess
            elif failure:
                message = f"diagnostics were cut short, and the scores stand: {failure.reason}"
                report.logs.append(LogLine(timestamp(), "warning", message))
            self._peak_mb = max([self._peak_mb, *(peak for _, peak in answer.usage.phases.values())])
            busy = 100 * answer.usage.cpu_seconds / max(report.seconds, 1e-3)
            if report.seconds < 2 * _NEWS_SECONDS or not report.samples:
                report.samples.append(ResourceSample(timestamp(), "evaluate", answer.usage.rss_mb, busy))
        if isinstance(report.outcome, Failure) and not self._ready:
            report.outcome = replace(report.outcome, in_setup=True)
        report.peak_rss_mb = self._peak_mb or None
        is_fault_of_worker = isinstance(report.outcome, Failure) and report.outcome.fault is not Fault.CHECKPOINT
        self.worker_is_sound = not failure and not is_fault_of_worker
        return report
