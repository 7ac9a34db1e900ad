"""Evaluate every checkpoint of a model while it trains. `docs/reference/python.md` covers these names."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Each name is imported on first use, so that quick commands such as `orchestrator status` import none of them.
_MODULE_OF = {
    "evaluate": "orchestrator.tools.oneoff",
    "examples": "orchestrator.tools.recorded",
    "open_dump": "orchestrator.tools.recorded",
    "OrchestratorError": "orchestrator.core.errors",
    "UnknownWatchKeyError": "orchestrator.core.errors",
}
__all__ = ["OrchestratorError", "UnknownWatchKeyError", "evaluate", "examples", "open_dump"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
