"""Reads the config as plain TOML. Commands that only need the state directory stop here, which is quick."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.core import limits
from orchestrator.core.errors import UsageError
from orchestrator.core.files.disks import local_folder_for, may_be_shared
from orchestrator.core.files.textfiles import open_text
from orchestrator.core.formatting import size, without_addresses
from orchestrator.core.paths import DEFAULT_STATE_DIR, StateDir, absolute
from orchestrator.core.secrets import hide_in_text, texts_in

_BACKSLASH_ADVICE = "in double quotes a backslash starts an escape; use forward slashes or 'single quotes'"
_PATH_KEYS = "watch|subfolders|hyperparameters|data|model|imports|depends_on|vocabulary|state_dir|database"
_PATH_KEYS += "|entry|build|policy|env|normalize|base_model"


def _read(path: Path) -> str:
    """Returns the config's text. Raises UsageError if it is missing, unreadable or too large."""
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


def _refuse_swallowed_backslashes(path: Path, text: str, table: dict[str, Any]) -> None:
    """Raises UsageError if a path holds a control character, which a backslash in double quotes has made.

    `"runs\\new"` is valid TOML, but holds a line break.
    """
    for key, value in table.items():
        if not re.fullmatch(_PATH_KEYS, key.lower()):
            continue
        for string in texts_in(value):
            if re.search(r"[\x00-\x1f]", string):
                typed = json.dumps(string, ensure_ascii=False)
                offset = max(text.find(typed), 0)
                line = text.count("\n", 0, offset) + 1
                raise UsageError(f"{path}, line {line}: `{key}` is {typed}, and {_BACKSLASH_ADVICE}")


def _advice_for_line(line: str) -> str:
    """Returns how to correct a line that is not valid TOML, by its likeliest mistake."""
    if "\\" in line:
        return _BACKSLASH_ADVICE
    if "\xa0" in line:
        return "replace its no-break space with a plain one"
    if re.search("[“”‘’]", line):
        return "use straight quotes"
    if re.search(r"=\s*\d+,\d", line):
        return "write decimals with a point"
    if re.search(r"=\s*(True|False|TRUE|FALSE)", line):
        return "write true and false in lower case"
    if re.search(r"=\s*[^\s\"'\[{]", line):
        return "put text in quotes"
    return "correct that line"


def _explain_syntax_error(path: Path, text: str, error: tomllib.TOMLDecodeError) -> str:
    """Returns the message for invalid TOML, which quotes the faulty line without its secrets."""
    place = re.search(r"line (\d+)", str(error))
    if place:
        number = int(place[1])
        line = text.split("\n")[number - 1]
    else:  # The error is at the end of the document.
        line = text.rstrip().rpartition("\n")[2]
    quoted = hide_in_text(without_addresses(line.strip()))[:100]
    return f"{path} is not valid TOML: {error}: {quoted!r}; {_advice_for_line(line)}"


def read_document(path: Path) -> dict[str, Any]:
    """Parses the config, and returns it with its top-level keys in lower case. Raises UsageError if it cannot."""
    text = _read(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(_explain_syntax_error(path, text, error)) from None
    except RecursionError:
        raise UsageError(f"{path} nests its values too deeply; flatten them") from None
    lowered = {key.strip().lower(): value for key, value in document.items()}
    if len(lowered) < len(document):
        raise UsageError(f"{path} spells a table's name in two ways; write [orchestrator] and [jobs.NAME]")
    jobs = lowered.get("jobs")
    tables = [lowered.get("orchestrator")]
    if isinstance(jobs, dict):
        tables += jobs.values()
    for table in tables:
        if isinstance(table, dict):
            _refuse_swallowed_backslashes(path, text, table)
    return lowered


def state_dir(base: Path, root: str, database: str | None, override: Path | None) -> StateDir:
    """Lays out the state directory from the keys `state_dir` and `database`. `override` replaces the first.

    On a disk that may be shared, the database is by default a local working copy, with a snapshot in the directory.
    """
    folder = absolute(override) if override else absolute(root, base)
    if database:
        return StateDir(folder, absolute(database, base))
    if may_be_shared(folder):
        return StateDir(folder, local_folder_for(folder) / "results.db", folder / "results.db")
    return StateDir(folder, folder / "results.db")


def _places(config: Path) -> dict[str, str]:
    """Reads `state_dir` and `database` even from a broken config, since `stop` must still find the daemon."""
    try:
        table = dict(read_document(config).get("orchestrator", {}))
    except (UsageError, TypeError, ValueError):
        table = dict(re.findall(r"""(?mi)^\s*(state_dir|database)\s*=\s*["'](.*?)["']""", _read(config)))
    return {key.lower(): value.replace("\\", "/") for key, value in table.items() if isinstance(value, str)}


def _places_in_force(config: Path, override: Path | None) -> dict[str, str]:
    """Reads `state_dir` and `database`. The config may be missing if the state directory is known without it."""
    known_without_config = override or (config.parent / DEFAULT_STATE_DIR).is_dir()
    if known_without_config and not config.exists():
        return {}
    return _places(config)


def locate_root(config: Path, override: Path | None) -> Path:
    """Finds only the state directory's path. Trainers call it, so it needs nothing but the standard library."""
    config = absolute(config)
    root = _places_in_force(config, override).get("state_dir", DEFAULT_STATE_DIR)
    return absolute(override) if override else absolute(root, config.parent)


def locate_state(config: Path, override: Path | None) -> StateDir:
    """Finds the state directory and its database, without checking the rest of the config."""
    config = absolute(config)
    places = _places_in_force(config, override)
    root = places.get("state_dir", DEFAULT_STATE_DIR)
    state = state_dir(config.parent, root, places.get("database"), override)
    # The lock file says where the last daemon had its database, which helps when no config is at hand.
    with suppress(OSError, ValueError, KeyError, TypeError):
        if not state.results.exists():
            lock = json.loads(state.lock.read_bytes())
            return StateDir(state.root, Path(lock["database"]))
    return state
