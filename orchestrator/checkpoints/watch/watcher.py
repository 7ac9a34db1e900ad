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
from orchestrator.checkpoints.watch.events import (
    Abandoned,
    Arrived,
    Event,
    HyperparametersRead,
    Listed,
    Missed,
    Scanned,
)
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
    """Returns whether only some of the shards of `earlier` have been overwritten so far.

    An old shard stands whole until all of the new one is there. On a disk, the index is written after them all.
    """
    before = {(file.name, file.size, file.mtime_ns) for file in earlier.files}
    shards = [file for file in candidate.essentials if _SHARD.search(file.name)]
    are_old = [(file.name, file.size, file.mtime_ns) in before for file in shards]
    if all(are_old) or not any(are_old):
        return False
    indexed_at = max((file.mtime_ns for file in candidate.files if file.name.endswith(_INDEXES)), default=0)
    return candidate.has_exact_versions or indexed_at < max(file.mtime_ns for file in shards)


class Unreadable(Exception):
    """The run cannot be read, which ends the scan. The next scan takes up what is left."""


@dataclass(kw_only=True)
class RunWatcher:
    """Scans one run, pins its complete checkpoints, and reports what it finds through `emit`."""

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
        self._source_path = sources.locate(self.directory)
        self._settling = Settling[Arrived](self.clock, math.inf)
        # By name, each candidate that was judged to be no checkpoint, with any message for the user.
        self._non_checkpoints: dict[str, tuple[Candidate, str]] = {}
        # By name, the last whole version of what is now half deleted or half overwritten.
        self._last_whole: dict[str, Candidate] = {}
        self._settings: dict[str | None, SettingsFile | None] = {}
        self._released_seen_at: float | None = None
        # Until its first change: from when it is known to have had none.
        self.quiet_since = self.clock()
        # The folders that were last searched for overlooked checkpoints, and the notes from that search.
        self._searched_folders: list[str] = []
        self._folder_notes: list[str] = []

    def reconsider(self, jobs: list[Job], incomplete_timeout: float) -> None:
        """Takes on new jobs and a new timeout, and has the next scan examine again all that was passed over."""
        self.jobs = jobs
        self._settling.incomplete_timeout = incomplete_timeout
        self._non_checkpoints.clear()
        self._settings.clear()
        self._settling.look_again()

    @property
    def due_at(self) -> float | None:
        """The time at which a scan would have something to decide, even if nothing changes."""
        return None if self.is_unreadable else self._settling.due_at

    def scan(self) -> Iterator[bool]:
        """Scans the run once. It yields whether the run is live before each copy, so that other runs get their turn."""
        self.is_unreadable = False
        try:
            yield from self._scan()
        except Unreadable as error:
            # Nothing is reported as gone, since a server may be away for a moment.
            self.is_unreadable = True
            self.emit(Listed(self.run, [], []))
            note = unreadable_note(self.run, str(error))
            self.emit(Scanned(self.run, f"{self.run} to be readable ({error})", (note,), is_unreadable=True))

    def _list(self) -> tuple[Listing, str | None]:
        """Returns the run's listing, and what to wait for if its directory is missing. Raises Unreadable."""
        try:
            self._source_path.source.refresh()
            subfolders = {folder for job in self.jobs for folder in job.subfolders}
            return list_run(self._source_path, subfolders, lambda name: self._is_wanted(name, is_foreign=True)), None
        except (FileNotFoundError, NotADirectoryError):
            return Listing({}, [], {}), f"the directory {self.run} to appear"
        except OSError as error:
            raise Unreadable(error.strerror) from None

    def _require_source(self) -> None:
        """Raises Unreadable if the source has failed. It is called before any verdict that an outage could cause."""
        if failure := self._source_path.source.failure:
            raise Unreadable(failure.strerror)

    def _scan(self) -> Iterator[bool]:
        """Lists the run, reports what has changed, and copies and releases what is complete."""
        seen_at = self.clock()
        found, problem = self._list()
        listing = self._wanted_candidates(found)
        self.entries = sum(len(candidate.files) for candidate in listing.values())
        if self.first_scan and sources.traits_of(self.directory).is_remote and listing:
            self.quiet_since = seen_at - min(map(self._age, listing.values()))
        self._drop_changed(listing, seen_at)
        self._read_settings(found)
        self._forget_recognised()
        new = [candidate for candidate in listing.values() if not self._is_judged(candidate)]
        first_group, *later_groups = self._split_backlog(new)
        complete = self._find_complete(first_group, seen_at)
        # The later groups have not been examined yet, so all of them are taken for checkpoints.
        likely = [candidate for candidate, _ in complete]
        likely += chain.from_iterable(later_groups)
        self._note_saves(likely, listing)
        newest = max((candidate.modified for candidate in likely), default=0)
        live = not self.first_scan or time.time() - newest < _LIVE_SECONDS
        # A later group is examined only once those before it have been copied.
        complete_later = chain.from_iterable(self._find_complete(group, seen_at) for group in later_groups)
        for candidate, metadata in chain(complete, complete_later):
            yield live
            self._admit(candidate, metadata, seen_at, live, len(new))
            self._release_settled(seen_at)
        self._release_settled(seen_at)
        self.first_scan = self.at_start = False
        self.emit(self._summary(problem, found))

    def _wanted_candidates(self, found: Listing) -> dict[str, Candidate]:
        """Returns the candidates that some job wants. A folder that was seen before is identified as it was then."""
        listing = {name: candidate for name, candidate in found.candidates.items() if self._is_wanted(name)}
        for name, candidate in listing.items():
            if candidate.grouping != FOLDER:
                continue
            earlier = self.known.get(name) or self._last_whole.get(name)
            if earlier:
                listing[name] = candidate.identified_like(earlier)
        return listing

    def _note_saves(self, new: list[Candidate], listing: dict[str, Candidate]) -> None:
        """Tells the account of the disk about the trainer's saves, so that room is left for its next ones."""
        saves = [*new, *self.known.values()] if self.first_scan else new
        unfinished = [each.candidate for each in self._settling.waiting]
        self.pins.space.note_saves(self.run, self.directory, saves, listing.values(), unfinished)

    def _read_settings(self, found: Listing) -> None:
        """Reads the run's files of hyperparameters, and reports those that are new or changed.

        This comes after the listing and before its arrivals, so that a checkpoint finds what was written before it.
        """
        for name in dict.fromkeys(job.hyperparameters for job in self.jobs):
            earlier = self._settings.get(name)
            current = read_settings(self._source_path, name, earlier, found.candidates.values())
            self._require_source()
            self._settings[name] = current
            if current and current.found and current is not earlier:
                modified = current.state.mtime_ns / 1e9
                self.emit(HyperparametersRead(self.run, name or "", current.found.without_secrets(), modified))

    def _forget_recognised(self) -> None:
        """Forgets the checkpoints that were stored as foreign but are in a known format, so that they are found anew.

        An earlier release, which lacked the format, could only hand them to a job's own code.
        """
        while self.unrecognised and any(job.loads_models for job in self.jobs):
            with suppress(Exception):
                name = self.unrecognised.pop()
                formats.examine(self._source_path, self.known[name])
                del self.known[name]

    def _is_wanted(self, name: str, *, is_foreign: bool = False) -> bool:
        if is_foreign and f"{self.state_root}/".startswith(f"{self.directory}/{name}/"):
            return False
        return any(wants(job, name, is_foreign=is_foreign) for job in self.jobs)

    def _is_not_excluded(self, name: str) -> bool:
        return any(not matches(name, job.exclude) for job in self.jobs)

    def _is_state_directory(self, folder: str) -> bool:
        return self.directory / folder == self.state_root

    def _sorting_step(self, name: str, stored: int | None) -> int:
        """Returns the step to sort a checkpoint by, which is -1 if it has none."""
        rule = self.jobs[0].step if self.jobs else "auto"
        step = resolve_step(rule, name, stored).number
        return -1 if step is None else step

    def _split_backlog(self, new: list[Candidate]) -> list[list[Candidate]]:
        """Splits a long backlog into groups, in the order of the steps in its names.

        The groups are examined one at a time, so that scoring can begin early.
        """
        if len(new) <= _GROUP_SIZE:
            return [new]
        steps = {each.name: self._sorting_step(each.name, None) for each in new}
        numbered = sorted((each for each in new if steps[each.name] >= 0), key=lambda each: steps[each.name])
        unnumbered = [each for each in new if steps[each.name] < 0]
        first, *later = (numbered[start : start + _GROUP_SIZE] for start in range(0, len(new), _GROUP_SIZE))
        return [unnumbered + first, *later]

    def _find_complete(self, group: list[Candidate], seen_at: float) -> list[tuple[Candidate, Metadata]]:
        """Examines the candidates, and returns the complete ones with their metadata, in step order."""

        def order(item: tuple[Candidate, Metadata]) -> tuple[int, float, str]:
            candidate, metadata = item
            step = self._sorting_step(candidate.name, metadata.stored_step)
            return step, candidate.modified, candidate.name

        complete = []
        for candidate in group:
            if metadata := self._examine(candidate, seen_at):
                complete.append((candidate, metadata))
        return sorted(complete, key=order)

    def _drop_changed(self, listing: dict[str, Candidate], seen_at: float) -> None:
        """Reports and forgets the candidates that have changed or vanished since the last listing."""
        earlier = {name: old for name, old in self.known.items() if listing.get(name) != old}
        stale = self._settling.drop_changed(listing)
        names = [*earlier, *(each.candidate.name for each in stale)]
        changed = [name for name in names if name in listing]
        vanished = [name for name in names if name not in listing]
        self.emit(Listed(self.run, changed, vanished))
        for name in earlier:
            del self.known[name]
        for unfinished in stale:
            candidate = unfinished.candidate
            if candidate.name in listing or unfinished.has_failed:
                continue
            if not self._is_remnant(candidate) and not self._was_moved(candidate, listing):
                reason = f"it was deleted before it was seen complete ({unfinished.reason})"
                self.emit(Missed(self.run, candidate, None, reason, damaged=False, seen_at=seen_at))
        still_listed = {name: whole for name, whole in self._last_whole.items() if name in listing}
        self._last_whole = still_listed | earlier
        self._non_checkpoints = {name: entry for name, entry in self._non_checkpoints.items() if name in listing}

    def _is_remnant(self, candidate: Candidate) -> bool:
        """Returns whether a candidate is only what is left of a whole checkpoint.

        A trainer deletes an old checkpoint file by file, and what is left for a moment is no new one.
        """
        whole = self._last_whole.get(candidate.name)
        return whole is not None and set(candidate.files) <= set(whole.files)

    @staticmethod
    def _was_moved(candidate: Candidate, listing: dict[str, Candidate]) -> bool:
        """Returns whether any of a candidate's files is listed under another name."""
        tokens = {file.token for file in candidate.files}
        return any(file.token in tokens for other in listing.values() for file in other.files)

    def _age(self, candidate: Candidate) -> float:
        """Returns how long a candidate is known to have stood. After the first scan, only our own clock is trusted."""
        return max(0.0, time.time() - candidate.changed) if self.first_scan and candidate.files else 0.0

    def _is_judged(self, candidate: Candidate) -> bool:
        """Returns whether this version of a candidate is already known to be a checkpoint, or to be none."""
        if candidate.name in self.known:
            return True
        verdict = self._non_checkpoints.get(candidate.name)
        return verdict is not None and verdict[0] == candidate

    def _examine(self, candidate: Candidate, now: float) -> Metadata | None:
        """Returns a candidate's metadata if it is a complete checkpoint. Otherwise it records why, and returns None."""
        name = candidate.name
        if not self._settling.is_worth_a_look(name, now):
            return None
        try:
            metadata = formats.examine(
                self._source_path, candidate, accept_foreign=self._is_wanted(name, is_foreign=True)
            )
            self._require_enough(candidate, metadata)
            # Otherwise the verdict may be on a later state than the one that was listed.
            if not candidate.is_unchanged(self._source_path):
                raise Incomplete("it is changing")
        except NotACheckpoint as verdict:
            self._require_source()
            if self._check_refusal(candidate, now):
                return None
            self._non_checkpoints[name] = candidate, str(verdict)
            self._settling.forget(name)
        except Exception as error:  # Whatever a damaged file provokes must not stop the watching.
            reason = str(error) if isinstance(error, Incomplete) else describe(error)
            self._postpone(candidate, reason, now)
        else:
            self._require_source()  # A step that could not be read is no missing step.
            self._non_checkpoints.pop(name, None)  # It may have looked like none while it was empty.
            return None if self._check_refusal(candidate, now) else metadata
        return None

    def _refusal(self, candidate: Candidate) -> str | None:
        """Returns why one of a candidate's files may not be read, or None if all may be."""
        for file in candidate.files:
            if error := self._source_path.source.refusal_of(file.name):
                return f"{file.name} cannot be read, and is scored once it can be: {error.strerror}"
        return None

    def _check_refusal(self, candidate: Candidate, seen_at: float) -> bool:
        """Returns whether a candidate may not be read, and reports that the first time.

        Its row then says so at once, and it holds up no other checkpoint.
        """
        reason = self._refusal(candidate)
        if reason and self._settling.found_refused(candidate):
            self.last_change = self.clock()
            self.emit(Missed(self.run, candidate, None, reason, damaged=True, seen_at=seen_at))
        return reason is not None

    def _require_enough(self, candidate: Candidate, metadata: Metadata) -> None:
        """Raises Incomplete or NotACheckpoint if a candidate that is whole by its structure still lacks something.

        It may be half deleted, half overwritten, or without a companion that every job needs.
        """
        earlier = self._last_whole.get(candidate.name)
        # Without its tokeniser, say, it is still whole by its structure.
        has_lost_files = earlier and len(formats.identifying_files(candidate)) < len(formats.identifying_files(earlier))
        if candidate.grouping == FOLDER and has_lost_files and self._is_remnant(candidate):
            raise NotACheckpoint
        if earlier and _may_mix_two_saves(candidate, earlier):
            raise Incomplete("only some of its shards have been overwritten")
        reasons = [metadata.format.why_companion_is_needed(job) for job in self.jobs if wants(job, candidate.name)]
        if metadata.lacks_companion and all(reasons):
            raise Incomplete(*reasons[:1])

    def _postpone(self, candidate: Candidate, reason: str, seen_at: float) -> None:
        """Leaves an incomplete candidate for a later scan, and reports it as damaged once the timeout has passed."""
        self._require_source()
        if self._check_refusal(candidate, seen_at):
            return
        if candidate.has_exact_versions and not candidate.is_unchanged(self._source_path):
            self._settling.changed_while_copied(candidate)
            return
        if self._settling.is_unseen(candidate.name):
            self.last_change = self.clock()
        if self._settling.found_incomplete(candidate, reason, self._age(candidate)):
            reason = f"incomplete or damaged, and unchanged for {duration(self._settling.incomplete_timeout)}: {reason}"
            self.emit(Missed(self.run, candidate, None, reason, damaged=True, seen_at=seen_at))

    def _copy(self, candidate: Candidate, metadata: Metadata, live: bool) -> tuple[SavedCheckpoint, bool]:
        """Returns the checkpoint, and whether a pin was made. Without a pin, it is copied when it is needed."""

        def without_pin() -> SavedCheckpoint:
            digest = self.pins.digest(self.directory, candidate, metadata)
            return SavedCheckpoint(self.run, self.directory, candidate, metadata, digest)

        if sources.traits_of(self.directory).is_remote:
            jobs = (job for job in self.jobs if wants(job, candidate.name, is_foreign=metadata.is_foreign))
            may_be_skipped = all(job.skips_some for job in jobs) and not self.pins.has(without_pin().key)
            if may_be_skipped or self.pins.has_same_files(without_pin()):
                return without_pin(), False
        try:
            return self.pins.pin(self.run, self.directory, candidate, metadata, live=live), True
        except OSError:
            self._require_source()
            if self._refusal(candidate):
                raise
            return without_pin(), False

    def _admit(self, candidate: Candidate, metadata: Metadata, seen_at: float, live: bool, scan_size: int) -> None:
        """Copies a complete candidate and queues its arrival, or records why it could not be copied."""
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
        arrival = Arrived(checkpoint, seen_at, pinned, self.at_start, scan_size)
        earlier = self._last_whole.get(candidate.name)
        self._settling.copied(checkpoint, arrival, stood_since=seen_at - self._age(candidate), earlier=earlier)

    def _fate(self, candidate: Candidate) -> str | None:
        """Returns "deleted" or "overwritten", or None if the content seems intact, as after `chmod` or `cp -p`."""
        try:
            states = [(file, (self._source_path / file.name).state()) for file in formats.identifying_files(candidate)]
        except OSError:
            return "deleted"
        if any(now.size != then.size or now.mtime_ns > then.mtime_ns for then, now in states):
            return "overwritten"
        return None

    def _note_loss(self, candidate: Candidate, metadata: Metadata, seen_at: float) -> None:
        """Records that a candidate changed while it was copied, and reports it as missed if its content is lost."""
        fate = self._fate(candidate)
        was_still_written = fate == "overwritten" and metadata.must_settle
        if fate and not was_still_written and not was_renamed(self._source_path, candidate):
            reason = f"it was {fate} before it could be copied"
            self.emit(Missed(self.run, candidate, metadata.stored_step, reason, damaged=False, seen_at=seen_at))
        self._settling.changed_while_copied(candidate)
        self._last_whole[candidate.name] = candidate

    def _release_settled(self, listed_at: float) -> None:
        """Abandons the copies of half-way states, and reports the arrival of those that have stood long enough."""
        self._abandon(self._settling.abandon_half_way(self.known))
        for arrival in self._settling.release(listed_at):
            self._released_seen_at = arrival.seen_at
            self.emit(arrival)

    def close(self) -> None:
        """Abandons the copies that are still settling."""
        self._abandon(self._settling.abandon_all())

    def _abandon(self, arrivals: list[Arrived]) -> None:
        for arrival in arrivals:
            if arrival.pinned:
                self.emit(Abandoned(arrival.checkpoint.key))

    def _notes(self, found: Listing) -> list[str]:
        """Returns notes for the user on what lies in the run and cannot be read or gets no score."""
        unreadable = [(name, problem) for name, problem in found.unreadable.items() if self._is_not_excluded(name)]
        notes = [unreadable_note(f"{self.run}/{name}", problem) for name, problem in unreadable[:3]]
        for settings in self._settings.values():
            if settings and settings.problem:
                notes.append(unreadable_note(f"{self.run}/{settings.state.name}", settings.problem))
        notes += [note for _, note in self._non_checkpoints.values() if note][:3]
        folders = found.other_folders
        if folders != self._searched_folders or not self.known:
            self._folder_notes = notes_on_folders(self.run, self._source_path, folders, self._is_state_directory)
            self._searched_folders = folders
        remarks = (each.remark_on_run(self._source_path) for each in formats.FORMATS)
        if remark := next(filter(None, remarks), None):
            notes.append(f"{self.run} {remark}")
        else:
            notes += self._folder_notes
        if note := unknown_format_note(self.run, self._non_checkpoints):
            notes.append(note)
        elif (
            self._non_checkpoints
            and not self.known
            and any(not job.loads_models and not job.include for job in self.jobs)
        ):
            name = next(iter(self._non_checkpoints))
            notes.append(f"{self.run}/{name} is in no format that we read; `include` hands it to the job")
        return notes

    def _summary(self, problem: str | None, found: Listing) -> Scanned:
        """Returns the event that ends a scan, which says what the run is waiting for."""
        waiting = self._settling.waiting
        copied = self._settling.next_to_release
        if waiting:
            problem = f"{waiting[0].candidate.name} to be complete ({waiting[0].reason})"
        elif copied:
            problem = f"{copied.checkpoint.name} to stand unchanged"
        elif not self.known and not problem:
            problem = f"the first checkpoint in {self.run}"
        is_split = copied is not None and copied.ticket.seen_at == self._released_seen_at
        notes = tuple(self._notes(found))
        folders = [candidate for candidate in found.candidates.values() if candidate.grouping == FOLDER]
        folders.sort(key=lambda folder: folder.modified)
        return Scanned(
            self.run,
            problem,
            notes,
            undecided=bool(waiting or copied),
            is_split=is_split,
            settling=bool(copied),
            undecided_names=self._settling.undecided_names,
            checkpoint_folders=tuple(folder.name for folder in folders),
        )
