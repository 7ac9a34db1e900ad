"""What Lightning's Trainer would do for a module, without a Trainer and without importing Lightning."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from orchestrator.backends.torch.files import TRUST_ADVICE
from orchestrator.backends.torch.restoring import digest_of_weights
from orchestrator.core.arrays import leaves
from orchestrator.core.errors import EvaluationError, short_list
from orchestrator.core.hyperparameters import may_change_the_model
from orchestrator.core.pickles import as_plain, has_stand_in, is_of_omegaconf
from orchestrator.core.usercode import located

_LOSS = re.compile(r"((val|valid|validation)[_/ .-])?loss([_/](val|valid|validation))?")
_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_ON_LOAD, _START_HOOKS = "on_load_checkpoint", ("on_validation_start", "on_validation_epoch_start")
_OWN_ENTRIES = ["hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "datamodule_hparams_type"]
_OWN_ENTRIES += ["callbacks", "loops", "optimizer_states", "lr_schedulers"]
_VALIDATING = {"training": False, "validating": True, "testing": False, "predicting": False, "sanity_checking": False}
_ALONE = {"is_global_zero": True, "world_size": 1, "global_rank": 0, "local_rank": 0, "logger": None, "loggers": ()}
_USE_THE_NETWORK = "do the same in `data` or `transform`, and have `model` return the network inside it"


def is_module_class(kind: Any) -> bool:
    return isinstance(kind, type) and any(each.__name__ == "LightningModule" for each in kind.__mro__)


def _overrides(module: Any, method: str) -> bool:
    own = getattr(type(module), method, None)
    return own is not None and not own.__module__.endswith(("core.module", "core.hooks"))


def has_validation_step(module: Any) -> bool:
    return _overrides(module, "validation_step")


def stored_hyperparameters(saved: Any) -> dict[str, Any]:
    """What `save_hyperparameters` stored. Objects among them are stand-ins."""
    found = as_plain(saved.get("hyper_parameters")) if isinstance(saved, dict) else None
    return {str(name): each for name, each in found.items()} if isinstance(found, dict) else {}


def _as_argument(value: Any) -> Any:
    """A module reads OmegaConf's objects by attribute, so plain dicts will not do for those."""
    if is_of_omegaconf(value):
        return import_module("omegaconf").OmegaConf.create(as_plain(value))
    return as_plain(value)


def arguments_for(kind: Any, saved: Any) -> dict[str, Any]:
    """Those that `load_from_checkpoint` would give the class."""
    if not is_module_class(kind) or not isinstance(saved, dict) or "hyper_parameters" not in saved:
        return {}
    parameters, whole = inspect.signature(kind).parameters, saved["hyper_parameters"]
    holder, is_object = str(saved.get("hparams_name")), has_stand_in(type(_as_argument(whole)))
    members = _as_argument(whole) if is_of_omegaconf(whole) else whole
    stored = {"hyper_parameters": whole} if is_object else {str(n): _as_argument(each) for n, each in members.items()}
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


def other_hyperparameters(module: Any, saved: Any) -> list[str]:
    """The names of those that the module was built with, but not trained with."""
    own = dict(module.hparams) if is_module_class(type(module)) else {}
    stored = {name: each for name, each in stored_hyperparameters(saved).items() if isinstance(each, str | int | float)}
    return [name for name, each in stored.items() if may_change_the_model(name) and own.get(name, each) != each]


def has_life_cycle(module: Any) -> bool:
    """Such hooks may change anything in the module, so it cannot serve another checkpoint."""
    return is_module_class(type(module)) and any(_overrides(module, hook) for hook in (_ON_LOAD, *_START_HOOKS))


def configure(module: Any) -> None:
    if is_module_class(type(module)) and _overrides(module, "configure_model"):
        module.configure_model()


def after_load_hook(module: Any, saved: Any, unpickle: Callable[[], Any] | None) -> Any:
    """Returns the checkpoint as `on_load_checkpoint` leaves it. `unpickle` reads it with its objects, given trust."""
    is_lightnings = isinstance(saved, dict) and "pytorch-lightning_version" in saved
    if not (is_lightnings and is_module_class(type(module)) and _overrides(module, _ON_LOAD)):
        return saved
    saved = as_plain(saved)
    if objects := [name for name, each in saved.items() if name not in _OWN_ENTRIES and has_stand_in(each)]:
        if unpickle is None:
            raise EvaluationError(f"its entry {objects[0]!r} holds an object for {_ON_LOAD}; {TRUST_ADVICE}")
        saved = unpickle()
    try:
        module.on_load_checkpoint(saved)
    except Exception as error:
        raise EvaluationError(f"the module's {_ON_LOAD} fails; {_USE_THE_NETWORK}: {located(error)}") from error
    return saved


def start_validation(module: Any, *, wants_loss: bool) -> None:
    """People swap weights in these hooks, so they run once, and before every metric."""
    if not (is_module_class(type(module)) and any(_overrides(module, hook) for hook in _START_HOOKS)):
        return
    before = digest_of_weights(module)
    vars(module).update(log=lambda *_, **__: None, log_dict=lambda *_, **__: None)
    try:
        with torch.no_grad():
            for hook in _START_HOOKS:
                getattr(module, hook)()
    except Exception as error:
        # One that fails for want of a logger or of the trainer's data has no bearing on `forward`.
        if wants_loss or digest_of_weights(module) != before:
            raise EvaluationError(f"the module's {hook} fails; {_USE_THE_NETWORK}: {located(error)}") from error


