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
from typing import Any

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
# A backlog is scored out of order, so each round writes its files anew. That takes no more of a core than this.
_SHARE_OF_TIME = 0.05
_MOST_IMAGES = 20
_IMAGE_SIDE = 1024


@dataclass(frozen=True)
class TensorBoardProblem:
    """Says why the export to TensorBoard fails, or with None that it works again."""

    message: str | None


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", masked(google_crc32c.value(data)))


def _record(payload: bytes) -> bytes:
    """Frames the payload as a TFRecord."""
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def _fingerprint(points: list[tuple[int, Evaluation]], setting: object) -> str:
    """Returns a hash that changes whenever the files for these points would."""
    identities = [(step, row.id, row.finished_at) for step, row in points]
    return xxhash.xxh3_64_hexdigest(repr([setting, identities]).encode())


def _opening() -> bytes:
    """Returns the records that start an event file.

    A loader that has read the file's predecessor drops those points at a restart. It overlooks the first restart, so
    there are two.
    """
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    restart = Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START))
    events = Event(wall_time=time.time(), file_version="brain.Event:2"), restart, restart
    return b"".join(_record(event.SerializeToString()) for event in events)


def _add_metrics(db: Reader, row: Evaluation, events: dict[str, Any]) -> None:
    """Adds the evaluation's scores, learning rate and rewards to `events`, which makes an event for each dataset."""
    for (dataset, metric), value in evaluations.scores(db, row.id).items():
        events[dataset].summary.value.add(tag=metric, simple_value=value)
    if row.learning_rate is not None:
        for event in events.values():
            if all(value.tag != "learning_rate" for value in event.summary.value):
                event.summary.value.add(tag="learning_rate", simple_value=row.learning_rate)
    if rewards := evaluations.finite_rewards(db, row.id):
        from orchestrator.protocol.histograms import fill_histogram

        fill_histogram(events["default"].summary.value.add(tag="rewards").histo, rewards)


def _add_images(db: Reader, root: Path, row: Evaluation, events: dict[str, Any]) -> None:
    """Adds the first few images among the evaluation's artifacts to the event of its first dataset."""
    for name, path in saved_images(db, row.id)[:_MOST_IMAGES]:
        from orchestrator.protocol.pictures import small_png

        if png := small_png(root / path, _IMAGE_SIDE):
            dataset = next(iter(events), "default")
            image = events[dataset].summary.value.add(tag=f"artifacts/{name}").image
            image.encoded_image_string, image.width, image.height = png


def _events(db: Reader, root: Path, step: int, row: Evaluation, with_metrics: bool) -> Iterator[tuple[str, bytes]]:
    """Yields the evaluation's serialised events, each with its dataset."""
    from tensorboard.compat.proto.event_pb2 import Event

    events: dict[str, Event] = defaultdict(Event)
    if with_metrics:
        _add_metrics(db, row, events)
    stamp = {"step": step, "wall_time": epoch_seconds(row.finished_at or "")}
    graph = None
    # Workers leave their own summaries as artifacts, without a step.
    for name, path in evaluations.artifacts(db, row.id).items():
        with suppress(FileNotFoundError):
            if name == "summaries/graph":
                graph = (root / path).read_bytes()
            elif name.startswith("summaries/of/"):
                events[name.removeprefix("summaries/of/")].summary.MergeFromString((root / path).read_bytes())
    _add_images(db, root, row, events)
    for dataset, event in events.items():
        event.MergeFrom(Event(**stamp))
        yield dataset, event.SerializeToString()
    if graph:
        for dataset in events or ["default"]:
            yield dataset, Event(graph_def=graph, **stamp).SerializeToString()


def _export_track(state: StateDir, track_id: int, space: Space) -> None:
    """Brings the track's event files up to date. Raises NoRoom if the disk cannot take them all."""
    with open_database(state) as db:
        for track in jobs.current_tracks(db, track_id=track_id):
            summaries = summary_of(db, track.job).summaries
            if not summaries:
                return
            done = evaluations.of_track(db, track_id, "done")
            rows = [row for row in done if not row.repeat and not row.is_abandoned]
            by_step = {row.step: row for row in rows if row.step is not None}
            # Checkpoints without steps are numbered in order, unless those numbers could pass for others' steps.
            if not by_step:
                by_step = dict(enumerate(rows))
            folder = state.tensorboard(track.run, track.job)
            _write(db, state, folder, sorted(by_step.items()), (track.version, summaries), space)


def _write(
    db: Reader,
    state: StateDir,
    folder: Path,
    points: list[tuple[int, Evaluation]],
    setting: tuple[str, list[str]],
    space: Space,
) -> None:
    """Appends the points that the folder lacks, or writes it anew if its points are not the first of these.

    `setting` is the job's version and its `summaries`. A marker file says how many points are written, and their
    fingerprint.
    """
    marker = folder / state_files.EXPORT_MARKER
    try:
        count, fingerprint, name = json.loads(marker.read_text())
    except (OSError, ValueError):
        count = 0
        fingerprint = None
        name = ""
    if fingerprint != _fingerprint(points[:count], setting) or not any(folder.glob(f"*/{name}")):
        # A running TensorBoard reads files in the order of their names.
        last_number = int(name.rpartition(".")[2] or 0)
        name = f"events.out.tfevents.{max(time.time_ns(), last_number + 1)}"
        count = 0
        for old in state_files.event_files(folder):
            old.unlink()
    if count == len(points):
        return
    if space.spare <= 0:
        raise NoRoom
    # With a marker that fits no results, a folder that a crash left half written is written anew.
    write_atomically(marker, json.dumps([0, None, name]).encode())
    _, summaries = setting
    for step, row in points[count:]:
        events = list(_events(db, state.root, step, row, with_metrics="metrics" in summaries))
        if space.spare < sum(len(payload) for _, payload in events):
            break
        for dataset, payload in events:
            _append_event(folder / path_part(dataset) / name, payload)
        count += 1
    write_atomically(marker, json.dumps([count, _fingerprint(points[:count], setting), name]).encode())
    if count < len(points):
        raise NoRoom


def _append_event(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        opening = b"" if file.tell() else _opening()
        file.write(opening + _record(payload))


class TensorBoardExport(Action):
    """Exports each track that has changed in the background, and again once there is room if there was none."""

    def __init__(self, state: StateDir, space: Space, post: Callable[[TensorBoardProblem], None]) -> None:
        self._state = state
        self._space = space
        self._post = post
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
        began = time.thread_time()
        for track_id in track_ids:
            problem = None
            try:
                _export_track(self._state, track_id, self._space)
            except NoRoom:
                self._without_room.add(track_id)
            except Exception as error:
                problem = f"cannot write TensorBoard's files: {describe(error)}; the scores are safe in SQL"
            if problem or self._is_failing:
                self._is_failing = bool(problem)
                self._post(TensorBoardProblem(problem))
        self._background.pause_for_share(time.thread_time() - began, _SHARE_OF_TIME)

    def close(self) -> None:
        self._background.close()
