"""Reads the config as plain TOML. Commands that only need the state directory stop here, which is quick."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.core import limits
from orchestrator.core.errors import UsageError
from orchestrator.core.files.disks import local_folder_for, may_be_shared
from orchestrator.core.files.textfiles import open_text
from orchestrator.core.formatting import size, without_addresses
from orchestrator.core.paths import DEFAULT_STATE_DIR, StateDir, absolute
from orchestrator.core.secrets import hide_in_text

_BACKSLASH_ADVICE = "in double quotes a backslash starts an escape; use forward slashes or 'single quotes'"
_PATH_KEYS = "watch|subfolders|hyperparameters|data|model|imports|depends_on|vocabulary|state_dir|database"
_PATH_KEYS += "|entry|build|policy|env|normalize|base_model"


def _read(path: Path) -> str:
    try:
        with open_text(path) as file:
            text = file.read(limits.CONFIG_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; write one with `orchestrator init`, or pass --config") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; pass a TOML file to --config") from None
    except UnicodeError:
        raise UsageError(f"{path} is not text in a known encoding; save it as UTF-8") from None
    if len(text) > limits.CONFIG_BYTES:
        raise UsageError(f"{path} is over {size(limits.CONFIG_BYTES)}, the limit for a config; is it one?")
    return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _refuse_swallowed_backslashes(path: Path, text: str, table: dict[str, Any]) -> None:
    """`"runs\\new"` is valid TOML, but holds a line break."""
    for key, value in table.items():
        if not re.fullmatch(_PATH_KEYS, key.lower()):
            continue
        for string in _strings(value):
            if re.search(r"[\x00-\x1f]", string):
                typed = json.dumps(string, ensure_ascii=False)
                line = text.count("\n", 0, max(text.find(typed), 0)) + 1
                raise UsageError(f"{path}, line {line}: `{key}` is {typed}, and {_BACKSLASH_ADVICE}")


def _explain(path: Path, text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    advice = "correct that line"
    if "\\" in line:
        advice = _BACKSLASH_ADVICE
    elif "\xa0" in line:
        advice = "replace its no-break space with a plain one"
    elif re.search("[“”‘’]", line):
        advice = "use straight quotes"
    elif re.search(r"=\s*\d+,\d", line):
        advice = "write decimals with a point"
    elif re.search(r"=\s*(True|False|TRUE|FALSE)", line):
        advice = "write true and false in lower case"
    elif re.search(r"=\s*[^\s\"'\[{]", line):
        advice = "put text in quotes"
    return f"{path} is not valid TOML: {error}: {hide_in_text(without_addresses(line.strip()))[:100]!r}; {advice}"


def read_document(path: Path) -> dict[str, Any]:
    text = _read(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(_explain(path, text, error)) from None
    except RecursionError:
        raise UsageError(f"{path} nests its values too deeply; flatten them") from None
    lowered = {key.strip().lower(): value for key, value in document.items()}
    if len(lowered) < len(document):
        raise UsageError(f"{path} spells a table's name in two ways; write [orchestrator] and [jobs.NAME]")
    jobs = lowered.get("jobs")
    for table in (lowered.get("orchestrator"), *(jobs.values() if isinstance(jobs, dict) else ())):
        if isinstance(table, dict):
            _refuse_swallowed_backslashes(path, text, table)
    return lowered


def state_dir(base: Path, root: str, database: str | None, override: Path | None) -> StateDir:
    folder = absolute(override) if override else absolute(root, base)
    if not database and may_be_shared(folder):
        return StateDir(folder, local_folder_for(folder) / "results.db", folder / "results.db")
    return StateDir(folder, absolute(database, base) if database else folder / "results.db")


def _places(config: Path) -> dict[str, str]:
    """`state_dir` and `database`, even from a broken config: `stop` must still find the daemon."""
    try:
        table = dict(read_document(config).get("orchestrator", {}))
    except (UsageError, TypeError, ValueError):
        table = dict(re.findall(r"""(?mi)^\s*(state_dir|database)\s*=\s*["'](.*?)["']""", _read(config)))
    return {key.lower(): value.replace("\\", "/") for key, value in table.items() if isinstance(value, str)}


def _places_in_force(config: Path, override: Path | None) -> dict[str, str]:
    known_without_config = override or (config.parent / DEFAULT_STATE_DIR).is_dir()
    return {} if known_without_config and not config.exists() else _places(config)


def locate_root(config: Path, override: Path | None) -> Path:
    """Finds only the state directory's path. Trainers call it, so it needs nothing but the standard library."""
    config = absolute(config)
    root = _places_in_force(config, override).get("state_dir", DEFAULT_STATE_DIR)
    return absolute(override) if override else absolute(root, config.parent)


def locate_state(config: Path, override: Path | None) -> StateDir:
    config = absolute(config)
    places = _places_in_force(config, override)
    root = places.get("state_dir", DEFAULT_STATE_DIR)
    state = state_dir(config.parent, root, places.get("database"), override)
    # The last daemon's own word on its database holds when no config is at hand.
    with suppress(OSError, ValueError, KeyError, TypeError):
        if not state.results.exists():
            return StateDir(state.root, Path(json.loads(state.lock.read_bytes())["database"]))
    return state
