"""Recorded tensors, in one `.npz` file that opens without TensorFlow."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.core import limits
from orchestrator.core.errors import OrchestratorError, UnknownWatchKeyError, did_you_mean, short_list

IDENTITY = "DebugIdentity"
NAN_COUNT = "DebugNanCount"
CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


@dataclass(frozen=True)
class Recorded:
    """The value of one of a node's outputs, from one time that the node ran."""

    node: str
    slot: int
    value: np.ndarray
    debug_op: str = IDENTITY
    device: str = CPU


def write_dump(path: Path, tensors: Iterable[Recorded]) -> list[str]:
    """Writes the tensors to a dump, and returns the nodes that the limit on its size left out.

    A node is written with all its runs, or not at all.
    """
    by_node: dict[str, list[Recorded]] = {}
    for tensor in tensors:
        by_node.setdefault(tensor.node, []).append(tensor)
    kept: list[Recorded] = []
    left_out = []
    room = limits.DUMP_BYTES
    for node, runs in by_node.items():
        needed = sum(run.value.nbytes for run in runs)
        if needed > room:
            left_out.append(node)
        else:
            kept += runs
            room -= needed
    index = json.dumps([[run.node, run.slot, run.debug_op, run.device] for run in kept])
    arrays = (run.value.astype(bytes) if run.value.dtype == object else run.value for run in kept)
    np.savez(path, *arrays, index=np.array(index))
    return left_out


def _is_device_named(device: str, name: str | None) -> bool:
    """Returns whether a name fits a device. It may be the whole name, an ending such as "cpu:0", or None for any."""
    if name is None or name == device:
        return True
    ending = f":{name}".lower().replace(":/", ":")
    return device.lower().endswith(ending)


class Dump:
    """What one evaluation recorded. `orchestrator.open_dump` returns one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with np.load(path, allow_pickle=False) as arrays:
                entries = json.loads(arrays["index"].item())
                # Each entry has the node, the output slot, the debug op and the device of one array.
                self._index: list[tuple[str, int, str, str]] = [tuple(entry) for entry in entries]
        except (OSError, ValueError, KeyError) as error:
            raise OrchestratorError(f"cannot read the dump {path}: {error}") from None

    def watch_keys(self) -> list[tuple[str, int, str]]:
        """Lists each recorded node, output slot and debug op, in the order in which they first ran."""
        return list(dict.fromkeys(entry[:3] for entry in self._index))

    def devices(self, node_name: str) -> list[str]:
        """Lists the devices that a node ran on."""
        return list(dict.fromkeys(entry[3] for entry in self._index if entry[0] == node_name))

    def get_tensors(
        self, node_name: str, output_slot: int = 0, debug_op: str = IDENTITY, device_name: str | None = None
    ) -> list[np.ndarray]:
        """Returns an array for each time that the node ran, in order.

        Raises UnknownWatchKeyError if the dump has no such tensor, and OrchestratorError if the node ran on several
        devices and none is named.
        """
        key = (node_name, output_slot, debug_op)
        devices = self.devices(node_name)
        if key not in self.watch_keys():
            raise UnknownWatchKeyError(f"the dump has no {node_name}:{output_slot}:{debug_op}{self._hint(node_name)}")
        if device_name is None and len(devices) > 1:
            raise OrchestratorError(f"{node_name} ran on several devices; name one of {', '.join(devices)}")
        matching = [device for device in devices if _is_device_named(device, device_name)]
        if not matching:
            raise UnknownWatchKeyError(f"{node_name} did not run on {device_name}, but on {', '.join(devices)}")
        wanted = (*key, matching[0])
        with np.load(self._path, allow_pickle=False) as arrays:
            return [arrays[f"arr_{position}"] for position, entry in enumerate(self._index) if entry == wanted]

    def _hint(self, node_name: str) -> str:
        """Returns a message's ending that says what the dump has of this node, or else which nodes it has."""
        keys = self.watch_keys()
        keys_of_node = [f"{node}:{slot}:{op}" for node, slot, op in keys if node == node_name]
        if keys_of_node:
            return f"; it has {short_list(keys_of_node)}"
        nodes = dict.fromkeys(node for node, _, _ in keys)
        return did_you_mean(node_name, nodes, cutoff=0.3, most=3) or f"; it has {short_list(nodes)}"
