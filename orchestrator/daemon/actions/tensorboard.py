"""Writes TensorBoard's event files from the database, on a thread of its own.

TensorBoard hides every point that is followed by an earlier step. So the files are a projection of
the results in step order, one point for each step: extended while results come in order, and
replaced when one does not.
"""

import json
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import xxhash

from orchestrator.checkpoints.copies.space import NoRoom, Space
from orchestrator.checkpoints.parsers.wire import masked
from orchestrator.core.errors import describe
from orchestrator.core.files import state_files
from orchestrator.core.files.drafts import write_atomically
from orchestrator.core.formatting import epoch_seconds
from orchestrator.core.paths import StateDir, path_part
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.actions.background import Background
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, jobs
from orchestrator.store.read.evaluations import Evaluation, saved_images
from orchestrator.store.read.job_summary import summary_of

_GATHER_SECONDS = 1.0
_MOST_IMAGES = 20
_IMAGE_SIDE = 1024


@dataclass(frozen=True)
class TensorBoardProblem:
    message: str | None


def _record(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    checks = (struct.pack("<I", masked(google_crc32c.value(part))) for part in (length, payload))
    return length + next(checks) + payload + next(checks)


def _fingerprint(points: list[tuple[int, Evaluation]], setting: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr([setting, [(step, row.id, row.finished_at) for step, row in points]]).encode())


def _opening() -> bytes:
    """A loader that has read the file's predecessor drops those points at a restart, and overlooks the first one."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    restart = Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START))
    events = Event(wall_time=time.time(), file_version="brain.Event:2"), restart, restart
    return b"".join(_record(event.SerializeToString()) for event in events)


def _events(db: Reader, root: Path, step: int, row: Evaluation, with_metrics: bool) -> Iterator[tuple[str, bytes]]:
    """By dataset. Workers leave their own summaries as artifacts, without a step."""
    from tensorboard.compat.proto.event_pb2 import Event

    events: dict[str, Event] = defaultdict(Event)
    if with_metrics:
        for (dataset, metric), value in evaluations.scores(db, row.id).items():
            events[dataset].summary.value.add(tag=metric, simple_value=value)
        for event in events.values() if row.learning_rate is not None else ():
            if all(value.tag != "learning_rate" for value in event.summary.value):
                event.summary.value.add(tag="learning_rate", simple_value=row.learning_rate)
        if rewards := evaluations.finite_rewards(db, row.id):
            from orchestrator.protocol.histograms import fill_histogram

            fill_histogram(events["default"].summary.value.add(tag="rewards").histo, rewards)
    stamp = {"step": step, "wall_time": epoch_seconds(row.finished_at or "")}
    graph = None
    for name, path in evaluations.artifacts(db, row.id).items():
        with suppress(FileNotFoundError):
            if name == "summaries/graph":
                graph = (root / path).read_bytes()
            elif name.startswith("summaries/of/"):
                events[name.removeprefix("summaries/of/")].summary.MergeFromString((root / path).read_bytes())
    for name, path in saved_images(db, row.id)[:_MOST_IMAGES]:
        from orchestrator.protocol.pictures import small_png

        if png := small_png(root / path, _IMAGE_SIDE):
            image = events[next(iter(events), "default")].summary.value.add(tag=f"artifacts/{name}").image
            image.encoded_image_string, image.width, image.height = png
    for dataset, event in events.items():
        event.MergeFrom(Event(**stamp))
        yield dataset, event.SerializeToString()
    for dataset in (events or ["default"]) if graph else ():
        yield dataset, Event(graph_def=graph, **stamp).SerializeToString()


def export(state: StateDir, track_id: int, space: Space) -> None:
    with open_database(state) as db:
        for track in jobs.current_tracks(db, track_id=track_id):
            if not (summaries := summary_of(db, track.job).summaries):
                return
            rows = [
                row for row in evaluations.of_track(db, track_id, "done") if not row.repeat and not row.is_abandoned
            ]
            # Checkpoints without steps are numbered in order, unless those numbers could pass for others' steps.
            by_step = {row.step: row for row in rows if row.step is not None} or dict(enumerate(rows))
            _write(
                db,
                state,
                state.tensorboard(track.run, track.job),
                sorted(by_step.items()),
                (track.version, summaries),
                space,
            )


def _write(
    db: Reader,
    state: StateDir,
    folder: Path,
    points: list[tuple[int, Evaluation]],
    setting: tuple[str, list[str]],
    space: Space,
) -> None:
    marker = folder / state_files.EXPORT_MARKER
    try:
        count, fingerprint, name = json.loads(marker.read_text())
    except (OSError, ValueError):
        count, fingerprint, name = 0, None, ""
    if fingerprint != _fingerprint(points[:count], setting) or not any(folder.glob(f"*/{name}")):
        # A running TensorBoard reads files in the order of their names.
        count, name = 0, f"events.out.tfevents.{max(time.time_ns(), int(name.rpartition('.')[2] or 0) + 1)}"
        for old in state_files.event_files(folder):
            old.unlink()
    if count == len(points):
        return
    if space.spare <= 0:
        raise NoRoom
    # With a marker that fits no results, a folder that a crash left half written is written anew.
    write_atomically(marker, json.dumps([0, None, name]).encode())
    for step, row in points[count:]:
        events = list(_events(db, state.root, step, row, "metrics" in setting[1]))
        if space.spare < sum(len(payload) for _, payload in events):
            break
        for dataset, payload in events:
            path = folder / path_part(dataset) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(_record(payload) if file.tell() else _opening() + _record(payload))
        count += 1
    write_atomically(marker, json.dumps([count, _fingerprint(points[:count], setting), name]).encode())
    if count < len(points):
        raise NoRoom


class TensorBoardExport(Action):
    def __init__(self, state: StateDir, space: Space, post: Callable[[TensorBoardProblem], None]) -> None:
        self._state, self._space, self._post = state, space, post
        self._without_room: set[int] = set()
        self._is_failing = False
        self._background = Background(self._export, _GATHER_SECONDS)

    def enrolled(self, track: Track) -> None:
        self._background.add(track.id)

    reordered = files_changed = enrolled

    def beat(self) -> None:
        while self._without_room and self._space.spare > 0:
            self._background.add(self._without_room.pop())

    def scored(self, event: Scored) -> None:
        self._background.add(event.track.id)

    def _export(self, track_ids: set[int]) -> None:
        for track_id in track_ids:
            problem = None
            try:
                export(self._state, track_id, self._space)
            except NoRoom:
                self._without_room.add(track_id)
            except Exception as error:
                problem = f"cannot write TensorBoard's files: {describe(error)}; the scores are safe in SQL"
            if problem or self._is_failing:
                self._is_failing = bool(problem)
                self._post(TensorBoardProblem(problem))

    def close(self) -> None:
        self._background.close()
