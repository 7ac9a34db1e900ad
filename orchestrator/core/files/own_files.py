"""We delete or overwrite only what we wrote, as we left it.

Each folder that we fill, such as a pin, a kept copy or an evaluation's artifacts, holds a list of what we put there.
A file that is not on the list, or that has changed since, is somebody else's.
"""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import xxhash

from orchestrator.core.files.drafts import write_atomically

LIST = ".orchestrator-files.json"
_FOLDER = "folder"


class ListedFile(NamedTuple):
    """One entry of a folder's list, which says how a file looked when we had written it."""

    size: int
    mtime_ns: int
    ctime_ns: int
    # A file's digest, a link's target, or the word for a folder.
    content: str


class Proof(Enum):
    """What is enough to show that a file is unchanged. Where it fails, the content decides."""

    MODIFICATION_TIME = auto()
    CHANGE_TIME = auto()
    CONTENT = auto()


def names_in(folder: Path) -> list[str]:
    """Lists everything below a folder, the deepest first. It never follows a link out of the folder."""
    names = []
    for parent, folders, files in os.walk(folder, topdown=False):
        names += [os.path.relpath(os.path.join(parent, name), folder) for name in (*files, *folders)]
    return [name for name in names if name != LIST]


def _read_entry(path: Path) -> ListedFile:
    """Makes the list's entry for a file, a link or a folder as it is on the disk."""
    status = path.lstat()
    if stat.S_ISREG(status.st_mode):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    elif stat.S_ISLNK(status.st_mode):
        content = f"link to {os.readlink(path)}"
    elif stat.S_ISDIR(status.st_mode):
        content = _FOLDER
    else:
        content = "special"
    return ListedFile(status.st_size, status.st_mtime_ns, status.st_ctime_ns, content)


def read_list(folder: Path) -> dict[str, ListedFile]:
    """Returns a folder's list of our files. It is empty if the list is missing or cannot be read."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        stored = json.loads((folder / LIST).read_bytes())
        return {name: ListedFile(*entry) for name, entry in stored.items()}
    return {}


def _write_list(folder: Path, entries: dict[str, ListedFile]) -> None:
    write_atomically(folder / LIST, json.dumps(entries).encode())


def _with_parents(names: Iterable[str]) -> set[str]:
    """Returns these relative paths together with every folder above them."""
    return {str(path) for name in names for path in (Path(name), *Path(name).parents)}


def record(folder: Path, names: Iterable[str] | None = None) -> None:
    """Adds these files to the folder's list as they now are. By default that is everything not yet on it."""
    entries = read_list(folder)
    wanted = None if names is None else _with_parents(names)
    for name in names_in(folder):
        if name not in entries and (wanted is None or name in wanted):
            entries[name] = _read_entry(folder / name)
    _write_list(folder, entries)


def _is_unchanged(path: Path, entry: ListedFile, proof: Proof = Proof.MODIFICATION_TIME) -> bool:
    """Returns whether a file still matches its entry in the list."""
    try:
        status = path.lstat()
        is_untouched = (status.st_size, status.st_mtime_ns) == (entry.size, entry.mtime_ns)
        if proof is Proof.CHANGE_TIME:
            is_untouched = is_untouched and status.st_ctime_ns == entry.ctime_ns
        if is_untouched and proof is not Proof.CONTENT:
            return True
        # A project that was copied has other times, but its files are still ours.
        return _read_entry(path).content == entry.content
    except OSError:
        return False


def unchanged(folder: Path) -> list[str]:
    """Lists what we wrote in a folder and is as we left it, the deepest first."""
    entries = read_list(folder)
    return [name for name in names_in(folder) if name in entries and _is_unchanged(folder / name, entries[name])]


