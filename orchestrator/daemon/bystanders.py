"""Keeps the files of other frameworks, such as an export, from a job that scores TensorFlow's checkpoints."""

from orchestrator.checkpoints import formats
from orchestrator.checkpoints.listing import wants
from orchestrator.daemon.planner import Planner
from orchestrator.daemon.planning import Track
from orchestrator.store import checkpoints
from orchestrator.store.checkpoints import Sighting
from orchestrator.store.database import Database


def _is_native(sighting: Sighting) -> bool:
    meant = [formats.by_name(sighting.format)] if sighting.format else formats.named_like(sighting.name)
    return not meant or any(each.is_native for each in meant)


class Bystanders:
    def __init__(self, db: Database, planner: Planner) -> None:
        self._db, self._planner = db, planner
        # By track: whether it takes only native formats, and one checkpoint that it has therefore passed over.
        self._verdicts: dict[int, bool] = {}
        self._examples: dict[int, str] = {}
        self._with_native: set[int] = set()

    def forget(self) -> None:
        self._verdicts.clear()
        self._examples.clear()
        self._with_native.clear()

    def _takes_only_native(self, track: Track, seen: list[Sighting]) -> bool:
        state = self._planner.job_of(track)
        job = state.config
        scored = map(formats.by_name, checkpoints.formats_scored(self._db, track.id))
        if (job.include and not job.loads_models) or not all(each.is_native for each in scored):
            return False
        ours = (s for s in seen if s.format and (s.is_present or s.state == "done") and wants(job, s.name))
        return any(map(_is_native, ours))

    def passes_over(self, track: Track, name: str) -> bool:
        """Of a checkpoint in a format that is not native."""
        if track.id not in self._verdicts:
            self._verdicts[track.id] = self._takes_only_native(track, checkpoints.sightings(self._db, track.id))
        if self._verdicts[track.id]:
            self._examples.setdefault(track.id, name)
        return self._verdicts[track.id]

    def met_native(self, track: Track) -> list[int]:
        """Returns the rows that it gave to other files before it knew better."""
        if track.id in self._with_native:
            return []
        self._with_native.add(track.id)
        seen = checkpoints.sightings(self._db, track.id)
        self._verdicts[track.id] = self._takes_only_native(track, seen)
        mistaken = [s for s in seen if s.evaluation_id and not _is_native(s) and self.passes_over(track, s.name)]
        return [s.evaluation_id for s in mistaken if s.evaluation_id]

    def notes(self, tracks: list[Track]) -> list[str]:
        return [
            f"{track.job} scores TensorFlow's checkpoints, so it passes over {track.run}/{name} and its like; "
            "to score those, name only them in `include` of another job"
            for track in tracks
            if (name := self._examples.get(track.id))
        ]
