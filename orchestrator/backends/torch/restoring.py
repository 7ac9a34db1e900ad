"""Restores whatever `torch.save` or safetensors stored into a module, strictly."""

import re
from collections import OrderedDict, defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from orchestrator.backends.model import digest_of
from orchestrator.backends.shared import named_weights
from orchestrator.backends.shared.differences import DoesNotFit
from orchestrator.backends.shared.named_weights import Stored, Wanted
from orchestrator.backends.torch import internals
from orchestrator.backends.torch.files import is_pickled_module, state_of_pickled
from orchestrator.checkpoints.parsers.pickles import as_plain, has_stand_in
from orchestrator.config.jobs import RestoringJob
from orchestrator.core.errors import EvaluationError, describe

# What `torch.compile` and activation checkpointing put into names, at any depth.
_WRAPPER = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_LIKE_A_WEIGHT = re.compile(r"weight|bias|\.")
_DEEPEST = 4


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module inside any wrappers of `torch.compile` and of data parallelism."""
    module = internals.uncompiled(module)
    is_wrapper = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return unwrapped(module.module) if is_wrapper else module


def _members(holder: Any) -> dict[str, Any]:
    """Returns the named parts of a saved value in which weights may lie."""
    if isinstance(holder, nn.Module):
        return holder.state_dict()
    if is_pickled_module(holder):
        return state_of_pickled(holder)
    if isinstance(holder, list | tuple):
        return {str(index): each for index, each in enumerate(holder[:16]) if isinstance(each, dict)}
    if not isinstance(holder, dict):
        return {}
    is_optimiser = "param_groups" in holder
    return {} if is_optimiser else {str(key): each for key, each in holder.items()}


def flatten(saved: Any, prefix: str = "", depth: int = 0) -> tuple[dict[str, Any], set[str]]:
    """Returns all the saved tensors by dotted name, and the names of those that lie in no state dict."""
    members = _members(saved)
    leaf_keys = [key for key, each in members.items() if isinstance(each, torch.Tensor) or (depth and "." in key)]
    leaf_keys += [key for key in members if key.endswith("_extra_state")]
    tensors = {_WRAPPER.sub("", prefix + key): members[key] for key in leaf_keys}
    is_state_dict = any(map(_LIKE_A_WEIGHT.search, leaf_keys)) or (not depth and len(leaf_keys) == len(members))
    # A pickled module beside a state dict may be the other candidate, but is often a mere part or a pattern.
    is_state_dict = is_state_dict and not is_pickled_module(saved)
    loose = {name for name, each in tensors.items() if not is_state_dict or not isinstance(each, torch.Tensor)}
    if depth >= _DEEPEST:
        return tensors, loose
    for key, member in members.items():
        if _WRAPPER.sub("", prefix + key) not in tensors:
            inner_tensors, inner_loose = flatten(member, f"{prefix}{key}.", depth + 1)
            tensors |= inner_tensors
            loose |= inner_loose
    return tensors, loose


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else None


def _wanted(state: dict[str, Any]) -> Wanted:
    """Returns the weights that a module with this state dict needs, and which of them are tied."""
    sharing = defaultdict(list)
    for name, value in state.items():
        identity = id(value) if isinstance(value, torch.Tensor) else name
        sharing[identity].append(name)
    # Older versions of PyTorch did not store this count, and inference never reads it.
    counters = {name for name in state if name.endswith("num_batches_tracked")}
    tied = {name: names for names in sharing.values() for name in names}
    return Wanted({name: _shape(value) for name, value in state.items()}, counters, tied)


def _require_same_meaning(chosen: dict[str, Any], state: dict[str, Any], wanted: Wanted) -> None:
    """Raises EvaluationError for what PyTorch would silently convert or overwrite.

    That is an integer stored for a float or the reverse, and tied weights that differ in the checkpoint.
    """
    for name, value in chosen.items():
        if not isinstance(value, torch.Tensor):
            continue
        if value.is_floating_point() != state[name].is_floating_point():
            raise EvaluationError(f"{name} is {value.dtype} in the checkpoint but {state[name].dtype} in the model")
        first = next(each for each in wanted.tied[name] if each in chosen)
        if first != name and not torch.allclose(chosen[first], value, rtol=0, atol=0, equal_nan=True):
            raise EvaluationError(f"the model ties {name} to {first}, but they differ in the checkpoint")


def _try_load_state_dict(module: nn.Module, tensors: dict[str, Any]) -> bool:
    """Tries PyTorch's own strict load, with more and more of a common prefix removed. Returns whether it worked.

    Layers may rename what they load, as `weight_norm` does with its older names.
    """
    for depth in range(_DEEPEST + 1):
        if len({tuple(name.split(".")[:depth]) for name in tensors}) != 1:
            break
        with suppress(RuntimeError):
            inner = {name.split(".", depth)[-1]: value for name, value in tensors.items()}
            nn.Module.load_state_dict(module, inner, strict=True)
            return True
    return False


def restore(module: nn.Module, saved: Any, job: RestoringJob) -> None:
    """Restores the saved weights into the module, and leaves it in inference mode.

    Raises EvaluationError unless they fit exactly.
    """
    # Some layers fold their weights as they leave training mode, and must do so anew.
    module = unwrapped(module).train()
    module_state = module.state_dict(keep_vars=True)
    names = {_WRAPPER.sub("", name): name for name in module_state}
    state = {short: module_state[name] for short, name in names.items()}
    tensors, loose = flatten(saved)
    wanted = _wanted(state)
    # With Lightning's WeightAveraging, the usual entry holds the averages.
    averages = "state_dict" if isinstance(saved, dict) and "current_model_state" in saved else None
    stored = Stored({name: _shape(value) for name, value in tensors.items()}, loose, averages)
    is_on_meta_device = any(getattr(value, "is_meta", False) for value in module_state.values())
    try:
        places = named_weights.match(stored, wanted, job)
    except DoesNotFit:
        weights = (name for name in named_weights.candidate_names(stored, job) if name not in loose)
        needed = {name: tensors[name] for name in weights if not named_weights.is_for_training(name)}
        if is_on_meta_device or not _try_load_state_dict(module, needed):
            raise
        module.eval()
        return
    chosen = {name: as_plain(tensors[place]) for name, place in places.items()}
    if objects := [name for name, each in chosen.items() if has_stand_in(each)]:
        raise EvaluationError(f"{objects[0]} holds an object, which is not unpickled; store plain values in it")
    _require_same_meaning(chosen, state, wanted)
    renamed = OrderedDict((names[name], value) for name, value in chosen.items())
    renamed = internals.with_versions_of(renamed, module_state)
    try:
        # The class's own method may be a lenient one.
        nn.Module.load_state_dict(module, renamed, strict=False, assign=is_on_meta_device)
    except RuntimeError as error:
        raise EvaluationError(f"the checkpoint does not fit the model: {describe(error)}") from error
    module.eval()


def as_array(tensor: torch.Tensor) -> Any:
    """Converts a tensor to a dense array. Quantised values and floats of under 32 bits become float32."""
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.numpy()


def digest_of_weights(module: nn.Module) -> str | None:
    return digest_of(as_array(each) for each in module.state_dict().values() if isinstance(each, torch.Tensor))
