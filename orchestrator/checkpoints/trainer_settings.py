"""Reads the settings that the Trainer of Transformers stores in a checkpoint, without running their pickle."""

import json
from contextlib import suppress
from typing import Any

from orchestrator.checkpoints.formats import zips
from orchestrator.checkpoints.formats.base import Incomplete
from orchestrator.checkpoints.formats.transformers import ADAPTER_CONFIG, ARGUMENTS, CONFIG
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits

# These differ from one start of a run to the next, or say only where its results go.
_NOT_SETTINGS = ("local_rank", "resume_from_checkpoint", "hub_model_id", "transformers_version", "peft_version")


def read_arguments(folder: SourcePath) -> Any:
    """Returns the stand-in for a folder's TrainingArguments. Raises OSError or ValueError if they cannot be read."""
    # The import needs NumPy, which the reading commands are spared.
    from orchestrator.checkpoints.parsers.pickles import Inert, read_inert

    try:
        with zips.open_whole(folder / ARGUMENTS) as archive:
            member = next(each for each in archive.infolist() if each.filename.endswith("data.pkl"))
            arguments = read_inert(archive.read(member)) if member.file_size <= limits.CONFIG_BYTES else None
    except (Incomplete, StopIteration) as error:
        raise ValueError(f"it is cut short or damaged ({error})") from None
    if not isinstance(arguments, Inert):
        raise ValueError("it holds no TrainingArguments")
    return arguments


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    return value is None or isinstance(value, int | float | str)


def _config_of(folder: SourcePath) -> dict[str, Any]:
    """Returns the config of a folder's model or adapter, which is empty if it has none that can be read."""
    for name in (CONFIG, ADAPTER_CONFIG):
        with suppress(FileNotFoundError, ValueError, TypeError):
            config = dict(json.loads((folder / name).read_bytes(limits.CONFIG_BYTES)))
            # PEFT writes its sets in any order.
            return {
                key: sorted(value, key=str) if "modules" in key and isinstance(value, list) else value
                for key, value in config.items()
            }
    return {}


def settings_in(folder: SourcePath) -> dict[str, Any]:
    """Returns the Trainer's plain arguments, and then the config of what it trained."""
    settings = {}
    for name, value in read_arguments(folder).attributes.items():
        # An enumeration is pickled as a call with its value.
        called_with = list(getattr(value, "arguments", ()))
        if len(called_with) == 1 and isinstance(called_with[0], str):
            value = called_with[0]
        if _is_plain(value) and not name.startswith("_"):
            settings[name] = value
    for name, value in _config_of(folder).items():
        settings.setdefault(name, value)
    return {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}
