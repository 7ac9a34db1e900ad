"""Ranks each track's kept copies, reads its scores by the job's goal, and stores its stop signal."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, astuple, dataclass
from typing import NamedTuple

from sqlalchemy import delete, insert, update

from orchestrator.config.goals import Goal
from orchestrator.core.formatting import storable
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.tables import kept, tracks

_CONTENDER = "e.id, s.value, coalesce(e.same_as, e.id), e.step, c.name"
_SCORED = """_scores s JOIN _evaluations e ON e.id = s.evaluation_id JOIN _checkpoints c ON c.id = e.checkpoint_id
    LEFT JOIN _kept k ON k.evaluation_id = e.id AND NOT k.is_lost"""
_BY_GOAL = "s.dataset = ? AND s.metric = ? AND abs(s.value) < 9e999"
# The same weights are looked for under at most this many names.
_MOST_NAMES = 20


class Contender(NamedTuple):
    """An evaluation that competes for a place among a track's kept copies."""

    evaluation_id: int
    value: float
    # The first evaluation of the same weights, which may be this one.
    first: int
    step: int | None
    name: str
    # Whether a copy of it was kept for this very setting of `best`.
    is_for_goal: bool = False

    @property
    def earliest(self) -> int:
        """The earliest evaluation of its weights. A newcomer may be earlier than those that were scored before it."""
        return min(self.first, self.evaluation_id)


class Place(NamedTuple):
    """What is stored of a kept copy that has a rank."""

    evaluation_id: int
    value: float
    tied: bool | None


@dataclass(frozen=True)
class RankChange:
    """A reason to rank a track's kept copies anew."""

    track_id: int
    # This is None for a job that keeps nothing.
    goal: Goal | None
    # Tells whether the second of two evaluations is tied with the first. None means that there is no test.
    is_tied: Callable[[int, int], bool | None]
    # An evaluation, and the path of its new copy.
    newcomer: tuple[int, str] | None = None


class Ranks(NamedTuple):
    """The result of ranking a track's kept copies."""

    first: int | None
    # The evaluations whose copies have lost their places and their rows, and are to be deleted.
    displaced: list[int]


@dataclass(frozen=True)
class StopRecord:
    """A track's stop signal, which says that its scores have reached a plateau."""

    reason: str
    # The evaluations that ended the plateau and began it.
    last: int
    best: int | None
    # Whether the hook has fired for this plateau.
    told: bool


def _goal_text(goal: Goal | None) -> str:
    """Returns the goal as it is stored with a kept copy."""
    return json.dumps(astuple(goal) if goal else None)


def _name_preference(contender: Contender) -> tuple[bool, bool, int]:
    """Returns a key that sorts names with a step first, then those with a number, and then the earlier."""
    has_number = bool(re.search(r"\d", contender.name))
    return contender.step is None, not has_number, contender.evaluation_id


def rank_contenders(contenders: Iterable[Contender], goal: Goal) -> tuple[list[Contender], list[Contender]]:
    """Returns the contenders that get a place, the best first, and the rest.

    Of equals, the earlier stays ahead. The same weights get one place, under the name that says most.
    """
    by_preference = sorted(contenders, key=_name_preference)
    by_weights: dict[int, Contender] = {}
    for contender in by_preference:
        by_weights.setdefault(contender.first, contender)
    ranked = sorted(by_weights.values(), key=lambda contender: (-goal.merit(contender.value), contender.earliest))
    top = ranked[: goal.keep]
    rest = [contender for contender in by_preference if contender not in top]
    return top, rest


def kept_copies(db: Database, track_id: int, goal: Goal) -> list[Contender]:
    """Returns the track's kept copies that have a finite score for the goal."""
    query = f"SELECT {_CONTENDER}, k.goal = ? FROM {_SCORED} WHERE k.track_id = ? AND {_BY_GOAL}"
    rows = db.rows(query, _goal_text(goal), track_id, goal.dataset, goal.metric)
    return [Contender(*row) for row in rows]


def has_kept_copy(db: Database, evaluation_id: int) -> bool:
    return bool(db.value("SELECT 1 FROM _kept WHERE evaluation_id = ? AND NOT is_lost", evaluation_id))


