"""Refuses a stored architecture that would run code of its own, before any Keras reads it."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from orchestrator.core.errors import EvaluationError

_CODE_CARRIERS = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer")
_OWN_MODULE = re.compile(r"(tensorflow(\.python)?\.|tf_)?keras(\.|$)")
_UNSAFE_MODULE = re.compile(r"\.(utils|saving|config|datasets|callbacks|testing)(\.|$)")
_UNSAFE_OP = re.compile(
    r"^(compat\.v\d\.)?(io|raw_ops|summary|data|saved_model|train|keras\.utils)\.|file|load_|py_func|numpy_function|print"
)


def tables_in(value: Any) -> Iterator[dict[str, Any]]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, str) and value.startswith("{"):
            with suppress(ValueError):
                waiting.append(json.loads(value))


def _objection(table: dict[str, Any], known: Collection[str]) -> str | None:
    kind, module, config = table.get("class_name"), table.get("module"), table.get("config")
    if str(kind).rpartition(">")[2] in _CODE_CARRIERS or "lambda" in (
        table.get("function_type"),
        table.get("output_shape_type"),
    ):
        return f"a {kind if kind and kind != '__lambda__' else 'Lambda'} layer"
    if (
        kind in ("TFOpLambda", "SlicingOpLambda")
        and isinstance(config, dict)
        and _UNSAFE_OP.search(str(config.get("function")))
    ):
        return f"a call of tf.{config['function']}"
    if kind is None or not isinstance(module, str):
        return None
    names = {str(config)} if kind == "function" else {str(kind), str(table.get("registered_name"))}
    is_keras = _OWN_MODULE.match(module) and not _UNSAFE_MODULE.search(module)
    if is_keras or names & set(known) or (module == "builtins" and kind == "function" and ">" in str(config)):
        return None
    name = config if kind == "function" else kind
    raise EvaluationError(f"the model uses {name!r} from {module}; name the file that defines it in `imports`")


def require_no_code(config: Any, known: Collection[str]) -> None:
    """`known` has the names of the custom objects that the job's `imports` brought in."""
    for table in tables_in(config):
        if objection := _objection(table, known):
            raise EvaluationError(
                f"the checkpoint holds {objection}, which runs code that is stored in the file; "
                "set trust = true if you trust whoever wrote it"
            )
