"""Notices a model that lacks the activation which its run names. The weights would fit all the same."""

import re
from collections.abc import Callable

from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.hyperparameters import Hyperparameters

_NAMES_ONE = re.compile(r"(^|[._])(activation|act|nonlinearity)(_?(fn|func\w*|type|name|\d+))?$", re.IGNORECASE)
# By activation: the ops or functions, in lower case and without underscores, of which a model with it must have one.
_SIGNS = {
    "relu": {"relu", "relu6", "maximum", "clamp"},
    "leakyrelu": {"leakyrelu"},
    "elu": {"elu"},
    "selu": {"selu", "elu"},
    "gelu": {"gelu", "erf", "erfc", "tanh"},
    "silu": {"silu", "sigmoid"},
    "swish": {"silu", "sigmoid"},
    "mish": {"mish", "softplus"},
    "softplus": {"softplus"},
    "sigmoid": {"sigmoid"},
    "tanh": {"tanh"},
}


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).rpartition(".")[2].lower())


def require_named_activations(found: Hyperparameters, operations: Callable[[], set[str]]) -> None:
    """`operations` gives the names of all that the model runs, or none where they are not known."""
    settings = found.shown().items()
    named = {name: value for name, value in settings if _NAMES_ONE.search(name) and _plain(value) in _SIGNS}
    used = set(map(_plain, operations())) if named else set()
    for name, value in named.items():
        if used and used.isdisjoint(_SIGNS[_plain(value)]):
            raise EvaluationError(
                f"the run trained with {name} = {value!r}, but the model that `model` builds has no such activation; "
                "set `model` to a function that takes `hyperparameters` and passes them on"
            )