def missing_copies(db: Database, track_id: int, goal: Goal) -> list[Contender]:
    """Returns the evaluations that belong among the best, have no kept copy, and can still be copied."""
    direction = "DESC" if goal.mode == "max" else ""
    query = f"""SELECT {_CONTENDER} FROM {_SCORED} WHERE s.ranked_in = ? AND {_BY_GOAL}
        AND c.present AND k.evaluation_id IS NULL
        ORDER BY s.value {direction}, e.id LIMIT ?"""
    rows = db.rows(query, track_id, goal.dataset, goal.metric, goal.keep * _MOST_NAMES)
    present = [Contender(*row) for row in rows]
    top, _ = rank_contenders([*present, *kept_copies(db, track_id, goal)], goal)
    return [contender for contender in top if contender in present]


def first_of(db: Database, track_id: int) -> int | None:
    """Returns the id of the evaluation whose kept copy ranks first in the track, or None."""
    return db.value("SELECT evaluation_id FROM _kept WHERE track_id = ? AND rank = 1", track_id)


def is_known_to_earlier_versions(db: Database, evaluation_id: int, *, as_best: bool = False) -> bool:
    """Returns whether another version of the job has scored the evaluation's checkpoint.

    With `as_best`, that version must also have ranked it first.
    """
    query = """SELECT 1 FROM _evaluations ours JOIN _tracks own ON own.id = ours.track_id
        JOIN _evaluations e ON e.checkpoint_id = ours.checkpoint_id AND e.track_id != own.id AND +e.state = 'done'
        JOIN _tracks t ON t.id = e.track_id AND t.job = own.job LEFT JOIN _kept k ON k.evaluation_id = e.id
        WHERE ours.id = ? AND (NOT ? OR k.rank = 1)"""
    return bool(db.value(query, evaluation_id, as_best))


def _add_kept_copy(db: Database, track_id: int, evaluation_id: int, path: str, goal: Goal | None) -> None:
    row = {"evaluation_id": evaluation_id, "track_id": track_id, "path": storable(path), "goal": _goal_text(goal)}
    db.execute(insert(kept).prefix_with("OR REPLACE"), row)


def drop_kept_copies(db: Database, evaluation_ids: list[int]) -> None:
    """Deletes the rows of these kept copies, but not their files."""
    db.execute(delete(kept).where(kept.c.evaluation_id.in_(evaluation_ids)))


@atomic
def _set_ranks(db: Database, track_id: int, metric: str | None, places: list[Place]) -> None:
    """Ranks these copies in the order given. The track's other copies stay, without a rank."""
    db.execute(update(kept).where(kept.c.track_id == track_id), {"rank": None})
    for rank, place in enumerate(places, start=1):
        values = {"rank": rank, "metric": metric, "value": place.value, "tied": place.tied}
        db.execute(update(kept).where(kept.c.evaluation_id == place.evaluation_id), values)


@atomic
def change_ranks(db: Database, change: RankChange) -> Ranks:
    """Adds the newcomer, if there is one, and puts the track's kept copies in order."""
    track_id = change.track_id
    goal = change.goal
    if change.newcomer:
        _add_kept_copy(db, track_id, *change.newcomer, goal)
    if goal is None:
        _set_ranks(db, track_id, None, [])
        return Ranks(None, [])
    top, rest = rank_contenders(kept_copies(db, track_id, goal), goal)
    first = top[0].evaluation_id if top else None
    places = []
    for contender in top:
        is_tied = change.is_tied(top[0].evaluation_id, contender.evaluation_id)
        places.append(Place(contender.evaluation_id, contender.value, is_tied))
    _set_ranks(db, track_id, goal.metric, places)
    # Only a better result deletes a copy, and only one that was kept for this very setting.
    displaced = [copy.evaluation_id for copy in rest if change.newcomer and copy.is_for_goal]
    drop_kept_copies(db, displaced)
    return Ranks(first, displaced)


def values(db: Database, track_id: int, goal: Goal) -> dict[int, float | None]:
    """Returns the track's scores for the goal by evaluation id, without those of repeats."""
    query = "SELECT evaluation_id, value FROM _scores WHERE ranked_in = ? AND dataset = ? AND metric = ?"
    return db.pairs(query, track_id, goal.dataset, goal.metric)


def stop_record(db: Database, track_id: int) -> StopRecord | None:
    text = db.value("SELECT early_stop FROM _tracks WHERE id = ?", track_id)
    return StopRecord(**json.loads(text)) if text else None


def set_stop_record(db: Database, track_id: int, record: StopRecord | None) -> None:
    text = json.dumps(asdict(record)) if record else None
    db.execute(update(tracks).filter_by(id=track_id), {"early_stop": text})
