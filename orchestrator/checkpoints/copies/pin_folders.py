"""Reads, copies, moves and deletes the folders of pins, also where no daemon runs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.checkpoints.copies.copying import (
    names_in_copy,
)
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.files import drafts, own_files

PIN_NAME = re.compile(r"[0-9a-f]{32}")


def read_pin_record(pin: Path) -> SavedCheckpoint | None:
    """Returns the checkpoint that a pin's record describes, or None if the record is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return SavedCheckpoint.from_json((pin / "found.json").read_text())
    return None


def pins_in(root: Path) -> Iterator[tuple[Path, SavedCheckpoint]]:
    """Yields each pin's folder, with what it is a copy of."""
    for record in list(root.glob("*/found.json")):
        if PIN_NAME.fullmatch(record.parent.name) and (checkpoint := read_pin_record(record.parent)):
            yield record.parent, checkpoint


def ensure_file_list(pin: Path, checkpoint: SavedCheckpoint) -> None:
    """Writes the list of our files for a pin of formats 0001 to 0004, which has none, from the names in its record."""
    if not own_files.read_list(pin / "files"):
        own_files.record(pin / "files", names_in_copy(checkpoint.candidate))


def copy_pin(pin: Path, checkpoint: SavedCheckpoint, target: Path) -> None:
    """Makes the same pin in `target`, by links to its files."""
    ensure_file_list(pin, checkpoint)
    own_files.link(pin / "files", target / "files")
    (target / "found.json").write_text(checkpoint.to_json())
    if (pin / "whole").exists():
        (target / "whole").touch()


def remove_pin(pin: Path) -> None:
    """Deletes a pin's folder. The record is deleted first, so that what a crash leaves is no pin."""
    with suppress(OSError):
        for name in ("found.json", "whole"):
            (pin / name).unlink(missing_ok=True)
        own_files.remove(pin / "files")
        pin.rmdir()


def move_pins(root: Path, moved: dict[str, tuple[str, Path]]) -> None:
    """Rewrites and renames the pins of runs that have moved.

    It must be called before any `Pins` has them. `moved` gives each run's new name and directory, by its old name.
    """
    for pin, checkpoint in pins_in(root):
        with suppress(OSError, KeyError):
            name, directory = moved[checkpoint.run]
            checkpoint = replace(checkpoint, run=name, directory=directory)
            drafts.write_atomically(pin / "found.json", checkpoint.to_json().encode())
            pin.rename(root / checkpoint.key)


def pins_with_originals(root: Path) -> list[Path]:
    """Returns the folders of the pins whose originals are still there, unchanged."""
    return [pin for pin, checkpoint in pins_in(root) if checkpoint.is_unchanged]
