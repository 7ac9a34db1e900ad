"""Posts a tick at each job's `interval`. It uses APScheduler, and stays steady when the wall clock jumps."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

_SLACK = timedelta(seconds=1)
_LONGEST_INTERVAL = timedelta(days=3650)


@dataclass(frozen=True)
class Tick:
    """Says that a job's interval has passed."""

    job: str


class SteadyTrigger(BaseTrigger):
    """Fires at a fixed interval. Unlike IntervalTrigger, it skips the ticks that a suspend or a jump passed over."""

    def __init__(self, seconds: float) -> None:
        self.interval = timedelta(seconds=min(seconds, _LONGEST_INTERVAL.total_seconds()))

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        if previous_fire_time is not None and previous_fire_time + self.interval > now:
            return previous_fire_time + self.interval
        return now + self.interval


class Ticks:
    """Runs a timer for each job that has an interval."""

    def __init__(self, post: Callable[[Tick], None]) -> None:
        logging.getLogger("apscheduler").setLevel(logging.ERROR)
        self._post = post
        self._intervals: dict[str, float] = {}
        # A tick only posts a message, so it runs on the scheduler's own thread.
        self._scheduler = BackgroundScheduler(
            timezone=UTC, executors={"default": DebugExecutor()}, job_defaults={"misfire_grace_time": None}
        )
        self._scheduler.start()

    def configure(self, intervals: dict[str, float]) -> None:
        """Sets the jobs' intervals, in seconds. A job whose interval is unchanged keeps its timer."""
        intervals = {name: seconds for name, seconds in intervals.items() if seconds}
        for name, _ in self._intervals.items() - intervals.items():
            self._scheduler.remove_job(name)
        for name, seconds in intervals.items() - self._intervals.items():
            self._scheduler.add_job(self._post, SteadyTrigger(seconds), [Tick(name)], id=name)
        self._intervals = intervals

    def next_at(self, name: str) -> float | None:
        """Returns the wall-clock time of the job's next tick, or None if it has no interval."""
        job = self._scheduler.get_job(name)
        return job.next_run_time.timestamp() if job else None

    def mend(self) -> None:
        """Corrects the timers after a jump in the wall clock, which the sleeping scheduler does not notice."""
        now = datetime.now(UTC)
        for job in self._scheduler.get_jobs():
            if job.next_run_time > now + job.trigger.interval + _SLACK:
                job.modify(next_run_time=now)
            elif job.next_run_time < now - _SLACK:
                self._scheduler.wakeup()

    def close(self) -> None:
        self._scheduler.shutdown(wait=False)
