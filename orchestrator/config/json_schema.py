"""Describes `orchestrator.toml` as a JSON Schema, by which editors check the file as it is typed."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from orchestrator.config.jobs import KINDS
from orchestrator.config.schema import Settings
from orchestrator.config.values import ConfigTable

_DEFAULT_KIND = "dataset"
# The forms that a key's own validator takes besides the key's type.
_OTHER_FORMS: dict[str, list[dict[str, Any]]] = {
    "actions": [{"type": "object"}],
    "alerts": [{"type": "boolean"}],
    "best": [{"type": "boolean"}],
    "classes": [{"type": "array", "items": {"type": "boolean"}}],
    "data": [{"type": "string"}],
    "metrics": [{"type": "string"}, {"type": "object"}],
    "output": [{"type": "integer"}],
    "task": [{"type": "string"}],
    "trainer_logs": [{"type": "boolean"}],
}


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


def config_schema() -> dict[str, Any]:
    """Returns the schema. A job's table is checked by the keys of its own kind."""
    tables: list[type[ConfigTable]] = [Settings, *KINDS.values()]
    _, schema = models_json_schema([(table, "validation") for table in tables])
    choices = []
    for kind, table in KINDS.items():
        definition = schema["$defs"][table.__name__]
        keys = definition["properties"]
        for key in _OTHER_FORMS.keys() & keys.keys():
            keys[key] = {"anyOf": [keys[key], *_OTHER_FORMS[key]]}
        if table.required_key:
            definition["required"].append(table.required_key)
        is_of_kind = {"properties": {"kind": {"const": kind}}, "required": [] if kind == _DEFAULT_KIND else ["kind"]}
        choices.append({"if": is_of_kind, "then": _reference(table.__name__)})
    job = {"type": "object", "properties": {"kind": {"enum": list(KINDS)}}, "allOf": choices}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "orchestrator.toml",
        "type": "object",
        "properties": {
            "orchestrator": _reference(Settings.__name__),
            "jobs": {"type": "object", "minProperties": 1, "additionalProperties": job},
        },
        "required": ["jobs"],
        "additionalProperties": False,
        **schema,
    }
