"""Reads the file of hyperparameters that a trainer leaves in its run."""

import json
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.checkpoints import sources, trainer_settings
from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.formats.transformers import ARGUMENTS, CONFIG, STATE, WEIGHTS
from orchestrator.checkpoints.listing import list_candidates
from orchestrator.checkpoints.sources.base import FileState, SourcePath
from orchestrator.core import limits
from orchestrator.core.errors import describe
from orchestrator.core.formatting import size, storable
from orchestrator.core.secrets import hide_in_text
from orchestrator.protocol.hyperparameters import DEFAULT_FILES, Hyperparameters


@dataclass(frozen=True)
class SettingsFile:
    """One version of a run's file of hyperparameters, with what it holds or why it cannot be read."""

    state: FileState
    found: Hyperparameters | None
    problem: str | None = None
    # The problem was in reading the file, so it may clear while the file stays the same.
    may_clear: bool = False


@cache
def _yaml_loader() -> Any:
    """Returns a safe YAML loader class that accepts any tag."""
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads tagged values as plain data, and calls nothing. Lightning tags values with their Python classes."""

    def construct_untagged(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return loader.construct_scalar(node) or tag.rpartition(":")[2]
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        return loader.construct_sequence(node, deep=True)

    Loader.add_multi_constructor("", construct_untagged)
    # YAML 1.1 takes 1e-3 for text.
    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), list("-+.0123456789")
    )
    return Loader


class _Budget:
    """Limits how far a file may expand.

    YAML's aliases let a small file stand for any amount, and a long name is stored with each value below it.
    """

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend(self, characters: int, depth: int) -> None:
        """Counts one value. Raises ValueError once a limit is passed."""
        self._values += 1
        self._characters += characters
        if depth > limits.HYPERPARAMETER_DEPTH:
            raise ValueError(f"it is nested over {limits.HYPERPARAMETER_DEPTH} deep")
        if self._values > limits.HYPERPARAMETER_VALUES:
            raise ValueError(f"it expands to over {limits.HYPERPARAMETER_VALUES} values")
        if self._characters > limits.HYPERPARAMETER_CHARACTERS:
            raise ValueError(f"it expands to over {size(limits.HYPERPARAMETER_CHARACTERS)}")


def _measure_yaml(node: Any, budget: _Budget, depth: int = 0) -> None:
    """Charges a YAML node and all below it to the budget.

    This comes before any value is constructed, since merging tables with `<<` already expands them.
    """
    if isinstance(node.value, str):
        budget.spend(len(node.value), depth)
        return
    budget.spend(0, depth)
    for item in node.value:
        # A mapping's items are pairs of a key and a value.
        children = item if isinstance(item, tuple) else [item]
        for child in children:
            _measure_yaml(child, budget, depth + 1)


def _parse(name: str, content: bytes) -> Any:
    """Parses YAML, TOML or JSON, according to the file's suffix."""
    if name.lower().endswith((".yaml", ".yml")):
        loader = _yaml_loader()(content)
        if (root := loader.get_single_node()) is None:
            return None
        _measure_yaml(root, _Budget())
        return loader.construct_document(root)
    if name.lower().endswith(".toml"):
        return tomllib.loads(content.decode("utf-8-sig"))
    return json.loads(content)


def _as_json_value(value: Any, budget: _Budget, name_length: int = 0, depth: int = 0) -> Any:
    """Returns the value in types that JSON can hold, and charges it to the budget."""
    if isinstance(value, dict):
        budget.spend(0, depth)
        named = {storable(str(key)): each for key, each in value.items()}
        return {key: _as_json_value(each, budget, name_length + len(key), depth + 1) for key, each in named.items()}
    if isinstance(value, list | tuple):
        budget.spend(name_length, depth)
        return [_as_json_value(each, budget, 0, depth + 1) for each in value]
    text = storable(str(value))
    budget.spend(name_length + len(text), depth)
    return value if value is None or isinstance(value, int | float) else text


def _document_in(directory: SourcePath, name: str) -> Any:
    folder, _, own_name = name.rpartition("/")
    if own_name == ARGUMENTS:
        return trainer_settings.settings_in(directory / folder if folder else directory)
    return _parse(name, (directory / name).read_bytes(limits.CONFIG_BYTES))


def _read(directory: SourcePath, state: FileState) -> SettingsFile:
    """Reads and parses a file of hyperparameters. A problem is returned in the record, and not raised."""
    if state.size > limits.CONFIG_BYTES:
        return SettingsFile(state, None, f"it is over {size(limits.CONFIG_BYTES)}")
    try:
        document = _as_json_value(_document_in(directory, state.name), _Budget())
    except OSError as error:
        return SettingsFile(state, None, str(error.strerror), may_clear=True)
    except Exception as error:  # Each parser has errors of its own.
        return SettingsFile(state, None, hide_in_text(describe(error, 200).partition(' in "<')[0]))
    if not isinstance(document, dict):
        return SettingsFile(state, None, "it holds no table of names and values")
    return SettingsFile(state, Hyperparameters.of(document))


def _trainers_file(directory: SourcePath, candidates: Iterable[Candidate] | None) -> FileState | None:
    """Returns the Trainer's arguments in the run's newest finished checkpoint, or else in the run's own folder."""
    with suppress(OSError):
        if candidates is None:
            candidates = list_candidates(directory).candidates.values()
        folders = [each for each in candidates if each.grouping == FOLDER]
        for candidate in sorted(folders, key=lambda each: each.modified, reverse=True):
            arguments = candidate.file(f"{candidate.name}/{ARGUMENTS}")
            if arguments and candidate.file(f"{candidate.name}/{STATE}"):
                return arguments
        return (directory / ARGUMENTS).state()
    return None


def _first_present(directory: SourcePath, names: Iterable[str]) -> FileState | None:
    for name in names:
        with suppress(OSError):
            return (directory / name).state()
    return None


def _is_a_models_config(directory: SourcePath, state: FileState) -> bool:
    """Returns whether the file is the config that Transformers saves beside a model's weights."""
    return state.name == CONFIG and _first_present(directory, WEIGHTS) is not None


def read_settings(
    directory: SourcePath,
    name: str | None,
    earlier: SettingsFile | None = None,
    candidates: Iterable[Candidate] | None = None,
) -> SettingsFile | None:
    """Returns the run's file of hyperparameters, or None if it has none. Without one of its own, the Trainer's serves.

    `name` is the job's `hyperparameters` key. A file that has not changed since `earlier` is not read again.
    `candidates` are the run's, if they have been listed already.
    """
    state = _first_present(directory, [name] if name else DEFAULT_FILES)
    if not name and (state is None or _is_a_models_config(directory, state)):
        state = _trainers_file(directory, candidates) or state
    if state is None:
        return None
    if earlier and earlier.state == state and not earlier.may_clear:
        return earlier
    return _read(directory, state)


def restore_secrets(stored: Hyperparameters | None, directory: Path, name: str | None) -> Hyperparameters | None:
    """Fills in the secrets that were not stored, from the run's current file. Without that file, they stay hidden."""
    if stored is None or not stored.lacks_secrets:
        return stored
    run = sources.locate(directory)
    with suppress(OSError):
        run.source.refresh()
    current = read_settings(run, name)
    if current and current.found:
        return stored.with_secrets_of(current.found)
    return stored
