"""What `torch.save` writes, which Lightning's `.ckpt` is too: a zip, or before 1.6 a row of pickles."""

import re
from typing import Any

from orchestrator.checkpoints import steps
from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.formats import zips
from orchestrator.checkpoints.formats.base import (
    FOR_TRAINING,
    STEP_KEYS,
    TORCH,
    Format,
    Incomplete,
    Metadata,
    NotACheckpoint,
    as_step,
)
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits

_FIRST_MEMBER = re.compile(r"[^/]*/(data\.pkl|version|byteorder|\.format_version|data/\d+)")
# The number that the older layout pickles first.
_OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "QInt32": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_ELEMENT_BYTES |= {"ComplexDouble": 16, "ComplexFloat": 8}


def _read_pickle(*arguments: Any) -> Any:
    # The import needs NumPy, which the reading commands are spared.
    from orchestrator.checkpoints.parsers.pickles import read_inert

    return read_inert(*arguments)


def _read_zip(path: SourcePath) -> Any:
    """Returns what was saved in the zip layout, or an empty dict if its pickle is too large or cannot be followed."""
    with zips.open_whole(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "constants.pkl" in members:
            raise NotACheckpoint(f"{path.name} is TorchScript, which is code; save the model's state_dict() instead")
        if "data.pkl" not in members:
            raise NotACheckpoint
        if members["data.pkl"].file_size > limits.HEADER_BYTES:
            return {}
        content = archive.read(members["data.pkl"])
        try:
            return _read_pickle(content)
        except ValueError:  # Its checksum was right, so it is whole, but only running it would read it.
            return {}


def _read_old_layout(path: SourcePath, size: int) -> Any:
    """Returns what was saved in the layout from before 1.6.

    Raises Incomplete if the file is cut short. That layout has no end record, but its pickles say how many bytes follow
    them.
    """
    lengths = {}

    def note_storage(reference: Any) -> None:
        if reference[0] == "storage":
            _, kind, key, _, count = reference[:5]
            lengths[key] = 8 + count * _ELEMENT_BYTES.get(kind.name.removesuffix("Storage"), 1)

    try:
        with path.open() as file:
            _magic, _protocol, _system, saved, _keys = (_read_pickle(file, note_storage) for _ in range(5))
            expected = file.tell() + sum(lengths.values())
    except ValueError as error:
        raise Incomplete(str(error)) from None
    if size < expected:
        raise Incomplete(f"it has {size} of {expected} bytes")
    return saved


def read_saved(path: SourcePath) -> tuple[Any] | None:
    """Returns what was saved, with stand-ins for all objects, or None for a file of another kind.

    The content is wrapped in a tuple, since it may itself be None.
    """
    if _FIRST_MEMBER.fullmatch(zips.first_member(path) or ""):
        return (_read_zip(path),)
    head = path.read_bytes(32)
    if head[:1] == b"\x80" and _OLD_MAGIC in head:
        return (_read_old_layout(path, path.state().size),)
    return None


def verify_saved(path: SourcePath) -> None:
    """Checks a file against its checksums if it is a zip, and raises Incomplete if they do not match."""
    if zips.first_member(path) is not None:
        zips.verify(path)


def _may_hold_weights(saved: Any) -> bool:
    """Returns whether what was saved is or holds a mapping, other than a lone tensor or an optimiser's state."""
    if isinstance(saved, list | tuple):
        return any(map(_may_hold_weights, saved))
    is_tensor = getattr(saved, "name", "").startswith("_rebuild")
    return isinstance(saved, dict) and not is_tensor and "param_groups" not in saved


def _stored_step(saved: dict[Any, Any], keys: tuple[str, ...]) -> int | None:
    """Returns the first number that is stored under one of the keys, as a step."""
    from orchestrator.checkpoints.parsers.pickles import as_numbers

    values = (as_numbers(saved.get(key)) for key in keys)
    return next((as_step(value) for value in values if type(value) in (int, float)), None)


def _parameter_groups(saved: dict[Any, Any]) -> Any:
    """Returns the `param_groups` of the first optimiser that was saved, by itself or at the head of a list."""
    for value in saved.values():
        entry = value[0] if isinstance(value, list) and value else value
        if isinstance(entry, dict) and "param_groups" in entry:
            return entry["param_groups"]
    return None


def _learning_rate(saved: dict[Any, Any]) -> float | None:
    groups = _parameter_groups(saved)
    if not isinstance(groups, list) or not groups or not isinstance(groups[0], dict):
        return None
    rate = groups[0].get("lr")
    return rate if isinstance(rate, float) else None


class TorchFile(Format):
    """A file that `torch.save` wrote."""

    name = "torch"
    backend = TORCH
    named_like = r"\.(pt|pth|pth\.tar)"
    shares_its_names = True

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        path = directory / candidate.name
        if candidate.grouping != FILE:
            return None
        if FOR_TRAINING.fullmatch(path.name):
            raise NotACheckpoint
        found = read_saved(path)
        if found is None:
            return None
        (content,) = found
        if not _may_hold_weights(content):
            raise NotACheckpoint
        saved = content if isinstance(content, dict) else {}
        # An epoch is coarser than whatever the name counts.
        keys = STEP_KEYS if steps.step_in_name(path.name) is not None else (*STEP_KEYS, "epoch")
        return Metadata(self, _stored_step(saved, keys), _learning_rate(saved))

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        verify_saved(directory / candidate.name)
