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


def _read(*arguments: Any) -> Any:
    from orchestrator.checkpoints.parsers.pickles import (
        read_inert,  # It needs NumPy, which the reading commands are spared.
    )

    return read_inert(*arguments)


def _read_zip(path: SourcePath) -> Any:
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
            return _read(content)
        except ValueError:  # Its checksum was right, so it is whole, but only running it would read it.
            return {}


def _read_old(path: SourcePath, size: int) -> Any:
    """It has no end record, but its pickles say how many bytes follow them."""
    lengths = {}

    def note_storage(reference: Any) -> None:
        if reference[0] == "storage":
            _, kind, key, _, count = reference[:5]
            lengths[key] = 8 + count * _ELEMENT_BYTES.get(kind.name.removesuffix("Storage"), 1)

    try:
        with path.open() as file:
            _magic, _protocol, _system, saved, _keys = (_read(file, note_storage) for _ in range(5))
            expected = file.tell() + sum(lengths.values())
    except ValueError as error:
        raise Incomplete(str(error)) from None
    if size < expected:
        raise Incomplete(f"it has {size} of {expected} bytes")
    return saved


def read_saved(path: SourcePath) -> tuple[Any] | None:
    """What was saved, with stand-ins for all objects. None for a file of another kind."""
    if _FIRST_MEMBER.fullmatch(zips.first_member(path) or ""):
        return (_read_zip(path),)
    head = path.read_bytes(32)
    return (_read_old(path, path.state().size),) if head[:1] == b"\x80" and _OLD_MAGIC in head else None


def verify_saved(path: SourcePath) -> None:
    if zips.first_member(path) is not None:
        zips.verify(path)


def _may_hold_weights(saved: Any) -> bool:
    if isinstance(saved, list | tuple):
        return any(map(_may_hold_weights, saved))
    is_tensor = getattr(saved, "name", "").startswith("_rebuild")
    return isinstance(saved, dict) and not is_tensor and "param_groups" not in saved


def _count(saved: dict[Any, Any], keys: tuple[str, ...]) -> int | None:
    from orchestrator.checkpoints.parsers.pickles import as_numbers

    values = (as_numbers(saved.get(key)) for key in keys)
    return next((as_step(value) for value in values if type(value) in (int, float)), None)


def _learning_rate(saved: dict[Any, Any]) -> float | None:
    entries = (each for value in saved.values() for each in (value[:1] if isinstance(value, list) else [value]))
    groups = next((each["param_groups"] for each in entries if isinstance(each, dict) and "param_groups" in each), None)
    rate = groups[0].get("lr") if isinstance(groups, list) and groups and isinstance(groups[0], dict) else None
    return rate if isinstance(rate, float) else None


class TorchFile(Format):
    name, backend, named_like, shares_its_names = "torch", TORCH, r"\.(pt|pth|pth\.tar)", True

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        path = directory / candidate.name
        if candidate.grouping == FILE and FOR_TRAINING.fullmatch(path.name):
            raise NotACheckpoint
        if candidate.grouping != FILE or not (found := read_saved(path)):
            return None
        if not _may_hold_weights(found[0]):
            raise NotACheckpoint
        saved = found[0] if isinstance(found[0], dict) else {}
        # An epoch is coarser than whatever the name counts.
        keys = STEP_KEYS if steps.step_in_name(path.name) is not None else (*STEP_KEYS, "epoch")
        return Metadata(self, _count(saved, keys), _learning_rate(saved))

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        verify_saved(directory / candidate.name)
