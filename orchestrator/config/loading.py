"""Turns the TOML document into a checked `Config`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from orchestrator.config.document import read_document, state_dir
from orchestrator.config.jobs import KINDS, Job
from orchestrator.config.schema import Config, Settings
from orchestrator.config.values import ConfigTable
from orchestrator.core.errors import UsageError, did_you_mean, short_list
from orchestrator.core.formatting import without_addresses
from orchestrator.core.paths import absolute
from orchestrator.core.secrets import hide_in_text

T = TypeVar("T", bound=ConfigTable)
_UNION_BRANCH = re.compile(r"\[|^(constrained-)?(str|int|float|bool)$")


def validated(schema: type[T], table: Any, place: str) -> T:
    """Checks a table against its schema. Raises UsageError with a line for each wrong key, which `place` begins."""
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            key = _key_of(detail)
            where = f"{place}, key `{key}`" if key else place
            problems.setdefault(key, f"{where}: {_message_of(detail)}")
        raise UsageError("\n".join(problems.values())) from None


def _key_of(detail: Mapping[str, Any]) -> str:
    """Returns the key that one of Pydantic's errors is about, as the user wrote it."""
    # Pydantic names each branch of a union; users know only the key.
    parts = [part for part in map(str, detail["loc"]) if not _UNION_BRANCH.search(part)]
    return ".".join(part for part in parts if not part.isdigit() and part != "default")


def _message_of(detail: Mapping[str, Any]) -> str:
    """Rewords one of Pydantic's errors for the user, without any secret that the value holds."""
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "missing":
        return "it is required; add it"
    if detail["type"] == "value_error":
        return message
    given = hide_in_text(without_addresses(str(detail["input"])))
    return f"{message[0].lower()}{message[1:]}, not {given[:60]!r}"


def _with_lowered_keys(table: Any) -> dict[str, Any]:
    """Returns a table with its keys in lower case, or an empty one for a value that is no table."""
    if not isinstance(table, dict):
        return {}
    return {key.strip().lower(): value for key, value in table.items()}


def _kinds_with(key: str) -> list[str]:
    """Lists the kinds of job that have this key."""
    return [kind for kind, schema in KINDS.items() if key in schema.model_fields]


def _explain_unknown_key(key: str, kind: str) -> str:
    """Says where a key that this kind of job lacks does belong, or else which key may have been meant."""
    if kinds := _kinds_with(key):
        return f'`{key}` is not a key of kind "{kind}"; remove it, or set kind = "{kinds[0]}"'
    if key in Settings.model_fields:
        return f"unknown key {key!r} here; it belongs in [orchestrator]"
    all_keys = {name for schema in KINDS.values() for name in schema.model_fields}
    return f"unknown key {key!r}{did_you_mean(key, all_keys, cutoff=0)}"


def parse_job(table: dict[str, Any], place: str) -> Job:
    """Turns a job's table into the class for its kind. Raises UsageError, whose lines `place` begins."""
    keys = _with_lowered_keys(table)
    kind = str(keys.get("kind", "dataset")).strip().lower()
    if kind not in KINDS:
        raise UsageError(f"{place}, key `kind`: it should be one of {', '.join(map(repr, KINDS))}, not {kind[:60]!r}")
    unknown = keys.keys() - KINDS[kind].model_fields.keys()
    if unknown:
        raise UsageError(f"{place}: {_explain_unknown_key(min(unknown), kind)}")
    return validated(KINDS[kind], table, place)


def _parse_settings(table: Any, place: str) -> Settings:
    for key in _with_lowered_keys(table):
        if _kinds_with(key):
            raise UsageError(f"{place}: unknown key {key!r} here; it belongs in a job's table")
    return validated(Settings, table, place)


def _check_watch(place: str, pattern: str, config: Config) -> None:
    """Raises UsageError if an entry of `watch` is a file, or lies in the state directory."""
    watched = absolute(pattern, config.base)
    if watched.is_file() or Path(f"{watched}.index").is_file():
        raise UsageError(
            f"{place}, key `watch`: {pattern!r} is a file, not a directory; write "
            f'watch = "{Path(pattern).parent}" and include = ["{watched.name.removesuffix(".index")}"]'
        )
    if watched.is_relative_to(config.state.root):
        raise UsageError(f"{place}, key `watch`: the state directory is never scanned; move `state_dir`")


def load_config(path: Path, state_override: Path | None = None) -> Config:
    """Reads and checks a config file. Raises UsageError if anything in it is wrong."""
    path = absolute(path)
    document = read_document(path)
    unknown = document.keys() - {"orchestrator", "jobs"}
    if unknown:
        key = next(iter(unknown))
        hint = did_you_mean(key, ["orchestrator", "jobs"], cutoff=0.7)
        raise UsageError(f"{path}: unknown key {key!r}{hint or '; keys go under [orchestrator] or [jobs.NAME]'}")
    tables = document.get("jobs")
    if not isinstance(tables, dict) or not tables:
        raise UsageError(f"{path} has no job; add a [jobs.NAME] table, or run `orchestrator init`")
    settings = _parse_settings(document.get("orchestrator", {}), f"{path}: [orchestrator]")
    state = state_dir(path.parent, settings.state_dir, settings.database, state_override)
    config = Config(path, settings, {}, state)
    for name, table in tables.items():
        place = f"{path}: [jobs.{name}]"
        if not isinstance(table, dict) or not name.strip():
            raise UsageError(f"{path}: {name!r} is not inside a named job; write [jobs.NAME] above it")
        config.jobs[name] = parse_job(table, place)
        for pattern in config.jobs[name].watch:
            _check_watch(place, pattern, config)
    return config


def choose_job(config: Config, name: str | None) -> str:
    """Returns the job's name that was given, or else that of the only job. Raises UsageError if neither works."""
    if name is None and len(config.jobs) == 1:
        return next(iter(config.jobs))
    if name not in config.jobs:
        problem = "pass --job" if name is None else f"there is no job {name!r}"
        raise UsageError(f"{config.path}: {problem}; its jobs are {short_list(config.jobs, 20)}")
    return name
