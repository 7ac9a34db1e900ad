"""Groups a directory's entries into candidates, from their names and versions alone."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic
from typing import NamedTuple

from orchestrator.checkpoints.candidate import FILE, FOLDER, Candidate
from orchestrator.checkpoints.formats import COMPANIONS, FORMATS, PASSED_OVER, identifying_files
from orchestrator.checkpoints.formats.base import Format
from orchestrator.checkpoints.sources.base import FileState, SourcePath
from orchestrator.config.jobs import Job

# These are a trainer's growing log, and what NFS leaves of a deleted file.
_NEVER_COPIED = re.compile(r"events\.out\.tfevents\.|\.nfs[0-9a-f]{8}")
_WITH_COMPANIONS = [each for each in FORMATS if type(each).companions_of is not Format.companions_of]


def matches(name: str, patterns: list[str]) -> bool:
    """Returns whether any pattern matches the name. A name in a subfolder matches by its path or by its last part."""
    spellings = (name, name.rpartition("/")[2])
    return any(spelling == pattern or fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)


def is_subfolder(folder: str, patterns: Collection[str]) -> bool:
    """Returns whether a folder matches any pattern of `subfolders`. A star never stands for a slash."""
    same_depth = (pattern for pattern in patterns if pattern.count("/") == folder.count("/"))
    return any(folder == pattern or fnmatchcase(folder, pattern) for pattern in same_depth)


def wants(job: Job, name: str, *, is_foreign: bool = False) -> bool:
    """Returns whether the job's `subfolders`, `include` and `exclude` select the checkpoint of that name.

    A foreign file, which is in none of our formats, is only for a job that names it and reads it with its own code.
    """
    if is_foreign and (job.loads_models or not job.include):
        return False
    folder = name.rpartition("/")[0]
    if folder and not is_subfolder(folder, job.subfolders):
        return False
    if name in job.subfolders:
        return False
    if job.include and not matches(name, job.include):
        return False
    return not matches(name, job.exclude)


def _files_below(folder: SourcePath, *, is_linked: bool = False) -> Iterator[tuple[FileState, bool]]:
    """Yields every file below a folder, with whether it lies in a linked folder.

    Links to folders are not followed from within a linked folder.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in list(folder.entries()):
            if _NEVER_COPIED.match(entry.name) or (entry.is_link and entry.problem):
                continue
            if entry.problem:
                raise OSError(None, f"{entry.name}: {entry.problem}")
            if not entry.is_folder:
                with suppress(FileNotFoundError, IsADirectoryError):
                    yield (folder / entry.name).state(), is_linked
            elif not (entry.is_link and is_linked):
                yield from _files_below(folder / entry.name, is_linked=is_linked or entry.is_link)


def format_claiming(folder: SourcePath) -> Format | None:
    """Returns the format that takes the whole folder for a checkpoint, or None if none does or it cannot be read."""
    with suppress(OSError):
        return next((each for each in FORMATS if each.claims_folder(folder)), None)
    return None


def _folder_candidate(directory: SourcePath, name: str, is_included: bool) -> Candidate | None:
    """Returns a folder as one candidate, or None if no format claims it and no job includes it."""
    owner = format_claiming(directory / name)
    if owner is None and not is_included:
        return None
    files = []
    extras = set()
    left_out = []
    for file, is_linked in sorted(_files_below(directory / name)):
        inner = file.name.removeprefix(f"{name}/")
        if owner and not owner.needs(inner):
            left_out.append(file)
            continue
        files.append(file)
        is_hidden = any(part.startswith(".") for part in inner.split("/"))
        if is_linked or is_hidden or (owner and not owner.identifies(inner)):
            extras.add(file.name)
    candidate = Candidate(name, FOLDER, tuple(files), tuple(left_out), frozenset(extras))
    # Temporary files alone are no checkpoint yet.
    return candidate if identifying_files(candidate) else replace(candidate, files=())


def _group_of(name: str, names: dict[str, FileState]) -> tuple[str, str]:
    """Returns the name of the candidate that a file belongs to, and its grouping."""
    groups = (each.group_of(name, names) for each in FORMATS)
    return next(filter(None, groups), (name, FILE))


def _companions_of(name: str, names: dict[str, FileState]) -> list[FileState]:
    """Returns the files among `names` that accompany the checkpoint of that name."""
    companions = [name + ending for ending in COMPANIONS]
    for file_format in _WITH_COMPANIONS:
        companions += file_format.companions_of(name, names)
    return [names[companion] for companion in companions if companion in names]


