"""Notices a model that lacks the activation which its run names. The weights would fit all the same."""

import re
from collections.abc import Callable

from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.hyperparameters import Hyperparameters

_NAMES_AN_ACTIVATION = re.compile(
    r"(^|[._])(activation|act|nonlinearity)(_?(fn|func\w*|type|name|\d+))?$", re.IGNORECASE
)
_OF_THE_OUTPUT = re.compile(r"final|out|last|head", re.IGNORECASE)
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


def _normalise(name: object) -> str:
    """Returns the last part of a dotted name, in lower case and without punctuation."""
    return re.sub(r"[\W_]", "", str(name).rpartition(".")[2].lower())


def require_named_activations(hyperparameters: Hyperparameters, operations: Callable[[], set[str]]) -> None:
    """Raises EvaluationError if the hyperparameters name activations, and the model runs only others.

    `operations` returns the names of all that the model runs, or none where they are not known.
    """
    named = {
        name: value
        for name, value in hyperparameters.shown().items()
        if _NAMES_AN_ACTIVATION.search(name) and not _OF_THE_OUTPUT.search(name) and _normalise(value) in _SIGNS
    }
    if not named:
        return
    used = set(map(_normalise, operations()))
    # A run may name several, such as an actor's and a critic's, and a sigmoid is usually the output's.
    has_a_named_one = any(used & _SIGNS[_normalise(value)] for value in named.values())
    if not has_a_named_one and used & (_SIGNS.keys() - {"sigmoid"}):
        name, value = next(iter(named.items()))
        raise EvaluationError(
            f"the run trained with {name} = {value!r}, but the model that `model` builds has another activation; "
            "set `model` to a function that takes `hyperparameters` and passes them on"
        )