def is_damaged(folder: Path, names: Collection[str], proof: Proof) -> bool:
    """Returns whether any of these files differs from what we wrote. Files that are missing do not count.

    If none differs, and the proof is stricter than the modification time, the list gets their present times.
    """
    entries = read_list(folder)
    present = [name for name in names if name in entries and os.path.lexists(folder / name)]
    with suppress(OSError):
        before = {name: (folder / name).lstat() for name in present}
        if not all(_is_unchanged(folder / name, entries[name], proof) for name in present):
            return True
        verified = {
            name: entries[name]._replace(mtime_ns=status.st_mtime_ns, ctime_ns=status.st_ctime_ns)
            for name, status in before.items()
        }
        if proof is not Proof.MODIFICATION_TIME and entries | verified != entries:
            _write_list(folder, entries | verified)
    return False


def _drop_list(folder: Path) -> None:
    """Deletes a folder's list, unless a listed file is still there.

    The list stays while a changed file does, since it alone shows that the file is no longer ours.
    """
    files = (name for name, entry in read_list(folder).items() if entry.content != _FOLDER)
    if not any(os.path.lexists(folder / name) for name in files):
        (folder / LIST).unlink(missing_ok=True)


def delete_contents(folder: Path) -> None:
    """Deletes what we wrote in a folder, and leaves everything else."""
    for name in unchanged(folder):
        path = folder / name
        with suppress(OSError):
            if stat.S_ISDIR(path.lstat().st_mode):
                path.rmdir()
            else:
                path.unlink()
    with suppress(OSError):
        _drop_list(folder)


def remove(folder: Path) -> None:
    """Deletes what we wrote in a folder, and then the folder itself if nothing else is in it."""
    if (folder / LIST).exists():
        delete_contents(folder)
        with suppress(OSError):
            folder.rmdir()


def _in_the_way(target: Path, entries: dict[str, ListedFile]) -> list[Path]:
    """Lists what stands in `target` under the names of these entries, and may not be overwritten or merged."""
    if os.path.lexists(target) and not target.is_dir():
        return [target]
    ours = set(unchanged(target))
    obstacles = []
    for name in names_in(target):
        if name not in entries:
            continue
        is_folder = stat.S_ISDIR((target / name).lstat().st_mode)
        needs_folder = entries[name].content == _FOLDER
        if is_folder != needs_folder or not (is_folder or name in ours):
            obstacles.append(target / name)
    return obstacles


def move(source: Path, target: Path, free_room_for: Callable[[Path], object]) -> None:
    """Moves the listed files of one folder into another, over our own there.

    `free_room_for` is first given each of somebody else's files that is in the way. It must move that away, or raise.
    """
    listed = read_list(source)
    present = names_in(source)
    entries = {name: listed[name] for name in present if name in listed}
    if len(entries) == len(present) and not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
        return
    for path in _in_the_way(target, entries):
        free_room_for(path)
    _write_list(target, read_list(target) | entries)
    for name, entry in entries.items():
        if entry.content == _FOLDER:
            (target / name).mkdir(parents=True, exist_ok=True)
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (target / name).is_symlink():
            (target / name).unlink()  # Otherwise the file would be moved into a folder that the link points at.
        shutil.move(source / name, target / name)
    remove(source)


def link(source: Path, target: Path, names: Iterable[str] | None = None) -> None:
    """Fills a new folder with the listed files of another, by hard links where it can. `names` selects only some."""
    listed = read_list(source)
    wanted = listed.keys() if names is None else _with_parents(names)
    entries = {name: entry for name, entry in listed.items() if name in wanted}
    target.mkdir(parents=True)
    for name, entry in entries.items():
        if entry.content == _FOLDER:
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, target / name)
        except OSError:
            shutil.copy2(source / name, target / name)
    _write_list(target, entries)


def sync(folder: Path) -> None:
    """Flushes a folder and its listed files to the disk, so that they survive a power cut."""
    listed = [folder / name for name in read_list(folder)]
    for path in (*listed, folder / LIST, folder, folder.parent):
        if path.exists() and not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError:
                if not path.is_dir():  # Some network disks cannot sync a folder.
                    raise
            finally:
                os.close(descriptor)
