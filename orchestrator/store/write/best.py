"""Each track's kept copies, its curve by the job's goal, and its stop signal."""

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
# Under how many names the same weights are looked for.
_MOST_NAMES = 20


class Contender(NamedTuple):
    evaluation_id: int
    value: float
    # The first evaluation of the same weights, which may be this one.
    first: int
    step: int | None
    name: str
    # Whether a copy of it was kept for this very setting of `best`.
    is_for_goal: bool = False


class Place(NamedTuple):
    evaluation_id: int
    value: float
    tied: bool | None


@dataclass(frozen=True)
class RankChange:
    """A reason to rank a track's kept copies anew."""

    track_id: int
    # None for a job that keeps nothing.
    goal: Goal | None
    # Tells whether the second of two evaluations is tied with the first. None means that there is no test.
    is_tied: Callable[[int, int], bool | None]
    # An evaluation, and the path of its new copy.
    newcomer: tuple[int, str] | None = None


class Ranks(NamedTuple):
    first: int | None
    # The evaluations whose copies have lost their places and their rows, and are to be deleted.
    displaced: list[int]


@dataclass(frozen=True)
class StopRecord:
    reason: str
    # The evaluations that ended the plateau and began it.
    last: int
    best: int | None
    # Whether the hook has fired for this plateau.
    told: bool


def _goal_text(goal: Goal | None) -> str:
    return json.dumps(goal and astuple(goal))


def in_order(contenders: Iterable[Contender], goal: Goal) -> tuple[list[Contender], list[Contender]]:
    """Those that get a place, the best first, and the rest. Of equals, the earlier stays ahead.

    The same weights get one place, under the name that says most.
    """
    placed: dict[int, Contender] = {}
    every = sorted(
        contenders, key=lambda each: (each.step is None, not re.search(r"\d", each.name), each.evaluation_id)
    )
    for each in every:
        placed.setdefault(each.first, each)
    top = sorted(placed.values(), key=lambda each: (-goal.merit(each.value), each.first))[: goal.keep]
    return top, [each for each in every if each not in top]


def kept_copies(db: Database, track_id: int, goal: Goal) -> list[Contender]:
    """Those with a finite score."""
    query = f"SELECT {_CONTENDER}, k.goal = ? FROM {_SCORED} WHERE k.track_id = ? AND {_BY_GOAL}"
    rows = db.rows(query, _goal_text(goal), track_id, goal.dataset, goal.metric)
    return [Contender(*row) for row in rows]


def has_kept_copy(db: Database, evaluation_id: int) -> bool:
    return bool(db.value("SELECT 1 FROM _kept WHERE evaluation_id = ? AND NOT is_lost", evaluation_id))


def missing_copies(db: Database, track_id: int, goal: Goal) -> list[Contender]:
    """Those that belong among the best, have no kept copy, and can still be copied."""
    query = f"""SELECT {_CONTENDER} FROM {_SCORED} WHERE s.ranked_in = ? AND {_BY_GOAL}
        AND c.present AND k.evaluation_id IS NULL
        ORDER BY s.value {"DESC" if goal.mode == "max" else ""}, e.id LIMIT ?"""
    rows = db.rows(query, track_id, goal.dataset, goal.metric, goal.keep * _MOST_NAMES)
    present = [Contender(*row) for row in rows]
    return [each for each in in_order([*present, *kept_copies(db, track_id, goal)], goal)[0] if each in present]


def first_of(db: Database, track_id: int) -> int | None:
    return db.value("SELECT evaluation_id FROM _kept WHERE track_id = ? AND rank = 1", track_id)


def is_known_to_earlier_versions(db: Database, evaluation_id: int, *, as_best: bool = False) -> bool:
    """Whether another version of its job has scored its checkpoint."""
    query = """SELECT 1 FROM _evaluations ours JOIN _tracks own ON own.id = ours.track_id
        JOIN _evaluations e ON e.checkpoint_id = ours.checkpoint_id AND e.track_id != own.id AND +e.state = 'done'
        JOIN _tracks t ON t.id = e.track_id AND t.job = own.job LEFT JOIN _kept k ON k.evaluation_id = e.id
        WHERE ours.id = ? AND (NOT ? OR k.rank = 1)"""
    return bool(db.value(query, evaluation_id, as_best))


def add_kept_copy(db: Database, track_id: int, evaluation_id: int, path: str, goal: Goal | None) -> None:
    row = {"evaluation_id": evaluation_id, "track_id": track_id, "path": storable(path), "goal": _goal_text(goal)}
    db.execute(insert(kept).prefix_with("OR REPLACE"), row)


def drop_kept_copies(db: Database, evaluation_ids: list[int]) -> None:
    db.execute(delete(kept).where(kept.c.evaluation_id.in_(evaluation_ids)))


@atomic
def set_ranks(db: Database, track_id: int, metric: str | None, places: list[Place]) -> None:
    """The track's other copies stay, without a rank."""
    db.execute(update(kept).where(kept.c.track_id == track_id), {"rank": None})
    for rank, place in enumerate(places, start=1):
        values = {"rank": rank, "metric": metric, "value": place.value, "tied": place.tied}
        db.execute(update(kept).where(kept.c.evaluation_id == place.evaluation_id), values)


@atomic
def change_ranks(db: Database, change: RankChange) -> Ranks:
    """Adds the newcomer, if there is one, and puts the track's kept copies in order."""
    track_id, goal = change.track_id, change.goal
    if change.newcomer:
        add_kept_copy(db, track_id, *change.newcomer, goal)
    if goal is None:
        set_ranks(db, track_id, None, [])
        return Ranks(None, [])
    top, rest = in_order(kept_copies(db, track_id, goal), goal)
    first = top[0].evaluation_id if top else None
    places = [Place(each.evaluation_id, each.value, change.is_tied(first or 0, each.evaluation_id)) for each in top]
    set_ranks(db, track_id, goal.metric, places)
    # Only a better result deletes a copy, and only one that was kept for this very setting.
    displaced = [copy.evaluation_id for copy in rest if change.newcomer and copy.is_for_goal]
    drop_kept_copies(db, displaced)
    return Ranks(first, displaced)


def values(db: Database, track_id: int, goal: Goal) -> dict[int, float | None]:
    """By evaluation, and without repeats."""
    query = "SELECT evaluation_id, value FROM _scores WHERE ranked_in = ? AND dataset = ? AND metric = ?"
    return db.pairs(query, track_id, goal.dataset, goal.metric)


def stop_record(db: Database, track_id: int) -> StopRecord | None:
    text = db.value("SELECT early_stop FROM _tracks WHERE id = ?", track_id)
    return StopRecord(**json.loads(text)) if text else None


def set_stop_record(db: Database, track_id: int, record: StopRecord | None) -> None:
    db.execute(update(tracks).filter_by(id=track_id), {"early_stop": record and json.dumps(asdict(record))})