def attach_trainer(module: Any, saved: Any) -> None:
    """Hooks ask it whether they are training, and a loss may depend on the epoch."""
    if is_module_class(type(module)):
        counts = saved if isinstance(saved, dict) else {}
        progress = {"current_epoch": counts.get("epoch", 0), "global_step": counts.get("global_step", 0)}
        module.trainer = SimpleNamespace(**_VALIDATING, **_ALONE, **progress)


def _batch(module: Any, arguments: tuple, options: dict[str, Any], labels: Any) -> Any:
    batch: Any = options | {"labels": labels} if options and not arguments else [*arguments, *leaves(labels)]
    batch = batch[0] if len(batch) == 1 else batch
    for hook in (hook for hook in _BATCH_HOOKS if _overrides(module, hook)):
        batch = getattr(module, hook)(batch, 0)
    return batch


def _some_labels(arguments: tuple, options: dict[str, Any]) -> torch.Tensor:
    return torch.arange(len(leaves((arguments, options))[0])) % 2


def after_hooks(module: Any, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The inputs as the module's batch hooks leave them."""
    if not any(_overrides(module, hook) for hook in _BATCH_HOOKS):
        return arguments, options
    labels = _some_labels(arguments, options)
    batch = _batch(module, arguments, options, labels.clone())
    changed = batch.pop("labels") if isinstance(batch, dict) else batch[-1]
    if changed.numel() != labels.numel() or (changed.flatten() != labels).any():
        raise EvaluationError(f"a batch hook of the module changes the labels; {_USE_THE_NETWORK}")
    return ((), batch) if isinstance(batch, dict) else (tuple(batch[:-1]), options)


def _validate(module: Any, arguments: tuple, options: dict[str, Any], labels: Any) -> tuple[dict[str, Any], Any]:
    """What `validation_step` logs and returns, for the batch `(*inputs, labels)` as if it were the only one."""
    logged: dict[str, Any] = {}
    vars(module)["log"] = lambda name, value, *_, **__: logged.update({name: value})
    vars(module)["log_dict"] = lambda values, *_, **__: logged.update(values)
    for metric in (each for each in module.modules() if hasattr(each, "compute") and hasattr(each, "reset")):
        metric.reset()
    with torch.no_grad():
        return logged, module.validation_step(_batch(module, arguments, options, labels), 0)


def validation_loss(module: Any, arguments: tuple, options: dict[str, Any], labels: Any) -> float:
    try:
        logged, returned = _validate(module, arguments, options, labels)
    except Exception as error:
        raise EvaluationError(
            f"`loss` comes from validation_step((x, y), 0), which fails; use `cross_entropy` or `mse`: {located(error)}"
        ) from error
    # What it logs under another name is something else, such as an accuracy.
    returned = None if any(returned is each for each in logged.values()) else returned
    found = logged | (dict(returned) if isinstance(returned, Mapping) else {"loss": returned}) | logged
    loss = next((value for name, value in found.items() if _LOSS.fullmatch(name) and value is not None), None)
    loss = loss.compute() if isinstance(loss, torch.nn.Module) else loss
    if not (isinstance(loss, float) or getattr(loss, "shape", None) == ()):
        raise EvaluationError(f"validation_step gives no `val_loss`, only {short_list(logged) or 'nothing'}")
    return float(loss or 0)


class _Trace(NamedTuple):
    first_input: torch.Tensor | None
    # The layers with weights that ran.
    layers: set[str]


def _trace(module: Any, run: Callable[[], Any]) -> _Trace:
    seen: list[Any] = []
    ran: set[str] = set()

    def note(name: str, _layer: Any, given: tuple) -> None:
        seen.extend(() if seen else given[:1])
        ran.add(name)

    layers = {
        name: each for name, each in module.named_modules() if not list(each.children()) and list(each.parameters())
    }
    hooks = [each.register_forward_pre_hook(partial(note, name)) for name, each in layers.items()]
    with torch.no_grad(), suppress(Exception):  # The labels are made up, and only the start matters.
        run()
    for hook in hooks:
        hook.remove()
    return _Trace(seen[0].flatten() if seen and isinstance(seen[0], torch.Tensor) else None, ran)


def require_same_network(module: Any, stage: Callable[[], list[Any]], call: Callable[[list[Any]], Any]) -> None:
    """A step that scales its inputs, or runs other weights than `forward`, would leave us scoring something else."""
    if not has_validation_step(module):
        return
    (ours, our_layers), generator = _trace(module, lambda: call(stage())), torch.get_rng_state()
    arguments, options = stage()
    theirs, their_layers = _trace(
        module, lambda: _validate(module, arguments, options, _some_labels(arguments, options))
    )
    if ours is None or theirs is None or not torch.equal(generator, torch.get_rng_state()):
        return
    if (only_theirs := their_layers - our_layers) and (only_ours := our_layers - their_layers):
        raise EvaluationError(
            f"validation_step runs {min(only_theirs)}, but `forward` runs {min(only_ours)}; have `model` return the "
            "network that is to be scored, and set `checkpoint_key` to its name"
        )
    if ours.shape == theirs.shape and not torch.allclose(ours.double(), theirs.double(), equal_nan=True):
        raise EvaluationError(f"validation_step changes the inputs before the network gets them; {_USE_THE_NETWORK}")