class Listing(NamedTuple):
    """What a directory holds."""

    candidates: dict[str, Candidate]
    # The folders that are no checkpoints.
    other_folders: list[str]
    # By name, why an entry cannot be read.
    unreadable: dict[str, str]


def _add_folder(listing: Listing, directory: SourcePath, name: str, is_included: bool) -> None:
    """Adds a folder to the listing, as a candidate, as another folder or as unreadable."""
    try:
        candidate = _folder_candidate(directory, name, is_included)
    except OSError as error:  # A copy would lack what cannot be listed.
        listing.unreadable[name] = str(error.strerror)
        return
    if candidate:
        listing.candidates[name] = candidate
    else:
        listing.other_folders.append(name)


def _add_files(listing: Listing, files: dict[str, FileState]) -> None:
    """Groups the files into candidates, each with its companions, and adds those to the listing."""
    groups: dict[tuple[str, str], list[FileState]] = defaultdict(list)
    for name, state in files.items():
        if not name.endswith(COMPANIONS):
            groups[_group_of(name, files)].append(state)
    for (name, grouping), members in groups.items():
        members += _companions_of(name, files)
        # Some scripts leave an empty marker file under a prefix's own name.
        if grouping != FILE or name not in listing.candidates:
            listing.candidates[name] = Candidate(name, grouping, tuple(sorted(members)))


def list_candidates(
    directory: SourcePath, is_included: Callable[[str], bool] = lambda _: False, folder: str = ""
) -> Listing:
    """Lists the directory, or one `folder` in it, and groups the entries into candidates.

    Names are relative to the directory in both cases. `is_included` says whether a folder of that name is a checkpoint
    even if no format claims it. Raises OSError if the directory or `folder` itself cannot be listed.
    """
    files: dict[str, FileState] = {}
    listing = Listing({}, [], {})
    listed = directory / folder if folder else directory
    for own_name, is_folder, _, problem in listed.entries():
        if PASSED_OVER.search(own_name):
            continue
        name = f"{folder}/{own_name}" if folder else own_name
        if problem:
            listing.unreadable[name] = problem
        elif not is_folder:
            try:
                files[name] = (directory / name).state()
            except (FileNotFoundError, IsADirectoryError):
                continue
            except OSError as error:
                listing.unreadable[name] = str(error.strerror)
        else:
            _add_folder(listing, directory, name, is_included(name))
    _add_files(listing, files)
    return listing


def _expand_subfolders(directory: SourcePath, pattern: str) -> list[str]:
    """Returns the folders that a pattern of `subfolders` matches. A glob never matches a checkpoint's own folder."""
    if not has_magic(pattern):
        return [pattern]
    parent, slash, last = pattern.rpartition("/")
    found = []
    for folder in _expand_subfolders(directory, parent):
        with suppress(FileNotFoundError, NotADirectoryError):
            entries = (directory / folder if folder else directory).entries()
            found += [folder + slash + each.name for each in entries if each.is_folder and matches(each.name, [last])]
    return [name for name in sorted(found) if not (PASSED_OVER.search(name) or format_claiming(directory / name))]


def list_run(directory: SourcePath, patterns: Collection[str], is_included: Callable[[str], bool]) -> Listing:
    """Lists a run's directory together with the subfolders that the patterns match."""
    whole = list_candidates(directory, lambda name: not is_subfolder(name, patterns) and is_included(name))
    subfolders = {folder for pattern in patterns for folder in _expand_subfolders(directory, pattern)}
    for folder in sorted(subfolders):
        with suppress(FileNotFoundError, NotADirectoryError):
            part = list_candidates(directory, is_included, folder)
            whole.candidates.update(part.candidates)
            whole.other_folders.extend(part.other_folders)
            whole.unreadable.update(part.unreadable)
    others = [name for name in whole.other_folders if not any(f"{each}/".startswith(f"{name}/") for each in subfolders)]
    return whole._replace(other_folders=others)


def was_renamed(directory: SourcePath, candidate: Candidate) -> bool:
    """Returns whether a vanished candidate's files are still there under another name, where they count as new."""
    wanted = {(file.token, file.mtime_ns) for file in candidate.files}
    with suppress(OSError):
        others = list_candidates(directory, folder=candidate.folder).candidates
        others.pop(candidate.name, None)
        return any((file.token, file.mtime_ns) in wanted for other in others.values() for file in other.files)
    return False
