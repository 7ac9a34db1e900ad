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
    node: str
    slot: int
    value: np.ndarray
    debug_op: str = IDENTITY
    device: str = CPU


def write_dump(path: Path, tensors: Iterable[Recorded]) -> list[str]:
    """Returns the nodes that the size cap left out. A node is in with all its runs, or not at all."""
    by_node: dict[str, list[Recorded]] = {}
    for tensor in tensors:
        by_node.setdefault(tensor.node, []).append(tensor)
    kept: list[Recorded] = []
    room, left_out = limits.DUMP_BYTES, []
    for node, runs in by_node.items():
        if (needed := sum(run.value.nbytes for run in runs)) > room:
            left_out.append(node)
        else:
            kept, room = kept + runs, room - needed
    index = json.dumps([[run.node, run.slot, run.debug_op, run.device] for run in kept])
    arrays = (run.value.astype(bytes) if run.value.dtype == object else run.value for run in kept)
    np.savez(path, *arrays, index=np.array(index))
    return left_out


class Dump:
    """What one evaluation recorded. `orchestrator.open_dump` returns one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with np.load(path, allow_pickle=False) as arrays:
                self._index: list[tuple[str, int, str, str]] = [
                    tuple(entry) for entry in json.loads(arrays["index"].item())
                ]
        except (OSError, ValueError, KeyError) as error:
            raise OrchestratorError(f"cannot read the dump {path}: {error}") from None

    def watch_keys(self) -> list[tuple[str, int, str]]:
        """Each recorded node, output slot and debug op, in the order in which they first ran."""
        return list(dict.fromkeys(entry[:3] for entry in self._index))

    def devices(self, node_name: str) -> list[str]:
        return list(dict.fromkeys(entry[3] for entry in self._index if entry[0] == node_name))

    def get_tensors(
        self, node_name: str, output_slot: int = 0, debug_op: str = IDENTITY, device_name: str | None = None
    ) -> list[np.ndarray]:
        """An array for each time that the node ran, in order."""
        key, devices = (node_name, output_slot, debug_op), self.devices(node_name)
        if key not in (keys := self.watch_keys()):
            own = [f"{node}:{slot}:{op}" for node, slot, op in keys if node == node_name]
            nodes = dict.fromkeys(node for node, _, _ in keys)
            hint = f"; it has {short_list(own)}" if own else did_you_mean(node_name, nodes, cutoff=0.3, most=3)
            raise UnknownWatchKeyError(
                f"the dump has no {node_name}:{output_slot}:{debug_op}{hint or f'; it has {short_list(nodes)}'}"
            )
        if device_name is None and len(devices) > 1:
            raise OrchestratorError(f"{node_name} ran on several devices; name one of {', '.join(devices)}")
        wanted = [
            device
            for device in devices
            if device_name in (None, device) or device.lower().endswith(f":{device_name}".lower().replace(":/", ":"))
        ]
        if not wanted:
            raise UnknownWatchKeyError(f"{node_name} did not run on {device_name}, but on {', '.join(devices)}")
        with np.load(self._path, allow_pickle=False) as arrays:
            return [
                arrays[f"arr_{position}"] for position, entry in enumerate(self._index) if entry == (*key, wanted[0])
            ]
