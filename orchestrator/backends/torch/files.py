"""Reads what PyTorch's family stores. Without `trust`, a pickle may make tensors and plain values, and nothing else."""

import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import safetensors.torch
import torch

from orchestrator.backends.torch import internals
from orchestrator.checkpoints import sources
from orchestrator.checkpoints.formats import safetensors as stored_safetensors
from orchestrator.checkpoints.formats.transformers import WEIGHTS
from orchestrator.checkpoints.parsers.pickles import Inert, StandIns
from orchestrator.core.errors import EvaluationError, describe

TRUST_ADVICE = "set trust = true if you trust whoever wrote it"


def _inert_pickle(stand_ins: StandIns) -> Any:
    """Returns a substitute for the module `pickle`, with which `torch.load` makes only tensors and stand-ins."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return internals.for_tensors(module, name) or stand_ins.find_class(module, name)

    return SimpleNamespace(
        __name__="inert", Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load()
    )


def is_pickled_module(saved: Any) -> bool:
    """Returns whether the value is the stand-in for a pickled `nn.Module`."""
    return isinstance(saved, Inert) and "_parameters" in saved.attributes


def state_of_pickled(module: Inert, prefix: str = "") -> dict[str, Any]:
    """Returns the state dict of a pickled module, from its stand-in."""
    parameters = module.attributes.get("_parameters") or {}
    buffers = module.attributes.get("_buffers") or {}
    children = module.attributes.get("_modules") or {}
    state = {prefix + name: tensor for name, tensor in (parameters | buffers).items() if tensor is not None}
    for name, child in children.items():
        if is_pickled_module(child):
            state |= state_of_pickled(child, f"{prefix}{name}.")
    return state


def _is_script(source: Path | IO[bytes]) -> bool:
    """Returns whether the archive is TorchScript, which `torch.load` would run whatever it is told."""
    with zipfile.ZipFile(source) as archive:
        return any(name.lower().endswith("constants.pkl") for name in archive.namelist())


def load_pickled(source: Path | IO[bytes], *, trust: bool) -> Any:
    """Returns what `torch.save` stored, with stand-ins for objects other than tensors and plain values.

    A file that needs its code to run, as a whole model does, is really unpickled if `trust` is set. Otherwise it raises
    EvaluationError.
    """
    stand_ins = StandIns()
    is_zip = zipfile.is_zipfile(source)
    options = {"map_location": "cpu", "weights_only": False, "mmap": is_zip and isinstance(source, Path)}
    if is_zip and _is_script(source):
        raise EvaluationError("it is TorchScript, which is code; save the model's state_dict() instead")

    def load(module: Any) -> Any:
        if not isinstance(source, Path):
            source.seek(0)
        try:
            return torch.load(source, pickle_module=module, **options)
        except (ImportError, AttributeError) as error:
            raise EvaluationError(
                f"cannot unpickle it; name its classes' files in `imports`: {describe(error)}"
            ) from error
        except Exception as error:
            raise EvaluationError(f"cannot read the checkpoint: {describe(error)}") from error

    try:
        saved = load(_inert_pickle(stand_ins))
    except EvaluationError:
        if not stand_ins.calls:
            raise
        if trust:
            return load(pickle)
        saved = None
    parts = [saved, *saved.values()] if isinstance(saved, dict) else []
    has_module = any(map(is_pickled_module, parts)) and not any(map(_is_state_dict, parts))
    if stand_ins.calls and not trust:
        raise EvaluationError(f"the checkpoint is a pickle that would call {stand_ins.calls[0]}; {TRUST_ADVICE}")
    if has_module and not trust:
        raise EvaluationError(
            f"the checkpoint pickles a whole model, which is code; save its state_dict(), or {TRUST_ADVICE}"
        )
    return load(pickle) if has_module else saved


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(each, torch.Tensor) and each.ndim for each in value.values())


def is_safetensors(path: Path) -> bool:
    return stored_safetensors.read_header(sources.locate(path.parent) / path.name) is not None


def _load_file(path: Path, *, trust: bool) -> Any:
    """Loads one file: safetensors, the policy in a Stable-Baselines3 zip, or a file of `torch.save`."""
    if is_safetensors(path):
        return safetensors.torch.load_file(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "policy.pth" in archive.namelist():
                with archive.open("policy.pth") as member:
                    return load_pickled(member, trust=trust)
    return load_pickled(path, trust=trust)


def weights_file(folder: Path) -> Path:
    """Returns the file in a Transformers folder that holds its weights, or the index of their shards."""
    return next((folder / name for name in WEIGHTS if (folder / name).exists()), folder / "model.safetensors")


def load_saved(path: Path, *, trust: bool) -> Any:
    """Returns what is stored in a file, in the shards that an index lists, or in a folder that has either."""
    if path.is_dir():
        path = weights_file(path)
    parts = stored_safetensors.weight_files(sources.locate(path.parent), path.name)
    if parts == [path.name]:
        return _load_file(path, trust=trust)
    return {name: tensor for part in parts for name, tensor in _load_file(path.parent / part, trust=trust).items()}
