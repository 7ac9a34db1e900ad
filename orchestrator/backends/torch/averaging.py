"""Averages the files of PyTorch's family. Only the bytes of their tensors change, so no pickle is made or run."""

import mmap
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from orchestrator.backends.shared.averaging import RunningMean, Tensor, cannot_average
from orchestrator.backends.torch import restoring
from orchestrator.backends.torch.files import is_safetensors, load_pickled
from orchestrator.checkpoints.formats import zips
from orchestrator.checkpoints.formats.base import FOR_TRAINING
from orchestrator.checkpoints.formats.safetensors import Safetensors
from orchestrator.checkpoints.formats.torch_file import TorchFile
from orchestrator.checkpoints.formats.transformers import ARGUMENTS
from orchestrator.protocol.messages import CheckpointCopy

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}")
_DESCRIPTOR = b"PK\x07\x08"


def _weight_files(checkpoint: CheckpointCopy) -> dict[Path, str]:
    """Returns each file of weights, with a prefix that keeps its tensors apart from those of another model's file."""
    if checkpoint.format in (TorchFile.name, Safetensors.name):
        return {checkpoint.path: ""}
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    return {
        path: _SHARD_NUMBER.sub("", str(path.relative_to(folder))) + ": "
        for path in sorted(folder.rglob("*"))
        if path.suffix in _SUFFIXES and path.name != ARGUMENTS and not FOR_TRAINING.fullmatch(path.name)
    }


def _load(path: Path, *, trust: bool) -> tuple[dict[str, Any], set[str]]:
    """Returns a file's tensors by name, and the names of those that lie in no state dict."""
    if is_safetensors(path):
        return safetensors.torch.load_file(path), set()
    if not zipfile.is_zipfile(path):
        raise cannot_average("they are in the format of PyTorch before 1.6; save them again with `torch.save`")
    return restoring.flatten(load_pickled(path, trust=trust))


def _as_array(name: str, tensor: Any) -> np.ndarray | None:
    """Returns a tensor as an array, or None for anything else. Raises EvaluationError unless it is a plain one."""
    if "_packed_params" in name or getattr(tensor, "is_quantized", False):
        raise cannot_average(f"{name} is quantised")
    if not isinstance(tensor, torch.Tensor):
        return None
    if tensor.is_floating_point() and tensor.element_size() == 1:
        raise cannot_average(f"{name} is quantised")
    if tensor.layout != torch.strided:
        raise cannot_average(f"{name} is sparse")
    return restoring.as_array(tensor)


def _tensors(checkpoint: CheckpointCopy, *, trust: bool) -> Iterator[Tensor]:
    for path, prefix in _weight_files(checkpoint).items():
        tensors, loose = _load(path, trust=trust)
        for name, tensor in tensors.items():
            if (value := _as_array(name, tensor)) is not None:
                yield Tensor(prefix + name, value, is_weight=name not in loose)


def _rewrite_safetensors(path: Path, means: dict[str, np.ndarray]) -> None:
    tensors = {}
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name)
            tensors[name] = torch.from_numpy(means[name]).to(tensor.dtype) if name in means else tensor
        new = path.with_name(".new.safetensors")
        safetensors.torch.save_file(tensors, new, metadata)
    shutil.copymode(path, new)
    new.replace(path)


def _renew_checksums(path: Path) -> None:
    """Gives each member of a zip the checksum of what it holds now."""
    with path.open("r+b") as file, zipfile.ZipFile(file, "a") as archive:
        for member in archive.infolist():
            file.seek(member.header_offset + zips.LOCAL_HEADER - 4)
            file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
            checksum = 0
            for start in range(0, member.file_size, 1 << 20):
                checksum = zlib.crc32(file.read(min(1 << 20, member.file_size - start)), checksum)
            member.CRC = checksum
            # PyTorch repeats it after the data.
            if file.read(4) == _DESCRIPTOR:
                file.write(struct.pack("<I", checksum))
        # Setting the comment has the archive write its directory again.
        archive.comment = archive.comment


def _rewrite_pickled(path: Path, means: dict[str, np.ndarray], *, trust: bool) -> None:
    """Overwrites tensors where they lie in the file, which is mapped into memory."""
    with zipfile.ZipFile(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise cannot_average("they were compressed after `torch.save` wrote them")
    usual_options = torch.serialization.get_default_mmap_options()
    torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)
    try:
        tensors, _ = _load(path, trust=trust)
    finally:
        torch.serialization.set_default_mmap_options(usual_options)
    for name, mean in means.items():
        if name in tensors:
            tensors[name].detach().copy_(torch.from_numpy(mean))
    del tensors
    _renew_checksums(path)
    # A whole model's own code may have copied its tensors as it was unpickled.
    written, _ = _load(path, trust=trust)
    for name in means.keys() & written.keys():
        if not torch.allclose(written[name], torch.from_numpy(means[name]).to(written[name].dtype), 0, 0, True):
            raise cannot_average(f"{name} cannot be replaced in the file; save the model's state_dict()")


def average(target: CheckpointCopy, others: Iterable[CheckpointCopy], *, trust: bool) -> None:
    """Overwrites the target's weights with the mean of its own and the others'."""
    mean = RunningMean(_tensors(target, trust=trust))
    for other in others:
        mean.add(_tensors(other, trust=trust))
    means = mean.changed()
    for path, prefix in _weight_files(target).items():
        of_file = {name.removeprefix(prefix): value for name, value in means.items() if name.startswith(prefix)}
        if is_safetensors(path):
            _rewrite_safetensors(path, of_file)
        else:
            _rewrite_pickled(path, of_file, trust=trust)
