"""Keeps copies of the checkpoints that wait for their evaluations, within a budget.

Each pin is a folder with the files and a record of what they are. It appears by one rename, so a
crash leaves either a whole pin, which the next daemon adopts, or a draft, which it deletes.

A pin has named holders, and is deleted when the last lets go. A holder may come before the pin, which may be
made only just before its turn. Any thread may pin, but only the daemon's own thread holds and lets go.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.copies import coverage
from orchestrator.checkpoints.copies.copying import (
    digest_and_copy,
    digest_of_copy,
    digest_of_versions,
    has_files_of,
    make_copy,
    names_in_copy,
    until_stopped,
)
from orchestrator.checkpoints.copies.coverage import Survivor
from orchestrator.checkpoints.copies.pin_folders import PIN_NAME, ensure_file_list, read_pin_record, remove_pin
from orchestrator.checkpoints.copies.space import NoRoom, Space
from orchestrator.checkpoints.formats.base import Metadata
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.files import drafts, own_files, state_files
from orchestrator.core.paths import StateDir

_DEFAULT_SHARE_OF_DISK = 0.2


class Use(Enum):
    """The reason for which a pin is held."""

    ARRIVAL = auto()  # It has been copied, and the daemon has yet to hear of it.
    QUEUED = auto()
    RUNNING = auto()
    REPEAT = auto()  # It is the newest of a job that repeats.
    KEEP = auto()  # It is to become a kept copy.
    UNDO = auto()  # An edit took it out of a queue, and may yet be undone.
    REBUILD = auto()  # The queues are being read anew.
    UNPUBLISHED = auto()  # What became of it is known only to this machine so far.


_IDLE = (Use.QUEUED, Use.UNDO, Use.REPEAT)


class PinHolder(NamedTuple):
    """Something that keeps a pin from being deleted."""

    use: Use
    # The id of the evaluation or of the track.
    id: int = 0
    # The job of a queued evaluation.
    job: str = ""


ARRIVAL = PinHolder(Use.ARRIVAL)


@dataclass(eq=False)
class _Pin:
    """The state of one pin, in memory."""

    checkpoint: SavedCheckpoint
    # A finished run's files stay where they are, so its pin may give way to a live run's.
    evictable: bool
    verified: bool = True
    forced: bool = False


def _total_size(pins: list[_Pin]) -> int:
    return sum(pin.checkpoint.candidate.size for pin in pins)


def _as_survivors(pins: list[_Pin]) -> Iterator[list[Survivor]]:
    """Yields each run's pins with their places in that run, which only their times tell here."""
    by_run = defaultdict(list)
    for pin in pins:
        by_run[pin.checkpoint.run].append(pin.checkpoint)
    for checkpoints in by_run.values():
        places = coverage.places_in_run([(None, each.candidate.modified) for each in checkpoints])
        yield [Survivor(place, each.key) for place, each in zip(places, checkpoints, strict=True)]


@dataclass(frozen=True)
class PinPolicy:
    """What the pins must ask of the daemon. The defaults are for use without one."""

    # Whether the daemon is stopping, so that a long copy is to be given up.
    is_stopping: Callable[[], bool] = lambda: False
    # Whether the turn of the queued checkpoint with that key is near.
    is_due_soon: Callable[[str], bool] = lambda _: True
    # The jobs that are neither held nor paused: all of them, or those that watch a run.
    runnable_jobs: Callable[[str | None], set[str]] = lambda _: set()
    # If set, it is given the last letting go of each pin, to do when the database is safe.
    defer: Callable[[Callable[[], None]], None] | None = None


