"""Finds what a pattern matches in a bucket. The functions that ask the server raise Unreachable."""

import glob
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from orchestrator.checkpoints.sources.stores import Item, Unreachable, plain_key, store_of
from orchestrator.core.paths import absolute, bucket_parts


def matches(parts: tuple[str, ...], patterns: tuple[str, ...]) -> bool:
    """Returns whether the parts of a path match those of a glob. `**` stands for any number of parts."""
    if not patterns:
        return not parts
    if patterns[0] == "**":
        return any(matches(parts[skipped:], patterns[1:]) for skipped in range(len(parts) + 1))
    if not parts:
        return False
    is_hidden = parts[0].startswith(".") and not patterns[0].startswith(".")
    return not is_hidden and fnmatchcase(parts[0], patterns[0]) and matches(parts[1:], patterns[1:])


def _split(pattern: str) -> tuple[Path, tuple[str, ...]]:
    """Splits a pattern into the folder that it names in full, and the parts from the first wildcard on."""
    parts = absolute(pattern).parts
    fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
    return Path(*fixed), parts[len(fixed) :]


def note_spelling(pattern: str) -> None:
    """Tells the store how a pattern spells its folder.

    A path has no `//` or `/./`, but the keys of a folder that is typed with them do.
    """
    scheme, _, rest = pattern.partition("://")
    bucket, *parts = rest.rstrip("/").split("/")
    fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
    if {"", "."}.intersection(fixed):
        store_of(scheme, bucket).note_spelling("/".join(fixed) + "/")


def _list(folder: Path, *, is_flat: bool) -> tuple[list[tuple[Path | None, Item]], list[Path]]:
    """Returns the objects, each with its path if it can have one, and the folders."""
    scheme, bucket, key = bucket_parts(folder)
    store = store_of(scheme, bucket)
    root = Path(*folder.parts[:3])
    items: dict[Item, str | None] = {}
    folders = set()
    waiting = store.prefixes_of(key)
    while waiting:
        page = store.list(waiting.pop(), is_flat=is_flat)
        items |= {item: plain_key(item.key) for item in page.items if not item.key.endswith("/")}
        for prefix in page.folders:
            if (plain := plain_key(prefix)) == key:
                waiting.append(prefix)
            elif plain is not None:
                store.note_spelling(prefix)
                folders.add(root / plain)
    objects = [(root / plain if plain else None, item) for item, plain in items.items()]
    return objects, sorted(folders)


def _folders_of(item: Item, root: Path) -> list[Path]:
    """Returns every folder above an object, and tells the store if its key spells them unusually."""
    scheme, bucket, _ = bucket_parts(root)
    parts = item.key.split("/")
    prefixes = ["/".join(parts[:depth]) + "/" for depth in range(1, len(parts))]
    if plain_key(item.key) != item.key:
        for prefix in prefixes:
            store_of(scheme, bucket).note_spelling(prefix)
    return [root, *(root / plain for prefix in prefixes if (plain := plain_key(prefix)))]


def matching_folders(pattern: str) -> list[Path]:
    """Returns the folders that a pattern matches.

    It makes one request for each folder that a wildcard looks into, and `**` lists every key below it.
    """
    note_spelling(pattern)
    fixed, rest = _split(pattern)
    if "**" in rest:
        root = Path(*fixed.parts[:3])
        objects, _ = _list(fixed, is_flat=True)
        folders = (folder for _, item in objects for folder in _folders_of(item, root))
        below = {folder for folder in folders if folder.is_relative_to(fixed)}
        return sorted(folder for folder in below if matches(folder.relative_to(fixed).parts, rest))
    found = [fixed]
    for part in rest:
        children = (child for folder in found for child in _list(folder, is_flat=False)[1])
        found = [child for child in children if matches((child.name,), (part,))]
    return sorted(found)


def _by_path(objects: list[tuple[Path | None, Item]]) -> dict[Path, Item]:
    """Returns the objects by their paths. Raises Unreachable if one has no path, or shares it with another."""
    found: dict[Path, Item] = {}
    for path, item in objects:
        if path is None or path in found:
            raise Unreachable(f"the key {item.key} has no name of its own as a path; upload it under another")
        found[path] = item
    return found


def matching_objects(pattern: str) -> dict[Path, Item]:
    """Returns the object of that name, or those below that folder, or those that the wildcards match."""
    note_spelling(pattern)
    fixed, rest = _split(pattern)
    if rest:
        below = _list(fixed, is_flat=True)[0]
        return _by_path(
            [(path, item) for path, item in below if not path or matches(path.relative_to(fixed).parts, rest)]
        )
    scheme, bucket, key = bucket_parts(fixed)
    key_as_typed = pattern.partition(f"://{bucket}/")[2].rstrip("/") or key
    for spelling in dict.fromkeys([key, key_as_typed]):
        named = [item for item in store_of(scheme, bucket).list(spelling, is_flat=False).items if item.key == spelling]
        if named:
            return {fixed: named[0]}
    return _by_path(_list(fixed, is_flat=True)[0])
