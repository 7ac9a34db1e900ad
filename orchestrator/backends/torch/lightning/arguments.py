"""The arguments that a checkpoint stores for the class of its LightningModule."""

import inspect
from importlib import import_module
from typing import Any

from orchestrator.backends.torch.lightning import is_module_class
from orchestrator.checkpoints.parsers.pickles import as_plain, has_stand_in, is_of_omegaconf
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.hyperparameters import may_change_the_model


def stored_hyperparameters(saved: Any) -> dict[str, Any]:
    """Returns what `save_hyperparameters` stored. Objects among them are stand-ins."""
    stored = as_plain(saved.get("hyper_parameters")) if isinstance(saved, dict) else None
    if not isinstance(stored, dict):
        return {}
    return {str(name): value for name, value in stored.items()}


def _as_argument(value: Any) -> Any:
    """Converts a stored value to what the module's class expects.

    A module reads OmegaConf's objects by attribute, so plain dicts will not do for those.
    """
    if is_of_omegaconf(value):
        return import_module("omegaconf").OmegaConf.create(as_plain(value))
    return as_plain(value)


def arguments_for(kind: Any, saved: Any) -> dict[str, Any]:
    """Returns the arguments that `load_from_checkpoint` would give the class, or none if it is not Lightning's.

    Raises EvaluationError if one that may change the model is an object.
    """
    if not is_module_class(kind) or not isinstance(saved, dict) or "hyper_parameters" not in saved:
        return {}
    parameters = inspect.signature(kind).parameters
    whole = saved["hyper_parameters"]
    is_object = has_stand_in(type(_as_argument(whole)))
    members = _as_argument(whole) if is_of_omegaconf(whole) else whole
    if is_object:
        stored = {"hyper_parameters": whole}
    else:
        stored = {str(name): _as_argument(value) for name, value in members.items()}
    # The class may take all of them in one parameter, whose name Lightning stores.
    holder = str(saved.get("hparams_name"))
    if holder in parameters and parameters[holder].kind < inspect.Parameter.VAR_KEYWORD:
        stored = {holder: _as_argument(whole)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    taken = {name: each for name, each in stored.items() if takes_any or is_object or name in parameters}
    if objects := [name for name, each in taken.items() if has_stand_in(each) and may_change_the_model(name)]:
        raise EvaluationError(
            f"its hyperparameter {objects[0]!r} is an object, which is not unpickled; "
            "set `model` to a function that builds the module"
        )
    return {name: each for name, each in taken.items() if not has_stand_in(each)}


def names_that_differ(module: Any, saved: Any) -> list[str]:
    """Returns the hyperparameters that the module was built with, but not trained with."""
    own = dict(module.hparams)
    stored = {name: each for name, each in stored_hyperparameters(saved).items() if isinstance(each, str | int | float)}
    return [name for name, each in stored.items() if may_change_the_model(name) and own.get(name, each) != each]