class Pins:
    """Makes, holds and deletes the pins of one state directory. Each is known by its checkpoint's key."""

    def __init__(self, state: StateDir, budget: int | None, space: Space, policy: PinPolicy | None = None) -> None:
        self._state = state
        self._root = state.pins
        self.space = space
        self._policy = policy or PinPolicy()
        self._lock = threading.Lock()
        self._pins: dict[str, _Pin] = {}
        self._holders: dict[str, Counter[PinHolder]] = defaultdict(Counter)
        # The bytes of all the pins, and of the copies that are under way.
        self._used = 0
        self._copying = 0
        # The copy that has borrowed from the trainers' reserve: its draft while it is made, and then its key.
        self._borrower: Path | str | None = None
        self._runs_with_evictions: set[str] = set()
        self._root.mkdir(parents=True, exist_ok=True)
        self._adopt_survivors()
        self._default_budget = int((space.free + self._used) * _DEFAULT_SHARE_OF_DISK)
        self._budget = budget

    def set_limits(self, budget: int | None, min_free: int | None) -> None:
        """Takes the config's `pin_budget` and `min_free`. None stands for the default."""
        self._budget = budget
        self.space.configured = min_free

    def _adopt_survivors(self) -> None:
        """Takes over the pins that the last daemon left, as unverified arrivals, and deletes drafts and broken pins."""
        drafts.discard_all(self._root)
        for folder in self._root.iterdir():
            if not PIN_NAME.fullmatch(folder.name):
                continue
            if (checkpoint := read_pin_record(folder)) is None:
                remove_pin(folder)
                continue
            with suppress(OSError):
                # `move_pins` may have been killed between the record and the name.
                if folder.name != checkpoint.key:
                    folder.rename(self._root / checkpoint.key)
                ensure_file_list(self._root / checkpoint.key, checkpoint)
                self._pins[checkpoint.key] = _Pin(checkpoint, evictable=False, verified=False)
                self._holders[checkpoint.key][ARRIVAL] += 1
                self._used += checkpoint.candidate.size
                continue
            remove_pin(folder)

    def pinned(self) -> list[SavedCheckpoint]:
        """Returns the pinned checkpoints, oldest first.

        At the start these are what the last daemon left, each held as an arrival.
        """
        with self._lock:
            checkpoints = [pin.checkpoint for pin in self._pins.values()]
            return sorted(checkpoints, key=lambda checkpoint: checkpoint.candidate.changed)

    def files(self, key: str) -> Path:
        """Returns the folder that holds a pin's copied files."""
        return self._root / key / "files"

    def mark_whole(self, key: str) -> None:
        """Marks a pin as having settled, so that a daemon with another database knows that it did."""
        with suppress(OSError):
            (self._root / key / "whole").touch()

    def is_marked_whole(self, key: str) -> bool:
        return (self._root / key / "whole").exists()

    def has(self, key: str) -> bool:
        return key in self._pins

    def is_ready(self, key: str) -> bool:
        """Returns whether the pin exists and has been verified."""
        pin = self._pins.get(key)
        return pin is not None and pin.verified

    def size_of(self, key: str) -> int:
        pin = self._pins.get(key)
        return pin.checkpoint.candidate.size if pin else 0

    def is_borrowed(self, key: str) -> bool:
        """Returns whether the pin took room that is reserved for the trainers."""
        return self._borrower == key

    @property
    def is_loan_in_use(self) -> bool:
        """Whether a copy has borrowed and is being made or evaluated, so that another must wait for its end."""
        with self._lock:
            if not isinstance(self._borrower, str):
                return self._borrower is not None
            return any(holder.use in (Use.ARRIVAL, Use.RUNNING) for holder in self._holders.get(self._borrower, ()))

    def is_only_queued(self, key: str) -> bool:
        with self._lock:
            return all(holder.use is Use.QUEUED for holder in self._holders.get(key, ()))

    def take(self, key: str) -> bool:
        """Claims a pin for use, and returns whether it is ready and its files are still there.

        From then on, no other run pushes it out.
        """
        with self._lock:
            if pin := self._pins.get(key):
                pin.evictable = False
                if not has_files_of(self.files(key), pin.checkpoint.candidate):
                    self._remove(key)
            return self.is_ready(key)

    def hold(self, key: str, holder: PinHolder) -> None:
        """Adds a holder to a pin, which need not exist yet."""
        with self._lock:
            self._holders[key][holder] += 1

    def let_go(self, key: str, holder: PinHolder) -> None:
        """Removes a holder from a pin, and deletes the pin if it has no holder left or is in the way."""
        # Even the arrival counts, since its row may be in no snapshot.
        if self._policy.defer and holder.use not in (Use.UNPUBLISHED, Use.REBUILD) and self.has(key):
            unpublished = PinHolder(Use.UNPUBLISHED)
            self.hold(key, unpublished)
            self._policy.defer(lambda: self.let_go(key, unpublished))
        with self._lock:
            holders = self._holders[key]
            holders[holder] -= 1
            if holders[holder] <= 0:
                del holders[holder]
            if not holders:
                del self._holders[key]
            if key in self._pins and (not holders or self._is_in_the_way(key)):
                if holders:
                    self._runs_with_evictions.add(self._pins[key].checkpoint.run)
                self._remove(key)

    def _is_in_the_way(self, key: str) -> bool:
        """Returns whether a pin was made past the budget, and is only queued for a turn that is far off.

        Such a copy does not stay for a job that is far behind. That job copies it again.
        """
        is_over_budget = self.is_borrowed(key) or (self._pins[key].forced and self._used > self._limit)
        is_only_queued = is_over_budget and all(holder.use is Use.QUEUED for holder in self._holders[key])
        return is_only_queued and not self._policy.is_due_soon(key)

    @contextmanager
    def all_held(self) -> Iterator[None]:
        """Holds every pin for the length of the block, and then deletes those that have no other holder."""
        keys = [checkpoint.key for checkpoint in self.pinned()]
        for key in keys:
            self.hold(key, PinHolder(Use.REBUILD))
        yield
        for key in keys:
            self.let_go(key, PinHolder(Use.REBUILD))

    def _remove(self, key: str) -> None:
        """Deletes a pin. The caller holds the lock."""
        self._used -= self._pins.pop(key).checkpoint.candidate.size
        remove_pin(self._root / key)
        if self._borrower == key:
            self._borrower = None

    @property
    def _limit(self) -> int:
        return self._default_budget if self._budget is None else self._budget

    def _idle_pins(self, idle: tuple[Use, ...] = _IDLE) -> list[_Pin]:
        """Returns the pins that are held only for idle uses, oldest first. The caller holds the lock."""
        return [pin for key, pin in self._pins.items() if all(each.use in idle for each in self._holders.get(key, ()))]

    def _pins_of_slower_jobs(self, run: str) -> list[_Pin]:
        """Returns the idle pins that are awaited only by jobs with a larger backlog than one of this run's jobs.

        The caller holds the lock.
        """
        able = self._policy.runnable_jobs(None)
        backlog_bytes = Counter[str]()
        waiting_jobs = {}
        for key, pin in self._pins.items():
            queued = {holder.job for holder in self._holders.get(key, ()) if holder.use is Use.QUEUED}
            waiting_jobs[key] = queued & able
            for job in waiting_jobs[key]:
                backlog_bytes[job] += pin.checkpoint.candidate.size
        least = min((backlog_bytes[job] for job in self._policy.runnable_jobs(run)), default=None)
        if least is None:
            return []
        return [
            pin
            for pin in self._idle_pins()
            if all(backlog_bytes[job] > least for job in waiting_jobs[pin.checkpoint.key])
        ]

    def _evict(self, pin: _Pin) -> None:
        """Deletes a pin, unless it has been replaced, is being evaluated or is to be kept."""
        with self._lock:
            holders = self._holders.get(pin.checkpoint.key, ())
            is_in_use = any(holder.use in (Use.RUNNING, Use.KEEP) for holder in holders)
            if self._pins.get(pin.checkpoint.key) is pin and not is_in_use:
                self._remove(pin.checkpoint.key)
                self._runs_with_evictions.add(pin.checkpoint.run)

    def evict(self, keys: Iterable[str]) -> None:
        """Deletes these waiting pins, even if their originals are gone."""
        for pin in filter(None, map(self._pins.get, keys)):
            self._evict(pin)

    def pop_runs_with_evictions(self) -> set[str]:
        """Returns the runs that have lost waiting pins since the last call."""
        with self._lock:
            runs = self._runs_with_evictions
            self._runs_with_evictions = set()
        return runs

    def evict_until(self, is_enough: Callable[[], bool], uses: tuple[Use, ...] = (*_IDLE, Use.UNPUBLISHED)) -> None:
        """Deletes waiting pins whose originals are still there, until `is_enough` returns true.

        Those of finished runs are deleted first, and the newest first.
        """
        with self._lock:
            waiting = sorted(self._idle_pins(uses), key=lambda pin: pin.evictable)[::-1]
        for pin in waiting:
            if is_enough():
                return
            key = pin.checkpoint.key
            awaits_its_turn = self.is_borrowed(key) and self.is_only_queued(key) and self.space.free >= self.space.floor
            if not awaits_its_turn and pin.checkpoint.is_unchanged:
                self._evict(pin)

    def free_room_for(self, count: int, job: str, key: str) -> None:
        """Deletes waiting pins to free `count` bytes for a job's evaluation of the pin `key`.

        It deletes none unless that makes enough room. Other jobs keep their live runs' pins.
        """
        others = self._policy.runnable_jobs(None) - {job}
        with self._lock:
            waiting = [pin for pin in self._idle_pins() if pin.checkpoint.key != key]
            jobs = {pin: {holder.job for holder in self._holders.get(pin.checkpoint.key, ())} for pin in waiting}
        spare = [pin for pin in waiting if pin.evictable or not jobs[pin] & others]
        if _total_size(spare) < count:
            return
        chosen = []
        freed = 0
        for pin in reversed(spare):
            if freed < count and pin.checkpoint.is_unchanged:
                chosen.append(pin)
                freed += pin.checkpoint.candidate.size
        if freed >= count:
            for pin in chosen:
                self._evict(pin)

    def _bytes_lacking(self, needed: int, *, forced: bool) -> tuple[int, int]:
        """Returns the bytes that a new pin would lack on the disk, and in the budget. A forced pin has no budget."""
        if forced:
            return needed + self._copying - self.space.spare, 0
        on_disk = needed + self._copying + self.space.working_room - self.space.spare
        in_budget = self._used + self._copying + needed - self._limit
        return on_disk, in_budget

    def bytes_lacking(self, needed: int) -> int:
        """Returns how many bytes must be freed before a waiting checkpoint of that size can be pinned."""
        return max(self._bytes_lacking(needed, forced=False))

    def _make_room(self, run: str, needed: int, *, forced: bool) -> None:
        """Deletes waiting pins until a new one of that run fits, or no more may be deleted.

        Watched files are never touched under the lock, where a file server that hangs would stop the daemon.
        """
        with self._lock:
            finished = [pin for pin in reversed(self._pins.values()) if pin.evictable]
            waiting = self._idle_pins()[::-1] if forced else []
            behind = self._pins_of_slower_jobs(run)
        for pin in dict.fromkeys([*finished, *behind, *waiting]):
            if max(self._bytes_lacking(needed, forced=forced)) <= 0:
                return
            if pin.checkpoint.is_unchanged:
                self._evict(pin)
            pin.evictable = False
        # The only copies in the backlog of a held or slower job are deleted last, and only where that makes room.
        behind = [pin for pin in behind if self.has(pin.checkpoint.key)]
        if 0 < max(self._bytes_lacking(needed, forced=forced)) <= _total_size(behind):
            for key, _ in coverage.least_telling_first(_as_survivors(behind)):
                self.evict([key])
                if max(self._bytes_lacking(needed, forced=forced)) <= 0:
                    return

    def _reserve(self, run: str, needed: int, draft: Path, *, live: bool, forced: bool) -> None:
        """Sets bytes aside for a copy, making room first if its run is live. Raises NoRoom if it does not fit.

        One forced copy at a time may borrow from the trainers' reserve.
        """
        self._root.mkdir(exist_ok=True)
        if live and (forced or needed <= self._limit) and max(self._bytes_lacking(needed, forced=forced)) > 0:
            self._make_room(run, needed, forced=forced)
        with self._lock:
            on_disk, in_budget = self._bytes_lacking(needed, forced=forced)
            if forced and self._borrower is None and 0 < on_disk <= self.space.loan - self.space.room_to_evaluate:
                self._borrower = draft
            elif max(on_disk, in_budget) > 0:
                raise NoRoom(self.space.shortage(needed) if on_disk > 0 else "pin_budget is used up")
            self._copying += needed

    def _downloaded_files(self, run: str, candidate: Candidate) -> dict[str, Path]:
        """Returns the paths of the candidate's files that a pin has already, as when another file has come late."""
        with self._lock:
            pins = list(self._pins.values()) if candidate.has_exact_versions else []
        downloaded = {}
        for pin in pins:
            earlier = pin.checkpoint
            if earlier.run != run or earlier.name != candidate.name:
                continue
            for file in earlier.candidate.files:
                if file in candidate.files:
                    downloaded[file.name] = self.files(earlier.key) / file.name
        return downloaded

    def pin(
        self, run: str, directory: Path, candidate: Candidate, metadata: Metadata, *, live: bool, forced: bool = False
    ) -> SavedCheckpoint:
        """Copies and verifies a checkpoint, and holds its pin as an arrival.

        Raises Changed, Incomplete, or OSError for lack of room.
        """
        draft = drafts.draft_in(self._root)
        self._reserve(run, candidate.size, draft, live=live, forced=forced)
        try:
            held = self._downloaded_files(run, candidate)
            original = until_stopped(directory, self._policy.is_stopping)
            digest = make_copy(original, candidate, metadata, draft / "files", held)
            metadata.format.verify(until_stopped(draft / "files", self._policy.is_stopping), candidate)
            checkpoint = SavedCheckpoint(run, directory, candidate, metadata, digest)
            (draft / "found.json").write_text(checkpoint.to_json())
            own_files.record(draft / "files")
            self._install(draft, _Pin(checkpoint, evictable=not live and not forced, forced=forced))
            return checkpoint
        finally:
            with self._lock:
                self._copying -= candidate.size
                if self._borrower == draft:
                    self._borrower = None
            drafts.discard(draft)

    def digest(self, directory: Path, candidate: Candidate, metadata: Metadata) -> str:
        """Returns a checkpoint's digest without copying it."""
        if candidate.has_exact_versions:
            return digest_of_versions(candidate, metadata)
        return digest_and_copy(until_stopped(directory, self._policy.is_stopping), candidate, None)

    def has_same_files(self, checkpoint: SavedCheckpoint) -> bool:
        """Returns whether a pin has the very files of a checkpoint in a bucket, which may have been uploaded again."""
        if (pin := self._pins.get(checkpoint.key)) is None:
            return False
        held = [(file.name, file.token) for file in pin.checkpoint.candidate.files]
        return held == [(file.name, file.token) for file in checkpoint.candidate.files]

    def pin_from_kept_copy(self, checkpoint: SavedCheckpoint, folder: Path) -> bool:
        """Pins a checkpoint from a kept copy, by links that take no time or space.

        Returns whether that worked, in which case the pin is held as an arrival.
        """
        if self.has(checkpoint.key):
            self.hold(checkpoint.key, ARRIVAL)
            return True
        draft = drafts.draft_in(self._root)
        try:
            own_files.link(folder, draft / "files", names_in_copy(checkpoint.candidate))
            (draft / "found.json").write_text(checkpoint.to_json())
            self._install(draft, _Pin(checkpoint, evictable=False))
        except OSError:
            return False
        finally:
            drafts.discard(draft)
        return True

    def _install(self, draft: Path, pin: _Pin) -> None:
        """Moves a finished draft into place as a pin, and holds it as an arrival."""
        key = pin.checkpoint.key
        with self._lock:
            folder = self._root / key
            if folder.exists():
                # It is moved file by file, since a worker may be reading the earlier copy. A `.meta` may be new.
                own_files.move(draft / "files", folder / "files", partial(state_files.put_aside, self._state))
                (draft / "found.json").replace(folder / "found.json")
            else:
                draft.rename(folder)
            if earlier := self._pins.get(key):
                self._used -= earlier.checkpoint.candidate.size
                pin.evictable = earlier.evictable
                pin.forced = earlier.forced
            if self._borrower == draft:
                self._borrower = key
            self._pins[key] = pin
            self._holders[key][ARRIVAL] += 1
            self._used += pin.checkpoint.candidate.size

    def verify_survivor(self, key: str) -> bool:
        """Returns whether a pin still has its digest, and deletes it if not.

        Pins are not synced to disk, so one that outlived its daemon may have outlived a power cut too.
        """
        if (pin := self._pins.get(key)) is None:
            return False
        copy = until_stopped(self.files(key), self._policy.is_stopping)
        pin.verified = digest_of_copy(copy, pin.checkpoint.candidate) == pin.checkpoint.digest
        if not pin.verified:
            with self._lock:
                if key in self._pins:
                    self._remove(key)
        return pin.verified
