"""Follows one run's directory from scan to scan.

It assumes that a writer which changes a file also changes its size, its times or its inode. It does
not assume that files appear whole, in order, or once:

1. A scan lists the directory. Whatever differs from the last listing is examined.
2. What is complete is copied at once, in step order, and the copy is verified.
3. A copy that must settle waits, with those behind it, until its original has stood
   unchanged for long enough. If the original changes first, the copy was a half-way state.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from orchestrator.checkpoints import formats, sources
from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.copies.copying import Changed, Stopped
from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.checkpoints.formats.base import Incomplete, Metadata, NotACheckpoint
from orchestrator.checkpoints.listing import Listing, list_run, matches, wants, was_renamed
from orchestrator.checkpoints.run_settings import SettingsFile, read_settings
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.checkpoints.steps import resolve_step
from orchestrator.checkpoints.watch.events import Abandoned, Arrived, Described, Event, Listed, Missed, Scanned
from orchestrator.checkpoints.watch.overlooked import notes_on_folders, unknown_format_note, unreadable_note
from orchestrator.checkpoints.watch.settling import Settling
from orchestrator.config.jobs import Job
from orchestrator.core.errors import describe
from orchestrator.core.formatting import duration

_LIVE_SECONDS = 600.0
_GROUP_SIZE = 200
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.|_\d{5}\.weights\.h5$")
_INDEXES = (".index.json", ".weights.json")


def _may_mix_two_saves(candidate: Candidate, earlier: Candidate) -> bool:
    """An old shard stands whole until all of the new one is there. On a disk, the index is written after them all."""
    before = {(file.name, file.size, file.mtime_ns) for file in earlier.files}
    shards = [file for file in candidate.essentials if _SHARD.search(file.name)]
    if len({(file.name, file.size, file.mtime_ns) in before for file in shards}) < 2:
        return False
    indexed_at = max((file.mtime_ns for file in candidate.files if file.name.endswith(_INDEXES)), default=0)
    return candidate.has_exact_versions or indexed_at < max(file.mtime_ns for file in shards)


class Unreadable(Exception):
    """Ends a scan. The next takes up what is left."""


@dataclass(kw_only=True)
class RunWatcher:
    run: str
    directory: Path
    pins: Pins
    emit: Callable[[Event], None]
    state_root: Path
    jobs: list[Job] = field(default_factory=list)
    # The complete checkpoints that are there, by name.
    known: dict[str, Candidate] = field(default_factory=dict)
    # Those of them that were in no format we knew when they were found.
    unrecognised: set[str] = field(default_factory=set)
    clock: Callable[[], float] = time.monotonic
    # Only checkpoints that were there at the first scan can belong to a finished run.
    first_scan: bool = True
    at_start: bool = False
    last_change: float | None = None
    entries: int = 0
    is_unreadable: bool = False

    def __post_init__(self) -> None:
        self._place = sources.locate(self.directory)
        self._settling = Settling[Arrived](self.clock, math.inf)
        self._others: dict[str, tuple[Candidate, str]] = {}
        # By name, the last whole version of what is now half deleted or half overwritten.
        self._just_left: dict[str, Candidate] = {}
        self._settings: dict[str | None, SettingsFile | None] = {}
        self._released_seen_at: float | None = None
        # Until its first change: from when it is known to have had none.
        self.quiet_since = self.clock()
        self._searched: tuple[list[str], list[str]] = ([], [])

    def reconsider(self, jobs: list[Job], incomplete_timeout: float) -> None:
        """Looks again at everything that was passed over."""
        self.jobs, self._settling.incomplete_timeout = jobs, incomplete_timeout
        self._others.clear()
        self._settings.clear()
        self._settling.look_again()

    @property
    def due_at(self) -> float | None:
        """When a scan would have something to decide, even if nothing changes."""
        return None if self.is_unreadable else self._settling.due_at

    def scan(self) -> Iterator[bool]:
        """Pauses before each copy, yielding whether the run is live, so that other runs get their turn."""
        self.is_unreadable = False
        try:
            yield from self._scan()
        except Unreadable as error:
            # Unreadable is not gone: a server may be away for a moment.
            self.is_unreadable = True
            self.emit(Listed(self.run, [], []))
            note = unreadable_note(self.run, str(error))
            self.emit(Scanned(self.run, f"{self.run} to be readable ({error})", (note,), is_unreadable=True))

    def _list(self) -> tuple[Listing, str | None]:
        try:
            self._place.source.refresh()
            subfolders = {folder for job in self.jobs for folder in job.subfolders}
            return list_run(self._place, subfolders, lambda name: self._wanted(name, is_foreign=True)), None
        except (FileNotFoundError, NotADirectoryError):
            return Listing({}, [], {}), f"the directory {self.run} to appear"
        except OSError as error:
            raise Unreadable(error.strerror) from None

    def _require_source(self) -> None:
        """Before any verdict that an outage could have caused."""
        if failure := self._place.source.failure:
            raise Unreadable(failure.strerror)

    def _scan(self) -> Iterator[bool]:
        seen_at, (found, problem) = self.clock(), self._list()
        listing = {name: candidate for name, candidate in found.candidates.items() if self._wanted(name)}
        for name, candidate in listing.items():
            if candidate.grouping == FOLDER and (earlier := self.known.get(name) or self._just_left.get(name)):
                listing[name] = candidate.identified_like(earlier)
        self.entries = sum(len(candidate.files) for candidate in listing.values())
        if self.first_scan and sources.traits_of(self.directory).is_remote and listing:
            self.quiet_since = seen_at - min(map(self._age, listing.values()))
        self._compare(listing, seen_at)
        self._read_settings()
        self._recognise()
        first, *later = self._in_groups([each for each in listing.values() if not self._is_judged(each)])
        complete = self._complete(first, seen_at)
        likely = [*(each for each, _ in complete), *chain.from_iterable(later)]
        saves = [*likely, *(each.candidate for each in self._settling.waiting)]
        self.pins.space.note_saves(
            self.run, self.directory, [*saves, *self.known.values()] if self.first_scan else saves
        )
        live = not self.first_scan or time.time() - max((each.modified for each in likely), default=0) < _LIVE_SECONDS
        for candidate, metadata in chain(
            complete, (each for group in later for each in self._complete(group, seen_at))
        ):
            yield live
            self._take(candidate, metadata, seen_at, live)
            self._release_settled(seen_at)
        self._release_settled(seen_at)
        self.first_scan = self.at_start = False
        self.emit(self._summary(problem, found))

    def _read_settings(self) -> None:
        """After the listing and before its arrivals, so that a checkpoint finds what was written before it."""
        for name in dict.fromkeys(job.hyperparameters for job in self.jobs):
            earlier = self._settings.get(name)
            now = read_settings(self._place, name, earlier)
            self._require_source()
            self._settings[name] = now
            if now and now.found and now is not earlier:
                self.emit(Described(self.run, name or "", now.found.without_secrets(), now.state.mtime_ns / 1e9))

    def _recognise(self) -> None:
        """An earlier release could only hand these on. Those that we can now read are found anew."""
        while self.unrecognised and any(job.loads_models for job in self.jobs):
            with suppress(Exception):
                formats.examine(self._place, self.known[name := self.unrecognised.pop()])
                del self.known[name]

    def _wanted(self, name: str, *, is_foreign: bool = False) -> bool:
        if is_foreign and f"{self.state_root}/".startswith(f"{self.directory}/{name}/"):
            return False
        return any(wants(job, name, is_foreign=is_foreign) for job in self.jobs)

    def _is_not_excluded(self, name: str) -> bool:
        return any(not matches(name, job.exclude) for job in self.jobs)

    def _is_state_directory(self, folder: str) -> bool:
        return self.directory / folder == self.state_root

    def _step(self, name: str, stored: int | None) -> int:
        step = resolve_step(self.jobs[0].step if self.jobs else "auto", name, stored).number
        return -1 if step is None else step

    def _in_groups(self, new: list[Candidate]) -> list[list[Candidate]]:
        """A long backlog is examined a group at a time, in the order of its names' steps, so that scoring can begin."""
        if len(new) <= _GROUP_SIZE:
            return [new]
        steps = {each.name: self._step(each.name, None) for each in new}
        numbered = sorted((each for each in new if steps[each.name] >= 0), key=lambda each: steps[each.name])
        first, *later = (numbered[start : start + _GROUP_SIZE] for start in range(0, len(new), _GROUP_SIZE))
        return [[*(each for each in new if steps[each.name] < 0), *first], *later]

    def _complete(self, group: list[Candidate], seen_at: float) -> list[tuple[Candidate, Metadata]]:
        def order(item: tuple[Candidate, Metadata]) -> tuple[int, float, str]:
            candidate, metadata = item
            step = self._step(candidate.name, metadata.stored_step)
            return step, candidate.modified, candidate.name

        return sorted(((each, metadata) for each in group if (metadata := self._examine(each, seen_at))), key=order)

    def _compare(self, listing: dict[str, Candidate], seen_at: float) -> None:
        earlier = {name: old for name, old in self.known.items() if listing.get(name) != old}
        stale = self._settling.drop_changed(listing)
        names = [*earlier, *(each.candidate.name for each in stale)]
        self.emit(Listed(self.run, [n for n in names if n in listing], [n for n in names if n not in listing]))
        for name in earlier:
            del self.known[name]
        for each in stale:
            never_whole = (
                each.candidate.name not in listing and not each.has_failed and not self._is_remains(each.candidate)
            )
            if never_whole and not self._moved(each.candidate, listing):
                reason = f"it was deleted before it was seen complete ({each.reason})"
                self.emit(Missed(self.run, each.candidate, None, reason, False, seen_at))
        self._just_left = {**{n: c for n, c in self._just_left.items() if n in listing}, **earlier}
        self._others = {name: entry for name, entry in self._others.items() if name in listing}

    def _is_remains(self, candidate: Candidate) -> bool:
        """A trainer deletes an old checkpoint file by file, and what is left for a moment is no new one."""
        whole = self._just_left.get(candidate.name)
        return whole is not None and set(candidate.files) <= set(whole.files)

    @staticmethod
    def _moved(candidate: Candidate, listing: dict[str, Candidate]) -> bool:
        tokens = {file.token for file in candidate.files}
        return any(file.token in tokens for other in listing.values() for file in other.files)

    def _age(self, candidate: Candidate) -> float:
        """How long it is known to have stood. Later on, only our own clock is trusted."""
        return max(0.0, time.time() - candidate.changed) if self.first_scan and candidate.files else 0.0

    def _is_judged(self, candidate: Candidate) -> bool:
        return candidate.name in self.known or self._others.get(candidate.name, (None,))[0] == candidate

    def _examine(self, candidate: Candidate, now: float) -> Metadata | None:
        name = candidate.name
        if not self._settling.is_worth_a_look(name, now):
            return None
        try:
            metadata = formats.examine(self._place, candidate, accept_foreign=self._wanted(name, is_foreign=True))
            self._require_enough(candidate, metadata)
            # Otherwise the verdict may be on a later state than the one that was listed.
            if not candidate.is_unchanged(self._place):
                raise Incomplete("it is changing")
        except NotACheckpoint as verdict:
            self._require_source()
            if self._is_refused(candidate, now):
                return None
            self._others[name] = candidate, str(verdict)
            self._settling.forget(name)
        except Exception as error:  # Whatever a damaged file provokes must not stop the watching.
            reason = str(error) if isinstance(error, Incomplete) else describe(error)
            self._postpone(candidate, reason, now)
        else:
            self._require_source()  # A step that could not be read is no missing step.
            return None if self._is_refused(candidate, now) else metadata
        return None

    def _refusal(self, candidate: Candidate) -> str | None:
        for file in candidate.files:
            if error := self._place.source.refusal_of(file.name):
                return f"{file.name} cannot be read, and is scored once it can be: {error.strerror}"
        return None

    def _is_refused(self, candidate: Candidate, seen_at: float) -> bool:
        """If it is, its row says so at once, and it holds up no other."""
        if (reason := self._refusal(candidate)) and self._settling.found_refused(candidate):
            self.last_change = self.clock()
            self.emit(Missed(self.run, candidate, None, reason, True, seen_at))
        return reason is not None

    def _require_enough(self, candidate: Candidate, metadata: Metadata) -> None:
        earlier = self._just_left.get(candidate.name)
        # Without its tokeniser, say, it is still whole by its structure.
        has_lost_files = earlier and len(formats.identifying_files(candidate)) < len(formats.identifying_files(earlier))
        if candidate.grouping == FOLDER and has_lost_files and self._is_remains(candidate):
            raise NotACheckpoint
        if earlier and _may_mix_two_saves(candidate, earlier):
            raise Incomplete("only some of its shards have been overwritten")
        reasons = [metadata.format.why_companion_is_needed(job) for job in self.jobs if wants(job, candidate.name)]
        if metadata.lacks_companion and all(reasons):
            raise Incomplete(*reasons[:1])

    def _postpone(self, candidate: Candidate, reason: str, seen_at: float) -> None:
        self._require_source()
        if self._is_refused(candidate, seen_at):
            return
        if candidate.has_exact_versions and not candidate.is_unchanged(self._place):
            self._settling.changed_while_copied(candidate)
            return
        if self._settling.is_unseen(candidate.name):
            self.last_change = self.clock()
        if self._settling.found_incomplete(candidate, reason, self._age(candidate)):
            reason = f"incomplete or damaged, and unchanged for {duration(self._settling.incomplete_timeout)}: {reason}"
            self.emit(Missed(self.run, candidate, None, reason, True, seen_at))

    def _copy(self, candidate: Candidate, metadata: Metadata, live: bool) -> tuple[SavedCheckpoint, bool]:
        """Also returns whether it made a pin. Without one it is only named, and copied when it is needed."""

        def named() -> SavedCheckpoint:
            digest = self.pins.digest(self.directory, candidate, metadata)
            return SavedCheckpoint(self.run, self.directory, candidate, metadata, digest)

        if sources.traits_of(self.directory).is_remote:
            jobs = (job for job in self.jobs if wants(job, candidate.name, is_foreign=metadata.is_foreign))
            may_be_skipped = all(job.skips_some for job in jobs) and not self.pins.has(named().key)
            if may_be_skipped or self.pins.has_same_files(named()):
                return named(), False
        try:
            return self.pins.pin(self.run, self.directory, candidate, metadata, live=live), True
        except OSError:
            self._require_source()
            if self._refusal(candidate):
                raise
            return named(), False

    def _take(self, candidate: Candidate, metadata: Metadata, seen_at: float, live: bool) -> None:
        try:
            checkpoint, pinned = self._copy(candidate, metadata, live)
        except Stopped:
            return
        except Changed:
            self._note_loss(candidate, metadata, seen_at)
            return
        except (Incomplete, OSError) as error:
            self._postpone(candidate, str(error), seen_at)
            return
        self.known[candidate.name] = candidate
        if not self.first_scan:
            self.last_change = self.clock()
        arrival, earlier = Arrived(checkpoint, seen_at, pinned, self.at_start), self._just_left.get(candidate.name)
        self._settling.copied(checkpoint, arrival, stood_since=seen_at - self._age(candidate), earlier=earlier)

    def _fate(self, candidate: Candidate) -> str | None:
        """None when its content is probably still there, as after `chmod` or `cp -p`."""
        try:
            states = [(file, (self._place / file.name).state()) for file in formats.identifying_files(candidate)]
        except OSError:
            return "deleted"
        return (
            "overwritten"
            if any(now.size != then.size or now.mtime_ns > then.mtime_ns for then, now in states)
            else None
        )

    def _note_loss(self, candidate: Candidate, metadata: Metadata, seen_at: float) -> None:
        fate = self._fate(candidate)
        was_still_written = fate == "overwritten" and metadata.must_settle
        if fate and not was_still_written and not was_renamed(self._place, candidate):
            reason = f"it was {fate} before it could be copied"
            self.emit(Missed(self.run, candidate, metadata.stored_step, reason, False, seen_at))
        self._settling.changed_while_copied(candidate)
        self._just_left[candidate.name] = candidate

    def _release_settled(self, listed_at: float) -> None:
        self._abandon(self._settling.abandon_half_way(self.known))
        for arrival in self._settling.release(listed_at):
            self._released_seen_at = arrival.seen_at
            self.emit(arrival)

    def close(self) -> None:
        self._abandon(self._settling.abandon_all())

    def _abandon(self, arrivals: list[Arrived]) -> None:
        for arrival in (arrival for arrival in arrivals if arrival.pinned):
            self.emit(Abandoned(arrival.checkpoint.key))

    def _notes(self, found: Listing) -> list[str]:
        unreadable = [(name, problem) for name, problem in found.unreadable.items() if self._is_not_excluded(name)]
        notes = [unreadable_note(f"{self.run}/{name}", problem) for name, problem in unreadable[:3]]
        notes += [
            unreadable_note(f"{self.run}/{each.state.name}", each.problem)
            for each in self._settings.values()
            if each and each.problem
        ]
        notes += [note for _, note in self._others.values() if note][:3]
        if (folders := found.other_folders) != self._searched[0] or not self.known:
            self._searched = folders, notes_on_folders(self.run, self._place, folders, self._is_state_directory)
        remark = next(filter(None, (each.remark_on_run(self._place) for each in formats.FORMATS)), None)
        notes += [f"{self.run} {remark}"] if remark else self._searched[1]
        if note := unknown_format_note(self.run, self._others):
            notes.append(note)
        elif self._others and not self.known and any(not job.loads_models and not job.include for job in self.jobs):
            name = next(iter(self._others))
            notes.append(f"{self.run}/{name} is in no format that we read; `include` hands it to the job")
        return notes

    def _summary(self, problem: str | None, found: Listing) -> Scanned:
        waiting, copied = self._settling.waiting, self._settling.next_to_release
        if waiting:
            problem = f"{waiting[0].candidate.name} to be complete ({waiting[0].reason})"
        elif copied:
            problem = f"{copied.checkpoint.name} to stand unchanged"
        elif not self.known and not problem:
            problem = f"the first checkpoint in {self.run}"
        is_split = copied is not None and copied.ticket.seen_at == self._released_seen_at
        return Scanned(self.run, problem, tuple(self._notes(found)), bool(waiting or copied), is_split, bool(copied))
