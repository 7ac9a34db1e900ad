"""What a trainer's log of a million points costs the daemon."""

import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmarks.rig import Row, await_done, new_project, spread
from tests.support.project import Project, wait_for

_POINTS = 1_000_000
# The daemon follows a log closely for a minute after it has grown.
_IDLE_SECONDS = 70


def _write_events(path: Path) -> None:
    with path.open("wb") as file:
        writer = RecordWriter(file)
        event = Event(summary={"value": [{"tag": "loss"}]})
        for step in range(_POINTS):
            event.step = step
            event.summary.value[0].simple_value = 1 / (1 + step)
            writer.write(event.SerializeToString())


def _seconds_to_score(project: Project, step: int) -> float:
    began = time.perf_counter()
    project.save(step)
    wait_for(lambda: project.rows("SELECT 1 FROM results WHERE step = ?", step))
    return time.perf_counter() - began


def long_log(folder: Path) -> Iterator[Row]:
    """The peer is the same daemon before the log arrives."""
    with new_project(folder) as project:
        _write_events(log := project.root / "events.out.tfevents.1")
        project.toy_config()
        project.save(0)
        daemon = psutil.Process(project.start().pid)
        await_done(project, 1)
        before = [_seconds_to_score(project, step) for step in range(1, 11)]
        log.rename(project.root / "run" / log.name)
        began = time.perf_counter()
        meanwhile: list[float] = []
        while project.column("SELECT logged FROM _trainer_curves") != [_POINTS]:
            meanwhile.append(_seconds_to_score(project, 11 + len(meanwhile)))
            time.sleep(0.5)
        reading = time.perf_counter() - began
        time.sleep(3)
        busy = sum(daemon.cpu_times()[:2])
        time.sleep(_IDLE_SECONDS)
        share = (sum(daemon.cpu_times()[:2]) - busy) / _IDLE_SECONDS
        megabytes = daemon.memory_info().rss / 1e6
    measure = "save to score while a log of a million points is read, against before"
    yield Row(measure, spread(meanwhile), spread(before), f"read in {reading:.0f} s", "", None)
    is_met = share < 0.005 and megabytes < 150
    yield Row("idle after that", f"{share:.2%} of a core, {megabytes:.0f} MB", "", "", "0.5%, 150 MB", is_met)
