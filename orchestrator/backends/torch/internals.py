"""All that we use of PyTorch that it does not make public. `test_frameworks.py` tries each."""

from importlib import import_module
from typing import Any

import torch

_REBUILDERS = (
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_qtensor",
    "_rebuild_sparse_tensor",
)
# These only wrap a tensor, as a parameter or for another device.
_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor")


def for_tensors(module: str, name: str) -> Any:
    """Returns what a pickle may use under that name to rebuild a tensor, or None if the name is not allowed.

    Functions are made anew each time, since a pickle can alter what it gets.
    """
    if module == "torch._utils" and name in _REBUILDERS:
        return lambda *arguments: getattr(torch._utils, name)(*arguments)
    if module == "torch._utils" and name in _WRAPPERS:
        return lambda tensor, *_: tensor
    if module in ("torch._tensor", "torch.tensor") and name.startswith("_rebuild_from_type"):
        return lambda rebuild, _kind, arguments, _state: rebuild(*arguments)
    if (module, name) == ("torch.serialization", "_get_layout"):
        return lambda layout: torch.serialization._get_layout(layout)
    if (module, name) == ("torch.storage", "UntypedStorage"):
        return torch.UntypedStorage
    value = vars(torch).get(name) if module == "torch" else None
    return value if value is torch.Size or isinstance(value, torch.dtype | torch.qscheme) else None


def import_what_optimisers_need() -> None:
    import_module("torch._dynamo")


def uncompiled(module: Any) -> Any:
    """Returns the module inside what `torch.compile` returned, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def with_versions_of(state: Any, model_state: Any) -> Any:
    """Gives a state dict the versions of the layers that it is for, since its names are known to be theirs."""
    state._metadata = getattr(model_state, "_metadata", None)
    return state


def has_hooks(module: Any) -> bool:
    """Returns whether the module has hooks that run before or after its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
