"""Turns the TOML document into a checked `Config`."""

import re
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
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            # Pydantic names each branch of a union; users know only the key.
            parts = [str(p) for p in detail["loc"] if not _UNION_BRANCH.search(str(p))]
            key = ".".join(part for part in parts if not part.isdigit() and part != "default")
            message = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "missing":
                message = "it is required; add it"
            elif detail["type"] != "value_error":
                given = hide_in_text(without_addresses(str(detail["input"])))
                message = f"{message[0].lower()}{message[1:]}, not {given[:60]!r}"
            problems.setdefault(key, f"{place}, key `{key}`: {message}" if key else f"{place}: {message}")
        raise UsageError("\n".join(problems.values())) from None


def _keys_of(table: Any) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def _kinds_with(key: str) -> list[str]:
    return [kind for kind, schema in KINDS.items() if key in schema.model_fields]


def parse_job(table: dict[str, Any], place: str) -> Job:
    keys = _keys_of(table)
    if (kind := str(keys.get("kind", "dataset")).strip().lower()) not in KINDS:
        raise UsageError(f"{place}, key `kind`: it should be one of {', '.join(map(repr, KINDS))}, not {kind[:60]!r}")
    for key in sorted(keys.keys() - KINDS[kind].model_fields.keys()):
        if kinds := _kinds_with(key):
            raise UsageError(f'{place}: `{key}` is not a key of kind "{kind}"; remove it, or set kind = "{kinds[0]}"')
        if key in Settings.model_fields:
            raise UsageError(f"{place}: unknown key {key!r} here; it belongs in [orchestrator]")
        every = {name for schema in KINDS.values() for name in schema.model_fields}
        raise UsageError(f"{place}: unknown key {key!r}{did_you_mean(key, every, cutoff=0)}")
    return validated(KINDS[kind], table, place)


def _parse_settings(table: Any, place: str) -> Settings:
    for key in filter(_kinds_with, _keys_of(table)):
        raise UsageError(f"{place}: unknown key {key!r} here; it belongs in a job's table")
    return validated(Settings, table, place)


def _check_watch(place: str, pattern: str, config: Config) -> None:
    watched = absolute(pattern, config.base)
    if watched.is_file() or Path(f"{watched}.index").is_file():
        raise UsageError(
            f"{place}, key `watch`: {pattern!r} is a file, not a directory; write "
            f'watch = "{Path(pattern).parent}" and include = ["{watched.name.removesuffix(".index")}"]'
        )
    if watched.is_relative_to(config.state.root):
        raise UsageError(f"{place}, key `watch`: the state directory is never scanned; move `state_dir`")


def load_config(path: Path, state_override: Path | None = None) -> Config:
    path = absolute(path)
    document = read_document(path)
    for key in document.keys() - {"orchestrator", "jobs"}:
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
    if name is None and len(config.jobs) == 1:
        return next(iter(config.jobs))
    if name not in config.jobs:
        problem = "pass --job" if name is None else f"there is no job {name!r}"
        raise UsageError(f"{config.path}: {problem}; its jobs are {short_list(config.jobs, 20)}")
    return name
