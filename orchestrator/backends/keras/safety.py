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
    """Yields every dict in a stored config, at any depth, including those in texts that hold JSON."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, str) and value.startswith("{"):
            with suppress(ValueError):
                waiting.append(json.loads(value))


def _describe_code(table: dict[str, Any]) -> str | None:
    """Returns a description of the code that this part of a config carries, or None if it carries none."""
    kind = table.get("class_name")
    config = table.get("config")
    has_lambda = "lambda" in (table.get("function_type"), table.get("output_shape_type"))
    if str(kind).rpartition(">")[2] in _CODE_CARRIERS or has_lambda:
        layer = kind if kind and kind != "__lambda__" else "Lambda"
        return f"a {layer} layer"
    is_op = kind in ("TFOpLambda", "SlicingOpLambda")
    if is_op and isinstance(config, dict) and _UNSAFE_OP.search(str(config.get("function"))):
        return f"a call of tf.{config['function']}"
    return None


def _require_known_module(table: dict[str, Any], known: Collection[str]) -> None:
    """Raises EvaluationError if this part of a config names an object that is neither Keras's own nor known."""
    kind = table.get("class_name")
    module = table.get("module")
    config = table.get("config")
    if kind is None or not isinstance(module, str):
        return
    is_function = kind == "function"
    names = {str(config)} if is_function else {str(kind), str(table.get("registered_name"))}
    is_keras = _OWN_MODULE.match(module) and not _UNSAFE_MODULE.search(module)
    is_registered_function = module == "builtins" and is_function and ">" in str(config)
    if is_keras or names & set(known) or is_registered_function:
        return
    name = config if is_function else kind
    raise EvaluationError(f"the model uses {name!r} from {module}; name the file that defines it in `imports`")


def require_no_code(config: Any, known: Collection[str]) -> None:
    """Raises EvaluationError if loading the config would run stored code, or import a module that it names.

    `known` has the names of the custom objects that the job's `imports` brought in.
    """
    for table in tables_in(config):
        if code := _describe_code(table):
            raise EvaluationError(
                f"the checkpoint holds {code}, which runs code that is stored in the file; "
                "set trust = true if you trust whoever wrote it"
            )
        _require_known_module(table, known)
