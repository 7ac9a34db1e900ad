"""The types of values in `orchestrator.toml`, each with the mistakes that it catches."""

import glob
import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from orchestrator.config.units import parse_duration, parse_size
from orchestrator.core.errors import did_you_mean
from orchestrator.core.usercode import is_reference
from orchestrator.protocol import task

# This matches a colon that starts no port, and then a character that ends the host before the @ comes.
_BROKEN_PASSWORD = re.compile(r"https?://[^/?#@\[]*:(?!\d+[/?#])[^@]*[/?#].*@")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _one_word(value: Any) -> Any:
    """Lowers text and drops its separators, so that "Multi-Label" reads as "multilabel"."""
    return re.sub("[-_ ]", "", value.lower()) if isinstance(value, str) else value


def _path(text: str) -> str:
    """Checks a path on this machine, and returns it with forward slashes."""
    if not text.strip():
        raise ValueError("the path is empty")
    if re.match(r"[A-Za-z]:[\\/]", text):
        raise ValueError(f"'{text}' is a Windows path; write the path that it has on this machine")
    if re.match(r"[a-z0-9]+://", text):
        raise ValueError("it is a URL; only `watch` and `data` may be one, and only s3:// or gs://")
    return text.replace("\\", "/")


def _path_or_url(text: str) -> str:
    """Checks a path or a bucket's URL. A URL is returned with its scheme in lower case."""
    url = re.match(r"(s3|gs)://([^/]*)", text.strip(), re.IGNORECASE)
    if not url:
        return _path(text)
    scheme, bucket = url.groups()
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise ValueError("write the bucket's plain name after ://; credentials come from the provider's usual settings")
    return scheme.lower() + text.strip()[len(scheme) :]


def _inner_path(text: str) -> str:
    """Checks a path that must lie inside a run, and may not be a glob."""
    if glob.has_magic(text):
        raise ValueError(f"{text!r} is no plain path inside a run; write it without a glob")
    return _inner_glob(text)


def _inner_glob(text: str) -> str:
    """Checks a path or a glob that must stay inside a run."""
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or "**" in text:
        raise ValueError(f"{text!r} is no plain path inside a run; write it as from the run's directory")
    return str(path)


def _reference(text: str) -> str:
    if not is_reference(text):
        raise ValueError(f'{text!r} names no function; write "file.py:name" or "package.module:name"')
    return text


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text


def _hook(value: Any) -> Any:
    """Checks that a hook is a list of arguments or an http(s) URL."""
    is_url = isinstance(value, str) and re.match(r"https?://.", value)
    is_command = isinstance(value, list) and value and all(isinstance(argument, str) for argument in value)
    if not (is_url or is_command):
        raise ValueError('write an argument list such as ["python", "notify.py"], or an http(s) URL')
    if is_url and _BROKEN_PASSWORD.match(value):
        raise ValueError("in a password, write / as %2F, ? as %3F and # as %23")
    return value


def _classes(classes: Any) -> Any:
    """Checks that a list of classes has at least two, and none twice. Booleans become "true" and "false"."""
    if isinstance(classes, list):
        classes = [str(label).lower() if isinstance(label, bool) else label for label in classes]
        if len(classes) < 2:
            raise ValueError("list at least two; for one output, the negative label and then the positive")
        if twice := [label for label, count in Counter(map(str, classes)).items() if count > 1]:
            raise ValueError(f"{twice[0]!r} is listed twice; remove one")
    return classes


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError('write the name of an encoding, such as "cp1251" or "shift_jis"') from None
    return name


class _OrText(BeforeValidator):
    """A validator that also takes a text, which the JSON Schema must then allow too."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        own = handler(schema)
        return {"anyOf": [own, own.get("items", {"type": "string"})]}


Encoding = Annotated[str, AfterValidator(_encoding)]
Duration = Annotated[float, _OrText(parse_duration)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
Size = Annotated[int, _OrText(parse_size)]
Count = Annotated[int, Field(ge=1)]
PathText = Annotated[str, AfterValidator(_path)]
PathOrUrl = Annotated[str, AfterValidator(_path_or_url)]
InnerGlob = Annotated[PathText, AfterValidator(_inner_glob)]
InnerPath = Annotated[PathText, AfterValidator(_inner_path)]
ColumnName = Annotated[str, Field(min_length=1)]
Reference = Annotated[PathText, AfterValidator(_reference)]
Hook = Annotated[str | list[str], BeforeValidator(_hook)]
OneOrMany = _OrText(_as_list)
AnyCase = BeforeValidator(_lowered)
TaskKind = Annotated[task.Kind, BeforeValidator(_one_word)]
Classes = Annotated[list[task.Label] | PathText, BeforeValidator(_classes)]
Threshold = Annotated[float, Field(gt=0, lt=1)]
Column = int | str
Metrics = list[str | dict[str, Any]]
Regex = Annotated[str, AfterValidator(_regex)]
Summary = Annotated[Literal["metrics", "images", "activations", "weights", "gradients", "graph"], AnyCase]


class ConfigTable(BaseModel):
    """A table of the config. Its keys may be written in any case, and unknown ones are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        """Returns the table with its keys in lower case. Raises ValueError for an unknown or repeated key."""
        if not isinstance(table, dict):
            raise ValueError(f"write a table with the keys {', '.join(cls.model_fields)}")
        lowered: dict[str, Any] = {}
        for key, value in table.items():
            name = key.strip().lower()
            if name not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}{did_you_mean(name, cls.model_fields, cutoff=0)}")
            if name in lowered:
                raise ValueError(f"the key {name!r} is given twice; remove one")
            lowered[name] = value
        return lowered
